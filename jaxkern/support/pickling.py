"""The decorator that gives a class a versioned pickle state and lossless 64-bit arrays."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jaxkern.support.typing import PyTree

ClassT = TypeVar("ClassT", bound=type)
InstanceT = TypeVar("InstanceT")
Reduction = tuple[object, ...]
"""The result of `__reduce_ex__`: a callable, its arguments and an optional state."""

_64_BIT_DTYPES = tuple(map(np.dtype, ("float64", "int64", "uint64", "complex128")))


@dataclasses.dataclass
class _StateHandlers:
    """Set by `jaxkern.storage.pickles`, which owns the schema but is in a higher layer."""

    reduce_object: Callable[[object, int], Reduction] = dataclasses.field(init=False)
    set_state: Callable[[object, dict[str, object]], None] = dataclasses.field(init=False)


state_handlers = _StateHandlers()


def register_pickling(cls: ClassT) -> ClassT:
    """Make `cls` and its subclasses pickle through the versioned state of `jaxkern.storage`.

    A class in `storage/schema.toml` is pickled by its tag, so it can move to another module.
    The 64-bit JAX arrays of a pytree keep their dtype when it is unpickled with x64 disabled.
    """
    methods = {"__reduce_ex__": _reduce_object, "__setstate__": set_state, "__copy__": _copy_object}
    for name, method in methods.items():
        setattr(cls, name, method)
    return cls


def set_state(instance: object, state: dict[str, object]) -> None:
    """Implement `__setstate__`: migrate `state` to the current version and assign it."""
    state_handlers.set_state(instance, state)


# Pickles refer to this function by its module and name.
def restore_array(reconstruct: Callable[..., jax.Array], *arguments: object) -> jax.Array:
    """Call JAX's `reconstruct` with x64 enabled, since it otherwise truncates to 32 bits."""
    with jax.enable_x64(True):
        return reconstruct(*arguments)


class _ArrayProxy:
    """Replaces a 64-bit JAX array in a pickle, and is unpickled as that array."""

    def __init__(self, array: jax.Array):
        self.array = array

    def __reduce__(self) -> Reduction:
        reduction = self.array.__reduce__()
        return restore_array, (reduction[0], *reduction[1])

    def __deepcopy__(self, _memo: object) -> jax.Array:
        with jax.enable_x64(True):
            return self.array.copy()


def _reduce_object(instance: object, protocol: int) -> Reduction:
    # Protocols 0 and 1 reduce a named tuple without exposing its fields.
    return state_handlers.reduce_object(_wrap_64_bit_arrays(instance), max(protocol, 2))


def _wrap_64_bit_arrays(tree: PyTree) -> PyTree:
    # One proxy per array, so that an array that occurs twice is stored once.
    proxies = {
        id(leaf): _ArrayProxy(leaf)
        for leaf in jax.tree.leaves(tree)
        if isinstance(leaf, jax.Array) and leaf.dtype in _64_BIT_DTYPES
    }
    return jax.tree.map(lambda leaf: proxies.get(id(leaf), leaf), tree) if proxies else tree


def _copy_object(instance: InstanceT) -> InstanceT:
    # The default shallow copy would keep the proxies that `_reduce_object` inserts.
    if isinstance(instance, tuple):
        return instance
    duplicate = object.__new__(type(instance))
    vars(duplicate).update(vars(instance))
    return duplicate
