"""Resampling images, and padding them to size buckets so that they share executables."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support.compilation import jit
from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.padding import round_up_to_bucket


def round_up_image_side(size: int) -> int:
    """Return the padded length of an image's side. From 128 pixels, this adds at most 25%."""
    return round_up_to_bucket(size, min_step=32, max_power_of_two=0)


def pad_image(image: np.ndarray, shape: Sequence[int] | np.ndarray | None = None) -> np.ndarray:
    """Repeat the last row and column up to `shape`, by default that of `round_up_image_side`."""
    shape = list(map(round_up_image_side, image.shape[:2])) if shape is None else shape
    widths = [(0, width) for width in np.subtract(shape, image.shape[:2])]
    return np.pad(image, widths + [(0, 0)] * (image.ndim - 2), "edge")


def resize_image(image: np.ndarray, zoom: float) -> np.ndarray:
    """Return `image` in float32, scaled by `zoom` about its top left corner, with antialiasing."""
    if zoom == 1:
        return np.asarray(image, np.float32)
    height, width = (max(1, round(size * zoom)) for size in image.shape[:2])
    shape = round_up_image_side(height), round_up_image_side(width)
    tap_count = 2 << max(0, math.ceil(-math.log2(zoom)))
    result = _resize_padded_image(pad_image(image), np.float32(zoom), shape, tap_count)
    return np.asarray(result)[:height, :width]


@jit(static_argnames=("shape", "tap_count"))
def _resize_padded_image(
    image: jax.Array, zoom: jax.Array, shape: tuple, tap_count: int
) -> jax.Array:
    for size in shape:
        image = _resample_rows(image, zoom, size, tap_count).swapaxes(0, 1)
    return image


def _resample_rows(image: jax.Array, zoom: jax.Array, size: int, tap_count: int) -> jax.Array:
    """Return `size` rows from a triangle filter whose radius is one pixel of the coarser grid."""
    centers = (np.arange(size, dtype=np.float32) + 0.5) / zoom - 0.5
    offsets = np.arange(1 - tap_count // 2, 1 + tap_count // 2, dtype=np.float32)
    rows = jnp.floor(centers) + offsets[:, None]
    weights = jnp.maximum(1 - abs(rows - centers) * jnp.minimum(zoom, 1), 0)
    weights = (weights / weights.sum(0)).reshape(tap_count, size, *[1] * (image.ndim - 1))
    rows = jnp.clip(rows, 0, len(image) - 1).astype(np.int32)

    def add_tap(total: jax.Array, tap: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        tap_rows, tap_weights = tap
        return total + tap_weights * gather_in_bounds(image, tap_rows).astype(np.float32), None

    return lax.scan(add_tap, jnp.zeros((size, *image.shape[1:]), np.float32), (rows, weights))[0]
