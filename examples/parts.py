"""Train a detector on the top row of coins, and detect the others, of which some are occluded.

The photographs ship with scikit-image. The coins are from Pompeii, in the Brooklyn Museum.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from skimage import data, transform

import jaxkern as jk

# The row, column and radius of each coin in the top row.
COINS = (54, 44, 23), (56, 100, 20), (51, 155, 24), (51, 215, 23), (53, 276, 20), (44, 335, 30)
WINDOW_SIZE = 40
# The first pixel row below the training coins.
TOP_ROW = 88


def extract_windows(image: np.ndarray, circles: Sequence[tuple[int, int, int]]) -> list[np.ndarray]:
    """Return a square window around each circle, in four rotations."""
    padded, windows = np.pad(image / 255, WINDOW_SIZE, "edge"), []
    for row, column, radius in circles:
        top, left = (int(center + WINDOW_SIZE - 1.2 * radius) for center in (row, column))
        size = int(2.4 * radius)
        crop = padded[top : top + size, left : left + size]
        window = transform.resize(crop, (WINDOW_SIZE, WINDOW_SIZE))
        windows += [np.rot90(window, count) for count in range(4)]
    return windows


def draw_figure(**options: int) -> Figure:
    """Draw the detections below the top row. `options` go to `PartDetector`."""
    image, gravel = data.coins(), data.gravel()[:128, :128]
    gaps = [
        (row + shift, column + 28, radius) for row, column, radius in COINS for shift in (0, 30)
    ]
    positives, negatives = extract_windows(image, COINS), extract_windows(image, gaps)
    labels = [True] * len(positives) + [False] * len(negatives)
    detector = jk.vision.PartDetector(mirror=True, random_state=0, **options)
    detector.fit(positives + negatives, labels, backgrounds=[gravel])

    scene = image[TOP_ROW:].copy()
    scene[118:135, 20:190] = gravel[:17, :85].repeat(2, 1)  # Occludes part of three coins.
    boxes = detector.detect(scene, scales=np.geomspace(1, 2, 6), overlap=0.2).boxes
    print(f"{len(boxes)} detections for 18 coins")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(scene, cmap="gray")
    for top, left, bottom, right in boxes:
        axes.add_patch(
            Rectangle((left, top), right - left, bottom - top, fill=False, color="yellow")
        )
    axes.axis("off")
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("parts.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
