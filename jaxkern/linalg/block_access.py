"""Access to blocks of a matrix at indices that are known only inside a compiled loop."""

import abc
import dataclasses

import equinox as eqx
import jax
import numpy as np
from jax import lax

from jaxkern.linalg import matmul
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.indexing import IN_BOUNDS

_MIN_BLOCK_LENGTH = 8


class BlockAccessor(eqx.Module):
    """The entries of a `LinearOperator`. A subclass defines `get_block` and `get_diagonal`.

    Indices are int32 vectors, which may be traced and must be in bounds.

    Parameters
    ----------
    device_profile : DeviceProfile
        The profile of the device that holds the data.
    shape : tuple of two ints
        The shape of the matrix.
    cost_per_entry : int, default=0
        The cost of computing an entry, in multiply-adds of a matrix product. It is 0 for an entry
        that is stored or whose cost is not estimated.
    temporary_size : int, default=0
        The size of the largest temporary array for one entry.
    supports_caching : bool, default=True
        Whether a solver may keep a cache of columns.
    max_batch_size : int or None, default=None
        The maximum number of problems that may read the matrix concurrently.
    is_sharded : bool, default=False
        Whether reads are collective operations on a mesh. `combine_columns` is then much faster
        than a loop over blocks.
    """

    _: dataclasses.KW_ONLY
    device_profile: DeviceProfile = eqx.field(static=True)
    shape: tuple[int, int] = eqx.field(static=True)
    cost_per_entry: int = eqx.field(static=True, default=0)
    temporary_size: int = eqx.field(static=True, default=0)
    supports_caching: bool = eqx.field(static=True, default=True)
    max_batch_size: int | None = eqx.field(static=True, default=None)
    is_sharded: bool = eqx.field(static=True, default=False)

    @abc.abstractmethod
    def get_block(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        """Return the block of shape (len(rows), len(columns))."""

    @abc.abstractmethod
    def get_diagonal(self, indices: jax.Array) -> jax.Array:
        """Return the diagonal entries at `indices`."""

    def get_rows(self, rows: jax.Array) -> jax.Array:
        """Return full rows of a symmetric matrix."""
        columns = lax.iota(np.int32, self.shape[1])
        if self.is_within_memory(len(rows), len(columns)):
            return self.get_block(rows, columns)
        return lax.map(lambda row: self.get_block(row[None], columns)[0], rows)

    def combine_columns(self, columns: jax.Array, weights: jax.Array) -> jax.Array:
        """Return `matrix[:, columns] @ weights`, for a vector of `weights`."""
        block = self.get_block(lax.iota(np.int32, self.shape[0]), columns)
        return self.multiply_block(block, weights)

    def multiply_block(self, block: jax.Array, weights: jax.Array) -> jax.Array:
        """Return `block @ weights` at full precision, for a vector or a matrix of `weights`."""
        if weights.ndim == 1:
            return matmul.sum_along_axis(self.device_profile, block * weights, 1)
        if weights.shape[1] == 1:
            return self.multiply_block(block, weights[:, 0])[:, None]
        return matmul.multiply_blockwise(self.device_profile, block, weights, "full", "ik,kj")

    @property
    def is_compute_bound(self) -> bool:
        """Whether computing an entry takes longer than reading it from memory."""
        return self.cost_per_entry >= self.device_profile.min_compute_bound_cost

    def is_within_memory(self, height: int, width: int) -> bool:
        """Return whether a block's temporaries are no larger than the block or than one tile."""
        total_size = height * width * self.temporary_size
        return self.temporary_size <= 1 or total_size <= self.device_profile.tile_entries

    def limit_block_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the shape, with its longer side halved until `is_within_memory` holds."""
        while not self.is_within_memory(height, width) and max(height, width) > _MIN_BLOCK_LENGTH:
            height, width = (height // 2, width) if height > width else (height, width // 2)
        return height, width


class DenseBlockAccessor(BlockAccessor):
    """The entries of a stored matrix."""

    array: jax.Array

    def get_block(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        return self.array.at[rows[:, None], columns].get(**IN_BOUNDS)

    def get_diagonal(self, indices: jax.Array) -> jax.Array:
        return self.array[indices, indices]


class SymmetricBlockAccessor(DenseBlockAccessor):
    """The entries of a stored symmetric matrix. Columns are read as rows, which are contiguous."""

    def get_block(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        return lax.optimization_barrier(super().get_block(columns, rows)).T


class ScaledBlockAccessor(BlockAccessor):
    """The entries of a `ScaledOperator`. It has the costs and limits of the inner `accessor`."""

    accessor: BlockAccessor
    scales: jax.Array

    def __init__(self, accessor: BlockAccessor, scales: jax.Array):
        fields = dataclasses.fields(BlockAccessor)
        super().__init__(**{field.name: getattr(accessor, field.name) for field in fields})
        self.accessor, self.scales = accessor, scales

    def get_block(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        block = self.accessor.get_block(rows, columns)
        return self.scales[rows, None] * block * self.scales[columns]

    def get_diagonal(self, indices: jax.Array) -> jax.Array:
        return self.scales[indices] ** 2 * self.accessor.get_diagonal(indices)

    def get_rows(self, rows: jax.Array) -> jax.Array:
        return self.scales[rows, None] * self.accessor.get_rows(rows) * self.scales

    def combine_columns(self, columns: jax.Array, weights: jax.Array) -> jax.Array:
        return self.scales * self.accessor.combine_columns(columns, self.scales[columns] * weights)
