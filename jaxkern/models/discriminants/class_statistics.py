"""The class means and the factored within-class scatter, which both discriminants use."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxkern.linalg import (
    LinearOperator,
    compute_scatter_matrix,
    multiply_matrix,
    multiply_transposed,
)
from jaxkern.models.landmarks import Landmarks
from jaxkern.models.pca import compute_canonical_signs
from jaxkern.models.training_set import encode_labels
from jaxkern.solvers.cholesky import compute_cholesky
from jaxkern.solvers.numerics import RANK_EPS_MULTIPLE, is_negligible
from jaxkern.support import tracers
from jaxkern.support.compilation import jit
from jaxkern.support.float64_fallback import check_resolved
from jaxkern.support.host_computation import round_up_column_count
from jaxkern.support.sharding import replicate_array
from jaxkern.support.typing import Array, ArrayLike, Scalar
from jaxkern.support.validation import validate_sample_vector

# The assumed relative error of a feature, in multiples of machine epsilon.
_FEATURE_EPS_MULTIPLE = 1024
# A fit is resolved if the ridge that rounding error requires is at most this multiple of alpha.
_MAX_RIDGE_RATIO = 1.001


class ClassStatistics(NamedTuple):
    """The features and encoded labels, and the prior and the mean features of each class."""

    features: LinearOperator
    classes: Array
    labels: Array
    weights: Array
    """The sample weights, normalized to a sum of one. NaN if traced labels are invalid."""
    priors: Array
    """Like `means`, it may be padded with empty classes."""
    means: Array

    @classmethod
    def from_labels(
        cls, landmarks: Landmarks, y: ArrayLike, classes: ArrayLike | None
    ) -> "ClassStatistics":
        """Return the statistics, or raise ValueError."""
        training, weights = landmarks.training, landmarks.training.weights
        y = validate_sample_vector(y, "y", training.size)
        labels, classes, is_valid = encode_labels(y, classes, training.has_positive_weight)
        landmarks.check_memory()
        xp = tracers.get_array_namespace(is_valid, weights)
        weights = xp.where(is_valid, weights / weights.sum(), np.nan)
        features = landmarks.build_feature_matrix()
        class_count = round_up_column_count(len(classes), (features, labels, weights))
        # NumPy sums pairwise only along the last axis.
        class_weights = (labels == np.arange(class_count)[:, None]) * weights
        priors = class_weights.sum(1)
        means = multiply_transposed(features, class_weights.T / (priors + (priors == 0)))
        means = tracers.convert_concrete_to_numpy(replicate_array(means)).T
        return cls(features, classes, labels.astype(np.int32), weights, priors, means)


class WithinScatterFactor(NamedTuple):
    """The Cholesky factor of S_W + alpha I, where alpha is at least the rounding error of S_W."""

    factor: jax.Array
    alpha: jax.Array
    is_resolved: Array
    """Whether `alpha` is the requested value."""
    is_refined: bool = False


def factor_within_scatter(
    features: LinearOperator,
    is_used: Array,
    weights: Array,
    centers: Array,
    labels: Array,
    between_norm: jax.Array,
    alpha: Scalar,
) -> WithinScatterFactor:
    """Return the factor of the scatter about `centers[labels]`. `between_norm` is that of S_B.

    A scatter matrix squares the features' condition number. If its rounding error exceeds `alpha`
    in float64, a second pass sums it in the basis of the first factor, as in shifted CholeskyQR. A
    traced float64 call cannot test the error, and always runs the second pass.
    """
    scatter = compute_scatter_matrix(features, weights, centers, labels)
    factor, ridge, min_ridge, is_resolved = _factor_scatter(
        scatter, centers, between_norm, is_used, alpha
    )
    check_resolved(is_resolved)
    if scatter.dtype == np.float32 or tracers.is_concretely_true(is_resolved):
        return WithinScatterFactor(factor, ridge, is_resolved)
    basis, masked_basis = invert_factor(factor, is_used)
    scatter = compute_scatter_matrix(features, weights, centers, labels, masked_basis)
    factor, ridge = _refine_factor(factor, basis, scatter, min_ridge, alpha)
    is_resolved = tracers.convert_concrete_to_numpy(ridge) <= _MAX_RIDGE_RATIO * alpha
    return WithinScatterFactor(factor, ridge, is_resolved, is_refined=True)


@jit
def invert_factor(factor: jax.Array, is_used: Array) -> tuple[jax.Array, jax.Array]:
    """Return the basis in which `factor @ factor.T` is the identity, and its rows in `is_used`."""
    basis = solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True).T
    return basis, basis * is_used[:, None]


@jit
def _factor_scatter(
    scatter: jax.Array, centers: Array, between_norm: jax.Array, is_used: Array, alpha: Scalar
) -> tuple[jax.Array, ...]:
    """Return the factor, its ridge, the features' squared error, and whether alpha is unchanged."""
    scatter, eps = jnp.where(is_used[:, None] & is_used, scatter, 0), jnp.finfo(scatter.dtype).eps
    norm = lax.stop_gradient(jnp.linalg.norm(scatter) + between_norm)
    center_norm = lax.stop_gradient(((centers * is_used) ** 2).sum(1).max())
    min_ridge = (_FEATURE_EPS_MULTIPLE * eps) ** 2 * (norm + center_norm)
    ridge = jnp.maximum(alpha, jnp.maximum(RANK_EPS_MULTIPLE * eps * norm, min_ridge))
    ridge = jnp.where(ridge == 0, 1, ridge)
    factor = compute_cholesky(scatter + ridge * jnp.eye(len(scatter), dtype=scatter.dtype))
    return factor, ridge, min_ridge, ridge <= _MAX_RIDGE_RATIO * alpha


@jit
def _refine_factor(
    factor: jax.Array, basis: jax.Array, scatter: jax.Array, min_ridge: jax.Array, alpha: Scalar
) -> tuple[jax.Array, jax.Array]:
    ridge = jnp.maximum(alpha, min_ridge)
    ridge = jnp.where(ridge == 0, 1, ridge)
    correction = compute_cholesky(scatter + ridge * multiply_matrix(basis.T, basis))
    return multiply_matrix(factor, correction), ridge


def normalize_directions(
    values: jax.Array, directions: jax.Array, center: Array, is_used: Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the values and canonically signed directions, zero if negligible, and the offset."""
    is_retained = ~is_negligible(values, values[0])
    directions = directions * is_retained * is_used[:, None]
    directions *= compute_canonical_signs(directions)
    return values * is_retained, directions, -multiply_matrix(center, directions)
