"""Interpreting and inspecting jaxprs."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxkern.support.typing import ArrayLike, PyTree

Value: TypeAlias = Any
"""The value of a jaxpr variable: an array, or an object that an `EquationRule` defines."""
EquationRule: TypeAlias = Callable[[core.JaxprEqn, list[Value]], Sequence[Value]]


def interpret_jaxpr(
    closed_jaxpr: core.ClosedJaxpr,
    arguments: Sequence[Value],
    rule: EquationRule,
    inlined: Collection[str] = ("jit",),
) -> list[Value]:
    """Return the outputs of a jaxpr, where `rule` computes each equation's outputs from its inputs.

    Calls of the primitives named in `inlined` are interpreted recursively, not passed to `rule`.
    """
    jaxpr, constants = closed_jaxpr.jaxpr, closed_jaxpr.consts
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read_value(variable: core.Var | core.Literal) -> Value:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        inputs = [read_value(variable) for variable in equation.invars]
        if equation.primitive.name in inlined:
            callee = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            outputs: Sequence[Value] = interpret_jaxpr(callee, inputs, rule, inlined)
        else:
            outputs = rule(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read_value(variable) for variable in jaxpr.outvars]


def bind_equation(equation: core.JaxprEqn, inputs: Sequence[Value]) -> Sequence[Value]:
    """Return the outputs of `equation` for array inputs. This is the default `EquationRule`."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def find_used_inputs(function: Callable[..., PyTree], *args: PyTree) -> list[bool]:
    """Return, for each leaf of `args`, whether `function(*args)` depends on it."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def find_constants(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> Iterator[ArrayLike]:
    """Yield the constants and literals of `jaxpr`, recursively. Its printed form omits them."""
    yield from getattr(jaxpr, "consts", ())
    body = jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr
    atoms = [*(atom for equation in body.eqns for atom in equation.invars), *body.outvars]
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))
    for callee in _find_callees(body):
        yield from find_constants(callee)


def find_equations(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> Iterator[core.JaxprEqn]:
    """Yield the equations of `jaxpr`, recursively."""
    yield from jaxpr.eqns
    for callee in _find_callees(jaxpr):
        yield from find_equations(callee)


def hash_arrays(arrays: Iterable[ArrayLike]) -> str:
    """Return a hash of the contents of `arrays`. A tracer is hashed by its identity."""
    digest = hashlib.sha256()
    for array in arrays:
        if isinstance(array, jax.core.Tracer):
            array = id(array)
        elif isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        digest.update(np.asarray(array).ravel().view(np.uint8).data)
    return digest.hexdigest()


def replace_items(
    values: Sequence[Value], indices: Iterable[int], replacements: Iterable[Value]
) -> list[Value]:
    """Return a copy of a primitive's operands or results, with `replacements` at `indices`."""
    return list((dict(enumerate(values)) | dict(zip(indices, replacements, strict=True))).values())


def _find_callees(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> Iterator[core.Jaxpr | core.ClosedJaxpr]:
    for equation in jaxpr.eqns:
        for parameter in equation.params.values():
            for value in parameter if isinstance(parameter, tuple) else [parameter]:
                if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                    yield value
