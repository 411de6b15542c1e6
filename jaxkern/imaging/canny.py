"""The Canny edge detector, with thresholds at quantiles of each image's gradient magnitudes."""

import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging import filters
from jaxkern.imaging.batching import map_images
from jaxkern.imaging.intensity import compute_quantized_luma
from jaxkern.imaging.validation import validate_images
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.order_statistics import bisect_integer, quantize_sort_keys
from jaxkern.support.typing import ArrayLike

_MAX_ORIENTATIONS = 64
# Magnitudes with this relative difference are equal, so rounding never selects the edge pixel.
_TIE_TOLERANCE = 1e-4
# A threshold relative to the largest magnitude, for mostly flat images, whose quantiles are 0.
_MIN_RELATIVE_MAGNITUDE = 1e-3
_MIN_SUBSAMPLED_ROWS = 64
_WORD_BITS = 32


@convert_explicit_axes
def edges(
    images: ArrayLike,
    sigma: float = 1.5,
    *,
    quantiles: tuple[float, float] = (0.7, 0.85),
    orientations: int | None = None,
    color: bool | None = None,
) -> jax.Array:
    """Return the Canny edge maps of grayscale or color images, of any dtype and value range.

    Parameters
    ----------
    images : array of shape (..., H, W) or (..., H, W, 3)
        Grayscale or RGB images. A fourth channel is ignored.
    sigma : float, default=1.5
        The standard deviation of the Gaussian smoothing, in pixels.
    quantiles : tuple of two floats, default=(0.7, 0.85)
        The low and the high threshold, as quantiles of each image's gradient magnitudes. An edge is
        a connected ridge above the low threshold that contains a pixel above the high one.
    orientations : int, optional
        The number of orientation channels, at most 64. Channel `c` has the edges whose gradient
        angle is nearest to `c * pi / orientations`, from the x axis (right) to the y axis (down).
    color : bool, optional
        Whether the last axis holds color channels. By default it does if it has length 3 or 4 and
        follows at least two other axes.

    Returns
    -------
    bool jax.Array of shape (..., H, W) or (..., orientations, H, W)
        True at the edge pixels.
    """
    if not isinstance(sigma, numbers.Real) or not 0 <= sigma < np.inf:
        raise ValueError(f"sigma must be finite and non-negative, got {sigma!r}.")
    if np.shape(quantiles) != (2,) or not 0 <= quantiles[0] <= quantiles[1] <= 1:
        raise ValueError(f"quantiles must be two non-decreasing values in [0, 1], got {quantiles}.")
    if orientations not in (None, *range(1, _MAX_ORIENTATIONS + 1)):
        raise ValueError(f"orientations must be in [1, {_MAX_ORIENTATIONS}], got {orientations}.")
    array, image_ndim = validate_images(images, color)
    # All dtypes use the float32 executable, so that they all round in the same way.
    array, levels = jnp.asarray(array, np.float32), np.asarray(quantiles, np.float32)
    return _detect_edges(array, levels, image_ndim, float(sigma), orientations)


@jit(static_argnames=("image_ndim", "sigma", "orientations"))
def _detect_edges(
    images: jax.Array, quantiles: jax.Array, image_ndim: int, sigma: float, orientations: int | None
) -> jax.Array:
    def detect_image_edges(image: jax.Array) -> jax.Array:
        smoothed = filters.apply_gaussian_filter(compute_quantized_luma(image), sigma)
        dy, dx = filters.compute_sobel_gradients(smoothed)
        magnitude = lax.optimization_barrier(jnp.sqrt(dy * dy + dx * dx))
        is_ridge = _is_ridge(magnitude, dy, dx)
        is_ridge &= magnitude > _MIN_RELATIVE_MAGNITUDE * magnitude.max()
        keys, is_ridge = lax.optimization_barrier((quantize_sort_keys(magnitude), is_ridge))
        weak, strong = (is_ridge & (keys >= key) for key in _compute_quantile_keys(keys, quantiles))
        is_edge = apply_hysteresis(strong, weak)
        if orientations is None:
            return is_edge
        bins = filters.compute_orientation_bins(dy, dx, int(orientations))
        return is_edge & (bins == np.arange(orientations)[:, None, None])

    return map_images(detect_image_edges, images, image_ndim)


def _is_ridge(magnitude: jax.Array, dy: jax.Array, dx: jax.Array) -> jax.Array:
    """Return where `magnitude` has a local maximum along the gradient, excluding the border."""
    shift = filters.create_shift_function(magnitude, 1, constant_values=np.inf)
    is_vertical, is_diagonal = abs(dy) > abs(dx), (dy > 0) == (dx > 0)
    fraction = jnp.minimum(abs(dy), abs(dx)) / jnp.maximum(abs(dy), abs(dx))

    def interpolate_neighbor(step: int) -> jax.Array:
        axial = jnp.where(is_vertical, shift(step, 0), shift(0, step))
        antidiagonal = jnp.where(is_vertical, shift(step, -step), shift(-step, step))
        return axial + fraction * (jnp.where(is_diagonal, shift(step, step), antidiagonal) - axial)

    # Of two equal pixels on opposite sides of a step edge, only the first is a maximum.
    is_peak = magnitude > (1 + _TIE_TOLERANCE) * interpolate_neighbor(-1)
    is_peak &= (1 + _TIE_TOLERANCE) * magnitude >= interpolate_neighbor(1)
    return is_peak & (shift(-1, -1) + shift(1, 1) < np.inf)


def _compute_quantile_keys(keys: jax.Array, quantiles: jax.Array) -> jax.Array:
    sample = keys[::3] if len(keys) >= _MIN_SUBSAMPLED_ROWS else keys

    def find_key(quantile: jax.Array) -> jax.Array:
        rank = quantile * sample.size
        return bisect_integer(lambda key: (sample <= key).sum(dtype=np.int32) >= rank, keys.dtype)

    return jax.vmap(find_key)(quantiles)


def apply_hysteresis(strong: jax.Array, weak: jax.Array) -> jax.Array:
    """Return the 8-connected components of the mask `weak` that contain a `strong` pixel.

    Each word holds 32 pixels of one column. The region only grows, so the loop terminates.
    """
    allowed, top_bit = _pack_columns(weak), _WORD_BITS - 1

    def dilate_region(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        region, _ = carry
        padded = jnp.pad(region, 1)
        widened = padded[:, :-2] | padded[:, 1:-1] | padded[:, 2:]
        above, word, below = widened[:-2], widened[1:-1], widened[2:]
        dilated = allowed & (word | word << 1 | word >> 1 | above >> top_bit | below << top_bit)
        # The carry of an addition fills a vertical run of allowed pixels in one step.
        dilated |= allowed & (allowed ^ (allowed + dilated))
        return dilated, (dilated != region).any()

    initial = _pack_columns(strong) & allowed, jnp.bool(True)
    words, _ = lax.while_loop(lambda carry: carry[1], dilate_region, initial)
    bits = words[:, None] >> np.arange(_WORD_BITS, dtype=np.uint32)[:, None] & 1
    return bits.reshape(-1, strong.shape[1])[: len(strong)] != 0


def _pack_columns(mask: jax.Array) -> jax.Array:
    padded = jnp.pad(mask, ((0, -len(mask) % _WORD_BITS), (0, 0)))
    rows = lax.optimization_barrier(padded.reshape(-1, _WORD_BITS, mask.shape[1]))
    bits = (rows[:, bit].astype(np.uint32) << bit for bit in range(_WORD_BITS))
    return functools.reduce(jnp.bitwise_or, bits)
