"""Fit an ellipse to the edge pixels of each coin. Most pixels are outliers from the reliefs.

The photograph, of Greek coins from Pompeii in the Brooklyn Museum, ships with scikit-image.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from scipy import ndimage
from skimage.data import coins

import jaxkern as jk

MIN_AREA = 300


def segment_coins(image: np.ndarray) -> np.ndarray:
    """Return, for each pixel, the label of the nearest bright connected component."""
    is_bright = ndimage.gaussian_filter(image - ndimage.grey_opening(image, 70), 3) > 55
    labels, _ = ndimage.label(ndimage.binary_opening(is_bright, iterations=5))
    labels[np.bincount(labels.ravel())[labels] < MIN_AREA] = 0
    _, (rows, columns) = ndimage.distance_transform_edt(labels == 0, return_indices=True)
    return labels[rows, columns]


def draw_figure() -> Figure:
    """Draw the edge pixels with the inliers of each fit, and the fitted ellipses."""
    image = coins()
    edges, labels = np.asarray(jk.vision.edges(image)), segment_coins(image)

    figure = Figure(figsize=(12, 5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.imshow(edges, cmap="gray_r")
    right.imshow(image, cmap="gray")
    for label in np.unique(labels):
        points = np.argwhere(edges & (labels == label))[:, ::-1]
        model = jk.JacobianKernelPCA(outlier_share=0.7, random_state=0).fit(points)
        center, axes, angle, _ = model.ellipse_
        left.plot(*points[model.inlier_mask_].T, "r.", markersize=1)
        right.add_patch(Ellipse(center, *2 * axes, angle=np.degrees(angle), fill=False, color="r"))
        inlier_fraction = model.inlier_mask_.mean()
        print(f"center {center.round(1)}, axes {axes.round(1)}, {inlier_fraction:.0%} inliers")
    left.set(title="Edge pixels, with inliers in red", xticks=[], yticks=[])
    right.set(title="Fitted ellipses", xticks=[], yticks=[])
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("coins.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
