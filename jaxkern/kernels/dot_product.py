"""Kernels of the dot product."""

import numbers

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.kernels.base import Point
from jaxkern.kernels.hyperparameters import Real, hyperparameter
from jaxkern.kernels.profiles import DotProductKernel
from jaxkern.support.summation import sum_blockwise


class Linear(DotProductKernel):
    """Linear kernel, `k(x, y) = x . y`."""

    positive_definite = True
    differentiable = True

    def profile(self, dot: jax.Array) -> jax.Array:
        return dot


class Cosine(Linear):
    """Cosine similarity, `k(x, y) = x . y / (|x| |y|)`, or 0 if either point is zero."""

    def prepare(self, x: Point) -> Point:
        # Dividing by the largest entry first prevents overflow and underflow of the squares.
        scale = lax.stop_gradient(jnp.max(jnp.abs(x)))
        x = x / jnp.where(scale > 0, scale, 1)
        return x / jnp.sqrt(jnp.where(scale > 0, sum_blockwise(jnp.ravel(x * x)), 1))

    def prepare_pieces(self, x: Point, *remainders: Point) -> Point:
        # The remainders change the direction by less than one unit of roundoff.
        return self.prepare(x)


class Polynomial(DotProductKernel):
    """Polynomial kernel, `k(x, y) = (gamma x . y + coef0)^degree`.

    Parameters
    ----------
    degree : int, default=3
        Positive exponent. It is static, so it cannot be traced or trained.
    gamma : float, array-like of shape (n_features,) or None, default=None
        Positive factor of the dot product. An array weights each feature separately, and None
        means `1 / n_features`.
    coef0 : float, default=1.0
        The constant term. The kernel is positive definite if `coef0 >= 0`.
    """

    degree: int = eqx.field(static=True, default=3)
    gamma: Real = hyperparameter(None, weight_power=1)
    coef0: Real = hyperparameter(1.0, sign="any")
    differentiable = True

    def __check_init__(self) -> None:
        if not isinstance(self.degree, numbers.Real) or self.degree < 1 or self.degree % 1 != 0:
            raise ValueError(f"Polynomial: degree must be a positive integer, got {self.degree}.")

    @property
    def positive_definite(self) -> bool:
        # A traced coef0 could be negative, so definiteness is not guaranteed.
        return not isinstance(self.coef0, jax.core.Tracer) and bool(self.coef0 >= 0)

    def profile(self, dot: jax.Array) -> jax.Array:
        return (self.gamma * dot + self.coef0) ** int(self.degree)


class Sigmoid(DotProductKernel):
    """Sigmoid kernel, `k(x, y) = tanh(gamma x . y + coef0)`. It is not positive definite.

    Parameters
    ----------
    gamma : float, array-like of shape (n_features,) or None, default=None
        Positive factor of the dot product. An array weights each feature separately, and None
        means `1 / n_features`.
    coef0 : float, default=1.0
        The constant term.
    """

    gamma: Real = hyperparameter(None, weight_power=1)
    coef0: Real = hyperparameter(1.0, sign="any")
    differentiable = True

    def profile(self, dot: jax.Array) -> jax.Array:
        return jnp.tanh(self.gamma * dot + self.coef0)
