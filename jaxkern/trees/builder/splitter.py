"""The device stage of tree construction: finding and applying the best splits of many nodes.

For each batch of nodes, `split_nodes` reads the candidate tests, fills histograms, scans them for
the best cut, and partitions the slots. Each pass loops over tiles (see `buffers`), so one
executable serves nodes of any size.

A minimum is computed as the maximum of bitwise complements. Never negate an integer here or take
its `abs`: for Hopper, ptxas 13.0 drops the negation when it fuses two maxima into one instruction.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support.compilation import jit
from jaxkern.support.indexing import IN_BOUNDS, gather_in_bounds
from jaxkern.support.padding import ceil_divide
from jaxkern.support.typing import Array
from jaxkern.support.xla_workarounds import BARRIER_OPTIONS
from jaxkern.trees.builder.binning import Binning, RangeBinning, ThresholdBinning
from jaxkern.trees.builder.buffers import (
    BLOCK_SIZE,
    NodeBatch,
    SplitContext,
    Splits,
    Tile,
    Workspace,
)
from jaxkern.trees.builder.criteria import TargetNormalization
from jaxkern.trees.features.base import MISSING
from jaxkern.trees.features.hashing import hash_keys
from jaxkern.trees.features.indexing import (
    gather_rows,
    materialize_array,
    scatter_add,
    transpose_matrix,
)

Carry = TypeVar("Carry")

# The identity of a maximum.
_LOWEST = np.int32(-(2**31) + 1)
_MIN_SCALE = np.finfo(np.float64).tiny


class SplitResult(NamedTuple):
    """The result of `split_nodes`."""

    partitioned: jax.Array
    """The slot indices, with those of the left child first in each node's range."""
    workspace: Workspace
    splits: jax.Array
    """(batches, fields, nodes): the fields of `Splits`."""
    gains: jax.Array
    """(batches, nodes), with -1 for a node that has no valid split."""


@jit(donate_argnames=("partitioned", "workspace"), compiler_options=BARRIER_OPTIONS)
def split_nodes(
    context: SplitContext,
    weights: jax.Array,
    slots: jax.Array,
    partitioned: jax.Array,
    workspace: Workspace,
    batches: jax.Array,
) -> SplitResult:
    """Split the nodes in `batches`, the fields of `NodeBatch` in shape (batches, fields, nodes).

    `weights` has one entry for each slot. Each node's range is read from `slots` and written to
    `partitioned`, whose last entry receives the writes of padding.
    """

    def split_batch(index: jax.Array, result: SplitResult) -> SplitResult:
        batch = _BatchSplitter.from_nodes(context, NodeBatch(*batches[index]))
        normalization = batch.compute_normalization(slots)
        tiles, sums, bins = batch.read_tiles(weights, slots, result.workspace.tiles, normalization)
        search = batch.search_cuts(result.workspace.histogram, tiles, sums, bins)
        best = lax.argmax(search.gains, 1, np.int32)
        partitioned, splits = batch.partition_slots(result.partitioned, tiles, search, best)
        gain = _select_columns(search.gains, best).astype(result.gains.dtype)
        if normalization is not None:
            gain = jnp.where(gain > 0, gain * normalization.scale**2, gain)
        splits, gains = result.splits.at[index].set(splits), result.gains.at[index].set(gain)
        return SplitResult(partitioned, Workspace(tiles, search.histogram), splits, gains)

    batch_count, _, batch_size = batches.shape
    splits = jnp.zeros((batch_count, len(Splits._fields), batch_size), np.int32)
    gains = jnp.zeros((batch_count, batch_size), np.float64)
    used_count = (NodeBatch(*batches.swapaxes(0, 1)).size[:, 0] > 0).sum(dtype=np.int32)
    return _run_loop(used_count, split_batch, SplitResult(partitioned, workspace, splits, gains))


class _CutSearch(NamedTuple):
    """The state of the search for the best cut of each test."""

    histogram: jax.Array
    binning: Binning
    gains: jax.Array
    """(nodes, tests), with -1 where there is no valid split."""
    cuts: jax.Array
    """(nodes, tests): the last bin of the left child."""


class _SplitStatistics(NamedTuple):
    """Maxima over the samples of a node. A field `*_inverted` is the complement of a minimum."""

    left_max: jax.Array
    right_min_inverted: jax.Array
    left_max_id: jax.Array
    left_min_id_inverted: jax.Array
    right_max_id: jax.Array
    right_min_id_inverted: jax.Array
    has_missing: jax.Array
    max_hash: jax.Array
    min_hash_inverted: jax.Array

    @classmethod
    def from_tile(cls, tile: Tile, values: jax.Array, is_left: jax.Array) -> Self:
        """Return the maxima over each block of `tile`, for the `values` of the selected tests."""

        def reduce_child(is_member: jax.Array, entries: jax.Array) -> jax.Array:
            return _reduce_blocks(jnp.where(is_member, entries, _LOWEST))

        return cls(
            left_max=reduce_child(is_left, values),
            right_min_inverted=reduce_child(~is_left, ~values),
            left_max_id=reduce_child(is_left, tile.target_ids),
            left_min_id_inverted=reduce_child(is_left, ~tile.target_ids),
            right_max_id=reduce_child(~is_left, tile.target_ids),
            right_min_id_inverted=reduce_child(~is_left, ~tile.target_ids),
            has_missing=_reduce_blocks(_is_missing(values).astype(np.int32)),
            max_hash=_reduce_blocks(tile.row_hashes),
            min_hash_inverted=_reduce_blocks(~tile.row_hashes),
        )

    def to_splits(self, tests: jax.Array, left_sizes: jax.Array) -> Splits[jax.Array]:
        return Splits(
            test=tests,
            left_size=left_sizes,
            left_max=self.left_max,
            right_min=~self.right_min_inverted,
            is_left_impure=self.left_max_id != ~self.left_min_id_inverted,
            is_right_impure=self.right_max_id != ~self.right_min_id_inverted,
            has_missing=self.has_missing > 0,
            has_distinct_rows=self.max_hash != ~self.min_hash_inverted,
        )


class _BatchSplitter(NamedTuple):
    """The passes over one batch of nodes."""

    context: SplitContext
    nodes: NodeBatch[jax.Array]
    tests: jax.Array
    """(nodes, tests)."""
    first_blocks: jax.Array
    """The index of each node's first block."""
    block_count: jax.Array

    @classmethod
    def from_nodes(cls, context: SplitContext, nodes: NodeBatch[jax.Array]) -> Self:
        block_counts = ceil_divide(nodes.size, BLOCK_SIZE)
        ends = jnp.cumsum(block_counts, dtype=np.int32)
        return cls(context, nodes, context.draw_tests(nodes), ends - block_counts, ends[-1])

    def compute_normalization(self, slots: jax.Array) -> TargetNormalization | None:
        """Return the normalization of each node's targets, or None in classification."""
        criterion, nodes = self.context.criterion, self.nodes
        if criterion.has_common_scale is None:
            return None
        first_rows = gather_in_bounds(slots, nodes.start) - nodes.slot_offset
        first_rows = jnp.where(nodes.size > 0, first_rows, 0)
        origins = materialize_array(criterion.get_targets(first_rows).T)

        def measure_tile(index: jax.Array, scales: jax.Array) -> jax.Array:
            node, _, rows, _ = self._locate_samples(slots, index)
            deviations = criterion.get_targets(rows) - gather_rows(origins, node).T[:, None]
            maxima = materialize_array(_reduce_blocks(abs(deviations).max(0)))
            return scales.at[node].max(maxima, **IN_BOUNDS)

        # Any two targets differ by at most 2, so the common scale needs no pass over the tiles.
        scales = jnp.full(len(origins), jnp.where(criterion.has_common_scale, 2, _MIN_SCALE))
        block_count = jnp.where(criterion.has_common_scale, 0, self.block_count)
        scales = self._replace(block_count=block_count)._scan_tiles(measure_tile, scales)
        return TargetNormalization(origins, scales)

    def read_tiles(
        self,
        weights: jax.Array,
        slots: jax.Array,
        tiles: Tile,
        normalization: TargetNormalization | None,
    ) -> tuple[Tile, jax.Array, Binning]:
        """Fill `tiles`. Also return the (channels, nodes) sums, and the bins of each test."""
        context, size = self.context, self.context.shapes.batch_size
        features, criterion = context.features, context.criterion

        def read_tile(index: jax.Array, carry: tuple) -> tuple:
            tiles, sums, bounds = carry
            node, tile_slots, rows, is_valid = self._locate_samples(slots, index)
            tests, tile_normalization = gather_rows((self.tests, normalization), node)
            tile_weights = jnp.where(is_valid, gather_rows(weights, tile_slots), 0)
            increments = criterion.compute_increments(rows, tile_weights, tile_normalization)
            values = features.read_tests(rows, transpose_matrix(tests)[:, None])
            ids, hashes = gather_in_bounds((criterion.target_ids, context.row_hashes), rows)
            tile = materialize_array(Tile(node, tile_slots, ids, hashes, increments, values))
            channels = criterion.get_channel_indices(tile.target_ids)
            sums = scatter_add(sums, channels * size + node, tile.increments)
            signed = [tile.values, ~tile.values]
            if features.has_missing:
                signed = [jnp.where(_is_missing(tile.values), _LOWEST, a) for a in signed]
            maxima = jnp.vstack([_reduce_blocks(a.swapaxes(0, 1)) for a in signed])
            store_tile = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
            return jax.tree.map(store_tile, tiles, tile), sums, _scatter_max(bounds, node, maxima)

        sums = jnp.zeros(criterion.channel_count * size, weights.dtype)
        bounds = jnp.full((size, 2 * context.test_count), _LOWEST)
        tiles, sums, bounds = self._scan_tiles(read_tile, (tiles, sums, bounds))
        high, low_inverted = jnp.split(bounds, 2, 1)
        low, high = (jnp.where(high == _LOWEST, 0, bound) for bound in (~low_inverted, high))
        return tiles, sums.reshape(-1, size), self._create_binning(low, high)

    def search_cuts(
        self, histogram: jax.Array, tiles: Tile, sums: jax.Array, binning: Binning
    ) -> _CutSearch:
        """Find the best cut of each test. Each round narrows the bins around the previous cut."""

        def run_round(_: jax.Array, search: _CutSearch) -> _CutSearch:
            binning = materialize_array(search.binning.refine_around_cut(search.cuts))
            histogram = self._fill_histogram(search.histogram, tiles, binning)
            return _CutSearch(histogram, binning, *self._scan_histogram(histogram, sums))

        cuts = jnp.full_like(self.tests, self.context.shapes.max_bins)
        initial = _CutSearch(histogram, binning, jnp.zeros(cuts.shape, np.float32), cuts)
        return _run_loop(self.context.round_count, run_round, initial)

    def partition_slots(
        self, partitioned: jax.Array, tiles: Tile, search: _CutSearch, best: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Apply test `best` of each node. Return `partitioned` and the stacked `Splits`."""
        nodes, size = self.nodes, self.context.shapes.batch_size

        def select_best(array: jax.Array) -> jax.Array:
            return _select_columns(jnp.broadcast_to(array, self.tests.shape), best)

        rules = materialize_array((*jax.tree.map(select_best, (search.binning, search.cuts)), best))

        def partition_tile(index: jax.Array, carry: tuple) -> tuple:
            partitioned, left_sizes, statistics = carry
            tile = _load_sample_fields(tiles, index)
            binning, cut, test, start, count, first_block, earlier_left = gather_rows(
                (*rules, nodes.start, nodes.size, self.first_blocks, left_sizes), tile.node
            )
            offsets = lax.iota(np.int32, BLOCK_SIZE * size).reshape(BLOCK_SIZE, size)
            indices = (index * self.context.test_count + test) * offsets.size + offsets
            values = gather_rows(tiles.values.ravel(), indices)
            positions = self._compute_positions(index, first_block)
            is_left = materialize_array(binning.compute_bin_indices(values) <= cut)
            is_valid = positions < count
            # Each bit of a block's mask is a valid sample that goes left.
            bits = (is_left & is_valid).astype(np.int32) << _get_block_offsets()
            mask = materialize_array(functools.reduce(jnp.bitwise_or, bits))
            counts = lax.population_count(mask)
            prefix = materialize_array(jnp.cumsum(counts, dtype=np.int32) - counts)
            node_prefix = gather_in_bounds(prefix, jnp.maximum(first_block - index * size, 0))
            ranks = materialize_array(earlier_left + prefix - node_prefix)
            ranks += lax.population_count(mask & ((1 << _get_block_offsets()) - 1))
            # The size of the left child is not yet known, so the right child fills from the end.
            ranks = jnp.where(is_left, ranks, count - 1 - (positions - ranks))
            targets = materialize_array(jnp.where(is_valid, start + ranks, len(partitioned) - 1))
            maxima = jnp.stack(_SplitStatistics.from_tile(tile, values, is_left))
            return (
                partitioned.at[targets.ravel()].set(tile.slots.ravel(), **IN_BOUNDS),
                scatter_add(left_sizes, tile.node, counts),
                _scatter_max(statistics, tile.node, maxima),
            )

        statistics = jnp.full((size, len(_SplitStatistics._fields)), _LOWEST)
        initial = partitioned, jnp.zeros(size, np.int32), statistics
        partitioned, left_sizes, statistics = self._scan_tiles(partition_tile, initial)
        splits = _SplitStatistics(*statistics.T).to_splits(select_best(self.tests), left_sizes)
        return partitioned, jnp.stack(splits)

    def _fill_histogram(self, histogram: jax.Array, tiles: Tile, binning: Binning) -> jax.Array:
        """Return the flattened (bins, channels, nodes, tests) histogram. Unused bins are stale."""
        criterion, test_count = self.context.criterion, self.context.test_count
        channel_stride = self.context.shapes.batch_size * test_count
        bin_stride = criterion.channel_count * channel_stride

        def clear_bin(index: jax.Array, histogram: jax.Array) -> jax.Array:
            zeros = jnp.zeros(bin_stride, histogram.dtype)
            return lax.dynamic_update_slice_in_dim(histogram, zeros, index * bin_stride, 0)

        def add_tile(index: jax.Array, histogram: jax.Array) -> jax.Array:
            tile = jax.tree.map(lambda array: array[index], tiles)
            by_test = jax.tree.map(transpose_matrix, gather_rows(binning, tile.node))
            bins = jax.tree.map(lambda a: a[:, None], by_test).compute_bin_indices(tile.values)
            tests = tile.node * test_count + lax.iota(np.int32, test_count)[:, None, None]
            channels = criterion.get_channel_indices(tile.target_ids)[:, None]
            indices = bins * bin_stride + tests + channels * channel_stride
            return scatter_add(histogram, indices, tile.increments[:, None])

        histogram = _run_loop(self.nodes.bin_count.max(), clear_bin, histogram)
        return self._scan_tiles(add_tile, histogram)

    def _scan_histogram(self, histogram: jax.Array, sums: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return `_CutSearch.gains` and `_CutSearch.cuts` for one histogram."""
        criterion, test_count = self.context.criterion, self.context.test_count
        totals = criterion.compute_totals(sums)
        totals = materialize_array(jax.tree.map(lambda a: jnp.repeat(a, test_count, -1), totals))

        def evaluate_cut(cut: jax.Array, carry: tuple) -> tuple:
            left, gains, cuts = carry
            bin_sums = lax.dynamic_slice_in_dim(histogram, cut * left.size, left.size)
            left += bin_sums.reshape(left.shape)
            gain = materialize_array(criterion.compute_gain(materialize_array(left), totals))
            return left, jnp.where(gain > gains, gain, gains), jnp.where(gain > gains, cut, cuts)

        gains = jnp.full(totals.weight.shape, -1, np.float32)
        cuts = jnp.full(totals.weight.shape, self.context.shapes.max_bins, np.int32)
        cut_count = self.nodes.bin_count.max() - 1
        _, gains, cuts = _run_loop(cut_count, evaluate_cut, (0 * totals.sums, gains, cuts))
        return gains.reshape(-1, test_count), cuts.reshape(-1, test_count)

    def _create_binning(self, low: jax.Array, high: jax.Array) -> Binning:
        features = self.context.features
        if self.context.shapes.is_random:
            bits = hash_keys(self.nodes.key[:, None], 3 + (self.tests >> 1))
            fractions = (bits >> 7).astype(np.float64) / 2**24
            return ThresholdBinning(features.interpolate_cut(self.tests, low, high, fractions))
        # Missing values have their own bin at each end.
        margin = int(features.has_missing)
        return RangeBinning.from_range(low - margin, high + margin, self.nodes.bin_count[:, None])

    def _locate_samples(self, slots: jax.Array, index: jax.Array) -> tuple[jax.Array, ...]:
        """Return, for tile `index`, each block's node and each sample's slot, row and validity."""
        nodes, size = self.nodes, self.context.shapes.batch_size
        boundaries = jnp.clip(self.first_blocks - index * size, 0, size)
        marks = scatter_add(jnp.zeros(size + 1, np.int32), boundaries, jnp.minimum(nodes.size, 1))
        node = jnp.cumsum(marks[:size], dtype=np.int32) - 1
        fields = nodes.start, nodes.size, nodes.slot_offset, self.first_blocks
        start, count, slot_offset, first_block = gather_rows(fields, node)
        positions = self._compute_positions(index, first_block)
        # Padding repeats the node's last sample, which changes no minimum or maximum.
        tile_slots = gather_rows(slots, start + jnp.minimum(positions, count - 1))
        return node, tile_slots, materialize_array(tile_slots - slot_offset), positions < count

    def _compute_positions(self, index: jax.Array, first_block: jax.Array) -> jax.Array:
        """Return each sample's position in its node. Positions >= the node's size are padding."""
        size = self.context.shapes.batch_size
        blocks = index * size + lax.iota(np.int32, size)
        return (blocks - first_block) * BLOCK_SIZE + _get_block_offsets()

    def _scan_tiles(self, body: Callable[[jax.Array, Carry], Carry], initial: Carry) -> Carry:
        tile_count = ceil_divide(self.block_count, self.context.shapes.batch_size)
        return _run_loop(tile_count, body, initial)


def _run_loop(count: Array | np.int32, body: Callable[..., Carry], initial: Carry) -> Carry:
    """Run `lax.fori_loop` with an int32 index, although the splitter is traced with x64 enabled."""
    return lax.fori_loop(np.int32(0), count, body, initial)


def _load_sample_fields(tiles: Tile, index: jax.Array) -> Tile:
    """Return tile `index`. Its large `increments` and `values` are None, to avoid copying them."""
    small = tiles._replace(increments=None, values=None)  # type: ignore[arg-type]
    return materialize_array(jax.tree.map(lambda array: array[index], small))


def _scatter_max(maxima: jax.Array, node: jax.Array, updates: jax.Array) -> jax.Array:
    """Return the (nodes, fields) `maxima`, updated with the (fields, blocks) `updates`."""
    return maxima.at[node].max(transpose_matrix(materialize_array(updates)), **IN_BOUNDS)


def _is_missing(values: jax.Array) -> jax.Array:
    return (values == MISSING) | (values == -MISSING)


def _get_block_offsets() -> jax.Array:
    return lax.iota(np.int32, BLOCK_SIZE)[:, None]


def _reduce_blocks(values: jax.Array) -> jax.Array:
    """Return the maximum over the first axis, unrolled so that XLA fuses it with its operands."""
    return functools.reduce(jnp.maximum, values)


def _select_columns(matrix: jax.Array, columns: jax.Array) -> jax.Array:
    """Return `matrix[i, columns[i]]` for each row `i`."""
    row_starts = lax.iota(np.int32, len(columns)) * matrix.shape[1]
    return gather_in_bounds(matrix.ravel(), row_starts + columns)
