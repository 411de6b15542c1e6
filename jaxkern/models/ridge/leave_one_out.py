"""The leave-one-out residuals of kernel ridge regression, in closed form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve

from jaxkern.kernels import safe_sqrt
from jaxkern.linalg import multiply_matrix
from jaxkern.models.training_set import KernelOrMatrix, TrainingSet
from jaxkern.solvers.cholesky import compute_cholesky
from jaxkern.support.api_boundary import convert_explicit_axes, use_standard_promotion
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.custom_derivatives import attach_derivatives
from jaxkern.support.float64_fallback import add_float64_fallback, check_resolved, mask_unresolved
from jaxkern.support.memory import reshape_array
from jaxkern.support.tracers import contains_tracer, convert_concrete_to_numpy
from jaxkern.support.typing import Array, ArrayLike, PyTree
from jaxkern.support.validation import as_array, check_condition

# The peak number of n x n matrices in a decomposition.
_WORKSPACE_MATRIX_COUNT = 7
_MAX_RELATIVE_ERROR = 1e-3


@convert_explicit_axes
@add_float64_fallback("x")
def leave_one_out(
    kernel: KernelOrMatrix,
    x: PyTree,
    y: ArrayLike,
    alphas: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
) -> jax.Array:
    """Compute each target minus its prediction by a ridge fit to all other points.

    The residual of point i is `(G^-1 y)_i / (G^-1)_ii`, where `G = K + alpha diag(1 / w)`. The Gram
    matrix K is stored.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        Any kernel from `jaxkern.kernels`.
    x : array of shape (n_samples, ...), or a pytree of such arrays
        The training points. With "precomputed", their (n_samples, n_samples) Gram matrix.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        The targets.
    alphas : float or array of shape (n_alphas,)
        Positive penalties. A vector shares one eigendecomposition, and a scalar needs only a
        Cholesky factorization.
    sample_weight : array of shape (n_samples,), optional
        Non-negative weights. A point with zero weight has a residual of zero.

    Returns
    -------
    array of shape alphas.shape + y.shape
        The residuals. A traced call returns NaN for an alpha that float32 cannot resolve, where an
        eager call is repeated in float64.

    Raises
    ------
    TooLargeError
        If the decomposition does not fit in memory.
    """
    training = TrainingSet.from_inputs(kernel, x, sample_weight)
    targets, shape = training.validate_targets(y)
    path = convert_concrete_to_numpy(as_array(alphas, "alphas"))
    check_condition(
        path.ndim <= 1 and path.size > 0 and ((path > 0) & (path < np.inf)).all(),
        lambda: f"alphas must be a positive number or a vector of them, got {alphas!r}.",
    )
    residuals, errors = compute_residuals(training, targets, path.astype(training.dtype))
    check_resolved(convert_concrete_to_numpy(errors) <= _MAX_RELATIVE_ERROR)
    if contains_tracer(errors) and training.dtype == np.float32:
        residuals = mask_unresolved(residuals, errors[..., None, None])
    return reshape_array(residuals, (*path.shape, *shape))


class AlphaSelection(NamedTuple):
    """The best penalty, and the weighted mean squared leave-one-out error of each candidate."""

    alpha: float
    errors: np.ndarray


def select_alpha(
    kernel: KernelOrMatrix,
    x: PyTree,
    y: ArrayLike,
    alphas: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
) -> AlphaSelection:
    """Select the penalty with the smallest `leave_one_out` error. It requires an eager call."""
    path = np.atleast_1d(np.asarray(alphas))
    residuals = np.asarray(leave_one_out(kernel, x, y, path, sample_weight=sample_weight))
    squared_errors = (residuals**2).reshape(*residuals.shape[:2], -1).mean(2)
    weights = None if sample_weight is None else np.asarray(sample_weight)
    errors = np.average(squared_errors, 1, weights)
    return AlphaSelection(path[errors.argmin()], errors)


def compute_residuals(
    training: TrainingSet, y: jax.Array, alphas: Array
) -> tuple[jax.Array, jax.Array]:
    """Return the residuals of a matrix of targets, and each alpha's relative rounding error."""
    training.check_memory(
        _WORKSPACE_MATRIX_COUNT * training.size**2,
        f"Leave-one-out on {training.size:,} points",
        "Cross-validate a fit on landmarks, or subsample the points.",
    )
    return _compute_dense_residuals(training.matrix.to_array(), training.weights, y, alphas)


@jit(compiler_options=UNOPTIMIZED)
def _compute_dense_residuals(
    matrix: jax.Array, weights: jax.Array, y: jax.Array, alphas: jax.Array
) -> tuple[jax.Array, jax.Array]:
    roots = safe_sqrt(weights)[:, None]
    system, rhs = roots * matrix * roots.T, roots * y
    # The derivative of an eigendecomposition is NaN where eigenvalues repeat.
    solve_each = use_standard_promotion(jax.vmap(_solve_one_alpha, (None, None, 0)))
    solve = attach_derivatives(solve_each, _solve_alpha_path) if alphas.ndim else _solve_one_alpha
    solutions, diagonal, inverse_norms = solve(system, rhs, alphas)
    quotients = solutions / diagonal[..., None] / jnp.where(roots > 0, roots, 1)
    residuals = jnp.where(roots > 0, quotients, 0)
    errors = jnp.finfo(y.dtype).eps * abs(system).sum(1).max() * inverse_norms
    errors = jnp.where(jnp.isfinite(residuals).all((-2, -1)), errors, np.inf)
    return residuals, lax.stop_gradient(errors)


def _solve_one_alpha(system: jax.Array, rhs: jax.Array, alpha: Array) -> tuple[jax.Array, ...]:
    """Return G^-1 rhs, the diagonal of G^-1 and a bound on its norm, for G = system + alpha I."""
    identity = jnp.eye(len(system), dtype=system.dtype)
    inverse = cho_solve((compute_cholesky(system + alpha * identity), True), identity)
    norm = jnp.minimum(abs(inverse).sum(1).max(), 1 / alpha)
    return multiply_matrix(inverse, rhs), jnp.diagonal(inverse), norm


def _solve_alpha_path(system: jax.Array, rhs: jax.Array, path: jax.Array) -> tuple[jax.Array, ...]:
    """Return `_solve_one_alpha` for each alpha in `path`, from one eigendecomposition."""
    values, vectors = jnp.linalg.eigh(system)
    inverses = 1 / (values + path[:, None])
    solutions = multiply_matrix(vectors, inverses[..., None] * multiply_matrix(vectors.T, rhs))
    return solutions, multiply_matrix(inverses, (vectors * vectors).T), abs(inverses).max(1)
