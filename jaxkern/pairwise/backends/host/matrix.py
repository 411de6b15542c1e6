"""A Gram matrix as a `HostMatrix`. Threads share its panels, in ranges of row tiles."""

import dataclasses
import itertools
from typing import NamedTuple, Self

import numpy as np

from jaxkern.kernels.hyperparameters import cast_float_leaves
from jaxkern.linalg import HostMatrix, Precision
from jaxkern.pairwise.backends.host import executables
from jaxkern.pairwise.backends.host.executables import (
    PANEL_SIZE,
    TILE_SIZE,
    TILES_PER_PANEL,
    TileFunction,
)
from jaxkern.pairwise.backends.host.panels import PanelAxis, map_tasks
from jaxkern.pairwise.planning.metrics import MetricOperand
from jaxkern.support import threads
from jaxkern.support.memory import allocate_aligned
from jaxkern.support.padding import ceil_divide, round_up_to_bucket

_MIN_SHARE_COST = 2**25
"""The least work, in multiply-adds, for which a panel is divided between threads."""
# A product that uses symmetry has its own executable, and a buffer of all rows for each thread.
_MIN_MIRRORED_ROWS, _MAX_MIRRORED_COLUMNS = 2 * PANEL_SIZE + 1, 64
# With wide points, a tile of this many squares spreads the cost of copying its columns' points.
_SQUARES_PER_TALL_TILE, _MIN_TALL_TILE_FEATURES = 4, 256


class _Task(NamedTuple):
    """A range of the tiles of one row panel."""

    panel_index: int
    start: int
    stop: int

    @property
    def panel_rows(self) -> slice:
        return slice(self.start * TILE_SIZE, self.stop * TILE_SIZE)

    @property
    def matrix_rows(self) -> slice:
        offset = self.panel_index * PANEL_SIZE
        return slice(offset + self.start * TILE_SIZE, offset + self.stop * TILE_SIZE)


@dataclasses.dataclass(frozen=True, eq=False)
class HostGramMatrix(HostMatrix):
    """The kernel's values between two axes. The executables run on JAX's default device."""

    function: TileFunction
    rows: PanelAxis
    columns: PanelAxis
    """The same object as `rows` if the matrix is symmetric."""
    precision: Precision
    cost_per_entry: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    def take_submatrix(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Self:
        row_axis, is_symmetric = self.rows.take_points(rows), self._is_symmetric and rows is columns
        column_axis = row_axis if is_symmetric else self.columns.take_points(columns)
        return type(self)(self.function, row_axis, column_axis, self.precision, self.cost_per_entry)

    def approximate_in_float32(self) -> Self:
        def convert_axis(axis: PanelAxis) -> PanelAxis:
            source = axis.source._replace(recompute_interval=None)
            return dataclasses.replace(axis, source=source, dtype=np.dtype(np.float32))

        if self.dtype == np.float32 and self.rows.source.recompute_interval is None:
            return self
        with np.errstate(over="ignore"):
            function = cast_float_leaves(self.function, np.float32, np)
        rows = convert_axis(self.rows)
        columns = rows if self._is_symmetric else convert_axis(self.columns)
        return dataclasses.replace(self, function=function, rows=rows, columns=columns)

    def write_entries(self, out: np.ndarray) -> None:
        row_panels, column_panels = self.rows.panels, self.columns.panels

        def write_block(block: tuple[_Task, int]) -> None:
            task, j = block
            is_triangular = self._is_symmetric and j == task.panel_index
            bounds = self._create_bounds(task, j, is_triangular)
            operands = row_panels[task.panel_index], _as_columns(column_panels[j]), *bounds
            rows, first = task.panel_rows, task.start * TILE_SIZE * is_triangular
            columns = slice(j * PANEL_SIZE + first, (j + 1) * PANEL_SIZE)
            with executables.compute_panel_entries(self.function, *operands) as entries:
                _copy_corner(entries[rows, first:], out[task.matrix_rows, columns])
                if is_triangular:
                    below = slice(task.matrix_rows.stop, columns.stop)
                    _copy_corner(entries[rows.stop :, rows], out[below, task.matrix_rows])
                elif self._is_symmetric:
                    _copy_corner(entries[rows].T, out[columns, task.matrix_rows])
                # While a view exists, a donation of the buffer would copy it.
                del entries

        blocks = [
            (task, j)
            for task in self._split_rows(self._is_symmetric)
            for j in range(task.panel_index * self._is_symmetric, len(column_panels))
        ]
        # Long blocks come first, which balances the threads.
        blocks.sort(key=lambda block: -self._count_tiles(*block))
        map_tasks(write_block, blocks, self._total_cost)

    def compute_self_pairs(self) -> np.ndarray:
        """Return k(x, x) for the points of the rows."""
        panels = map(_as_columns, self.rows.panels)
        values = [executables.compute_panel_diagonal(self.function, panel) for panel in panels]
        return np.concatenate(values)[: len(self.rows)]

    def __matmul__(self, v: np.ndarray) -> np.ndarray:
        (n, m), count = self.shape, v[0].size
        width = count if count == 1 else round_up_to_bucket(count, min_step=16, max_power_of_two=64)
        v_panels = allocate_aligned((ceil_divide(m, PANEL_SIZE), PANEL_SIZE, width), self.dtype)
        v_panels[...] = 0
        v_panels.reshape(-1, width)[:m, :count] = v.reshape(m, count)
        is_large = n >= _MIN_MIRRORED_ROWS and count <= _MAX_MIRRORED_COLUMNS
        product = self._multiply_panels(v_panels, self._is_symmetric and is_large)
        return product[:n, :count].astype(self.dtype).reshape(n, *v.shape[1:])

    def _multiply_panels(self, v_panels: np.ndarray, is_mirrored: bool) -> np.ndarray:
        """Return the product, with padding, summed over the panels in float64."""
        row_panels, column_panels = self.rows.panels, list(map(_as_columns, self.columns.panels))
        shape = len(row_panels) * PANEL_SIZE, v_panels.shape[2]

        def add_task(task: _Task, total: np.ndarray) -> None:
            i = task.panel_index
            u = v_panels[i] if is_mirrored else None
            for j in range(i * is_mirrored, len(column_panels)):
                operands = row_panels[i], column_panels[j], *self._create_bounds(task, j, False)
                sums, mirrored = executables.multiply_panels(
                    self.function, *operands, v_panels[j], u, self.precision
                )
                # An overflow is visible in the result.
                with np.errstate(invalid="ignore", over="ignore"):
                    total[task.matrix_rows] += np.asarray(sums)[task.panel_rows]
                    if is_mirrored and j > i:
                        total[j * PANEL_SIZE : (j + 1) * PANEL_SIZE] += np.asarray(mirrored)

        def sum_tasks(tasks: list[_Task]) -> np.ndarray:
            total = np.zeros(shape)
            for task in tasks:
                add_task(task, total)
            return total

        tasks = self._split_rows(is_mirrored)
        if not is_mirrored:
            total = np.zeros(shape)
            map_tasks(lambda task: add_task(task, total), tasks, self._total_cost)
            return total
        # Tasks add to each other's rows, so a fixed assignment keeps the sums reproducible.
        count = threads.count_cores()
        groups = [
            tasks[k :: 2 * count] + tasks[2 * count - 1 - k :: 2 * count] for k in range(count)
        ]
        return np.sum(map_tasks(sum_tasks, groups, self._total_cost), 0)

    @property
    def _is_symmetric(self) -> bool:
        return self.rows is self.columns

    @property
    def _total_cost(self) -> int:
        row_tiles, column_tiles = (ceil_divide(size, TILE_SIZE) for size in self.shape)
        return (
            row_tiles * column_tiles * TILE_SIZE**2 * self.cost_per_entry * self.dtype.itemsize // 4
        )

    def _split_rows(self, is_triangular: bool) -> list[_Task]:
        """Return the panels, cut further into equal shares for the cores, longest first."""
        tile_count, cuts = ceil_divide(len(self.rows), TILE_SIZE), set()
        if (share_count := self._total_cost // _MIN_SHARE_COST) > 1:
            share_count = min(share_count, threads.count_cores())
            step = self._squares_per_tile if tile_count >= TILES_PER_PANEL * share_count else 1
            fractions = (k / share_count for k in range(share_count))
            fractions = (1 - (1 - f) ** 0.5 if is_triangular else f for f in fractions)
            cuts = {round(fraction * tile_count / step) * step for fraction in fractions}
            cuts = {min(cut, tile_count) for cut in cuts}
        bounds = sorted({*cuts, *range(0, tile_count, TILES_PER_PANEL), tile_count})
        tasks = [
            _Task(
                start // TILES_PER_PANEL, start % TILES_PER_PANEL, (stop - 1) % TILES_PER_PANEL + 1
            )
            for start, stop in itertools.pairwise(bounds)
        ]
        return sorted(tasks, key=lambda task: task.start - task.stop)

    @property
    def _squares_per_tile(self) -> int:
        is_wide = self.rows.padded_feature_count >= _MIN_TALL_TILE_FEATURES
        return _SQUARES_PER_TALL_TILE if is_wide else 1

    def _count_tiles(self, task: _Task, column_panel: int) -> float:
        is_triangular = self._is_symmetric and column_panel == task.panel_index
        skipped_count = (task.start + task.stop - 1) / 2 * is_triangular
        return (task.stop - task.start) * (self.columns.count_tiles(column_panel) - skipped_count)

    def _create_bounds(
        self, task: _Task, column_panel: int, is_triangular: bool
    ) -> tuple[np.ndarray, int]:
        """Return the `bounds` and the tile `height` for an executable."""
        step = self._squares_per_tile
        step = 1 if is_triangular or task.start % step or task.stop % step else step
        column_stop = self.columns.count_tiles(column_panel)
        bounds = task.start // step, task.stop // step, column_stop, is_triangular
        return np.array(bounds, np.int32), step * TILE_SIZE


def _as_columns(panel: MetricOperand) -> MetricOperand:
    """Drop the intervals, which apply only to rows and would select another executable."""
    return MetricOperand(panel.points, panel.norms)


def _copy_corner(source: np.ndarray, destination: np.ndarray) -> None:
    """Fill `destination` from the top left of `source`."""
    height, width = destination.shape
    if source.strides[1] == source.itemsize and destination.strides[1] == destination.itemsize:
        destination[...] = source[:height, :width]
        return
    # A transpose is several times as fast in strips that stay in the processor's cache.
    if destination.strides[0] < destination.strides[1]:
        source, destination, height, width = source.T, destination.T, width, height
    for start in range(0, width, TILE_SIZE):
        columns = slice(start, min(start + TILE_SIZE, width))
        destination[:, columns] = source[:height, columns]
