"""Gathers, scatters and transposes whose operands are materialized first.

XLA's CPU backend would otherwise fuse the index arithmetic into the gather, where it runs one
element at a time instead of in a vectorized loop.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support.indexing import IN_BOUNDS, gather_in_bounds
from jaxkern.support.typing import Array, PyTree

materialize_array = lax.optimization_barrier
"""Makes XLA write a pytree's arrays to memory before they are used."""


def gather_rows(tree: PyTree, indices: Array) -> PyTree:
    """Return the rows `indices` of each array in `tree`."""
    return materialize_array(gather_in_bounds(tree, materialize_array(indices)))


def transpose_matrix(matrix: jax.Array) -> jax.Array:
    """Return the transpose, stored in row-major order."""
    return materialize_array(matrix.T.ravel()).reshape(matrix.shape[::-1])


def gather_entries(matrix: Array, rows: Array, columns: Array) -> jax.Array:
    """Return `matrix[rows, columns]`, through flat indices if those fit in int32."""
    if matrix.size < 2**31:
        return gather_rows(matrix.ravel(), rows * np.int32(matrix.shape[1]) + columns)
    return gather_in_bounds(matrix, (rows, columns))


def scatter_add(sums: jax.Array, indices: jax.Array, increments: jax.Array) -> jax.Array:
    """Return the vector `sums` with `increments` added at `indices`. Those two broadcast."""
    indices, increments = materialize_array(jnp.broadcast_arrays(indices, increments))
    return sums.at[indices.ravel()].add(increments.ravel(), **IN_BOUNDS)
