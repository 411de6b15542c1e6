"""Every use of Pallas Mosaic GPU, whose interface changes often."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern.support.typing import DTypeLike, PyTree

Ref: TypeAlias = Any
"""A reference to GPU memory inside a kernel. Pallas exports no type that covers its views."""
Index = int | jax.Array
Slice = pl.Slice | slice
Shape = tuple[int, ...]
PiecePairs = Sequence[tuple[int, int]]
_BlockSource = Callable[[Index], Ref]


_MMA_DEPTH = 16
_SWIZZLE_DEPTH = 64


def launch_kernel(
    body: Callable[..., None],
    inputs: PyTree,
    outputs: PyTree,
    scratch: PyTree,
    block_count: int,
    *,
    fast_math: bool,
    interpret: bool,
) -> PyTree:
    """Run body(block, input references, output references, scratch) for each thread block.

    `outputs` is a pytree of `jax.ShapeDtypeStruct`, and the result has its structure.
    """
    arrays, structure = jax.tree.flatten(inputs)
    output_types, output_structure = jax.tree.flatten(outputs)

    def jaxkern_fused(*refs: Ref) -> None:
        *output_refs, scratch_refs = refs[len(arrays) :]
        body(
            lax.axis_index("block"),
            jax.tree.unflatten(structure, refs[: len(arrays)]),
            jax.tree.unflatten(output_structure, output_refs),
            scratch_refs,
        )

    results = plgpu.kernel(
        jaxkern_fused,
        out_type=tuple(output_types),
        scratch_types=[scratch],
        grid=(block_count,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=fast_math),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(*map(jnp.atleast_1d, arrays))
    return jax.tree.unflatten(output_structure, results)


def divide_index(index: Index, divisor: int) -> Index:
    """Return index // divisor for a non-negative index."""
    return index // divisor if isinstance(index, int) else lax.div(index, jnp.int32(divisor))


def wrap_index(index: Index, divisor: int) -> Index:
    """Return index % divisor for a non-negative index."""
    return index % divisor if isinstance(index, int) else lax.rem(index, jnp.int32(divisor))


def get_tile_slice(tile: Index, size: int) -> Slice:
    """Return the slice of one tile along an axis."""
    return pl.ds(tile * size, size)


def create_full(shape: Shape, value: float = 0.0) -> jax.Array:
    """Return a constant tile, or one value for each of its rows, in registers."""
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def create_column_indices(shape: Shape) -> jax.Array:
    """Return a tile in which each entry is its column's index."""
    return plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=plgpu.Layout.WGMMA)


def load_rows(ref: Ref) -> jax.Array:
    """Load one value for each row of a tile from device memory."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def load_columns(ref: Ref) -> jax.Array:
    """Load one value for each column of a tile from device memory."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)


def load_vector(ref: Ref) -> jax.Array:
    """Load a vector from device memory, distributed evenly over the threads."""
    layout = plgpu.Layout.WG_STRIDED(ref.shape, vec_size=math.gcd(ref.shape[0] // 128, 4))
    return plgpu.load(ref, layout=layout, optimized=False)


def broadcast_rows(values: jax.Array, shape: Shape) -> jax.Array:
    """Broadcast the result of `load_rows` over a tile."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (0,)), plgpu.Layout.WGMMA)


def broadcast_columns(values: jax.Array, shape: Shape) -> jax.Array:
    """Broadcast the result of `load_columns` over a tile."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (1,)), plgpu.Layout.WGMMA)


class Stream(Protocol):
    """A sequence of operand blocks, which are read in order."""

    def wait_for_block(self, step: Index) -> Ref:
        """Return the step's block once it is readable."""

    def release_slot(self, step: Index) -> None:
        """Allow a later step to reuse the step's buffer."""


class MatrixUnit(abc.ABC):
    """The tensor core interface of one GPU architecture. All use the same layout of tiles."""

    @abc.abstractmethod
    def arrange_operand(self, operand: jax.Array) -> jax.Array:
        """Return a (groups, pieces, rows, depth) array in the memory order that streams read."""

    @abc.abstractmethod
    def get_block(
        self, ref: Ref, group: Index, shape: Shape, row_tile: Index, depth_tile: Index
    ) -> Ref:
        """Return one (pieces, rows, depth) block of an arranged operand."""

    @abc.abstractmethod
    def allocate_stream(self, slot_count: int, block_shape: Shape, dtype: DTypeLike) -> PyTree:
        """Return the shared memory for a stream of (pieces, rows, depth) blocks."""

    @abc.abstractmethod
    def open_stream(self, get_source: _BlockSource, scratch: PyTree, step_count: Index) -> Stream:
        """Return the stream of the blocks get_source(0) to get_source(step_count - 1)."""

    @abc.abstractmethod
    def allocate_staging(self, shape: Shape, dtype: DTypeLike) -> PyTree:
        """Return the shared memory that `multiply` needs for left operands in registers."""

    @abc.abstractmethod
    def multiply_pieces(
        self, left: Ref, right: Ref, pairs: PiecePairs, staging: Ref = None
    ) -> jax.Array:
        """Return the sum of left[a] @ right[b].T over the pairs (a, b), in their order.

        `right` is a block of a stream. `left` is one too, or a list of tiles in registers.
        """


class WarpgroupUnit(MatrixUnit):
    """Hopper: `wgmma` reads operands that the copy engine has put in shared memory."""

    def arrange_operand(self, operand: jax.Array) -> jax.Array:
        # A copy has at most 5 axes, and tiling a deep operand for the swizzle adds 2.
        is_deep = operand.shape[3] > _SWIZZLE_DEPTH
        return operand.reshape(-1, *operand.shape[2:]) if is_deep else operand

    def get_block(
        self, ref: Ref, group: Index, shape: Shape, row_tile: Index, depth_tile: Index
    ) -> Ref:
        pieces = (get_tile_slice(group, shape[0]),) if len(ref.shape) == 3 else (group, slice(None))
        return ref.at[
            *pieces, get_tile_slice(row_tile, shape[1]), get_tile_slice(depth_tile, shape[2])
        ]

    def allocate_stream(self, slot_count: int, block_shape: Shape, dtype: DTypeLike) -> PyTree:
        return plgpu.SMEM((slot_count, *block_shape), dtype), plgpu.Barrier(num_barriers=slot_count)

    def open_stream(self, get_source: _BlockSource, scratch: PyTree, step_count: Index) -> Stream:
        return _BufferedStream(get_source, scratch, step_count)

    def allocate_staging(self, shape: Shape, dtype: DTypeLike) -> PyTree:
        return ()

    def multiply_pieces(
        self, left: Ref, right: Ref, pairs: PiecePairs, staging: Ref = None
    ) -> jax.Array:
        pieces = left if isinstance(left, list) else [left.at[a] for a in range(left.shape[0])]

        def accumulate_products(accumulator: Ref) -> jax.Array:
            for a, b in pairs:
                plgpu.wgmma(accumulator, pieces[a], right.at[b].transpose((1, 0)))
            return accumulator[...]

        shape = pieces[0].shape[0], right.shape[1]
        return pl.run_scoped(accumulate_products, plgpu.ACC(shape, jnp.float32))


class WarpUnit(MatrixUnit):
    """Ampere and later: `mma` reads registers, which are loaded through the L1 cache.

    It uses no asynchronous copy, as those differ between architectures. So a test on one GPU runs
    the same code as every other GPU.
    """

    def arrange_operand(self, operand: jax.Array) -> jax.Array:
        # The operand of one instruction becomes contiguous, so that a warp's loads coalesce.
        return operand.reshape(*operand.shape[:-1], -1, _MMA_DEPTH).swapaxes(2, 3)

    def get_block(
        self, ref: Ref, group: Index, shape: Shape, row_tile: Index, depth_tile: Index
    ) -> Ref:
        depth_slice = get_tile_slice(depth_tile, shape[2] // _MMA_DEPTH)
        return ref.at[group, :, depth_slice, get_tile_slice(row_tile, shape[1])]

    def allocate_stream(self, slot_count: int, block_shape: Shape, dtype: DTypeLike) -> PyTree:
        return ()

    def open_stream(self, get_source: _BlockSource, scratch: PyTree, step_count: Index) -> Stream:
        return _UnbufferedStream(get_source)

    def allocate_staging(self, shape: Shape, dtype: DTypeLike) -> PyTree:
        return plgpu.SMEM(shape, dtype)

    def multiply_pieces(
        self, left: Ref, right: Ref, pairs: PiecePairs, staging: Ref = None
    ) -> jax.Array:
        _, step_count, column_count, _ = right.shape
        left_layout, right_layout = (
            layout(right.dtype) for layout in (plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS)
        )
        if is_in_registers := isinstance(left, list):
            # Mosaic cannot cast an accumulator's layout to an operand's.
            for a, piece in enumerate(left):
                staging[a] = piece

        @functools.cache
        def load_left(a: int, step: int) -> jax.Array:
            columns = get_tile_slice(step, _MMA_DEPTH)
            ref = staging.at[a, :, columns] if is_in_registers else left.at[a, step]
            return plgpu.load(ref, layout=left_layout, optimized=False)

        @functools.cache
        def load_right(b: int, step: int) -> jax.Array:
            ref = right.at[b, step].transpose((1, 0))
            return plgpu.load(ref, layout=right_layout, optimized=False)

        total = create_full((len(load_left(0, 0)), column_count))
        for a, b in pairs:
            for step in range(step_count):
                total = plgpu.mma(total, load_left(a, step), load_right(b, step))
        return total


MATRIX_UNITS = {"wgmma": WarpgroupUnit(), "mma": WarpUnit()}


class _UnbufferedStream:
    def __init__(self, get_source: _BlockSource) -> None:
        self.get_source = get_source

    def wait_for_block(self, step: Index) -> Ref:
        return self.get_source(step)

    def release_slot(self, step: Index) -> None:
        """Do nothing, as no block occupies a slot."""


class _BufferedStream:
    """Copies blocks into shared memory ahead of their use."""

    def __init__(self, get_source: _BlockSource, scratch: PyTree, step_count: Index) -> None:
        self.get_source, self.step_count = get_source, step_count
        self.buffers, self.barriers = scratch
        self.slot_count = self.buffers.shape[0]
        for step in range(self.slot_count):
            self._start_copy(step)

    def wait_for_block(self, step: Index) -> Ref:

        slot = wrap_index(step, self.slot_count)
        plgpu.barrier_wait(self.barriers.at[slot])
        return self.buffers.at[slot]

    def release_slot(self, step: Index) -> None:

        self._start_copy(step + self.slot_count)

    def _start_copy(self, step: Index) -> None:
        @pl.when(step < self.step_count)
        def copy_block() -> None:
            slot = wrap_index(step, self.slot_count)
            plgpu.copy_gmem_to_smem(
                self.get_source(step), self.buffers.at[slot], self.barriers.at[slot]
            )


def allocate_store_buffer(shape: Shape, row_length: int) -> PyTree:
    """Return the shared memory for a `store_tile` into rows of this length, a multiple of 8."""
    width = math.gcd(row_length, 32)
    tiling = plgpu.TilingTransform((8, width))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(4 * width)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.float32, transforms=(tiling, swizzle))


def store_tile(tile: jax.Array, buffer: Ref, destination: Ref, *, transposed: bool = False) -> None:
    """Start copying a tile to device memory. Out-of-bounds entries are dropped."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    if transposed:
        buffer.transpose((1, 0))[...] = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)
    else:
        buffer[...] = tile
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, destination)


def wait_for_stores() -> None:
    """Wait until every `store_tile` is complete."""
    plgpu.wait_smem_to_gmem(0)
