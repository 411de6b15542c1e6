"""Kernels on histograms and other non-negative features."""

import jax
import jax.numpy as jnp

from jaxkern.kernels.hyperparameters import Real, hyperparameter
from jaxkern.kernels.profiles import ProfileKernel


class Chi2(ProfileKernel):
    """Exponential chi-squared kernel, `k(x, y) = exp(-gamma sum_f (x_f - y_f)^2 / (x_f + y_f))`.

    Features must be non-negative. A feature that is zero in both points contributes 0.

    Parameters
    ----------
    gamma : float or array-like of shape (n_features,), default=1.0
        Positive factor of the divergence. An array weights each feature separately.
    """

    gamma: Real = hyperparameter(1.0, weight_power=1)
    positive_definite = True
    differentiable = True
    needs_non_negative = True

    @staticmethod
    def term(x: jax.Array, y: jax.Array, difference: jax.Array) -> jax.Array:
        total = x + y
        return difference * difference / jnp.where(total > 0, total, 1)

    def profile(self, divergence: jax.Array) -> jax.Array:
        return jnp.exp(-self.gamma * divergence)


class Intersection(ProfileKernel):
    """Histogram intersection kernel, `k(x, y) = sum_f min(x_f, y_f)`, for non-negative features."""

    positive_definite = True
    differentiable = False
    needs_non_negative = True

    @staticmethod
    def term(x: jax.Array, y: jax.Array, difference: jax.Array) -> jax.Array:
        return jnp.minimum(x, y)

    def profile(self, overlap: jax.Array) -> jax.Array:
        return overlap
