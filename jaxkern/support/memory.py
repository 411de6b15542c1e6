"""Measuring available memory, rejecting results that exceed it, and allocating large arrays."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable

import jax
import numpy as np
import psutil
from jax import lax
from jax.experimental.buffer_callback import Buffer, buffer_callback

from jaxkern.support import cgroups
from jaxkern.support.compilation import jit
from jaxkern.support.devices import (
    DeviceProfile,
    get_device,
    get_device_profile,
    get_operand_profile,
)
from jaxkern.support.errors import TooLargeError, format_bytes
from jaxkern.support.meshes import has_named_sharding
from jaxkern.support.sharding import transfer_to_device
from jaxkern.support.tracers import is_eager
from jaxkern.support.typing import Arguments, DTypeLike, PyTree, Result

# Smaller arrays come from memory that the allocator has already reserved.
_MIN_LARGE_ARRAY_BYTES = 2**25
_XLA_ALIGNMENT = 64
# The memory assumed for an accelerator that does not report its own.
_ASSUMED_FREE_BYTES = 2**32

# Whether `allocate_uninitialized` may use a host callback. It is part of JAX's trace cache keys.
_huge_pages_enabled = jax.make_user_context(False)


def get_available_bytes(device: jax.Device | None) -> int:
    """Return the free memory of `device`, or of the host if `device` is None."""
    free_bytes = _measure_free_bytes(device)
    return _ASSUMED_FREE_BYTES if free_bytes is None else free_bytes


def check_available_memory(
    size: int, device: jax.Device | None, subject: str, alternative: str, operands: PyTree = None
) -> None:
    """Raise TooLargeError unless `size` more bytes fit on `device`, or on the host if it is None.

    The message starts with `subject` and ends with the sentence `alternative`. Each `vmap` over a
    leaf of `operands` multiplies `size` by the length of its axis.
    """
    free_bytes = _measure_free_bytes(device) if size >= _MIN_LARGE_ARRAY_BYTES else None
    if free_bytes is not None and size > free_bytes:
        device_name = device.platform.upper() if device else "CPU"
        raise TooLargeError(
            f"{subject} needs {format_bytes(size)}, but the {device_name} has "
            f"{format_bytes(free_bytes)} free. {alternative}"
        )
    if tracers := [leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, jax.core.Tracer)]:
        # Tracers under an inner jit do not show the batch axes, but a batching rule sees them all.
        marker = jax.custom_batching.custom_vmap(lambda *_: ())

        @marker.def_vmap
        def check_batch(length: int, is_batched: list[bool], *leaves: jax.Array) -> PyTree:
            copies = length if any(is_batched) else 1
            suffix = f" in a vmap of {length:,}" if any(is_batched) else ""
            check_available_memory(size * copies, device, subject + suffix, alternative, leaves)
            return (), ()

        marker(*lax.stop_gradient(tracers))


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized NumPy array that JAX on the CPU can alias without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _XLA_ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _XLA_ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def copy_aligned(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return a copy in `dtype`, from `allocate_aligned`. An overflow gives infinity."""
    duplicate = allocate_aligned(array.shape, dtype)
    with np.errstate(over="ignore"):
        duplicate[...] = array
    return duplicate


def wrap_host_array(array: np.ndarray, operands: PyTree) -> jax.Array:
    """Return a new NumPy array as the JAX array that an operation on `operands` would return."""
    is_committed = any(isinstance(a, jax.Array) and a.committed for a in jax.tree.leaves(operands))
    return transfer_to_device(array, get_device(operands) if is_committed else None)


def reshape_array(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return `array.reshape(shape)`. An eager call on an array in host memory compiles nothing."""
    if array.shape == shape or not is_eager(array) or has_named_sharding(array):
        return array.reshape(shape)
    if get_operand_profile(array).uses_host_memory:
        return wrap_host_array(np.asarray(array).reshape(shape), array)
    return _reshape_on_device(array, shape)


# Unlike the executable of an eager `reshape`, this one is stored in the disk cache.
@jit(static_argnames="shape")
def _reshape_on_device(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return array.reshape(shape)


def allocate_uninitialized(
    shape: tuple[int, ...], dtype: DTypeLike, profile: DeviceProfile
) -> jax.Array:
    """Return an array of which the caller will overwrite every entry.

    On Linux, the page faults of a large array in small pages take longer than computing a Gram
    matrix into it. NumPy requests huge pages and XLA does not, so within `use_huge_pages` this
    requests them before the first write.
    """
    is_large = math.prod(shape) * np.dtype(dtype).itemsize >= _MIN_LARGE_ARRAY_BYTES
    is_on_linux_host = profile.uses_host_memory and sys.platform == "linux"
    if _huge_pages_enabled.value and is_on_linux_host and is_large:
        return buffer_callback(_request_huge_pages, jax.ShapeDtypeStruct(shape, dtype))()
    return lax.empty(shape, dtype)


def use_huge_pages(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let eager CPU calls of `function`, which may be jitted, allocate huge pages.

    That requires a host callback, which must stay out of computations that the caller traces:
    those may be exported, serialized or compiled for another platform.
    """

    @functools.wraps(function)
    def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not is_eager((args, kwargs)) or not get_operand_profile((args, kwargs)).uses_host_memory:
            return function(*args, **kwargs)
        with _huge_pages_enabled(True):
            return function(*args, **kwargs)

    return call_function


def _measure_free_bytes(device: jax.Device | None) -> int | None:
    if device is None or get_device_profile(device).uses_host_memory:
        return min([psutil.virtual_memory().available, *cgroups.read_free_bytes()])
    stats = device.memory_stats() or {}
    if stats.get("bytes_limit"):
        return max(stats["bytes_limit"] - stats["bytes_in_use"], 0)
    # The "platform" allocator keeps no statistics, so the device's capacity is the only bound.
    return getattr(device, "device_memory_bytes_limit", None) or None


def _request_huge_pages(_context: object, buffer: Buffer) -> None:
    array = np.asarray(buffer)
    offset = -array.ctypes.data % mmap.PAGESIZE
    start, size = array.ctypes.data + offset, array.nbytes - offset
    # This is only a hint: if the system declines, the array keeps its small pages.
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
