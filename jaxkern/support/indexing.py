"""Gathering, concatenating and ordering the rows of pytrees of arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support import sharding
from jaxkern.support.meshes import is_multi_device
from jaxkern.support.tracers import contains_tracer, convert_concrete_to_numpy, get_array_namespace
from jaxkern.support.typing import Array, PyTree, Tree

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
"""Keyword arguments for `array.at[indices]` operations that omit the bounds checks."""


def take_rows(tree: Tree, indices: Array | slice) -> Tree:
    """Return `leaf[indices]` for each NumPy, JAX or sharded leaf of `tree`.

    A sharded leaf requires integer indices, and its result is replicated on the mesh.
    """
    is_traced = contains_tracer(indices)

    def take_leaf_rows(array: Array) -> Array:
        if is_multi_device(array) and not array.is_fully_replicated:
            return sharding.take_sharded_rows(array, indices)
        return (jnp.asarray(array) if is_traced else array)[indices]

    return jax.tree.map(take_leaf_rows, tree)


def gather_in_bounds(tree: PyTree, indices: PyTree) -> PyTree:
    """Return `take_rows(tree, indices)` as JAX arrays, without bounds checks, for compiled code."""
    return jax.tree.map(lambda array: jnp.asarray(array).at[indices].get(**IN_BOUNDS), tree)


def concatenate_rows(trees: Sequence[Tree]) -> Tree:
    """Concatenate pytrees of the same structure along the first axis of each leaf, in NumPy."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *trees)


def decode_labels(classes: Array, indices: Array) -> Array:
    """Return `classes[indices]`, in NumPy if concrete, since JAX narrows 64-bit labels."""
    xp = get_array_namespace(classes, indices)
    return xp.asarray(classes)[convert_concrete_to_numpy(indices)]


def argsort_mask(mask: jax.Array) -> jax.Array:
    """Return the indices where `mask` is true and then the others, each in increasing order."""
    return argsort_small_integers(~mask)


def argsort_small_integers(values: Any) -> Any:
    """Return the stable argsort of the last axis, by a key-only sort of the integer `values`.

    They must be below `2**31` divided by the length of that axis. A NumPy array is sorted in NumPy.
    """
    xp, size = get_array_namespace(values), values.shape[-1]
    keys = values.astype(np.int32) * size + xp.arange(size, dtype=np.int32)
    if xp is np:
        return np.sort(keys) % size
    return jax.lax.rem(jax.lax.sort(keys, is_stable=False), np.int32(size))
