"""Code that a user might write. The reference pickles name it, so its names never change."""

import equinox as eqx
import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern import kernels


def compute_cauchy(x, y):
    return 1 / (1 + jnp.sum((x - y) ** 2))


def apply_layer(params, x):
    return jnp.tanh(params["weights"] @ x)


def compute_linear_gram(x, y):
    return x @ y.T


class WeightedKernel(kernels.Kernel):
    """A subclass with array, kernel and static fields."""

    weights: jax.Array
    inner: kernels.Kernel
    label: str = eqx.field(static=True, default="weighted")

    def pair(self, x, y):
        return self.inner(self.weights * x, self.weights * y)


class SubclassedSVC(jk.SVC):
    """Inherits the private fitted attributes of its base class."""
