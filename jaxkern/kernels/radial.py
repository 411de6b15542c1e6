"""Kernels of the Euclidean distance."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxkern.kernels.hyperparameters import Real, hyperparameter
from jaxkern.kernels.profiles import DistanceKernel, safe_sqrt

_MAX_ORDER = 10
# Above this the Matern polynomial could overflow, and the exponential has already underflowed.
_MAX_POLYNOMIAL_VALUE = 1e30


class RBF(DistanceKernel):
    """Gaussian kernel, `k(x, y) = exp(-gamma |x - y|^2)`.

    Parameters
    ----------
    gamma : float, array-like of shape (n_features,) or None, default=None
        Positive factor of the squared distance. An array weights each feature separately, and None
        means `1 / n_features`.
    """

    gamma: Real = hyperparameter(None, weight_power=1)
    positive_definite = True
    differentiable = True

    def profile(self, squared_distance: jax.Array) -> jax.Array:
        return jnp.exp(-self.gamma * squared_distance)


class Matern(DistanceKernel):
    """Matérn kernel, `k(x, y) = p(r) exp(-r)` with `r = sqrt(2 nu) |x - y| / length_scale`.

    The polynomial `p` is 1 for `nu=0.5`, `1 + r` for `nu=1.5` and `1 + r + r^2 / 3` for `nu=2.5`.

    Parameters
    ----------
    length_scale : float or array-like of shape (n_features,), default=1.0
        Positive distance scale. An array scales each feature separately.
    nu : float, default=1.5
        The smoothness: one of 0.5, 1.5, ..., 10.5, or infinity for the limit
        `exp(-|x - y|^2 / (2 length_scale^2))`. It is static, so it cannot be traced or trained.
    """

    length_scale: Real = hyperparameter(1.0, weight_power=-2)
    nu: float = eqx.field(static=True, default=1.5, converter=float)
    positive_definite = True

    def __check_init__(self) -> None:
        if self.nu != math.inf and self.nu - 0.5 not in range(_MAX_ORDER + 1):
            raise ValueError(
                f"Matern: nu must be one of 0.5, 1.5, ... {_MAX_ORDER}.5 or infinity, "
                f"got {self.nu}."
            )

    @property
    def differentiable(self) -> bool:
        return self.nu > 1

    def profile(self, squared_distance: jax.Array) -> jax.Array:
        if self.nu == math.inf:
            return jnp.exp(-0.5 / self.length_scale**2 * squared_distance)
        squared = 2 * self.nu / self.length_scale**2 * squared_distance
        r = safe_sqrt(squared)
        order = int(self.nu)
        if order == 0:
            return jnp.exp(-r)
        bounded = jnp.minimum(r, _MAX_POLYNOMIAL_VALUE ** (1 / order))
        polynomial = _compute_matern_coefficient(order, order) * bounded
        for power in range(order - 1, 0, -1):
            polynomial = (polynomial + _compute_matern_coefficient(order, power)) * bounded
        # safe_sqrt drops the derivative at zero, which second derivatives at x = y depend on.
        linear_term = jnp.where(squared > 0, 0, squared / (4 - 4 * self.nu))
        return (1 + polynomial + linear_term) * jnp.exp(-r)


class RationalQuadratic(DistanceKernel):
    """Rational quadratic kernel, `k(x, y) = (1 + |x - y|^2 / (2 alpha length_scale^2))^-alpha`.

    Parameters
    ----------
    length_scale : float or array-like of shape (n_features,), default=1.0
        Positive distance scale. An array scales each feature separately.
    alpha : float, default=1.0
        Positive shape parameter. The kernel approaches a Gaussian as it increases.
    """

    length_scale: Real = hyperparameter(1.0, weight_power=-2)
    alpha: Real = hyperparameter(1.0)
    positive_definite = True
    differentiable = True

    def profile(self, squared_distance: jax.Array) -> jax.Array:
        # A plain power would multiply the rounding error of 1 + scaled by alpha.
        scaled = 0.5 / (self.alpha * self.length_scale**2) * squared_distance
        return jnp.exp(-self.alpha * jnp.log1p(scaled))


def _compute_matern_coefficient(order: int, power: int) -> float:
    return 2**power * math.comb(order, power) / math.perm(2 * order, power)
