"""Checks that a kernel has a requested derivative where its two points coincide."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import DistanceKernel, Kernel, hyperparameters
from jaxkern.pairwise.derivatives.small_distance_approximation import approximate_near_zero
from jaxkern.pairwise.inputs import preprocessing
from jaxkern.pairwise.inputs.points import Points, sum_components
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support.callables import call_with_copied_constants
from jaxkern.support.compilation import jit
from jaxkern.support.tracers import is_eager
from jaxkern.support.typing import PyTree

_STEP_MULTIPLES = 2.0 ** np.arange(48)
_FIRST_STEP_EPS_MULTIPLE = 4
_CURVATURE_RTOL = 0.05


def check_differentiability(problem: GramProblem, x: Points, y: Points, order: int) -> None:
    """Raise ValueError if a leaf of the kernel has no derivative of `order` at x = y.

    A leaf that does not declare `differentiable` is tested numerically if the points are concrete.
    """
    for leaf in preprocessing.iterate_leaves(problem.kernel):
        kernel, name = leaf.kernel, type(leaf.kernel).__name__
        if kernel.differentiable is False:
            raise ValueError(
                f"{kernel!r} has no derivative at x = y. Use RBF, or Matern with nu >= 1.5."
            )
        if not is_eager(problem) or 0 in problem.shape:
            continue
        rows, columns = problem.x[leaf.source], problem.columns[leaf.source]
        if getattr(kernel, "needs_non_negative", False) and _has_common_zero_feature(rows, columns):
            raise ValueError(f"{name} has no derivative where a feature is zero in both x and y.")
        is_smooth = kernel.differentiable or _probe_kernel(kernel, rows, order, problem.jaxpr_hash)
        if not is_smooth and _has_common_point(x, y):
            raise ValueError(
                f"x and y share a point, where {name} has no {['first', 'second'][order - 1]} "
                "derivative that autodiff can compute. Exclude equal points, or define a smooth "
                "function of the distance as a DistanceKernel whose profile is finite at zero."
            )


def _has_common_zero_feature(x: Points, y: Points) -> bool:
    return bool(((np.asarray(x.values) == 0).any(0) & (np.asarray(y.values) == 0).any(0)).any())


def _has_common_point(*point_sets: Points) -> bool:
    arrays = (np.asarray(points.components).sum(0, np.float64) for points in point_sets)
    x, y = (np.unique(array.reshape(len(array), -1), axis=0) for array in arrays)
    return len(np.unique(np.vstack([x, y]), axis=0)) < len(x) + len(y)


def _probe_kernel(kernel: Kernel, points: Points, order: int, jaxpr_hash: str) -> bool:
    """Return `_is_smooth`, in float64 if the kernel's `pair` is evaluated in float64."""
    if points.cast_residuals and not preprocessing.has_profile(kernel):
        with jax.enable_x64(True), contextlib.suppress(TypeError):
            first_point = jax.tree.map(lambda array: array[:1], points)
            values = sum_components(first_point.components, np.dtype(np.float64))
            return bool(_is_smooth(kernel, values, order, jaxpr_hash))
    return bool(_is_smooth(kernel, points.values, order, jaxpr_hash))


@jit(static_argnames=("order", "jaxpr_hash"))
def _is_smooth(kernel: Kernel, points: PyTree, order: int, jaxpr_hash: str) -> jax.Array:
    """Compare autodiff at the first point with finite differences along a line through it.

    `jaxpr_hash` is only a cache key, which distinguishes kernels with different functions.
    """
    is_radial = preprocessing.has_profile(kernel) and isinstance(kernel, DistanceKernel)
    arrays, treedef = jax.tree.flatten(jax.tree.map(lambda array: array[0], points))
    arrays = [0 * array for array in arrays] if is_radial else arrays
    dtype, generator = jnp.result_type(float, *arrays), np.random.default_rng(0)
    directions = [generator.uniform(0.5, 1, array.shape).astype(dtype) for array in arrays]
    kernel = hyperparameters.cast_float_leaves(kernel, dtype)

    def move_point(t: jax.Array) -> PyTree:
        pairs = zip(arrays, directions, strict=True)
        return jax.tree.unflatten(treedef, [a + t * u if a.dtype == dtype else a for a, u in pairs])

    def evaluate_kernel(s: jax.Array, t: jax.Array) -> jax.Array:
        return jnp.sum(call_with_copied_constants(lambda: kernel.pair(*map(move_point, (s, t)))))

    def compute_gradient(t: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return jax.grad(evaluate_kernel)(jnp.zeros_like(t), t)

    size = jnp.stack([abs(array).max() for array in arrays]).max().astype(dtype)
    first_step = _FIRST_STEP_EPS_MULTIPLE * jnp.finfo(dtype).eps * jnp.where(size > 0, size, 1e-3)
    steps, zero = first_step * _STEP_MULTIPLES.astype(dtype), 0 * first_step
    jumps = jnp.nan_to_num(jax.vmap(lambda t: compute_gradient(t) - compute_gradient(-t))(steps))
    is_continuous = ~(abs(jumps[0]) > abs(jumps).max() / 2)
    if is_radial and isinstance(kernel, DistanceKernel):
        profile = approximate_near_zero(
            kernel.split_weights(arrays[0].size)[0], dtype, order
        ).profile
        return is_continuous & jnp.isfinite(jnp.stack(jax.value_and_grad(profile)(zero))).all()
    gradient, curvature = jax.value_and_grad(compute_gradient)(zero)
    if order == 1:
        return is_continuous & jnp.isfinite(gradient)
    is_close = abs(jumps / (2 * steps) - curvature) < _CURVATURE_RTOL * abs(curvature)
    return is_continuous & (is_close.any() | ((curvature == 0) & ~jumps.any()))
