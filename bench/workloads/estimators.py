"""A fit and a prediction, for any estimator of jaxkern, scikit-learn or scikit-learn-intelex."""

import importlib
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator

from bench.cases import INTELEX, JAXKERN, SKLEARN, Implementation, TimedCall
from bench.datasets import Split

_RBF = {"kernel": "rbf", "gamma": 0.05}
_SEEDED = {"random_state": 0}
_FOREST = {"n_jobs": -1, **_SEEDED}
KERNEL_ESTIMATORS: dict[str, dict[str, object]] = {
    "SVC": {},
    "NuSVC": {},
    "SVR": {},
    "NuSVR": {},
    "OneClassSVM": {},
    "KernelRidge": _RBF,
    "KernelPCA": {"n_components": 5, **_RBF},
    "Nystroem": {"n_components": 50, **_RBF, **_SEEDED},
    "EmpiricalKernelMap": {},
    "RandomFourierFeatures": _SEEDED,
    "KernelDiscriminant": {},
    "TargetClassDiscriminant": {},
}
ESTIMATORS = KERNEL_ESTIMATORS | {
    "RandomForestClassifier": _FOREST,
    "RandomForestRegressor": _FOREST,
    "ExtraTreesClassifier": _FOREST,
    "ExtraTreesRegressor": _FOREST,
    "RandomFernsClassifier": _SEEDED,
}
_PEER_MODULES = {
    **dict.fromkeys(["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"], "svm"),
    **{name: "ensemble" for name, parameters in ESTIMATORS.items() if parameters is _FOREST},
    "KernelRidge": "kernel_ridge",
    "KernelPCA": "decomposition",
    "Nystroem": "kernel_approximation",
}
_TRANSFORMERS = "KernelPCA", "Nystroem", "EmpiricalKernelMap", "RandomFourierFeatures"
_DIGITS_TRAIN_ROWS = 1400
_PROBE_ALPHA = 1e-3


class EstimatorWorkload(NamedTuple):
    """A class name, its parameters, and the data to fit and predict."""

    name: str
    parameters: Mapping[str, object]
    data: Split

    @classmethod
    def generate_synthetic(cls, name: str, row_count: int, dtype: type) -> Self:
        """Return standard normal points of 10 features, which are also the test points."""
        rng = np.random.default_rng(row_count)
        x = rng.standard_normal((row_count, 10)).astype(dtype)
        signal = np.sin(x[:, 0]) + x[:, 1] * (1 + x[:, 2] / 2) + rng.normal(0, 0.2, row_count)
        y = signal if _has_real_targets(name) else signal > 0
        return cls(name, ESTIMATORS[name], Split(x, y, x, y))

    @classmethod
    def load_digits(cls, name: str) -> Self:
        """Return scikit-learn's 8 x 8 digits in float64: 1400 to fit and 397 to predict."""
        from sklearn.datasets import load_digits

        x, y = load_digits(return_X_y=True)
        y = y == 3 if name == "TargetClassDiscriminant" else y
        x, y, n = x / 16, y.astype(float) if _has_real_targets(name) else y, _DIGITS_TRAIN_ROWS
        return cls(name, ESTIMATORS[name], Split(x[:n], y[:n], x[n:], y[n:]))

    def crop_data(self) -> Self:
        """Return the workload without its last feature, and without 3 rows of each part."""
        x, y, x_test, y_test = (array[3:] for array in self.data)
        return self._replace(data=Split(x[:, :-1].copy(), y, x_test[:, :-1].copy(), y_test))

    def create_estimator(self, library: str) -> BaseEstimator:
        """Import the class from `library`, and return an unfitted instance."""
        package = {SKLEARN: "sklearn", INTELEX: "sklearnex"}.get(library)
        module = f"{package}.{_PEER_MODULES[self.name]}" if package else "jaxkern"
        return getattr(importlib.import_module(module), self.name)(**self.parameters)

    def compute_error(self, outputs: np.ndarray) -> float:
        """Return the error rate for labels, and 1 - R^2 for values or for a regression on features.

        For novelty detection it is the distance of the outlier fraction from the default nu=0.5.
        """
        y = self.data.y_test
        if self.name == "OneClassSVM":
            return abs(np.mean(outputs < 0) - 0.5)
        if not _has_real_targets(self.name):
            return np.mean(outputs != y)
        if self.name in _TRANSFORMERS:
            features = outputs - outputs.mean(0, np.float64)
            covariance = features.T @ features + _PROBE_ALPHA * np.eye(features.shape[1])
            outputs = features @ np.linalg.solve(covariance, features.T @ y) + y.mean()
        return np.mean((outputs - y) ** 2) / y.var()


def get_tolerance(name: str) -> float:
    """Return the largest `EstimatorWorkload.compute_error` of a correct estimator `name`."""
    # Five principal components explain only part of a target.
    return 0.95 if name == "KernelPCA" else 0.5


def build_implementations(name: str) -> dict[str, Implementation[EstimatorWorkload]]:
    """Return `prepare_fit_and_apply` for each library that has the estimator `name`."""
    libraries = [JAXKERN, SKLEARN] if name in _PEER_MODULES else [JAXKERN]
    if _PEER_MODULES.get(name) in ("svm", "ensemble") and name != "OneClassSVM":
        libraries.append(INTELEX)
    return {library: partial(prepare_fit_and_apply, library=library) for library in libraries}


def prepare_fit_and_apply(workload: EstimatorWorkload, library: str = JAXKERN) -> TimedCall:
    """Return a call that fits the estimator, and predicts or transforms the test points."""
    model, (x, y, x_test, _) = workload.create_estimator(library), workload.data
    method = "transform" if workload.name in _TRANSFORMERS else "predict"
    return lambda: getattr(model.fit(x, y), method)(x_test)


def prepare_grid_search(
    workload: EstimatorWorkload, grid: Mapping[str, list], library: str, n_jobs: int | None = None
) -> TimedCall:
    """Return a call that searches `grid` with 5 folds, refits, and predicts the test points."""
    from sklearn.model_selection import GridSearchCV

    search = GridSearchCV(workload.create_estimator(library), grid, cv=5, n_jobs=n_jobs)
    return lambda: search.fit(workload.data.x, workload.data.y).predict(workload.data.x_test)


def _has_real_targets(name: str) -> bool:
    return name.endswith(("SVR", "Ridge", "Regressor")) or name in _TRANSFORMERS
