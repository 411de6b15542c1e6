"""Kernels on transformed points."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxkern.kernels import hyperparameters
from jaxkern.kernels.base import Kernel, Point
from jaxkern.kernels.hyperparameters import Real, hyperparameter
from jaxkern.support.callables import Function
from jaxkern.support.pickling import register_pickling


class Mapped(Kernel):
    """The kernel `k(f(x), f(y))` that `Kernel.on` and `Kernel.rescaled` return."""

    kernel: Kernel
    function: Function

    def __init__(self, kernel: Kernel, feature_map: Callable[[Point], Point]):
        self.kernel = kernel
        self.function = Function(feature_map)

    @property
    def feature_map(self) -> Callable[[Point], Point]:
        """The map `f`, with the current values of its weights."""
        return self.function.unwrap()

    def prepare(self, x: Point) -> Point:
        features = self.function(x)
        self.kernel.check_shape(features)
        return self.kernel.prepare(features)

    def pair(self, x: Point, y: Point) -> jax.Array:
        return self.kernel.pair(x, y)

    @property
    def symmetric(self) -> bool:
        return self.kernel.symmetric

    @property
    def positive_definite(self) -> bool:
        return self.kernel.positive_definite

    @property
    def indefinite(self) -> bool:
        return self.kernel.indefinite


@register_pickling
class FeatureScales(eqx.Module):
    """The map `x -> scales * x`, along the last axis of a point."""

    scales: Real = hyperparameter(sign="any", per_feature=True)

    def __check_init__(self) -> None:
        hyperparameters.check_hyperparameters(self)

    def __call__(self, x: jax.Array) -> jax.Array:
        hyperparameters.check_feature_count(self, jnp.atleast_1d(x).shape[-1])
        return x * self.scales
