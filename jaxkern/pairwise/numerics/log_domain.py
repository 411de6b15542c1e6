"""Evaluation of a kernel as mantissa * exp(exponent), which does not underflow.

The exponentials are found in the function's jaxpr, so a user's kernel needs no logarithmic form.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxkern.support.jaxprs import bind_equation, interpret_jaxpr
from jaxkern.support.typing import PyTree

_MAX_SAFE_EXPONENT = 80.0
_REARRANGEMENTS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type"}


class LogScaledArray(NamedTuple):
    """The values mantissa * exp(exponent). Both arrays have the same shape."""

    mantissa: jax.Array
    exponent: jax.Array

    def to_array(self) -> jax.Array:
        """Return the values, which may underflow."""
        return self.mantissa * jnp.exp(self.exponent)

    def log(self) -> jax.Array:
        """Return the logarithms of the values."""
        return jnp.log(self.mantissa) + self.exponent

    def compute_log_magnitude(self) -> jax.Array:
        """Return the logarithms of the absolute values."""
        return LogScaledArray(jnp.abs(self.mantissa), self.exponent).log()

    def add(self, other: "LogScaledArray") -> "LogScaledArray":
        """Return the elementwise sum."""
        exponent = jnp.maximum(self._mask_exponent(), other._mask_exponent())
        mantissa = self._rescale_mantissa(exponent) + other._rescale_mantissa(exponent)
        return LogScaledArray(mantissa, exponent)

    def sum(self, axes: int | Sequence[int]) -> "LogScaledArray":
        """Return the sum over `axes`."""
        exponent = self._mask_exponent().max(axes, keepdims=True)
        return LogScaledArray(self._rescale_mantissa(exponent).sum(axes), exponent.squeeze(axes))

    def _mask_exponent(self) -> jax.Array:
        # A zero must not determine the common exponent, or the other terms could underflow.
        lowest = jnp.finfo(self.exponent.dtype).min
        exponent = jnp.where(self.mantissa == 0, lowest, jnp.maximum(self.exponent, lowest))
        return lax.stop_gradient(exponent)

    def _rescale_mantissa(self, exponent: jax.Array) -> jax.Array:
        return self.mantissa * jnp.exp(jnp.minimum(self.exponent - exponent, _MAX_SAFE_EXPONENT))


_Value = jax.Array | LogScaledArray


def as_log_scaled(values: _Value) -> LogScaledArray:
    """Return an array with an exponent of zero, and a `LogScaledArray` unchanged."""
    if isinstance(values, LogScaledArray):
        return values
    return LogScaledArray(jnp.asarray(values), jnp.zeros_like(values))


def trace_log_scaled(function: Callable[..., jax.Array]) -> Callable[..., LogScaledArray]:
    """Return `function`, with the exponentials that are factors of its result left unapplied."""

    def evaluate_jaxpr(*arguments: PyTree) -> LogScaledArray:
        jaxpr = jax.make_jaxpr(function)(*arguments)
        return as_log_scaled(interpret_jaxpr(jaxpr, jax.tree.leaves(arguments), _apply_equation)[0])

    return evaluate_jaxpr


def _apply_equation(equation: core.JaxprEqn, inputs: list[_Value]) -> Sequence[_Value]:
    arrays = [value.to_array() if isinstance(value, LogScaledArray) else value for value in inputs]
    if equation.primitive.name == "exp":
        return [LogScaledArray(jnp.ones_like(arrays[0]), arrays[0])]
    if any(isinstance(value, LogScaledArray) for value in inputs):
        result = _apply_log_scaled_rule(equation, inputs, arrays)
        if result is not None:
            return [LogScaledArray(*jnp.broadcast_arrays(*result))]
    return bind_equation(equation, arrays)


def _apply_log_scaled_rule(
    equation: core.JaxprEqn, inputs: list[_Value], arrays: list[jax.Array]
) -> tuple[jax.Array, jax.Array] | None:
    """Return the mantissa and exponent of the output, or None if the primitive has no rule."""

    def bind_to(*operands: jax.Array) -> jax.Array:
        return bind_equation(equation, operands)[0]

    name, params = equation.primitive.name, equation.params
    a, b = as_log_scaled(inputs[0]), as_log_scaled(inputs[-1])
    if name == "convert_element_type" and not jnp.issubdtype(params["new_dtype"], jnp.floating):
        return None
    if name in _REARRANGEMENTS:
        return bind_to(a.mantissa), bind_to(a.exponent)
    select = functools.partial(bind_to, arrays[0])
    rules: dict[str, Callable[[], tuple[jax.Array, jax.Array]]] = {
        "add": lambda: a.add(b),
        "sub": lambda: a.add(LogScaledArray(-b.mantissa, b.exponent)),
        "mul": lambda: (a.mantissa * b.mantissa, a.exponent + b.exponent),
        "div": lambda: (a.mantissa / b.mantissa, a.exponent - b.exponent),
        "neg": lambda: (-a.mantissa, a.exponent),
        "sqrt": lambda: (bind_to(a.mantissa), a.exponent / 2),
        "square": lambda: (bind_to(a.mantissa), a.exponent * 2),
        "integer_pow": lambda: (bind_to(a.mantissa), a.exponent * params["y"]),
        "pow": lambda: (bind_to(a.mantissa, arrays[1]), a.exponent * arrays[1]),
        "reduce_sum": lambda: a.sum(params["axes"]),
        "reduce_prod": lambda: (bind_to(a.mantissa), a.exponent.sum(params["axes"])),
        "select_n": lambda: jax.tree.map(select, *map(as_log_scaled, inputs[1:])),
    }
    return rules[name]() if name in rules else None
