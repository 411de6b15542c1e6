"""The compiled functions of the host backend. Their shapes do not depend on the row counts."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.linalg import Precision
from jaxkern.linalg.matmul import multiply_tile
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan, Formula
from jaxkern.pairwise.planning.metrics import DirectSumMetric, MetricOperand
from jaxkern.support import devices, xla_workarounds
from jaxkern.support.compilation import jit
from jaxkern.support.iterative_solver import apply_if
from jaxkern.support.typing import Array, PyTree, Tree

TILE_SIZE = 128
"""A square tile of this size stays in the cache of one core."""
TILES_PER_PANEL = 8
PANEL_SIZE = TILE_SIZE * TILES_PER_PANEL
# Rows whose stride is a large power of two compete for the same cache lines in a transpose.
_ROW_PADDING = 16
_MAX_FREE_BUFFERS = 8

_Sums = tuple[jax.Array, jax.Array | None]

# XLA clears each new result, which takes longer than computing a few tiles of it.
_free_buffers: dict[tuple[np.dtype, jax.Device], collections.deque[jax.Array]]
_free_buffers = collections.defaultdict(lambda: collections.deque(maxlen=_MAX_FREE_BUFFERS))


class TileFunction(NamedTuple):
    """A kernel with a single metric, whose per-feature arrays are padded like the points."""

    formula: Formula
    metric: DirectSumMetric

    def create_plan(self, rows: MetricOperand, columns: MetricOperand) -> EvaluationPlan:
        """Return the plan for these operands."""
        return EvaluationPlan(self.formula, (self.metric,), (rows,), (columns,))

    def arrange_panel(self, panel: MetricOperand) -> MetricOperand:
        """Return a panel in the layout that the metric reads."""
        return panel._replace(points=self.metric.arrange_points(panel.points))

    def compute_tile(self, rows: MetricOperand, columns: MetricOperand) -> jax.Array:
        """Return the kernel's values between slices of two arranged panels."""
        return self.create_plan(rows, columns).compute_tile((rows,), (columns,))


@contextlib.contextmanager
def compute_panel_entries(
    function: TileFunction, rows: MetricOperand, columns: MetricOperand, bounds: Array, height: int
) -> Iterator[np.ndarray]:
    """Yield the entries between two panels, in a buffer that is reused after the block.

    Only the tiles within `bounds` are defined, and for triangular `bounds` their transposes.
    """
    dtype = rows.points[0].dtype
    buffers = _free_buffers[dtype, devices.get_device(None)]
    buffer = None
    with contextlib.suppress(IndexError):
        buffer = buffers.pop()
    # A user may free memory by deleting all of `jax.live_arrays()`.
    if buffer is None or buffer.is_deleted():
        shape = PANEL_SIZE, PANEL_SIZE + _ROW_PADDING
        buffer = jax.device_put(np.empty(shape, dtype), may_alias=False)
    buffer = _write_panel_entries(buffer, function, rows, columns, bounds, height)
    yield np.asarray(buffer)
    buffers.append(buffer)


@jit(
    static_argnames="height",
    donate_argnames="buffer",
    compiler_options=xla_workarounds.SINGLE_THREADED,
)
def _write_panel_entries(
    buffer: jax.Array,
    function: TileFunction,
    rows: MetricOperand,
    columns: MetricOperand,
    bounds: Array,
    height: int,
) -> jax.Array:
    write = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)

    def write_tile(entries: jax.Array, tile: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        def write_transpose(entries: jax.Array) -> jax.Array:
            # A tile on the diagonal mirrors its own upper triangle, for exact symmetry.
            is_upper = (i == j) & ~jnp.tri(TILE_SIZE, dtype=bool)
            return write(entries, jnp.where(is_upper, tile, tile.T), (j, i))

        entries = write(entries, tile, (i, j))
        return apply_if(bounds[3] > 0, write_transpose, entries) if height == TILE_SIZE else entries

    return _fold_tiles(write_tile, buffer, function, rows, columns, bounds, height)


@jit(static_argnames=("height", "precision"), compiler_options=xla_workarounds.SINGLE_THREADED)
def multiply_panels(
    function: TileFunction,
    rows: MetricOperand,
    columns: MetricOperand,
    bounds: Array,
    height: int,
    v: Array,
    u: Array | None,
    precision: Precision,
) -> _Sums:
    """Return K @ v and K.T @ u, where K is the part of two panels' entries within `bounds`."""

    def add_rows(sums: jax.Array, start: jax.Array, rows: jax.Array) -> jax.Array:
        rows += _slice_rows(sums, start, len(rows))
        return lax.dynamic_update_slice_in_dim(sums, rows, start, 0, allow_negative_indices=False)

    def add_tile(sums: _Sums, tile: jax.Array, i: jax.Array, j: jax.Array) -> _Sums:
        multiply = functools.partial(multiply_tile, devices.CPU, tile, precision=precision)
        row_sums, column_sums = sums
        if column_sums is not None:
            column_sums = add_rows(column_sums, j, multiply(_slice_rows(u, i, height), "ki"))
        return add_rows(row_sums, i, multiply(_slice_rows(v, j, TILE_SIZE), "ik")), column_sums

    zeros = jax.tree.map(jnp.zeros_like, (v, u))
    return _fold_tiles(add_tile, zeros, function, rows, columns, bounds, height)


@jit
def compute_panel_diagonal(function: TileFunction, panel: MetricOperand) -> jax.Array:
    """Return k(x, x) for each point of a panel, without the rounding error of a matrix product."""
    formula = function.formula.wrap_log_domain(function.formula)
    return formula(function.metric.compute_self_pairs(function.arrange_panel(panel)))


def _fold_tiles(
    visit: Callable[[Tree, jax.Array, jax.Array, jax.Array], Tree],
    initial: Tree,
    function: TileFunction,
    rows: MetricOperand,
    columns: MetricOperand,
    bounds: Array,
    height: int,
) -> Tree:
    """Fold `visit(state, tile, first row, first column)` over tiles of `height` rows.

    `bounds` holds the first and the end of the row tiles, the end of the column tiles, and 1 to
    skip the tiles below the diagonal, which requires square tiles.
    """
    row_start, row_stop, column_stop, is_triangular = bounds
    rows, columns = function.arrange_panel(rows), function.arrange_panel(columns)

    def visit_row(i: jax.Array, state: Tree) -> Tree:
        row_tile = _slice_rows(rows, i * height, height)

        def visit_tile(j: jax.Array, state: Tree) -> Tree:
            tile = function.compute_tile(row_tile, _slice_rows(columns, j * TILE_SIZE, TILE_SIZE))
            return visit(state, tile, i * height, j * TILE_SIZE)

        return lax.fori_loop(i * is_triangular, column_stop, visit_tile, state)

    return lax.fori_loop(row_start, row_stop, visit_row, initial)


def _slice_rows(tree: PyTree, start: jax.Array, size: int) -> PyTree:
    return jax.tree.map(
        lambda a: lax.dynamic_slice_in_dim(a, start, size, allow_negative_indices=False), tree
    )
