"""Fused products of tiles with vectors and matrices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.pairwise.backends.fused import launches, tiles
from jaxkern.pairwise.backends.fused.launches import RowReduction, Target
from jaxkern.pairwise.backends.fused.operands import pad_points, split_float32
from jaxkern.pairwise.backends.fused.profile_lowering import LoweredProfile
from jaxkern.pairwise.backends.fused.tiles import TILE_COLUMNS, TILE_ROWS, TileIterator
from jaxkern.pairwise.numerics.compensated import accumulate_term
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan
from jaxkern.support import mosaic
from jaxkern.support.mosaic import Index, Ref
from jaxkern.support.padding import ceil_divide, round_up_to_multiple
from jaxkern.support.typing import DTypeLike, PyTree

# A v with more columns is multiplied on the tensor cores, in groups.
_MAX_VECTOR_COLUMNS = 4
_MAX_GROUP_COLUMNS = 32

_CompensatedSum = tuple[jax.Array, ...]


class TileMultiplier(NamedTuple):
    """Multiplies tiles by a matrix on the tensor cores, with both split into 16-bit pieces."""

    matrix_unit: mosaic.MatrixUnit
    dtype: DTypeLike
    pairs: mosaic.PiecePairs
    """The products of pieces that affect a float32 result, smallest first."""
    width: int
    """The number of matrix columns in one group."""

    @property
    def piece_count(self) -> int:
        """The number of 16-bit pieces of each operand."""
        return 1 + max(map(max, self.pairs))

    @property
    def block_shape(self) -> tuple[int, int, int]:
        """The shape of the part of the matrix that multiplies one tile."""
        return self.piece_count, self.width, TILE_COLUMNS

    def prepare_matrix(self, matrix: jax.Array) -> tuple[jax.Array, PyTree]:
        """Return the matrix's pieces, with the groups first, and the scratch for its stream."""
        padded = pad_points(pad_points(matrix, TILE_COLUMNS).T, self.width)
        groups = padded.reshape(-1, self.width, padded.shape[1])
        pieces = jnp.stack(split_float32(groups, self.dtype, self.piece_count), 1)
        unit = self.matrix_unit
        buffers = unit.allocate_stream(tiles.STAGE_COUNT, self.block_shape, self.dtype)
        staging = unit.allocate_staging((self.piece_count, *tiles.TILE_SHAPE), self.dtype)
        return unit.arrange_operand(pieces), (buffers, staging)

    def open_stream(
        self, span: tiles.TileSpan, group: Index, pieces: Ref, scratch: PyTree
    ) -> mosaic.Stream:
        """Return the stream of the blocks that multiply the tiles of `span`."""
        unit, (buffers, _) = self.matrix_unit, scratch

        def get_block(step: Index) -> Ref:
            return unit.get_block(pieces, group, self.block_shape, 0, span.first_tile + step)

        return unit.open_stream(get_block, buffers, span.tile_count)

    def multiply_tile(self, tile: jax.Array, block: Ref, scratch: PyTree) -> jax.Array:
        """Return the product of a float32 tile and a block of the stream."""
        pieces, (_, staging) = [], scratch
        for _ in range(self.piece_count):
            pieces.append(tile.astype(self.dtype))
            tile -= pieces[-1].astype(jnp.float32)
        return self.matrix_unit.multiply_pieces(pieces, block, self.pairs, staging)


def compute_product(
    plan: EvaluationPlan, profile: LoweredProfile, v: jax.Array, target: Target
) -> jax.Array:
    """Return the matrix of the profile's values times the matrix v."""
    # Padded columns are multiplied by zeros, so they need no mask.
    if v.shape[1] <= _MAX_VECTOR_COLUMNS:
        output_types = (jax.ShapeDtypeStruct((), v.dtype),) * v.shape[1]
        reduction = RowReduction(_multiply_vectors, output_types, pad_points(v, TILE_COLUMNS).T)
        outputs = launches.reduce_rows(plan, profile, reduction, target)
        return jnp.stack([output.sum((0, 1)) for output in outputs], 1)
    (output,) = launches.reduce_rows(plan, profile, _build_matrix_reduction(v, target), target)
    return jnp.hstack(list(output.sum(0)))[:, : v.shape[1]]


def choose_group_width(column_count: int, max_width: int) -> int:
    """Return the width, a multiple of 8, that covers the columns in a minimum of equal groups."""
    width = ceil_divide(column_count, ceil_divide(column_count, max_width))
    return round_up_to_multiple(width, 8)


def _multiply_vectors(iterator: TileIterator, _group: Index, v: Ref, _: PyTree) -> list[jax.Array]:
    def add_tile(step: jax.Array, totals: list[_CompensatedSum]) -> list[_CompensatedSum]:
        vectors = [iterator.load_columns(v, step, index) for index in range(len(totals))]
        (tile,) = iterator.compute_tile(step).results
        sums = [(tile * tiles.broadcast_columns(vector)).sum(1) for vector in vectors]
        return list(map(accumulate_term, totals, sums))

    zeros = [(mosaic.create_full((TILE_ROWS,)),) * 2] * v.shape[0]
    totals = lax.fori_loop(0, iterator.span.tile_count, add_tile, zeros)
    return [total + compensation for total, compensation in totals]


def _build_matrix_reduction(v: jax.Array, target: Target) -> RowReduction:
    # Three bfloat16 pieces represent a float32 of any magnitude.
    pairs = [(2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0)]
    width = choose_group_width(v.shape[1], _MAX_GROUP_COLUMNS)
    multiplier = TileMultiplier(target.matrix_unit, jnp.bfloat16, pairs, width)

    def multiply_tiles(
        iterator: TileIterator, group: Index, pieces: Ref, scratch: PyTree
    ) -> list[jax.Array]:
        stream = multiplier.open_stream(iterator.span, group, pieces, scratch)

        def add_tile(step: jax.Array, totals: _CompensatedSum) -> _CompensatedSum:
            (tile,) = iterator.compute_tile(step).results
            sums = multiplier.multiply_tile(tile, stream.wait_for_block(step), scratch)
            stream.release_slot(step)
            return accumulate_term(totals, sums)

        zeros = (mosaic.create_full((TILE_ROWS, width)),) * 2
        total, compensation = lax.fori_loop(0, iterator.span.tile_count, add_tile, zeros)
        return [total + compensation]

    pieces, scratch = multiplier.prepare_matrix(v)
    output_type = jax.ShapeDtypeStruct((width,), v.dtype)
    return RowReduction(multiply_tiles, (output_type,), pieces, scratch, len(pieces))
