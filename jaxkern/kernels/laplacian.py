"""The kernel of the L1 distance."""

import jax
import jax.numpy as jnp

from jaxkern.kernels.hyperparameters import Real, hyperparameter
from jaxkern.kernels.profiles import ProfileKernel


class Laplacian(ProfileKernel):
    """Laplacian kernel, `k(x, y) = exp(-gamma sum_f |x_f - y_f|)`.

    Parameters
    ----------
    gamma : float, array-like of shape (n_features,) or None, default=None
        Positive factor of the L1 distance. An array weights each feature separately, and None
        means `1 / n_features`.
    """

    gamma: Real = hyperparameter(None, weight_power=1)
    positive_definite = True
    differentiable = False
    term_degree = 1

    @staticmethod
    def term(x: jax.Array, y: jax.Array, difference: jax.Array) -> jax.Array:
        # JAX's abs has derivative 1 at zero, which would give equal points a nonzero gradient.
        return jnp.where(difference == 0, 0.0, jnp.abs(difference))

    def profile(self, distance: jax.Array) -> jax.Array:
        return jnp.exp(-self.gamma * distance)
