"""Replacing, stopping and rejecting derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern.support.api_boundary import use_standard_promotion
from jaxkern.support.jaxprs import Value, replace_items
from jaxkern.support.typing import Arguments, PyTree, Result, Tree

_LinearRule: TypeAlias = Callable[[list[Value], Value], Value]


def attach_tangent(value: jax.Array, source: jax.Array) -> jax.Array:
    """Return `value`, with the derivative of the finite array `source` added to its own."""
    return value + (source - lax.stop_gradient(source))


def attach_derivatives(
    reference_function: Callable[..., Result], function: Callable[..., Result]
) -> Callable[..., Result]:
    """Return `function` with the derivatives, of every order, of an equivalent function."""
    evaluate = jax.custom_jvp(function)

    @evaluate.defjvp
    @use_standard_promotion
    def compute_jvp(primals: PyTree, tangents: PyTree) -> tuple[Result, Result]:
        return evaluate(*primals), jax.jvp(reference_function, primals, tangents)[1]

    return evaluate


def attach_pullback(
    reference_function: Callable[..., jax.Array],
    function: Callable[..., jax.Array],
    pullback: Callable[..., PyTree],
) -> Callable[..., jax.Array]:
    """Like `attach_derivatives`, except that reverse mode calls `pullback`.

    `pullback(cotangent, *args)` returns a tuple with each argument's cotangent. Unlike
    `jax.custom_vjp`, this supports forward mode and higher orders, through `reference_function`.
    """
    evaluate = jax.custom_jvp(function)

    @functools.partial(evaluate.defjvp, symbolic_zeros=True)
    @use_standard_promotion
    def compute_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
        leaves, structure = jax.tree.flatten(primals)
        tangents = jax.tree.leaves(tangents)
        indices = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def call_reference(leaves: list[Value], *perturbed: jax.Array) -> jax.Array:
            arguments = jax.tree.unflatten(structure, replace_items(leaves, indices, perturbed))
            return reference_function(*arguments)

        def push_forward(leaves: list[Value], tangents: list[jax.Array]) -> jax.Array:
            restricted = functools.partial(call_reference, leaves)
            return jax.jvp(restricted, [leaves[i] for i in indices], tangents)[1]

        def pull_back_reference(leaves: list[Value], cotangent: jax.Array) -> list[jax.Array]:
            restricted = functools.partial(call_reference, leaves)
            return list(jax.vjp(restricted, *(leaves[i] for i in indices))[1](cotangent))

        def pull_back(leaves: list[Value], cotangent: jax.Array) -> list[jax.Array]:
            cotangents = jax.tree.leaves(
                pullback(cotangent, *jax.tree.unflatten(structure, leaves))
            )
            return [cotangents[i] for i in indices]

        # Compiling the selection with the pullback eliminates the work for all other cotangents.
        backward = jax.jit(attach_derivatives(pull_back_reference, pull_back))
        result = evaluate(*primals)
        return result, _linear_map.bind(
            *leaves,
            *(tangents[i] for i in indices),
            forward=push_forward,
            backward=backward,
            primal_count=len(leaves),
            result_type=jax.typeof(result),
        )

    return evaluate


def stop_gradients(tree: Tree) -> Tree:
    """Apply `lax.stop_gradient` to the traced leaves only, so NumPy leaves keep their dtype."""
    return jax.tree.map(
        lambda leaf: lax.stop_gradient(leaf) if isinstance(leaf, jax.core.Tracer) else leaf, tree
    )


def reject_tangents(tree: Tree, message: str) -> Tree:
    """Return `tree` unchanged. Differentiating any of its leaves raises `TypeError(message)`."""
    if not any(map(_is_float_tracer, jax.tree.leaves(tree))):
        return tree
    identity = jax.custom_jvp(lambda leaf: leaf)

    @identity.defjvp
    def raise_error(_primals: PyTree, _tangents: PyTree) -> NoReturn:
        raise TypeError(message)

    return jax.tree.map(lambda leaf: identity(leaf) if _is_float_tracer(leaf) else leaf, tree)


def reject_derivatives(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `jax.grad` and `jax.jvp` of `function` raise TypeError. `jit` and `vmap` still work."""
    message = (
        f"{function.__name__} is not differentiable. To treat its result as a constant, apply "
        "jax.lax.stop_gradient to its arguments."
    )

    @functools.wraps(function)
    def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        positional, keywords = reject_tangents((args, kwargs), message)
        # Checking the result too covers tracers in the closure of a callback.
        return reject_tangents(function(*positional, **keywords), message)

    return call_function


def _is_float_tracer(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating)


# forward(primals, tangents) is linear in the tangents, and backward(primals, cotangent) is its
# transpose. `jax.custom_derivatives.linear_call` does the same, but has no rule for `vmap`.
_linear_map = Primitive("jaxkern_linear_map")


@use_standard_promotion
def _apply_forward(*operands: Value, forward: _LinearRule, primal_count: int, **_: object) -> Value:
    return forward(list(operands[:primal_count]), list(operands[primal_count:]))


def _differentiate_forward(operands: PyTree, tangents: PyTree, **params: Value) -> PyTree:
    forward = functools.partial(_apply_forward, **params)
    return jax.jvp(forward, list(operands), list(map(ad.instantiate_zeros, tangents)))


@use_standard_promotion
def _apply_backward(
    cotangent: Value, *operands: Value, backward: _LinearRule, primal_count: int, **_: object
) -> PyTree:
    cotangents = backward(list(operands[:primal_count]), ad.instantiate_zeros(cotangent))
    pairs = zip(operands[primal_count:], cotangents, strict=True)
    return [None] * primal_count + [c if ad.is_undefined_primal(t) else None for t, c in pairs]


def _batch_linear_map(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    forward: _LinearRule,
    backward: _LinearRule,
    primal_count: int,
    result_type: jax.core.ShapedArray,
) -> tuple[jax.Array, int]:
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    pairs = zip(operands[primal_count:], axes[primal_count:], strict=True)
    in_axes = list(axes[:primal_count]), 0
    return _linear_map.bind(
        *operands[:primal_count],
        *(batching.bdim_at_front(tangent, axis, size) for tangent, axis in pairs),
        forward=jax.vmap(forward, in_axes),
        backward=jax.vmap(backward, in_axes),
        primal_count=primal_count,
        result_type=jax.core.ShapedArray((size, *result_type.shape), result_type.dtype),
    ), 0


_linear_map.def_impl(_apply_forward)
_linear_map.def_abstract_eval(lambda *_, result_type, **params: result_type)
mlir.register_lowering(_linear_map, mlir.lower_fun(_apply_forward, multiple_results=False))
ad.primitive_jvps[_linear_map] = _differentiate_forward
ad.primitive_transposes[_linear_map] = _apply_backward
batching.primitive_batchers[_linear_map] = _batch_linear_map
