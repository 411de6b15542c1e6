"""Validation and hashing of a kernel and all of its nested modules."""

import contextlib
from collections.abc import Iterator

import equinox as eqx
import jax
import numpy as np

from jaxkern.kernels import Kernel, hyperparameters
from jaxkern.kernels.mapped import FeatureScales
from jaxkern.support.callables import Function, compute_jaxpr_hash, create_uncached_view
from jaxkern.support.float64_fallback import check_resolved
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import PyTree

_MAX_FEATURE_WEIGHT = 1e37


def iterate_modules(tree: PyTree) -> Iterator[eqx.Module]:
    """Yield every `equinox.Module` in a pytree, including nested ones and the root."""
    modules: list[eqx.Module] = []

    def visit_node(node: object) -> bool:
        if isinstance(node, eqx.Module):
            modules.append(node)
        if is_function := isinstance(node, Function):
            modules.extend(iterate_modules(node.unwrap()))
        return is_function

    # `is_leaf` sees every node, in depth-first order.
    jax.tree.leaves(tree, is_leaf=visit_node)
    return iter(modules)


def validate_kernel(kernel: Kernel) -> list[eqx.Module]:
    """Return the kernel's modules, or raise if a leaf or a hyperparameter is invalid.

    Constructors validate too, but an optimizer replaces leaves without calling them.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"kernel must be one of jaxkern.kernels, got {kernel!r}. "
            "Wrap a function of two points in jaxkern.kernels.Custom(function)."
        )
    if not all(map(eqx.is_array_like, jax.tree.leaves(kernel))):
        leaves = jax.tree.leaves_with_path(kernel)
        path, leaf = next(pair for pair in leaves if not eqx.is_array_like(pair[1]))
        raise TypeError(
            f"kernel{jax.tree_util.keystr(path)} is neither a number nor an array, got "
            f"{type(leaf).__name__}. Declare it with equinox.field(static=True), or wrap a "
            "network in jaxkern.kernels.Function."
        )
    modules = list(iterate_modules(kernel))
    for module in modules:
        hyperparameters.check_hyperparameters(module)
    return modules


def check_float32_range(modules: list[eqx.Module], datasets: PyTree) -> None:
    """Restart in float64, or raise ValueError, if a feature weight is beyond float32's range."""
    for module in modules:
        for name, value, spec in hyperparameters.get_hyperparameters(module):
            if spec.weight_power is None or not isinstance(value, np.ndarray):
                continue
            weights = value**spec.weight_power
            if weights.max() > _MAX_FEATURE_WEIGHT or _is_underflow(weights.min(), datasets):
                check_resolved(False)
                raise ValueError(
                    f"{type(module).__name__}: {name}={value} is beyond the range of float32. "
                    "Rescale the data, or pass float64 data inside jax.enable_x64()."
                )


def _is_underflow(weight: float, datasets: PyTree) -> bool:
    """Return whether `weight` underflows, although its product with the data is significant."""
    if weight >= 1 / _MAX_FEATURE_WEIGHT or contains_tracer(datasets):
        return False
    arrays = (np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(datasets))
    max_magnitude = max(np.abs(array).max(initial=0) for array in arrays)
    return weight * max_magnitude**2 > np.finfo(np.float32).eps


def compute_kernel_hash(
    kernel: Kernel, modules: list[eqx.Module], point: PyTree, in_float64: bool = False
) -> str:
    """Return a hash of the traced user functions in `modules`, or "" if there are none.

    `point` has the shapes of one point. With `in_float64`, the functions are traced in float64, so
    that the hash covers the low-order bits of their constants.
    """
    functions = [module.unwrap() for module in modules if isinstance(module, Function)]
    if all(isinstance(function, FeatureScales) for function in functions):
        return ""
    if in_float64:
        with jax.enable_x64(True), contextlib.suppress(TypeError):
            wide = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, "float64"), point)
            return compute_kernel_hash(jax.tree.map(create_uncached_view, kernel), modules, wide)
    return compute_jaxpr_hash(lambda kernel, x, y: kernel(x, y), kernel, point, point)
