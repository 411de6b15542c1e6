"""Solving one problem by iterative refinement.

Each round solves for a change of the variables, and the gradient is then recomputed at full
accuracy. The errors of a round are relative to its change, so it can use float32 and a matrix
without an error bound. If a recomputation shows them to be too large, later rounds are exact.
"""

from collections.abc import Callable

import numpy as np

from jaxkern.linalg import HostMatrix
from jaxkern.solvers.qp import base, kkt
from jaxkern.solvers.qp.host.active_set import ActiveSet, RoundResult
from jaxkern.solvers.qp.host.columns import Columns
from jaxkern.solvers.qp.host.subproblem import SubproblemSolver
from jaxkern.solvers.qp.problem import BOUND_EPS_MULTIPLE, QPIterate, QPProblem, QPStart
from jaxkern.solvers.qp.settings import QPSettings
from jaxkern.solvers.qp.sparse_matvec import shuffle_nonzero_indices
from jaxkern.support.convergence import compute_progress_fraction
from jaxkern.support.typing import Array

_MIN_SINGLE_BLOCK_GAP_FRACTION = 1e-4
"""Without shrinking, only the precision of float32 limits the progress of a round."""
_MAX_ERROR_FRACTION = 0.25
"""A round is accurate if its gap is wrong by at most this fraction of the gap before it."""
_FLOAT32 = np.dtype(np.float32)


class Refinement:
    """The solver of one problem without padding, whose matrix is `columns.matrix`.

    `report_progress` receives fractions from 0 to 1, and may raise to cancel the solve.
    """

    def __init__(
        self,
        problem: QPProblem,
        columns: Columns,
        solver: SubproblemSolver,
        settings: QPSettings,
        report_progress: Callable[[float], None],
    ):
        self._problem, self._columns, self._solver = problem, columns, solver
        self._settings, self._report_progress = settings, report_progress
        self._dtype, self._tol = problem.linear.dtype, np.asarray(settings.tol)
        self._monitor = base.ConvergenceMonitor.create_initial(self._dtype)
        self._may_be_unbounded = not problem.has_finite_bounds
        # Cached columns serve the recomputations too, so they must be exact.
        matrix = columns.matrix
        approximation = matrix.approximate_in_float32() if columns.buffer is None else matrix
        self._approximate_columns = columns if approximation is matrix else Columns(approximation)
        has_approximation = approximation is not matrix or self._dtype != _FLOAT32
        self._is_exact = self._may_be_unbounded or not has_approximation

    def solve_problem(self, start: QPStart, iterations: int) -> QPIterate:
        """Return the final point. `iterations` is the number of steps that led to `start`."""
        problem, values, is_stalled = self._problem, np.asarray(start.values), False
        checkpoint = self._recompute_product(base.GradientCheckpoint.from_start(start), values)
        product, max_diagonal = np.asarray(checkpoint.product), np.zeros((), self._dtype)
        if values.any():
            max_diagonal = _sample_max_diagonal(self._columns.matrix)
        while True:
            if self._may_be_unbounded:
                scale = np.asarray(base.compute_ray_scale(problem, values, product))
                values, product = scale * values, scale * product
            interval = kkt.compute_feasible_gradients(problem, values, product).compute_interval()
            gap = interval.compute_gap()
            noise = kkt.estimate_rounding_error(values, product, interval, max_diagonal)
            self._monitor = self._monitor.record_check(gap, noise)
            max_steps = (self._settings.max_iter or 0) - iterations
            must_terminate = is_stalled or max_steps <= 0
            if must_terminate or self._monitor.should_terminate(gap, noise, self._tol):
                return QPIterate(values, product, max_diagonal, np.array(iterations, np.int32))
            result = self._run_round(values, product, float(gap), noise, max_steps)
            if not (self._is_exact or _restore_constraints(problem, values, result.values)):
                self._is_exact = True
                continue
            updated = self._recompute_product(checkpoint, result.values)
            if not (self._is_exact or self._is_accurate(result, updated.product, float(gap))):
                self._is_exact = True
                continue
            is_stalled = self._is_exact and np.array_equal(result.values, values)
            values, product, checkpoint = result.values, np.asarray(updated.product), updated
            iterations += result.steps
            max_diagonal = np.maximum(max_diagonal, result.max_diagonal)
            self._is_exact |= result.is_rounding_limited

    def _run_round(
        self, values: np.ndarray, product: np.ndarray, gap: float, noise: Array, max_steps: int
    ) -> RoundResult:
        def report_gap(gap: float) -> None:
            fraction = compute_progress_fraction(self._monitor.max_gap, np.array(gap), self._tol)
            self._report_progress(float(fraction))

        can_shrink = values.size > self._solver.size
        fraction = base.RECOMPUTE_GAP_FRACTION if can_shrink else _MIN_SINGLE_BLOCK_GAP_FRACTION
        target_gap = max(float(base.compute_inner_tolerance(self._tol, noise)), fraction * gap)
        if self._may_be_unbounded:
            # Only a check between two rounds follows a ray.
            max_steps = min(max_steps, base.MAX_SMO_STEPS)
        columns = self._columns if self._is_exact else self._approximate_columns
        block = self._solver.get_block(self._dtype if self._is_exact else _FLOAT32)
        active_set = ActiveSet(self._problem, values, product, columns, self._solver, block)
        return active_set.reduce_gap(target_gap, max_steps, self._settings.shrinking, report_gap)

    def _recompute_product(
        self, checkpoint: base.GradientCheckpoint, values: np.ndarray
    ) -> base.GradientCheckpoint:
        checkpoint, terms = checkpoint.advance_to(values.sum(0))
        if not (count := np.count_nonzero(terms)):
            return checkpoint
        columns = shuffle_nonzero_indices(terms != 0)[:count]
        product = checkpoint.product + self._columns.compute_product(
            columns, np.asarray(terms)[columns]
        )
        return checkpoint._replace(product=product.astype(self._dtype, copy=False))

    def _is_accurate(self, result: RoundResult, product: Array, initial_gap: float) -> bool:
        rows = result.active_rows
        arrays = self._problem.take_rows(rows), result.values[:, rows], product[rows]
        gap = kkt.compute_feasible_gradients(*arrays).compute_interval().compute_gap()
        return bool(gap <= result.gap + _MAX_ERROR_FRACTION * initial_gap)


def _restore_constraints(problem: QPProblem, previous: np.ndarray, values: np.ndarray) -> bool:
    """Remove the float32 rounding errors of a round from `values`. Return whether that succeeded.

    They leave variables next to their bounds, and violate the equalities.
    """
    if values.dtype == _FLOAT32:
        return bool(np.isfinite(values).all())
    change = values - previous
    error = BOUND_EPS_MULTIPLE * np.finfo(_FLOAT32).eps * abs(change).max()
    lower_slack, upper_slack = values - problem.lower, problem.upper - values
    slack = np.minimum(lower_slack, upper_slack)
    is_near = (slack <= error) & (change != 0)
    nearest_bound = np.where(lower_slack < upper_slack, problem.lower, problem.upper)
    values[is_near], slack[is_near] = nearest_bound[is_near], 0
    rows, slacks = problem.group_by_equality(values), problem.group_by_equality(slack)
    for row, row_slack, total in zip(rows, slacks, problem.totals, strict=True):
        deficit, index = total - row.sum(), row_slack.argmax()
        if abs(deficit) < row_slack[index]:
            row[index] += deficit
        elif not abs(deficit) <= np.finfo(row.dtype).eps * abs(row).sum():
            return False
    return True


def _sample_max_diagonal(matrix: HostMatrix) -> np.ndarray:
    """An optimal start needs no working set, but its rounding error must still be estimated."""
    rows = np.arange(min(matrix.shape[0], base.DIAGONAL_SAMPLE_SIZE))
    block = np.empty((len(rows), len(rows)), matrix.dtype)
    matrix.take_submatrix(rows, rows).write_entries(block)
    return abs(block.diagonal()).max()
