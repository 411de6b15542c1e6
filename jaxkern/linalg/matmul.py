"""Matrix products and sums whose rounding error does not grow with the contraction size."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.support import summation
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.padding import ceil_divide

Precision = Literal["full", "fast"]

# On a CPU, slicing avoids the copy that moves the block axis first, but each slice adds code.
_MAX_SLICED_BLOCKS = 4
_MIN_LIBRARY_SIZE = 64
_BLOCK_ALIGNMENT = 16


def multiply_blockwise(
    device_profile: DeviceProfile, a: jax.Array, b: jax.Array, precision: Precision, layout: str
) -> jax.Array:
    """Return `einsum(f"{layout}->ij", a, b)`, summing the contracted axis k in blocks."""
    algorithm = (
        device_profile.float32_algorithm if a.dtype == jnp.float32 else lax.Precision.HIGHEST
    )
    if precision == "fast":
        algorithm = lax.Precision.DEFAULT
    a_axes, b_axes = layout.split(",")
    operands = (a, a_axes.index("k")), (b, b_axes.index("k"))
    contraction_size = a.shape[a_axes.index("k")]
    shape = a.shape[a_axes.index("i")], b.shape[b_axes.index("j")]
    multiply = functools.partial(jnp.einsum, f"{layout}->ij", precision=algorithm)
    max_size = get_max_contraction_size(device_profile, a.dtype, shape)
    if precision == "fast" or contraction_size <= max_size:
        return multiply(a, b)

    block_count = ceil_divide(contraction_size, device_profile.summation_block_size)
    if device_profile.sums_in_library and block_count <= _MAX_SLICED_BLOCKS:
        slices = (jnp.array_split(operand, block_count, axis) for operand, axis in operands)
        return functools.reduce(jnp.add, map(multiply, *slices))
    a, b = (_split_along_axis(operand, axis, block_count) for operand, axis in operands)
    if min(shape) <= device_profile.summation_block_size:
        products = jnp.einsum(f"c{a_axes},c{b_axes}->cij", a, b, precision=algorithm)
        return summation.sum_blockwise(products)

    def add_block(total: jax.Array, blocks: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + multiply(*blocks), None

    return lax.scan(add_block, jnp.zeros(shape, a.dtype), (a, b))[0]


def multiply_tile(
    device_profile: DeviceProfile, tile: jax.Array, v: jax.Array, axes: str, precision: Precision
) -> jax.Array:
    """Return tile @ v if the tile's `axes` are "ik", and tile.T @ v if they are "ki"."""
    if v.shape[1] > 1:
        return multiply_blockwise(device_profile, tile, v, precision, f"{axes},kj")
    # A sum fuses with the kernel's profile, so the tile is never written to memory.
    weighted = tile * (v.T if axes == "ik" else v)
    return sum_along_axis(device_profile, weighted, axes.index("k"))[:, None]


def get_max_contraction_size(
    device_profile: DeviceProfile, dtype: jnp.dtype, shape: tuple[int, int]
) -> int:
    """Return how many terms a single product with a result of `shape` can sum accurately."""
    if not device_profile.sums_in_library:
        return device_profile.summation_block_size
    # XLA emits a sequential loop for a matrix-vector product and for a tiny result.
    uses_library = min(shape) > 1 and shape[0] * shape[1] >= _MIN_LIBRARY_SIZE
    return summation.get_max_sum_length(dtype, uses_library=uses_library)


def sum_along_axis(device_profile: DeviceProfile, tile: jax.Array, axis: int) -> jax.Array:
    """Return the sums along `axis`, in a form that XLA fuses with the computation of `tile`."""
    if device_profile.sums_in_library:
        return summation.sum_blockwise(tile, axis)
    return _sum_in_halves(tile, axis)


# XLA spends half a minute autotuning a plain fused sum on a GPU, but does not tune a variadic one.
@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_in_halves(tile: jax.Array, axis: int) -> jax.Array:
    padding = [(0, size % 2 if i == axis else 0) for i, size in enumerate(tile.shape)]
    halves = tuple(jnp.split(jnp.pad(tile, padding), 2, axis))
    zero = jnp.zeros((), tile.dtype)
    first, second = lax.reduce(
        halves, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), [axis]
    )
    return first + second


@_sum_in_halves.defjvp
def _differentiate_sum(
    axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _sum_in_halves(primals[0], axis), tangents[0].sum(axis)


def _split_along_axis(matrix: jax.Array, axis: int, count: int) -> jax.Array:
    """Return `count` zero-padded, aligned blocks of `axis`, stacked on a new first axis."""
    multiple = _BLOCK_ALIGNMENT * count
    padding = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(matrix.shape)]
    shape = (count, -1, matrix.shape[1]) if axis == 0 else (matrix.shape[0], count, -1)
    return jnp.moveaxis(jnp.pad(matrix, padding).reshape(shape), axis, 0)
