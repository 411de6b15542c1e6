"""The top eigenpairs of a symmetric operator, by block Lanczos with a thick restart.

Each step extends the basis by the residuals of the leading Ritz vectors, and drops the trailing
Ritz vectors. The columns of a block share one pass over the operator, so few passes are needed.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.linalg import LinearOperator, as_symmetric_operator, multiply_matrix
from jaxkern.solvers.eigen_derivatives import attach_eigenpair_derivatives, compute_eigh
from jaxkern.solvers.numerics import is_well_resolved
from jaxkern.support import convergence, devices, float64_fallback, tracers, validation
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import LIGHTLY_OPTIMIZED, UNOPTIMIZED
from jaxkern.support.convergence import ConvergenceInfo, SolverStatus
from jaxkern.support.custom_derivatives import stop_gradients
from jaxkern.support.iterative_solver import Solver, prefetch_solver, run_solver
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Array, ArrayLike, Scalar

_OVERSAMPLING_COLUMNS = 8
_BASIS_BLOCK_COUNT = 3
_MAX_STAGNANT_STEPS, _MIN_RESIDUAL_REDUCTION = 20, 0.9
"""The solve stops after this many consecutive steps that miss this reduction of the residual."""
_RESIDUAL_EPS_MULTIPLE = 16
"""Residual norms cannot fall below about this multiple of eps times the matrix norm."""


@register_pickling
class Eigenpairs(NamedTuple):
    """The result of `top_eigenpairs`.

    Attributes
    ----------
    values : array of shape (k,)
        The eigenvalues, in descending order.
    vectors : array of shape (n, k)
        The orthonormal eigenvectors, as columns.
    record : ConvergenceInfo
        Its residual is the largest ``|A v - value v| / max(|value|, rounding_error / tol)``.
    """

    values: jax.Array
    vectors: jax.Array
    record: ConvergenceInfo


@convert_explicit_axes
@float64_fallback.add_float64_fallback("matrix")
def top_eigenpairs(
    matrix: LinearOperator | ArrayLike,
    k: int,
    *,
    key: int | jax.Array = 0,
    tol: Scalar | None = None,
    max_iter: int = 300,
    norm: Scalar = 0.0,
    verbose: bool | None = None,
) -> Eigenpairs:
    """Compute the k largest eigenvalues of a symmetric matrix, and their eigenvectors.

    It stores about 20 k vectors of length n. It works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    matrix : LinearOperator or array of shape (n, n)
        Only its products are used, so any pytree with `shape`, `dtype` and `@` is accepted.
    k : int
        The number of eigenpairs, from 1 to n.
    key : int or JAX key, default=0
        The seed of the initial basis.
    tol : float, optional
        The relative residual to reach. The default is 1e-4 in float32 and 1e-8 in float64.
    max_iter : int, default=300
        The maximum number of block products with `matrix`.
    norm : float, default=0.0
        If products are differences of larger terms, as for a centered matrix, the norm of those
        terms. It sets the rounding error below which residuals are not required to fall.
    verbose : bool, optional
        Whether to show a progress bar. By default, a slow solve shows one on a terminal.

    Returns
    -------
    Eigenpairs
        The `values`, the `vectors` and the convergence `record`.
    """
    operator = as_symmetric_operator(matrix, "matrix", matrix_free=True)
    (size, _), dtype = operator.shape, operator.dtype
    k = validation.validate_positive_integer(k, "k", size)
    tol = validation.validate_tolerance(tol, dtype, 1e-4, 1e-8)
    norm = tracers.get_array_namespace(norm).asarray(norm, dtype)
    max_iter = validation.validate_positive_integer(max_iter, "max_iter")
    if should_use_dense_solver(size, k):
        pairs, spectral_norm = _decompose_dense(operator.to_array(), k)
    else:
        solver = _BlockLanczos(*stop_gradients((operator, tol, norm)), np.int32(max_iter), k)
        pairs, spectral_norm = _run_block_lanczos(solver, operator, key, verbose)
    if float64_fallback.is_float32_attempt() and not tracers.contains_tracer(pairs):
        float64_fallback.check_resolved(_is_resolved(pairs, spectral_norm, norm))
    return pairs


def should_use_dense_solver(size: int, k: int) -> bool:
    """Return whether the Lanczos basis would span so much of the space that `eigh` is faster."""
    return size <= 4 * _BASIS_BLOCK_COUNT * _get_block_width(k)


def compute_dense_eigenpairs(matrix: jax.Array, k: int) -> Eigenpairs:
    """Return the top `k` eigenpairs from a full eigendecomposition."""
    return _decompose_dense(matrix, k)[0]


@jit(static_argnames="k", compiler_options=UNOPTIMIZED)
def _decompose_dense(matrix: jax.Array, k: int) -> tuple[Eigenpairs, jax.Array]:
    """Return the top `k` eigenpairs and the spectral norm."""
    values, vectors = compute_eigh(matrix)
    is_finite, residual = jnp.isfinite(values).all(), jnp.zeros((), matrix.dtype)
    record = ConvergenceInfo.from_flags(is_finite, jnp.int32(0), residual, SolverStatus.NON_FINITE)
    return Eigenpairs(values[::-1][:k], vectors[:, ::-1][:, :k], record), abs(values).max()


def _is_resolved(pairs: Eigenpairs, spectral_norm: jax.Array, norm: Array) -> Array:
    values, spectral_norm = tracers.convert_concrete_to_numpy((pairs.values, spectral_norm))
    has_digits = is_well_resolved(values, np.maximum(spectral_norm, norm)).all()
    return has_digits & ~pairs.record.has_status(SolverStatus.ROUNDING_LIMITED)


_Problem = tuple[jax.Array, jax.Array]
"""A random orthonormal basis, and the matrix times it."""


class _State(NamedTuple):
    basis: jax.Array
    products: jax.Array
    """The matrix times `basis`."""
    values: jax.Array
    norm: jax.Array
    residual: jax.Array
    best_residual: jax.Array
    stagnant_steps: jax.Array
    iterations: jax.Array
    done: jax.Array
    progress: Array


class _BlockLanczos(Solver[_Problem, _State, tuple[Eigenpairs, jax.Array]]):
    """Maps an initial basis to the eigenpairs and the spectral norm."""

    operator: LinearOperator
    tol: Scalar
    min_norm: Scalar
    max_iter: np.int32
    k: int = eqx.field(static=True)
    first_chunk_steps = 1

    def init(self, problem: _Problem) -> _State:
        basis, products = problem
        zero = jnp.zeros((), basis.dtype)
        return _State(
            basis=basis,
            products=products,
            values=jnp.zeros(self.k, basis.dtype),
            norm=zero,
            residual=zero + np.inf,
            best_residual=zero + np.inf,
            stagnant_steps=jnp.int32(0),
            iterations=jnp.int32(1),
            done=jnp.bool(False),
            progress=zero,
        )

    def step(self, problem: _Problem, state: _State, _: None) -> tuple[_State, None]:
        width, k = _get_block_width(self.k), self.k
        values, rotation = jnp.linalg.eigh(multiply_matrix(state.basis.T, state.products))
        norm = jnp.maximum(abs(values).max(), self.min_norm)
        values, rotation = values[::-1], rotation[:, ::-1][:, :-width]
        basis, products = (multiply_matrix(a, rotation) for a in (state.basis, state.products))
        residuals = products[:, :width] - values[:width] * basis[:, :width]
        residual_norms = jnp.linalg.norm(residuals / jnp.where(norm > 0, norm, 1), axis=0) * norm

        rounding_error = _RESIDUAL_EPS_MULTIPLE * jnp.finfo(norm.dtype).eps * norm
        scales = jnp.maximum(abs(values[:k]), rounding_error / self.tol)
        residual = jnp.where(residual_norms[:k] == 0, 0, residual_norms[:k] / scales).max()
        has_improved = residual < _MIN_RESIDUAL_REDUCTION * state.best_residual
        stagnant_steps = jnp.where(has_improved, 0, state.stagnant_steps + 1)
        done = ~(residual > self.tol) | (stagnant_steps >= _MAX_STAGNANT_STEPS)
        done |= state.iterations >= self.max_iter

        def extend_basis() -> tuple[jax.Array, jax.Array]:
            # A random direction replaces a residual that consists only of rounding errors.
            # Rotating the rows of the initial basis compiles much faster than sampling.
            noise = jnp.roll(problem[0][:, :width], state.iterations, 0)
            is_significant = residual_norms > rounding_error / _RESIDUAL_EPS_MULTIPLE**2
            block = jnp.where(is_significant, residuals, noise)
            for _ in range(2):
                block -= multiply_matrix(basis, multiply_matrix(basis.T, block))
                block = jnp.linalg.qr(block).Q
            return block, self.operator @ block

        block, block_products = jax.lax.cond(done, lambda: (residuals, residuals), extend_basis)
        return _State(
            basis=jnp.hstack([basis, block]),
            products=jnp.hstack([products, block_products]),
            values=values[:k],
            norm=norm,
            residual=residual,
            best_residual=jnp.where(has_improved, residual, state.best_residual),
            stagnant_steps=stagnant_steps,
            iterations=state.iterations + ~done,
            done=done,
            progress=convergence.compute_progress_fraction(1, residual, self.tol),
        ), None

    def finish(self, problem: object, state: _State) -> tuple[Eigenpairs, jax.Array]:
        residual, iterations = state.residual, state.iterations
        failure = convergence.classify_failure(iterations >= self.max_iter)
        record = ConvergenceInfo.from_flags(residual <= self.tol, iterations, residual, failure)
        return Eigenpairs(state.values, state.basis[:, : self.k], record), state.norm


def _run_block_lanczos(
    solver: _BlockLanczos, operator: LinearOperator, key: int | jax.Array, verbose: bool | None
) -> tuple[Eigenpairs, jax.Array]:
    """Return the eigenpairs, differentiable in `operator`, and an estimate of its norm."""
    shape = operator.shape[0], _BASIS_BLOCK_COUNT * _get_block_width(solver.k)
    prefetch_solver(solver, (jax.ShapeDtypeStruct(shape, operator.dtype),) * 2)
    basis = _draw_orthonormal_basis(validation.as_key(key), shape, operator.dtype)
    problem, device = (basis, solver.operator @ basis), devices.get_device(operator)
    (values, vectors, record), norm = run_solver(solver, problem, device, "Eigenpairs", verbose)
    if tracers.contains_tracer(operator):
        values, vectors = attach_eigenpair_derivatives(operator, values, vectors, norm)
    return Eigenpairs(values, vectors, record), norm


def _get_block_width(k: int) -> int:
    return k + _OVERSAMPLING_COLUMNS + k // 8


@jit(static_argnames=("shape", "dtype"), compiler_options=LIGHTLY_OPTIMIZED)
def _draw_orthonormal_basis(key: jax.Array, shape: tuple[int, int], dtype: np.dtype) -> jax.Array:
    return jnp.linalg.qr(jax.random.uniform(key, shape, np.float32, -1, 1).astype(dtype)).Q
