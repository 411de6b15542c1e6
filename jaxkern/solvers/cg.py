"""Preconditioned conjugate gradients, for many right-hand sides at once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.linalg import LinearOperator, as_symmetric_operator, multiply_matrix
from jaxkern.solvers.numerics import compute_column_norms
from jaxkern.support import convergence, devices, tracers, validation
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.convergence import ConvergenceInfo, SolverStatus, select_status
from jaxkern.support.float64_fallback import add_float64_fallback, check_resolved, is_float64_retry
from jaxkern.support.iterative_solver import Solver, run_solver
from jaxkern.support.memory import reshape_array
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Array, ArrayLike, Scalar

_MIN_RESIDUAL_REDUCTION = 0.5
"""The solve has stagnated if the true residual does not fall by this factor between two checks."""
_DEFAULT_TOLERANCES = 1e-4, 1e-8


@register_pickling
class LinearSolution(NamedTuple):
    """The result of `conjugate_gradient`.

    Attributes
    ----------
    x : array of shape (n,) or (n, n_columns)
        The solution, with the shape of `b`.
    record : ConvergenceInfo
        Its residual is the largest ``|b - A x| / |b|`` of any column, recomputed from `x`.
    """

    x: jax.Array
    record: ConvergenceInfo

    @property
    def stagnated(self) -> Array:
        """Whether rounding errors kept the residual above the tolerance."""
        return self.record.has_status(SolverStatus.ROUNDING_LIMITED)

    @property
    def is_indefinite(self) -> Array:
        """Whether a search direction showed that the matrix is not positive definite."""
        return self.record.has_status(SolverStatus.INDEFINITE)


@convert_explicit_axes
@add_float64_fallback("matrix", "preconditioner")
def conjugate_gradient(
    matrix: LinearOperator | ArrayLike,
    b: ArrayLike,
    *,
    preconditioner: LinearOperator | Array | None = None,
    tol: Scalar | None = None,
    max_iter: int = 1000,
    verbose: bool | None = None,
) -> LinearSolution:
    """Solve A x = b for a symmetric positive definite A.

    It works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    matrix : LinearOperator or array of shape (n, n)
        A. Only its products are used, so any pytree with `shape`, `dtype` and `@` is accepted.
    b : array of shape (n,) or (n, n_columns)
        The right-hand sides. All columns share each product with A.
    preconditioner : LinearOperator or array of shape (n, n), optional
        An approximation of the inverse of A, such as `LowRankApproximation.inverse` returns.
    tol : float, optional
        The relative residual to reach. The default is 1e-4 in float32 and 1e-8 in float64.
    max_iter : int, default=1000
        The maximum number of iterations. Each takes one product with A.
    verbose : bool, optional
        Whether to show a progress bar. By default, a slow solve shows one on a terminal.

    Returns
    -------
    LinearSolution
        The solution `x` and its convergence `record`.
    """
    operator = as_symmetric_operator(matrix, "matrix", matrix_free=True)
    b, (size, _), dtype = validation.as_array(b, "b"), operator.shape, operator.dtype
    if b.ndim not in (1, 2) or len(b) != size:
        raise ValueError(f"b must have shape ({size},) or ({size}, n_columns), got {b.shape}.")
    (b,) = validation.as_finite_arrays(dtype, b=b)
    columns = reshape_array(b, (size, b.size // size))
    solver = _CGSolver(
        operator=operator,
        preconditioner=preconditioner,
        tol=validation.validate_tolerance(tol, dtype, *_DEFAULT_TOLERANCES),
        max_iter=np.int32(validation.validate_positive_integer(max_iter, "max_iter")),
    )
    x, record = _solve_with_implicit_gradients(solver, columns, verbose)
    check_resolved(record.has_status(SolverStatus.CONVERGED, SolverStatus.MAX_ITER_REACHED))
    if is_float64_retry():
        # The caller receives x in float32, so the record must describe the rounded x.
        x = x.astype(np.float32).astype(dtype)
        residual = compute_relative_residual(operator @ x, columns)
        tol = validation.validate_tolerance(tol, np.dtype(np.float32), *_DEFAULT_TOLERANCES)
        failure = select_status(record.converged, SolverStatus.ROUNDING_LIMITED, record.status)
        record = ConvergenceInfo.from_flags(residual <= tol, record.iterations, residual, failure)
    return LinearSolution(reshape_array(x, b.shape), record)


def compute_relative_residual(product: jax.Array, b: jax.Array) -> jax.Array:
    """Return the largest ``|product - b| / |b|`` of any column. It has no derivative."""
    errors, norms = (compute_column_norms(lax.stop_gradient(v)) for v in (product - b, b))
    return jnp.where(errors == 0, 0, errors / norms).max()


class _State(NamedTuple):
    x: jax.Array
    residual: jax.Array
    direction: jax.Array
    rho: jax.Array
    """The inner product of each residual with its preconditioned form."""
    is_checking: jax.Array
    """Whether the next step computes the true residual instead of moving along `direction`."""
    checked_residual: jax.Array
    """The largest relative residual at the last check."""
    iterations: jax.Array
    is_indefinite: jax.Array
    done: jax.Array
    progress: Array


class _CGSolver(Solver[jax.Array, _State, LinearSolution]):
    """Iterates until the recursive residual is `tol` / 2, then checks the true one and restarts."""

    operator: LinearOperator
    preconditioner: LinearOperator | Array | None
    tol: Scalar
    max_iter: np.int32
    first_chunk_steps = 1

    def init(self, problem: jax.Array) -> _State:
        b, _ = _normalize_columns(problem)
        direction = self._apply_preconditioner(b)
        return _State(
            x=0 * b,
            residual=b,
            direction=direction,
            rho=(b * direction).sum(0),
            is_checking=jnp.bool(False),
            checked_residual=jnp.ones((), b.dtype),
            iterations=jnp.int32(0),
            is_indefinite=jnp.bool(False),
            done=jnp.bool(False),
            progress=jnp.zeros((), b.dtype),
        )

    def step(self, problem: jax.Array, state: _State, _: None) -> tuple[_State, None]:
        b, is_check = _normalize_columns(problem)[0], state.is_checking
        product = self.operator @ jnp.where(is_check, state.x, state.direction)
        curvature = (state.direction * product).sum(0)
        is_active = (jnp.linalg.norm(state.residual, axis=0) > self.tol / 2) & ~is_check
        is_indefinite = state.is_indefinite | (is_active & ~(curvature > 0)).any()
        step_size = jnp.where(is_active & (curvature > 0), state.rho / curvature, 0)
        residual = jnp.where(is_check, b - product, state.residual - step_size * product)

        preconditioned = self._apply_preconditioner(residual)
        rho = (residual * preconditioned).sum(0)
        max_norm, iterations = jnp.linalg.norm(residual, axis=0).max(), state.iterations + ~is_check
        must_terminate = is_indefinite | (iterations >= self.max_iter)
        has_stagnated = max_norm > _MIN_RESIDUAL_REDUCTION * state.checked_residual
        return _State(
            x=state.x + step_size * state.direction,
            residual=residual,
            direction=preconditioned + jnp.where(is_active, rho / state.rho, 0) * state.direction,
            rho=rho,
            is_checking=~is_check & (~(max_norm > self.tol / 2) | must_terminate),
            checked_residual=jnp.where(is_check, max_norm, state.checked_residual),
            iterations=iterations,
            is_indefinite=is_indefinite,
            done=is_check & (~(max_norm > self.tol) | has_stagnated | must_terminate),
            progress=convergence.compute_progress_fraction(1, max_norm, self.tol),
        ), None

    def finish(self, problem: jax.Array, state: _State) -> LinearSolution:
        residual, iterations = state.checked_residual, state.iterations
        failure = convergence.classify_failure(iterations >= self.max_iter)
        failure = select_status(state.is_indefinite, SolverStatus.INDEFINITE, failure)
        record = ConvergenceInfo.from_flags(residual <= self.tol, iterations, residual, failure)
        return LinearSolution(state.x * _normalize_columns(problem)[1], record)

    def _apply_preconditioner(self, v: jax.Array) -> jax.Array:
        return v if self.preconditioner is None else multiply_matrix(self.preconditioner, v)


def _solve_with_implicit_gradients(
    solver: _CGSolver, b: jax.Array, verbose: bool | None
) -> LinearSolution:
    def solve_system(_multiply: object, b: jax.Array) -> LinearSolution:
        device = devices.get_device(solver.operator)
        return run_solver(solver, b, device, "Conjugate gradients", verbose)

    if not tracers.contains_tracer((solver.operator, b)):
        return solve_system(None, b)
    multiply = functools.partial(multiply_matrix, solver.operator)
    return lax.custom_linear_solve(multiply, b, solve_system, symmetric=True, has_aux=True)


def _normalize_columns(b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the columns scaled to unit norm, so that no square overflows, and their norms."""
    norms = compute_column_norms(b)
    return b / jnp.where(norms > 0, norms, 1), norms
