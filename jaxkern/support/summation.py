"""Sums whose rounding error does not grow with their length.

Equal terms all round in the same direction, so adding n of them sequentially can have an error of
n / 4 units of roundoff.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support.devices import CPU
from jaxkern.support.xla_workarounds import MAX_LIBRARY_SUM_LENGTH

_FLOAT64_BLOCK_SIZE = 4096
_WINDOW_SIZE = 128


def get_max_sum_length(dtype: jnp.dtype, *, uses_library: bool = True) -> int:
    """Return how many terms one CPU operation may add, in XLA's library or in a plain loop."""
    block_size = _FLOAT64_BLOCK_SIZE if dtype == jnp.float64 else CPU.summation_block_size
    return max(block_size, MAX_LIBRARY_SUM_LENGTH * uses_library)


def sum_blockwise(array: jax.Array, axis: int = 0) -> jax.Array:
    """Return `array.sum(axis)`, as a tree of partial sums if the axis is long."""
    is_short = array.shape[axis] <= get_max_sum_length(array.dtype)
    return array.sum(axis) if is_short else _sum_in_windows(array, axis % array.ndim)


# XLA would merge a plain sum of sums into one, or on a CPU run it ten times as slowly.
@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_in_windows(array: jax.Array, axis: int) -> jax.Array:
    window = [_WINDOW_SIZE if i == axis else 1 for i in range(array.ndim)]
    zero = np.zeros((), array.dtype)
    return sum_blockwise(lax.reduce_window(array, zero, lax.add, window, window, "SAME"), axis)


@_sum_in_windows.defjvp
def _differentiate_window_sum(
    axis: int, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _sum_in_windows(primals[0], axis), tangents[0].sum(axis)
