"""Robust losses of a standardized residual, and their IRLS weights."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support import validation
from jaxkern.support.api_boundary import use_standard_promotion
from jaxkern.support.typing import ArrayLike

LossName = Literal["squared", "log_cosh", "huber", "absolute"]
LossFunction = Callable[[jax.Array], jax.Array]
Loss = LossName | LossFunction

DEFAULT_SMOOTHING = 1e-3
_MIN_MAGNITUDE = 1e-10


@use_standard_promotion
def log_cosh(z: ArrayLike) -> jax.Array:
    """Compute log(cosh(z)), without overflow for large z or cancellation for small z.

    Parameters
    ----------
    z : array of any shape
        The residuals, divided by their scale.

    Returns
    -------
    array of the shape of `z`
    """
    magnitude = abs(_convert_to_float(z))
    near_zero = jnp.log1p(2 * jnp.sinh(jnp.minimum(magnitude, 2) / 2) ** 2)
    far_from_zero = magnitude + jnp.log1p(jnp.exp(-2 * magnitude)) - float(np.log(2))
    return jnp.where(magnitude < 1, near_zero, far_from_zero)


@use_standard_promotion
def huber(z: ArrayLike, knee: float = 1.345) -> jax.Array:
    """Compute the Huber loss: ``z**2 / 2`` up to `knee`, and ``knee * (|z| - knee / 2)`` beyond.

    Parameters
    ----------
    z : array of any shape
        The residuals, divided by their scale.
    knee : float, default=1.345
        The magnitude at which the loss becomes linear. The default has 95% efficiency for normal
        noise.

    Returns
    -------
    array of the shape of `z`
    """
    magnitude = abs(_convert_to_float(z))
    clipped = jnp.where(magnitude < knee, magnitude, knee)
    return clipped * (magnitude - clipped / 2)


@use_standard_promotion
def smoothed_absolute(z: ArrayLike, smoothing: float = DEFAULT_SMOOTHING) -> jax.Array:
    """Compute ``sqrt(z**2 + smoothing)``, a differentiable approximation of ``|z|``.

    Parameters
    ----------
    z : array of any shape
        The residuals, divided by their scale.
    smoothing : float, default=1e-3
        The squared width of the quadratic region around zero.

    Returns
    -------
    array of the shape of `z`
    """
    return jnp.hypot(_convert_to_float(z), smoothing**0.5)


def _convert_to_float(z: ArrayLike) -> jax.Array:
    array = validation.as_array(z, "z")
    return jnp.asarray(array, validation.get_working_dtype([array]))


def _compute_squared_loss(z: jax.Array) -> jax.Array:
    return z * z / 2


_LOSSES_BY_NAME: dict[LossName, LossFunction] = {
    "squared": _compute_squared_loss,
    "log_cosh": log_cosh,
    "huber": huber,
    "absolute": smoothed_absolute,
}


def get_loss_function(loss: Loss) -> LossFunction:
    """Return a callable `loss` unchanged, or the loss of that name. Raise ValueError otherwise."""
    if callable(loss):
        return loss
    validation.check_choice("loss", loss, LossName)
    return _LOSSES_BY_NAME[loss]


def compute_irls_weights(loss: LossFunction, z: jax.Array) -> jax.Array:
    """Return loss'(z) / z divided by its limit at zero, or 0 where z is not finite."""
    magnitudes = jnp.maximum(jnp.append(abs(z), 0), _MIN_MAGNITUDE)
    weights = jax.vmap(jax.grad(loss))(magnitudes) / magnitudes
    return jnp.where(jnp.isfinite(z), weights[:-1] / weights[-1], 0)
