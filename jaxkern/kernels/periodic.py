"""The periodic kernel."""

import jax
import jax.numpy as jnp

from jaxkern.kernels.base import Point
from jaxkern.kernels.hyperparameters import Real, hyperparameter
from jaxkern.kernels.profiles import DistanceKernel


class Periodic(DistanceKernel):
    """Periodic kernel, `k(x, y) = exp(-2 sum_f sin^2(pi (x_f - y_f) / period) / length_scale^2)`.

    Each feature is mapped onto a circle, where the sum is a squared distance, so Gram matrices are
    computed by matrix products.

    Parameters
    ----------
    length_scale : float or array-like of shape (n_features,), default=1.0
        Positive distance scale. An array scales each feature separately.
    period : float or array-like of shape (n_features,), default=1.0
        Positive period. An array gives each feature its own.
    """

    length_scale: Real = hyperparameter(1.0, per_feature=True)
    period: Real = hyperparameter(1.0, per_feature=True)
    positive_definite = True
    differentiable = True
    shift_invariant = True

    def prepare(self, x: Point) -> Point:
        return self.prepare_pieces(x)

    def prepare_pieces(self, x: Point, *remainders: Point) -> Point:
        # fmod is exact, so the phase has the same accuracy at any distance from the origin.
        offset = sum(jnp.fmod(jnp.atleast_1d(part), self.period) for part in (x, *remainders))
        phase = 2 * jnp.pi / self.period * offset
        return (jnp.stack([jnp.cos(phase), jnp.sin(phase)]) / self.length_scale).ravel()

    def profile(self, squared_distance: jax.Array) -> jax.Array:
        return jnp.exp(-0.5 * squared_distance)
