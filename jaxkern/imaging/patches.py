"""Square patches around blobs, normalized for scale, orientation and contrast.

A *frame* is a 2 x 2 matrix that maps patch coordinates to offsets in pixels.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging.blobs import Blobs
from jaxkern.imaging.scale_space import ScaleSpace, compute_level_sigma
from jaxkern.support.typing import Array

PATCH_SIZE = 16
"""A patch spans about 32 pixels of a smoothed level, and samples every second one."""
# In units of the level's sigma.
_SAMPLE_SPACING = 1.15
_ORIENTATION_GRID_SIZE = 8
_LEVELS_PER_DEVIATION = 40


def create_offset_grid(size: int) -> np.ndarray:
    """Return the (2, size**2) x and y of a square grid with unit spacing, centered on 0."""
    return (np.mgrid[:size, :size][::-1].reshape(2, -1) - (size - 1) / 2).astype(np.float32)


def sample_around_blobs(
    space: ScaleSpace, blobs: Blobs, frames: jax.Array, offsets: np.ndarray
) -> jax.Array:
    """Return the (blobs, offsets) values at each blob's position plus `frame @ offsets`."""
    x, y = (
        center[:, None] + frames[:, axis, :1] * offsets[0] + frames[:, axis, 1:] * offsets[1]
        for axis, center in enumerate((blobs.x, blobs.y))
    )
    return space.interpolate_levels(blobs.levels[:, None], x, y)


def compute_oriented_frames(space: ScaleSpace, blobs: Blobs, shapes: Array) -> jax.Array:
    """Scale the frames `shapes` to the blobs, and rotate x toward each intensity centroid."""
    frames = lax.optimization_barrier(compute_level_sigma(blobs.levels)[:, None, None] * shapes)
    offsets = create_offset_grid(_ORIENTATION_GRID_SIZE)
    window = np.maximum(1 - (offsets**2).sum(0) / (_ORIENTATION_GRID_SIZE / 2 + 0.5) ** 2, 0)
    values = sample_around_blobs(space, blobs, frames, _SAMPLE_SPACING * offsets)
    x, y = jnp.matmul(values, (offsets * window).T, precision="highest").T
    angle = jnp.arctan2(y, x)[:, None]
    cosine, sine = jnp.cos(angle), jnp.sin(angle)
    x_axis, y_axis = frames[..., 0], frames[..., 1]
    rotated = jnp.stack([cosine * x_axis + sine * y_axis, cosine * y_axis - sine * x_axis], -1)
    return lax.optimization_barrier(rotated)


def standardize_rows(values: jax.Array) -> jax.Array:
    """Return rows with mean 0 and standard deviation 1. A constant row becomes 0."""
    centered = values - values.mean(-1, keepdims=True)
    return centered * lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-20)


def extract_uint8_patches(space: ScaleSpace, blobs: Blobs, frames: jax.Array) -> jax.Array:
    """Return standardized patches, of shape (blobs, PATCH_SIZE, PATCH_SIZE)."""
    offsets = _SAMPLE_SPACING * create_offset_grid(PATCH_SIZE)
    values = standardize_rows(sample_around_blobs(space, blobs, frames, offsets))
    levels = jnp.clip(128.5 + _LEVELS_PER_DEVIATION * values, 0, 255)
    return levels.astype(np.uint8).reshape(-1, PATCH_SIZE, PATCH_SIZE)
