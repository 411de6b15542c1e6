"""Running part of a float32 computation in float64, under any JAX transform.

`jax.enable_x64` alone fails inside a transform, which processes the traced operations after the
context has exited. So they are wrapped in a primitive with 32-bit operands and results, each of
whose rules enters the context again.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxkern.support.api_boundary import use_standard_promotion
from jaxkern.support.callables import call_with_copied_constants
from jaxkern.support.jaxprs import Value, replace_items
from jaxkern.support.typing import ArrayLike, PyTree, Result

float64_call = core.Primitive("jaxkern_float64_call")
float64_call.multiple_results = True

_NARROW_DTYPES = {"float64": np.float32, "int64": np.int32, "uint64": np.uint32}


def is_lossy_cast(dtype: np.dtype, float_dtype: np.dtype) -> bool:
    """Return whether a cast from `dtype` to `float_dtype` can lose precision."""
    return dtype.itemsize + jnp.issubdtype(dtype, jnp.integer) > float_dtype.itemsize


def call_in_float64(function: Callable[[np.dtype], Result]) -> Result:
    """Return `function(float64)`, traced with 64-bit types enabled, with results cast to 32 bits.

    `function` reads its inputs from its closure, and casts them to the dtype that it receives. If
    it cannot run in float64, because it mixes its input with float32 constants in a `lax` operation
    or calls back to the host, the result is `function(float32)`.
    """
    try:
        jaxpr, result_shapes = _trace_in_float64(lambda: function(np.dtype(np.float64)))
        if not jaxpr.effects and not _has_foreign_call(jaxpr.jaxpr):
            return jax.tree.unflatten(jax.tree.structure(result_shapes), _bind_primitive(jaxpr))
    except TypeError:
        pass
    return call_with_copied_constants(lambda: function(np.dtype(np.float32)))


@use_standard_promotion
def _trace_in_float64(function: Callable[[], PyTree]) -> tuple[core.ClosedJaxpr, PyTree]:
    def cast_to_32_bits(leaf: ArrayLike) -> jax.Array:
        array = jnp.asarray(leaf)
        return array.astype(_NARROW_DTYPES.get(array.dtype.name, array.dtype))

    with jax.enable_x64(True):
        return jax.make_jaxpr(
            lambda: jax.tree.map(cast_to_32_bits, call_with_copied_constants(function)),
            return_shape=True,
        )()


def _has_foreign_call(jaxpr: core.Jaxpr) -> bool:
    return any(
        equation.primitive.name in ("pure_callback", "ffi_call", "pallas_call")
        or any(map(_has_foreign_call, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _bind_primitive(closed: core.ClosedJaxpr) -> list[jax.Array]:
    """Apply the primitive to the tracers among the constants of a jaxpr without arguments."""
    tracers = {i: c for i, c in enumerate(closed.consts) if isinstance(c, jax.core.Tracer)}

    def evaluate_jaxpr(*operands: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, replace_items(closed.consts, tracers, operands))

    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(evaluate_jaxpr)(*map(jax.typeof, tracers.values()))
    return float64_call.bind(*tracers.values(), jaxpr=jaxpr)


def _bind_function(function: Callable[[], PyTree]) -> list[jax.Array]:
    return _bind_primitive(_trace_in_float64(function)[0])


def _evaluate_call(*operands: jax.Array, jaxpr: core.ClosedJaxpr) -> list[jax.Array]:
    with jax.enable_x64(True):
        return core.jaxpr_as_fun(jaxpr)(*operands)


def _lower_call(context: Value, *operands: Value, jaxpr: core.ClosedJaxpr) -> Sequence[Value]:
    with jax.enable_x64(True):
        return mlir.lower_fun(core.jaxpr_as_fun(jaxpr), multiple_results=True)(context, *operands)


def _batch_call(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, jaxpr: core.ClosedJaxpr
) -> tuple[list[jax.Array], list[int]]:
    results = _bind_function(lambda: jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(axes))(*operands))
    return results, [0] * len(results)


def _differentiate_call(primals: PyTree, tangents: PyTree, *, jaxpr: core.ClosedJaxpr) -> PyTree:
    inputs = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    outputs = [i for i, aval in enumerate(jaxpr.out_avals) if jnp.issubdtype(aval, jnp.inexact)]

    def push_forward() -> list[jax.Array]:
        function = _restrict_jaxpr(jaxpr, primals, inputs, outputs)
        return jax.jvp(function, [primals[i] for i in inputs], [tangents[i] for i in inputs])[1]

    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    output_tangents = replace_items(zeros, outputs, _bind_function(push_forward))
    return float64_call.bind(*primals, jaxpr=jaxpr), output_tangents


def _transpose_call(cotangents: PyTree, *operands: Value, jaxpr: core.ClosedJaxpr) -> PyTree:
    inputs = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    outputs = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]

    def pull_back() -> tuple[jax.Array, ...]:
        function = _restrict_jaxpr(jaxpr, operands, inputs, outputs)
        transposed = jax.linear_transpose(function, *(operands[i].aval for i in inputs))
        return transposed([cotangents[i] for i in outputs])

    return replace_items([None] * len(operands), inputs, _bind_function(pull_back))


def _restrict_jaxpr(
    jaxpr: core.ClosedJaxpr, operands: Sequence[Value], inputs: list[int], outputs: list[int]
) -> Callable[..., list[jax.Array]]:
    """Return the results at the indices `outputs`, as a function of the operands at `inputs`."""

    def evaluate_jaxpr(*values: jax.Array) -> list[jax.Array]:
        results = core.jaxpr_as_fun(jaxpr)(*replace_items(operands, inputs, values))
        return [results[i] for i in outputs]

    return evaluate_jaxpr


float64_call.def_impl(_evaluate_call)
float64_call.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(float64_call, _lower_call)
ad.primitive_jvps[float64_call] = _differentiate_call
ad.primitive_transposes[float64_call] = _transpose_call
batching.primitive_batchers[float64_call] = _batch_call
