"""Products of selected rows of a matrix with a sparse vector, in tiles of one static shape.

The number of tiles is dynamic, so the cost follows the rows and nonzeros that are in use. An index
here refers to a problem's variables, and `row_indices` maps it to a row of the matrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.linalg import BlockAccessor
from jaxkern.support.indexing import argsort_mask, argsort_small_integers, gather_in_bounds
from jaxkern.support.padding import ceil_divide
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array

_GOLDEN_RATIO_MULTIPLIER = np.uint32(2654435769)

Carry = TypeVar("Carry")
_Sums = tuple[jax.Array, Carry]
TileVisitor = Callable[[jax.Array, jax.Array, jax.Array, Carry], _Sums[Carry]]
"""Maps (row tile, the tile's indices, column tile, carry) to (the tile's row sums, carry)."""


class IndexList(NamedTuple):
    """A list of dynamic length: the first `length` entries of `indices`."""

    indices: jax.Array
    length: jax.Array

    @classmethod
    def from_mask(cls, mask: jax.Array) -> Self:
        """List the indices at which `mask` is true."""
        return cls(argsort_mask(mask), mask.sum(dtype=jnp.int32))

    @classmethod
    def from_prefix(cls, length: Array, capacity: int) -> Self:
        """List the indices below `length`."""
        return cls(lax.iota(np.int32, capacity), jnp.asarray(length))


class SparseVector(NamedTuple):
    """The first `length` entries of `indices` and `values`. The remaining values are zero."""

    indices: jax.Array
    values: jax.Array
    length: jax.Array

    @classmethod
    def from_dense(cls, vector: Array) -> Self:
        """List the nonzero entries, in the order of `shuffle_nonzero_indices`."""
        is_nonzero = vector != 0
        indices = shuffle_nonzero_indices(is_nonzero)
        return cls(indices, gather_in_bounds(vector, indices), is_nonzero.sum(dtype=jnp.int32))

    def get_window(self, start: jax.Array, size: int) -> Self:
        """Return `size` entries from `start` on, padded with zeros."""
        offsets = start + lax.iota(np.int32, size)
        clipped = jnp.minimum(offsets, len(self.indices) - 1)
        indices, values = gather_in_bounds((self.indices, self.values), clipped)
        values = jnp.where(offsets < self.length, values, 0)
        return type(self)(indices, values, jnp.minimum(self.length - start, size))


def shuffle_nonzero_indices(is_nonzero: Any) -> Any:
    """Return the indices where `is_nonzero` in the order of a multiplicative hash, then the others.

    In index order, sorted labels would give large partial sums and large rounding errors.
    """
    xp, size = get_array_namespace(is_nonzero), len(is_nonzero)
    bits = max(30 - size.bit_length(), 1)
    hashes = (xp.arange(size, dtype=np.uint32) * _GOLDEN_RATIO_MULTIPLIER) >> (32 - bits)
    return argsort_small_integers(xp.where(is_nonzero, hashes, 1 << bits))


class SparseMatvec(eqx.Module):
    """Multiplies in tiles of `height` rows and `width` columns."""

    accessor: BlockAccessor
    height: int = eqx.field(static=True)
    width: int = eqx.field(static=True)

    def count_tiles(self, row_count: jax.Array) -> jax.Array:
        """Return the number of tiles that cover `row_count` rows."""
        return ceil_divide(row_count, self.height)

    def multiply_rows(self, row_indices: Array, rows: IndexList, vector: SparseVector) -> jax.Array:
        """Return the matrix times `vector` in `rows`, and zero in the other rows."""
        zeros = jnp.zeros(len(row_indices), vector.values.dtype)
        return self.add_product(zeros, row_indices, rows, vector)

    def add_product(
        self, total: Array, row_indices: Array, rows: IndexList, vector: SparseVector
    ) -> jax.Array:
        """Return `total` plus the matrix times `vector` in `rows`."""

        def visit_tile(
            _row_tile: jax.Array, indices: jax.Array, column_tile: jax.Array, _: None
        ) -> tuple[jax.Array, None]:
            return self.multiply_tile(row_indices, indices, vector, column_tile)[0], None

        return self.accumulate_tiles(total, rows, vector.length, visit_tile, None)[0]

    def multiply_tile(
        self, row_indices: Array, indices: jax.Array, vector: SparseVector, column_tile: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the row sums of one tile times its window of `vector`, and the tile itself."""
        window = vector.get_window(column_tile * self.width, self.width)
        rows, columns = (gather_in_bounds(row_indices, i) for i in (indices, window.indices))
        block = self.accessor.get_block(rows, columns)
        return self.accessor.multiply_block(block, window.values), block

    def accumulate_tiles(
        self,
        total: Array,
        rows: IndexList,
        length: jax.Array,
        visit: TileVisitor[Carry],
        carry: Carry,
    ) -> _Sums[Carry]:
        """Add to `total` what `visit` returns for each tile of `rows` by `length` columns."""
        column_tile_count = ceil_divide(length, self.width)

        def add_rows(row_tile: jax.Array, state: _Sums[Carry]) -> _Sums[Carry]:
            offsets = row_tile * self.height + lax.iota(np.int32, self.height)
            indices = gather_in_bounds(rows.indices, jnp.minimum(offsets, rows.length - 1))

            def add_tile(column_tile: jax.Array, state: _Sums[Carry]) -> _Sums[Carry]:
                sums, carry = visit(row_tile, indices, column_tile, state[1])
                return state[0] + sums, carry

            total, carry = state
            start = jnp.zeros(self.height, total.dtype), carry
            sums, carry = lax.fori_loop(0, column_tile_count, add_tile, start)
            targets = jnp.where(offsets < rows.length, indices, len(total))
            return total.at[targets].add(sums, mode="drop", wrap_negative_indices=False), carry

        row_tile_count = jnp.where(column_tile_count > 0, self.count_tiles(rows.length), 0)
        return lax.fori_loop(0, row_tile_count, add_rows, (total, carry))


class ShardedSparseMatvec(SparseMatvec):
    """Each device multiplies all of its own rows, so only the columns' points are transferred."""

    def add_product(
        self, total: Array, row_indices: Array, rows: IndexList, vector: SparseVector
    ) -> jax.Array:
        def add_columns(column_tile: jax.Array, sums: jax.Array) -> jax.Array:
            window = vector.get_window(column_tile * self.width, self.width)
            columns = gather_in_bounds(row_indices, window.indices)
            return sums + self.accessor.combine_columns(columns, window.values)

        zeros = jnp.zeros(self.accessor.shape[0], total.dtype)
        sums = lax.fori_loop(0, ceil_divide(vector.length, self.width), add_columns, zeros)
        is_listed = lax.iota(np.int32, len(rows.indices)) < rows.length
        updates = jnp.where(is_listed, sums[row_indices[rows.indices]], 0)
        return jnp.asarray(total).at[rows.indices].add(updates)
