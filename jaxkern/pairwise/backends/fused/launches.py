"""Launches of the fused kernel: a reduction of each row, or the dense matrix."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.pairwise.backends.fused import tiles
from jaxkern.pairwise.backends.fused.operands import build_operand
from jaxkern.pairwise.backends.fused.profile_lowering import LoweredProfile, lower_profile
from jaxkern.pairwise.backends.fused.tiles import TILE_COLUMNS, TILE_ROWS, TILE_SHAPE
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan
from jaxkern.pairwise.planning.metrics import DirectSumMetric, MatmulMetric
from jaxkern.support import mosaic
from jaxkern.support.devices import MatrixInstruction
from jaxkern.support.mosaic import Ref
from jaxkern.support.padding import ceil_divide, round_up_to_multiple
from jaxkern.support.typing import PyTree

# Enough thread blocks that the last wave on 132 multiprocessors is a small fraction of the work.
_BLOCK_COUNT = 8192
_MIN_SPAN_LENGTH = 8


class Target(NamedTuple):
    """The compilation target of the fused kernel."""

    instruction: MatrixInstruction
    interpret: bool = False
    """Whether Mosaic's interpreter runs the kernel on the CPU."""

    @property
    def matrix_unit(self) -> mosaic.MatrixUnit:
        """The implementation of `instruction`."""
        return mosaic.MATRIX_UNITS[self.instruction]


class RowReduction(NamedTuple):
    """The reduction that a thread block applies to its tiles.

    `reduce_tiles(iterator, group, operand references, scratch)` returns one array for each of
    `output_types`, whose shapes omit the leading axis of rows.
    """

    reduce_tiles: Callable[[tiles.TileIterator, mosaic.Index, PyTree, PyTree], Sequence[jax.Array]]
    output_types: tuple[jax.ShapeDtypeStruct, ...]
    operands: PyTree = ()
    scratch: PyTree = ()
    group_count: int = 1
    """The number of visits to each tile, if one thread block cannot hold all the outputs."""
    block_count: int = _BLOCK_COUNT
    """Rows are split into spans of columns until there are about this many thread blocks."""


def lower_kernel(plan: EvaluationPlan) -> LoweredProfile:
    """Return the lowered profile of the kernel's value."""
    return lower_profile(plan.formula.wrap_log_domain(plan.formula))


def get_shape(plan: EvaluationPlan) -> tuple[int, int]:
    """Return the numbers of rows and columns."""
    return len(jax.tree.leaves(plan.rows)[0]), len(jax.tree.leaves(plan.columns)[0])


def get_metric(plan: EvaluationPlan) -> DirectSumMetric:
    """Return the only metric of a plan."""
    (metric,) = plan.metrics
    assert isinstance(metric, DirectSumMetric), "check_fused_support rejects other metrics"
    return metric


def reduce_rows(
    plan: EvaluationPlan, profile: LoweredProfile, reduction: RowReduction, target: Target
) -> list[jax.Array]:
    """Return each output with shape (spans, groups, n, ...). The caller merges the spans."""
    config, inputs = _build_kernel_inputs(plan, profile, target)
    (n, m), group_count = get_shape(plan), reduction.group_count
    row_tiles, column_tiles = ceil_divide(n, TILE_ROWS), ceil_divide(m, TILE_COLUMNS)
    span_count, length = _choose_spans(group_count * row_tiles, column_tiles, reduction.block_count)

    def run_block(block: jax.Array, refs: PyTree, outputs: list[Ref], scratch: PyTree) -> None:
        (tile_refs, operand_refs), (tile_scratch, reduction_scratch) = refs, scratch
        part, row_tile = mosaic.divide_index(block, row_tiles), mosaic.wrap_index(block, row_tiles)
        first_tile = mosaic.divide_index(part, group_count) * length
        span = tiles.TileSpan(row_tile, first_tile, jnp.minimum(length, column_tiles - first_tile))
        iterator = tiles.create_tile_iterator(config, tile_refs, span, tile_scratch)
        group = mosaic.wrap_index(part, group_count)
        results = reduction.reduce_tiles(iterator, group, operand_refs, reduction_scratch)
        for output, result in zip(outputs, results, strict=True):
            output[part, iterator.row_slice] = result

    leading_shape = span_count * group_count, row_tiles * TILE_ROWS
    outputs = mosaic.launch_kernel(
        run_block,
        (inputs, reduction.operands),
        [t.update(shape=(*leading_shape, *t.shape)) for t in reduction.output_types],
        (tiles.allocate_scratch(config, inputs), reduction.scratch),
        span_count * group_count * row_tiles,
        fast_math=profile.allows_fast_math,
        interpret=target.interpret,
    )
    return [part.reshape(span_count, group_count, *part.shape[1:])[:, :, :n] for part in outputs]


def compute_dense(plan: EvaluationPlan, *, symmetric: bool, interpret: bool) -> jax.Array:
    """Return the full matrix, on Hopper. A symmetric one mirrors the tiles above its diagonal."""
    config, inputs = _build_kernel_inputs(plan, lower_kernel(plan), Target("wgmma"))
    n, m = get_shape(plan)
    row_tiles, column_tiles = ceil_divide(n, TILE_ROWS), ceil_divide(m, TILE_COLUMNS)
    span_count, length = _choose_spans(row_tiles, column_tiles, _BLOCK_COUNT)
    # Direct sums are exactly symmetric already.
    is_mirrored = symmetric and inputs.x.halves is not None
    diagonal_tiles = TILE_ROWS // TILE_COLUMNS

    def run_block(block: jax.Array, refs: tiles.TileInputs, output: Ref, scratch: PyTree) -> None:
        tile_scratch, buffer, mirror_buffer = scratch
        # Consecutive thread blocks read the same columns, which then stay in the cache.
        row_tile = mosaic.wrap_index(block, row_tiles)
        first = mosaic.divide_index(block, row_tiles) * length
        stop = jnp.minimum(first + length, column_tiles)
        first = jnp.maximum(first, row_tile * diagonal_tiles) if is_mirrored else first
        span = tiles.TileSpan(row_tile, first, stop - first)
        iterator = tiles.create_tile_iterator(config, refs, span, tile_scratch)

        def write_tile(step: jax.Array, _: None) -> None:
            rows, columns = iterator.row_slice, iterator.get_column_slice(step)
            is_diagonal = first + step < (row_tile + 1) * diagonal_tiles
            (tile,) = iterator.compute_tile(step, is_diagonal if is_mirrored else None).results
            mosaic.store_tile(tile, buffer, output.at[rows, columns])

            def write_transpose() -> None:
                mosaic.store_tile(tile, mirror_buffer, output.at[columns, rows], transposed=True)

            if is_mirrored:
                lax.cond(is_diagonal, lambda: None, write_transpose)

        lax.fori_loop(0, span.tile_count, write_tile, None)
        mosaic.wait_for_stores()

    # The copy engine writes complete squares of 8 x 8 entries.
    height, width = (max(round_up_to_multiple(size, 8), TILE_ROWS) for size in (n, m))
    buffer = mosaic.allocate_store_buffer(TILE_SHAPE, width)
    mirror_buffer = mosaic.allocate_store_buffer(TILE_SHAPE[::-1], width) if is_mirrored else ()
    matrix = mosaic.launch_kernel(
        run_block,
        inputs,
        jax.ShapeDtypeStruct((height, width), jnp.float32),
        (tiles.allocate_scratch(config, inputs), buffer, mirror_buffer),
        row_tiles * span_count,
        fast_math=config.profile.allows_fast_math,
        interpret=interpret,
    )
    return matrix[:n, :m]


def _build_kernel_inputs(
    plan: EvaluationPlan, profile: LoweredProfile, target: Target
) -> tuple[tiles.FusedConfig, tiles.TileInputs]:
    metric, unit = get_metric(plan), target.matrix_unit
    x = build_operand(metric, plan.rows[0], TILE_ROWS, unit)
    y = build_operand(metric, plan.columns[0], TILE_COLUMNS, unit)
    needs_check = None
    if interval := x.recompute_interval:
        needs_check = interval.is_nonempty().reshape(-1, TILE_ROWS).any(1).astype(jnp.int32)
    is_fast = isinstance(metric, MatmulMetric) and metric.precision == "fast"
    config = tiles.FusedConfig(metric.feature_sum, profile, is_fast, unit)
    return config, tiles.TileInputs(x, y, metric.weights, profile.scalars, needs_check)


def _choose_spans(row_tiles: int, column_tiles: int, block_count: int) -> tuple[int, int]:
    """Return the number of thread blocks for a tile of rows, and the column tiles of each."""
    max_length = max(_MIN_SPAN_LENGTH, ceil_divide(row_tiles * column_tiles, block_count))
    span_count = ceil_divide(column_tiles, max_length)
    return span_count, ceil_divide(column_tiles, span_count)
