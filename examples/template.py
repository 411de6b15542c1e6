"""Find a shape of unknown scale among the edges of a cluttered photograph, by chamfer matching."""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from skimage.data import horse
from sklearn.datasets import load_sample_image

import jaxkern as jk

TRUE_TOP, TRUE_LEFT, TRUE_SCALE = 230, 150, 1.3
SCALES = np.arange(0.7, 1.6, 0.05)


def render_silhouette(scale: float) -> np.ndarray:
    """Return the mask of a horse, at `scale` times the size of the template."""
    silhouette = np.float32(~horse())
    shape = np.round(np.multiply(silhouette.shape, scale / 4)).astype(int)
    return np.asarray(jax.image.resize(silhouette, shape, "linear"))


def draw_figure() -> Figure:
    """Blend the silhouette into a photograph, and search for its outline at each of `SCALES`."""
    scene = np.float32(load_sample_image("china.jpg")) / 255
    silhouette = render_silhouette(TRUE_SCALE)
    true_bottom, true_right = TRUE_TOP + silhouette.shape[0], TRUE_LEFT + silhouette.shape[1]
    window = scene[TRUE_TOP:true_bottom, TRUE_LEFT:true_right]
    window += 0.6 * silhouette[..., None] * (1 - window)
    template = jk.vision.edges(render_silhouette(1), orientations=4)
    edges = jk.vision.edges(scene, orientations=4)
    matches = jk.vision.chamfer_match([template], edges, SCALES, cap=8, max_matches=3)

    figure = Figure(figsize=(14, 4), layout="constrained")
    panels = figure.subplots(1, 3, width_ratios=[1, 3, 3])
    images = {
        "Template": ~template.any(0),
        "Edges": ~edges.any(0),
        "Best matches": scene.clip(0, 1),
    }
    for axes, (title, image) in zip(panels, images.items(), strict=True):
        axes.imshow(image, cmap="gray")
        axes.set(title=title, xticks=[], yticks=[])
    print(f"True box {[TRUE_TOP, TRUE_LEFT, true_bottom, true_right]}")
    for box, score, color in zip(matches.boxes, matches.scores, "ryy", strict=True):
        top, left, bottom, right = box
        panels[2].add_patch(
            Rectangle((left, top), right - left, bottom - top, fill=False, color=color)
        )
        print(f"Match at {box.tolist()}, with a mean distance of {score:.2f}")
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("template.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
