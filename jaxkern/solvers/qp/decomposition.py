"""Working-set decomposition, with shrinking and a column cache."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.solvers.qp import base, kkt, smo, working_set
from jaxkern.solvers.qp.base import ConvergenceMonitor, QPInput, QPSolver, compute_ray_scale
from jaxkern.solvers.qp.column_cache import CacheIndex, ColumnCache
from jaxkern.solvers.qp.problem import QPIterate, QPProblem, Subproblem, apply_change
from jaxkern.solvers.qp.sparse_matvec import IndexList, SparseVector
from jaxkern.support import convergence, xla_workarounds
from jaxkern.support.indexing import argsort_mask, gather_in_bounds
from jaxkern.support.iterative_solver import apply_if
from jaxkern.support.typing import Array, PyTree

_SUBPROBLEM_GAP_FRACTION = 0.35
"""A subproblem ends when its gap falls by this factor, as other variables then violate more."""
_MAX_ACTIVE_TILE_FRACTION = 0.9
"""Shrinking is applied only if it leaves at most this fraction of the row tiles."""


class _State(NamedTuple):
    values: Array
    product: Array
    """K times the sum of the parts, in `active_rows`, once all `pending_updates` are applied."""
    pending_updates: SparseVector
    applied_count: jax.Array
    """The number of `pending_updates` that `product` includes."""
    is_active: jax.Array
    active_rows: IndexList
    retained_set: Array
    """The half of the last working set that the next one includes."""
    checkpoint: base.GradientCheckpoint
    cache_index: CacheIndex | None
    monitor: ConvergenceMonitor
    max_diagonal: jax.Array
    iterations: jax.Array
    checked_iteration: jax.Array
    """The value of `iterations` at the last check."""
    target_gap: Array
    """The gap at which the next recomputation is due."""
    is_recomputed: jax.Array
    """Whether `product` comes from a recomputation, with no subproblem solved since."""
    is_stalled: jax.Array
    """Whether a subproblem on a recomputed gradient changed no variable."""
    done: Array
    progress: Array


class DecompositionSolver(QPSolver[_State]):
    """The method of Joachims (1999), with the large working sets of Wen and others (2018).

    The solver runs SMO on a working set of the largest violators, and updates the gradient from the
    columns of the variables that changed. Shrinking excludes variables that stay on a bound from
    those updates. It terminates only on a gradient that was recomputed for all variables.

    A step takes the first transition whose condition holds. It then applies up to
    `working_set_size` pending updates, which bounds its cost.

    ========================== ====================================================================
    Condition                  Transition
    ========================== ====================================================================
    Updates are pending        None.
    `is_recomputed`            Check the gap. Set `done`, or else proceed as in the last row.
    The gap is at its target,  Activate all rows, queue the terms of the product as pending updates,
    or a limit is reached      and set `is_recomputed`.
    Otherwise                  Shrink, solve a working set, queue its changes as pending updates,
                               and clear `is_recomputed`.
    ========================== ====================================================================
    """

    shrinking: np.bool_
    smo_backend: smo.SMOBackend = eqx.field(static=True)
    working_set_size: int = eqx.field(static=True)
    cached_tiles: int = eqx.field(static=True)
    compiler_options = xla_workarounds.NO_TREE_REDUCTIONS

    @property
    def _cache(self) -> ColumnCache:
        return ColumnCache(self.matvec, self.cached_tiles)

    def create_workspace(self) -> jax.Array | None:
        return self._cache.allocate_buffer(self.tol.dtype) if self.cached_tiles else None

    def init(self, qp_input: QPInput) -> _State:
        problem, start = qp_input
        size, dtype = len(problem.row_indices), start.values.dtype
        all_rows = IndexList.from_prefix(problem.row_count, size)
        # An optimal start needs no working set, but its rounding error must still be estimated.
        sample = jnp.asarray(problem.row_indices)[: base.DIAGONAL_SAMPLE_SIZE]
        return _State(
            values=start.values,
            product=start.checkpoint_product,
            pending_updates=SparseVector(all_rows.indices, jnp.zeros(size, dtype), jnp.int32(0)),
            applied_count=jnp.int32(0),
            is_active=jnp.ones(size, bool),
            active_rows=all_rows,
            retained_set=jnp.asarray(
                working_set.create_retained_set(problem, self.working_set_size)
            ),
            checkpoint=base.GradientCheckpoint.from_start(start),
            cache_index=self._cache.create_index(size) if self.cached_tiles else None,
            monitor=ConvergenceMonitor.create_initial(dtype),
            max_diagonal=abs(self.matvec.accessor.get_diagonal(sample)).max(),
            iterations=jnp.int32(0),
            checked_iteration=jnp.int32(0),
            target_gap=jnp.full((), np.inf, dtype),
            is_recomputed=jnp.bool(False),
            is_stalled=jnp.bool(False),
            done=jnp.bool(False),
            progress=jnp.zeros((), dtype),
        )

    def step(self, qp_input: QPInput, state: _State, buffer: PyTree) -> tuple[_State, PyTree]:
        (problem, _), is_current = qp_input, state.applied_count >= state.pending_updates.length
        state = apply_if(is_current, functools.partial(self._apply_transition, problem), state)

        updates = state.pending_updates.get_window(state.applied_count, self.working_set_size)
        operands = state.product, problem.row_indices, state.active_rows, updates
        if (index := state.cache_index) is None:
            product = self.matvec.add_product(*operands)
        else:
            product, index, buffer = self._cache.add_product(*operands, index, buffer)
        count = state.applied_count + updates.length
        return state._replace(product=product, applied_count=count, cache_index=index), buffer

    def finish(self, qp_input: QPInput, state: _State) -> QPIterate:
        return QPIterate(state.values, state.product, state.max_diagonal, state.iterations)

    def _apply_transition(self, problem: QPProblem, state: _State) -> _State:
        """Terminate, begin a recomputation or solve a working set. No update may be pending."""
        if self.may_be_unbounded:
            # A recomputed product is about to enter the checkpoint, so it must not be scaled.
            scale = compute_ray_scale(problem, state.values, state.product)
            scale = jnp.where(state.is_recomputed, 1, scale)
            state = state._replace(values=scale * state.values, product=scale * state.product)
        values, (lower, upper), equalities = state.values, problem.bounds, problem.equality_count
        gradient = state.product + problem.linear
        can_increase = state.is_active & (values < upper)
        can_decrease = state.is_active & (values > lower)
        gradients = kkt.FeasibleGradients.from_gradient(
            gradient, can_increase, can_decrease, equalities
        )
        interval = gradients.compute_interval()
        gap = interval.compute_gap()
        noise = kkt.estimate_rounding_error(values, state.product, interval, state.max_diagonal)
        must_terminate = state.is_stalled | (state.iterations >= self.max_iter)

        def check_gap(state: _State) -> _State:
            monitor = state.monitor.record_check(gap, noise)
            return state._replace(
                checkpoint=state.checkpoint._replace(product=state.product),
                monitor=monitor,
                checked_iteration=state.iterations,
                target_gap=base.RECOMPUTE_GAP_FRACTION * gap,
                done=monitor.should_terminate(gap, noise, self.tol) | must_terminate,
            )

        def update_values(state: _State) -> _State:
            state = self._shrink_rows(state, gradients.get_active_mask(interval))
            violations, retained = gradients.compute_violations(interval), state.retained_set
            rows = lax.rem(retained, np.int32(len(state.is_active)))
            retained = jnp.where(gather_in_bounds(state.is_active, rows), retained, values.size)
            indices = working_set.select_working_set(violations, retained)
            if (index := state.cache_index) is not None:
                index = self._cache.schedule_prefetch(index, state.active_rows, violations, indices)
                state = state._replace(cache_index=index)
            return self._solve_working_set(problem, state, indices, tol / 2)

        state = apply_if(state.is_recomputed, check_gap, state)
        tol = base.compute_inner_tolerance(self.tol, noise)
        is_overdue = state.iterations - state.checked_iteration > base.MAX_UNCHECKED_STEPS
        is_overdue &= gap < kkt.ROUNDING_MARGIN * noise
        is_at_target = ~(gap > jnp.maximum(state.target_gap, tol))
        must_recompute = ~state.is_recomputed & (is_at_target | must_terminate | is_overdue)
        progress = convergence.compute_progress_fraction(state.monitor.max_gap, gap, self.tol)
        state = state._replace(progress=progress)
        state = apply_if(must_recompute, functools.partial(_begin_recomputation, problem), state)
        return apply_if(~state.done & ~must_recompute, update_values, state)

    def _shrink_rows(self, state: _State, is_active_variable: Array) -> _State:
        mask = jnp.any(is_active_variable.reshape(-1, len(state.product)), 0)
        tile_count = self.matvec.count_tiles(mask.sum(dtype=jnp.int32))
        max_tiles = _MAX_ACTIVE_TILE_FRACTION * self.matvec.count_tiles(state.active_rows.length)
        should_shrink = self.shrinking & (tile_count <= max_tiles)
        if state.cache_index is not None:
            # Shrinking invalidates the cache, so it is deferred until the cache has overflowed.
            should_shrink &= self._cache.has_overflowed(state.cache_index, state.active_rows)
        return apply_if(
            should_shrink, lambda s: _set_active_rows(s, mask, IndexList.from_mask(mask)), state
        )

    def _solve_working_set(
        self, problem: QPProblem, state: _State, indices: Array, tol: Array
    ) -> _State:
        clipped = jnp.minimum(indices, state.values.size - 1)
        arrays = state.values, state.product + problem.linear, problem.lower, problem.upper
        values, gradient, lower, upper = gather_in_bounds([a.ravel() for a in arrays], clipped)
        # Equal bounds fix the empty entries of the working set.
        lower, upper = (jnp.where(indices < state.values.size, b, values) for b in (lower, upper))
        columns = lax.rem(clipped.ravel(), np.int32(len(problem.row_indices)))
        rows = gather_in_bounds(problem.row_indices, columns)
        matrix = self.matvec.accessor.get_block(rows, rows)
        max_steps = jnp.minimum(
            self.max_iter - state.iterations, base.STEPS_PER_VARIABLE * len(rows)
        )
        subproblem = Subproblem(gradient, lower - values, upper - values)
        change, steps = smo.minimize_subproblem(
            subproblem, matrix, tol, _SUBPROBLEM_GAP_FRACTION, max_steps, self.smo_backend
        )

        updated = apply_change(values, change, lower, upper)
        has_changed, is_free = updated != values, (updated > lower) & (updated < upper)
        order, count = argsort_mask(has_changed.ravel()), has_changed.sum(dtype=jnp.int32)
        columns, changes = gather_in_bounds((columns, (updated - values).ravel()), order)
        columns = lax.dynamic_update_slice(state.pending_updates.indices, columns, [0])
        changes = lax.dynamic_update_slice(state.pending_updates.values, changes, [0])
        targets = jnp.ravel(state.values).at[indices]
        values = targets.set(updated, mode="drop", wrap_negative_indices=False)
        return state._replace(
            values=values.reshape(state.values.shape),
            pending_updates=SparseVector(columns, changes, count),
            applied_count=jnp.int32(0),
            retained_set=working_set.select_retained_set(indices, is_free, has_changed),
            max_diagonal=jnp.maximum(state.max_diagonal, abs(jnp.diagonal(matrix)).max()),
            iterations=state.iterations + steps,
            target_gap=jnp.where(count == 0, np.inf, state.target_gap),
            is_recomputed=jnp.bool(False),
            is_stalled=state.is_recomputed & (count == 0),
        )


def _begin_recomputation(problem: QPProblem, state: _State) -> _State:
    checkpoint, terms = state.checkpoint.advance_to(state.values.sum(0))
    all_rows = IndexList.from_prefix(problem.row_count, len(terms))
    return _set_active_rows(state, jnp.ones(len(terms), bool), all_rows)._replace(
        product=checkpoint.product,
        pending_updates=SparseVector.from_dense(terms),
        applied_count=jnp.int32(0),
        checkpoint=checkpoint,
        is_recomputed=jnp.bool(True),
    )


def _set_active_rows(state: _State, is_active: jax.Array, rows: IndexList) -> _State:
    if (index := state.cache_index) is not None:
        index = index.invalidate_if(rows.length != state.active_rows.length)
    return state._replace(is_active=is_active, active_rows=rows, cache_index=index)
