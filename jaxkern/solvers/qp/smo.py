"""Sequential minimal optimization (SMO) of a subproblem with a dense matrix.

Each step changes two variables, selected by second-order gain (Fan, Chen and Lin, 2005). The steps
use only operations that both XLA and the fused GPU kernel support: arithmetic, `where` and `max`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.solvers.qp.kkt import MultiplierInterval
from jaxkern.solvers.qp.problem import Subproblem
from jaxkern.solvers.qp.working_set import approximate_argmax
from jaxkern.support.typing import Array

_STEPS_PER_TEST = 16
"""A termination test costs as much as a step, and with XLA on a GPU it waits for the host."""
MAX_EQUALITIES = _STEPS_PER_TEST
"""The equalities are visited round-robin, and each needs a step between two tests."""


class SMOVectors(NamedTuple):
    """One entry for each variable of a subproblem, with the equalities concatenated."""

    indices: jax.Array
    equality_indices: jax.Array
    diagonal: jax.Array
    gradient: jax.Array
    lower: jax.Array
    upper: jax.Array


class SMOLimits(NamedTuple):
    """The termination criteria of `minimize_subproblem`, and a floor for a pair's curvature."""

    tol: jax.Array
    gap_fraction: jax.Array
    max_steps: jax.Array
    min_curvature: jax.Array


class _State(NamedTuple):
    change: jax.Array
    gradient: jax.Array
    steps: jax.Array


SMOBackend = Callable[[jax.Array, SMOVectors, SMOLimits, int], tuple[jax.Array, jax.Array]]
"""Calls `run_smo_steps`, given the matrix, the vectors, the limits and the equality count."""


def minimize_subproblem(
    subproblem: Subproblem,
    matrix: jax.Array,
    tol: Array,
    gap_fraction: float | jax.Array,
    max_steps: jax.Array,
    backend: SMOBackend,
) -> tuple[jax.Array, jax.Array]:
    """Reduce the KKT gap to `tol` or by `gap_fraction`. Return the change and the step count."""
    gradient, lower, upper = map(jnp.ravel, subproblem)
    diagonal = jnp.diagonal(matrix)
    scale = abs(diagonal).max()
    min_curvature = jnp.finfo(scale.dtype).eps * jnp.where(scale > 0, scale, 1)
    # With finite bounds, an unbounded problem grows until its rounding error terminates the solve.
    max_change = (abs(gradient).max() + 1) / min_curvature
    lower, upper = jnp.maximum(lower, -max_change), jnp.minimum(upper, max_change)
    indices, (equality_count, size) = lax.iota(np.int32, len(matrix)), subproblem.gradient.shape
    equality_indices = lax.div(indices, np.int32(size))
    vectors = SMOVectors(indices, equality_indices, diagonal, gradient, lower, upper)
    limits = SMOLimits(
        jnp.asarray(tol), jnp.asarray(gap_fraction, tol.dtype), max_steps, min_curvature
    )
    change, steps = backend(matrix, vectors, limits, equality_count)
    return change.reshape(equality_count, size), steps


def run_smo_xla(
    matrix: jax.Array, vectors: SMOVectors, limits: SMOLimits, equality_count: int
) -> tuple[jax.Array, jax.Array]:
    """Run the steps as ordinary array operations."""
    get = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return run_smo_steps(functools.partial(get, matrix), get, vectors, limits, equality_count)


def run_smo_steps(
    get_row: Callable[[jax.Array], jax.Array],
    get_element: Callable[[jax.Array, jax.Array], jax.Array],
    vectors: SMOVectors,
    limits: SMOLimits,
    equality_count: int,
) -> tuple[jax.Array, jax.Array]:
    """Return the change and the step count. The backend supplies the two indexing functions."""
    indices, equality_indices, diagonal, initial_gradient, lower, upper = vectors

    def get_index_sets(change: jax.Array, equality: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """Return which variables of an equality can increase, and which can decrease."""
        if equality_count == 1:
            return change < upper, change > lower
        is_member = equality_indices == equality
        return (change < upper) & is_member, (change > lower) & is_member

    def center_gradient(state: _State) -> tuple[_State, jax.Array]:
        """Center the gradient on zero, where `approximate_argmax` is precise. Return the gap."""
        gradient, gaps = state.gradient, []
        for equality in range(equality_count):
            can_increase, can_decrease = get_index_sets(state.change, equality)
            low = -jnp.where(can_increase, -gradient, -np.inf).max()
            high = jnp.where(can_decrease, gradient, -np.inf).max()
            centered = gradient - MultiplierInterval(low, high).compute_midpoint()
            gradient = jnp.where(equality_indices == equality, centered, gradient)
            gaps.append(high - low)
        return state._replace(gradient=gradient), functools.reduce(jnp.maximum, gaps)

    def step(counter: jax.Array, state: _State) -> _State:
        change, gradient, steps = state
        can_increase, can_decrease = get_index_sets(change, lax.rem(counter, equality_count))
        gradient_up = jnp.where(can_increase, gradient, np.inf)
        i = approximate_argmax(-gradient_up, indices)
        row_i = get_row(i)
        violations = jnp.maximum(
            jnp.where(can_decrease, gradient - get_element(gradient_up, i), 0), 0
        )
        curvatures = get_element(diagonal, i) + diagonal - 2 * row_i
        step_sizes = violations / jnp.maximum(curvatures, limits.min_curvature)
        j = approximate_argmax(violations * step_sizes, indices)
        row_j = get_row(j)

        upper_slack, lower_slack = upper - change, change - lower
        max_size = jnp.minimum(get_element(upper_slack, i), get_element(lower_slack, j))
        size = jnp.minimum(get_element(step_sizes, j), max_size)
        size = jnp.where(steps < limits.max_steps, size, 0)
        increased = jnp.where(upper_slack == size, upper, change + size)
        decreased = jnp.where(lower_slack == size, lower, change - size)
        change = jnp.where(indices == i, increased, jnp.where(indices == j, decreased, change))
        gradient += size * (row_i - row_j)
        return _State(change, gradient, jnp.where(size > 0, steps + 1, steps))

    def run_round(carry: tuple[_State, jax.Array]) -> tuple[_State, jax.Array]:
        start, _ = carry
        state = lax.fori_loop(np.int32(0), np.int32(_STEPS_PER_TEST), step, start)
        state, gap = center_gradient(state)
        return state, jnp.where(state.steps > start.steps, gap, 0)

    state, gap = center_gradient(_State(0 * diagonal, initial_gradient, jnp.int32(0)))
    target_gap = jnp.maximum(limits.tol, limits.gap_fraction * jnp.maximum(gap, 0))
    state, _ = lax.while_loop(lambda carry: carry[1] > target_gap, run_round, (state, gap))
    return state.change, state.steps
