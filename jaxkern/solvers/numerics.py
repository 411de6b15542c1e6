"""Overflow-safe norms, and rounding thresholds for eigenvalues."""

import jax
import jax.numpy as jnp

from jaxkern.support.compilation import jit
from jaxkern.support.typing import Array

RANK_EPS_MULTIPLE = 16
"""Eigenvalues below this multiple of eps times the matrix norm count as zero."""
_RESOLUTION_FACTOR = 64
"""An eigenvalue has three correct digits if it exceeds that threshold by this factor."""


@jit
def compute_column_norms(matrix: Array) -> jax.Array:
    """Return the Euclidean norm of each column, without overflow or underflow in the squares."""
    largest = jnp.abs(matrix).max(0)
    return largest * jnp.linalg.norm(matrix / jnp.where(largest > 0, largest, 1), axis=0)


def is_negligible(values: jax.Array, norm: jax.Array) -> jax.Array:
    """Return which eigenvalues are negative or within the rounding error of a matrix of `norm`."""
    return values <= RANK_EPS_MULTIPLE * jnp.finfo(values.dtype).eps * norm


def is_well_resolved(values: jax.Array, norm: jax.Array) -> jax.Array:
    """Return which eigenvalues of a matrix of `norm` have three correct digits. NaN has none."""
    limits = jnp.finfo(values.dtype)
    rounding_error = limits.eps * norm + limits.tiny / limits.eps
    return abs(values) / _RESOLUTION_FACTOR > RANK_EPS_MULTIPLE * rounding_error
