"""Normalization of points to zero mean and unit scale, which float32 requires."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.pairwise import Points, as_point_sets
from jaxkern.support.order_statistics import compute_weighted_quantile
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Array, ArrayLike
from jaxkern.support.validation import as_array

# Points beyond this multiple of the median radius are excluded from the mean and the scale.
_TRIM_RADIUS = 10
_RESIDUAL_EPS_MULTIPLE = 32


def validate_point_matrix(x: ArrayLike, dimensions: int | None = None) -> Points:
    """Return points of shape (n_points, dimensions), or raise ValueError."""
    (points,) = as_point_sets(x=as_array(x, "x"))
    shape = points.values.shape
    if len(shape) != 2 or dimensions not in (None, shape[1]):
        raise ValueError(
            f"x must have shape (n_points, {dimensions or 'n_dimensions'}), got {shape}."
        )
    return points


@register_pickling
class Normalization(NamedTuple):
    """The map x -> (x - origin - center) / scale. Two offsets give twice the precision."""

    origin: jax.Array
    center: jax.Array
    scale: jax.Array

    @classmethod
    def from_points(cls, x: Points, weights: jax.Array) -> tuple["Normalization", jax.Array]:
        """Return the normalization of the central points, and weights that are zero elsewhere."""
        half_sum = weights.sum() / 2
        origin = jax.vmap(compute_weighted_quantile, (1, None, None))(x.values, weights, half_sum)
        shifted = sum(x.cast_residuals, x.values - origin)
        radii = abs(shifted).max(1)
        radius = compute_weighted_quantile(radii, weights, half_sum)
        radius = jnp.where(radius > 0, radius, jnp.where(weights > 0, radii, 0).max())
        trimmed = jnp.where(radii <= _TRIM_RADIUS * radius, weights, 0)
        radius, fractions = jnp.where(radius > 0, radius, 1), trimmed[:, None] / trimmed.sum()
        scaled = jnp.where(fractions > 0, shifted / radius, 0)
        center = (fractions * scaled).sum(0)
        scale = jnp.sqrt((fractions * (scaled - center) ** 2).sum(0).mean())
        return cls(origin, center * radius, jnp.where(scale > 0, scale, 1) * radius), trimmed

    def create_identity(self) -> "Normalization":
        """Return the identity map, with the same shapes and dtype."""
        return Normalization(0 * self.origin, 0 * self.center, jnp.ones_like(self.scale))

    def normalize_points(self, x: Points) -> jax.Array:
        """Return the points in normalized coordinates."""
        return (sum(x.cast_residuals, x.values - self.origin) - self.center) / self.scale

    def denormalize_points(self, z: Array | int) -> jax.Array:
        """Return normalized points in the input's coordinates."""
        return self.origin + (self.center + z * self.scale)

    def estimate_rounding_error(self, x: Points) -> jax.Array:
        """Return the rounding error of a normalized residual, including that of the input."""
        offset = 0 if x.cast_residuals else abs(self.origin).max() / self.scale
        return np.finfo(x.values.dtype).eps * (_RESIDUAL_EPS_MULTIPLE + offset)
