"""Kernels that are a scalar profile of a sum over features."""

import abc
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import hyperparameters
from jaxkern.kernels.base import Kernel, Point
from jaxkern.support.pytrees import replace_fields


class ProfileKernel(Kernel):
    """Base class for `k(x, y) = profile(sum_f w_f term(x_f, y_f))`, on vectors or scalars.

    A subclass implements `term` and `profile`. The weights `w` come from a `hyperparameter` with a
    `weight_power`, and are 1 otherwise.
    """

    symmetric = True
    needs_non_negative: ClassVar[bool] = False
    """Whether negative features are rejected."""
    term_degree: ClassVar[int | None] = None
    """The `p` for which `term(s x, s y) = |s|^p term(x, y)`, if there is one."""

    @staticmethod
    @abc.abstractmethod
    def term(x: jax.Array, y: jax.Array, difference: jax.Array) -> jax.Array:
        """Return each feature's contribution. It must be symmetric, with `term(0, 0, 0) = 0`.

        Parameters
        ----------
        x, y : jax.Array
            Feature values with broadcastable shapes.
        difference : jax.Array
            `x - y`, which may be more accurate than subtracting the rounded `x` and `y`.

        Returns
        -------
        jax.Array
            The elementwise terms.
        """

    @abc.abstractmethod
    def profile(self, total: jax.Array, /) -> jax.Array:
        """Return the kernel's value from the sum over features.

        Parameters
        ----------
        total : jax.Array of shape ()
            The weighted sum of `term`.

        Returns
        -------
        jax.Array of shape ()
            The value `k(x, y)`.
        """

    def check_shape(self, x: Point) -> None:
        name = type(self).__name__
        if not hasattr(x, "shape"):
            raise ValueError(f"{name} takes points that are arrays, got a {type(x).__name__}.")
        if len(x.shape) > 1:
            raise ValueError(
                f"{name} takes points that are vectors, but each point has shape {x.shape}. "
                "Reshape the data to (n_points, n_features), or use kernel.on(jax.numpy.ravel)."
            )
        hyperparameters.check_feature_count(self, x.size)

    def split_weights(self, feature_count: int) -> tuple[Self, jax.Array | None]:
        """Separate the per-feature weights from the hyperparameters that `profile` reads.

        Parameters
        ----------
        feature_count : int
            The number of features, which determines the value of a hyperparameter that is None.

        Returns
        -------
        kernel : ProfileKernel
            This kernel with a scalar in place of each weighting hyperparameter.
        weights : jax.Array of shape (feature_count,) or None
            The weights `w`, or None if they are all 1.
        """
        kernel, weights = self, None
        for name, value, spec in hyperparameters.get_hyperparameters(self):
            if spec.weight_power is not None and value is None:
                kernel = replace_fields(kernel, **{name: 1 / feature_count})
            elif spec.weight_power is not None and np.ndim(value) == 1:
                kernel = replace_fields(kernel, **{name: 1.0})
                weights = value**spec.weight_power * (1 if weights is None else weights)
        return kernel, weights

    def pair(self, x: Point, y: Point) -> jax.Array:
        kernel, weights = self.split_weights(jnp.size(x))
        terms = self.term(x, y, x - y)
        return kernel.profile(jnp.sum(terms if weights is None else weights * terms))


class DistanceKernel(ProfileKernel):
    """Base class for `k(x, y) = profile(|x - y|^2)`.

    A subclass implements `profile`, a function of the squared distance. Its Gram matrices are then
    computed by matrix products, and by the fused GPU backend where that supports `profile`.
    """

    term_degree = 2

    @staticmethod
    def term(x: jax.Array, y: jax.Array, difference: jax.Array) -> jax.Array:
        return difference * difference


class DotProductKernel(ProfileKernel):
    """Base class for `k(x, y) = profile(x . y)`.

    A subclass implements `profile`, a function of the dot product. Its Gram matrices are then
    computed by matrix products, and by the fused GPU backend where that supports `profile`.
    """

    term_degree = 2

    @staticmethod
    def term(x: jax.Array, y: jax.Array, difference: jax.Array) -> jax.Array:
        return x * y


def safe_sqrt(squared: jax.Array) -> jax.Array:
    """Return the square root, with derivative 0 at 0, where `jnp.sqrt` gives NaN gradients.

    Parameters
    ----------
    squared : jax.Array
        Non-negative values of any shape, such as squared distances.

    Returns
    -------
    jax.Array
        The elementwise square root, or 0 where `squared` is not positive.
    """
    is_positive = squared > 0
    return jnp.where(is_positive, jnp.sqrt(jnp.where(is_positive, squared, 1)), 0)
