"""Non-iterative fits. They decompose QR factors, as a scatter matrix would square the condition."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxkern.models.implicit_surface.bases import FeatureEvaluation, Monomials
from jaxkern.models.implicit_surface.distances import combine_features, sum_first_axis
from jaxkern.models.implicit_surface.point_features import (
    PointFeatures,
    compute_stacked_factor,
    get_gradients,
    get_values,
)
from jaxkern.solvers.numerics import RANK_EPS_MULTIPLE
from jaxkern.solvers.ransac_solver import subsample_stratified
from jaxkern.support.typing import Scalar

# The maximum root-mean-square distance of a valid equation, in normalized coordinates.
_MAX_ERROR_RATIO = 10
_GRADIENT_RIDGE = 0.3
_PROBE_COUNT = 32
_MIN_GRADIENT_EIGENVALUE = 0.05
_MAX_NOISE_MULTIPLE = 2
_MIN_GAP_RATIO = 1.8


def fit_kernel_pca_equation(data: PointFeatures, weights: jax.Array) -> jax.Array:
    """Return the equation that minimizes the weighted sum of f^2 over unit coefficient vectors."""
    right_vectors = jnp.linalg.svd(data.compute_factor(get_values, weights))[2]
    return data.normalize_coefficients(right_vectors[-1:].T)


def fit_euclideanized_equation(data: PointFeatures, weights: jax.Array) -> jax.Array:
    """Return `fit_kernel_pca_equation` with weights divided by det(J' J)^(1 / n_dimensions)."""

    def compute_inverse_scale(features: FeatureEvaluation) -> jax.Array:
        metric = jnp.einsum("fap,fbp->pab", features.gradients, features.gradients)
        return jnp.nan_to_num(jnp.exp(-jnp.linalg.slogdet(metric)[1] / metric.shape[1]))

    return fit_kernel_pca_equation(data, weights * data.map_points(compute_inverse_scale))


class Taubin(eqx.Module):
    """Taubin's fit, which minimizes (mean f^2 + alpha |a|^2) / mean |grad f|^2 in coefficients a.

    The coefficient of the constant feature is not penalized.
    """

    alpha: Scalar = 0.0
    codimension: int = eqx.field(static=True, default=1)
    equation_count: int | None = eqx.field(static=True, default=1)
    """None selects the equations below the largest gap in the minimized ratios."""

    def __call__(self, data: PointFeatures, weights: jax.Array) -> jax.Array:
        fractions = weights / weights.sum()
        values = data.compute_factor(get_values, fractions)
        gradients = data.compute_factor(get_gradients, fractions)
        numerator = compute_stacked_factor(values, self.build_penalty(values))
        if self.codimension > 1 and isinstance(data.basis, Monomials):
            # The square of an equation has a near-zero gradient at the points. Without a ridge,
            # normalizing that gradient would amplify its coefficients.
            ridges = _GRADIENT_RIDGE * (np.arange(len(numerator)) > 0).astype(numerator.dtype)
            gradients = compute_stacked_factor(gradients, jnp.diag(ridges))
        # A generalized SVD: either factor may be singular, but the stacked factor is not.
        stacked = compute_stacked_factor(numerator, gradients)
        _, cosines, axes = jnp.linalg.svd(solve_triangular(stacked, numerator.T, trans="T").T)
        coefficients = solve_triangular(stacked, axes[::-1].T)
        if self.codimension == 1:
            return data.normalize_coefficients(coefficients[:, :1])
        sines = jnp.sqrt(jnp.maximum(1 - cosines[::-1] ** 2, _MAX_ERROR_RATIO**-2))
        coefficients, ratios = coefficients / sines, cosines[::-1] / sines
        if self.equation_count is not None:
            return coefficients[:, : self.equation_count]
        ratios = jnp.maximum(ratios, data.rounding_error)
        count = self._count_equations(data, weights, coefficients, ratios)
        return jnp.where(np.arange(len(ratios) - 1) < count, coefficients[:, :-1], 0)

    def _count_equations(
        self, data: PointFeatures, weights: jax.Array, coefficients: jax.Array, ratios: jax.Array
    ) -> jax.Array:
        """Return the number of equations below the largest gap in `ratios` near the noise level."""
        weights = jnp.where(weights > weights.mean() / 2, weights, 0)
        indices, weights = subsample_stratified(weights, _PROBE_COUNT, jax.random.key(0))
        features = data.take_points(indices, weights).get_features()
        gradients = combine_features(coefficients[:, :-1], features.gradients)
        # The noise level is the ratio at which the gradients first span the codimension.
        scatters = jnp.cumsum(jnp.einsum("eap,ebp->peab", gradients, gradients), 1)
        eigenvalues = jnp.linalg.eigvalsh(jnp.nan_to_num(scatters))[:, :, -self.codimension]
        first = ((weights @ eigenvalues) > _MIN_GRADIENT_EIGENVALUE * weights.sum()).argmax()
        is_candidate = np.arange(len(ratios) - 1) >= first
        is_candidate &= ratios[:-1] <= _MAX_NOISE_MULTIPLE * ratios[first]
        gaps = jnp.where(is_candidate, ratios[1:] / ratios[:-1], 0)
        # Outliers reduce the gap. Too few equations then cause less error than too many.
        return 1 + jnp.where(gaps.max() > _MIN_GAP_RATIO, gaps.argmax(), first)

    def build_penalty(self, factor: jax.Array) -> jax.Array:
        """Return the rows that add max(alpha, rounding error) to the scatter `factor' factor`."""
        rounding_error = RANK_EPS_MULTIPLE * jnp.finfo(factor.dtype).eps * jnp.linalg.norm(factor)
        ridges = jnp.where(np.arange(len(factor)) > 0, jnp.sqrt(self.alpha), 0)
        return jnp.diag(jnp.maximum(ridges, rounding_error).astype(factor.dtype))


def fit_minimal_sample(data: PointFeatures, values: jax.Array) -> jax.Array:
    """Return the equation that is zero at a minimal sample with (n_points, n_features) `values`.

    Gram-Schmidt vectorizes over thousands of samples, which LAPACK would process sequentially.
    """
    generic_row = np.cos(1 + np.arange(data.feature_count) ** 2).astype(values.dtype)
    # The remainder of a dependent row is rounding error, and not orthogonal to earlier rows.
    tolerance = (RANK_EPS_MULTIPLE * np.finfo(values.dtype).eps) ** 2
    min_squared_norms = tolerance * sum_first_axis((values**2).T)

    def subtract_projection(index: jax.Array, rows: jax.Array) -> jax.Array:
        row = rows[index]
        products = sum_first_axis((rows * row).T)
        is_independent = products[index] > min_squared_norms[index]
        return rows - jnp.where(is_independent, products / products[index], 0)[:, None] * row

    rows = jnp.vstack([values, generic_row])
    null_vector = lax.fori_loop(0, data.feature_count - 1, subtract_projection, rows)[-1]
    return data.normalize_coefficients(jnp.where(null_vector.any(), null_vector, np.nan)[:, None])
