"""Accelerated projected gradient steps on a subproblem (Beck and Teboulle, 2009).

Three techniques maintain progress on ill-conditioned problems:

- The Lipschitz estimate follows the curvature along the steps, which is far below the largest
  eigenvalue once few variables are free.
- The momentum restarts when it points in an ascent direction (O'Donoghue and Candes, 2015).
- Steps accumulate in a change from a fixed point, which preserves steps that are below the
  precision of the variables.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.solvers.qp.kkt import FeasibleGradients
from jaxkern.solvers.qp.problem import Subproblem
from jaxkern.support.typing import Array, Scalar

_LIPSCHITZ_DECAY = 0.9
"""The factor on the Lipschitz estimate after each accepted step."""
_FLAT_CURVATURE_RATIO, _FLAT_LIPSCHITZ_DECAY = 1e-4, 0.1
"""A step whose curvature is below this fraction of the estimate applies this factor instead."""
_MAX_PROJECTION_STEPS = 200
"""Three or four steps are typical. The limit allows bisection to full precision."""


class Momentum(NamedTuple):
    """The state that is carried from one subproblem to the next."""

    velocity: jax.Array
    steps_since_restart: jax.Array
    lipschitz: jax.Array

    @classmethod
    def create_initial(cls, shape: tuple[int, ...], dtype: np.dtype) -> Self:
        """Return the momentum before the first step."""
        return cls(jnp.zeros(shape, dtype), jnp.zeros((), dtype), jnp.ones((), dtype))


class _State(NamedTuple):
    change: jax.Array
    gradient: Array
    momentum: Momentum
    velocity_product: jax.Array
    """The matrix times the velocity."""
    gap: Array
    steps: jax.Array


def minimize_subproblem(
    subproblem: Subproblem,
    multiply: Callable[[jax.Array], jax.Array],
    momentum: Momentum,
    tol: jax.Array,
    max_steps: jax.Array,
) -> tuple[jax.Array, jax.Array, Momentum]:
    """Reduce the KKT gap to `tol`. Return the change, the step count and the momentum."""
    lower, upper = subproblem.lower, subproblem.upper

    def center_gradient(change: jax.Array, gradient: Array) -> tuple[Array, Array]:
        masks = change < upper, change > lower
        interval = FeasibleGradients.from_gradient(gradient, *masks, len(change)).compute_interval()
        return gradient - interval.compute_midpoint(), interval.compute_gap()

    def step(state: _State) -> _State:
        last_velocity, count, lipschitz = state.momentum
        weight = count / (count + 3)
        extrapolated_gradient = state.gradient + weight * state.velocity_product
        target = state.change + weight * last_velocity - extrapolated_gradient / lipschitz
        change = jax.vmap(project_onto_constraints, (0, 0, 0, None))(target, lower, upper, 0.0)
        velocity = change - state.change
        product = multiply(velocity)
        gradient_step = velocity - weight * last_velocity
        curvature = (gradient_step * (product - weight * state.velocity_product)).sum()
        squared_norm = (gradient_step * gradient_step).sum()

        gradient, gap = center_gradient(change, state.gradient + product)
        count = jnp.where((extrapolated_gradient * velocity).sum() > 0, 0, count + 1)
        is_flat = curvature < _FLAT_CURVATURE_RATIO * lipschitz * squared_norm
        decayed = jnp.where(is_flat, _FLAT_LIPSCHITZ_DECAY, _LIPSCHITZ_DECAY) * lipschitz
        decayed = jnp.maximum(decayed, jnp.finfo(gap.dtype).tiny ** 0.25)
        momentum = Momentum(velocity, count, decayed)
        accepted = _State(change, gradient, momentum, product, gap, state.steps)
        increased = jnp.maximum(2 * lipschitz, curvature / squared_norm)
        rejected = state._replace(momentum=state.momentum._replace(lipschitz=increased))
        select = functools.partial(lax.select, curvature > lipschitz * squared_norm)
        return jax.tree.map(select, rejected, accepted)._replace(steps=state.steps + 1)

    change = jnp.zeros_like(lower)
    gradient, gap = center_gradient(change, subproblem.gradient)
    state = _State(change, gradient, momentum, multiply(momentum.velocity), gap, jnp.int32(0))
    state = lax.while_loop(lambda s: (s.gap > tol) & (s.steps < max_steps), step, state)
    return state.change, state.steps, state.momentum


class _RootSearch(NamedTuple):
    shift: jax.Array
    low: jax.Array
    high: jax.Array
    is_active: jax.Array
    steps: jax.Array


def project_onto_constraints(z: Array, lower: Scalar, upper: Scalar, total: Scalar) -> jax.Array:
    """Return the vector nearest to `z` that lies within the bounds and sums to `total`.

    It is clip(z - shift, lower, upper), whose sum is piecewise linear and decreasing in the shift.
    Newton's method is exact once it reaches the piece with the root, and a bracket prevents cycles.
    """

    def step(search: _RootSearch) -> _RootSearch:
        shifted = z - search.shift
        clipped = jnp.clip(shifted, lower, upper)
        excess = clipped.sum() - total
        can_move = jnp.where(excess > 0, clipped > lower, clipped < upper)
        distances = abs(shifted - clipped)
        slope = (can_move & (distances == 0)).sum().astype(z.dtype)
        # Where the slope is zero, move slightly past the next breakpoint.
        jump = jnp.sign(excess) * jnp.where(can_move, distances, np.inf).min() + excess / len(z)
        shift = search.shift + jnp.where(slope > 0, excess / slope, jump)
        low = jnp.where(excess > 0, search.shift, search.low)
        high = jnp.where(excess > 0, search.high, search.shift)
        rounding_error = jnp.finfo(z.dtype).eps * abs(clipped).sum()
        is_root = (abs(excess) <= rounding_error) | (shift == search.shift)
        shift = jnp.where((low < shift) & (shift < high), shift, (low + high) / 2)
        is_active = ~is_root & (low < shift) & (shift < high)
        shift = jnp.where(is_active, shift, search.shift)
        return _RootSearch(shift, low, high, is_active, search.steps + 1)

    zero = jnp.zeros((), z.dtype)
    start = _RootSearch(zero, zero - np.inf, zero + np.inf, jnp.bool(True), jnp.int32(0))
    search = lax.while_loop(lambda s: s.is_active & (s.steps < _MAX_PROJECTION_STEPS), step, start)
    return jnp.clip(z - search.shift, lower, upper)
