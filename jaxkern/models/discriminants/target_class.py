"""The discriminant of one compact class against all other points (Kurita and Taguchi)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxkern.kernels import safe_sqrt
from jaxkern.linalg import compute_scatter_matrix, multiply_matrix
from jaxkern.models.discriminants.class_statistics import (
    ClassStatistics,
    factor_within_scatter,
    invert_factor,
    normalize_directions,
)
from jaxkern.models.kernel_expansion import KernelExpansion
from jaxkern.models.landmarks import Landmarks, Sampling
from jaxkern.models.standardization import standardize_training_set
from jaxkern.models.training_set import KernelOrMatrix, TrainingSet
from jaxkern.solvers.eigen_derivatives import compute_eigh
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.float64_fallback import add_float64_fallback, combine_flags
from jaxkern.support.host_computation import compute_on_host
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import convert_concrete_to_numpy, get_array_namespace
from jaxkern.support.typing import Array, ArrayLike, PyTree
from jaxkern.support.validation import validate_non_negative_scalar, validate_positive_integer


@register_pickling
class TargetClassModel(eqx.Module):
    """A projection in which the target class is compact and all other points are far from it.

    Attributes
    ----------
    expansion : KernelExpansion
        The function from points to projections.
    eigenvalues : array of shape (n_components,)
        The ratio of between-class to within-class scatter along each direction.
    threshold : scalar array
        The distance from the target mean with the best balanced accuracy on the training set.
    alpha : scalar array
        The ridge that was used: the requested one, or the scatter's rounding error if larger.
    is_resolved : bool scalar array
        False if `alpha` was increased, or if a linear kernel's offset is too large for float32.
    """

    expansion: KernelExpansion
    eigenvalues: jax.Array
    threshold: jax.Array
    alpha: jax.Array
    is_resolved: Array | bool = True

    def transform(self, x: PyTree) -> jax.Array:
        """Project points onto the discriminant directions.

        Parameters
        ----------
        x : array of shape (n_samples, ...), or a pytree of such arrays
            The points. For a precomputed kernel, their kernel values at the training points.

        Returns
        -------
        array of shape (n_samples, n_components)
            The projections, relative to the mean of the target class.
        """
        return self.expansion(x)

    def compute_scores(self, projections: Array) -> Array:
        """Compute `decision_function` from projected points.

        Parameters
        ----------
        projections : array of shape (n_samples, n_components)
            The result of `transform`.

        Returns
        -------
        array of shape (n_samples,)
            The scores, in NumPy if `projections` is a NumPy array.
        """
        threshold = convert_concrete_to_numpy(self.threshold)
        if isinstance(projections, np.ndarray):
            return _compute_scores(projections, threshold)
        return compute_on_host(_compute_scores, projections, threshold)

    @convert_explicit_axes
    def decision_function(self, x: PyTree) -> Array:
        """Compute `threshold` minus the projected distance from the mean of the target class.

        Parameters
        ----------
        x : array of shape (n_samples, ...), or a pytree of such arrays
            The points. For a precomputed kernel, their kernel values at the training points.

        Returns
        -------
        array of shape (n_samples,)
            The scores, which are positive for the target class.
        """
        return self.compute_scores(self.transform(x))

    def predict(self, x: PyTree) -> Array:
        """Predict whether each point is in the target class.

        Parameters
        ----------
        x : array of shape (n_samples, ...), or a pytree of such arrays
            The points. For a precomputed kernel, their kernel values at the training points.

        Returns
        -------
        bool array of shape (n_samples,)
            True for the target class.
        """
        return compute_on_host(_is_positive, self.decision_function(x))


def _compute_scores(projections: Array, threshold: Array) -> Array:
    return threshold - (projections**2).sum(1) ** 0.5


def _is_positive(scores: Array) -> Array:
    return scores > 0


@convert_explicit_axes
@add_float64_fallback("x")
def fit_target_class_discriminant(
    kernel: KernelOrMatrix,
    x: PyTree,
    is_target: ArrayLike,
    alpha: ArrayLike = 1e-3,
    *,
    components: int | None = None,
    landmarks: ArrayLike | None = None,
    sampling: Sampling = "uniform",
    sample_weight: ArrayLike | None = None,
    key: int | jax.Array = 0,
) -> TargetClassModel:
    """Fit the discriminant of Kurita and Taguchi, in which each non-target is its own class.

    It solves the eigenproblem of `fit_kernel_discriminant`, where S_W is the scatter of the target
    class alone.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        Any kernel from `jaxkern.kernels`.
    x : array of shape (n_samples, ...), or a pytree of such arrays
        The training points. With "precomputed", their (n_samples, n_samples) Gram matrix.
    is_target : array of shape (n_samples,)
        Labels with two distinct values. The larger value marks the target class.
    alpha : float, default=1e-3
        The non-negative ridge on the within-class scatter.
    components : int, optional
        The number of directions, by decreasing eigenvalue. The default is one per landmark.
    landmarks : int or int array of shape (n_landmarks,), optional
        The number of landmarks, or their row indices in `x`, where -1 is padding. By default all
        points are used.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How to draw an integer number of `landmarks`: uniformly, or by randomly pivoted Cholesky.
    sample_weight : array of shape (n_samples,), optional
        Non-negative weights. An integer weight is equivalent to repeating the point.
    key : int or JAX key, default=0
        The source of randomness.

    Returns
    -------
    TargetClassModel
        The fitted model, a pytree.

    Notes
    -----
    Only an eager call is repeated in float64 if the float32 rounding error exceeds `alpha`. Under a
    JAX transform, `alpha` is increased and `is_resolved` is false.
    """
    training = TrainingSet.from_inputs(kernel, x, sample_weight, symmetric=False)
    training, standardization = standardize_training_set(training, rescale=True)
    ridge = validate_non_negative_scalar(alpha, "alpha", training.dtype)
    selected = Landmarks.from_training_set(training, landmarks, sampling, key)
    stats = ClassStatistics.from_labels(selected, is_target, None)
    if len(stats.classes) != 2:
        raise ValueError(f"is_target must have two distinct values, got {len(stats.classes)}.")
    features, is_used = stats.features, selected.is_used
    if components is not None:
        components = validate_positive_integer(components, "components", len(is_used))

    labels, weights, target_mean = stats.labels, stats.weights, stats.means[1]
    overall_mean = (stats.priors[:, None] * stats.means).sum(0)
    centers = get_array_namespace(overall_mean).stack([overall_mean, target_mean])

    def compute_between_scatter(basis: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        scatter = compute_scatter_matrix(features, weights * (labels == 0), centers, labels, basis)
        return _add_target_term(scatter, centers, stats.priors[1], is_used, basis)

    between, norm = compute_between_scatter(None)
    target_weights = weights * (labels == 1)
    within = factor_within_scatter(features, is_used, target_weights, centers, labels, norm, ridge)
    if within.is_refined:
        # The rounding error of S_B would dominate the directions that the second pass recovered.
        between, _ = compute_between_scatter(invert_factor(within.factor, is_used)[1])
    values, directions, offset = _solve_generalized_eigenproblem(
        between, within.factor, target_mean, is_used, within.is_refined, components
    )
    threshold = _select_threshold(features @ directions, offset, labels == 1, weights)
    expansion = standardization.restore_units(selected.create_expansion(directions, offset))
    is_resolved = combine_flags(within.is_resolved, standardization.is_resolved)
    return TargetClassModel(expansion, values, threshold, within.alpha, is_resolved)


@jit
def _add_target_term(
    scatter: jax.Array, centers: Array, prior: Array, is_used: Array, basis: Array | None
) -> tuple[jax.Array, jax.Array]:
    """Return S_B, in `basis` if there is one, and its norm. `scatter` is the non-targets' part."""
    offset = centers[1] - centers[0]
    offset = offset if basis is None else multiply_matrix(offset, basis)
    between = jnp.where(is_used[:, None] & is_used, scatter + prior * jnp.outer(offset, offset), 0)
    return between, jnp.linalg.norm(between)


@jit(static_argnames=("is_whitened", "components"), compiler_options=UNOPTIMIZED)
def _solve_generalized_eigenproblem(
    between: jax.Array,
    factor: jax.Array,
    center: Array,
    is_used: Array,
    is_whitened: bool,
    components: int | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return `normalize_directions` of `generalized_eigh(between, factor @ factor.T)`."""
    if not is_whitened:
        half_whitened = solve_triangular(factor, between, lower=True)
        between = solve_triangular(factor, half_whitened.T, lower=True)
    values, vectors = compute_eigh(between)
    values, vectors = values[::-1][:components], vectors[:, ::-1][:, :components]
    directions = solve_triangular(factor, vectors, lower=True, trans="T")
    return normalize_directions(values, directions, center, is_used)


@jit(compiler_options=UNOPTIMIZED)
def _select_threshold(
    products: jax.Array, offset: jax.Array, is_target: Array, weights: Array
) -> jax.Array:
    """Return the distance threshold that maximizes the weighted balanced accuracy."""
    distances = jnp.where(weights > 0, safe_sqrt(((products + offset) ** 2).sum(1)), np.inf)
    order = jnp.argsort(distances)
    target_weight, other_weight = (weights * is_target).sum(), (weights * ~is_target).sum()
    gains = jnp.where(is_target, weights / target_weight, -weights / other_weight)
    lower, upper = distances[order], jnp.append(distances[order][1:], np.inf)
    best = jnp.where(lower < upper, jnp.cumsum(gains[order]), -np.inf).argmax()
    return (lower[best] + jnp.where(jnp.isinf(upper[best]), lower[best], upper[best])) / 2
