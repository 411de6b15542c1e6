"""Loaders of the public data sets in the directory JAXKERN_DATA. See docs/benchmarks.md."""

import os
import re
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import roc_auc_score

REGRESSION_DATASETS = "california_housing", "concrete", "parkinsons", "pol", "elevators", "kin40k"
_STANDARDIZED_DATASETS = "dna", "spam", "vehicle", *REGRESSION_DATASETS[1:]
_HIV_TRAIN_ROWS, _HIV_TEST_ROWS = 10_000, 2000


class MissingDataError(FileNotFoundError):
    """A data set is not in JAXKERN_DATA."""


class Split(NamedTuple):
    """The training and test parts of a data set."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    def compute_auc_error(self, model: BaseEstimator) -> float:
        """Return 1 - ROC AUC of `model` on the test part."""
        return 1 - roc_auc_score(self.y_test, model.decision_function(self.x_test))

    def subsample_rows(self, row_count: int | None) -> Self:
        """Return about `row_count` evenly spaced training rows, and that fraction of test rows."""
        step = 1 if row_count is None else max(len(self.x) // row_count, 1)
        return self._make(np.ascontiguousarray(array[::step]) for array in self)

    def cast_points(self, dtype: str) -> Self:
        """Return the data set with its points in `dtype`."""
        return self._replace(x=self.x.astype(dtype), x_test=self.x_test.astype(dtype))


def load_points(name: str) -> np.ndarray:
    """Return the scaled training points in float32."""
    with _open_dataset(name) as arrays:
        return _preprocess_points(name, arrays["x" if "x" in arrays else "x_train"])


def load_split(name: str) -> Split:
    """Return the scaled points in float32, and their targets.

    California housing and heart_scale have no test part, so both parts hold all of their rows.
    """
    if name == "heart_scale":
        from sklearn.datasets import load_svmlight_file

        x, y = load_svmlight_file(_find_file(name), dtype=np.float32)
        return Split(*(x.toarray(), y.astype(int)) * 2)
    with _open_dataset(name) as arrays:
        if name == "california_housing":
            x, y = _preprocess_points(name, arrays["x"]), arrays["y"].astype(float) / 100_000
            return Split(x, y, x, y)
        if name == "hiv_fingerprints":
            n, order = _HIV_TRAIN_ROWS, np.random.default_rng(0).permutation(len(arrays["y"]))
            rows = order[: n + _HIV_TEST_ROWS]
            x, y = np.unpackbits(arrays["bits"][rows], 1).astype(np.float32), arrays["y"][rows]
            return Split(x[:n], y[:n], x[n:], y[n:])
        x, x_test = (_preprocess_points(name, arrays[key]) for key in ("x_train", "x_test"))
        y, y_test = arrays["y_train"], arrays["y_test"]
    if name in _STANDARDIZED_DATASETS:
        x, x_test = (array.astype(np.float32) for array in _standardize_columns(x, x_test))
    if name in REGRESSION_DATASETS:
        y, y_test = _standardize_columns(y, y_test)
    return Split(x, y, x_test, y_test)


def load_arrays(name: str) -> dict[str, np.ndarray]:
    """Return all arrays of a data set, unmodified."""
    with _open_dataset(name) as arrays:
        return dict(arrays)


def load_images(name: str, prefix: str) -> list[np.ndarray]:
    """Return the images with the keys `<prefix>_<number>`, which may differ in size."""
    with _open_dataset(name) as arrays:
        return [arrays[key] for key in sorted(arrays) if re.fullmatch(rf"{prefix}_\d+", key)]


def _open_dataset(name: str) -> np.lib.npyio.NpzFile:
    return np.load(_find_file(f"{name}.npz"))


def _find_file(file_name: str) -> Path:
    path = Path(os.environ.get("JAXKERN_DATA", "data"), file_name)
    if not path.exists():
        raise MissingDataError(
            f"{path} does not exist. Set JAXKERN_DATA to the directory that contains {path.name}. "
            "docs/benchmarks.md lists the sources."
        )
    return path


def _standardize_columns(train: np.ndarray, test: np.ndarray) -> list[np.ndarray]:
    mean, deviation = train.mean(0, np.float64), train.std(0, np.float64)
    return [(array - mean) / np.where(deviation > 0, deviation, 1) for array in (train, test)]


def _preprocess_points(name: str, x: np.ndarray) -> np.ndarray:
    x = x.reshape(len(x), -1).astype(np.float32)
    if name == "fashion_mnist":
        x /= 255
    elif name == "california_housing":
        x = (x - x.mean(0)) / x.std(0)
    return x
