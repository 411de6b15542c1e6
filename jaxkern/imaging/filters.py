"""Small linear filters on one (H, W) image, as sums of shifted copies, which XLA fuses."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_TRUNCATION_SIGMAS = 4


def create_shift_function(
    image: jax.Array, radius: int, **padding: Any
) -> Callable[[int, int], jax.Array]:
    """Return `shift`, with `shift(dy, dx)[y, x] == image[y + dy, x + dx]`.

    The offsets are at most `radius`. `padding` holds keywords for `jnp.pad`.
    """
    padded = lax.optimization_barrier(jnp.pad(image, radius, **padding))

    def shift_image(dy: int, dx: int) -> jax.Array:
        corner = radius + dy, radius + dx
        return lax.slice(padded, corner, np.add(corner, image.shape).tolist())

    return shift_image


def apply_gaussian_filter(image: jax.Array, sigma: float) -> jax.Array:
    """Return `image` smoothed with a Gaussian, with edge padding."""
    radius = min(int(_TRUNCATION_SIGMAS * sigma + 0.5), max(image.shape))
    if not radius:
        return image
    weights = np.exp(-0.5 * (np.arange(radius + 1) / sigma) ** 2)
    center, *tail = (weights / (2 * weights.sum() - 1)).tolist()
    image = jnp.pad(image, radius, "edge")
    for axis in (0, 1):
        image, length = lax.optimization_barrier(image), image.shape[axis] - 2 * radius
        taps = [lax.slice_in_dim(image, k, k + length, axis=axis) for k in range(2 * radius + 1)]
        pairs = (weight * (taps[radius - k] + taps[radius + k]) for k, weight in enumerate(tail, 1))
        image = sum(pairs, center * taps[radius])
    return image


def compute_sobel_gradients(image: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the derivatives along y (down) and x (right)."""
    shift, taps = create_shift_function(image, 1, mode="edge"), [(-1, 1), (0, 2), (1, 1)]
    dy = sum(weight * (shift(1, k) - shift(-1, k)) for k, weight in taps)
    dx = sum(weight * (shift(k, 1) - shift(k, -1)) for k, weight in taps)
    return jnp.divide(dy, 8), jnp.divide(dx, 8)


def compute_orientation_bins(dy: jax.Array, dx: jax.Array, count: int) -> jax.Array:
    """Return the index `i` for which the unsigned gradient angle is nearest to `i * pi / count`."""
    # Counting the bin boundaries below the angle avoids an arctangent.
    sign = jnp.where(dy < 0, -1.0, 1.0).astype(dy.dtype)
    boundaries = ((index + 0.5) * math.pi / count for index in range(count))
    is_above = (sign * (dy * math.cos(angle) - dx * math.sin(angle)) > 0 for angle in boundaries)
    bins = sum(mask.astype(np.int32) for mask in is_above)
    return jnp.where(bins == count, 0, bins)
