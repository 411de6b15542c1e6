"""Person classification on the INRIA crops. Hyperparameters are selected on the training set."""

import itertools
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline

import jaxkern as jk
from bench import datasets

_C = 10
_FOLD_COUNT = 3


class _Grid(NamedTuple):
    edge_options: list[dict[str, object]]
    caps: list[float | None]
    relative_bandwidths: list[float]
    """2 sigma^2 divided by the median distance."""


_GRIDS = {
    "plain": _Grid(edge_options=[{}], caps=[None], relative_bandwidths=[1]),
    "oriented": _Grid(
        edge_options=[
            {"sigma": 1.0, "orientations": 8, "quantiles": quantiles}
            for quantiles in [(0.5, 0.7), (0.7, 0.85)]
        ],
        caps=[8, 16],
        relative_bandwidths=[1, 3],
    ),
}


def load_pedestrians(step: int = 1) -> datasets.Split:
    """Return every `step`-th crop."""
    arrays = datasets.load_arrays("inria_person_crops")
    return datasets.Split(
        *(arrays[key][::step] for key in ("x_train", "y_train", "x_test", "y_test"))
    )


def search_pipeline(name: str, data: datasets.Split) -> Pipeline:
    """Return the pipeline with the best cross-validated ROC AUC, refit with mirrored positives."""
    grid, candidates = _GRIDS[name], []
    for edge_options, cap in itertools.product(grid.edge_options, grid.caps):
        edge_maps = jk.vision.edges(data.x, **edge_options)
        distances = np.asarray(jk.vision.chamfer_distance(edge_maps, cap=cap))
        for bandwidth in np.median(distances) * np.float32(grid.relative_bandwidths):
            model = make_pipeline(*_create_classifier_steps("precomputed"))
            matrix = np.exp(-distances / bandwidth)
            scores = cross_val_score(model, matrix, data.y, scoring="roc_auc", cv=_FOLD_COUNT)
            kernel = jk.vision.Chamfer((bandwidth / 2) ** 0.5, cap=cap)
            candidates.append((scores.mean(), edge_options, kernel))
    _, edge_options, kernel = max(candidates, key=lambda candidate: candidate[0])
    model = make_pipeline(jk.vision.EdgeDetector(**edge_options), *_create_classifier_steps(kernel))
    is_person = data.y > 0
    return model.fit(np.r_[data.x, data.x[is_person, :, ::-1]], np.r_[data.y, data.y[is_person]])


def _create_classifier_steps(kernel: jk.kernels.Kernel | str) -> list[BaseEstimator]:
    return [jk.EmpiricalKernelMap(kernel), jk.SVC(kernel="linear", C=_C)]
