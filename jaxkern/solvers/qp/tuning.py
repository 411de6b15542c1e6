"""The sizes of working sets and tiles for each device profile."""

import math
from typing import NamedTuple

from jaxkern.linalg import BlockAccessor
from jaxkern.solvers.qp.sparse_matvec import ShardedSparseMatvec, SparseMatvec
from jaxkern.support.batching import TiledAxis
from jaxkern.support.devices import TuningTable

_MIN_WORKING_SET_SIZE = 16
_SHARDED_TILE_WIDTH = 256
"""On a mesh, each tile of columns costs one round of communication."""


class QPShapes(NamedTuple):
    """The size of a working set, and the shape of a tile of a sparse product."""

    working_set_size: int
    tile_height: int
    tile_width: int


class QPTuning(NamedTuple):
    """The sizes for one device profile. Costs are in multiply-adds of a matrix product."""

    max_single_block_variables: int
    """Up to this many variables, and this cost of their matrix, one working set is fastest."""
    max_single_block_cost: float
    max_dense_rows: int
    """Up to this many compute-bound rows, the working sets cost as much as the full matrix."""
    max_tile_column_cost: int
    """The limit for one column of a tile. A tile that exceeds it becomes shorter and wider."""
    min_reduced_tile_width: int
    single_problem: tuple[QPShapes, QPShapes]
    """The shapes for one problem at a time, with memory-bound and with compute-bound entries."""
    batched: tuple[QPShapes, QPShapes]
    batched_row_limit: float
    """Selecting a working set scans all rows, so problems this large use `single_problem`."""


QP_TUNING = TuningTable(
    # On a CPU, heights that are powers of two make the cache's transposes ten times as slow.
    cpu=QPTuning(
        max_single_block_variables=2048,
        max_single_block_cost=4e8,
        max_dense_rows=8192,
        max_tile_column_cost=2**22,
        min_reduced_tile_width=128,
        single_problem=(QPShapes(1024, 2064, 128), QPShapes(512, 4112, 64)),
        batched=(QPShapes(256, 1040, 64), QPShapes(256, 528, 32)),
        batched_row_limit=2**14,
    ),
    default=QPTuning(
        max_single_block_variables=2048,
        max_single_block_cost=math.inf,
        max_dense_rows=16384,
        max_tile_column_cost=2**26,
        min_reduced_tile_width=512,
        single_problem=(QPShapes(1024, 16384, 512),) * 2,
        batched=(QPShapes(1024, 4096, 512),) * 2,
        batched_row_limit=math.inf,
    ),
)


class HostTuning(NamedTuple):
    """The sizes of the host solver. Each subproblem size has its own executable."""

    small_problem_step: int
    max_small_problem_variables: int
    """Up to this size, or twice that in a batch, problems are solved in few calls."""
    single_block_sizes: tuple[int, ...]
    """The smallest of these that holds all variables of a problem is its only working set."""
    working_set_size: int
    large_working_set_size: int
    """For cheap entries from `min_large_rows` rows on, where passes cost more than steps."""
    min_large_rows: int
    subproblem_gap_fraction: float
    """Lower than in a compiled loop, since the host makes each working set more expensive."""
    max_stored_rows: int
    max_single_stored_rows: int
    """Beyond this, a cache is faster for one problem, which often reads only a few columns."""
    min_stored_cost: int
    """From this cost of an entry, up to `max_stored_rows` rows are computed once and stored."""
    min_batch_stored_cost: int
    """The same for a batch, whose problems share entries."""
    min_cached_cost: int
    """From this cost of an entry, the columns of a matrix that is not stored are cached."""
    max_batch_rows: int
    """A batch on more rows runs in a compiled loop, which has no overhead for each problem."""
    max_batch_size: int
    max_long_batch_rows: int
    """The same limit for a batch of more than `max_batch_size` problems."""


HOST_TUNING = HostTuning(
    small_problem_step=128,
    max_small_problem_variables=512,
    single_block_sizes=(512, 1024, 1536, 2048, 2560),
    working_set_size=1024,
    large_working_set_size=2048,
    min_large_rows=8192,
    subproblem_gap_fraction=0.2,
    max_stored_rows=8192,
    max_single_stored_rows=5120,
    min_stored_cost=256,
    min_batch_stored_cost=128,
    min_cached_cost=256,
    max_batch_rows=12288,
    max_batch_size=64,
    max_long_batch_rows=4096,
)


def create_sparse_matvec(accessor: BlockAccessor, size: int, *, is_batched: bool) -> SparseMatvec:
    """Return a product whose tiles suit `accessor` and problems of `size` rows."""
    tuning, shapes = QP_TUNING[accessor.device_profile], _get_shapes(accessor, size, is_batched)
    height, width = shapes.tile_height, shapes.tile_width
    if accessor.is_sharded:
        return ShardedSparseMatvec(accessor, min(height, size), min(_SHARDED_TILE_WIDTH, size))
    if height * accessor.cost_per_entry > tuning.max_tile_column_cost:
        # Points with many features exceed the processor's cache, so each must serve more columns.
        height = max(tuning.max_tile_column_cost // accessor.cost_per_entry, width)
        width = max(width, tuning.min_reduced_tile_width)
    height = TiledAxis.create_balanced(size, height).tile_size
    return SparseMatvec(accessor, *accessor.limit_block_shape(height, min(width, size)))


def choose_working_set_size(accessor: BlockAccessor, size: int, *, is_batched: bool) -> int:
    """Return a working-set size for which the temporaries of the dense block fit in memory."""
    count = _get_shapes(accessor, size, is_batched).working_set_size
    while count > _MIN_WORKING_SET_SIZE and not accessor.is_within_memory(count, count):
        count //= 2
    return count


def _get_shapes(accessor: BlockAccessor, size: int, is_batched: bool) -> QPShapes:
    tuning = QP_TUNING[accessor.device_profile]
    is_batched = is_batched and size < tuning.batched_row_limit
    return (tuning.batched if is_batched else tuning.single_problem)[accessor.is_compute_bound]
