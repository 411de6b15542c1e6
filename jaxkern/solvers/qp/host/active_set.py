"""One round of working sets, on the rows that shrinking retains."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxkern.solvers.qp import base, kkt, tuning, working_set
from jaxkern.solvers.qp.host.columns import Columns
from jaxkern.solvers.qp.host.subproblem import Block, SubproblemSolver
from jaxkern.solvers.qp.problem import QPProblem, apply_change
from jaxkern.support.indexing import argsort_small_integers
from jaxkern.support.typing import Array

_MAX_ACTIVE_FRACTION = 0.8
"""Shrinking is applied only if it leaves at most this fraction of the rows."""


class RoundResult(NamedTuple):
    """The end of a round."""

    values: np.ndarray
    steps: int
    gap: float
    """The KKT gap among `active_rows`, according to the incrementally updated gradient."""
    active_rows: np.ndarray
    max_diagonal: float
    is_rounding_limited: bool


class ActiveSet:
    """The variables of the active rows, and their incrementally updated product with the matrix."""

    def __init__(
        self,
        problem: QPProblem,
        values: np.ndarray,
        product: np.ndarray,
        columns: Columns,
        solver: SubproblemSolver,
        block: Block,
    ):
        self._problem, self._values, self._product = problem, values.copy(), product.copy()
        self._columns, self._solver, self._block = columns, solver, block
        self._rows, self._all_values = np.arange(len(product)), self._values
        self._retained = working_set.create_retained_set(problem, solver.size)
        self._block_rows = np.zeros(0, int)
        self._max_diagonal = 0.0

    def reduce_gap(
        self, target_gap: float, max_steps: int, shrinking: bool, report: Callable[[float], None]
    ) -> RoundResult:
        """Solve working sets until the gap is `target_gap`, or near the updates' rounding error.

        `report` receives the gap before each working set.
        """
        steps, squared_changes = 0, 0.0
        while True:
            gradients = kkt.compute_feasible_gradients(self._problem, self._values, self._product)
            interval = gradients.compute_interval()
            gap = float(interval.compute_gap())
            if not gap > target_gap or steps >= max_steps:
                return self._create_result(steps, gap, is_rounding_limited=False)
            if gap < self._estimate_min_gap(steps, squared_changes):
                return self._create_result(steps, gap, is_rounding_limited=True)
            report(gap)
            indices, tol, limit = self._list_all_variables(), target_gap, base.MAX_SMO_STEPS
            priorities = None
            if is_partial := indices is None:
                if shrinking and self._shrink_rows(gradients.get_active_mask(interval)):
                    continue
                violations = np.asarray(gradients.compute_violations(interval))
                indices = self._select_working_set(violations)
                if self._columns.buffer is not None:
                    priorities = violations.reshape(-1, len(self._product)).max(0)
                tol, limit = target_gap / 2, base.STEPS_PER_VARIABLE * indices.size
            limit = min(limit, max_steps - steps)
            count, rows, changes = self._solve_working_set(
                indices, interval, tol, is_partial, limit
            )
            steps += count
            if not len(rows):
                return self._create_result(steps, gap, is_rounding_limited=True)
            if count < limit and not is_partial:
                return self._create_result(steps, target_gap, is_rounding_limited=False)
            squared_changes += np.square(changes, dtype=float).sum()
            self._product += self._columns.compute_product(rows, changes, priorities)

    def _estimate_min_gap(self, steps: int, squared_changes: float) -> float:
        """Return the gap below which the rounding errors of the updates may prevent progress."""
        margin = kkt.ROUNDING_MARGIN if steps > base.MAX_UNCHECKED_STEPS else 1
        eps = float(np.finfo(self._block.entries.dtype).eps)
        return margin * eps * self._max_diagonal * squared_changes**0.5

    def _create_result(self, steps: int, gap: float, is_rounding_limited: bool) -> RoundResult:
        self._all_values[:, self._rows] = self._values
        fields = self._rows, self._max_diagonal, is_rounding_limited
        return RoundResult(self._all_values, steps, gap, *fields)

    def _shrink_rows(self, is_active_variable: Array) -> bool:
        """Remove the rows without an active variable and return True, unless that saves little."""
        is_active = np.asarray(is_active_variable).reshape(self._values.shape).any(0)
        rows, part_count = np.flatnonzero(is_active), len(self._values)
        # Shrinking invalidates the cache, so it is deferred until the cache has overflowed.
        if len(rows) > _MAX_ACTIVE_FRACTION * len(is_active) or self._columns.holds_all_columns:
            return False
        self._all_values[:, self._rows] = self._values
        # This maps each variable, and the sentinel, to its new index or to the new sentinel.
        is_retained = np.append(np.tile(is_active, part_count), False)
        new_indices = np.where(is_retained, np.cumsum(is_retained) - 1, part_count * len(rows))
        self._retained, self._block_rows = new_indices[self._retained], self._block_rows[:0]
        self._problem = self._problem.take_rows(rows)
        self._columns = self._columns.take_submatrix(rows)
        self._values, self._product = self._values.take(rows, 1), self._product[rows]
        self._rows = self._rows[rows]
        return True

    def _list_all_variables(self) -> np.ndarray | None:
        """Return the working set of all variables that can move, or None if they do not fit."""
        problem, size = self._problem, self._solver.shape[1]
        can_move = problem.group_by_equality(problem.lower < problem.upper)
        if max(map(np.count_nonzero, can_move)) > size:
            return None
        indices = np.full((len(can_move), size), can_move.size)
        for equality, mask in enumerate(can_move):
            members = np.flatnonzero(mask)
            indices[equality, : len(members)] = members + equality * len(mask)
        return indices

    def _select_working_set(self, violations: np.ndarray) -> np.ndarray:
        """Return the next working set with cached columns first and empty entries last."""
        indices = np.asarray(working_set.select_working_set(violations, self._retained))
        is_cached = self._columns.is_cached(indices % len(self._product))
        ranks = np.where(indices == self._values.size, 2, ~is_cached)
        return np.take_along_axis(indices, argsort_small_integers(ranks), 1)

    def _solve_working_set(
        self,
        indices: np.ndarray,
        interval: kkt.MultiplierInterval,
        tol: float,
        is_partial: bool,
        max_steps: int,
    ) -> tuple[int, np.ndarray, np.ndarray]:
        """Update the values. Return the step count, the rows that changed, and their changes."""
        problem, is_used = self._problem, indices < self._values.size
        clipped = np.where(is_used, indices, indices.min())
        rows, values = clipped % len(self._product), self._values.take(clipped)
        self._load_block(rows.ravel()[: np.flatnonzero(is_used)[-1] + 1])
        # Equal bounds fix the empty entries of the working set.
        lower, upper = (np.where(is_used, bound.take(clipped), values) for bound in problem.bounds)
        # Centering preserves the differences between gradients in a narrower dtype.
        gradient = self._product[rows] + problem.linear.take(clipped) - interval.compute_midpoint()
        vectors = np.array([gradient, lower - values, upper - values])
        gap_fraction = tuning.HOST_TUNING.subproblem_gap_fraction * is_partial
        change, steps = self._solver.minimize_subproblem(
            self._block, vectors, tol, gap_fraction, max_steps
        )
        updated = np.asarray(apply_change(values, change, lower, upper))
        has_changed = updated != values
        self._values.put(clipped[has_changed], updated[has_changed])
        if is_partial:
            is_free = (updated > lower) & (updated < upper)
            self._retained = np.asarray(
                working_set.select_retained_set(indices, is_free, has_changed)
            )
        return steps, rows[has_changed], (updated - values)[has_changed]

    def _load_block(self, rows: np.ndarray) -> None:
        if not np.array_equal(rows, self._block_rows):
            block = self._block.resize_corner(len(rows))
            self._columns.write_block(rows, block)
            self._max_diagonal = max(self._max_diagonal, float(abs(block.diagonal()).max()))
            self._block_rows = rows
