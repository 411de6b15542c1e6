"""The fused selection of each row's k largest entries.

A row keeps its k largest keys, unsorted, in registers. While any row of a tile has a key above its
k-th largest, each row moves its largest remaining key there. Late tiles seldom have one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.pairwise.backends.fused import launches, tiles
from jaxkern.pairwise.backends.fused.launches import RowReduction, Target
from jaxkern.pairwise.backends.fused.profile_lowering import LoweredProfile, lower_profile
from jaxkern.pairwise.backends.fused.tiles import TILE_COLUMNS, TILE_ROWS, TILE_SHAPE, TileIterator
from jaxkern.pairwise.backends.xla.reductions import compute_ranking_keys
from jaxkern.pairwise.numerics.log_domain import trace_log_scaled
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan
from jaxkern.support import mosaic
from jaxkern.support.padding import round_up_to_multiple

MAX_K = 32

# Each span starts with k empty slots, so few spans are faster than a balanced last wave.
_BLOCK_COUNT = 1024
_LOWEST = float(np.finfo(np.float32).min)
_NO_INDEX = int(np.iinfo(np.int32).min)


class _Selection(NamedTuple):
    keys: jax.Array
    indices: jax.Array
    """Distinct in each row. Those of empty slots are negative."""
    threshold: jax.Array
    """Each row's smallest key."""


class _MergeState(NamedTuple):
    has_candidate: jax.Array
    tile: jax.Array
    """The keys that have not been merged, and minus infinity for the others."""
    maxima: jax.Array
    selection: _Selection


def lower_ranking_keys(plan: EvaluationPlan) -> LoweredProfile:
    """Return the lowered profile of the cheapest keys that have the order of the entries."""
    evaluate_factors = trace_log_scaled(plan.formula)
    factors = lower_profile(evaluate_factors)

    def compute_key(metric: jax.Array) -> jax.Array:
        entry = evaluate_factors(metric)
        if factors.is_constant(0):
            key = jnp.sign(entry.mantissa) * entry.exponent
        else:
            key = entry.mantissa if factors.is_constant(1) else compute_ranking_keys(entry)
        # Minus infinity marks an empty slot, which every entry must be able to fill.
        return jnp.where(key > _LOWEST, key, _LOWEST)

    return lower_profile(compute_key)


def select_top_k(plan: EvaluationPlan, k: int, target: Target) -> jax.Array:
    """Return the columns of each row's k largest entries, largest first."""
    (n, m), width = launches.get_shape(plan), round_up_to_multiple(k, 8)

    def select_in_tiles(iterator: TileIterator, *_: object) -> list[jax.Array]:
        def merge_tile(step: jax.Array, selection: _Selection) -> _Selection:
            return _merge_tile(iterator, step, selection, m)

        slots = mosaic.create_column_indices((TILE_ROWS, width))
        # Padding slots are never the smallest, so nothing replaces them.
        keys = jnp.where(slots < k, -jnp.inf, mosaic.create_full((TILE_ROWS, width), jnp.inf))
        selection = _Selection(keys, -1 - slots, mosaic.create_full((TILE_ROWS,), -jnp.inf))
        selection = lax.fori_loop(0, iterator.span.tile_count, merge_tile, selection)
        return [selection.keys, selection.indices]

    output_types = tuple(jax.ShapeDtypeStruct((width,), t) for t in (jnp.float32, jnp.int32))
    reduction = RowReduction(select_in_tiles, output_types, block_count=_BLOCK_COUNT)
    outputs = launches.reduce_rows(plan, lower_ranking_keys(plan), reduction, target)
    keys, indices = (output[:, 0, :, :k].swapaxes(0, 1).reshape(n, -1) for output in outputs)
    return lax.sort((-keys, indices), num_keys=2)[1][:, :k]


def _merge_tile(
    iterator: TileIterator, step: jax.Array, selection: _Selection, column_count: int
) -> _Selection:
    shape = selection.keys.shape

    def create_state(tile: jax.Array, selection: _Selection) -> _MergeState:
        maxima = tile.max(1)
        has_candidate = jnp.where(maxima > selection.threshold, 1.0, 0.0).max() > 0
        return _MergeState(has_candidate, tile, maxima, selection)

    def insert_maxima(state: _MergeState) -> _MergeState:
        tile, maxima, (keys, indices, threshold) = state.tile, state.maxima, state.selection
        columns = mosaic.create_column_indices(TILE_SHAPE)
        column = jnp.where(tile == tiles.broadcast_rows(maxima), columns, TILE_COLUMNS).min(1)
        index = (iterator.span.first_tile + step) * TILE_COLUMNS + column
        # Of equal keys, the one with the highest index is evicted.
        is_smallest = keys == mosaic.broadcast_rows(threshold, shape)
        evicted = jnp.where(is_smallest, indices, _NO_INDEX).max(1)
        evicted = jnp.where((maxima > threshold) & (index < column_count), evicted, _NO_INDEX)
        is_replaced = indices == mosaic.broadcast_rows(evicted, shape)
        keys = jnp.where(is_replaced, mosaic.broadcast_rows(maxima, shape), keys)
        indices = jnp.where(is_replaced, mosaic.broadcast_rows(index, shape), indices)
        selection = _Selection(keys, indices, keys.min(1))
        tile = jnp.where(columns == tiles.broadcast_rows(column), -jnp.inf, tile)
        return create_state(tile, selection)

    (tile,) = iterator.compute_tile(step).results
    state = create_state(tile, selection)
    return lax.while_loop(lambda state: state.has_candidate, insert_maxima, state).selection
