"""Samples that are windows of larger images, and are read without a copy."""

from collections.abc import Sequence
from typing import Self, TypeAlias

import equinox as eqx
import jax
import numpy as np

from jaxkern.support import memory
from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.padding import round_up_to_bucket
from jaxkern.support.typing import Array
from jaxkern.trees.features.indexing import gather_entries, gather_rows

_MAX_ENTRIES = 2**31 - 2**29
# Every level of a typical image pyramid is padded to this size, so all share one executable.
_MIN_ENTRIES = 2**20


class Windows(eqx.Module):
    """Overlapping patches of integer feature maps, stored as two integers for each patch."""

    values: Array
    """The feature maps, flattened and concatenated."""
    origins: Array
    """The index in `values` of each window's first entry."""
    row_gaps: Array
    """The number of entries from the end of one row of each window to the start of the next."""
    window_shape: tuple[int, int, int] = eqx.field(static=True)

    @classmethod
    def from_maps(
        cls,
        maps: Sequence[np.ndarray],
        size: Sequence[int],
        corners: Sequence[np.ndarray | Sequence[np.ndarray]] | None = None,
    ) -> Self:
        """Return windows of `size` (height, width) in `maps` of shape (H, W, channels).

        `corners` holds, for each map, the (rows, columns) of its windows' top left pixels. The
        default is every position at which a window fits, in row-major order.
        """
        starts, channel_count = np.cumsum([0, *(array.size for array in maps)]), maps[0].shape[2]
        if (entry_count := int(starts[-1])) > _MAX_ENTRIES:
            raise ValueError(
                f"The images have {entry_count:,} feature values, but the maximum is "
                f"{_MAX_ENTRIES:,}. Use fewer or smaller images."
            )
        padded_count = round_up_to_bucket(max(entry_count, _MIN_ENTRIES))
        values = memory.allocate_aligned((padded_count,), maps[0].dtype)
        origins, row_gaps = [], []
        for index, (array, start) in enumerate(zip(maps, starts, strict=False)):
            values[start : start + array.size].reshape(array.shape)[...] = array
            all_corners = np.ix_(*map(np.arange, count_window_positions(array.shape, size)))
            rows, columns = all_corners if corners is None else corners[index]
            pixel_indices = rows * array.shape[1] + columns
            origins.append(np.int32(start + pixel_indices * channel_count).ravel())
            row_gaps.append(np.full_like(origins[-1], (array.shape[1] - size[1]) * channel_count))
        window_shape = int(size[0]), int(size[1]), channel_count
        return cls(values, np.concatenate(origins), np.concatenate(row_gaps), window_shape)

    def __len__(self) -> int:
        return len(self.origins)

    def select_windows(self, origins: Array, row_gaps: Array) -> Self:
        """Return other windows of the same feature maps."""
        return type(self)(self.values, origins, row_gaps, self.window_shape)


Samples: TypeAlias = Array | Windows
"""An array with one sample in each row, or windows that represent such an array."""


def read_entries(matrix: Samples, rows: Array, columns: Array) -> jax.Array:
    """Return `matrix[rows, columns]`. Each row of `Windows` is one flattened window."""
    if not isinstance(matrix, Windows):
        return gather_entries(matrix, rows, columns)
    _, width, channel_count = matrix.window_shape
    row_in_window = jax.lax.div(columns, np.int32(width * channel_count))
    origins, row_gaps = gather_in_bounds((matrix.origins, matrix.row_gaps), rows)
    return gather_rows(matrix.values, origins + columns + row_in_window * row_gaps)


def count_window_positions(shape: Sequence[int], size: Sequence[int]) -> tuple[int, int]:
    """Return the numbers of rows and columns at which a window of `size` fits in `shape`."""
    return max(shape[0] - size[0] + 1, 0), max(shape[1] - size[1] + 1, 0)
