"""Recomputation of the inaccurate entries of a tile by direct summation."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.pairwise.numerics.direct_summation import (
    Components,
    FeatureSum,
    SequentialTermSum,
    TermSum,
)
from jaxkern.pairwise.numerics.error_bounds import RecomputeInterval
from jaxkern.support.api_boundary import use_standard_promotion
from jaxkern.support.indexing import argsort_mask
from jaxkern.support.padding import ceil_divide

_BLOCK_SHAPE = (8, 32)
# If a larger fraction of the blocks is inaccurate, the entire tile is recomputed.
_MAX_SPARSE_FRACTION = 1 / 8
_BLOCK_SCATTER_DIMENSIONS = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))


class DirectTile(NamedTuple):
    """The operands of a tile's direct sums. Components have shape (n_points, n_features)."""

    feature_sum: FeatureSum
    x: Components
    y: Components
    weights: jax.Array | None
    indices: tuple[jax.Array, jax.Array] | None = None
    """The points of `x` and of `y` that are in the tile. None means all."""

    def compute_entries(self) -> jax.Array:
        """Return every entry of the tile."""
        rows, columns = self.indices or (slice(None), slice(None))
        x = [component[rows].T[:, :, None] for component in self.x]
        y = [component[columns].T[:, None, :] for component in self.y]
        return self.feature_sum(x, y, self.weights)

    def compute_blocks(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        """Return blocks, for `rows` of shape (n_blocks, height) and `columns` (n_blocks, width)."""
        if self.indices:
            rows, columns = self.indices[0][rows], self.indices[1][columns]
        x = [jnp.moveaxis(component[rows], 2, 0)[..., :, None] for component in self.x]
        y = [jnp.moveaxis(component[columns], 2, 0)[..., None, :] for component in self.y]
        return self.feature_sum(x, y, self.weights)


_Operands = tuple[jax.Array, RecomputeInterval, DirectTile]
_TileAndCount = tuple[jax.Array, jax.Array]


def recompute_inaccurate_entries(
    estimates: jax.Array, interval: RecomputeInterval, direct: DirectTile, batch_size: int
) -> jax.Array:
    """Return `estimates`, with direct sums in every block that has an entry in `interval`."""
    return _recompute_and_count(estimates, interval, direct, batch_size)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _recompute_and_count(
    estimates: jax.Array, interval: RecomputeInterval, direct: DirectTile, batch_size: int
) -> _TileAndCount:
    # Under a plain vmap, every branch would run for every tile.
    @jax.custom_batching.sequential_vmap
    def recompute_if_needed(
        estimates: jax.Array, interval: RecomputeInterval, direct: DirectTile
    ) -> _TileAndCount:
        # A loop of 0 or 1 iterations updates the tile in place, where `lax.cond` would copy it.
        return lax.fori_loop(
            0,
            interval.is_nonempty().any().astype(jnp.int32),
            lambda _, state: _recompute_blocks(state[0], interval, direct, batch_size),
            (estimates, jnp.int32(0)),
        )

    tile, count = recompute_if_needed(estimates, interval, direct)
    return tile, count.astype(tile.dtype)


@_recompute_and_count.defjvp
@use_standard_promotion
def _differentiate_recomputation(
    batch_size: int, primals: _Operands, tangents: _Operands
) -> tuple[_TileAndCount, _TileAndCount]:
    tile, count = _recompute_and_count(*primals, batch_size)
    (_, interval, direct), (estimate_tangent, _, direct_tangent) = primals, tangents

    @jax.checkpoint
    def differentiate_direct(primal: DirectTile, tangent: DirectTile) -> jax.Array:
        return jax.jvp(DirectTile.compute_entries, (primal,), (tangent,))[1]

    tangent = estimate_tangent
    # Where a distance cancels, so does its derivative. That of a dot product does not.
    if isinstance(direct.feature_sum, TermSum):
        feature_sum = SequentialTermSum(direct.feature_sum.term)
        operands = [side._replace(feature_sum=feature_sum) for side in (direct, direct_tangent)]
        cancellation = interval.has_gradient_cancellation
        is_needed = (count > 0) & (cancellation is None or cancellation.any())
        tangent = lax.cond(
            is_needed, lambda: differentiate_direct(*operands), lambda: estimate_tangent
        )
    return (tile, count), (tangent, jnp.zeros_like(count))


def _recompute_blocks(
    estimates: jax.Array, interval: RecomputeInterval, direct: DirectTile, batch_size: int
) -> _TileAndCount:
    """Return the corrected tile, and the number of blocks that had an inaccurate entry."""
    row_count, column_count = estimates.shape
    height, width = min(_BLOCK_SHAPE[0], row_count), min(_BLOCK_SHAPE[1], column_count)
    mask = ~RecomputeInterval(interval.low[:, None], interval.high[:, None]).is_outside(estimates)
    mask = jnp.pad(mask, ((0, -row_count % height), (0, -column_count % width)))
    block_mask = mask.reshape(-1, height, mask.shape[1]).any(1)
    block_mask = block_mask.reshape(len(block_mask), -1, width).any(2)
    count = block_mask.sum(dtype=jnp.int32)
    capacity = int(block_mask.size * _MAX_SPARSE_FRACTION)
    batch_size = min(batch_size, capacity)

    def recompute_sparse(tile: jax.Array) -> jax.Array:
        blocks, stride = argsort_mask(block_mask.ravel())[:capacity], np.int32(block_mask.shape[1])
        block_rows, block_columns = lax.div(blocks, stride), lax.rem(blocks, stride)
        # Blocks at the border are shifted to lie inside the tile.
        tops = jnp.minimum(block_rows * height, row_count - height)
        lefts = jnp.minimum(block_columns * width, column_count - width)
        all_corners = jnp.stack([tops, lefts], 1)

        def recompute_batch(index: jax.Array, tile: jax.Array) -> jax.Array:
            corners = lax.dynamic_slice_in_dim(all_corners, index * batch_size, batch_size)
            sums = direct.compute_blocks(
                corners[:, :1] + jnp.arange(height), corners[:, 1:] + jnp.arange(width)
            )
            dimensions = _BLOCK_SCATTER_DIMENSIONS
            return lax.scatter(tile, corners, sums, dimensions, mode="promise_in_bounds")

        return lax.fori_loop(0, ceil_divide(count, batch_size), recompute_batch, tile)

    sparse_branch = [recompute_sparse] if capacity else []
    branches = [lambda tile: tile, *sparse_branch, lambda _: direct.compute_entries()]
    branch_index = (count > 0).astype(jnp.int32) + (count > capacity)
    return lax.switch(branch_index, branches, estimates), count
