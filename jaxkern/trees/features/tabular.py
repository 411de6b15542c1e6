"""Tabular features. For training, each value is replaced by its rank in its column.

Each node bins only the ranks of its own samples, so any two distinct values can be separated.
"""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support import memory, threads
from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.padding import ceil_divide, round_up_to_bucket, round_up_to_multiple
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Array
from jaxkern.trees.features.base import (
    MISSING,
    FeatureReader,
    QuantizedDataset,
    QuantizedFeatures,
    ValueTable,
)
from jaxkern.trees.features.windows import Samples, read_entries

_ENTRIES_PER_BLOCK = 2**18
_MAX_SMALL_TABLE_SIZE = 2**20


@register_pickling
class TableReader(FeatureReader):
    """Each feature is one column of a table."""

    def read_features(self, matrix: Samples, rows: Array, features: Array) -> jax.Array:
        return read_entries(matrix, rows, features)


class _RankedFeatures(QuantizedFeatures):
    """A matrix of ranks, in which the maximum of the dtype marks a missing value."""

    value_table: ValueTable | None = None
    """Only set for random thresholds, which are uniform in the values and not in the ranks."""
    search_depth: int = eqx.field(static=True, default=0)
    """The number of binary search steps that find a value among those of its column."""

    def read_tests(self, rows: jax.Array, tests: jax.Array) -> jax.Array:
        ranks = read_entries(self.matrix, rows, tests >> 1)
        if not self.has_missing:
            return ranks.astype(np.int32)
        sentinel = jnp.where(tests & 1 == 1, np.int32(MISSING), np.int32(-MISSING))
        return jnp.where(ranks == jnp.iinfo(ranks.dtype).max, sentinel, ranks.astype(np.int32))

    def interpolate_cut(
        self, tests: jax.Array, low: jax.Array, high: jax.Array, fraction: jax.Array
    ) -> jax.Array:
        assert self.value_table is not None
        values, starts = self.value_table
        start = gather_in_bounds(starts, tests >> 1)
        threshold = (1 - fraction) * gather_in_bounds(values, start + low)
        threshold += fraction * gather_in_bounds(values, start + high)

        def bisect_ranks(step: jax.Array, cut: jax.Array) -> jax.Array:
            probe = cut + (np.int32(1 << (self.search_depth - 1)) >> step)
            probe = jnp.minimum(probe, jnp.maximum(high - 1, low))
            return jnp.where(gather_in_bounds(values, start + probe) <= threshold, probe, cut)

        return lax.fori_loop(np.int32(0), np.int32(self.search_depth), bisect_ranks, low)


def quantize_table(x: np.ndarray, is_random: bool, thread_count: int) -> QuantizedDataset:
    """Rank the columns of the float table `x`, in which NaN is a missing value.

    `is_random` is whether the splitter draws random thresholds.
    """
    row_count, column_count = x.shape
    width = min(_ENTRIES_PER_BLOCK // row_count, ceil_divide(column_count, thread_count))
    width = max(1, width, min(16, column_count // thread_count))
    blocks = [slice(i, min(i + width, column_count)) for i in range(0, column_count, width)]
    thread_count = thread_count if x.size > _ENTRIES_PER_BLOCK // 16 else 1
    ranked = threads.map_in_threads(lambda block: _rank_columns(x[:, block]), blocks, thread_count)
    values = [column for _, columns in ranked for column in columns]
    level_count = max(2, *map(len, values))
    dtype = _select_rank_dtype(level_count)
    padded_row_count = round_up_to_bucket(row_count)
    shape = padded_row_count, round_up_table_width(column_count)
    # A small table is padded, so that its shapes depend on neither its width nor its values.
    is_small = math.prod(shape) <= _MAX_SMALL_TABLE_SIZE
    matrix = memory.allocate_aligned(shape if is_small else (padded_row_count, column_count), dtype)
    matrix[:, column_count:] = 0

    def copy_block(index: int) -> bool:
        """Copy one block's ranks into `matrix`, and return whether it has missing values."""
        (ranks, _), sentinel = ranked[index], dtype.type(np.iinfo(dtype).max)
        is_missing = ranks == np.iinfo(ranks.dtype).max
        matrix[:row_count, blocks[index]] = np.where(is_missing, sentinel, ranks).T
        return bool(is_missing.any())

    has_missing = any(threads.map_in_threads(copy_block, range(len(blocks)), thread_count))
    starts = np.cumsum([0, *map(len, values)], dtype=np.int32)
    starts = np.pad(starts, (0, matrix.shape[1] - column_count), "edge")
    capacity = matrix.size if is_random and is_small else starts[-1]
    padding = np.zeros(round_up_to_bucket(int(capacity) + 1) - starts[-1], x.dtype)
    table = ValueTable(np.concatenate([*values, padding]), starts)
    features = _RankedFeatures(matrix, has_missing)
    if is_random:
        # Rounding the depth up to a multiple of 4 lets most tables share one executable.
        depth = round_up_to_multiple((level_count - 1).bit_length(), 4)
        features = dataclasses.replace(features, value_table=table, search_depth=depth)
    features, reader = jax.device_put(features, may_alias=True), TableReader((column_count,))
    return QuantizedDataset(features, reader, column_count, level_count, table)


def round_up_table_width(count: int) -> int:
    """Return the width that a table is padded to, so that similar widths share executables."""
    return round_up_to_bucket(count, min_step=8, max_power_of_two=64)


def _select_rank_dtype(count: int) -> np.dtype:
    return np.dtype(np.uint8 if count < 2**8 else np.uint16 if count < 2**16 else np.int32)


def _rank_columns(block: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the ranks, of shape (columns, rows), and each column's sorted distinct values."""
    columns = np.ascontiguousarray(block.T) + 0  # Adding 0 converts -0.0 to 0.0.
    order = _argsort_rows(columns)
    columns = np.sort(columns)
    is_missing = np.isnan(columns)
    is_distinct = ~is_missing
    is_distinct[:, 1:] &= columns[:, 1:] != columns[:, :-1]
    values = [column[mask] for column, mask in zip(columns, is_distinct, strict=True)]
    dtype = _select_rank_dtype(max(map(len, values)))
    sorted_ranks = np.cumsum(is_distinct, 1, dtype) - dtype.type(1)
    sorted_ranks[is_missing] = np.iinfo(dtype).max
    ranks = np.empty_like(sorted_ranks)
    for row, indices, sorted_row in zip(ranks, order, sorted_ranks, strict=True):
        row[indices] = sorted_row
    return ranks, values


def _argsort_rows(rows: np.ndarray) -> np.ndarray:
    if rows.dtype != np.float32:
        return np.argsort(rows)
    # np.sort is much faster than np.argsort, so sort int64 keys that pack a value and its index.
    packed = np.empty((*rows.shape, 2), np.int32)
    bits = np.where(np.isnan(rows), np.float32(np.inf), rows).view(np.int32)
    packed[..., 1], packed[..., 0] = bits ^ ((bits >> 31) & 0x7FFFFFFF), np.arange(rows.shape[1])
    packed.view("<i8")[..., 0].sort()
    return packed[..., 0]
