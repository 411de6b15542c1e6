"""The numerical stage of a fit: solving the dual problems at a tolerance that suits their scale."""

import dataclasses
import functools
from collections.abc import Sequence

import equinox as eqx
import numpy as np

from jaxkern.models.svm.training_problem import SVMTrainingProblem
from jaxkern.solvers.qp import scaling
from jaxkern.solvers.qp.implicit_differentiation import solve_with_implicit_gradients
from jaxkern.solvers.qp.problem import QPProblem, QPSolution, find_feasible_start
from jaxkern.solvers.qp.settings import QPSettings
from jaxkern.support import tracers
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array, ArrayLike, Scalar
from jaxkern.support.validation import as_array, as_finite_arrays

# A feature-space variance between this and 1 is treated as 1.
_MIN_UNSCALED_VARIANCE = 1 / 32
# The error of a nu classifier's decision values may reach this multiple of the tolerance.
_NU_TOL_MULTIPLE = 10
_MIN_TOL_FACTOR = 1e-3


def solve_dual_problems(
    problem: SVMTrainingProblem,
    duals: Sequence[QPProblem],
    start: ArrayLike | None,
    settings: QPSettings,
    initial_values: Sequence[Scalar] = (),
) -> list[QPSolution]:
    """Solve each batch of `duals`, from a feasible point near the coefficients `start`.

    `initial_values` replaces `start` by the variables of each batch.
    """
    initial_values = initial_values or _gather_initial_values(problem, duals, start)
    solve = functools.partial(scaling.solve_rescaled, solve_with_implicit_gradients, problem.matrix)
    return [
        solve(dual, find_feasible_start(dual, values), settings, problem.unit)
        for dual, values in zip(duals, initial_values, strict=True)
    ]


def _gather_initial_values(
    problem: SVMTrainingProblem, duals: Sequence[QPProblem], start: ArrayLike | None
) -> Sequence[Scalar]:
    """Validate the coefficients `start`, and return them as the variables of each batch."""
    if start is None:
        return [0] * len(duals)
    arrays = as_finite_arrays(problem.dtype, start=as_array(start, "start"))
    (coefficients,) = tracers.convert_concrete_to_numpy(arrays)
    if coefficients.shape != problem.index.pair_indices.shape:
        raise ValueError(
            "start must be the coefficients of a model fitted to the same points: expected shape "
            f"{problem.index.pair_indices.shape}, got {coefficients.shape}."
        )
    xp, initial_values = get_array_namespace(coefficients, duals), []
    for batch, dual in zip(problem.index.batches, duals, strict=True):
        values = xp.asarray(coefficients)[batch.row_indices, batch.column_indices]
        values = values * (batch.signs != 0)
        # The equality constraints of the nu formulations fix the 1-norm of the coefficients.
        required_norm, norm = xp.abs(dual.totals).sum(1), xp.abs(values).sum(1)
        is_scaled = (required_norm > 0) & (norm > 0)
        ratio = xp.where(is_scaled, required_norm / xp.where(is_scaled, norm, 1), 1)
        initial_values.append((values * ratio[:, None])[:, None])
    return initial_values


def solve_homogeneous_duals(
    problem: SVMTrainingProblem,
    duals: Sequence[QPProblem],
    nu: Scalar,
    start: ArrayLike | None,
    settings: QPSettings,
) -> tuple[SVMTrainingProblem, list[QPSolution]]:
    """Solve duals without a linear term, and return `problem` with the `unit` that was used.

    The unit is the effect of one coefficient on the gradient: a typical weight times the variance
    of the points in feature space. An eager call first assumes a variance of 1, and estimates it
    only if the solution contradicts that. A traced call always estimates it.
    """
    weights = problem.training.weights
    xp = get_array_namespace(weights, nu)
    weight = xp.minimum(scaling.compute_typical_magnitude(weights), nu * weights.sum())

    def solve_for_variance(variance: Scalar) -> tuple[SVMTrainingProblem, list[QPSolution]]:
        unit = scaling.choose_unit(weight * variance, problem.dtype)
        scaled_problem = dataclasses.replace(problem, unit=unit)
        return scaled_problem, solve_dual_problems(scaled_problem, duals, start, settings)

    attempt = None
    if tracers.is_eager((problem.matrix, problem.index.labels, weight, start, settings.tol)):
        _, solutions = attempt = solve_for_variance(1)
        ranges = np.concatenate(list(map(compute_decision_range, duals, solutions)))
        if scaling.has_absolute_tolerance(ranges / weight).all():
            return attempt
    indices = np.flatnonzero(weights) if xp is np else np.arange(len(weights))
    variance = scaling.estimate_feature_variance(problem.matrix, indices)
    is_near_one = (variance >= _MIN_UNSCALED_VARIANCE) & (variance <= 1)
    if attempt and is_near_one:
        return attempt
    return solve_for_variance(get_array_namespace(variance).where(is_near_one, 1, variance))


def refine_nu_solutions(
    problem: SVMTrainingProblem,
    duals: Sequence[QPProblem],
    solutions: list[QPSolution],
    settings: QPSettings,
) -> list[QPSolution]:
    """Solve a nu classifier's duals again at a lower tolerance, if their margin is small.

    Dividing by the margin amplifies the error, so a fixed KKT gap may leave no correct digit.
    """
    xp = get_array_namespace(duals, solutions)
    margins = [
        xp.where(solution.x.any((1, 2)), compute_nu_margin(solution.multiplier) / problem.unit, 1)
        for solution in solutions
    ]
    factor = xp.clip(_NU_TOL_MULTIPLE * xp.concatenate(margins).min(), _MIN_TOL_FACTOR, 1)
    if settings.max_iter is not None or tracers.is_concretely_true(~(factor < 1)):
        return solutions
    settings = dataclasses.replace(settings, tol=factor * settings.tol)
    refined = solve_dual_problems(problem, duals, None, settings, [s.x for s in solutions])
    return [
        eqx.tree_at(lambda s: s.record.iterations, second, first.iterations + second.iterations)
        for first, second in zip(solutions, refined, strict=True)
    ]


def compute_nu_margin(multipliers: Array) -> Array:
    """Return the functional margin of nu classifiers from their (problems, 2) multipliers."""
    return (multipliers[:, 0] - multipliers[:, 1]) / 2


def compute_decision_range(dual: QPProblem, solution: QPSolution) -> Array:
    """Return each problem's range of training decisions, or infinity if it has no support."""
    xp, is_used = get_array_namespace(dual, solution), (dual.lower < dual.upper).any(1)
    maximum = xp.where(is_used, solution.product, -np.inf).max(1)
    minimum = xp.where(is_used, solution.product, np.inf).min(1)
    return xp.where(solution.x.any((1, 2)), maximum - minimum, np.inf)
