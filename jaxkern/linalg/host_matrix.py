"""Matrices that the host reads at concrete indices, for algorithms that it controls on a CPU."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Self

import numpy as np

_COLUMNS_PER_CHUNK = 64
_MAX_RUNS = 4


class HostMatrix(abc.ABC):
    """A matrix whose arguments and results are NumPy arrays. No executable depends on its shape."""

    cost_per_entry: int = 0
    """In multiply-adds of a matrix product. It is 0 for a stored matrix."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """The row count n and the column count m."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The dtype of the entries."""

    @abc.abstractmethod
    def take_submatrix(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Self:
        """Return the lazy matrix of some rows and columns. None selects the full axis.

        If a symmetric matrix gets one array for both, the result is known to be symmetric.
        """

    @abc.abstractmethod
    def write_entries(self, out: np.ndarray) -> None:
        """Write all entries to `out`, which has shape (n, m) and any floating-point dtype."""

    @abc.abstractmethod
    def __matmul__(self, v: np.ndarray) -> np.ndarray:
        """Return the product with `v` of shape (m,) or (m, n_columns)."""

    def approximate_in_float32(self) -> Self:
        """Return a matrix that may be faster, and whose entries have no error bound."""
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class StoredHostMatrix(HostMatrix):
    """A submatrix of a stored array, which is transposed so that each column is contiguous."""

    transposed: np.ndarray
    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    is_symmetric: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        column_count, row_count = self.transposed.shape
        return (
            row_count if self.rows is None else len(self.rows),
            column_count if self.columns is None else len(self.columns),
        )

    @property
    def dtype(self) -> np.dtype:
        return self.transposed.dtype

    def take_submatrix(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Self:
        indices = compose_indices(self.rows, rows), compose_indices(self.columns, columns)
        return type(self)(self.transposed, *indices, self.is_symmetric and rows is columns)

    def write_entries(self, out: np.ndarray) -> None:
        destination = out if self.is_symmetric else out.T
        for chunk in self._split_columns():
            for rows, entries in self._read_columns(chunk):
                destination[chunk, rows] = entries

    def __matmul__(self, v: np.ndarray) -> np.ndarray:
        total = np.zeros((*v.shape[1:], self.shape[0]))
        # Unlike `@`, einsum starts no BLAS threads, whose busy waiting would slow down XLA's.
        for chunk in self._split_columns():
            for rows, entries in self._read_columns(chunk):
                total[..., rows] += np.einsum("j...,ji->...i", v[chunk], entries)
        return total.T.astype(self.dtype, copy=False)

    def _split_columns(self) -> list[slice]:
        """Return chunks that fit in the processor's cache, and whose sums are accurate."""
        starts = range(0, self.shape[1], _COLUMNS_PER_CHUNK)
        return [slice(start, start + _COLUMNS_PER_CHUNK) for start in starts]

    def _read_columns(self, chunk: slice) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield ranges of the rows, with the transposed entries of the columns `chunk` in them."""
        columns = chunk if self.columns is None else self.columns[chunk]
        if self.rows is None:
            yield slice(None), self.transposed[columns]
        elif len(self._run_bounds) > _MAX_RUNS + 1:
            # The default mode checks each index, which takes twice as long.
            yield slice(None), self.transposed[columns].take(self.rows, 1, mode="wrap")
        else:
            for start, stop in itertools.pairwise(self._run_bounds):
                first = self.rows[start]
                yield slice(start, stop), self.transposed[columns, first : first + stop - start]

    @functools.cached_property
    def _run_bounds(self) -> np.ndarray:
        """The bounds of each run of consecutive `rows`, which can be copied without a gather."""
        assert self.rows is not None
        return np.flatnonzero(np.diff(self.rows, prepend=-2, append=-2) != 1)


def compose_indices(outer: np.ndarray | None, inner: np.ndarray | None) -> np.ndarray | None:
    """Return `outer[inner]`, where None stands for all indices in their order."""
    if outer is None or inner is None:
        return inner if outer is None else outer
    return outer[inner]
