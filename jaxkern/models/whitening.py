"""The basis in which the Gram matrix of the landmarks is the identity."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern.linalg import multiply_matrix
from jaxkern.solvers.numerics import is_negligible, is_well_resolved
from jaxkern.support.api_boundary import use_standard_promotion
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.custom_derivatives import reject_tangents
from jaxkern.support.typing import Array

# The maximum ratio of the largest entry to the median squared distance from the mean feature.
_MAX_CANCELLATION = 64


class Whitening(NamedTuple):
    """The eigenbasis of a matrix, with tests of its rounding error."""

    basis: jax.Array
    """Each eigenvector divided by the root of its eigenvalue, or zero if it was dropped."""
    vectors: jax.Array
    """All eigenvectors. `basis @ vectors.T` is the inverse square root."""
    norm: jax.Array
    is_well_conditioned: jax.Array
    """Whether every eigenvalue is accurate to three digits."""
    is_well_scaled: jax.Array
    """Whether the entries are not dominated by an offset or by a few outlying points."""


@jit(static_argnames="flip_negatives", compiler_options=UNOPTIMIZED)
def compute_whitening(matrix: jax.Array, is_used: Array, flip_negatives: bool = False) -> Whitening:
    """Return the eigenbasis of the rows and columns in `is_used`.

    Negative eigenvalues are dropped, or with `flip_negatives` replaced by their magnitudes.
    """
    matrix, count = jnp.where(is_used[:, None] & is_used, matrix, 0), is_used.sum()
    basis, vectors, values = _decompose_matrix(matrix, flip_negatives)
    norm, diagonal, means = abs(values).max(), jnp.diagonal(matrix), matrix.sum(1) / count
    squared_distances = abs(diagonal - 2 * means + means.sum() / count)
    is_distinct = is_used & (_MAX_CANCELLATION * squared_distances > abs(diagonal).max())
    return Whitening(
        basis=jnp.where(is_used[:, None], basis, 0),
        vectors=jnp.where(is_used[:, None], vectors, 0),
        norm=norm,
        is_well_conditioned=is_well_resolved(values, norm).sum() >= count,
        is_well_scaled=(2 * is_distinct.sum() >= count) & is_well_resolved(norm, norm),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _decompose_matrix(matrix: jax.Array, flip_negatives: bool) -> tuple[jax.Array, ...]:
    values, vectors = jnp.linalg.eigh(matrix)
    return vectors * _compute_inverse_roots(values, flip_negatives), vectors, values


@_decompose_matrix.defjvp
@use_standard_promotion
def _differentiate_decomposition(
    flip_negatives: bool, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    """Differentiate the inverse square root at fixed eigenvectors, which ties make unstable."""
    (matrix,) = reject_tangents(primals, "A fit on whitened landmarks is not differentiable twice.")
    basis, vectors, values = _decompose_matrix(matrix, flip_negatives)
    roots, gaps = _compute_inverse_roots(values, flip_negatives), values[:, None] - values
    products, sums = roots[:, None] * roots, roots[:, None] + roots
    # The first form does not cancel for close eigenvalues.
    divided_differences = jnp.where(
        (products > 0) & ((values > 0)[:, None] == (values > 0)),
        -jnp.sign(values) * products * (products / sums),
        jnp.where(sums > 0, (roots[:, None] - roots) / gaps, 0),
    )
    tangent = (tangents[0] + tangents[0].T) / 2
    rotated = multiply_matrix(vectors.T, multiply_matrix(tangent, vectors))
    basis_tangent = multiply_matrix(vectors, divided_differences * rotated)
    return (basis, vectors, values), (basis_tangent, jnp.zeros_like(vectors), jnp.diagonal(rotated))


def _compute_inverse_roots(values: jax.Array, flip_negatives: bool) -> jax.Array:
    is_dropped = is_negligible(abs(values) if flip_negatives else values, abs(values).max())
    return jnp.where(is_dropped, 0, abs(values) ** -0.5)
