"""Working-set selection: for each equality, half new violators and half of the previous set.

A working set has one row for each equality. Its entries are indices into the flattened (parts, n)
variables, and the number of variables is the sentinel for an empty entry. Concrete arrays are
processed in NumPy.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.solvers.qp.problem import QPProblem
from jaxkern.support.indexing import argsort_small_integers
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array


def create_retained_set(problem: QPProblem, working_set_size: int) -> np.ndarray:
    """Return the empty retained half that precedes the first working set."""
    shape = problem.equality_count, 2 * (working_set_size // (4 * problem.equality_count))
    return np.full(shape, problem.linear.size, np.int32)


def select_working_set(violations: Array, retained: Array) -> Array:
    """Return the largest violators in each direction, followed by the `retained` variables."""
    xp, (up, low) = get_array_namespace(violations, retained), violations
    (equality_count, row_length), sentinel = up.shape, up.size
    # A variable is a candidate only in the direction of its larger violation, to avoid duplicates.
    is_candidate = get_complement_mask(retained, up.shape) & xp.stack([up >= low, up < low])
    scores = xp.where(is_candidate, violations, -np.inf)
    selected = select_strided_maxima(scores, retained.shape[1] // 2)
    offsets = row_length * np.arange(equality_count, dtype=np.int32)[:, None]
    return xp.hstack([*xp.where(selected < row_length, selected + offsets, sentinel), retained])


def select_retained_set(indices: Array, is_free: Array, has_changed: Array) -> Array:
    """Return half of a working set: first the free variables, then those that changed."""
    half, ranks = indices.shape[1] // 2, 2 * ~is_free + ~has_changed
    order = argsort_small_integers(ranks)[:, :half]
    return indices[np.arange(len(indices))[:, None], order]


def get_complement_mask(indices: Array, shape: tuple[int, ...]) -> Array:
    """Return a mask of `shape` that is false at the flat `indices`. Sentinels are ignored."""
    if isinstance(indices, np.ndarray):
        extended = np.ones(math.prod(shape) + 1, bool)
        extended[indices] = False
        return extended[:-1].reshape(shape)
    mask = jnp.ones(shape, bool).ravel()
    return mask.at[indices].set(False, mode="drop", wrap_negative_indices=False).reshape(shape)


def approximate_argmax(scores: jax.Array, indices: jax.Array, axis: int = 0) -> jax.Array:
    """Return the index along `axis` of a score that is largest to about four digits.

    The low bits of each score are replaced by `indices`, so one vectorized integer maximum finds
    it. XLA's argmax is a scalar loop on the CPU, and ten times as slow.
    """
    dtype = np.dtype(f"int{8 * scores.dtype.itemsize}")
    index_mask = dtype.type((1 << (scores.shape[axis] - 1).bit_length()) - 1)
    bits = lax.bitcast_convert_type(scores, dtype)
    ordered_bits = jnp.where(bits < 0, bits ^ np.iinfo(dtype).max, bits)
    keys = (ordered_bits & ~index_mask) | indices.astype(dtype)
    return (keys.max(axis) & index_mask).astype(jnp.int32)


def select_strided_maxima(scores: Array, count: int) -> Array:
    """Return the index of the maximum of ``scores[..., i::count]``, for each i below `count`.

    These include the overall maximum and most of the top `count`, and need no sort. A slice whose
    scores are all -inf gives the length of the last axis.
    """
    xp, (*leading, size) = get_array_namespace(scores), scores.shape
    padding = xp.full((*leading, -size % count), -np.inf, scores.dtype)
    table = xp.concatenate([scores, padding], -1).reshape(*leading, -1, count)
    if xp is np:
        rows = table.argmax(-2)
    else:
        indices = lax.broadcasted_iota(np.int32, table.shape, len(leading))
        rows = approximate_argmax(table, indices, -2)
    return xp.where(table.max(-2) > -np.inf, rows * count + xp.arange(count, dtype=np.int32), size)
