"""The assignment of training points to dual problems: one problem for each pair of classes.

Regression and novelty detection are treated as one class, and have a single problem.
"""

import functools
from typing import NamedTuple, Self

import numpy as np

from jaxkern.support.padding import round_up_to_bucket
from jaxkern.support.tracers import contains_tracer, get_array_namespace
from jaxkern.support.typing import Array

# Problems that are this many times smaller than the largest one get a separate batch, if their
# padded variables would exceed this count.
_MIN_SIZE_RATIO = 4
_MIN_PADDING_SAVED = 2**20


@functools.lru_cache(maxsize=4)
def list_class_pairs(class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and second class of each pair. One class is paired with an empty class."""
    return np.triu_indices(max(class_count, 2), 1)


class PairBatch(NamedTuple):
    """Problems padded to one size. Each lists the points of its first class, then of its second."""

    pair_indices: np.ndarray
    """(problems,): each problem's index in `list_class_pairs`."""
    row_indices: Array
    """(problems, size): each variable's training point."""
    row_count: Array
    """(problems,): the number of variables before the padding."""
    signs: Array
    """(problems, size): 1 in the first class, -1 in the second class, and 0 in the padding."""
    column_indices: Array
    """(problems, size): each variable's column in the model's coefficients."""


class OneVsOneIndex(NamedTuple):
    """The mapping between a model's coefficients and the variables of its dual problems.

    As in LIBSVM, each point has one coefficient for each class other than its own.
    """

    labels: Array
    """(points,): class indices. A point of weight zero has the index `class_count`."""
    class_count: int
    batches: list[PairBatch]
    pair_indices: Array
    """(points, columns): each coefficient's problem."""
    variable_indices: Array
    """(points, columns): each coefficient's index in the flattened, concatenated batches."""

    @classmethod
    def from_labels(cls, labels: Array, class_count: int) -> Self:
        """Build the index. With traced labels, every problem is padded to all points."""
        xp, point_count = get_array_namespace(labels), len(labels)
        order = xp.argsort(labels, stable=True)
        starts = xp.searchsorted(labels[order], np.arange(class_count + 1))
        class_sizes = xp.concatenate([starts[1:], starts[-1:]]) - starts
        first, second = list_class_pairs(class_count)
        pair_sizes = class_sizes[first] + class_sizes[second]
        groups = [(np.arange(len(first)), point_count)]
        if not contains_tracer(labels):
            groups = _group_pairs_by_size(pair_sizes, point_count)

        batches, offsets, variable_count = [], np.zeros(len(first), int), 0
        for pairs, size in groups:
            a, b, indices = first[pairs, None], second[pairs, None], np.arange(size)
            is_first, is_used = indices < class_sizes[a], indices < pair_sizes[pairs, None]
            ranks = xp.where(is_first, starts[a] + indices, starts[b] + indices - class_sizes[a])
            row_indices = order[xp.where(is_used, ranks, 0)].astype(np.int32)
            signs = xp.where(is_first, 1, -1).astype(np.int8) * is_used
            row_count, columns = pair_sizes[pairs].astype(np.int32), xp.where(is_first, b - 1, a)
            batches.append(PairBatch(pairs, row_indices, row_count, signs, columns))
            offsets[pairs] = variable_count + size * np.arange(len(pairs))
            variable_count += size * len(pairs)

        own, columns = xp.minimum(labels, class_count - 1)[:, None], np.arange(class_count - 1 or 1)
        other = columns + (columns >= own)
        a, b = xp.minimum(own, other), xp.maximum(own, other)
        pair_indices = a * (2 * class_count - a - 1) // 2 + b - a - 1
        ranks = xp.argsort(order)[:, None] - starts[own] + xp.where(own > other, class_sizes[a], 0)
        is_used = labels[:, None] < class_count
        variable_indices = xp.where(is_used, xp.asarray(offsets)[pair_indices] + ranks, 0)
        return cls(labels, class_count, batches, pair_indices, variable_indices)

    def gather_coefficients(self, values: list[Array]) -> Array:
        """Return the (points, columns) coefficients from each batch's (problems, size) values."""
        xp = get_array_namespace(values, self.labels)
        variables = xp.concatenate([batch.ravel() for batch in values])[self.variable_indices]
        return xp.where(self.labels[:, None] < self.class_count, variables, 0)

    def concatenate_by_pair(self, *arrays: Array) -> Array:
        """Concatenate one array per batch into the order of `list_class_pairs`."""
        order = np.concatenate([batch.pair_indices for batch in self.batches]).argsort()
        return get_array_namespace(arrays).concatenate(arrays)[order]


def _group_pairs_by_size(pair_sizes: np.ndarray, point_count: int) -> list[tuple[np.ndarray, int]]:
    """Return the pair indices and the padded size of each batch, largest first."""
    order, groups = np.argsort(-pair_sizes, stable=True), []
    while len(order):
        size = min(round_up_to_bucket(int(pair_sizes[order[0]])), point_count)
        is_small = pair_sizes[order] * _MIN_SIZE_RATIO <= size
        is_small[0] = False
        should_split = is_small.sum() * size > _MIN_PADDING_SAVED
        end = np.argmax(is_small) if should_split else len(order)
        groups.append((order[:end], size))
        order = order[end:]
    return groups
