"""Projection of points onto a zero set.

From each of several starting points, Newton steps reach the set, and tangential steps then reduce
the distance to the target. Each iteration evaluates the equations once, for either type of step.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.models.implicit_surface.distances import Linearization, sum_first_axis

Linearizer = Callable[[jax.Array], Linearization]

_MAX_ITER = 400
_MAX_NEWTON_STEPS = 40
_MAX_START_AXES = 4
_STEP_SIZE_BOUNDS = 1e-4, 1e2


class _DescentState(NamedTuple):
    best: jax.Array
    """The point of the set that is nearest the target so far."""
    distance: jax.Array
    tangent: jax.Array
    """The component along the set of the vector from `best` to the target."""
    step_size: jax.Array
    trial: jax.Array
    newton_steps: jax.Array
    is_done: jax.Array
    iteration: int


def find_nearest_points(linearize: Linearizer, anchors: jax.Array, z: jax.Array) -> jax.Array:
    """Return the nearest point of the set to each row of `z`. The anchors are close to the set."""
    squares = ((z[:, None] - anchors) ** 2).sum(2)
    nearest_anchors, radii = anchors[squares.argmin(1)], jnp.sqrt(squares.min(1))[:, None]
    axes = np.eye(z.shape[1], dtype=z.dtype)[:_MAX_START_AXES]
    offset_starts = [z + sign * axis * radii for axis in axes for sign in (1, -1)]
    starts = jnp.stack([nearest_anchors, z, *offset_starts])
    targets = jnp.broadcast_to(z, starts.shape).reshape(-1, z.shape[1])
    max_residual = linearize(anchors).distances.max()
    state = _run_descent(linearize, starts.reshape(targets.shape).T, targets.T, max_residual)
    best_starts = state.distance.reshape(len(starts), -1).argmin(0)
    return state.best.T.reshape(starts.shape)[best_starts, np.arange(len(z))]


def _run_descent(
    linearize: Linearizer, starts: jax.Array, targets: jax.Array, max_residual: jax.Array
) -> _DescentState:
    eps = jnp.finfo(starts.dtype).eps

    def advance_state(state: _DescentState) -> _DescentState:
        residuals, corrections, normals = linearize(state.trial.T)
        point, magnitude = state.trial - corrections, 1 + _compute_norms(state.trial)
        tol = eps**0.5 / 10 * magnitude
        # Several noisy equations have no common zero, only a minimum at the noise level.
        is_on_set = (_compute_norms(corrections) <= tol) & (residuals <= tol + max_residual)
        is_trial_done = is_on_set | (state.newton_steps >= _MAX_NEWTON_STEPS)

        offset = targets - point
        distance = _compute_norms(offset)
        tangent = offset - sum(normal * sum_first_axis(normal * offset) for normal in normals)
        max_distance = state.distance + 16 * eps * (magnitude + distance)
        is_better = is_on_set & (distance <= max_distance) & ~state.is_done
        # The Barzilai-Borwein step size, which estimates the curvature by a secant.
        change = point - state.best
        secant = sum_first_axis(change**2) / sum_first_axis(change * (state.tangent - tangent))
        secant = jnp.where((secant > 0) & (state.distance < np.inf), secant, 2 * state.step_size)
        reduced = jnp.where(is_trial_done, state.step_size / 4, state.step_size)
        step_size = jnp.where(is_better, jnp.clip(secant, *_STEP_SIZE_BOUNDS), reduced)
        best = jnp.where(is_better, point, state.best)
        tangent = jnp.where(is_better, tangent, state.tangent)
        return _DescentState(
            best=best,
            distance=jnp.where(is_better, distance, state.distance),
            tangent=tangent,
            step_size=step_size,
            trial=jnp.where(is_trial_done, best + step_size * tangent, point),
            newton_steps=jnp.where(is_trial_done, 0, state.newton_steps + 1),
            is_done=state.is_done | (is_trial_done & (step_size * _compute_norms(tangent) <= tol)),
            iteration=state.iteration + 1,
        )

    ones = jnp.ones_like(starts[0])
    initial = _DescentState(
        best=starts,
        distance=ones * np.inf,
        tangent=0 * starts,
        step_size=ones / 2,
        trial=starts,
        newton_steps=0 * ones,
        is_done=ones < 0,
        iteration=0,
    )
    return lax.while_loop(
        lambda state: ~state.is_done.all() & (state.iteration < _MAX_ITER), advance_state, initial
    )


def _compute_norms(vectors: jax.Array) -> jax.Array:
    return jnp.sqrt(sum_first_axis(vectors**2))
