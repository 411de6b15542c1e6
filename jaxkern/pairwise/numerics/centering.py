"""The center that is subtracted from the points before distances come from a matrix product."""

import functools

import jax
import numpy as np

from jaxkern.support.custom_derivatives import stop_gradients
from jaxkern.support.padding import ceil_divide
from jaxkern.support.tracers import get_array_namespace, is_concretely_true
from jaxkern.support.typing import Array

_CENTER_SAMPLE_SIZE = 256
_DITHER_SCALE = 1 / 8


def compute_dithered_center(points: Array, weights: Array | None) -> jax.Array:
    """Return a trimmed mean of the points, which is robust to outliers, plus a small random offset.

    Without the offset, all terms of a dot product on constant data, such as blank images, would be
    equal. Their rounding errors would then have the same sign, for up to ten times the error.
    """
    xp, (points, weights) = get_array_namespace(points, weights), stop_gradients((points, weights))
    sample = xp.asarray(points[:: ceil_divide(len(points), _CENTER_SAMPLE_SIZE)])
    feature_count, dtype = sample.shape[1], sample.dtype

    def compute_norms(center: Array) -> Array:
        squares = xp.square(sample - center)
        return (squares if weights is None else squares * weights).sum(1)

    def average_inliers(values: Array, is_inlier: Array) -> Array:
        return xp.where(is_inlier, values, 0).sum(0) / is_inlier.sum(dtype=dtype)

    center, is_inlier = sample.sum(0) / len(sample), xp.ones(len(sample), bool)
    norms = compute_norms(center)
    for _ in range(2):
        is_inlier &= ~(norms > 4 * average_inliers(norms, is_inlier))
        if is_concretely_true(is_inlier.all()):
            break
        center = average_inliers(sample, is_inlier[:, None])
        norms = compute_norms(center)
    variance = average_inliers(norms, is_inlier) / feature_count
    deviation = xp.sqrt(variance if weights is None else variance / weights)
    offset = _DITHER_SCALE * deviation * _generate_noise(feature_count).astype(dtype)
    return center + xp.where(xp.isfinite(offset), offset, 0)


@functools.lru_cache(maxsize=16)
def _generate_noise(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(size)
