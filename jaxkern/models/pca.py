"""Kernel principal component analysis (Schölkopf, Smola and Müller, 1998)."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import linalg
from jaxkern.models.kernel_expansion import KernelExpansion
from jaxkern.models.landmarks import Landmarks, Sampling
from jaxkern.models.standardization import standardize_training_set
from jaxkern.models.training_set import KernelOrMatrix, TrainingSet
from jaxkern.models.whitening import Whitening
from jaxkern.solvers import Eigenpairs, top_eigenpairs
from jaxkern.solvers.eigen import compute_dense_eigenpairs, should_use_dense_solver
from jaxkern.solvers.numerics import is_negligible, is_well_resolved
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.convergence import ConvergenceInfo
from jaxkern.support.float64_fallback import add_float64_fallback, check_resolved, combine_flags
from jaxkern.support.pickling import register_pickling
from jaxkern.support.sharding import replicate_array
from jaxkern.support.tracers import convert_concrete_to_numpy
from jaxkern.support.typing import Array, ArrayLike, PyTree
from jaxkern.support.validation import check_choice, validate_positive_integer, validate_tolerance

PCARoute = Literal["auto", "dense", "matrix_free"]

# Entries above this fraction of the largest are tied with it, so that rounding cannot flip a sign.
_SIGN_TIE_RATIO = 0.999
# Up to this size, a full eigendecomposition is as fast as Lanczos, and compiles much faster.
_MAX_DIRECT_ROWS = 256
# The peak memory of a full eigendecomposition in n x n matrices, and of block Lanczos in vectors.
_DENSE_MATRIX_COUNT, _LANCZOS_VECTORS_PER_COMPONENT = 7, 20


@register_pickling
class PCAModel(eqx.Module):
    """The directions of maximum variance in feature space, as returned by `fit_kernel_pca`.

    Attributes
    ----------
    expansion : KernelExpansion
        The function from points to components.
    eigenvalues : array of shape (n_components,)
        The eigenvalues of the centered Gram matrix, in decreasing order. Those that are negative or
        within rounding error of zero are set to zero.
    scores : array of shape (n_samples, n_components)
        The components of the training points. The largest entry of each column is positive.
    record : ConvergenceInfo
        The outcome of the eigensolver.
    is_resolved : bool scalar array
        Whether every eigenvalue is well above the rounding error of the uncentered matrix.
    """

    expansion: KernelExpansion
    eigenvalues: jax.Array
    scores: jax.Array
    record: ConvergenceInfo
    is_resolved: Array

    def transform(self, x: PyTree) -> jax.Array:
        """Project points onto the components.

        Parameters
        ----------
        x : array of shape (n_samples, ...), or a pytree of such arrays
            The points. For a precomputed kernel, their kernel values at the training points.

        Returns
        -------
        array of shape (n_samples, n_components)
            The projections.
        """
        return self.expansion(x)


@convert_explicit_axes
@add_float64_fallback("x")
def fit_kernel_pca(
    kernel: KernelOrMatrix,
    x: PyTree,
    components: int,
    *,
    route: PCARoute = "auto",
    landmarks: ArrayLike | None = None,
    sampling: Sampling = "uniform",
    sample_weight: ArrayLike | None = None,
    key: int | jax.Array = 0,
    tol: float | None = None,
    max_iter: int = 300,
    verbose: bool | None = None,
) -> PCAModel:
    """Fit the leading principal components in the kernel's feature space.

    The components are the eigenvectors of `H K H`, where K is the Gram matrix and H subtracts the
    mean. With `landmarks`, they lie in the landmarks' span, which is the Nyström approximation.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        Any kernel from `jaxkern.kernels`.
    x : array of shape (n_samples, ...), or a pytree of such arrays
        The training points. With "precomputed", their (n_samples, n_samples) Gram matrix.
    components : int
        The number of components.
    route : {"auto", "dense", "matrix_free"}, default="auto"
        "dense" stores the Gram matrix, "matrix_free" stores only vectors, and "auto" selects by
        size. It does not apply to a fit on landmarks.
    landmarks : int or int array of shape (n_landmarks,), optional
        The number of landmarks, or their row indices in `x`, where -1 is padding. By default all
        points are used.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How to draw an integer number of `landmarks`: uniformly, or by randomly pivoted Cholesky.
    sample_weight : array of shape (n_samples,), optional
        Non-negative weights. An integer weight is equivalent to repeating the point.
    key : int or JAX key, default=0
        The source of randomness.
    tol : float, optional
        The relative residual of the eigenpairs: by default 1e-3 in float32 and 1e-8 in float64. The
        error of an eigenvalue is about its square.
    max_iter : int, default=300
        The maximum number of products with the Gram matrix.
    verbose : bool, optional
        Whether to show a progress bar. By default, a long run shows one on a terminal.

    Returns
    -------
    PCAModel
        The fitted model, a pytree.

    Raises
    ------
    TooLargeError
        If the matrices of `route` do not fit in memory.

    Notes
    -----
    Only an eager call is repeated in float64 if float32 cannot resolve the eigenvalues. Under a JAX
    transform, `is_resolved` is false instead.
    """
    check_choice("route", route, PCARoute)
    training = TrainingSet.from_inputs(kernel, x, sample_weight)
    training, standardization = standardize_training_set(training)
    selected = Landmarks.from_training_set(training, landmarks, sampling, key)
    components = validate_positive_integer(components, "components", len(selected.is_used))
    weights = training.weights
    if landmarks is None:
        is_small = training.size <= _MAX_DIRECT_ROWS and route != "matrix_free"
        is_direct = is_small or should_use_dense_solver(training.size, components)
        matrix = _build_gram_matrix(training, components, route, is_direct)
        tolerance = validate_tolerance(tol, training.dtype, 1e-3, 1e-8)
        solve = functools.partial(
            top_eigenpairs, key=key, tol=tolerance, max_iter=max_iter, verbose=verbose
        )
        if is_direct:
            solution = _solve_dense_pca(matrix.to_array(), weights, components)
        else:
            solution = _solve_iterative_pca(matrix, weights, components, solve)
    else:
        whitening = selected.compute_whitening()
        matrix = selected.build_feature_matrix()
        solution = _solve_nystroem_pca(matrix, weights, components, *whitening)
    check_resolved(solution.is_resolved)
    scores, coefficients, offset = _normalize_signs(
        matrix @ solution.coefficients, solution.means, solution.coefficients, weights
    )
    return PCAModel(
        expansion=standardization.restore_units(selected.create_expansion(coefficients, offset)),
        eigenvalues=solution.eigenvalues,
        scores=scores,
        record=solution.record.require_condition(training.is_symmetric),
        is_resolved=combine_flags(solution.is_resolved, standardization.is_resolved),
    )


def _build_gram_matrix(
    training: TrainingSet, components: int, route: PCARoute, is_direct: bool
) -> linalg.LinearOperator:
    """Return the Gram matrix, stored or matrix-free, or raise TooLargeError."""
    size = training.size
    is_stored = is_direct or route == "dense" or (route == "auto" and training.fits_in_memory)
    lanczos_columns = is_stored * size + _LANCZOS_VECTORS_PER_COMPONENT * components
    training.check_memory(
        size * (_DENSE_MATRIX_COUNT * size if is_direct else lanczos_columns),
        f"Kernel PCA of {size:,} points with {components:,} components",
        "Decrease components, set landmarks, or use route='matrix_free'.",
    )
    return linalg.DenseOperator(training.matrix.to_array()) if is_stored else training.matrix


class _Solution(NamedTuple):
    eigenvalues: jax.Array
    coefficients: jax.Array
    means: Array
    """The weighted mean of each column of kernel values."""
    record: ConvergenceInfo
    is_resolved: Array


def _solve_iterative_pca(
    matrix: linalg.LinearOperator, weights: Array, components: int, solve: Callable[..., Eigenpairs]
) -> _Solution:
    means, norm = _compute_column_means(matrix, weights)
    pairs = solve(linalg.CenteredOperator(matrix, weights), components, norm=norm)
    values, coefficients, is_resolved = _compute_dual_coefficients(pairs, weights, norm)
    return _Solution(values, coefficients, means, pairs.record, is_resolved)


@jit(static_argnames="components", compiler_options=UNOPTIMIZED)
def _solve_dense_pca(matrix: jax.Array, weights: Array, components: int) -> _Solution:
    means, norm = _compute_column_means(linalg.DenseOperator(matrix), weights)
    roots, mean = jnp.sqrt(weights), (means * weights).sum() / weights.sum()
    centered = roots[:, None] * ((matrix - means) - (means - mean)[:, None]) * roots
    pairs = compute_dense_eigenpairs(centered, components)
    values, coefficients, is_resolved = _compute_dual_coefficients(pairs, weights, norm)
    return _Solution(values, coefficients, means, pairs.record, is_resolved)


def _compute_column_means(matrix: linalg.LinearOperator, weights: Array) -> tuple[Array, Array]:
    """Return the weighted means of a symmetric matrix, and the norm of what centering removes."""
    products = replicate_array(linalg.multiply_matrix(matrix, linalg.normalize_weights(weights)))
    means = convert_concrete_to_numpy(products)[:, 0]
    with np.errstate(over="ignore", invalid="ignore"):
        return means, abs(means * weights).sum()


def _solve_nystroem_pca(
    features: linalg.LinearOperator,
    weights: Array,
    components: int,
    whitening: Whitening,
    is_basis_resolved: Array,
) -> _Solution:
    products = linalg.multiply_transposed(features, linalg.normalize_weights(weights))
    means = convert_concrete_to_numpy(replicate_array(products))[:, 0]
    basis, labels = whitening.basis, np.zeros(len(weights), np.int32)
    scatter = linalg.compute_scatter_matrix(features, weights, means[None], labels, basis)
    solution = _decompose_scatter(scatter, means, basis, weights.sum(), components)
    return solution._replace(is_resolved=combine_flags(solution.is_resolved, is_basis_resolved))


@jit(static_argnames="components", compiler_options=UNOPTIMIZED)
def _decompose_scatter(
    scatter: jax.Array, means: Array, basis: jax.Array, total_weight: Array, components: int
) -> _Solution:
    pairs = compute_dense_eigenpairs(scatter, components)
    norm = total_weight * (linalg.multiply_matrix(means, basis) ** 2).sum()
    values, is_resolved = _threshold_eigenvalues(pairs.values, norm)
    coefficients = linalg.multiply_matrix(basis, pairs.vectors * (values > 0))
    return _Solution(values, coefficients, means, pairs.record, is_resolved)


@jit(compiler_options=UNOPTIMIZED)
def _compute_dual_coefficients(
    pairs: Eigenpairs, weights: Array, norm: Array
) -> tuple[jax.Array, jax.Array, Array]:
    values, is_resolved = _threshold_eigenvalues(pairs.values, norm)
    scales = jnp.where(values > 0, jnp.where(values > 0, values, 1) ** -0.5, 0)
    vectors = jnp.where(values > 0, pairs.vectors, 0)
    return values, linalg.center_coefficients(vectors, weights) * scales, is_resolved


def _threshold_eigenvalues(values: jax.Array, norm: Array) -> tuple[jax.Array, Array]:
    """Set negligible eigenvalues to zero, and return whether all eigenvalues are resolved."""
    total = abs(values).max() + norm
    return jnp.where(is_negligible(values, total), 0, values), is_well_resolved(values, total).all()


@jit(compiler_options=UNOPTIMIZED)
def _normalize_signs(
    products: jax.Array, means: Array, coefficients: jax.Array, weights: Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the scores, coefficients and offset, with canonical signs."""
    offset = -linalg.multiply_matrix(means, coefficients)
    signs = compute_canonical_signs(jnp.where(weights[:, None] > 0, products + offset, 0))
    return signs * (products + offset), signs * coefficients, signs * offset


def compute_canonical_signs(columns: jax.Array) -> jax.Array:
    """Return the signs that make the first of each column's largest entries positive."""
    indices = (abs(columns) >= _SIGN_TIE_RATIO * abs(columns).max(0)).argmax(0)
    is_negative = jnp.take_along_axis(columns, indices[None], 0)[0] < 0
    return jnp.where(is_negative, -1, 1).astype(columns.dtype)
