"""Explicit features of a kernel. In a Gram matrix, any null vector would be a zero-error fit."""

import abc
import itertools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.kernels import Kernel, Linear, Polynomial
from jaxkern.kernels.hyperparameters import cast_float_leaves
from jaxkern.models.whitening import compute_whitening
from jaxkern.pairwise import gram, jacobian_gram
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import contains_tracer


class FeatureEvaluation(NamedTuple):
    """The features of a set of points, and their gradients. Feature 0 is the only constant."""

    values: jax.Array
    """Shape (n_features, n_points)."""
    gradients: jax.Array
    """Shape (n_features, n_dimensions, n_points)."""


class Basis(eqx.Module):
    """A feature map phi, for which f(x) = coefficients . phi(x)."""

    @abc.abstractmethod
    def evaluate_features(self, z: jax.Array) -> FeatureEvaluation:
        """Return the features of normalized points of shape (n_points, n_dimensions)."""

    def evaluate_whitened(self, z: jax.Array, roots: jax.Array | None) -> FeatureEvaluation:
        """Return the features with gradients along unit-noise axes, for covariances R R'.

        `roots` holds each point's R, or is None for isotropic noise.
        """
        values, gradients = self.evaluate_features(z)
        if roots is not None:
            gradients = (gradients[:, None] * roots.T).sum(2)
        return FeatureEvaluation(values, gradients)


def get_polynomial_degree(kernel: Kernel) -> int | None:
    """Return d if the kernel and a constant span all polynomials of degree d, or else None."""
    if type(kernel) is Linear:
        return 1
    if type(kernel) is Polynomial and (contains_tracer(kernel.coef0) or kernel.coef0 > 0):
        return int(kernel.degree)
    return None


@register_pickling
class Monomials(Basis):
    """The features of a polynomial kernel, in the order of scikit-learn's PolynomialFeatures."""

    weights: jax.Array
    dimensions: int = eqx.field(static=True)
    degree: int = eqx.field(static=True)

    def __init__(self, kernel: Kernel, dimensions: int, degree: int, dtype: np.dtype):
        self.dimensions, self.degree = dimensions, degree
        gamma, coef0 = getattr(kernel, "gamma", 1.0), getattr(kernel, "coef0", 1.0)
        gamma = jnp.broadcast_to(1 / dimensions if gamma is None else gamma, (dimensions,))
        multinomials = [
            math.factorial(degree) / math.prod(map(math.factorial, np.bincount(factors)))
            for factors in self.factors
        ]
        squares = jnp.append(1, gamma / coef0)[self.factors].prod(1) * np.array(multinomials)
        self.weights = jnp.sqrt(squares).astype(dtype)

    @property
    def factors(self) -> np.ndarray:
        """For each monomial, the indices of its `degree` factors in the vector (1, z)."""
        indices = range(self.dimensions + 1)
        return np.array(list(itertools.combinations_with_replacement(indices, self.degree)))

    @property
    def powers(self) -> np.ndarray:
        """For each monomial, the power of each coordinate."""
        return (self.factors[:, :, None] == 1 + np.arange(self.dimensions)).sum(1)

    def evaluate_features(self, z: jax.Array) -> FeatureEvaluation:
        def evaluate_shifted(shift: jax.Array) -> jax.Array:
            entries = jnp.vstack([jnp.ones_like(z[:, 0]), z.T + shift[:, None]])
            return math.prod((entries[row] for row in self.factors.T), start=self.weights[:, None])

        def differentiate_along(axis: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.jvp(evaluate_shifted, [jnp.zeros_like(axis)], [axis])

        axes = jnp.eye(self.dimensions, dtype=z.dtype)
        return FeatureEvaluation(*jax.vmap(differentiate_along, out_axes=(None, 1))(axes))


@register_pickling
class LandmarkFeatures(Basis):
    """A constant, and the whitened kernel values at landmarks. Dropped directions are zero."""

    kernel: Kernel
    landmarks: jax.Array
    whitening: jax.Array
    jaxpr_hash: str = eqx.field(static=True)
    """Part of the compilation cache key, so that a changed user function is traced again."""

    def __init__(
        self, kernel: Kernel, z: jax.Array, weights: jax.Array, count: int, jaxpr_hash: str
    ):
        self.kernel, self.jaxpr_hash = cast_float_leaves(kernel, z.dtype), jaxpr_hash
        self.landmarks = sample_farthest_points(z, weights > 0, count)
        matrix = gram(self.kernel, self.landmarks)
        self.whitening = compute_whitening(matrix, np.ones(count, bool), flip_negatives=True).basis

    def evaluate_features(self, z: jax.Array) -> FeatureEvaluation:
        values = self.whitening.T @ gram(self.kernel, z, self.landmarks).T
        gradients = jacobian_gram(self.kernel, z, self.landmarks)
        gradients = jnp.einsum("lf,pld->fdp", self.whitening, gradients)
        return FeatureEvaluation(jnp.insert(values, 0, 1, 0), jnp.insert(gradients, 0, 0, 0))


def sample_farthest_points(z: jax.Array, is_candidate: jax.Array, count: int) -> jax.Array:
    """Return `count` candidate points, each at the maximum distance from those before it."""

    def select_next(squared_distances: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        point = z[squared_distances.argmax()]
        return jnp.fmin(squared_distances, ((z - point) ** 2).sum(1)), point

    initial_distances = jnp.where(is_candidate, np.inf, -1).astype(z.dtype)
    return lax.scan(select_next, initial_distances, length=count)[1]
