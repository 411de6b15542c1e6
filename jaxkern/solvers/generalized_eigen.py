"""The symmetric generalized eigenproblem, with a right-hand matrix that may be singular."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.linalg import LinearOperator, as_symmetric_operator, multiply_matrix
from jaxkern.solvers.numerics import RANK_EPS_MULTIPLE, is_well_resolved
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.custom_derivatives import reject_derivatives
from jaxkern.support.float64_fallback import add_float64_fallback, check_resolved
from jaxkern.support.iterative_solver import apply_if
from jaxkern.support.typing import Array, ArrayLike
from jaxkern.support.validation import as_array


@convert_explicit_axes
@reject_derivatives
def generalized_eigh(
    a: LinearOperator | ArrayLike, b: LinearOperator | ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Solve a v = value b v, for a symmetric `a` and a positive semi-definite `b`.

    A singular `b` is handled as by Fix and Heiberger (1972). Operators are converted to dense
    arrays. It works under `jit` and `vmap`, and is not differentiable.

    Parameters
    ----------
    a, b : LinearOperator or array of shape (n, n)
        The matrix pencil.

    Returns
    -------
    values : array of shape (n,)
        The eigenvalues, in descending order. A direction in the null space of `b` alone has the
        value inf or -inf. Directions in the null space of both matrices come last, as zeros.
    vectors : array of shape (n, n)
        The eigenvectors, as columns. They satisfy ``v' b v = 1`` for a finite value and
        ``|v' a v| = 1`` for an infinite value, and are zero for the common null space.
    """
    a = a if isinstance(a, LinearOperator) else as_array(a, "a")
    b = b if isinstance(b, LinearOperator) else as_array(b, "b")
    # The rounding errors of float32 entries must not count as rank in a float64 retry.
    is_float32 = any(jnp.issubdtype(m.dtype, jnp.floating) and m.dtype.itemsize < 8 for m in (a, b))
    return _validate_and_solve(a, b, float(np.finfo(np.float32).eps) if is_float32 else 0.0)


@add_float64_fallback("a", "b")
def _validate_and_solve(
    a: LinearOperator | Array, b: LinearOperator | Array, input_eps: float
) -> tuple[jax.Array, jax.Array]:
    a, b = as_symmetric_operator(a, "a").to_array(), as_symmetric_operator(b, "b").to_array()
    if a.shape != b.shape:
        raise ValueError(f"a and b must have the same shape, got {a.shape} and {b.shape}.")
    values, vectors, is_resolved = _solve_pencil(a, b, input_eps)
    check_resolved(is_resolved)
    return values, vectors


@jit(compiler_options=UNOPTIMIZED)
def _solve_pencil(a: jax.Array, b: jax.Array, input_eps: float) -> tuple[jax.Array, ...]:
    """Return the eigenvalues, the eigenvectors, and whether the dtype resolves them."""
    a, b = a.astype(jnp.result_type(a, b)), b.astype(jnp.result_type(a, b))
    rank_tol = RANK_EPS_MULTIPLE * jnp.maximum(jnp.finfo(a.dtype).eps, input_eps)
    # Scaling b to a unit diagonal makes its numerical rank independent of the variables' units.
    diagonal = jnp.diagonal(b)
    scales = jnp.where(diagonal > 0, diagonal, 1) ** -0.5
    b_values, basis = jnp.linalg.eigh(scales[:, None] * b * scales)
    basis = scales[:, None] * basis
    a = multiply_matrix(basis.T, multiply_matrix(a, basis))
    is_null = b_values <= rank_tol * b_values[-1]

    null_values, null_vectors = apply_if(
        is_null.any(),
        lambda _: _decompose_leading_block(a, is_null),
        (jnp.zeros_like(b_values), jnp.zeros_like(a)),
    )
    is_infinite = is_null & (abs(null_values) > rank_tol * jnp.linalg.norm(a))
    inverses = jnp.where(is_infinite, 1 / null_values, 0)
    # The transform whitens b, and makes the finite eigenvectors a-orthogonal to its null space.
    whitening = jnp.where(is_null, 0, abs(b_values) ** -0.5)
    projection = multiply_matrix(null_vectors * inverses, multiply_matrix(null_vectors.T, a))
    transform = (jnp.eye(len(a), dtype=a.dtype) - projection) * whitening
    reduced = multiply_matrix(transform.T, multiply_matrix(a, transform))
    finite_values, rotation = _decompose_leading_block(reduced[::-1, ::-1], ~is_null[::-1])

    infinite_values = jnp.where(is_infinite, null_values * np.inf, 0)
    values = jnp.where(is_null, infinite_values, finite_values[::-1])
    finite_vectors = multiply_matrix(transform, rotation[::-1, ::-1])
    vectors = jnp.where(is_null, null_vectors * abs(inverses) ** 0.5, finite_vectors)
    order = jnp.lexsort((-values, is_null & ~is_infinite))
    is_resolved = is_well_resolved(b_values, b_values[-1])
    is_resolved &= is_well_resolved(values, abs(values).max())
    return values[order], multiply_matrix(basis, vectors[:, order]), is_resolved.all()


def _decompose_leading_block(matrix: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return an `eigh` whose leading eigenpairs are those of the leading block in `mask`."""
    block = jnp.where(mask[:, None] & mask, matrix, 0)
    norm = jnp.linalg.norm(block)
    upper_bound = jnp.where(norm > 0, 2 * norm, 1)
    values, vectors = jnp.linalg.eigh(block + jnp.diag(jnp.where(mask, 0, upper_bound)))
    return values, vectors
