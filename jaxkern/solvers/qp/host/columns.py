"""Products of a symmetric matrix with sparse vectors."""

from typing import Self

import numpy as np

from jaxkern.linalg.host_matrix import HostMatrix, StoredHostMatrix

_COLUMNS_PER_FETCH = 128
"""A host matrix computes up to this many columns in the time of one."""


class Columns:
    """The columns of `matrix`, of which up to `len(buffer)` entries are cached, first in first out.

    A cache pays for expensive entries, because the same variables change many times.
    """

    def __init__(self, matrix: HostMatrix, buffer: np.ndarray | None = None):
        self.matrix, self.buffer = matrix, buffer
        size = matrix.shape[0]
        self._capacity = 0 if buffer is None else len(buffer) // size
        self._slots = np.full(size, -1)
        """Each column's row of the buffer, or -1."""
        self._next_slot = 0
        self._has_overflowed = False

    @property
    def holds_all_columns(self) -> bool:
        """Whether there is a cache, and it has evicted nothing."""
        return self._capacity > 0 and not self._has_overflowed

    def take_submatrix(self, indices: np.ndarray) -> Self:
        """Return the columns of a principal submatrix. They take over the buffer."""
        self._slots.fill(-1)
        return type(self)(self.matrix.take_submatrix(indices, indices), self.buffer)

    def is_cached(self, columns: np.ndarray) -> np.ndarray:
        """Return which of `columns` are in the cache."""
        return self._slots[columns] >= 0

    def write_block(self, indices: np.ndarray, out: np.ndarray) -> None:
        """Write a principal submatrix to `out`. Its leading cached columns are only copied."""
        count = int(np.append(self.is_cached(indices), False).argmin())
        if count:
            cached = StoredHostMatrix(self._get_cache(), indices, self._slots[indices[:count]])
            cached.write_entries(out[:count].T)
            out[count:, :count] = out[:count, count:].T
        if len(rest := indices[count:]):
            self.matrix.take_submatrix(rest, rest).write_entries(out[count:, count:])

    def compute_product(
        self, columns: np.ndarray, weights: np.ndarray, priorities: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `matrix[:, columns] @ weights`. A fetch is filled up by `priorities`."""
        if not self._capacity:
            return self.matrix.take_submatrix(None, columns) @ weights
        cache, product, pending = (
            self._get_cache(),
            np.zeros(len(self._slots)),
            np.arange(len(columns)),
        )
        while len(pending):
            slots = self._slots[columns[pending]]
            is_hit = slots >= 0
            if len(columns) <= self._capacity - self._next_slot and not is_hit.all():
                # Nothing is evicted, so one pass keeps the caller's order of summation.
                is_hit[:] = False
            product += StoredHostMatrix(cache, None, slots[is_hit]) @ weights[pending[is_hit]]
            if len(pending := pending[~is_hit]):
                self._fetch_columns(cache, columns[pending], priorities)
        return product

    def _get_cache(self) -> np.ndarray:
        assert self.buffer is not None
        return self.buffer[: self._capacity * len(self._slots)].reshape(self._capacity, -1)

    def _fetch_columns(
        self, cache: np.ndarray, columns: np.ndarray, priorities: np.ndarray | None
    ) -> None:
        """Compute as many of the uncached `columns` as fit before the end of the buffer."""
        columns = np.unique(columns[self._slots[columns] < 0])
        if priorities is not None and (spare := -len(columns) % _COLUMNS_PER_FETCH):
            is_candidate = self._slots < 0
            is_candidate[columns] = False
            candidates = np.flatnonzero(is_candidate)
            columns = np.append(columns, candidates[np.argsort(-priorities[candidates])[:spare]])
        if self._next_slot == self._capacity:
            self._next_slot, self._has_overflowed = 0, True
        start, stop = self._next_slot, min(self._next_slot + len(columns), self._capacity)
        columns, self._next_slot = columns[: stop - start], stop
        self._slots[(self._slots >= start) & (self._slots < stop)] = -1
        self.matrix.take_submatrix(columns, None).write_entries(cache[start:stop])
        self._slots[columns] = np.arange(start, stop)
