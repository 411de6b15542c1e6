"""Minimization of the sum of squared first-order distances, which is `method="exact"`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxkern.models.implicit_surface.distances import compute_distance_jacobian
from jaxkern.models.implicit_surface.point_features import PointFeatures, compute_stacked_factor
from jaxkern.solvers.numerics import RANK_EPS_MULTIPLE
from jaxkern.support.convergence import ConvergenceInfo
from jaxkern.support.iterative_solver import Solver
from jaxkern.support.typing import Scalar


class GaussNewtonStep(NamedTuple):
    """The result of a damped Gauss-Newton step."""

    coefficients: jax.Array
    predicted_decrease: jax.Array
    """The decrease in the weighted sum of squares under the linear model."""
    hessian_factor: jax.Array
    """The R for which R' R is the damped Gauss-Newton Hessian."""


def factor_distance_jacobian(
    data: PointFeatures, weights: jax.Array, coefficients: jax.Array
) -> jax.Array:
    """Return the QR factor of the distances' Jacobian, with the distances as the last column."""
    return data.compute_factor(lambda f: compute_distance_jacobian(f, coefficients), weights)


def compute_gauss_newton_step(
    data: PointFeatures, factor: jax.Array, coefficients: jax.Array, damping: Scalar
) -> GaussNewtonStep:
    """Return the step from `coefficients`, where `factor` is their `factor_distance_jacobian`."""
    size, norm = data.feature_count, jnp.linalg.norm(factor[:, :-1])
    # The distances do not depend on the norm of the coefficients, so an extra row constrains it.
    constraint = jnp.append(coefficients / jnp.linalg.norm(coefficients), 0)
    ridge = (damping + RANK_EPS_MULTIPLE * jnp.finfo(factor.dtype).eps) * jnp.eye(size, size + 1)
    extra_rows = norm * jnp.vstack([constraint, ridge]).astype(factor.dtype)
    damped = compute_stacked_factor(factor, extra_rows)
    hessian_factor, residuals = damped[:size, :size], damped[:size, size:]
    step = solve_triangular(hessian_factor, residuals)
    updated = data.normalize_coefficients(coefficients - step)
    updated = jnp.where(jnp.isfinite(updated).all(), updated, coefficients)
    return GaussNewtonStep(updated, (residuals**2).sum(), hessian_factor)


class _Iterate(NamedTuple):
    coefficients: jax.Array
    factor: jax.Array
    cost: jax.Array


class _State(NamedTuple):
    best: _Iterate
    trial: jax.Array
    damping: jax.Array
    record: ConvergenceInfo
    done: jax.Array

    @property
    def progress(self) -> jax.Array:
        return self.done.astype(np.float32)


class LevenbergMarquardt(Solver[jax.Array, _State, tuple[jax.Array, ConvergenceInfo]]):
    """A solver that maps the initial coefficients to the final ones."""

    data: PointFeatures
    weights: jax.Array
    tol: Scalar
    max_iter: int

    def init(self, problem: jax.Array) -> _State:
        zero, false = jnp.zeros((), problem.dtype), jnp.bool(False)
        best = _Iterate(problem, jnp.zeros((len(problem) + 1,) * 2, problem.dtype), zero + np.inf)
        record = ConvergenceInfo.from_flags(false, jnp.int32(0), zero)
        return _State(best, trial=problem, damping=zero, record=record, done=false)

    def step(self, problem: jax.Array, state: _State, _: None) -> tuple[_State, None]:
        factor = factor_distance_jacobian(self.data, self.weights, state.trial)
        trial = _Iterate(state.trial, factor, (factor[:, -1] ** 2).sum())
        is_better = trial.cost <= state.best.cost
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), trial, state.best)
        damping = jnp.where(is_better, state.damping / 3, jnp.maximum(3 * state.damping, 1e-3))
        step = compute_gauss_newton_step(self.data, best.factor, best.coefficients, damping)
        # The root-mean-square change in the distances, relative to the distances.
        min_cost = self.weights.sum() * self.data.rounding_error**2 / self.tol
        change = jnp.sqrt(step.predicted_decrease / (best.cost + min_cost))
        record = ConvergenceInfo.from_flags(change <= self.tol, state.record.iterations + 1, change)
        done = ~(change > self.tol) | (record.iterations >= self.max_iter)
        return _State(best, step.coefficients, damping, record, done), None

    def finish(self, problem: jax.Array, state: _State) -> tuple[jax.Array, ConvergenceInfo]:
        return jnp.where(state.record.converged, state.trial, state.best.coefficients), state.record
