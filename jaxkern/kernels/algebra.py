"""Sums, products, scalings and powers of kernels."""

import abc

import equinox as eqx
import jax

from jaxkern.kernels.base import Kernel, Point
from jaxkern.kernels.hyperparameters import Real, hyperparameter


class Combination(Kernel):
    """A function of other kernels' values at the same two points."""

    parts: tuple[Kernel, ...]

    @abc.abstractmethod
    def combine_values(self, *values: jax.Array) -> jax.Array:
        """Return this kernel's value, elementwise, from the values of `parts`."""

    def check_shape(self, x: Point) -> None:
        for part in self.parts:
            part.check_shape(x)

    def prepare(self, x: Point) -> Point:
        return tuple(part.prepare(x) for part in self.parts)

    def pair(self, x: Point, y: Point) -> jax.Array:
        return self.combine_values(
            *(part.pair(a, b) for part, a, b in zip(self.parts, x, y, strict=True))
        )

    @property
    def symmetric(self) -> bool:
        return all(part.symmetric for part in self.parts)

    @property
    def positive_definite(self) -> bool:
        return all(part.positive_definite for part in self.parts)

    @property
    def indefinite(self) -> bool:
        return any(part.indefinite for part in self.parts)


class Sum(Combination):
    """`first + second`."""

    def combine_values(self, *values: jax.Array) -> jax.Array:
        return values[0] + values[1]


class Product(Combination):
    """`first * second`."""

    def combine_values(self, *values: jax.Array) -> jax.Array:
        return values[0] * values[1]


class Scaled(Combination):
    """`factor * kernel`."""

    factor: Real = hyperparameter(sign="non-negative")

    def combine_values(self, *values: jax.Array) -> jax.Array:
        return self.factor * values[0]


class Offset(Combination):
    """`kernel + constant`."""

    constant: Real = hyperparameter(sign="non-negative")

    def combine_values(self, *values: jax.Array) -> jax.Array:
        return values[0] + self.constant


class Power(Combination):
    """`kernel ** exponent`. Only an integer exponent is guaranteed to preserve definiteness."""

    exponent: float = eqx.field(static=True)

    def combine_values(self, *values: jax.Array) -> jax.Array:
        return values[0] ** (int(self.exponent) if self.exponent.is_integer() else self.exponent)

    @property
    def positive_definite(self) -> bool:
        return self.exponent.is_integer() and self.parts[0].positive_definite
