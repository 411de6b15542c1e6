"""First-order (Sampson) distances |f| / |grad f| from points to the zero set of equations.

Coefficients have shape (n_features, n_equations), scaled to a mean squared gradient of one. Points
are on the last axis, so that each formula is one vectorized loop over them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.models.implicit_surface.bases import FeatureEvaluation

# Prevents 0 / 0 at singular points.
_MIN_SQUARED_GRADIENT = 1e-6
# An unrolled sum fuses with the operations before and after it.
_MAX_UNROLLED_TERMS = 10


class Linearization(NamedTuple):
    """The zero set, linearized at each point."""

    distances: jax.Array
    corrections: jax.Array
    """Shape (n_dimensions, n_points): each point minus its projection."""
    normals: jax.Array
    """Shape (codimension, n_dimensions, n_points), orthonormal."""


def sum_first_axis(terms: jax.Array) -> jax.Array:
    """Return the sum over the first axis, unrolled if that axis is short."""
    return sum(terms[1:], terms[0]) if len(terms) <= _MAX_UNROLLED_TERMS else terms.sum(0)


def combine_features(coefficients: jax.Array, features: jax.Array) -> jax.Array:
    """Contract (n_features, ..., n_points) `features` to shape (n_equations, ..., n_points)."""
    if len(features) > _MAX_UNROLLED_TERMS:
        return jnp.tensordot(coefficients.T, features, 1)
    terms = list(map(jnp.multiply.outer, coefficients, features))
    return sum(terms[1:], terms[0])


def compute_squared_gradients(features: FeatureEvaluation, coefficients: jax.Array) -> jax.Array:
    """Return |grad f|^2 at each point, for one equation."""
    gradients = combine_features(coefficients, features.gradients)[0]
    return sum_first_axis(gradients**2) + _MIN_SQUARED_GRADIENT


def linearize_surface(
    features: FeatureEvaluation, coefficients: jax.Array, codimension: int
) -> Linearization:
    """Return the linearization along the `codimension` directions with the largest gradients."""
    values, gradients = (combine_features(coefficients, array) for array in features)
    if codimension == 1:
        signed = values[0] * lax.rsqrt(compute_squared_gradients(features, coefficients))
        norms = jnp.sqrt(sum_first_axis(gradients[0] ** 2))
        normals = gradients / jnp.where(norms > 0, norms, 1)
        return Linearization(_replace_nan_with_inf(abs(signed)), normals[0] * signed, normals)
    scatters = jnp.nan_to_num(jnp.einsum("eap,ebp->pab", gradients, gradients))
    eigenvalues, normals = (array[..., -codimension:].T for array in jnp.linalg.eigh(scatters))
    eigenvalues += _MIN_SQUARED_GRADIENT
    steps = (normals * sum_first_axis(gradients * values[:, None])).sum(1) / eigenvalues
    # Values outside the span of the gradients also imply a distance, as at the center of a circle.
    lower_bounds = sum_first_axis(values**2) / (4 * eigenvalues[-1])
    distances = _replace_nan_with_inf(jnp.sqrt(jnp.maximum(sum_first_axis(steps**2), lower_bounds)))
    return Linearization(distances, sum_first_axis(normals * steps[:, None]), normals)


def compute_distance_jacobian(features: FeatureEvaluation, coefficients: jax.Array) -> jax.Array:
    """Return the signed distances' Jacobian in the coefficients of one equation.

    The shape is (n_features + 1, n_points), and the last row holds the signed distances.
    """
    values, gradients = (combine_features(coefficients, array) for array in features)
    inverse_norms = lax.rsqrt(compute_squared_gradients(features, coefficients))
    products = sum_first_axis((gradients * features.gradients).swapaxes(0, 1))
    signed = values * inverse_norms
    jacobian = (features.values - signed * inverse_norms * products) * inverse_norms
    return jnp.vstack([jacobian, signed])


def _replace_nan_with_inf(distances: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(distances), np.inf, distances)
