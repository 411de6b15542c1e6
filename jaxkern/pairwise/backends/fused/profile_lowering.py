"""Lowering of a kernel's profile to the operations that Mosaic GPU supports."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxkern.support import jaxprs
from jaxkern.support.typing import PyTree, Scalar


class UnsupportedError(ValueError):
    """The fused kernel does not support the problem. The message gives the reason."""


def _compute_log1p(x: jax.Array) -> jax.Array:
    z = x / (2 + x)
    series = z * (2 + z * z * (2 / 3 + z * z * (2 / 5 + z * z * (2 / 7))))
    return jnp.where(jnp.abs(x) < 0.25, series, jnp.log(1 + x))


def _compute_expm1(x: jax.Array) -> jax.Array:
    series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))))
    return jnp.where(jnp.abs(x) < 0.1, series, jnp.exp(x) - 1)


def _compute_tanh(x: jax.Array) -> jax.Array:
    t = _compute_expm1(-2 * jnp.abs(x))
    return jnp.where(x < 0, t, -t) / (2 + t)


def _compute_power(x: jax.Array, y: jax.Array) -> jax.Array:
    magnitude = jnp.exp(jnp.where(y == 0, 0, y * jnp.log(jnp.abs(x))))
    is_even, is_integer = jnp.round(y / 2) * 2 == y, jnp.round(y) == y
    negative_power = jnp.where(is_even, magnitude, jnp.where(is_integer, -magnitude, jnp.nan))
    return jnp.where(x < 0, negative_power, magnitude)


def _compute_integer_power(x: jax.Array, *, y: int) -> jax.Array:
    if y <= 0:
        return 1 / _compute_integer_power(x, y=-y) if y else jnp.ones_like(x)
    return x if y == 1 else lax.integer_pow(x, y)


# These keep float32 accuracy in their fast hardware forms.
_FAST_MATH_PRIMITIVES = {
    "add",
    "sub",
    "mul",
    "div",
    "abs",
    "sign",
    "square",
    "max",
    "min",
    "exp2",
    "sqrt",
    "rsqrt",
}
_FAST_MATH_PRIMITIVES |= {
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "and",
    "or",
    "not",
    "select_n",
    "integer_pow",
}
_FAST_MATH_PRIMITIVES |= {"add_any", "logistic", "log1p", "expm1", "tanh", "convert_element_type"}
_FAST_MATH_PRIMITIVES |= {"one_minus_square"}
_PRECISE_PRIMITIVES = {"log", "pow", "sin", "cos"}
_REWRITES: dict[str, Callable[..., jax.Array]] = {
    "add_any": jnp.add,
    "not": lambda x: jnp.where(x, 1.0, 0.0) == 0,
    "convert_element_type": lambda x: jnp.where(x, 1.0, 0.0) if x.dtype == bool else x,
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "tanh": _compute_tanh,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "log1p": _compute_log1p,
    "expm1": _compute_expm1,
    "pow": _compute_power,
}
_CALL_PRIMITIVES = ("jit", "custom_jvp_call", "custom_vjp_call")
_SUPPORTED_DTYPES = (jnp.dtype("float32"), jnp.dtype(bool))
_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


class LoweredProfile(NamedTuple):
    """An elementwise function of tiles. Its registers hold the tiles, then each result."""

    scalars: jax.Array
    """The values that are the same for every entry, computed outside the kernel."""
    instructions: list["_Instruction"]
    results: list["_Register | _Scalar"]
    allows_fast_math: bool

    def __call__(self, tiles: Sequence[jax.Array], scalars: Sequence[jax.Array]) -> list[jax.Array]:
        """Return the result tiles, given `self.scalars` as loaded inside the kernel."""
        registers = list(tiles)

        def read_operand(operand: _Register | _Scalar) -> jax.Array:
            if isinstance(operand, _Register):
                return registers[operand.position]
            broadcast = jnp.broadcast_to(scalars[operand.position], tiles[0].shape)
            return broadcast != 0 if operand.is_boolean else broadcast

        for function, operands in self.instructions:
            registers.append(function(*map(read_operand, operands)))
        return list(map(read_operand, self.results))

    def is_constant(self, result_index: int) -> bool:
        """Return whether a result is the same for every entry."""
        return isinstance(self.results[result_index], _Scalar)


class _Scalar(NamedTuple):
    position: int
    is_boolean: bool


class _Register(NamedTuple):
    """A register times a pending constant, so that a chain of scalings costs one multiplication."""

    position: int
    factor: Scalar | None = None


_Value = _Register | Scalar
_Instruction = tuple[Callable[..., jax.Array], list[_Register | _Scalar]]


def lower_profile(function: Callable[..., PyTree], argument_count: int = 1) -> LoweredProfile:
    """Return the lowered form of an elementwise function, or raise UnsupportedError."""
    scalars: list[jax.Array] = []
    instructions: list[_Instruction] = []
    primitive_names: set[str] = set()

    def resolve_operand(value: _Value) -> _Register | _Scalar:
        if isinstance(value, _Register):
            if value.factor is None:
                return value
            return emit_instruction(lax.mul, _Register(value.position), value.factor)
        value = jnp.asarray(value)
        scalars.append(value.astype(jnp.float32))
        return _Scalar(len(scalars) - 1, value.dtype == bool)

    def emit_instruction(operation: Callable[..., jax.Array], *inputs: _Value) -> _Register:
        instructions.append((operation, [resolve_operand(value) for value in inputs]))
        return _Register(argument_count + len(instructions) - 1)

    def scale_register(register: _Register, factor: Scalar) -> _Register:
        pending = register.factor
        return _Register(register.position, factor if pending is None else pending * factor)

    def lower_equation(equation: core.JaxprEqn, inputs: list[jaxprs.Value]) -> Sequence[_Value]:
        name = equation.primitive.name
        is_register = [isinstance(value, _Register) for value in inputs]
        if not any(is_register):
            return jaxprs.bind_equation(equation, inputs)
        if not _has_supported_types(equation, is_register):
            raise UnsupportedError("the profile must operate on float32 scalars only")
        if name == "stop_gradient":
            return inputs
        if name == "neg":
            return [scale_register(inputs[0], -1.0)]
        if name == "mul" and not all(is_register):
            return [scale_register(*(inputs if is_register[0] else inputs[::-1]))]
        if name == "div" and not is_register[1]:
            return [scale_register(inputs[0], 1 / inputs[1])]
        if name == "exp":
            return [emit_instruction(lax.exp2, scale_register(inputs[0], math.log2(math.e)))]
        if name == "convert_element_type" and equation.params["new_dtype"].kind == "b":
            return [emit_instruction(lax.ne, inputs[0], 0.0)]
        if name not in _FAST_MATH_PRIMITIVES | _PRECISE_PRIMITIVES:
            raise UnsupportedError(f"Mosaic cannot lower {name}, which the profile uses")
        primitive_names.add(name)
        operation = _REWRITES.get(name, lambda *tiles: jaxprs.bind_equation(equation, tiles)[0])
        if name == "integer_pow":
            operation = functools.partial(_compute_integer_power, y=equation.params["y"])
        return [emit_instruction(operation, *inputs)]

    closed = jax.make_jaxpr(lambda *values: function(*values))(*[_SCALAR] * argument_count)
    arguments = [_Register(position) for position in range(argument_count)]
    outputs = jaxprs.interpret_jaxpr(closed, arguments, lower_equation, _CALL_PRIMITIVES)
    results = [resolve_operand(output) for output in outputs]
    padded = jnp.stack([*scalars, jnp.float32(0)])
    return LoweredProfile(padded, instructions, results, not primitive_names & _PRECISE_PRIMITIVES)


def check_native_support(function: Callable[[jax.Array], jax.Array]) -> None:
    """Raise UnsupportedError unless Mosaic can lower the scalar function with no rewriting."""
    native = (_FAST_MATH_PRIMITIVES | {"neg", "exp"}) - {*_REWRITES, "integer_pow"}

    def lower_equation(equation: core.JaxprEqn, _: list[None]) -> Sequence[None]:
        name = equation.primitive.name
        is_plain_cast = equation.params.get("new_dtype") == jnp.float32
        from_booleans = any(getattr(v.aval, "dtype", None) == jnp.bool for v in equation.invars)
        if not (name in native or (is_plain_cast and not from_booleans)):
            raise UnsupportedError(f"Mosaic cannot lower {name} in a term")
        return [None]

    jaxprs.interpret_jaxpr(jax.make_jaxpr(function)(_SCALAR), [None], lower_equation)


def _has_supported_types(equation: core.JaxprEqn, is_register: list[bool]) -> bool:
    types: list[Any] = [variable.aval for variable in [*equation.invars, *equation.outvars]]
    tile_types = itertools.compress(types, [*is_register, True])
    return not any(t.shape for t in types) and all(t.dtype in _SUPPORTED_DTYPES for t in tile_types)
