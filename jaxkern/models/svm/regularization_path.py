"""Fits for increasing values of C on several folds, each warm-started from the previous fit.

A fold is the full problem with its held-out variables fixed at zero, so all folds share one
`OneVsOneIndex`. The product of the kernel matrix with a solution is passed to the next solve,
which then evaluates only the columns whose coefficients change.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from jaxkern.models.svm import duals
from jaxkern.models.svm.fit import validate_cost
from jaxkern.models.svm.model import SVM, SVMKind
from jaxkern.models.svm.postprocessing import build_model
from jaxkern.models.svm.training_problem import build_training_problem
from jaxkern.models.training_set import KernelOrMatrix
from jaxkern.solvers.qp import scaling, solver_selection
from jaxkern.solvers.qp.problem import QPProblem, QPSolution, QPStart, find_feasible_start
from jaxkern.solvers.qp.settings import QPSettings
from jaxkern.support.typing import Array
from jaxkern.support.validation import validate_non_negative_scalar

Batch = TypeVar("Batch", QPProblem, QPStart)


def fit_regularization_path(
    kind: SVMKind,
    kernel: KernelOrMatrix,
    x: Array,
    y: np.ndarray,
    costs: Sequence[float],
    fold_weights: np.ndarray,
    epsilon: float,
    settings: QPSettings,
) -> Iterator[list[SVM]]:
    """Yield, for each of the increasing `costs`, a model for each row of `fold_weights`.

    The models are those of `fit_svc`, or of `fit_svr` with `epsilon` if `kind` is "regression".
    This function cannot be traced, and has no float64 fallback.
    """
    if kind == "classification" and any(len(np.unique(y[w > 0])) < 2 for w in fold_weights):
        raise ValueError("y must have two classes of positive sample_weight in every fold, got 1.")
    problem = build_training_problem(kind, kernel, x, y, fold_weights.max(0))
    build_dual: Callable[..., QPProblem] = duals.build_svc_dual
    if kind == "regression":
        width = validate_non_negative_scalar(epsilon, "epsilon", problem.dtype)
        build_dual = functools.partial(duals.build_svr_dual, epsilon=width)
    path, fold_count = [validate_cost(C, problem.dtype) for C in costs], len(fold_weights)
    matrix = solver_selection.materialize_if_cheaper(problem.matrix, settings)

    def solve_batch(dual: QPProblem, start: QPStart) -> QPSolution:
        solve = solver_selection.run_qp_solver
        return scaling.solve_rescaled(solve, matrix, dual, start, settings, problem.unit)

    def select_fold(fold: int, array: Array) -> Array:
        return array.reshape(fold_count, -1, *array.shape[1:])[fold]

    # Starting from one fit to all points leaves only a fraction of the work for each fold.
    starts = []
    for dual in problem.build_dual_problems(build_dual, path[0]):
        start = _create_warm_start(solve_batch(dual, find_feasible_start(dual)))
        starts.append(_concatenate_batches([start] * fold_count))
    data_by_batch = list(zip(*map(problem.gather_batch_data, fold_weights), strict=True))
    for C, previous_C in zip(path, [path[0], *path], strict=False):
        # Scaling by the ratio keeps variables on their bounds, and scales the product equally.
        rescale = functools.partial(operator.mul, C / previous_C if math.isfinite(C) else 1)
        batches, solutions = [], []
        for fold_data, start in zip(data_by_batch, jax.tree.map(rescale, starts), strict=True):
            dual = _concatenate_batches([build_dual(data, C) for data in fold_data])
            start = start._replace(values=find_feasible_start(dual, start.values).values)
            batches.append(dual)
            solutions.append(solve_batch(dual, start))
        starts = list(map(_create_warm_start, solutions))
        selectors = (functools.partial(select_fold, fold) for fold in range(fold_count))
        yield [build_model(problem, *jax.tree.map(f, (batches, solutions))) for f in selectors]


def _create_warm_start(solution: QPSolution) -> QPStart:
    return QPStart(
        values=solution.x, checkpoint_vector=solution.x.sum(1), checkpoint_product=solution.product
    )


def _concatenate_batches(batches: Sequence[Batch]) -> Batch:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
