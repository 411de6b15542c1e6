"""Median-based estimates of the standard deviation of residuals, in linear time."""

import jax
import jax.numpy as jnp

from jaxkern.support import validation
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.order_statistics import compute_weighted_median
from jaxkern.support.typing import Array, ArrayLike


@convert_explicit_axes
def mad_scale(residuals: ArrayLike, sample_weight: ArrayLike | None = None) -> jax.Array:
    """Compute ``1.4826 * median(|residuals|)``, the standard deviation of zero-mean normal noise.

    Parameters
    ----------
    residuals : array of any shape
        At least one finite value. The array is flattened.
    sample_weight : array of shape (residuals.size,), optional
        Non-negative weights, which act as repeat counts.

    Returns
    -------
    scalar array
    """
    return estimate_robust_scale(*_validate_residuals(residuals, "residuals", sample_weight), 1)


@convert_explicit_axes
def chi_square_scale(
    squared: ArrayLike, degrees: int = 1, sample_weight: ArrayLike | None = None
) -> jax.Array:
    """Compute the sigma for which sigma^2 chi^2(degrees) has the same median as `squared`.

    Parameters
    ----------
    squared : array of any shape
        The squared norms of at least one residual vector. The array is flattened.
    degrees : int, default=1
        The dimension of each residual vector.
    sample_weight : array of shape (squared.size,), optional
        Non-negative weights, which act as repeat counts.

    Returns
    -------
    scalar array
    """
    values, weights = _validate_residuals(squared, "squared", sample_weight)
    return _compute_root_of_median(values, weights, compute_chi_square_quantile(0.5, degrees))


@jit
def _compute_root_of_median(values: Array, weights: Array, divisor: float) -> jax.Array:
    return jnp.sqrt(compute_weighted_median(abs(values), weights) / divisor)


def compute_chi_square_quantile(probability: float, degrees: int) -> float:
    """Return the quantile of the chi-square distribution with `degrees` degrees of freedom."""
    from scipy.special import chdtri

    return float(chdtri(validation.validate_positive_integer(degrees, "degrees"), 1 - probability))


@jit(static_argnames="degrees")
def estimate_robust_scale(norms: Array, weights: Array, degrees: int) -> jax.Array:
    """Return the standard deviation per axis of normal vectors of dimension `degrees`."""
    median = compute_weighted_median(abs(norms), weights)
    return median / compute_chi_square_quantile(0.5, degrees) ** 0.5


def _validate_residuals(
    values: ArrayLike, name: str, sample_weight: ArrayLike | None
) -> tuple[jax.Array, Array]:
    """Return the flattened values and their weights."""
    array = validation.as_array(values, name).ravel()
    if not array.size:
        raise ValueError(f"{name} must have at least one value, got size 0.")
    dtype = validation.get_working_dtype([array])
    weights = validation.validate_sample_weight(sample_weight, array.size, dtype)
    return validation.as_finite_arrays(dtype, **{name: array})[0], weights
