"""Classify brick, grass and gravel: each pixel by its textons, and each tile by its visual words.

The photographs ship with scikit-image. Their left halves are the training data, and their right
halves the test data.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from skimage import data
from sklearn.pipeline import make_pipeline

import jaxkern as jk

IMAGE_SIZE = 120


def generate_mosaics(
    textures: np.ndarray, image_count: int, region_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return images with one texture in each region of a random Voronoi diagram, and label maps."""
    rng = np.random.default_rng([image_count, region_count])
    coordinates = np.indices((IMAGE_SIZE, IMAGE_SIZE))
    centers = rng.uniform(0, IMAGE_SIZE, (2, image_count, region_count, 1, 1))
    distances = np.hypot(*(centers - coordinates[:, None, None]))
    labels = (distances.argmin(1) + np.arange(image_count)[:, None, None]) % len(textures)
    rows, columns = (
        axis + rng.integers(size - IMAGE_SIZE, size=(image_count, 1, 1))
        for axis, size in zip(coordinates, textures.shape[1:], strict=True)
    )
    return textures[labels, rows, columns], labels


def draw_figure(**options: int) -> Figure:
    """Draw a mosaic with its textons, labels and visual words. `options` go to `TextonForest`."""
    train, test = np.split(np.stack([data.brick(), data.grass(), data.gravel()]), 2, axis=2)
    forest = jk.vision.TextonForest(void=None, reach=40, patch_size=7, random_state=0, **options)
    forest.fit(*generate_mosaics(train, image_count=24, region_count=4))
    images, labels = generate_mosaics(test, image_count=6, region_count=5)
    print(f"Pixel accuracy {forest.score(images, labels):.3f}")

    codebook = jk.vision.ForestCodebook(100, n_descriptors=20_000, random_state=0)
    classifier = make_pipeline(codebook, jk.SVC(kernel=jk.kernels.Intersection(), C=10))
    train_tiles, train_labels = generate_mosaics(train, image_count=24, region_count=1)
    test_tiles, test_labels = generate_mosaics(test, image_count=24, region_count=1)
    classifier.fit(train_tiles, train_labels[:, 0, 0])
    print(f"Tile accuracy {classifier.score(test_tiles, test_labels[:, 0, 0]):.3f}")

    panels = {
        "Image": (images[0], "gray"),
        "Textons of one tree": (forest.textons(images[0])[..., 0] % 20, "tab20"),
        "Predicted": (forest.predict(images[0]), "viridis"),
        "True": (labels[0], "viridis"),
        "Visual words of one tree": (codebook.words(images[0])[..., 0], "tab20"),
    }
    figure = Figure(figsize=(12, 2.8), layout="constrained")
    for axes, (title, (image, colormap)) in zip(figure.subplots(1, 5), panels.items(), strict=True):
        axes.imshow(image, cmap=colormap, interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[])
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("textures.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
