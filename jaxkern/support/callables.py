"""Using a user's callable inside compiled code."""

import hashlib
import re
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import numpy as np
from jax.extend import core

from jaxkern.support import jaxprs
from jaxkern.support.jaxprs import Value
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import PyTree, Result
from jaxkern.support.validation import copy_data


@register_pickling
class Function(eqx.Module):
    """A callable as a pytree whose only leaves are the arrays and floats inside it.

    An `equinox.nn.MLP` has its activation functions as leaves, which `jax.jit` and `jax.grad`
    reject. Wrap such a field of a kernel in `Function` to make them static. Calling the wrapper
    calls the function.

    Parameters
    ----------
    function : callable
        A function, or a callable pytree such as an Equinox module or a `jax.tree_util.Partial`.
        Its arrays are copied.

    Raises
    ------
    TypeError
        If `function` is not callable.
    """

    arrays: list[jax.Array | None]
    static_leaves: tuple[object, ...] = eqx.field(static=True)
    structure: jax.tree_util.PyTreeDef = eqx.field(static=True)

    def __init__(self, function: Callable[..., PyTree]):
        if not callable(function):
            raise TypeError(f"function must be callable, got {function!r}.")
        leaves, self.structure = jax.tree.flatten(function)
        self.arrays = [copy_data(leaf) if _is_numeric(leaf) else None for leaf in leaves]
        self.static_leaves = tuple(None if _is_numeric(leaf) else leaf for leaf in leaves)

    def unwrap(self) -> Callable[..., PyTree]:
        """Return the wrapped callable.

        Returns
        -------
        callable
            An object of the original type, with the current values of its arrays.
        """
        pairs = zip(self.arrays, self.static_leaves, strict=True)
        return self.structure.unflatten(leaf if array is None else array for array, leaf in pairs)

    def __call__(self, *args: PyTree) -> PyTree:
        return self.unwrap()(*args)


def create_uncached_view(leaf: PyTree) -> PyTree:
    """Return a new view of a 64-bit NumPy array, and any other leaf unchanged.

    JAX caches its conversion of a NumPy array by identity while a jaxpr references the result, and
    reuses it under the other x64 setting, where XLA rejects it.
    """
    return leaf.view() if type(leaf) is np.ndarray and leaf.itemsize == 8 else leaf


def call_with_copied_constants(function: Callable[[], Result]) -> Result:
    """Return `function()`, traced so that no jaxpr references a NumPy array from its closure.

    `create_uncached_view`, which explains the problem, cannot be applied to those arrays.
    """

    def copy_constant(value: Value, aval: Value) -> Value:
        is_numpy = isinstance(value, np.ndarray) and not aval.weak_type
        return np.array(value, aval.dtype) if is_numpy else value

    def bind_copies(equation: core.JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        avals = (variable.aval for variable in equation.invars)
        return jaxprs.bind_equation(equation, list(map(copy_constant, inputs, avals)))

    jaxpr, shapes = jax.make_jaxpr(lambda: function(), return_shape=True)()
    outputs = jaxprs.interpret_jaxpr(jaxpr, [], bind_copies, inlined=())
    results = map(copy_constant, outputs, jaxpr.out_avals)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def compute_jaxpr_hash(function: Callable[..., PyTree], *args: PyTree) -> str:
    """Return a hash of what `function` currently computes for arguments with these shapes.

    JAX caches executables by function identity, which does not change when a variable in the
    closure does. Without the hash, users who never call `jit` would get results for stale values.
    """
    jaxpr = jax.make_jaxpr(lambda *args: function(*args))(*args)
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", str(jaxpr)).encode())
    digest.update(jaxprs.hash_arrays(jaxprs.find_constants(jaxpr)).encode())
    return digest.hexdigest()


def _is_numeric(leaf: object) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, float)
