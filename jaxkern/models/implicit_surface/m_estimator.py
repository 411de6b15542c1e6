"""A robust initial equation, for minimal samples that are too large to be free of outliers."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.kernels import RationalQuadratic
from jaxkern.models.implicit_surface.algebraic import Taubin
from jaxkern.models.implicit_surface.bases import Monomials
from jaxkern.models.implicit_surface.point_features import PointFeatures
from jaxkern.pairwise import GramOperator
from jaxkern.solvers import irls
from jaxkern.solvers.losses import Loss
from jaxkern.solvers.robust_scale import estimate_robust_scale
from jaxkern.support.order_statistics import compute_weighted_median
from jaxkern.support.typing import Scalar

_NEIGHBOR_COUNT = 10
# Weights decrease above these multiples of the median squared distance to the k-th neighbor.
_NEIGHBOR_DISTANCE_RATIOS = 1, 3
# Candidates are compared by squared distances, truncated at this multiple of the smallest scale.
_TRUNCATION_SCALES = 4
_EXCLUDED_COORDINATE = 1e3
_MAX_ITER = 15
# With this tuning constant, Tukey's biweight loss has a breakdown point of 50%.
_BIWEIGHT_LIMIT = 1.55


def fit_m_estimator(data: PointFeatures, alpha: Scalar) -> tuple[jax.Array, jax.Array]:
    """Return one equation that the inliers satisfy, and their noise scale."""
    taubin, weights = Taubin(alpha), data.weights * data.is_central

    def run_irls(start: jax.Array, weights: jax.Array, loss: Loss) -> jax.Array:
        return irls(
            lambda data, weights, _: taubin(data, weights),
            PointFeatures.compute_distances,
            data,
            start,
            loss=loss,
            sample_weight=weights,
            noise=data.rounding_error,
            max_iter=_MAX_ITER,
        ).model

    def fit_candidate(initial_weights: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        equation = run_irls(taubin(data, initial_weights), initial_weights, "log_cosh")
        # Under a redescending loss, a flexible kernel would fit only half of the points.
        if isinstance(data.basis, Monomials):
            equation = run_irls(equation, weights, _compute_biweight_loss)
        distances = data.compute_distances(equation)
        scale = jnp.maximum(estimate_robust_scale(distances, data.weights, 1), data.min_scale)
        return equation, distances, scale

    initial_weights = jnp.stack([weights, *(weights * _compute_density_weights(data.z, weights))])
    equations, distances, scales = lax.map(fit_candidate, initial_weights)
    truncated = jnp.minimum(distances, _TRUNCATION_SCALES * scales.min())
    best = (data.weights * truncated**2).sum(1).argmin()
    return equations[best], scales[best]


def _compute_density_weights(z: jax.Array, weights: jax.Array) -> jax.Array:
    """Return rows of factors that are small for points with distant neighbors, such as outliers."""
    z = jnp.where(weights[:, None] > 0, z, _EXCLUDED_COORDINATE)
    similarities = GramOperator(RationalQuadratic(), z, precision="fast")
    neighbors = similarities.topk(min(_NEIGHBOR_COUNT, len(z)))[1][:, -1]
    squares = ((z - z[neighbors]) ** 2).sum(1)
    ratios = jnp.array(_NEIGHBOR_DISTANCE_RATIOS, z.dtype)[:, None]
    limits = compute_weighted_median(squares, weights) * ratios
    return jnp.where((squares > limits) & (limits > 0), limits / squares, 1) ** max(z.shape[1], 3)


def _compute_biweight_loss(z: jax.Array) -> jax.Array:
    return 1 - jnp.maximum(1 - (z / _BIWEIGHT_LIMIT) ** 2, 0) ** 3
