"""The kernel Fisher discriminant."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxkern.linalg import multiply_matrix
from jaxkern.models.discriminants.class_statistics import (
    ClassStatistics,
    factor_within_scatter,
    normalize_directions,
)
from jaxkern.models.kernel_expansion import KernelExpansion
from jaxkern.models.landmarks import Landmarks, Sampling
from jaxkern.models.pca import compute_canonical_signs
from jaxkern.models.standardization import standardize_training_set
from jaxkern.models.training_set import KernelOrMatrix, TrainingSet
from jaxkern.support.api_boundary import convert_explicit_axes, use_standard_promotion
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.float64_fallback import add_float64_fallback, combine_flags
from jaxkern.support.host_computation import compute_on_host
from jaxkern.support.indexing import decode_labels
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import convert_concrete_to_numpy, get_array_namespace
from jaxkern.support.typing import Array, ArrayLike, PyTree
from jaxkern.support.validation import validate_non_negative_scalar


@register_pickling
class DiscriminantModel(eqx.Module):
    """Fisher's directions, and a classifier for Gaussian classes with a shared covariance.

    Attributes
    ----------
    expansion : KernelExpansion
        The function from points to projections.
    classes : array of shape (n_classes,)
        The sorted class labels.
    eigenvalues : array of shape (n_classes - 1,)
        The ratio of between-class to within-class scatter along each direction.
    means : array of shape (n_classes, n_classes - 1)
        The projected class means.
    priors : array of shape (n_classes,)
        The fraction of the sample weight in each class.
    alpha : scalar array
        The ridge that was used: the requested one, or the scatter's rounding error if larger.
    is_resolved : bool scalar array
        False if `alpha` was increased, or if a linear kernel's offset is too large for float32.
    """

    expansion: KernelExpansion
    classes: Array
    eigenvalues: jax.Array
    means: jax.Array
    priors: jax.Array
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
        array of shape (n_samples, n_classes - 1)
            The projections, relative to the mean of the training points.
        """
        return self.expansion(x)

    @use_standard_promotion
    def compute_scores(self, projections: Array) -> Array:
        """Compute `decision_function` from projected points.

        Parameters
        ----------
        projections : array of shape (n_samples, n_classes - 1)
            The result of `transform`.

        Returns
        -------
        array of shape (n_samples, n_classes)
            The scores, in NumPy if `projections` is a NumPy array.
        """
        arrays = projections, *convert_concrete_to_numpy((self.means, self.priors))
        if isinstance(projections, np.ndarray):
            return _compute_scores(*arrays)
        return compute_on_host(_compute_scores, *arrays)

    @convert_explicit_axes
    def decision_function(self, x: PyTree) -> Array:
        """Compute the log-probability of each class, up to a term that the classes share.

        Parameters
        ----------
        x : array of shape (n_samples, ...), or a pytree of such arrays
            The points. For a precomputed kernel, their kernel values at the training points.

        Returns
        -------
        array of shape (n_samples, n_classes)
            The scores, in the order of `classes`.
        """
        return self.compute_scores(self.transform(x))

    @convert_explicit_axes
    def predict(self, x: PyTree) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        x : array of shape (n_samples, ...), or a pytree of such arrays
            The points. For a precomputed kernel, their kernel values at the training points.

        Returns
        -------
        array of shape (n_samples,)
            Labels from `classes`.
        """
        indices = compute_on_host(_find_best_classes, self.decision_function(x))
        return decode_labels(self.classes, indices)


def _compute_scores(projections: Array, means: Array, priors: Array) -> Array:
    xp = get_array_namespace(projections, means)
    with np.errstate(divide="ignore"), jax.default_matmul_precision("highest"):
        return projections @ means.T - (means**2).sum(1) / 2 + xp.log(priors)


def _find_best_classes(scores: Array) -> Array:
    return scores.argmax(1)


@convert_explicit_axes
@add_float64_fallback("x")
def fit_kernel_discriminant(
    kernel: KernelOrMatrix,
    x: PyTree,
    y: ArrayLike,
    alpha: ArrayLike = 1e-3,
    *,
    landmarks: ArrayLike | None = None,
    sampling: Sampling = "uniform",
    sample_weight: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    key: int | jax.Array = 0,
) -> DiscriminantModel:
    """Fit the kernel Fisher discriminant.

    It solves `S_B a = value (S_W + alpha I) a`, where S_B and S_W are the between-class and the
    within-class scatter of the kernel values at the landmarks. The kernel need not be symmetric or
    positive definite. A linear kernel is applied to standardized columns, and gives linear
    discriminant analysis in any units.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        Any kernel from `jaxkern.kernels`.
    x : array of shape (n_samples, ...), or a pytree of such arrays
        The training points. With "precomputed", their (n_samples, n_samples) Gram matrix.
    y : array of shape (n_samples,)
        Numeric class labels.
    alpha : float, default=1e-3
        The non-negative ridge on the within-class scatter.
    landmarks : int or int array of shape (n_landmarks,), optional
        The number of landmarks, or their row indices in `x`, where -1 is padding. By default all
        points are used.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How to draw an integer number of `landmarks`: uniformly, or by randomly pivoted Cholesky.
    sample_weight : array of shape (n_samples,), optional
        Non-negative weights. An integer weight is equivalent to repeating the point.
    classes : array of shape (n_classes,), optional
        The possible labels. Required if `y` is traced and has more than two classes.
    key : int or JAX key, default=0
        The source of randomness.

    Returns
    -------
    DiscriminantModel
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
    stats = ClassStatistics.from_labels(selected, y, classes)

    between = _compute_between_scatter(stats.means, stats.priors, selected.is_used)
    within = factor_within_scatter(
        stats.features,
        selected.is_used,
        stats.weights,
        stats.means,
        stats.labels,
        between.trace,
        ridge,
    )
    solution = *_solve_fisher(within.factor, between, selected.is_used), stats.priors
    directions, offset, values, means, priors = compute_on_host(
        _drop_padded_classes, *solution, class_count=len(stats.classes)
    )
    return DiscriminantModel(
        expansion=standardization.restore_units(selected.create_expansion(directions, offset)),
        classes=stats.classes,
        eigenvalues=values,
        means=means,
        priors=priors,
        alpha=within.alpha,
        is_resolved=combine_flags(within.is_resolved, standardization.is_resolved),
    )


class _BetweenScatter(NamedTuple):
    """The between-class scatter S_B, in factored form."""

    mean: jax.Array
    centered_means: jax.Array
    factor: jax.Array
    """The F for which S_B = F F'."""
    trace: jax.Array


@jit(compiler_options=UNOPTIMIZED)
def _compute_between_scatter(means: Array, priors: Array, is_used: Array) -> _BetweenScatter:
    mean = multiply_matrix(priors, means)
    centered_means = (means - mean) * is_used
    factor = centered_means.T * jnp.sqrt(priors)
    return _BetweenScatter(mean, centered_means, factor, (factor**2).sum())


@jit(compiler_options=UNOPTIMIZED)
def _solve_fisher(
    factor: jax.Array, between: _BetweenScatter, is_used: Array
) -> tuple[jax.Array, ...]:
    """Return the directions, their offset, their eigenvalues and the projected class means."""
    # S_B has rank n_classes - 1, so the SVD of its whitened factor replaces the eigenproblem.
    whitened = solve_triangular(factor, between.factor, lower=True)
    vectors, roots, _ = jnp.linalg.svd(whitened, full_matrices=False)
    rank = len(between.centered_means) - 1
    directions = solve_triangular(factor, vectors[:, :rank], lower=True, trans="T")
    roots, directions, offset = normalize_directions(
        roots[:rank], directions, between.mean, is_used
    )
    means = multiply_matrix(between.centered_means, directions)
    signs = compute_canonical_signs(means * between.factor.any(0)[:, None])
    return signs * directions, signs * offset, roots**2, signs * means


def _drop_padded_classes(
    directions: Array, offset: Array, values: Array, means: Array, priors: Array, class_count: int
) -> tuple[Array, ...]:
    classes, rank = slice(class_count), slice(class_count - 1)
    return directions[:, rank], offset[rank], values[rank], means[classes, rank], priors[classes]
