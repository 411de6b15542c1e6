"""The local optimization of RS*: refitting while the noise scale and the inliers are re-estimated.

Distances near the fit are modeled as a mixture of normal noise and uniform outliers, and each point
is weighted by its inlier probability. Where few inliers constrain the fit, it can pass through
outliers, whose residuals are then small. Such points have high leverage, so leverage reduces the
inlier probability. On data without outliers, every point retains its full weight.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxkern.models.implicit_surface.algebraic import Taubin
from jaxkern.models.implicit_surface.bases import FeatureEvaluation, Monomials
from jaxkern.models.implicit_surface.distances import (
    combine_features,
    compute_distance_jacobian,
    linearize_surface,
    sum_first_axis,
)
from jaxkern.models.implicit_surface.levenberg_marquardt import (
    compute_gauss_newton_step,
    factor_distance_jacobian,
)
from jaxkern.models.implicit_surface.point_features import (
    PointFeatures,
    compute_stacked_factor,
    get_values,
)
from jaxkern.solvers.robust_scale import estimate_robust_scale
from jaxkern.support.convergence import ConvergenceInfo
from jaxkern.support.iterative_solver import Solver
from jaxkern.support.typing import Array, Scalar

# Outliers are counted within this many standard deviations of the fit.
_WINDOW_RADIUS = 8
_PSEUDOCOUNT = 0.05
INITIAL_ODDS = 20.0
# Leverages are relative to their mean. The first iterations limit them, so that a group of
# outliers cannot mask each other.
_LEVERAGE_LIMIT_ITERATIONS = 6
_INITIAL_MAX_LEVERAGE = 2
_MAX_LEVERAGE = 3.5
_LANDMARK_LEVERAGE_DIVISOR = 4
# The initial scale is an overestimate, so continued growth means that outliers are being included.
_MAX_SCALE_GROWTH = 1.5
# From this iteration on, the step size of the probabilities decays, which ends cycles.
_DAMPING_START = 12
_DAMPING = 0.85


class MixtureEstimate(NamedTuple):
    """A fit and its noise model."""

    coefficients: jax.Array
    scale: jax.Array
    odds: jax.Array
    """The inlier odds of a point at distance zero."""
    probabilities: jax.Array
    """The inlier probability of each point."""


class _State(NamedTuple):
    estimate: MixtureEstimate
    record: ConvergenceInfo
    done: Array

    @property
    def progress(self) -> Array:
        return self.done.astype(np.float32)


class LocalOptimization(Solver[MixtureEstimate, _State, _State]):
    """A solver that maps an initial estimate to a state with the final `estimate` and `record`."""

    data: PointFeatures
    taubin: Taubin | None
    """The refit, or None for Gauss-Newton steps on the distances."""
    tol: Scalar
    max_iter: int
    is_warm_start: bool = eqx.field(static=True, default=False)
    """Whether the initial estimate has already converged on a subsample of the points."""

    def init(self, problem: MixtureEstimate) -> _State:
        false = jnp.bool(False)
        record = ConvergenceInfo.from_flags(false, jnp.int32(0), jnp.ones_like(problem.scale))
        return _State(problem, record, false)

    def step(self, problem: MixtureEstimate, state: _State, _: None) -> tuple[_State, None]:
        data, previous, iteration = self.data, state.estimate, state.record.iterations + 1
        codimension, weights = self._codimension, data.weights * previous.probabilities
        coefficients, inverse = self._refit_equations(data, previous.coefficients, weights)
        distances, previous_distances, influence = self._measure_points(
            data, coefficients, previous.coefficients, inverse
        )
        parameter_count = _compute_effective_parameters(weights, influence)
        hat_complement = jnp.maximum(1 - weights * influence, 1e-3)
        leverage = influence / hat_complement * weights.sum() / parameter_count
        # With few points per parameter, every point has a high leverage.
        leverage *= jnp.clip(1 - 2 * parameter_count / weights.sum(), 0, 1)
        if not isinstance(data.basis, Monomials):
            # Local features give the ends of a curve, and its sparse parts, a high leverage.
            leverage /= _LANDMARK_LEVERAGE_DIVISOR
        scale = previous.scale
        if self.taubin:
            initial_scale = estimate_robust_scale(distances, weights, codimension)
            scale = jnp.maximum(jnp.where(iteration == 1, initial_scale, scale), data.min_scale)

        # Expectation: leave-one-out studentized distances, under a Student's t distribution.
        variances = hat_complement * (1 + (data.weights - weights) * influence)
        studentized = jnp.nan_to_num(distances / (scale * jnp.sqrt(variances)), nan=jnp.inf)
        dof = jnp.maximum(weights.sum() - parameter_count, 1)
        density = jnp.exp(-(dof + codimension) / 2 * jnp.log1p(studentized**2 / dof))
        odds = jnp.where(studentized < _WINDOW_RADIUS, previous.odds * density, 0)
        is_early = (iteration <= _LEVERAGE_LIMIT_ITERATIONS) & (not self.is_warm_start)
        penalties = jnp.where(is_early, jnp.fmin(1, _INITIAL_MAX_LEVERAGE / leverage) ** 2, 1)
        probabilities = _compute_inlier_probabilities(odds, leverage) * penalties
        step_size = _DAMPING ** jnp.maximum(iteration - _DAMPING_START, 0).astype(scale.dtype)
        probabilities += (1 - step_size) * (previous.probabilities - probabilities)

        # Maximization: the noise scale and the inlier odds.
        weights, changes = data.weights * probabilities, distances - previous_distances
        is_counted = (weights > 0) & jnp.isfinite(changes)
        squared_distance = jnp.where(is_counted, weights * distances**2, 0).sum()
        squared_change = jnp.where(is_counted, weights * changes**2, 0).sum()
        dof = jnp.maximum(weights.sum() - parameter_count, 1)
        scale = jnp.sqrt(squared_distance / (codimension * dof))
        scale = jnp.clip(scale, data.min_scale, _MAX_SCALE_GROWTH**codimension * problem.scale)
        peak_odds = self._estimate_odds(odds, studentized)
        estimate = MixtureEstimate(coefficients, scale, peak_odds, probabilities)

        distance_change = jnp.sqrt(squared_change / weights.sum())
        change = jnp.maximum(distance_change, abs(scale - previous.scale)) / scale
        converged = ~is_early & (change <= self.tol + data.rounding_error / scale)
        record = ConvergenceInfo.from_flags(converged, iteration, change)
        return _State(estimate, record, converged | (iteration >= self.max_iter)), None

    def finish(self, problem: MixtureEstimate, state: _State) -> _State:
        return state

    def extend_estimate(self, estimate: MixtureEstimate, sample: PointFeatures) -> MixtureEstimate:
        """Return an estimate for `sample` with inlier probabilities for all points in `data`."""
        weights = sample.weights * estimate.probabilities
        refit, inverse = self._refit_equations(sample, estimate.coefficients, weights)
        _, _, influence = self._measure_points(sample, refit, refit, inverse)
        parameter_count = _compute_effective_parameters(weights, influence)
        distances, _, influence = self._measure_points(self.data, refit, refit, inverse)
        odds = estimate.odds * jnp.exp(-0.5 * (distances / estimate.scale) ** 2)
        leverage = influence * weights.sum() / parameter_count
        return estimate._replace(probabilities=_compute_inlier_probabilities(odds, leverage))

    def _refit_equations(
        self, data: PointFeatures, previous: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return new coefficients, and the inverse of the triangular factor of their Hessian."""
        if self.taubin:
            coefficients = self.taubin(data, weights)
            factor = data.compute_factor(get_values, weights / weights.sum())
            # Directions along the equations do not change the zero set, so these rows fix them.
            constraints = jnp.linalg.norm(factor) * (coefficients / jnp.linalg.norm(coefficients)).T
            factor = compute_stacked_factor(factor, self.taubin.build_penalty(factor), constraints)
            factor *= jnp.sqrt(weights.sum())
        else:
            factor = factor_distance_jacobian(data, weights, previous)
            coefficients, _, factor = compute_gauss_newton_step(data, factor, previous, 0)
        return coefficients, solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype))

    def _measure_points(
        self, data: PointFeatures, current: jax.Array, previous: jax.Array, inverse: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Return the distances to the current and the previous fit, and each point's influence."""

        def measure_chunk(features: FeatureEvaluation) -> tuple[jax.Array, ...]:
            new = linearize_surface(features, current, self._codimension)
            old = linearize_surface(features, previous, self._codimension)
            rows = features.values
            rows = rows if self.taubin else compute_distance_jacobian(features, previous)[:-1]
            influence = sum_first_axis(combine_features(inverse, rows) ** 2)
            return new.distances, old.distances, influence

        return data.map_points(measure_chunk)

    @property
    def _codimension(self) -> int:
        return self.taubin.codimension if self.taubin else 1

    def _estimate_odds(self, odds: jax.Array, studentized: jax.Array) -> jax.Array:
        """Return the inlier odds at distance zero, from the current odds of each point."""
        weights, codimension = self.data.weights, self._codimension
        inlier_count = (weights * odds / (1 + odds)).sum()
        outlier_count = jnp.where(studentized < _WINDOW_RADIUS, weights / (1 + odds), 0).sum()
        # The normal density at zero, divided by the uniform density on a ball of _WINDOW_RADIUS.
        density_ratio = (_WINDOW_RADIUS / 2**0.5) ** codimension / math.gamma(codimension / 2 + 1)
        return density_ratio * (inlier_count + _PSEUDOCOUNT) / (outlier_count + _PSEUDOCOUNT)


def _compute_effective_parameters(weights: jax.Array, influence: jax.Array) -> jax.Array:
    """Return the fit's effective number of parameters, which is the trace of its hat matrix."""
    return jnp.where(weights > 0, weights * influence, 0).sum()


def _compute_inlier_probabilities(odds: jax.Array, leverage: jax.Array) -> jax.Array:
    odds = jnp.nan_to_num(odds * jnp.minimum(1, _MAX_LEVERAGE / leverage) ** 3)
    return odds / (1 + odds)
