"""Repeating a concrete call in float64 when float32 cannot resolve its result.

A public function is decorated with `add_float64_fallback`. Any code that it runs passes its own
test of the rounding error to `check_resolved`, which restarts the outermost such call in float64.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support import sharding
from jaxkern.support.tracers import contains_tracer, is_eager
from jaxkern.support.typing import Arguments, Array, Flag, PyTree, Result, Scalar, Tree
from jaxkern.support.validation import as_array

_Stage = Literal["outside", "attempt", "retry", "final"]
"""No decorated call is active; a float32 attempt; its float64 retry; a call that cannot restart."""

_STAGE: contextvars.ContextVar[_Stage] = contextvars.ContextVar("stage", default="outside")
_MAX_RELATIVE_ERROR = 0.25


class _UnresolvedError(Exception):
    """Unwinds a float32 attempt to the outermost `add_float64_fallback`."""


def add_float64_fallback(
    *names: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator for a function whose working dtype is that of the named parameters.

    The retry gets those arguments in float64, under `jax.enable_x64`. Float64 JAX arrays in its
    result are rounded to float32, except inside a node whose class sets `keeps_float64`, where they
    become NumPy arrays. NumPy arrays are returned unchanged.
    """

    def decorate_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if (stage := _STAGE.get()) != "outside":
                with _enter_stage("attempt" if stage == "attempt" else "final"):
                    return function(*args, **kwargs)
            arguments = dict(zip(signature.parameters, args, strict=False)) | kwargs
            data = {name: arguments[name] for name in names if name in arguments}
            if not is_eager((args, kwargs)) or not _is_float32_computation(data):
                with _enter_stage("final"):
                    return function(*args, **kwargs)
            try:
                with _enter_stage("attempt"):
                    return function(*args, **kwargs)
            except _UnresolvedError:
                pass
            except ValueError:
                if not any(map(_overflows_float32, jax.tree.leaves(data))):
                    raise
            with jax.enable_x64(True), _enter_stage("retry"):
                data = convert_to_float64(data)
                # A caller's own operator class may declare a fixed dtype.
                if not any(getattr(node, "dtype", None) == np.float32 for node in data.values()):
                    bound = signature.bind(*args, **kwargs)
                    bound.arguments.update(data)
                    return _round_to_float32(function(*bound.args, **bound.kwargs))
            with _enter_stage("final"):
                return function(*args, **kwargs)

        return call_function

    return decorate_function


def check_resolved(is_resolved: Flag) -> None:
    """Restart a float32 attempt in float64 unless all of `is_resolved` is true.

    In a traced or float64 call this does nothing, and the caller reports the flag in its status.
    """
    is_checkable = is_float32_attempt() and not contains_tracer(is_resolved)
    if is_checkable and not np.asarray(is_resolved).all():
        raise _UnresolvedError


def combine_flags(flag: Array, *others: Flag) -> Array:
    """Return the conjunction of status flags. A concrete true flag costs no device operation."""
    for other in others:
        flag = flag & other if contains_tracer(other) or not other else flag
    return flag


def is_float32_attempt() -> bool:
    """Return whether `check_resolved` can restart the current call."""
    return _STAGE.get() == "attempt"


def is_float64_retry() -> bool:
    """Return whether the result of the current decorated function will be rounded to float32."""
    return _STAGE.get() == "retry"


def has_correct_digits(relative_error: Scalar) -> Flag:
    """Return whether a result with this estimated rounding error has any significant digit."""
    return relative_error < _MAX_RELATIVE_ERROR


def mask_unresolved(value: jax.Array, relative_error: Scalar) -> jax.Array:
    """Return `value`, with NaN where it has no correct digit, for a result that has no status."""
    # Unlike `where`, a multiplication propagates the NaN to the derivative.
    return value * jnp.where(has_correct_digits(relative_error), 1, np.nan).astype(value.dtype)


def convert_to_float64(tree: Tree) -> Tree:
    """Return `tree` with its floating-point data in float64. This requires `jax.enable_x64`."""
    registered_types = tuple(cls for cls in convert_node.registry if cls is not object)
    return jax.tree.map(convert_node, tree, is_leaf=lambda node: isinstance(node, registered_types))


@functools.singledispatch
def convert_node(node: PyTree) -> PyTree:
    """Return one leaf in float64. A pytree class with a static dtype registers its own rule."""
    if not _get_float_sizes(node):
        return node
    if hasattr(node, "astype"):
        return node.astype(np.float64)
    return as_array(node, "data").astype(np.float64)


def _get_float_sizes(node: PyTree) -> list[int]:
    """Return the item size of each floating-point dtype of an array, operator or data frame."""
    if hasattr(node, "detach"):  # torch
        return [node.element_size()] if node.is_floating_point() else []
    dtypes = [node.dtype] if hasattr(node, "dtype") else getattr(node, "dtypes", [])
    dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes]
    return [
        d.itemsize for d in dtypes if isinstance(d, np.dtype) and jnp.issubdtype(d, np.floating)
    ]


def _is_float32_computation(data: PyTree) -> bool:
    if not jax.config.jax_enable_x64:
        return True
    nodes = jax.tree.leaves(data, is_leaf=lambda node: hasattr(node, "dtype"))
    return max((size for node in nodes for size in _get_float_sizes(node)), default=8) <= 4


def _overflows_float32(leaf: PyTree) -> bool:
    if not isinstance(leaf, float) and 8 not in _get_float_sizes(leaf):
        return False
    largest = np.abs(np.asarray(as_array(leaf, "data"))).max(initial=0)
    return bool(np.finfo(np.float32).max < largest < np.inf)


def _round_to_float32(result: Tree) -> Tree:
    def must_keep_float64(node: object) -> bool:
        return getattr(type(node), "keeps_float64", False)

    def is_float64(leaf: object) -> bool:
        return isinstance(leaf, jax.Array) and leaf.dtype == np.float64

    def round_node(node: PyTree) -> PyTree:
        if must_keep_float64(node):
            return jax.tree.map(lambda a: sharding.fetch_to_host(a) if is_float64(a) else a, node)
        return node.astype(np.float32) if is_float64(node) else node

    return jax.tree.map(round_node, result, is_leaf=must_keep_float64)


@contextlib.contextmanager
def _enter_stage(stage: _Stage) -> Iterator[None]:
    token = _STAGE.set(stage)
    try:
        yield
    finally:
        _STAGE.reset(token)
