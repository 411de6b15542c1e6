"""Conversion of grown nodes to a `Forest`: thresholds in the input's units, and leaf values."""

from typing import NamedTuple

import jax
import numpy as np

from jaxkern.support import memory
from jaxkern.support.padding import ceil_divide, round_up_to_bucket
from jaxkern.support.typing import DTypeLike
from jaxkern.trees.builder.grower import NodeTable
from jaxkern.trees.features.base import FeatureReader, QuantizedDataset
from jaxkern.trees.forest import Forest, Leaves

_MAX_ARRAY_LENGTH = 2**30


class PartialForest(NamedTuple):
    """Some trees, without padding and with node indices from 0. See `Forest` and `Leaves`."""

    roots: np.ndarray
    child: np.ndarray
    test: np.ndarray
    threshold: np.ndarray
    gains: np.ndarray
    entry_counts: np.ndarray
    """The number of entries of each node in `outputs` and `values`."""
    outputs: np.ndarray
    values: np.ndarray


def build_partial_forest(
    table: NodeTable,
    is_reachable: np.ndarray,
    dataset: QuantizedDataset,
    weights: np.ndarray,
    y: np.ndarray,
) -> PartialForest:
    """Return the reachable nodes, ordered by tree.

    `weights` has shape (trees, rows). `y` holds class indices, or targets of shape (rows, outputs).
    """
    nodes, reachable = table.nodes, np.flatnonzero(is_reachable)
    order = reachable[np.argsort(nodes.tree[reachable].astype(np.int16), stable=True)]
    new_ids = np.empty(len(is_reachable), np.int32)
    new_ids[order] = np.arange(len(order), dtype=np.int32)
    is_internal = table.child[order] > 0
    internal, splits = order[is_internal], table.splits

    child, test = np.arange(len(order), dtype=np.int32), np.zeros(len(order), np.int32)
    left, tests = table.child[internal], splits.test[internal]
    child[is_internal] = new_ids[left]
    # A node without missing values in training sends them to its larger child.
    majority_tests = tests & ~1 | (nodes.size[left + 1] >= nodes.size[left])
    test[is_internal] = np.where(splits.has_missing[internal], tests, majority_tests)
    low, high = splits.left_max[internal], splits.right_min[internal]
    decoded = dataset.decode_thresholds(tests, low, high)
    threshold = np.full(len(order), np.inf, decoded.dtype)
    threshold[is_internal] = decoded

    counts = np.zeros(len(order), np.int32)
    leaves = order[~is_internal]
    counts[~is_internal], outputs, values = _compute_leaf_entries(table, leaves, weights, y)
    gains, trees = table.gain[internal], nodes.tree[internal]
    tree_gains = np.bincount(trees, gains)[trees]
    fractions = gains / np.where(tree_gains > 0, tree_gains, 1)
    gains = np.bincount(tests >> 1, fractions, dataset.feature_count)
    roots = new_ids[: len(weights)]
    return PartialForest(roots, child, test, threshold, gains, counts, outputs, values)


def _compute_leaf_entries(
    table: NodeTable, leaves: np.ndarray, weights: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `entry_counts`, `outputs` and float64 `values` of `leaves`."""
    nodes, sizes = table.nodes, table.nodes.size[leaves]
    starts = np.cumsum(sizes) - sizes
    slots = table.slots[np.arange(sizes.sum()) + (nodes.start[leaves] - starts).repeat(sizes)]
    slot_weights = weights.ravel()[slots].astype(float)
    targets = y[slots - (nodes.tree[leaves] * weights.shape[1]).repeat(sizes)]
    totals = np.add.reduceat(slot_weights, starts)
    if y.ndim == 2:
        # Averaging offsets from the first target is exact in a leaf whose targets are equal.
        offsets = slot_weights[:, None] * (targets - targets[starts].repeat(sizes, 0))
        means = targets[starts] + np.add.reduceat(offsets, starts) / totals[:, None]
        outputs = np.tile(np.arange(y.shape[1], dtype=np.int32), len(leaves))
        return np.full(len(leaves), y.shape[1]), outputs, means.ravel()
    class_count = int(y.max()) + 1
    keys = np.arange(len(leaves)).repeat(sizes) * class_count + targets
    # Most leaves are pure, so the keys are nearly sorted and a stable sort is fast.
    order = np.argsort(keys, stable=True)
    keys = keys[order]
    run_starts = np.flatnonzero(np.diff(keys, prepend=-1))
    leaf_indices, outputs = np.divmod(keys[run_starts], class_count)
    fractions = np.add.reduceat(slot_weights[order], run_starts) / totals[leaf_indices]
    return np.bincount(leaf_indices), outputs, fractions


def concatenate_forests(
    parts: list[PartialForest], reader: FeatureReader, output_count: int
) -> Forest:
    """Return one forest, with arrays padded so that most forests share their executables."""
    offsets = np.cumsum([0, *(len(part.child) for part in parts)])
    if (length := max(offsets[-1], sum(len(part.values) for part in parts))) > _MAX_ARRAY_LENGTH:
        raise ValueError(
            f"The forest has {length:,} nodes or leaf values, but the maximum is "
            f"{_MAX_ARRAY_LENGTH:,}. Decrease max_depth or n_estimators."
        )
    pairs = list(zip(parts, offsets.astype(np.int32), strict=False))
    roots = np.concatenate([*(part.roots + offset for part, offset in pairs), offsets[-1:]])
    thresholds = [part.threshold for part in parts]
    counts = _concatenate_padded([np.zeros(1), *(part.entry_counts for part in parts)], np.int32)
    return Forest(
        reader=reader,
        roots=roots.astype(np.int32),
        child=_concatenate_padded([part.child + offset for part, offset in pairs], np.int32),
        test=_concatenate_padded([part.test for part in parts], np.int32),
        threshold=_concatenate_padded(thresholds, np.result_type(*thresholds)),
        leaves=Leaves(
            starts=np.cumsum(counts, out=counts),
            outputs=_concatenate_padded([part.outputs for part in parts], np.int32),
            values=_concatenate_padded([part.values for part in parts], np.float64),
        ),
        gains=np.asarray(sum(part.gains for part in parts)),
        width=output_count,
    )


def extract_partial_forest(forest: Forest) -> PartialForest:
    """Return the trees of `forest` without padding, so that a warm start can add to them."""
    host, node_count = jax.device_get(forest), forest.roots[-1]
    entry_count = host.leaves.starts[node_count]
    return PartialForest(
        roots=host.roots[:-1],
        child=host.child[:node_count],
        test=host.test[:node_count],
        threshold=host.threshold[:node_count],
        gains=host.gains,
        entry_counts=np.diff(host.leaves.starts)[:node_count],
        outputs=host.leaves.outputs[:entry_count],
        values=host.leaves.values[:entry_count],
    )


def _concatenate_padded(arrays: list[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """Concatenate `arrays`, and append zeros up to a size bucket."""
    length = sum(map(len, arrays))
    padded = memory.allocate_aligned((_round_up_array_length(length + 1),), dtype)
    np.concatenate(arrays, out=padded[:length], casting="unsafe")
    padded[length:] = 0
    return padded


def _round_up_array_length(length: int) -> int:
    """Return a power of 4 for small forests, which then share a few executables."""
    if length > 2**20:
        return round_up_to_bucket(length)
    return max(2**12, 4 ** ceil_divide(length.bit_length(), 2))
