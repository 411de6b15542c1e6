"""The Cholesky factorization of a dense matrix of any size."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.linalg import multiply_matrix
from jaxkern.support import xla_workarounds


def compute_cholesky(matrix: jax.Array) -> jax.Array:
    """Return the lower factor. Its last entry is NaN if `matrix` is not positive definite."""
    if len(matrix) <= xla_workarounds.MAX_LAPACK_CHOLESKY_ROWS:
        return _factor_directly(matrix)
    return lax.platform_dependent(matrix, cpu=_factor_blocks, default=_factor_directly)


def _factor_directly(matrix: jax.Array) -> jax.Array:
    # LAPACK is column-major, so the transpose saves a pass over the matrix.
    return lax.linalg.cholesky(matrix.T, symmetrize_input=False)


def _factor_blocks(matrix: jax.Array) -> jax.Array:
    half = len(matrix) // 2
    first = compute_cholesky(matrix[:half, :half])
    below = lax.linalg.triangular_solve(first, matrix[half:, :half], lower=True, transpose_a=True)
    second = compute_cholesky(matrix[half:, half:] - multiply_matrix(below, below.T))
    return jnp.block([[first, jnp.zeros_like(below.T)], [below, second]])
