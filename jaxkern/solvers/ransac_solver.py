"""RANSAC, with all hypotheses fitted and scored as one batch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.solvers.callbacks import ModelCallbacks, prepare_data
from jaxkern.solvers.robust_scale import compute_chi_square_quantile, estimate_robust_scale
from jaxkern.support import batching, callables, order_statistics, validation
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.custom_derivatives import reject_derivatives
from jaxkern.support.float64_fallback import add_float64_fallback
from jaxkern.support.indexing import take_rows
from jaxkern.support.order_statistics import bisect_integer, quantize_sort_keys
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import ArrayLike, PyTree, Scalar

MAX_TRIALS = 2**20
_MIN_SCORED_POINTS, _MAX_SCORED_POINTS = 256, 4096
"""Hypotheses are scored on a subsample, which bounds the (trials, points) table of residuals."""
_TABLE_ENTRIES, _BATCH_ENTRIES = 2**25, 2**21
_KEYS_PER_OCTAVE = 256
"""`quantize_sort_keys` approximates a base-2 logarithm with this resolution."""
_MAX_OCTAVES = 3
_TIE_WEIGHT, _TIE_OCTAVES = 0.05, 16
"""An unclipped logarithm ranks the hypotheses whose residuals are all far from the spacings."""
_SHORTLIST_LENGTH, _COUNT_WEIGHT = 32, 0.25
"""The hypotheses of largest extent set the scale, and each point within it adds to their score."""


@register_pickling
class RANSACResult(NamedTuple):
    """The result of `ransac`.

    Attributes
    ----------
    model : pytree
        The best hypothesis, as `fit` returned it.
    inliers : bool array of shape (n,)
        The points of positive weight whose residual norm is within the threshold.
    scale : scalar array
        The standard deviation of the noise, from `threshold` or from the least median residual.
    confidence : scalar array
        The probability that at least one sample contained only inliers, at the observed inlier
        fraction. Without `threshold`, that fraction is limited to ``1 - outlier_share``.
    """

    model: PyTree
    inliers: jax.Array
    scale: jax.Array
    confidence: jax.Array


def trial_count(sample_size: int, confidence: float = 0.999, outlier_share: float = 0.5) -> int:
    """Compute ``ceil(log(1 - confidence) / log(1 - (1 - outlier_share)**sample_size))``.

    Parameters
    ----------
    sample_size : int
        The number of points in a minimal sample.
    confidence : float, default=0.999
        The required probability that at least one sample contains only inliers, in (0, 1).
    outlier_share : float, default=0.5
        The assumed fraction of outliers, in [0, 1).

    Returns
    -------
    int
        The number of samples that RANSAC must draw.
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be in (0, 1), got {confidence}.")
    if not 0 <= outlier_share < 1:
        raise ValueError(f"outlier_share must be in [0, 1), got {outlier_share}.")
    sample_size = validation.validate_positive_integer(sample_size, "sample_size")
    success = max((1 - outlier_share) ** sample_size, 1e-300)
    return 1 if success == 1 else math.ceil(math.log1p(-confidence) / math.log1p(-success))


@convert_explicit_axes
@reject_derivatives
@add_float64_fallback("data")
def ransac(
    fit: Callable[[PyTree], PyTree],
    residuals: Callable[[PyTree, PyTree], jax.Array],
    data: PyTree,
    sample_size: int,
    *,
    threshold: Scalar | None = None,
    gate: float = 0.99,
    confidence: float = 0.999,
    outlier_share: float = 0.5,
    max_trials: int = 10_000,
    sample_weight: ArrayLike | None = None,
    noise: Scalar = 0.0,
    spacings: ArrayLike | None = None,
    key: int | jax.Array = 0,
) -> RANSACResult:
    """Fit models to random minimal samples, and return the model with the most inliers.

    Models are scored on at most 4096 of the points. It works under `jit` and `vmap`, and is not
    differentiable.

    Parameters
    ----------
    fit : callable
        ``fit(sample)`` returns the model through `sample_size` rows of `data`. It may return NaN
        for a degenerate sample.
    residuals : callable
        ``residuals(data, model)`` returns an array of shape (n,) or (n, d).
    data : pytree of arrays
        Each array stacks the n points along its first axis.
    sample_size : int
        The number of points in a minimal sample.
    threshold : float, optional
        The largest residual norm of an inlier. By default, the scale is estimated from the least
        median residual, the model with the most points within that scale wins, and `gate` sets the
        threshold.
    gate : float, default=0.99
        The probability that normal noise of the reported `scale` is within the threshold.
    confidence : float, default=0.999
        The required probability that at least one sample contains only inliers. See `trial_count`.
    outlier_share : float, default=0.5
        The assumed fraction of outliers.
    max_trials : int, default=10_000
        The maximum number of samples, up to ``2**20``.
    sample_weight : array of shape (n,), optional
        The non-negative weight of each point in the scores. Points of zero weight are not sampled.
    noise : float, default=0.0
        The rounding error of a residual, which is a lower bound for the estimated scale.
    spacings : array of shape (n,), optional
        The distance from each point to its neighbors, such as the nearest 5% of the points, in the
        units of the residuals. A point then scores ``log(spacing / residual)``, so that a cluster
        counts by its extent and not by its number of points.
    key : int or JAX key, default=0
        The seed of the samples.

    Returns
    -------
    RANSACResult
        The `model`, its `inliers`, the noise `scale` and the attained `confidence`.
    """
    trials = trial_count(sample_size, confidence, outlier_share)
    trials = min(trials, validation.validate_positive_integer(max_trials, "max_trials", MAX_TRIALS))
    data = prepare_data(data)
    shapes = sorted({np.shape(leaf)[:1] for leaf in jax.tree.leaves(data)})
    if len(shapes) != 1 or shapes[0] < (sample_size,):
        raise ValueError(
            f"The arrays in data must have one length, at least {sample_size=}, got {shapes}."
        )
    [(size,)] = shapes
    callbacks = ModelCallbacks(callables.Function(fit), callables.Function(residuals))
    sample = jax.eval_shape(lambda data: take_rows(data, np.arange(sample_size)), data)
    model = jax.eval_shape(ModelCallbacks.fit_model, callbacks, sample)
    dtype = jax.eval_shape(ModelCallbacks.compute_residual_norms, callbacks, data, model).dtype
    if threshold is not None:
        threshold = validation.validate_positive_scalar(threshold, "threshold", dtype)
    if spacings is not None:
        spacings = validation.validate_sample_vector(spacings, "spacings", size).astype(dtype)
    radius = compute_inlier_radius(gate, callbacks.get_residual_dimension(data, model))
    return _select_hypothesis(
        callbacks.attach_fingerprint(_compute_sample_residuals, sample),
        data,
        weights=validation.validate_sample_weight(sample_weight, size, dtype),
        threshold=threshold,
        radius=dtype.type(radius),
        assumed_fraction=dtype.type(1 - outlier_share),
        noise=validation.validate_non_negative_scalar(noise, "noise", dtype),
        spacings=spacings,
        key=validation.as_key(key),
        sample_size=sample_size,
        trials=trials,
    )


def compute_inlier_radius(gate: float, degrees: int) -> float:
    """Return the radius, in standard deviations, that holds the fraction `gate` of normal noise."""
    if not 0 < gate < 1:
        raise ValueError(f"gate must be in (0, 1), got {gate}.")
    return compute_chi_square_quantile(gate, degrees) ** 0.5


def compute_confidence(inlier_fraction: jax.Array, sample_size: int, trials: int) -> jax.Array:
    """Return the probability that at least one of `trials` samples contains only inliers."""
    success = jnp.minimum(inlier_fraction, 1) ** sample_size
    return -jnp.expm1(trials * jnp.log1p(-success)) if trials else jnp.zeros_like(success)


def subsample_stratified(weights: jax.Array, size: int, key: jax.Array) -> tuple[jax.Array, ...]:
    """Return the indices and weights of a stratified sample of at most `size` weighted points."""
    if len(weights) <= size:
        return jnp.arange(len(weights)), weights
    candidates, count = _find_weighted_points(weights)
    # Draw one point from each of `size` equal strata, or take all points if there are fewer.
    strata, offsets = jnp.arange(size), jax.random.uniform(key, (size,), np.float32)
    draws = jnp.where(count > size, ((strata + offsets) * (count / size)).astype(np.int32), strata)
    indices = candidates[jnp.minimum(draws, count - 1)]
    return indices, jnp.where(strata < count, weights[indices], 0)


def _compute_sample_residuals(callbacks: ModelCallbacks, sample: PyTree) -> jax.Array:
    return callbacks.compute_residual_norms(sample, callbacks.fit_model(sample))


@jit(static_argnames=("sample_size", "trials"))
def _select_hypothesis(
    callbacks: ModelCallbacks,
    data: PyTree,
    weights: jax.Array,
    threshold: jax.Array | None,
    radius: jax.Array,
    assumed_fraction: jax.Array,
    noise: jax.Array,
    spacings: jax.Array | None,
    key: jax.Array,
    sample_size: int,
    trials: int,
) -> RANSACResult:
    """Run RANSAC on validated arguments. `assumed_fraction` is the assumed fraction of inliers."""
    sample_key, scoring_key = jax.random.split(key)
    samples = _draw_minimal_samples(weights, sample_size, trials, sample_key)
    size = int(np.clip(_TABLE_ENTRIES // trials, _MIN_SCORED_POINTS, _MAX_SCORED_POINTS))
    indices, scored_weights = subsample_stratified(weights, size, scoring_key)
    scored_data = data if len(weights) <= size else take_rows(data, indices)

    def fit_hypothesis(sample: jax.Array) -> tuple[PyTree, jax.Array]:
        model = callbacks.fit_model(take_rows(data, sample))
        return model, quantize_sort_keys(callbacks.compute_residual_norms(scored_data, model))

    def sum_support(max_key: jax.Array) -> jax.Array:
        return jnp.where(keys <= max_key, scored_weights, 0).sum(1)

    models, keys = batching.vmap_in_batches(fit_hypothesis, samples, _BATCH_ENTRIES // len(indices))
    if spacings is not None:
        extents = _score_extent(keys, spacings[indices], scored_weights, noise)
        extents, shortlist = lax.top_k(extents, min(_SHORTLIST_LENGTH, trials))
        models, keys = take_rows((models, keys), shortlist)

    estimates_scale = threshold is None
    if threshold is None:
        quantile = _compute_scale_quantile(scored_weights, sample_size, assumed_fraction)
        rank = scored_weights.sum() * quantile
        max_key = bisect_integer(lambda key: sum_support(key).max() >= rank, keys.dtype)
        model = take_rows(models, sum_support(max_key).argmax())
        dimension = callbacks.get_residual_dimension(data, model)
        norms = callbacks.compute_residual_norms(scored_data, model)
        median = order_statistics.compute_weighted_quantile(norms, scored_weights, rank)
        scale = jnp.maximum(median / compute_chi_square_quantile(0.5, dimension) ** 0.5, noise)
        max_key, threshold = quantize_sort_keys(scale * dimension**0.5), scale * radius
    else:
        max_key, scale = quantize_sort_keys(threshold), threshold / radius
    support = sum_support(max_key)
    scores = support if spacings is None else extents + _COUNT_WEIGHT * support
    model = take_rows(models, scores.argmax())
    norms = callbacks.compute_residual_norms(data, model)
    if spacings is not None and estimates_scale:
        # The least median may belong to a model through a cluster, and be far below the noise.
        support_weights = jnp.where(norms[indices] < spacings[indices], scored_weights, 0)
        scale = jnp.fmax(scale, estimate_robust_scale(norms[indices], support_weights, dimension))
        threshold = scale * radius
    inliers = (norms <= threshold) & (norms < np.inf) & (weights > 0)
    fraction = inliers.sum(dtype=scale.dtype) / (weights > 0).sum(dtype=scale.dtype)
    # An incorrect model inflates the estimated scale, and with it the inlier fraction.
    fraction = jnp.minimum(fraction, assumed_fraction) if estimates_scale else fraction
    return RANSACResult(model, inliers, scale, compute_confidence(fraction, sample_size, trials))


def _score_extent(
    keys: jax.Array, spacings: jax.Array, weights: jax.Array, noise: jax.Array
) -> jax.Array:
    """Return each hypothesis's weighted sum of clipped log2(spacings / 2 / residuals)."""

    def get_octaves(keys: jax.Array) -> jax.Array:
        return keys.astype(weights.dtype) / _KEYS_PER_OCTAVE

    logs, limits = get_octaves(keys), get_octaves(quantize_sort_keys(spacings / 2))
    floor = jnp.maximum(get_octaves(quantize_sort_keys(noise)), limits.max() - _TIE_OCTAVES)
    terms = jnp.clip(limits - logs, 0, _MAX_OCTAVES) - _TIE_WEIGHT * jnp.maximum(logs - floor, 0)
    return (terms * weights).sum(1)


def _compute_scale_quantile(weights: jax.Array, sample_size: int, fraction: jax.Array) -> jax.Array:
    """Return the quantile that sets the scale. It lies beyond the zero residuals of a sample."""
    count = (weights > 0).sum()
    min_rank = jnp.minimum((count + sample_size + 1) // 2, 2 * sample_size)
    return jnp.clip((min_rank - 0.5) / count, jnp.minimum(fraction, 0.5), 1).astype(fraction.dtype)


def _draw_minimal_samples(weights: jax.Array, size: int, trials: int, key: jax.Array) -> jax.Array:
    """Return (trials, size) indices of distinct points of positive weight, by Floyd's algorithm."""
    candidates, count = _find_weighted_points(weights)
    uniforms = jax.random.uniform(key, (size, trials), np.float32)

    def draw_point(index: jax.Array, samples: jax.Array) -> jax.Array:
        last = jnp.maximum(count - size + index, 0).astype(np.int32)
        draws = jnp.minimum((uniforms[index] * (last + 1)).astype(np.int32), last)
        return samples.at[index].set(jnp.where((samples == draws).any(0), last, draws))

    return candidates[lax.fori_loop(0, size, draw_point, jnp.full((size, trials), -1, np.int32)).T]


def _find_weighted_points(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the indices of the positive weights, padded at the end, and their count."""
    # `jnp.nonzero` takes two cumulative sums, and twice as many kernels to compile.
    counts, indices = jnp.cumsum(weights > 0, dtype=np.int32), lax.iota(np.int32, len(weights))
    targets = jnp.where(weights > 0, counts - 1, len(weights))
    return jnp.zeros_like(indices).at[targets].set(indices, mode="drop"), counts[-1]
