"""Blob detection: extrema of the difference of Gaussians, which approximates their Laplacian."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging.filters import create_shift_function
from jaxkern.imaging.scale_space import Octave
from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Array

_INDEX_BITS = 12


@register_pickling
class Blobs(NamedTuple):
    """Positions in pixels of the image, and scale-space levels. Strength 0 marks an empty entry."""

    x: Array
    y: Array
    levels: Array
    strengths: Array


def detect_blobs(pyramid: list[Octave], cell_size: int) -> Blobs:
    """Return the strongest extremum in each cell of a grid on each level. `cell_size` <= 64.

    Unlike the strongest extrema of the entire image, these also cover low-contrast objects.
    """
    parts = []
    for index, octave in enumerate(pyramid):
        for sublevel, (finer, coarser) in enumerate(itertools.pairwise(octave)):
            x, y, strengths = _find_cell_extrema(finer - coarser, cell_size)
            levels = jnp.full(len(x), 2 * index + sublevel, np.int32)
            parts.append(Blobs(x * 2**index, y * 2**index, levels, strengths))
    return Blobs(*map(jnp.concatenate, zip(*parts, strict=True)))


def _find_cell_extrema(response: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the subpixel x and y, and the magnitude, of the extremum in each cell of `size`."""
    height, width = response.shape
    shift = create_shift_function(abs(response), 1, constant_values=np.inf)
    neighbors = [shift(*step) for step in itertools.product((-1, 0, 1), repeat=2) if any(step)]
    is_peak = functools.reduce(jnp.logical_and, [shift(0, 0) > other for other in neighbors])
    # Positive floats sort like their bits. With the index in the low bits, max replaces argmax.
    rows, columns = (np.arange(length, dtype=np.int32) % size for length in response.shape)
    bits = lax.bitcast_convert_type(shift(0, 0), np.int32) >> _INDEX_BITS << _INDEX_BITS
    keys = jnp.where(is_peak, bits + rows[:, None] * size + columns, 0)
    keys = jnp.pad(lax.optimization_barrier(keys), [(0, -height % size), (0, -width % size)])
    row_maxima = functools.reduce(jnp.maximum, [keys[row::size] for row in range(size)])
    best = lax.optimization_barrier(row_maxima).reshape(len(row_maxima), -1, size).max(2)
    dy, dx = jnp.divmod(best & (2**_INDEX_BITS - 1), size)
    y = jnp.clip(dy + size * np.arange(best.shape[0], dtype=np.int32)[:, None], 1, height - 2)
    x = jnp.clip(dx + size * np.arange(best.shape[1], dtype=np.int32), 1, width - 2)
    x, y, has_peak = x.ravel(), y.ravel(), best.ravel() > 0

    def interpolate_peak(stride: int) -> jax.Array:
        """Return the vertex of the parabola through three pixels, relative to the middle one."""
        indices = (y * width + x + step * stride for step in (-1, 0, 1))
        before, peak, after = (gather_in_bounds(response.ravel(), index) for index in indices)
        return jnp.where(has_peak, (before - after) / (2 * (before + after) - 4 * peak), 0)

    strengths = jnp.where(has_peak, abs(gather_in_bounds(response.ravel(), y * width + x)), 0)
    return x + interpolate_peak(1), y + interpolate_peak(width), strengths
