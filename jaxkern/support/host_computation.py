"""Cheap array operations between compiled calls, without one executable for each shape."""

from collections.abc import Callable, Hashable

import jax
import numpy as np

from jaxkern.support.compilation import jit
from jaxkern.support.devices import get_operand_profile
from jaxkern.support.padding import round_up_to_bucket
from jaxkern.support.sharding import transfer_to_device
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array, PyTree


def is_in_host_memory(tree: PyTree) -> bool:
    """Return whether NumPy can compute with `tree` without a transfer or a change of device."""
    return get_operand_profile().uses_host_memory and not any(
        isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, jax.Array) and leaf.committed)
        for leaf in jax.tree.leaves(tree)
    )


def compute_on_host(function: Callable[..., PyTree], *arrays: PyTree, **static: Hashable) -> PyTree:
    """Return `function(*arrays, **static)` as JAX arrays, in NumPy if `is_in_host_memory(arrays)`.

    Otherwise the function is compiled. It must therefore be defined at module level, and use only
    operators, array methods and `get_array_namespace`.
    """
    if not is_in_host_memory(arrays):
        return _call_function(function, tuple(static.items()), arrays)
    views = jax.tree.map(lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, arrays)
    with np.errstate(all="ignore"):
        return jax.tree.map(transfer_to_device, function(*views, **static))


def add_arrays(left: Array, right: Array | float) -> jax.Array:
    """Return `left + right`, by `compute_on_host`."""
    return compute_on_host(_compute_sum, left, right)


def round_up_column_count(count: int, operands: PyTree) -> int:
    """Return the bucket size for a count of targets or classes, if the host can pad `operands`."""
    if count == 1 or not is_in_host_memory(operands):
        return count
    return round_up_to_bucket(count, min_step=4, max_power_of_two=16)


def resize_array(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return `array` truncated or padded with zeros to `shape`, by `compute_on_host`."""
    return (
        array
        if array.shape == shape
        else compute_on_host(_truncate_or_pad_array, array, shape=shape)
    )


def _compute_sum(left: Array, right: Array | float) -> Array:
    # The disk cache has no key for `operator.add`, which is defined outside the package.
    return left + right


def _truncate_or_pad_array(array: Array, shape: tuple[int, ...]) -> Array:
    array = array[tuple(map(slice, shape))]
    widths = [(0, size - current) for size, current in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else get_array_namespace(array).pad(array, widths)


@jit(static_argnames=("function", "static"))
def _call_function(
    function: Callable[..., PyTree], static: tuple[tuple[str, Hashable], ...], arrays: PyTree
) -> PyTree:
    return function(*arrays, **dict(static))
