"""Decorators that normalize the caller's JAX configuration and meshes at the public interface.

A mesh with explicit axes, which `jax.make_mesh` returns, adds a sharding to each array's type, and
every operation must then account for it. Decorated functions instead see the same devices with
automatic axes, and their results are converted back to the caller's mesh.
"""

import contextlib
import functools
import operator
from collections.abc import Callable

import equinox as eqx
import jax
from jax.sharding import AbstractMesh

from jaxkern.support import meshes, sharding
from jaxkern.support.callables import create_uncached_view
from jaxkern.support.forking import check_not_forked
from jaxkern.support.tracers import contains_tracer, is_eager
from jaxkern.support.typing import Arguments, PyTree, Result, Tree
from jaxkern.support.validation import fill_masked


def use_standard_promotion(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run `function` with JAX's default rank and dtype promotion, whatever the caller's settings.

    `convert_explicit_axes` and `gather_sharded_arguments` include this. A derivative rule needs it
    too, since JAX may call the rule after the public function has returned.
    """

    @functools.wraps(function)
    def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        check_not_forked()
        settings = jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value
        if settings == ("allow", "standard"):
            return function(*args, **kwargs)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return call_function


def convert_explicit_axes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a pure function take arrays on a mesh with explicit axes, or run while one is set."""

    @functools.wraps(function)
    def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        inputs: PyTree = (
            [_create_uncached_views(argument) for argument in args],
            {name: _create_uncached_views(argument) for name, argument in kwargs.items()},
        )
        if (mesh := _find_explicit_mesh(inputs)) is None:
            return function(*inputs[0], **inputs[1])
        with jax.ensure_compile_time_eval():
            inputs = _convert_axis_types(inputs, meshes.convert_to_auto_axes(mesh))
        with _clear_context_mesh():
            if not is_eager(inputs):
                return _call_traced(function, inputs, mesh)
            return _convert_axis_types(function(*inputs[0], **inputs[1]), mesh)

    return use_standard_promotion(call_function)


def gather_sharded_arguments(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a method that expects NumPy arrays take sharded ones, and then compute on their mesh.

    Masked values become NaN, since scikit-learn's validation would drop the mask.
    """

    def convert_argument(argument: PyTree) -> PyTree:
        is_sharded = meshes.has_named_sharding(argument)
        return sharding.fetch_to_host(argument) if is_sharded else fill_masked(argument)

    @functools.wraps(method)
    def call_method(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        arrays = list(filter(meshes.has_named_sharding, (*args, *kwargs.values())))
        with _clear_context_mesh(), meshes.use_mesh(meshes.resolve_mesh(arrays)):
            positional = list(map(convert_argument, args))
            return method(*positional, **{k: convert_argument(a) for k, a in kwargs.items()})

    return use_standard_promotion(call_method)


def _create_uncached_views(argument: Tree) -> Tree:
    """Apply `create_uncached_view` in a kernel, model or operator. Data arrays are copied later."""
    argument_type: type = type(argument)
    if not _has_model_leaves(argument_type):
        return argument
    leaves, structure = jax.tree.flatten(argument)
    views = list(map(create_uncached_view, leaves))
    # Rebuilding the modules is the expensive part of a `jax.tree.map`.
    is_unchanged = all(map(operator.is_, views, leaves))
    return argument if is_unchanged else jax.tree.unflatten(structure, views)


@functools.lru_cache(maxsize=256)
def _has_model_leaves(argument_type: type) -> bool:
    return issubclass(argument_type, eqx.Module) or hasattr(argument_type, "tree_flatten")


def _find_explicit_mesh(tree: PyTree) -> AbstractMesh | None:
    """Return the first mesh with explicit axes among the leaves' types and the context."""
    context_mesh = jax.sharding.get_abstract_mesh()
    if context_mesh.manual_axes:
        return None
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            return mesh
    return context_mesh if context_mesh.explicit_axes else None


def _clear_context_mesh() -> contextlib.AbstractContextManager[None]:
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    # JAX refuses to set a mesh under any transform, even for operations that are not traced.
    with jax.core.eval_context():
        return jax.set_mesh(None)


def _convert_axis_types(tree: Tree, mesh: AbstractMesh) -> Tree:
    """Give the axis types of `mesh` to concrete arrays on a mesh of its shape. No data moves."""

    def convert_leaf(leaf: PyTree) -> PyTree:
        if not meshes.has_named_sharding(leaf) or leaf.sharding.mesh.shape != mesh.shape:
            return leaf
        converted_mesh = leaf.sharding.mesh.update(axis_types=mesh.axis_types)
        return jax.device_put(leaf, leaf.sharding.update(mesh=converted_mesh))

    return jax.tree.map(convert_leaf, tree)


def _call_traced(function: Callable[..., Result], inputs: PyTree, mesh: AbstractMesh) -> Result:
    """Trace `function` on `inputs = (args, kwargs)` with automatic axes in place of `mesh`'s."""
    auto_mesh = meshes.convert_to_auto_axes(mesh)
    tracers, constants = eqx.partition(inputs, contains_tracer)
    sharded_lengths = {len(a) for a in jax.tree.leaves(tracers) if any(jax.typeof(a).sharding.spec)}
    constant_results = []

    def restore_sharding(array: jax.Array) -> jax.Array:
        # Automatic shardings are unknown while tracing, so a matrix with as many rows as a sharded
        # input is sharded by rows too.
        is_sharded = array.ndim > 1 and len(array) in sharded_lengths
        is_sharded = is_sharded and len(array) % mesh.size == 0
        layout = sharding.ROW_SHARDED if is_sharded else sharding.REPLICATED
        return sharding.constrain_sharding(array, mesh, layout)

    # Under `grad` without `jit`, operations would run one by one, on a mesh that has no devices.
    @jax.jit
    def call_function(tracers: PyTree) -> PyTree:
        with jax.sharding.use_abstract_mesh(auto_mesh):
            args, kwargs = eqx.combine(jax.sharding.reshard(tracers, jax.P()), constants)
            with meshes.use_mesh(meshes.resolve_mesh(None, auto_mesh if sharded_lengths else None)):
                results, others = eqx.partition(function(*args, **kwargs), contains_tracer)
        constant_results.append(others)
        return jax.tree.map(restore_sharding, results)

    return eqx.combine(call_function(tracers), *constant_results)
