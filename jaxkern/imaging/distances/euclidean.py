"""The lower envelope of parabolas along the last axis: min_j field[j] + (spacing * (i - j))^2.

The minimizing j is non-decreasing in i. If the matrix of all (i, j) is divided into square tiles,
the minima therefore lie on a monotone path with a fixed number of tiles. The minima at every 16th
i determine that path, and are themselves computed in the same way. The cost is O(n log n), without
the stack and the branches of the sequential algorithm.
"""

import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging.distances.field import DistanceField, get_infinity_sentinel, select_minimum
from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.padding import ceil_divide
from jaxkern.support.typing import Array

_TILE_SIZE = 16
_MAX_BRUTE_FORCE_CANDIDATES = 128


def uses_brute_force(length: int, limit: float) -> bool:
    """Return whether so few pixels lie within `limit` pixels that testing all is fastest."""
    return min(length, 2 * limit + 2) <= _MAX_BRUTE_FORCE_CANDIDATES


def compute_lower_envelope(field: DistanceField, spacing: float, limit: float) -> DistanceField:
    """Return the envelope, exact where it is <= `limit**2`.

    `field` must be a single row, unless `uses_brute_force` is true.
    """
    length, dtype = field.values.shape[-1], field.values.dtype
    if not uses_brute_force(length, limit / spacing):
        return _minimize_multilevel(field, spacing)
    radius = int(min(length - 1, limit / spacing + 1e-6))
    if 2 * radius < length:
        return _minimize_within_radius(field, spacing, radius)
    offsets = np.arange(length)[:, None] - np.arange(length)
    return _minimize_over_columns(field, ((spacing * offsets) ** 2).astype(dtype))


def _minimize_over_columns(field: DistanceField, costs: Iterable[Array]) -> DistanceField:
    """Return min over j of `field[..., j] + costs[j]`, unrolled into one fused loop."""

    def get_column(j: int) -> DistanceField:
        return field.map_arrays(lambda array: array[..., j, None])

    return select_minimum(*(get_column(j).add_cost(cost) for j, cost in enumerate(costs)))


def _minimize_within_radius(field: DistanceField, spacing: float, radius: int) -> DistanceField:
    length = field.values.shape[-1]
    padded = lax.optimization_barrier(_pad_field(field, radius, radius))
    costs = ((spacing * np.arange(-radius, radius + 1)) ** 2).astype(field.values.dtype)

    def slice_field(start: int) -> DistanceField:
        return padded.map_arrays(lambda array: array[..., start : start + length])

    return select_minimum(*(slice_field(start).add_cost(cost) for start, cost in enumerate(costs)))


def _pad_field(field: DistanceField, before: int, after: int) -> DistanceField:
    values, indices = field.values, field.nearest_indices
    widths = [(0, 0)] * (values.ndim - 1) + [(before, after)]
    values = jnp.pad(values, widths, constant_values=get_infinity_sentinel(values.dtype))
    return DistanceField(values, None if indices is None else jnp.pad(indices, widths))


def _minimize_multilevel(row: DistanceField, spacing: float) -> DistanceField:
    length = len(row.values)
    padded = _pad_field(row, 0, -length % _TILE_SIZE)
    chunks = padded.map_arrays(lambda array: array.reshape(-1, _TILE_SIZE))
    last_chunk = np.array([len(chunks.values) - 1], np.int32)
    ends = jnp.asarray(last_chunk)
    for level in range(math.ceil(math.log(length, _TILE_SIZE) - 1e-9) - 1, 0, -1):
        stride = _TILE_SIZE**level
        _, best = _scan_monotone_path(DistanceField(chunks.values, None), ends, stride, spacing)
        assert best is not None
        # Each block of the next level ends at the chunk where the following block starts. The
        # cumulative maximum keeps those monotone despite rounding.
        ends = jnp.append(lax.cummax(best[1 : ceil_divide(length, stride)]), last_chunk)
    return _scan_monotone_path(chunks, ends, 1, spacing).map_arrays(lambda array: array[:length])


def _scan_monotone_path(
    chunks: DistanceField, ends: jax.Array, stride: int, spacing: float
) -> DistanceField:
    """Return the envelope at every `stride`-th i. Block `b` of those needs chunks up to `ends[b]`.

    If `stride > 1`, the result's `nearest_indices` are the chunks that contain the minima.
    """
    dtype, block_count = chunks.values.dtype, len(ends)
    positions = (stride * np.arange(_TILE_SIZE)).astype(dtype)

    def visit_tile(carry: tuple, step: jax.Array) -> tuple[tuple, DistanceField]:
        best, block, is_new_block = carry
        chunk = step - block
        offsets = (_TILE_SIZE * (block * stride - chunk)).astype(dtype) + positions
        costs = [(spacing * (offsets - j)) ** 2 for j in range(_TILE_SIZE)]
        columns = lax.optimization_barrier(gather_in_bounds(chunks, chunk))
        tile = _minimize_over_columns(columns, costs)
        tile = DistanceField(tile.values, chunk) if stride > 1 else tile
        best = best._replace(values=jnp.where(is_new_block, np.inf, best.values))
        best, is_done = select_minimum(best, tile), chunk >= gather_in_bounds(ends, block)
        return (best, block + is_done, is_done), best

    has_indices = stride > 1 or chunks.nearest_indices is not None
    indices = jnp.zeros(_TILE_SIZE, np.int32) if has_indices else None
    initial = DistanceField(jnp.zeros(_TILE_SIZE, dtype), indices), jnp.int32(0), jnp.bool(True)
    steps = jnp.arange(block_count + len(chunks.values) - 1, dtype=np.int32)
    _, history = lax.scan(visit_tile, initial, steps)
    last_steps = ends + np.arange(block_count, dtype=np.int32)
    return gather_in_bounds(history, last_steps).map_arrays(jnp.ravel)
