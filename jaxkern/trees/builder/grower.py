"""The host stage of tree construction: the list of open nodes, one level at a time.

The host holds the nodes and the device holds the samples. Two slot buffers alternate as the input
and the output of `split_nodes`, so a leaf's slots stay in the buffer that its parent wrote.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support import memory
from jaxkern.support.devices import get_device, get_device_profile
from jaxkern.support.padding import round_up_to_multiple
from jaxkern.support.typing import DTypeLike
from jaxkern.trees.builder.buffers import BLOCK_SIZE, NodeBatch, SplitContext, Splits
from jaxkern.trees.builder.splitter import split_nodes
from jaxkern.trees.builder.tuning import select_bin_counts
from jaxkern.trees.features.hashing import hash_keys

_MAX_NODES_PER_CALL = 2**13


class StoppingCriteria(NamedTuple):
    """A node that violates one of these limits becomes a leaf."""

    max_depth: float
    min_split_size: int
    min_gain: float


class Nodes(NamedTuple):
    """Nodes of one group of trees, as int32 vectors. See `NodeBatch` for the common fields."""

    node_id: np.ndarray
    tree: np.ndarray
    depth: np.ndarray
    start: np.ndarray
    size: np.ndarray
    key: np.ndarray
    skipped_count: np.ndarray


class NodeTable(NamedTuple):
    """All nodes of one group of trees. The roots come first, and siblings are adjacent."""

    nodes: Nodes
    child: np.ndarray
    """The left child, or 0 for a leaf."""
    splits: Splits[np.ndarray]
    gain: np.ndarray
    slots: np.ndarray
    """Leaf `i` owns `nodes.size[i]` of these slot indices, from `nodes.start[i]`."""


Columns = TypeVar("Columns", Nodes, Splits)


class TreeGrower:
    """Grows one group of trees after another. Each thread has its own, to reuse the buffers."""

    def __init__(self, context: SplitContext, stopping: StoppingCriteria, level_count: int):
        self.context, self.stopping, self.level_count = context, stopping, level_count
        # Buffers are committed to the device, as the results of `split_nodes` are, so that the
        # first call and all later calls use the same executable.
        self.device = get_device(context)
        self.profile = get_device_profile(self.device)
        weight_dtype = context.criterion.min_leaf_weight.dtype
        self.workspace = context.allocate_workspace(self._allocate_buffer, weight_dtype)

    def grow_trees(self, weights: np.ndarray, keys: np.ndarray) -> NodeTable:
        """Grow one tree for each row of the integer `weights`. Weight 0 excludes a sample."""
        tree_count, row_count = weights.shape
        slots = np.flatnonzero(weights).astype(np.int32)
        starts = np.searchsorted(slots, np.arange(tree_count + 1) * row_count).astype(np.int32)
        slot_weights, *buffers = map(self._copy_to_device, (weights.ravel(), slots, slots))
        zeros, trees = np.zeros(tree_count, np.int32), np.arange(tree_count, dtype=np.int32)
        roots = Nodes(
            node_id=trees,
            tree=trees,
            depth=zeros,
            start=starts[:-1],
            size=np.diff(starts),
            key=keys,
            skipped_count=zeros,
        )
        levels, decisions, node_count = [roots], [], tree_count
        level = self._select_open_nodes(roots, np.ones(tree_count, bool))
        while len(level.node_id):
            level, splits, gains = self._split_level(level, slot_weights, buffers, row_count)
            buffers.reverse()
            unsplit = _select_rows(level, (gains < 0) & (splits.has_distinct_rows != 0))
            is_split = (gains >= 0) & (gains >= self.stopping.min_gain)
            parents, splits = _select_rows(level, is_split), _select_rows(splits, is_split)
            children = _create_children(parents, splits, node_count)
            decisions.append((parents.node_id, children.node_id[::2], splits, gains[is_split]))
            levels.append(children)
            node_count += len(children.node_id)
            is_impure = _interleave_siblings(splits.is_left_impure, splits.is_right_impure) != 0
            open_nodes = self._select_open_nodes(children, is_impure)
            level = _concatenate_nodes([open_nodes, self._skip_candidates(unsplit)])
        return _build_node_table(levels, decisions, [np.asarray(a)[: len(slots)] for a in buffers])

    def _select_open_nodes(self, nodes: Nodes, is_impure: np.ndarray) -> Nodes:
        is_large = nodes.size >= self.stopping.min_split_size
        return _select_rows(nodes, is_impure & is_large & (nodes.depth < self.stopping.max_depth))

    def _skip_candidates(self, nodes: Nodes) -> Nodes:
        """Advance nodes without a valid split to their next candidates, while any remain."""
        # On a mesh, the counts of the sampler are JAX arrays.
        counts = nodes.skipped_count + int(self.context.sampler.candidate_count)
        has_candidates = counts < int(self.context.sampler.feature_count)
        return _select_rows(nodes._replace(skipped_count=counts), has_candidates)

    def _split_level(
        self, level: Nodes, weights: jax.Array, buffers: list[jax.Array], row_count: int
    ) -> tuple[Nodes, Splits[np.ndarray], np.ndarray]:
        """Return the reordered nodes with their splits and gains, and replace `buffers[1]`."""
        bin_counts, shapes = self._count_bins(level), self.context.shapes
        # The time of a batch depends on its largest bin count, so batch similar nodes together.
        order = np.argsort(-bin_counts.astype(np.int16), stable=True)
        level, count = _select_rows(level, order), len(order)
        nodes = NodeBatch(
            start=level.start,
            size=level.size,
            slot_offset=level.tree * np.int32(row_count),
            key=level.key,
            skipped_count=level.skipped_count,
            bin_count=bin_counts[order],
        )
        max_nodes = min(_MAX_NODES_PER_CALL, shapes.slot_count // BLOCK_SIZE)
        call_shape = max(1, max_nodes // shapes.batch_size), shapes.batch_size
        padded_count = round_up_to_multiple(count, call_shape[0] * call_shape[1])
        table = np.zeros((len(nodes), padded_count), np.int32)
        table[:, :count] = nodes
        calls, results = table.reshape(len(nodes), -1, *call_shape).transpose(1, 2, 0, 3), []
        for batches in np.ascontiguousarray(calls):
            result = split_nodes(self.context, weights, *buffers, self.workspace, batches)
            buffers[1], self.workspace = result.partitioned, result.workspace
            results.append((result.splits, result.gains))
        splits, gains = map(np.concatenate, zip(*jax.device_get(results), strict=True))
        fields = splits.swapaxes(0, 1).reshape(len(Splits._fields), -1)
        return level, Splits(*fields[:, :count]), gains.ravel()[:count]

    def _count_bins(self, nodes: Nodes) -> np.ndarray:
        criterion, has_missing = self.context.criterion, self.context.features.has_missing
        counts = select_bin_counts(nodes.size, nodes.depth, criterion.channel_count, has_missing)
        max_bins = min(self.context.shapes.max_bins, self.level_count + 2 * has_missing)
        return np.minimum(counts, max_bins)

    def _copy_to_device(self, array: np.ndarray) -> jax.Array:
        # The extra entry receives the writes of padding.
        padded = memory.allocate_aligned((self.context.shapes.slot_count + 1,), array.dtype)
        padded[: len(array)] = array
        return jax.device_put(padded, self.device, may_alias=False)

    def _allocate_buffer(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        if not self.profile.uses_host_memory:
            return jnp.empty(shape, dtype, device=self.device)
        # `jnp.empty` would write every page, and most fits use only a few of them.
        return jax.device_put(memory.allocate_aligned(shape, dtype), self.device, may_alias=True)


def _create_children(parents: Nodes, splits: Splits[np.ndarray], first_id: int) -> Nodes:
    count, left_size = 2 * len(parents.node_id), splits.left_size
    return Nodes(
        node_id=np.arange(first_id, first_id + count, dtype=np.int32),
        tree=parents.tree.repeat(2),
        depth=parents.depth.repeat(2) + 1,
        start=_interleave_siblings(parents.start, parents.start + left_size),
        size=_interleave_siblings(left_size, parents.size - left_size),
        key=_interleave_siblings(hash_keys(parents.key, -1), hash_keys(parents.key, -2)),
        skipped_count=np.zeros(count, np.int32),
    )


def _build_node_table(
    levels: list[Nodes], decisions: list[tuple], buffers: list[np.ndarray]
) -> NodeTable:
    """Merge the results of all levels. The last level wrote `buffers[0]`."""
    nodes = _concatenate_nodes(levels)
    child, gain = np.zeros_like(nodes.node_id), np.zeros(len(nodes.node_id))
    splits = np.zeros((len(Splits._fields), len(child)), np.int32)
    for parents, left_children, level_splits, gains in decisions:
        child[parents], gain[parents], splits[:, parents] = left_children, gains, level_splits
    is_even_age = np.arange(len(levels))[::-1] % 2 == 0
    is_first = (child == 0) & is_even_age.repeat([len(level.node_id) for level in levels])
    # The cumulative sum of these marks is 1 in the ranges of the leaves in the first buffer.
    marks = np.zeros(len(buffers[0]) + 1, np.int8)
    marks[nodes.start[is_first]] += 1
    marks[nodes.start[is_first] + nodes.size[is_first]] -= 1
    slots = np.where(np.cumsum(marks[:-1], dtype=np.int8), buffers[0], buffers[1])
    return NodeTable(nodes, child, Splits(*splits), gain, slots)


def _interleave_siblings(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.stack([left, right], 1).ravel()


def _select_rows(table: Columns, selection: np.ndarray) -> Columns:
    """Return the rows of each column that a mask or an index array selects."""
    indices = np.flatnonzero(selection) if selection.dtype == bool else selection
    return type(table)._make(column.take(indices) for column in table)


def _concatenate_nodes(parts: list[Nodes]) -> Nodes:
    return Nodes(*map(np.concatenate, zip(*parts, strict=True)))
