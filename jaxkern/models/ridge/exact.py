"""Exact ridge regression, by Cholesky or by preconditioned conjugate gradients.

Both solve (S K S + alpha I) z = S y for S = diag(sqrt(weights)), and return the coefficients S z.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve

from jaxkern.kernels import safe_sqrt
from jaxkern.linalg import LinearOperator, ScaledOperator, ShiftedOperator, multiply_matrix
from jaxkern.solvers import LinearSolution, conjugate_gradient, pivoted_cholesky
from jaxkern.solvers.cg import compute_relative_residual
from jaxkern.solvers.cholesky import compute_cholesky
from jaxkern.solvers.numerics import is_negligible
from jaxkern.support.compilation import jit
from jaxkern.support.convergence import ConvergenceInfo, SolverStatus
from jaxkern.support.custom_derivatives import stop_gradients
from jaxkern.support.host_computation import compute_on_host
from jaxkern.support.iterative_solver import apply_if
from jaxkern.support.sharding import transfer_to_device
from jaxkern.support.tracers import contains_tracer, is_eager
from jaxkern.support.typing import Array, Scalar

# The preconditioner's rank is this multiple of sqrt(n), which costs about as much as ten products.
_RANK_PER_SQRT_ROWS = 12
_MAX_PRECONDITIONER_ENTRIES = 2**27

Solve: TypeAlias = Callable[[jax.Array], LinearSolution]
"""Maps a matrix of targets to their coefficients, for fixed weights and a fixed penalty."""


class SolverOptions(NamedTuple):
    """The options that the ridge solvers share. See `fit_kernel_ridge`."""

    key: int | jax.Array
    tol: Scalar
    max_iter: int
    verbose: bool | None


def prepare_cholesky(
    matrix: LinearOperator, options: SolverOptions, weights: Array, alpha: Array
) -> Solve:
    """Return a solve by Cholesky, which gives the least-squares solution if that fails.

    Each solve factors the system, because copying a factor between executables is as slow.
    """
    array = matrix.to_array()

    def solve_targets(y: jax.Array) -> LinearSolution:
        arguments = array, weights, y, alpha, options.tol
        if is_eager(arguments):
            # The least-squares branch is slow to compile, and rarely needed.
            solution, has_failed = _solve_by_cholesky(*arguments, has_fallback=False)
            if not has_failed:
                return solution
        return _solve_by_cholesky(*arguments, has_fallback=True)[0]

    return solve_targets


@jit(static_argnames="has_fallback")
def _solve_by_cholesky(
    matrix: jax.Array, weights: Array, y: jax.Array, alpha: Array, tol: Scalar, has_fallback: bool
) -> tuple[LinearSolution, jax.Array]:
    """Return the solution, and whether the factorization failed."""
    diagonal, roots = jnp.diagonal(matrix)[:, None], safe_sqrt(jnp.asarray(weights))[:, None]
    ridges = jnp.where(weights[:, None] > 0, alpha, lax.stop_gradient(abs(diagonal).max()))

    shifts = jnp.where(jnp.eye(len(matrix), dtype=bool), ridges, 0)
    system = lax.stop_gradient(roots * matrix * roots.T + shifts)

    def multiply_system(z: jax.Array) -> jax.Array:
        # Not reading `system` lets the factorization overwrite it.
        return roots * multiply_matrix(matrix, roots * z) + ridges * z

    factor = compute_cholesky(system)
    pivots = jnp.diagonal(factor)[:, None] ** 2
    is_singular = is_negligible(pivots, roots * diagonal * roots + ridges)
    has_failed = (is_singular | ~jnp.isfinite(pivots)).any()

    def solve_system(_: object, rhs: jax.Array) -> jax.Array:
        z = cho_solve((factor, True), rhs)
        if not has_fallback:
            return z
        return apply_if(has_failed, lambda _: _solve_least_squares(system, rhs), z)

    z = lax.custom_linear_solve(multiply_system, roots * y, solve_system, symmetric=True)
    residual = compute_relative_residual(multiply_system(z), roots * y)
    failure = SolverStatus.ROUNDING_LIMITED
    record = ConvergenceInfo.from_flags(residual <= tol, jnp.int32(0), residual, failure)
    return LinearSolution(roots * z, record), has_failed


def _solve_least_squares(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(matrix)
    inverses = jnp.where(is_negligible(abs(values), abs(values).max()), 0, 1 / values)
    return multiply_matrix(vectors, inverses[:, None] * multiply_matrix(vectors.T, rhs))


def prepare_conjugate_gradient(
    matrix: LinearOperator, options: SolverOptions, weights: Array, alpha: Array
) -> Solve:
    """Build a pivoted Cholesky preconditioner of the system."""
    size = len(weights)
    rank = min(
        size, int(_RANK_PER_SQRT_ROWS * size**0.5), max(_MAX_PRECONDITIONER_ENTRIES // size, 1)
    )
    is_traced = contains_tracer(weights)
    roots = safe_sqrt(jnp.asarray(weights)) if is_traced else transfer_to_device(np.sqrt(weights))
    scaled = ScaledOperator(matrix, roots)
    approximation = pivoted_cholesky(stop_gradients(scaled), rank, key=options.key)
    preconditioner = approximation.inverse(stop_gradients(alpha))

    def solve_targets(y: jax.Array) -> LinearSolution:
        solution = conjugate_gradient(
            ShiftedOperator(scaled, alpha),
            compute_on_host(_scale_rows, y, roots),
            preconditioner=preconditioner,
            tol=options.tol,
            max_iter=options.max_iter,
            verbose=options.verbose,
        )
        return LinearSolution(compute_on_host(_scale_rows, solution.x, roots), solution.record)

    return solve_targets


def _scale_rows(matrix: Array, scales: Array) -> Array:
    return scales[:, None] * matrix
