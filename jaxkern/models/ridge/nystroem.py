"""Ridge regression in the span of landmarks, as in Falkon (Rudi, Carratino and Rosasco, 2017).

Conjugate gradients solve the normal equations, in a basis where a sample of the rows makes them
nearly the identity. Each step of iterative refinement starts from the prediction errors. Those are
small and of both signs, so their sums retain the precision that float32 would lose on the targets.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxkern.linalg import (
    DenseOperator,
    LinearOperator,
    WrappedOperator,
    compute_scatter_matrix,
    multiply_matrix,
    multiply_transposed,
)
from jaxkern.models.landmarks import Landmarks, shuffle_indices
from jaxkern.models.ridge.exact import Solve, SolverOptions
from jaxkern.models.whitening import Whitening
from jaxkern.solvers import LinearSolution, conjugate_gradient
from jaxkern.solvers.numerics import RANK_EPS_MULTIPLE, compute_column_norms
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.convergence import ConvergenceInfo, SolverStatus, classify_failure
from jaxkern.support.custom_derivatives import stop_gradients
from jaxkern.support.float64_fallback import check_resolved, combine_flags
from jaxkern.support.host_computation import add_arrays, compute_on_host
from jaxkern.support.indexing import take_rows
from jaxkern.support.tracers import (
    convert_concrete_to_numpy,
    get_array_namespace,
    is_concretely_true,
)
from jaxkern.support.typing import Array
from jaxkern.support.validation import as_key

_ROWS_PER_LANDMARK = 16
_MAX_REFINEMENT_STEPS = 4
# The smallest relative tolerance of one refinement step, by the item size of the dtype.
_MIN_STEP_TOLERANCE = {4: 0.02, 8: 1e-5}
# A dropped direction matters if its eigenvalue on all points may be this multiple of alpha.
_MAX_DROPPED_RATIO = 10


class _NormalOperator(WrappedOperator):
    """The matrix B' F' W F B + P of the normal equations, whose solution v gives coefficients B v.

    B is `basis`, F is `features`, W is diag(`weights`), and P is the wrapped penalty `operator`.
    """

    basis: jax.Array
    features: LinearOperator
    weights: Array

    def __matmul__(self, v: jax.Array) -> jax.Array:
        return -self.compute_residual(v, 0)[0]

    def compute_residual(self, v: Array, y: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """Return the right-hand side for `y` minus the matrix times `v`, and its column norms."""
        predictions = self.features @ multiply_matrix(self.basis, v)
        errors = compute_on_host(_compute_weighted_errors, predictions, y, self.weights)
        sums = multiply_transposed(self.features, errors)
        return _project_sums(self.basis, self.operator, sums, v)


def _compute_weighted_errors(predictions: Array, y: Array | int, weights: Array) -> Array:
    return weights[:, None] * (y - predictions)


@jit(compiler_options=UNOPTIMIZED)
def _project_sums(
    basis: jax.Array, penalty: LinearOperator, sums: jax.Array, v: Array
) -> tuple[jax.Array, jax.Array]:
    residual = multiply_matrix(sums.T, basis).T - multiply_matrix(penalty, v)
    return residual, compute_column_norms(stop_gradients(residual))


def prepare_nystroem(
    landmarks: Landmarks,
    whitening: Whitening,
    is_resolved: Array,
    features: LinearOperator,
    options: SolverOptions,
    weights: Array,
    alpha: Array,
) -> Solve:
    """Precondition the normal equations. The second and third argument are `compute_whitening`."""
    if features.dtype == np.float32:
        is_resolved = is_resolved & _is_truncation_negligible(landmarks, whitening, weights, alpha)
        check_resolved(is_resolved)
    basis, sample, sample_weights = whitening.basis, features, weights
    sample_size = _ROWS_PER_LANDMARK * len(basis)
    uses_all_rows = isinstance(features, DenseOperator) or len(weights) <= sample_size
    if not uses_all_rows:
        rows = shuffle_indices(weights, as_key(options.key))[:sample_size]
        sample, sample_weights = features.take_submatrix(rows, None), take_rows(weights, rows)
        sample_weights = sample_weights * (weights.sum() / sample_weights.sum())
    origin, labels = np.zeros((1, len(basis)), basis.dtype), np.zeros(sample.shape[0], np.int32)
    scatter = compute_scatter_matrix(sample, sample_weights, origin, labels, basis)
    basis, penalty = _precondition_basis(scatter, basis, alpha)
    normal = _NormalOperator(DenseOperator(penalty), basis, features, weights)
    return functools.partial(_solve_normal_equations, normal, uses_all_rows, is_resolved, options)


def _solve_normal_equations(
    normal: _NormalOperator,
    is_near_identity: bool,
    is_resolved: Array,
    options: SolverOptions,
    y: jax.Array,
) -> LinearSolution:
    """Return the coefficients of the landmarks. Only an eager call stops refining early."""
    v: Array = np.zeros((len(normal.basis), y.shape[1]), y.dtype)
    residual, rhs_norms = normal.compute_residual(v, y)
    norms, iterations = rhs_norms, np.zeros((), np.int32)
    reached_max_iter: Array = np.asarray(False)
    if is_near_identity:
        v = residual
        residual, norms = normal.compute_residual(v, y)
    error = _compute_max_ratio(norms, rhs_norms)
    for _ in range(_MAX_REFINEMENT_STEPS):
        if is_concretely_true(reached_max_iter | ~(error > options.tol)):
            break
        xp, min_tol = get_array_namespace(error, options.tol), _MIN_STEP_TOLERANCE[y.dtype.itemsize]
        step_tol = xp.clip(options.tol / error, min_tol, 0.5)
        correction, record = conjugate_gradient(
            normal, residual, tol=step_tol, max_iter=options.max_iter, verbose=options.verbose
        )
        v = add_arrays(v, correction)
        iterations = iterations + convert_concrete_to_numpy(record.iterations)
        reached_max_iter = record.has_status(SolverStatus.MAX_ITER_REACHED)
        residual, norms = normal.compute_residual(v, y)
        error = _compute_max_ratio(norms, rhs_norms)
    converged = combine_flags(error <= options.tol, is_resolved)
    failure = classify_failure(reached_max_iter)
    record = ConvergenceInfo.from_flags(converged, iterations, error, failure)
    return LinearSolution(multiply_matrix(normal.basis, v), jax.device_put(record))


def _compute_max_ratio(norms: Array, rhs_norms: Array) -> Array:
    norms, rhs_norms = convert_concrete_to_numpy((norms, rhs_norms))
    with np.errstate(all="ignore"):
        return (norms / (rhs_norms + ~(rhs_norms > 0))).max()


def _is_truncation_negligible(
    landmarks: Landmarks, whitening: Whitening, weights: Array, alpha: Array
) -> Array:
    """Return whether no direction that the float32 basis drops would affect the fit."""
    norm, drops_none = convert_concrete_to_numpy((whitening.norm, whitening.is_well_conditioned))
    norm = norm * weights.sum() / landmarks.is_used.sum()
    max_dropped = RANK_EPS_MULTIPLE * np.finfo(np.float32).eps * norm.astype(np.float32)
    return drops_none | ~(_MAX_DROPPED_RATIO * alpha <= max_dropped)


@jit(compiler_options=UNOPTIMIZED)
def _precondition_basis(
    scatter: jax.Array, basis: jax.Array, alpha: Array
) -> tuple[jax.Array, jax.Array]:
    """Return the basis in which `scatter` plus the penalty is the identity, and that penalty."""
    ridges = jnp.where(basis.any(0), alpha, 1)
    rounding_errors = RANK_EPS_MULTIPLE * jnp.finfo(basis.dtype).eps * jnp.diagonal(scatter)
    factor = jnp.linalg.cholesky(scatter + jnp.diag(ridges + rounding_errors))
    inverse = solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True)
    return multiply_matrix(basis, inverse.T), multiply_matrix(inverse * ridges, inverse.T)
