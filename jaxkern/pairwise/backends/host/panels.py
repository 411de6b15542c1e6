"""Gathering the points of one axis of a Gram matrix into panels."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

import jax
import numpy as np

from jaxkern.linalg.host_matrix import compose_indices
from jaxkern.pairwise.backends.host.executables import PANEL_SIZE, TILE_SIZE
from jaxkern.pairwise.planning.metrics import MetricOperand
from jaxkern.support import threads
from jaxkern.support.memory import allocate_aligned
from jaxkern.support.padding import ceil_divide, round_up_to_multiple
from jaxkern.support.typing import Result

Item = TypeVar("Item")

MIN_TASK_COST = 2**23
"""Less work than this many multiply-adds takes as long as passing it to another thread."""
COPY_COST = 32
"""The cost of copying one element, in multiply-adds."""


@dataclasses.dataclass(frozen=True, eq=False)
class PanelAxis:
    """The points of the rows, or of the columns: those of `source` at `indices`, or all of them."""

    source: MetricOperand
    """NumPy arrays. The points are `Components`."""
    padded_feature_count: int
    dtype: np.dtype
    indices: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.source.points[0] if self.indices is None else self.indices)

    def take_points(self, indices: np.ndarray | None) -> Self:
        """Return the axis of some points. For None it is this axis, with its gathered panels."""
        if indices is None:
            return self
        indices = compose_indices(self.indices, indices)
        return type(self)(self.source, self.padded_feature_count, self.dtype, indices)

    def count_tiles(self, panel_index: int) -> int:
        """Return how many tiles of a panel contain points."""
        return ceil_divide(min(len(self) - panel_index * PANEL_SIZE, PANEL_SIZE), TILE_SIZE)

    @functools.cached_property
    def panels(self) -> list[MetricOperand]:
        """The operands of `PANEL_SIZE` points each. Unused tiles are uninitialized."""
        size = len(self)
        # The last tile repeats a point, since a kernel may not be finite at an arbitrary one.
        indices = np.minimum(np.arange(round_up_to_multiple(size, TILE_SIZE)), size - 1)
        indices = indices if self.indices is None else self.indices[indices]

        def gather_panel(start: int) -> MetricOperand:
            gather = functools.partial(self._gather_rows, indices[start : start + PANEL_SIZE])
            return jax.tree.map(gather, self.source)

        cost = size * self.padded_feature_count * COPY_COST
        return map_tasks(gather_panel, range(0, size, PANEL_SIZE), cost)

    def _gather_rows(self, indices: np.ndarray, array: np.ndarray) -> np.ndarray:
        shape = (PANEL_SIZE, self.padded_feature_count)[: array.ndim]
        panel = allocate_aligned(shape, self.dtype)
        used = panel[: len(indices)]
        if array.shape[1:] == shape[1:] and array.dtype == self.dtype:
            array.take(indices, 0, used, "wrap")
            return panel
        with np.errstate(over="ignore"):
            if array.ndim == 1:
                used[:] = array[indices]
            else:
                used[:, : array.shape[1]], used[:, array.shape[1] :] = array.take(indices, 0), 0
        return panel


def map_tasks(
    function: Callable[[Item], Result], items: Iterable[Item], total_cost: float
) -> list[Result]:
    """Return `list(map(function, items))`, in as many threads as `total_cost` justifies."""
    if total_cost < 2 * MIN_TASK_COST:
        return list(map(function, items))
    thread_count = min(int(total_cost // MIN_TASK_COST), threads.count_cores())
    return threads.map_in_threads(function, items, thread_count)
