"""Computation of one tile of kernel values in registers.

A thread block is one warpgroup. It owns a tile of rows and iterates over a span of column tiles.
With few features it sums directly. Otherwise the tensor cores multiply float16 halves, whose three
largest cross terms carry 22 bits, and a tile with an inaccurate entry is recomputed directly.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.pairwise.backends.fused.operands import FusedOperand, choose_depth
from jaxkern.pairwise.backends.fused.profile_lowering import LoweredProfile
from jaxkern.pairwise.numerics.direct_summation import FeatureSum
from jaxkern.pairwise.numerics.error_bounds import RecomputeInterval
from jaxkern.support import mosaic
from jaxkern.support.mosaic import Index, Ref, Slice
from jaxkern.support.typing import PyTree

TILE_ROWS, TILE_COLUMNS = 128, 64
TILE_SHAPE = (TILE_ROWS, TILE_COLUMNS)
STAGE_COUNT = 2
CROSS_TERMS = [(1, 0), (0, 1), (0, 0)]
"""Pairs of halves, 0 high and 1 low. Small terms come first, which reduces the rounding error."""

# Rows with more chunks do not stay in shared memory, but stream through it with the columns.
_MAX_RESIDENT_CHUNKS = 2
_MAX_UNROLLED_FEATURES = 8

State = TypeVar("State")
Pieces = Sequence[jax.Array]
"""Arrays whose sum is one feature's exact value."""


class TileInputs(NamedTuple):
    """The inputs of a tile: arrays outside the GPU kernel, and references inside it."""

    x: FusedOperand
    y: FusedOperand
    weights: Ref | None
    scalars: Ref
    needs_accuracy_check: Ref
    """For each tile of rows, whether any row has a nonempty recompute interval. May be None."""


@dataclasses.dataclass(frozen=True)
class FusedConfig:
    """The properties of a tile that are static during compilation."""

    feature_sum: FeatureSum
    profile: LoweredProfile
    is_fast: bool
    matrix_unit: mosaic.MatrixUnit


class TileSpan(NamedTuple):
    """The tiles of one thread block: one tile of rows, and consecutive tiles of columns."""

    row_tile: Index
    first_tile: Index
    tile_count: Index


class Tile(NamedTuple):
    """The results of `FusedConfig.profile` on one tile."""

    results: list[jax.Array]
    is_direct: bool | jax.Array
    """Whether the metric came from direct sums: a Python bool if that is static."""


def broadcast_rows(values: jax.Array) -> jax.Array:
    """Return the tile that repeats one value for each row."""
    return mosaic.broadcast_rows(values, TILE_SHAPE)


def broadcast_columns(values: jax.Array) -> jax.Array:
    """Return the tile that repeats one value for each column."""
    return mosaic.broadcast_columns(values, TILE_SHAPE)


def load_scalars(ref: Ref) -> list[jax.Array]:
    """Load `LoweredProfile.scalars` from device memory."""
    return [ref[index] for index in range(ref.shape[0])]


def allocate_scratch(config: FusedConfig, inputs: TileInputs) -> PyTree:
    """Return the shared memory for `create_tile_iterator`."""
    if inputs.x.halves is None:
        return ()
    chunk_count, depth = inputs.x.halves.shape[0], choose_depth(inputs.x.planes.shape[1])
    x_slot_count = chunk_count if chunk_count <= _MAX_RESIDENT_CHUNKS else STAGE_COUNT
    return tuple(
        config.matrix_unit.allocate_stream(slot_count, (2, point_count, depth), jnp.float16)
        for slot_count, point_count in [(x_slot_count, TILE_ROWS), (STAGE_COUNT, TILE_COLUMNS)]
    )


def create_tile_iterator(
    config: FusedConfig, refs: TileInputs, span: TileSpan, scratch: PyTree
) -> "TileIterator":
    """Return the iterator over the tiles of one thread block."""
    if refs.x.halves is None:
        return TileIterator(config, refs, span)
    return TensorCoreTileIterator(config, refs, span, scratch)


class TileIterator:
    """Computes tiles by direct sums."""

    def __init__(self, config: FusedConfig, refs: TileInputs, span: TileSpan) -> None:
        self.config, self.refs, self.span = config, refs, span
        self.row_slice = mosaic.get_tile_slice(span.row_tile, TILE_ROWS)
        self.scalars = load_scalars(refs.scalars)
        self.feature_count = refs.x.planes.shape[1]
        is_unrolled = refs.x.halves is None and self.feature_count <= _MAX_UNROLLED_FEATURES
        unrolled_count = self.feature_count if is_unrolled else 0
        self.x_in_registers = [self._load_x_feature(index) for index in range(unrolled_count)]

    def get_column_slice(self, step: jax.Array) -> Slice:
        """Return the columns of tile number `step`."""
        return mosaic.get_tile_slice(self.span.first_tile + step, TILE_COLUMNS)

    def load_columns(self, ref: Ref, step: jax.Array, *prefix: Index) -> jax.Array:
        """Load ref[*prefix, columns] for the columns of tile number `step`."""
        return mosaic.load_columns(ref.at[*prefix, self.get_column_slice(step)])

    def load_rows(self, ref: Ref, *prefix: Index) -> jax.Array:
        """Load ref[*prefix, rows] for the rows of this thread block."""
        return mosaic.load_rows(ref.at[*prefix, self.row_slice])

    def compute_tile(self, step: jax.Array, force_direct: jax.Array | None = None) -> Tile:
        """Return tile number `step`. Call this once for each step, in order."""
        metric, is_direct = self._compute_metric(step, force_direct)
        return Tile(self.config.profile([metric], self.scalars), is_direct)

    def fold_features(
        self,
        step: jax.Array,
        update: Callable[[State, Index, Pieces, Pieces], State],
        state: State,
        start: Index,
        stop: Index,
    ) -> State:
        """Return the state after update(state, feature, x, y) for each feature, on tiles.

        Unrolled features are all visited, regardless of `start` and `stop`.
        """

        def visit_feature(feature: Index, state: State, x: Pieces) -> State:
            planes = self.refs.y.planes
            y = [self.load_columns(planes, step, p, feature) for p in range(planes.shape[0])]
            return update(state, feature, [*map(broadcast_rows, x)], [*map(broadcast_columns, y)])

        def load_and_visit_feature(feature: Index, state: State) -> State:
            return visit_feature(feature, state, self._load_x_feature(feature))

        if not self.x_in_registers:
            return lax.fori_loop(start, stop, load_and_visit_feature, state)
        for feature, x in enumerate(self.x_in_registers):
            state = visit_feature(feature, state, x)
        return state

    def _compute_metric(
        self, step: jax.Array, force_direct: jax.Array | None
    ) -> tuple[jax.Array, bool | jax.Array]:
        return self._sum_directly(step), True

    def _sum_directly(self, step: jax.Array) -> jax.Array:
        feature_sum, weights = self.config.feature_sum, self.refs.weights

        def add_feature(totals: PyTree, feature: Index, x: Pieces, y: Pieces) -> PyTree:
            return feature_sum.add_feature(
                totals, x, y, None if weights is None else weights[feature]
            )

        # The compiler can drop an addition to minus zero, but not one to zero.
        zeros = (mosaic.create_full(TILE_SHAPE, -0.0),) * feature_sum.total_count
        totals = self.fold_features(step, add_feature, zeros, 0, self.feature_count)
        return functools.reduce(operator.add, totals)

    def _load_x_feature(self, feature: Index) -> Pieces:
        planes = self.refs.x.planes
        return [self.load_rows(planes, piece, feature) for piece in range(planes.shape[0])]


class TensorCoreTileIterator(TileIterator):
    """Computes tiles on the tensor cores, and recomputes inaccurate ones by direct sums."""

    def __init__(
        self, config: FusedConfig, refs: TileInputs, span: TileSpan, scratch: PyTree
    ) -> None:
        super().__init__(config, refs, span)
        x, y, unit = refs.x, refs.y, config.matrix_unit
        self.chunk_count = chunk_count = x.halves.shape[0]
        self.is_x_resident = chunk_count <= _MAX_RESIDENT_CHUNKS
        depth = choose_depth(self.feature_count)

        def get_x_block(position: Index) -> Ref:
            chunk = mosaic.wrap_index(position, chunk_count)
            return unit.get_block(x.halves, chunk, (2, TILE_ROWS, depth), span.row_tile, 0)

        def get_y_block(position: Index) -> Ref:
            tile = span.first_tile + mosaic.divide_index(position, chunk_count)
            chunk = mosaic.wrap_index(position, chunk_count)
            return unit.get_block(y.halves, chunk, (2, TILE_COLUMNS, depth), tile, 0)

        x_scratch, y_scratch = scratch
        x_pass_count = 1 if self.is_x_resident else span.tile_count
        self.x_stream = unit.open_stream(get_x_block, x_scratch, chunk_count * x_pass_count)
        self.y_stream = unit.open_stream(get_y_block, y_scratch, chunk_count * span.tile_count)
        resident_count = chunk_count if self.is_x_resident else 0
        self.x_blocks = [self.x_stream.wait_for_block(chunk) for chunk in range(resident_count)]
        self.product_scale = x.scale[0] * y.scale[0]
        self.x_norms = None if x.norms is None else self.load_rows(x.norms)
        self.needs_check = None
        if x.recompute_interval is not None:
            self.needs_check = refs.needs_accuracy_check[span.row_tile] != 0

    def _compute_metric(
        self, step: jax.Array, force_direct: jax.Array | None
    ) -> tuple[jax.Array, bool | jax.Array]:
        estimates = self._estimate_metric(step)
        flags = [] if force_direct is None else [force_direct]
        if self.needs_check is not None:
            check = self._has_inaccurate_entry
            flags.append(lax.cond(self.needs_check, check, lambda _: False, estimates))
        if not flags:
            return estimates, False
        is_direct = functools.reduce(operator.or_, flags)
        metric = lax.cond(is_direct, lambda _: self._sum_directly(step), lambda a: a, estimates)
        return metric, is_direct

    def _estimate_metric(self, step: jax.Array) -> jax.Array:
        if self.x_norms is None:
            return self.product_scale * self._compute_dot_products(step)
        # Loaded first, so that the latency overlaps the product.
        y_norms = self.load_columns(self.refs.y.norms, step)
        dot_products = self._compute_dot_products(step)
        norms = broadcast_rows(self.x_norms) + broadcast_columns(y_norms)
        return jnp.maximum(norms + (-2 * self.product_scale) * dot_products, 0.0)

    def _compute_dot_products(self, step: jax.Array) -> jax.Array:
        terms = CROSS_TERMS[-1:] if self.config.is_fast else CROSS_TERMS

        def multiply_chunk(chunk: Index) -> jax.Array:
            position = step * self.chunk_count + chunk
            x = self.x_blocks[chunk] if self.x_blocks else self.x_stream.wait_for_block(position)
            y = self.y_stream.wait_for_block(position)
            product = self.config.matrix_unit.multiply_pieces(x, y, terms)
            self.y_stream.release_slot(position)
            if not self.is_x_resident:
                self.x_stream.release_slot(position)
            return product

        if self.is_x_resident:
            return functools.reduce(operator.add, map(multiply_chunk, range(self.chunk_count)))
        zeros = mosaic.create_full(TILE_SHAPE)
        return lax.fori_loop(0, self.chunk_count, lambda c, total: total + multiply_chunk(c), zeros)

    def _has_inaccurate_entry(self, estimates: jax.Array) -> jax.Array:
        interval = self.refs.x.recompute_interval
        low, high = (broadcast_rows(self.load_rows(ref)) for ref in (interval.low, interval.high))
        is_accurate = RecomputeInterval(low, high).is_outside(estimates)
        return jnp.where(is_accurate, 0.0, 1.0).max(1).max() > 0
