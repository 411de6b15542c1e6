"""Support vector machine fits in any library with scikit-learn's interface, and their KKT gaps."""

import dataclasses
import importlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics.pairwise import rbf_kernel

from bench import datasets
from bench.cases import TimedCall

_DEFAULT_PARAMETERS: dict[str, float | str] = {"C": 10, "gamma": "scale"}
PARAMETERS: dict[str, dict[str, float | str]] = {
    "a9a": {"C": 1, "gamma": 0.05},
    "ijcnn1": {"C": 32, "gamma": 2},
    "letter": {"C": 16, "gamma": 4},
    "usps": _DEFAULT_PARAMETERS,
    "shuttle": _DEFAULT_PARAMETERS,
    "fashion_mnist": _DEFAULT_PARAMETERS,
    "california_housing": {"C": 10, "gamma": 0.3},
    "synthetic": {"C": 3, "gamma": "scale"},
}
CACHE_MEGABYTES = 2000
GRID = {"C": [0.1, 0.3, 1, 3, 10], "gamma": [0.01, 0.05, 0.25]}

KKT_TOLERANCE = 2e-3
"""Every library runs with tol=1e-3. The remainder allows for float32 kernel values."""

_BLOCK_ROWS = 1024
# A coefficient within this fraction of C from a bound is treated as equal to the bound.
_BOUND_TOLERANCE = 1e-6


@dataclasses.dataclass(frozen=True)
class SVMWorkload:
    """A data set, with the class name and the parameters of the estimator."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    estimator_name: str
    parameters: dict[str, object]

    @classmethod
    def from_dataset(
        cls, name: str, dtype: str, row_count: int | None = None, **parameters: object
    ) -> Self:
        """Return about `row_count` rows of a public data set, or synthetic rows of 40 features."""
        if name == "synthetic":
            from sklearn.datasets import make_classification

            x, y = make_classification(row_count, 40, n_informative=12, flip_y=0.02, random_state=0)
            data = datasets.Split(x, y, x[::4], y[::4])
        else:
            data = datasets.load_split(name)
        x, y, x_test, _ = data.subsample_rows(row_count).cast_points(dtype)
        return cls(x, y, x_test, get_estimator_name(name), get_parameters(name) | parameters)

    def create_estimator(self, module: str, **parameters: object) -> BaseEstimator:
        """Return the unfitted estimator from `module`."""
        estimator_class = getattr(importlib.import_module(module), self.estimator_name)
        return estimator_class(**self.parameters | parameters)

    def compute_kkt_gap(self, model: BaseEstimator) -> float:
        """Return the maximum KKT gap over the binary problems of `model`, recomputed in float64."""
        model = getattr(model, "best_estimator_", model)
        gamma, is_regression, gaps = model.gamma, self.estimator_name == "SVR", []
        gamma = 1 / (self.x.shape[1] * self.x.var(dtype=float)) if gamma == "scale" else gamma
        epsilon = model.epsilon if is_regression else 0
        for rows, targets, support, coefficients in iterate_binary_problems(model, self.y):
            decisions = _evaluate_expansion(self.x[rows], self.x[support], coefficients, gamma)
            gradient = decisions - targets
            # The signed dual variables, divided by C.
            duals = np.zeros(len(self.x))
            duals[support] = coefficients / model.C
            duals = duals[rows]
            lower = np.where(is_regression | (targets < 0), -1, 0)
            upper = np.where(is_regression | (targets > 0), 1, 0)
            gradient_up = gradient + np.where(duals >= -_BOUND_TOLERANCE, epsilon, -epsilon)
            gradient_low = gradient + np.where(duals > _BOUND_TOLERANCE, epsilon, -epsilon)
            can_increase = duals < upper - _BOUND_TOLERANCE
            can_decrease = duals > lower + _BOUND_TOLERANCE
            gaps.append(gradient_low[can_decrease].max() - gradient_up[can_increase].min())
        return max(gaps)


class BinaryProblem(NamedTuple):
    """One dual problem of a fitted SVM. `rows` and `support` index the training set."""

    rows: np.ndarray
    targets: np.ndarray
    support: np.ndarray
    coefficients: np.ndarray


def get_estimator_name(dataset: str) -> str:
    """Return the class name of the SVM for the targets of `dataset`."""
    return "SVR" if dataset in datasets.REGRESSION_DATASETS else "SVC"


def get_parameters(dataset: str) -> dict[str, object]:
    """Return the parameters that every library gets for `dataset`."""
    return {**PARAMETERS.get(dataset, _DEFAULT_PARAMETERS), "cache_size": CACHE_MEGABYTES}


def iterate_binary_problems(model: BaseEstimator, y: np.ndarray) -> Iterator[BinaryProblem]:
    """Yield the problem of each class pair of a classifier, or the one problem of a regressor."""
    dual_coef = model.dual_coef_.astype(float)
    if not hasattr(model, "classes_"):
        yield BinaryProblem(np.arange(len(y)), y, model.support_, dual_coef[0])
        return
    labels, class_count = np.searchsorted(model.classes_, y), len(model.classes_)
    support_labels = labels[model.support_]
    for i, j in itertools.combinations(range(class_count), 2):
        coefficients = np.select(
            [support_labels == i, support_labels == j], [dual_coef[j - 1], dual_coef[i]]
        )
        rows = np.flatnonzero((labels == i) | (labels == j))
        # scikit-learn reverses the sign for two classes.
        targets = np.where(labels[rows] == (j if class_count == 2 else i), 1, -1)
        is_support = coefficients != 0
        yield BinaryProblem(rows, targets, model.support_[is_support], coefficients[is_support])


def compute_dual_objective(
    model: BaseEstimator, x: np.ndarray, y: np.ndarray, gamma: float
) -> float:
    """Return the sum of the dual objectives of an RBF classifier, in float64."""
    objective = 0.0
    for _, _, support, coefficients in iterate_binary_problems(model, y):
        decisions = _evaluate_expansion(x[support], x[support], coefficients, gamma)
        objective += coefficients @ decisions / 2 - abs(coefficients).sum()
    return objective


def prepare_fit_and_predict(workload: SVMWorkload, module: str) -> TimedCall:
    """Return a call that fits a model, predicts the test points, and returns the model."""
    model = workload.create_estimator(module)

    def fit_and_predict() -> BaseEstimator:
        model.fit(workload.x, workload.y).predict(workload.x_test)
        return model

    return fit_and_predict


def prepare_fit(
    workload: SVMWorkload, module: str, platform: str | None = None, **parameters: object
) -> TimedCall:
    """Return a call that fits a model on `platform`."""
    model = workload.create_estimator(module, **parameters)

    def fit_model() -> BaseEstimator:
        with jax.default_device(platform):
            return model.fit(workload.x, workload.y)

    return fit_model


def prepare_search(workload: SVMWorkload, module: str, n_jobs: int | None = None) -> TimedCall:
    """Return a call that searches `GRID` with 5-fold cross-validation and refits the best model."""
    model = workload.create_estimator(module)
    if module == "jaxkern":
        search = importlib.import_module(module).SVMSearchCV(model, GRID, cv=5)
    else:
        from sklearn.model_selection import GridSearchCV

        search = GridSearchCV(model, GRID, cv=5, n_jobs=n_jobs)
    return lambda: search.fit(workload.x, workload.y)


def _evaluate_expansion(
    x: np.ndarray, support_vectors: np.ndarray, coefficients: np.ndarray, gamma: float
) -> np.ndarray:
    y = support_vectors.astype(float)
    blocks = np.array_split(x, math.ceil(len(x) / _BLOCK_ROWS))
    return np.concatenate(
        [rbf_kernel(block.astype(float), y, gamma=gamma) @ coefficients for block in blocks]
    )
