"""A Gaussian pyramid in one flat array, so that one gather reads points on different levels."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging.filters import apply_gaussian_filter
from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.typing import Array

FINEST_SIGMA = 1.2
# The blur that an input image is assumed to have.
_CAMERA_SIGMA = 0.5
_MIN_OCTAVE_SIDE = 16
_MAX_LEVELS = 32


class Octave(NamedTuple):
    """An image smoothed with three Gaussians, whose sigmas differ by factors of sqrt(2)."""

    fine: jax.Array
    middle: jax.Array
    coarse: jax.Array


def build_octaves(image: jax.Array) -> list[Octave]:
    """Return the octaves of a grayscale image. Each has every second pixel of the previous one."""
    fine = apply_gaussian_filter(image, (FINEST_SIGMA**2 - _CAMERA_SIGMA**2) ** 0.5)
    octaves: list[Octave] = []
    while not octaves or min(fine.shape) >= _MIN_OCTAVE_SIDE:
        middle = apply_gaussian_filter(fine, FINEST_SIGMA)
        coarse = apply_gaussian_filter(middle, FINEST_SIGMA * 2**0.5)
        octaves.append(lax.optimization_barrier(Octave(fine, middle, coarse)))
        fine = octaves[-1].coarse[::2, ::2]
    return octaves


class ScaleSpace(NamedTuple):
    """The concatenated levels of a pyramid, two for each octave, and the layout of each level."""

    pixels: Array
    starts: Array
    heights: Array
    widths: Array
    zooms: Array
    """Pixels of each level per pixel of the image."""

    @classmethod
    def from_octaves(cls, octaves: list[Octave]) -> Self:
        """Return the fine and middle levels of `octaves`."""
        levels = [level for octave in octaves for level in (octave.fine, octave.middle)]
        heights, widths = np.array([level.shape for level in levels], np.int32).T
        sizes, zooms = heights * widths, (0.5 ** (np.arange(len(levels)) // 2)).astype(np.float32)
        starts = np.cumsum(sizes, dtype=np.int32) - sizes
        # Padding the pixels and the level tables lets images of many sizes share executables.
        padding = jnp.zeros((1 << int(sizes.sum()).bit_length()) - sizes.sum(), levels[0].dtype)
        pixels = jnp.concatenate([*(level.ravel() for level in levels), padding])
        indices = np.minimum(np.arange(_MAX_LEVELS), len(levels) - 1)
        return cls(pixels, starts[indices], heights[indices], widths[indices], zooms[indices])

    def interpolate_levels(self, levels: Array, x: Array, y: Array) -> jax.Array:
        """Return the values of `levels` at `x` and `y`, in pixels of the image. They broadcast."""
        layout = self.starts, self.heights, self.widths, self.zooms
        start, height, width, zoom = gather_in_bounds(layout, levels)
        return interpolate_bilinear(self.pixels, (height, width), x * zoom, y * zoom, start)

    def find_nearest_level(self, sigma: Array) -> jax.Array:
        """Return the level whose blur is nearest to `sigma`."""
        level = jnp.round(2 * jnp.log2(sigma / FINEST_SIGMA)).astype(np.int32)
        return jnp.clip(level, 0, len(self.starts) - 1)


def compute_level_sigma(levels: Array) -> Array:
    """Return the blur of `levels`, in pixels of the image."""
    return FINEST_SIGMA * 2 ** (levels.astype(np.float32) / 2)


def interpolate_bilinear(
    pixels: Array, shape: tuple[int | Array, ...], x: Array, y: Array, start: int | Array = 0
) -> jax.Array:
    """Interpolate the flattened image of `shape` at `pixels[start:]`, with edge padding."""
    height, width = shape
    (top, dy), (left, dx) = _split_coordinates(y, height), _split_coordinates(x, width)
    corner, dy, dx = lax.optimization_barrier((start + top * width + left, dy, dx))
    a, b, c, d = (gather_in_bounds(pixels, corner + offset) for offset in (0, 1, width, width + 1))
    upper, lower = a + (b - a) * dx, c + (d - c) * dx
    return upper + (lower - upper) * dy


def _split_coordinates(coordinates: Array, size: int | Array) -> tuple[jax.Array, jax.Array]:
    """Clamp `coordinates` to the image, and return their integer and fractional parts."""
    # Unlike `jnp.clip`, these comparisons also map NaN to the border.
    last = jnp.float32(size - 1)
    clamped = jnp.where(coordinates > 0, jnp.where(coordinates < last, coordinates, last), 0)
    indices = jnp.minimum(clamped.astype(np.int32), size - 2)
    return indices, clamped - indices
