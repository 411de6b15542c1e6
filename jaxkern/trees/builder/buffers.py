"""The arrays that the host and the device exchange while trees grow.

The trees of a *group* grow together. A *slot* is one sample in one tree of the group, with the
index `tree * row_count + row`. Each node owns a contiguous range of an array of slot indices, and
splitting the node partitions that range. The range is processed in *blocks* of `BLOCK_SIZE` slots,
and a *tile* holds a fixed number of blocks from any nodes.
"""

import dataclasses
from collections.abc import Callable
from typing import Generic, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.padding import pad_with_zeros
from jaxkern.trees.builder.criteria import Criterion
from jaxkern.trees.features.base import QuantizedFeatures
from jaxkern.trees.features.hashing import hash_keys

BLOCK_SIZE = 8
_PERMUTATION_ENTRIES, _PERMUTATION_COUNT_RANGE = 2**16, (16, 1024)

Vector = TypeVar("Vector", np.ndarray, jax.Array)


class NodeBatch(NamedTuple, Generic[Vector]):
    """Nodes to split, as int32 vectors. The nodes that pad a batch have `size == 0`."""

    start: Vector
    size: Vector
    slot_offset: Vector
    """The first slot index of the node's tree."""
    key: Vector
    skipped_count: Vector
    """The number of features that earlier attempts drew without finding a split."""
    bin_count: Vector


class Splits(NamedTuple, Generic[Vector]):
    """The best split of each node, as int32 vectors. Without a split, all samples go left."""

    test: Vector
    left_size: Vector
    left_max: Vector
    """The largest quantized value in the left child."""
    right_min: Vector
    is_left_impure: Vector
    is_right_impure: Vector
    has_missing: Vector
    has_distinct_rows: Vector
    """Whether the samples differ in any feature, so that other candidates could split them."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BuilderShapes:
    """The static sizes of the compiled splitter."""

    trees_per_group: int
    slot_count: int
    batch_size: int
    """The number of nodes in a batch, and also the number of blocks in a tile."""
    candidate_count: int
    """The number of features that a node draws, with padding."""
    max_bins: int
    is_random: bool
    """Whether each candidate feature has one random threshold."""


class Tile(NamedTuple):
    """The data that is cached between the passes over a tile. Blocks are on the last axis."""

    node: jax.Array
    """(blocks,): the index of each block's node in the batch."""
    slots: jax.Array
    """(BLOCK_SIZE, blocks), as are `target_ids` and `row_hashes`."""
    target_ids: jax.Array
    row_hashes: jax.Array
    increments: jax.Array
    """(increments, BLOCK_SIZE, blocks)."""
    values: jax.Array
    """(tests, BLOCK_SIZE, blocks)."""


class Workspace(NamedTuple):
    """Large buffers that each batch overwrites."""

    tiles: Tile
    histogram: jax.Array


class FeatureSampler(NamedTuple):
    """Draws the candidates of a node: a random cyclic range of a permutation of the features.

    The counts are not static, so that similar counts share an executable.
    """

    permutations: jax.Array
    """The flattened (permutation_count, feature_count) permutations, followed by padding."""
    permutation_count: np.int32
    feature_count: np.int32
    candidate_count: np.int32

    @classmethod
    def from_seed(cls, seed: int, feature_count: int, candidate_count: int) -> Self:
        """Return a sampler with random permutations on the default device."""
        count = np.clip(_PERMUTATION_ENTRIES // feature_count, *_PERMUTATION_COUNT_RANGE)
        identities = np.tile(np.arange(feature_count, dtype=np.int32), (count, 1))
        entries = np.random.default_rng(seed).permuted(identities, axis=1).ravel()
        padded = pad_with_zeros(entries, max(len(entries), _PERMUTATION_ENTRIES))
        return cls(jax.device_put(padded), *map(np.int32, (count, feature_count, candidate_count)))

    def draw_features(self, nodes: NodeBatch[jax.Array], padded_count: int) -> jax.Array:
        """Return (nodes, padded_count) features. The padding repeats the last candidate."""
        count = self.feature_count
        permutation = lax.rem(hash_keys(nodes.key, 1), self.permutation_count)
        first = lax.rem(lax.rem(hash_keys(nodes.key, 2), count) + nodes.skipped_count, count)
        offsets = jnp.minimum(lax.iota(np.int32, padded_count), self.candidate_count - 1)
        columns = first[:, None] + offsets
        columns = jnp.where(columns < count, columns, columns - count)
        return gather_in_bounds(self.permutations, permutation[:, None] * count + columns)


class SplitContext(eqx.Module):
    """The read-only data that is common to all trees of a fit."""

    features: QuantizedFeatures
    criterion: Criterion
    row_hashes: jax.Array
    sampler: FeatureSampler
    round_count: np.int32
    """The number of histograms per node. Each one narrows the bins around the best cuts."""
    shapes: BuilderShapes

    @property
    def test_count(self) -> int:
        """The number of tests that a node evaluates in one attempt."""
        return self.shapes.candidate_count * (1 + self.features.has_missing)

    def allocate_workspace(self, allocate: Callable[..., jax.Array], dtype: np.dtype) -> Workspace:
        """Return buffers from `allocate(shape, dtype)`. `dtype` is that of the weights."""
        size, criterion = self.shapes.batch_size, self.criterion
        count, block_shape = self.shapes.slot_count // (BLOCK_SIZE * size) + 2, (BLOCK_SIZE, size)
        tiles = Tile(
            node=allocate((count, size), np.int32),
            slots=allocate((count, *block_shape), np.int32),
            target_ids=allocate((count, *block_shape), np.int32),
            row_hashes=allocate((count, *block_shape), np.int32),
            increments=allocate((count, criterion.increment_count, *block_shape), dtype),
            values=allocate((count, self.test_count, *block_shape), np.int32),
        )
        histogram_size = self.shapes.max_bins * criterion.channel_count * size * self.test_count
        return Workspace(tiles, allocate((histogram_size,), dtype))

    def draw_tests(self, nodes: NodeBatch[jax.Array]) -> jax.Array:
        """Return the tests to evaluate, of shape (nodes, test_count)."""
        tests = 2 * self.sampler.draw_features(nodes, self.shapes.candidate_count)
        return jnp.hstack([tests, tests + 1]) if self.features.has_missing else tests
