"""A bounded first-in, first-out cache of matrix columns, restricted to the active rows."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.solvers.qp.sparse_matvec import IndexList, SparseMatvec, SparseVector
from jaxkern.solvers.qp.working_set import get_complement_mask, select_strided_maxima
from jaxkern.support import memory, padding
from jaxkern.support.indexing import argsort_small_integers, gather_in_bounds
from jaxkern.support.typing import Array

_MISS, _PREFETCH, _UNUSED, _HIT = range(4)
"""Sort keys of a column: required and absent, only absent, only cached, required and cached."""


class CacheIndex(NamedTuple):
    """Which columns the buffer holds, and which to prefetch."""

    insertion_counters: jax.Array
    """For each column, the value of `counter` when it was inserted, or -1."""
    counter: jax.Array
    """The number of insertions so far."""
    min_valid_counter: jax.Array
    """The value of `counter` when the active rows last changed. Older columns are invalid."""
    prefetch_indices: jax.Array

    def invalidate_if(self, condition: Array) -> Self:
        """Return the index of an empty cache if `condition` is true, and otherwise this one."""
        min_valid_counter = jnp.where(condition, self.counter, self.min_valid_counter)
        return self._replace(min_valid_counter=min_valid_counter)


class ColumnCache(NamedTuple):
    """A buffer row holds one tile of one column, so it fits more columns of fewer rows."""

    matvec: SparseMatvec
    tile_count: int

    def allocate_buffer(self, dtype: np.dtype) -> jax.Array:
        """Return an uninitialized buffer, whose pages are touched only when they are written."""
        shape = self.tile_count * self.matvec.width, self.matvec.height
        return memory.allocate_uninitialized(shape, dtype, self.matvec.accessor.device_profile)

    def create_index(self, size: int) -> CacheIndex:
        """Return the index of an empty cache for `size` columns."""
        counters, zero = jnp.full(size, -1, jnp.int32), jnp.int32(0)
        return CacheIndex(counters, zero, zero, jnp.zeros(self.matvec.width, jnp.int32))

    def has_overflowed(self, index: CacheIndex, rows: IndexList) -> jax.Array:
        """Return whether a valid column has been evicted."""
        return index.counter - index.min_valid_counter > self._get_capacity(rows)

    def schedule_prefetch(
        self, index: CacheIndex, rows: IndexList, violations: Array, working_set: Array
    ) -> CacheIndex:
        """Schedule the uncached columns outside `working_set` that have large KKT violations."""
        size = len(index.insertion_counters)
        is_candidate = get_complement_mask(working_set, violations.shape[1:])
        scores = jnp.where(is_candidate, violations, -np.inf).reshape(-1, size).max(0)
        is_cached = index.insertion_counters >= self._get_oldest_counter(index, rows)
        selected = select_strided_maxima(jnp.where(is_cached, -np.inf, scores), self.matvec.width)
        return index._replace(prefetch_indices=jnp.minimum(selected, size - 1))

    def add_product(
        self,
        total: Array,
        row_indices: Array,
        rows: IndexList,
        vector: SparseVector,
        index: CacheIndex,
        buffer: jax.Array,
    ) -> tuple[jax.Array, CacheIndex, jax.Array]:
        """Return `SparseMatvec.add_product` for a short `vector`, and the updated cache."""
        matvec, capacity = self.matvec, self._get_capacity(rows)
        width, row_tile_count = matvec.width, matvec.count_tiles(rows.length)

        def get_buffer_rows(counters: jax.Array, row_tile: jax.Array) -> jax.Array:
            slot = lax.rem(counters, jnp.maximum(capacity, 1))
            offset = lax.rem(slot, np.int32(width))
            return (slot - offset) * row_tile_count + row_tile * width + offset

        # Columns are computed `width` at a time, so prefetched columns fill the last tile for free.
        columns = jnp.concatenate([index.prefetch_indices, vector.indices])
        values = jnp.pad(vector.values, (width, 0))
        counters, is_required = gather_in_bounds(index.insertion_counters, columns), values != 0
        is_cached = counters >= self._get_oldest_counter(index, rows)
        keys = jnp.where(is_cached, _UNUSED + is_required, _PREFETCH - is_required)
        order = argsort_small_integers(keys)
        columns, values, counters = gather_in_bounds((columns, values, counters), order)
        misses = SparseVector(columns, values, (keys == _MISS).sum(dtype=jnp.int32))
        hits = SparseVector(counters[::-1], values[::-1], (keys == _HIT).sum(dtype=jnp.int32))

        def read_tile(
            row_tile: jax.Array, _indices: jax.Array, column_tile: jax.Array, _: None
        ) -> tuple[jax.Array, None]:
            window = hits.get_window(column_tile * width, width)
            # Uninitialized memory may hold NaN, so padding entries read a column that was written.
            counters = jnp.where(window.values != 0, window.indices, window.indices[0])
            block = gather_in_bounds(buffer, get_buffer_rows(counters, row_tile))
            return (window.values[:, None] * block).sum(0), None

        def insert_tile(
            row_tile: jax.Array, indices: jax.Array, column_tile: jax.Array, buffer: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            sums, block = matvec.multiply_tile(row_indices, indices, misses, column_tile)
            start = get_buffer_rows(index.counter + column_tile * width, row_tile)
            return sums, lax.dynamic_update_slice_in_dim(buffer, block.T, start, 0)

        total, _ = matvec.accumulate_tiles(total, rows, hits.length, read_tile, None)
        total, buffer = matvec.accumulate_tiles(total, rows, misses.length, insert_tile, buffer)
        inserted = padding.ceil_divide(misses.length, width) * width
        offsets = lax.iota(np.int32, len(columns))
        targets = index.insertion_counters.at[jnp.where(offsets < inserted, columns, len(total))]
        counters = targets.set(index.counter + offsets, mode="drop", wrap_negative_indices=False)
        updated = index._replace(insertion_counters=counters, counter=index.counter + inserted)
        return total, updated, buffer

    def _get_capacity(self, rows: IndexList) -> jax.Array:
        """Return how many columns of `rows` fit in the buffer."""
        row_tile_count = jnp.maximum(self.matvec.count_tiles(rows.length), 1)
        return lax.div(np.int32(self.tile_count), row_tile_count) * self.matvec.width

    def _get_oldest_counter(self, index: CacheIndex, rows: IndexList) -> jax.Array:
        return jnp.maximum(index.min_valid_counter, index.counter - self._get_capacity(rows))
