"""The values of `method`: an initial fit, an optional search for inliers, and a refit."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxkern.models.implicit_surface import algebraic
from jaxkern.models.implicit_surface.bases import FeatureEvaluation
from jaxkern.models.implicit_surface.distances import (
    combine_features,
    compute_squared_gradients,
    linearize_surface,
)
from jaxkern.models.implicit_surface.levenberg_marquardt import LevenbergMarquardt
from jaxkern.models.implicit_surface.local_optimization import (
    INITIAL_ODDS,
    LocalOptimization,
    MixtureEstimate,
)
from jaxkern.models.implicit_surface.m_estimator import fit_m_estimator
from jaxkern.models.implicit_surface.point_features import PointFeatures
from jaxkern.models.implicit_surface.search import (
    SearchResult,
    SearchSetup,
    prepare_search,
    search_surface,
)
from jaxkern.solvers import irls, ransac
from jaxkern.solvers.losses import DEFAULT_SMOOTHING, Loss
from jaxkern.solvers.ransac_solver import compute_inlier_radius, subsample_stratified
from jaxkern.solvers.robust_scale import estimate_robust_scale
from jaxkern.support.compilation import jit
from jaxkern.support.compilation.stages import StageRunner
from jaxkern.support.compiler_options import LIGHTLY_OPTIMIZED, UNOPTIMIZED
from jaxkern.support.convergence import ConvergenceInfo
from jaxkern.support.iterative_solver import apply_if, run_solver_traced
from jaxkern.support.typing import Scalar

Start = Literal["kpca", "euclideanization", "taubin"]
Refit = Literal[Start, "jacobian", "exact", "m", "mj", "lav"]
# The refits that support any kernel, penalty and codimension.
GENERAL_REFITS = "taubin", "mj", "lav"

# The search for inliers runs on a subsample of this size.
_MAX_SEARCH_POINTS = 4096
# Up to this many trials, the search runs its second round even if it detects no cluster.
_MAX_UNCONDITIONAL_TRIALS = 512
# Least absolute values minimize sqrt(distance^2 + _LAV_SMOOTHING), in normalized coordinates.
_LAV_SMOOTHING = 1e-6


class FitResult(NamedTuple):
    """The result of a `FitMethod`, in normalized coordinates."""

    coefficients: jax.Array
    inliers: jax.Array
    scale: jax.Array
    record: ConvergenceInfo


class FitMethod(eqx.Module):
    """A fitting algorithm with its validated options."""

    taubin: algebraic.Taubin
    tol: Scalar
    max_iter: int = eqx.field(static=True)
    refit: Refit | None = eqx.field(static=True)
    """None for the local optimization of RS*."""
    start: Start = eqx.field(static=True)
    loss: Loss = eqx.field(static=True)
    is_single_polynomial: bool = eqx.field(static=True)
    """Whether the fit is one polynomial with no penalty, which every refit supports."""
    trial_count: int | None = eqx.field(static=True)
    """The number of minimal samples, or None for no search for inliers."""
    uses_m_estimator: bool = eqx.field(static=True)
    """Whether `trial_count` is too small for `confidence`, so that an M-estimate is also tried."""
    confidence: float = eqx.field(static=True)
    inlier_quantile: float = eqx.field(static=True)
    outlier_fraction: float = eqx.field(static=True)

    def fit_surface(self, run_stage: StageRunner, data: PointFeatures, key: jax.Array) -> FitResult:
        """Run the stages of the method. Those on a subsample do not depend on the point count."""
        if self.trial_count is None:
            return run_stage(_fit_all_points, self, data)
        subsample, key = run_stage(_subsample_points, data, key)
        sample = subsample or data
        setup = run_stage(prepare_search, sample.z, sample.weights, key)
        search = run_stage(_search_surface, self, sample, setup)
        if self.refit is not None:
            return run_stage(_refit_inliers, self, data, search)
        estimate, result = run_stage(_optimize_sample, self, sample, search)
        if subsample is None:
            return result
        return run_stage(_optimize_all_points, self, data, sample, search, estimate)

    def propose_surface(
        self, data: PointFeatures, spacings: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return one equation that the inliers satisfy, and their noise scale."""
        if not self.trial_count:
            return fit_m_estimator(data, self.taubin.alpha)
        result = ransac(
            lambda sample: algebraic.fit_minimal_sample(data, sample.values),
            lambda features, a: linearize_surface(_transpose_features(features), a, 1).distances,
            _transpose_features(data.get_features()),
            data.feature_count - 1,
            confidence=self.confidence,
            outlier_share=self.outlier_fraction,
            max_trials=self.trial_count,
            sample_weight=data.weights,
            noise=jnp.maximum(data.rounding_error, data.quantization_step / 2**0.5),
            spacings=spacings,
            key=key,
        )
        if not self.uses_m_estimator:
            return result.model, result.scale
        surface, scale = fit_m_estimator(data, self.taubin.alpha)
        is_better = result.scale <= scale
        surface = jnp.where(is_better, result.model, surface)
        return surface, jnp.where(is_better, result.scale, scale)

    def create_optimizer(self, data: PointFeatures, is_warm_start: bool) -> LocalOptimization:
        """Return the local optimization of RS* for `data`."""
        taubin = None if self.is_single_polynomial else self.taubin
        return LocalOptimization(data, taubin, self.tol, self.max_iter, is_warm_start)

    def classify_points(
        self,
        data: PointFeatures,
        coefficients: jax.Array,
        scale: jax.Array | None,
        record: ConvergenceInfo,
    ) -> FitResult:
        """Return the fit with its inliers. A `scale` of None is estimated from the distances."""
        codimension = self.taubin.codimension
        distances = data.compute_distances(coefficients, codimension)
        if scale is None:
            scale = estimate_robust_scale(distances, data.weights, codimension)
            scale = jnp.maximum(scale, data.min_scale)
        radius = compute_inlier_radius(self.inlier_quantile, codimension)
        return FitResult(coefficients, distances <= radius * scale, scale, record)

    def run_refit(
        self, data: PointFeatures, weights: jax.Array
    ) -> tuple[jax.Array, ConvergenceInfo]:
        """Return the coefficients that `refit` gives for these `weights`, and its record."""
        algebraic_fits: dict[Refit | None, Callable[[PointFeatures, jax.Array], jax.Array]] = {
            "kpca": algebraic.fit_kernel_pca_equation,
            "euclideanization": algebraic.fit_euclideanized_equation,
            "taubin": self.taubin,
        }
        if self.refit in algebraic_fits:
            zero = jnp.zeros_like(data.rounding_error)
            record = ConvergenceInfo.from_flags(jnp.bool(True), jnp.int32(0), zero)
            return algebraic_fits[self.refit](data, weights), record
        start = algebraic_fits[self.start](data, weights)
        if self.refit == "exact":
            solver = LevenbergMarquardt(data, weights, self.tol, self.max_iter)
            return run_solver_traced(solver, start)

        def fit_weighted(data: PointFeatures, weights: jax.Array, previous: jax.Array) -> jax.Array:
            if not self.is_single_polynomial:
                return self.taubin(data, weights)
            if self.refit != "m":
                weights /= data.map_points(lambda f: compute_squared_gradients(f, previous))
            return algebraic.fit_kernel_pca_equation(data, weights)

        def compute_residuals(data: PointFeatures, coefficients: jax.Array) -> jax.Array:
            if self.refit == "m":
                return data.map_points(lambda f: combine_features(coefficients, f.values)[0])
            return data.compute_distances(coefficients, self.taubin.codimension)

        fixed_losses: dict[Refit | None, Loss] = {"jacobian": "squared", "lav": "absolute"}
        result = irls(
            fit_weighted,
            compute_residuals,
            data,
            start,
            loss=fixed_losses.get(self.refit, self.loss),
            scale=(_LAV_SMOOTHING / DEFAULT_SMOOTHING) ** 0.5 if self.refit == "lav" else None,
            sample_weight=weights,
            noise=data.rounding_error,
            tol=self.tol,
            max_iter=self.max_iter,
        )
        return result.model, result.record


@jit(compiler_options=LIGHTLY_OPTIMIZED)
def _fit_all_points(method: FitMethod, data: PointFeatures) -> FitResult:
    coefficients, record = method.run_refit(data, data.weights)
    return method.classify_points(data, coefficients, None, record)


@jit(compiler_options=UNOPTIMIZED)
def _subsample_points(
    data: PointFeatures, key: jax.Array
) -> tuple[PointFeatures | None, jax.Array]:
    """Return the points to search, or None for all of them, and the key of the search."""
    sample_key, search_key = jax.random.split(key)
    if len(data.z) <= _MAX_SEARCH_POINTS:
        return None, search_key
    indices, weights = subsample_stratified(data.weights, _MAX_SEARCH_POINTS, sample_key)
    return data.take_points(indices, weights), search_key


@jit(compiler_options=LIGHTLY_OPTIMIZED)
def _search_surface(method: FitMethod, sample: PointFeatures, setup: SearchSetup) -> SearchResult:
    has_few_trials = (method.trial_count or 0) <= _MAX_UNCONDITIONAL_TRIALS
    always_repeat = has_few_trials and not method.uses_m_estimator
    return search_surface(sample, method.propose_surface, always_repeat, setup)


@jit(compiler_options=LIGHTLY_OPTIMIZED)
def _refit_inliers(method: FitMethod, data: PointFeatures, search: SearchResult) -> FitResult:
    data = _reweight_clusters(data, search)
    threshold = compute_inlier_radius(method.inlier_quantile, 1) * search.scale
    inliers = data.compute_distances(search.surface) <= threshold
    coefficients, record = method.run_refit(data, data.weights * inliers)
    return FitResult(coefficients, inliers, search.scale, record)


@jit(compiler_options=LIGHTLY_OPTIMIZED)
def _optimize_sample(
    method: FitMethod, sample: PointFeatures, search: SearchResult
) -> tuple[MixtureEstimate, FitResult]:
    """Run the local optimization of RS* on the searched points."""
    sample, scale = _reweight_clusters(sample, search), search.scale
    threshold = scale * (1 if method.trial_count else 2)
    probabilities = (sample.compute_distances(search.surface) <= threshold).astype(scale.dtype)
    if method.trial_count:
        # The small-sample correction of the least median scale (Rousseeuw and Leroy, 1987).
        scale *= 1 + 5 / jnp.maximum(sample.weights.sum() - sample.feature_count + 1, 1)
    shape = jax.eval_shape(method.taubin, sample, probabilities).shape
    surface, odds = jnp.broadcast_to(search.surface, shape), jnp.full_like(scale, INITIAL_ODDS)
    solver = method.create_optimizer(sample, is_warm_start=False)
    estimate, record, _ = run_solver_traced(
        solver, MixtureEstimate(surface, scale, odds, probabilities)
    )
    return estimate, method.classify_points(sample, estimate.coefficients, estimate.scale, record)


@jit(compiler_options=LIGHTLY_OPTIMIZED)
def _optimize_all_points(
    method: FitMethod,
    data: PointFeatures,
    sample: PointFeatures,
    search: SearchResult,
    estimate: MixtureEstimate,
) -> FitResult:
    """Continue the local optimization from the `estimate` for `sample`, a subset of `data`."""
    solver = method.create_optimizer(_reweight_clusters(data, search), is_warm_start=True)
    estimate = solver.extend_estimate(estimate, _reweight_clusters(sample, search))
    estimate, record, _ = run_solver_traced(solver, estimate)
    return method.classify_points(data, estimate.coefficients, estimate.scale, record)


def _reweight_clusters(data: PointFeatures, search: SearchResult) -> PointFeatures:
    """Return the searched points or all points, with the weights of clusters reduced."""
    if len(data.z) == len(search.factors):
        weights = data.weights * jnp.where(search.has_clusters, search.factors, 1)
    else:
        weights = apply_if(
            search.has_clusters, lambda w: w * search.density.compute_factors(data.z), data.weights
        )
    return dataclasses.replace(data, weights=weights)


def _transpose_features(features: FeatureEvaluation) -> FeatureEvaluation:
    """Reverse the axes, since `ransac` requires the points on the first axis."""
    return FeatureEvaluation(features.values.T, features.gradients.T)
