"""Random forest fits and predictions in any library with scikit-learn's interface."""

import importlib

import numpy as np
from sklearn.base import BaseEstimator

from bench import datasets
from bench.cases import TimedCall
from bench.datasets import Split

SYNTHETIC = "synthetic"
_TEST_ROWS = 100_000
_HOUSING_TRAIN_ROWS = 16_000


def load_dataset(name: str, step: int) -> Split:
    """Return a data set whose training part is reduced by the factor `step`."""
    rng = np.random.default_rng(0)
    if name == SYNTHETIC:
        x = rng.standard_normal((1_000_000 // step + _TEST_ROWS, 50), np.float32)
        signal = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3:8].sum(1) / 2
        y = signal + rng.normal(0, 0.3, len(x)) > 0
        return Split(x[_TEST_ROWS:], y[_TEST_ROWS:], x[:_TEST_ROWS], y[:_TEST_ROWS])
    x, y, x_test, y_test = datasets.load_split(name)
    if name == "california_housing":
        train, test = np.split(rng.permutation(len(x)), [_HOUSING_TRAIN_ROWS])
        x, y, x_test, y_test = x[train], y[train], x[test], y[test]
    return Split(x[::step], y[::step], x_test, y_test)


def prepare_fit(data: Split, module: str, **parameters: object) -> TimedCall:
    """Return a call that fits a forest on all cores."""
    class_name = f"RandomForest{'Regressor' if data.y.dtype.kind == 'f' else 'Classifier'}"
    forest_class = getattr(importlib.import_module(module), class_name)
    return lambda: forest_class(n_jobs=-1, random_state=0, **parameters).fit(data.x, data.y)


def prepare_predict(data: Split, module: str, **parameters: object) -> TimedCall:
    """Return a call that scores a fitted forest on the test set."""
    model = prepare_fit(data, module, **parameters)()
    return lambda: model.score(data.x_test, data.y_test)


def compute_test_error(data: Split, result: BaseEstimator | float) -> float:
    """Return 1 - accuracy or 1 - R^2 on the test set, from a fitted forest or from its score."""
    return 1 - (result.score(data.x_test, data.y_test) if hasattr(result, "score") else result)
