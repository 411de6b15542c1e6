"""Products with sparse weights, summed separately for each group of columns.

The cost is proportional to the number of columns with a non-zero weight, which may be traced.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.linalg.base import LinearOperator
from jaxkern.linalg.block_access import BlockAccessor
from jaxkern.linalg.host_matrix import HostMatrix
from jaxkern.support.batching import TiledAxis
from jaxkern.support.chunked_loop import ChunkedLoop, Step, run_loop
from jaxkern.support.custom_derivatives import attach_derivatives
from jaxkern.support.devices import TuningTable, get_device
from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.progress import create_progress_bar
from jaxkern.support.tracers import contains_tracer, get_array_namespace
from jaxkern.support.typing import Array

_TILE_SHAPES = TuningTable(cpu=(2048, 128), default=(16384, 1024))
# With more groups, tiles are half as wide, so that each group's last tile has less padding.
_MAX_GROUPS_FOR_WIDE_TILES = 4
# On the host, small groups share one product, which costs less than a padded one for each.
_MAX_MERGED_GROUP_SIZE, _MAX_MERGED_COLUMNS = 128, 128


def compute_grouped_product(
    operator: LinearOperator,
    weights: Array,
    labels: Array,
    group_count: int,
    row_count: int | None = None,
    verbose: bool | None = None,
) -> Array:
    """Return result[g, i, c], the sum of operator[i, j] * weights[j, c] over labels[j] == g.

    Columns with labels[j] >= `group_count` are omitted. Rows from `row_count` on are padding, and
    their results are undefined or absent. A `HostMatrix` gives a NumPy result.
    """
    n, m = operator.shape
    valid_row_count = np.int32(n if row_count is None else row_count)

    def multiply_sparse(operator: LinearOperator, weights: Array, labels: Array) -> jax.Array:
        accessor = operator.create_block_accessor()
        height, width = _TILE_SHAPES[accessor.device_profile]
        width //= 1 + (group_count > _MAX_GROUPS_FOR_WIDE_TILES)
        height, width = accessor.limit_block_shape(min(height, n), min(width, m))
        loop = _GroupedProductLoop(
            accessor=accessor,
            weights=weights,
            chunks=_create_chunks(weights, labels, group_count, width),
            valid_row_count=valid_row_count,
            group_count=group_count,
            rows=TiledAxis(n, height),
            width=width,
        )
        return run_loop(loop, "Predictions", verbose)

    multiply_dense = functools.partial(_multiply_merged, group_count=group_count)

    if not n:
        return jnp.zeros((group_count, 0, weights.shape[1]), operator.dtype)
    if operator.mesh:
        return multiply_dense(operator, weights, labels)
    if matrix := operator.create_host_matrix():
        if valid_row_count < n:
            matrix = matrix.take_submatrix(np.arange(valid_row_count), None)
        with jax.default_device(get_device(operator)):
            return _multiply_on_host(
                matrix, np.asarray(weights), np.asarray(labels), group_count, verbose
            )
    if not contains_tracer((operator, weights, labels)):
        return multiply_sparse(operator, weights, labels)
    return attach_derivatives(multiply_dense, multiply_sparse)(operator, weights, labels)


def _multiply_merged(matrix: Any, weights: Array, labels: Array, group_count: int) -> Any:
    """Return the sums from one product, whose operand has zeros outside each group's columns."""
    is_member = labels[:, None, None] == np.arange(group_count)[:, None]
    operand = get_array_namespace(weights, labels).where(is_member, weights[:, None], 0)
    sums = matrix @ operand.reshape(len(weights), -1)
    return sums.reshape(len(sums), group_count, -1).swapaxes(0, 1)


def _multiply_on_host(
    matrix: HostMatrix,
    weights: np.ndarray,
    labels: np.ndarray,
    group_count: int,
    verbose: bool | None,
) -> np.ndarray:
    columns = np.flatnonzero(weights.any(1) & (labels < group_count))
    is_narrow = group_count * weights.shape[1] <= _MAX_MERGED_COLUMNS
    if is_narrow and 0 < len(columns) <= _MAX_MERGED_GROUP_SIZE * group_count:
        submatrix = matrix.take_submatrix(None, columns)
        return _multiply_merged(submatrix, weights[columns], labels[columns], group_count)
    sums = np.zeros((group_count, matrix.shape[0], weights.shape[1]), matrix.dtype)
    with create_progress_bar(group_count, "Predictions", verbose) as bar:
        for group in range(group_count):
            if len(members := columns[labels[columns] == group]):
                sums[group] = matrix.take_submatrix(None, members) @ weights[members]
            bar.update()
    return sums


class _ColumnChunks(NamedTuple):
    """The columns with a non-zero weight, sorted by group, in chunks that lie within one group."""

    order: Array
    table: Array
    """A row for each chunk: its start in `order`, the end of its group, and that group."""
    used_count: Array


def _create_chunks(weights: Array, labels: Array, group_count: int, width: int) -> _ColumnChunks:
    xp = get_array_namespace(weights, labels)
    labels = xp.where((xp.asarray(weights) != 0).any(1), xp.asarray(labels), group_count)
    order = xp.argsort(labels, stable=True)
    group_starts = xp.searchsorted(labels[order], np.arange(group_count + 1))
    chunk_counts = -(-xp.diff(group_starts) // width)
    chunk_ends, chunks = xp.cumsum(chunk_counts), np.arange(len(labels) // width + group_count)
    group = xp.minimum(xp.searchsorted(chunk_ends, chunks, side="right"), group_count - 1)
    starts = group_starts[group] + (chunks - (chunk_ends - chunk_counts)[group]) * width
    table = xp.stack([starts, group_starts[group + 1], group], 1)
    return _ColumnChunks(*(array.astype(np.int32) for array in (order, table, chunk_ends[-1])))


class _GroupedProductLoop(ChunkedLoop):
    """One step for each tile of rows, which iterates over the column chunks."""

    accessor: BlockAccessor
    weights: Array
    chunks: _ColumnChunks
    valid_row_count: np.int32
    group_count: int = eqx.field(static=True)
    rows: TiledAxis = eqx.field(static=True)
    width: int = eqx.field(static=True)

    @property
    def step_count(self) -> int:
        return self.rows.tile_count

    @property
    def steps_per_chunk(self) -> int:
        entry_cost = self.accessor.cost_per_entry + self.weights.shape[1]
        step_cost = self.rows.tile_size * len(self.chunks.order) * entry_cost
        return max(1, int(self.accessor.device_profile.work_per_chunk / step_cost))

    def init_state(self) -> jax.Array:
        shape = self.group_count, self.rows.length, self.weights.shape[1]
        return jnp.zeros(shape, self.weights.dtype)

    def make_step(self) -> Step:
        def compute_tile(sums: jax.Array, index: jax.Array) -> jax.Array:
            rows = self.rows.get_indices(index)

            def add_chunk(chunk: jax.Array, tile: jax.Array) -> jax.Array:
                start, end, group = self.chunks.table[chunk]
                offsets = start + lax.iota(np.int32, self.width)
                columns = gather_in_bounds(self.chunks.order, jnp.minimum(offsets, end - 1))
                is_valid = (offsets < end)[:, None]
                weights = jnp.where(is_valid, gather_in_bounds(self.weights, columns), 0)
                block = self.accessor.get_block(rows, columns)
                product = self.accessor.multiply_block(block, weights)
                return lax.dynamic_update_index_in_dim(tile, tile[group] + product, group, 0)

            has_valid_rows = index * self.rows.tile_size < self.valid_row_count
            chunk_count = jnp.where(has_valid_rows, self.chunks.used_count, 0)
            zeros = jnp.zeros((self.group_count, self.rows.tile_size, sums.shape[2]), sums.dtype)
            tile = lax.fori_loop(0, chunk_count, add_chunk, zeros)
            return lax.dynamic_update_slice_in_dim(sums, tile, self.rows.get_start(index), 1)

        return compute_tile

    def compute_result(self, state: jax.Array) -> jax.Array:
        return state
