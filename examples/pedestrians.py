"""Classify people against backgrounds with the chamfer kernel, on plain and on oriented edges.

Reads inria_person_crops.npz from the directory JAXKERN_DATA. docs/benchmarks.md lists the source.
"""

import argparse
import itertools
import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import RocCurveDisplay
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline

import jaxkern as jk

DISPLAY_COUNT = 6


class Grid(NamedTuple):
    """The candidate hyperparameters of one model."""

    detectors: list[jk.vision.EdgeDetector]
    caps: list[float | None]
    relative_bandwidths: list[float]
    """2 sigma^2 divided by the median chamfer distance."""


GRIDS = {
    "plain": Grid(detectors=[jk.vision.EdgeDetector()], caps=[None], relative_bandwidths=[1]),
    "oriented": Grid(
        detectors=[
            jk.vision.EdgeDetector(sigma=1.0, orientations=8, quantiles=quantiles)
            for quantiles in [(0.5, 0.7), (0.7, 0.85)]
        ],
        caps=[8, 16],
        relative_bandwidths=[1, 3],
    ),
}


def get_data_path() -> Path:
    """Return the path of the data set, or exit if it does not exist."""
    path = Path(os.environ.get("JAXKERN_DATA", "data"), "inria_person_crops.npz")
    if not path.exists():
        sys.exit(f"{path} does not exist. Set JAXKERN_DATA to the directory that contains it.")
    return path


def create_classifier(kernel: jk.kernels.Kernel | str) -> Pipeline:
    """Return a linear SVM on the empirical kernel map, which accepts an indefinite kernel."""
    return make_pipeline(jk.EmpiricalKernelMap(kernel), jk.SVC(kernel="linear", C=10))


def select_hyperparameters(
    grid: Grid, images: np.ndarray, labels: np.ndarray
) -> tuple[jk.vision.EdgeDetector, jk.vision.Chamfer]:
    """Return the edge detector and the kernel with the best 3-fold ROC AUC."""
    candidates, classifier = [], create_classifier("precomputed")
    for detector, cap in itertools.product(grid.detectors, grid.caps):
        edge_maps = jk.vision.edges(images, **detector.get_params())
        distances = np.asarray(jk.vision.chamfer_distance(edge_maps, cap=cap))
        for bandwidth in np.median(distances) * np.float32(grid.relative_bandwidths):
            matrix = np.exp(-distances / bandwidth)
            score = cross_val_score(classifier, matrix, labels, scoring="roc_auc", cv=3).mean()
            candidates.append((score, detector, jk.vision.Chamfer((bandwidth / 2) ** 0.5, cap=cap)))
    _, detector, kernel = max(candidates, key=lambda candidate: candidate[0])
    return detector, kernel


def draw_figure() -> Figure:
    """Draw sample crops with their edges and distance maps, and the ROC curve of each model."""
    with np.load(get_data_path()) as data:
        x_train, y_train = data["x_train"], data["y_train"]
        x_test, y_test = data["x_test"], data["y_test"]
    images = x_train[:: math.ceil(len(x_train) / DISPLAY_COUNT)]
    edges = jk.vision.edges(images)
    distances = jk.vision.distance_transform(edges, cap=20)
    rows = {"Image": images, "Edges": edges, "Distances": distances}

    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplot_mosaic([[name, "ROC"] for name in rows])
    for name, row in rows.items():
        panels[name].imshow(np.hstack(row), cmap="gray")
        panels[name].set(title=name, xticks=[], yticks=[])

    # The final fits also use the mirror image of every person.
    is_person = y_train > 0
    x_augmented = np.r_[x_train, x_train[is_person, :, ::-1]]
    y_augmented = np.r_[y_train, y_train[is_person]]
    for name, grid in GRIDS.items():
        detector, kernel = select_hyperparameters(grid, x_train, y_train)
        model = make_pipeline(detector, create_classifier(kernel)).fit(x_augmented, y_augmented)
        scores = model.decision_function(x_test)
        curve = RocCurveDisplay.from_predictions(y_test, scores, name=name, ax=panels["ROC"])
        print(f"{detector} and {kernel}: ROC AUC {curve.roc_auc:.3f}")
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("pedestrians.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
