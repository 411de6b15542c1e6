"""Conversion of a fitted polynomial to the input's coordinates, and of a conic to an ellipse."""

from typing import NamedTuple

import numpy as np

from jaxkern.models.implicit_surface.normalization import Normalization
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array


@register_pickling
class Ellipse(NamedTuple):
    """An ellipse in the input's coordinates. Every field is zero if `exists` is false.

    Attributes
    ----------
    centre : array of shape (2,)
        The center.
    axes : array of shape (2,)
        The lengths of the semi-major and the semi-minor axis.
    angle : scalar array
        The angle of the major axis, from the first coordinate toward the second, in [0, pi).
    exists : bool scalar array
        Whether the conic is a real ellipse.
    """

    centre: Array
    axes: Array
    angle: Array
    exists: Array


def denormalize_polynomial(
    coefficients: Array, powers: np.ndarray, normalization: Normalization
) -> Array:
    """Convert (n_monomials, n_equations) coefficients from normalized to input coordinates."""
    from scipy.special import comb

    xp, dtype = get_array_namespace(coefficients, normalization), coefficients.dtype
    shift = -normalization.denormalize_points(0) / normalization.scale
    # By the binomial theorem, a monomial of z contributes to all monomials of x that divide it.
    transform = xp.ones((len(powers),) * 2, dtype)
    for axis, column in enumerate(powers.T):
        shift_powers = shift[axis] ** np.maximum(column - column[:, None], 0)
        transform = transform * comb(column, column[:, None]).astype(dtype) * shift_powers
    shifted = (transform[:, :, None] * coefficients).sum(1)
    return shifted * normalization.scale ** (1 - powers.sum(1, keepdims=True))


def convert_conic_to_ellipse(coefficients: Array, normalization: Normalization) -> Ellipse:
    """Return the ellipse of the coefficients of 1, u, v, u^2, uv, v^2 in normalized coordinates."""
    xp = get_array_namespace(coefficients, normalization)
    one, u, v, uu, uv, vv = coefficients * xp.where(coefficients[3] + coefficients[5] < 0, -1, 1)
    determinant = 4 * uu * vv - uv * uv
    divisor = xp.where(determinant > 0, determinant, 1)
    center = xp.stack([uv * v - 2 * vv * u, uv * u - 2 * uu * v]) / divisor
    minimum = one + (u * center[0] + v * center[1]) / 2
    exists = (determinant > 0) & (minimum < 0)
    max_eigenvalue = xp.where(exists, (uu + vv + xp.hypot(uu - vv, uv)) / 2, 1)
    inverse_eigenvalues = xp.stack([4 * max_eigenvalue / divisor, 1 / max_eigenvalue])
    axes = xp.sqrt(xp.where(exists, -minimum, 0) * inverse_eigenvalues) * normalization.scale
    angle = xp.arctan2(-uv, vv - uu) / 2 % np.pi
    return Ellipse(normalization.denormalize_points(center) * exists, axes, angle * exists, exists)
