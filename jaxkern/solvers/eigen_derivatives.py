"""Implicit derivatives of symmetric eigenpairs, obtained by differentiating A v = value v.

Eigenvectors of equal eigenvalues are assumed not to rotate into each other. Repeated eigenvalues,
such as the zeros of a low-rank matrix, therefore leave the other eigenpairs differentiable.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.linalg import LinearOperator, WrappedOperator, differentiate_product, multiply_matrix
from jaxkern.solvers.cg import conjugate_gradient
from jaxkern.solvers.numerics import RANK_EPS_MULTIPLE, compute_column_norms, is_negligible
from jaxkern.support.api_boundary import use_standard_promotion

_MAX_RESIDUAL = 0.02
"""A larger relative residual means that the eigenvalue equals one that was not computed."""

_Pairs = tuple[jax.Array, jax.Array]
_JVP = tuple[_Pairs, _Pairs]
_Arguments = tuple[LinearOperator, jax.Array, jax.Array, jax.Array]


@jax.custom_jvp
def compute_eigh(matrix: jax.Array) -> _Pairs:
    """Return `jax.numpy.linalg.eigh`, with a derivative that is finite for repeated eigenvalues."""
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


@compute_eigh.defjvp
@use_standard_promotion
def _differentiate_eigh(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> _JVP:
    (values, vectors), (tangent,) = compute_eigh(*primals), tangents
    product = multiply_matrix((tangent + tangent.T) / 2, vectors)
    return (values, vectors), _project_tangent(values, vectors, product, abs(values).max())


@jax.custom_jvp
def attach_eigenpair_derivatives(
    operator: LinearOperator, values: jax.Array, vectors: jax.Array, norm: jax.Array
) -> _Pairs:
    """Return the top eigenpairs of `operator` unchanged, with derivatives in `operator`."""
    return values, vectors


@attach_eigenpair_derivatives.defjvp
@use_standard_promotion
def _differentiate_top_pairs(primals: _Arguments, tangents: _Arguments) -> _JVP:
    (operator, _, _, norm), (values, vectors) = primals, attach_eigenpair_derivatives(*primals)
    norm = lax.stop_gradient(jnp.maximum(norm, abs(values).max()))
    product = differentiate_product(operator, tangents[0], vectors)
    value_tangents, rotation = _project_tangent(values, vectors, product, norm)
    # The margin keeps the system definite for the zero eigenvalues of a low-rank matrix.
    margin = RANK_EPS_MULTIPLE * jnp.finfo(norm.dtype).eps * norm
    shifts = values + jnp.where(is_negligible(abs(values), norm), 2 * margin, 0)
    system = _DeflatedSystem(operator, shifts, vectors, norm)

    def solve_system(multiply: Callable[[jax.Array], jax.Array], b: jax.Array) -> jax.Array:
        x = conjugate_gradient(system, b).x
        residuals = compute_column_norms(multiply(x) - b)
        return jnp.where(residuals <= _MAX_RESIDUAL * compute_column_norms(b), x, np.nan)

    b = system.deflate_columns(product)
    complement = lax.custom_linear_solve(lambda v: system @ v, b, solve_system, symmetric=True)
    return (values, vectors), (value_tangents, rotation + complement)


def _project_tangent(
    values: jax.Array, vectors: jax.Array, product: jax.Array, norm: jax.Array
) -> _Pairs:
    """Return the tangents of `values`, and of `vectors` within their span, for `product` = dA V."""
    couplings, gaps = multiply_matrix(vectors.T, product), values - values[:, None]
    is_tied = is_negligible(abs(gaps), norm)
    inverse_gaps = jnp.where(is_tied, 0, 1 / jnp.where(is_tied, 1, gaps))
    return jnp.diagonal(couplings), multiply_matrix(vectors, inverse_gaps * couplings)


class _DeflatedSystem(WrappedOperator):
    """For column i, `shifts[i]` I - A outside the span of `vectors`, and `norm` I inside it."""

    shifts: jax.Array
    vectors: jax.Array
    norm: jax.Array

    def __matmul__(self, v: jax.Array) -> jax.Array:
        deflated = self.deflate_columns(v)
        product = self.shifts * deflated - self.operator @ deflated
        return self.deflate_columns(product) + self.norm * (v - deflated)

    def deflate_columns(self, v: jax.Array) -> jax.Array:
        """Return the component of each column that is orthogonal to `vectors`."""
        return v - multiply_matrix(self.vectors, multiply_matrix(self.vectors.T, v))
