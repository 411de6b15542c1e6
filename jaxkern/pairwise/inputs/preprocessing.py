"""Application of feature maps and `Kernel.prepare`, once for each point instead of each pair.

A kernel is a tree whose leaves compare points. Leaves below the same feature map share its output.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import Mesh

from jaxkern.kernels import DistanceKernel, Kernel, ProfileKernel, hyperparameters
from jaxkern.kernels.algebra import Combination
from jaxkern.kernels.hyperparameters import cast_float_leaves
from jaxkern.kernels.mapped import FeatureScales, Mapped
from jaxkern.pairwise.inputs.points import (
    Points,
    get_point_shape,
    split_into_components,
    sum_components,
)
from jaxkern.pairwise.numerics.compensated import add_with_error, multiply_with_error
from jaxkern.pairwise.planning.cost_model import estimate_cost
from jaxkern.support import meshes, sharding
from jaxkern.support.batching import vmap_in_batches
from jaxkern.support.callables import call_with_copied_constants
from jaxkern.support.compilation import jit
from jaxkern.support.custom_derivatives import attach_tangent
from jaxkern.support.devices import DeviceProfile, get_operand_profile
from jaxkern.support.jaxprs import interpret_jaxpr
from jaxkern.support.memory import use_huge_pages
from jaxkern.support.mixed_precision import call_in_float64
from jaxkern.support.sharding import REPLICATED, ROW_SHARDED
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import PyTree

PreparedPoints = dict[str, Points]
"""The prepared forms of one data set, keyed by the path of the tree node that produces each."""

_RAW_PATH = "x"
_MAX_BATCH_SIZE = 8192
_SELECTION_PRIMITIVES = {"slice", "dynamic_slice", "gather", "squeeze", "reshape", "transpose"}
_SELECTION_PRIMITIVES |= {"rev", "broadcast_in_dim", "split", "unstack"}
_JOIN_PRIMITIVES = {"concatenate", "stack"}


class PreparationStep(NamedTuple):
    """The feature map of a `Mapped` kernel, or the `prepare` method of a leaf."""

    node_path: str
    kernel: Kernel

    @property
    def feature_scales(self) -> FeatureScales | None:
        """The feature map, if it only scales the features."""
        feature_map = self.kernel.feature_map if isinstance(self.kernel, Mapped) else None
        return feature_map if isinstance(feature_map, FeatureScales) else None


class KernelLeaf(NamedTuple):
    """A kernel that compares points, and the steps from the root that prepare its input."""

    kernel: Kernel
    preparations: tuple[PreparationStep, ...]
    scalings: tuple[PreparationStep, ...] = ()
    """Final steps that only scale features. They become weights in the metric, and so lose no
    precision on data with a large offset."""

    @property
    def source(self) -> str:
        """The key of the leaf's input in `PreparedPoints`."""
        return self.preparations[-1].node_path if self.preparations else _RAW_PATH

    @property
    def takes_raw_points(self) -> bool:
        """Whether no feature map precedes the leaf."""
        return all(step.kernel is self.kernel for step in (*self.preparations, *self.scalings))

    @property
    def feature_scales(self) -> list[FeatureScales]:
        """The feature maps of `scalings`."""
        return [step.feature_scales for step in self.scalings if step.feature_scales]


def iterate_leaves(
    kernel: Kernel, path: str = _RAW_PATH, steps: tuple[PreparationStep, ...] = ()
) -> Iterator[KernelLeaf]:
    """Yield the kernel's leaves from left to right."""
    if isinstance(kernel, Combination):
        for index, part in enumerate(kernel.parts):
            yield from iterate_leaves(part, f"{path}.{index}", steps)
    elif isinstance(kernel, Mapped):
        step = PreparationStep(f"{path}:map", kernel)
        yield from iterate_leaves(kernel.kernel, f"{path}.on", (*steps, step))
    elif _has_prepare(kernel):
        yield KernelLeaf(kernel, (*steps, PreparationStep(f"{path}:prepare", kernel)))
    else:
        count, takes_weights = len(steps), has_profile(kernel) and kernel.term_degree
        while count and takes_weights and steps[count - 1].feature_scales:
            count -= 1
        yield KernelLeaf(kernel, steps[:count], steps[count:])


def has_profile(kernel: Kernel) -> TypeGuard[ProfileKernel]:
    """Return whether the kernel's value is its `profile` of a sum over features."""
    return isinstance(kernel, ProfileKernel) and type(kernel).pair is ProfileKernel.pair


def runs_arbitrary_code(leaves: Sequence[KernelLeaf]) -> bool:
    """Return whether points reach a feature map, `prepare` or `pair` that takes no components."""
    return any(
        not (has_profile(leaf.kernel) or leaf.preparations)
        or not all(_has_prepare_pieces(step.kernel) for step in leaf.preparations)
        for leaf in leaves
    )


def _has_prepare(kernel: Kernel) -> bool:
    return type(kernel).prepare is not Kernel.prepare


def _has_prepare_pieces(kernel: Kernel) -> bool:
    return type(kernel).prepare_pieces is not Kernel.prepare_pieces


class _DeferredKernel(Kernel):
    """A kernel whose points are prepared again in each tile."""

    kernel: Kernel
    symmetric: bool = eqx.field(static=True, default=False)
    differentiable: bool | None = eqx.field(static=True, default=None)

    def pair(self, x: PyTree, y: PyTree) -> jax.Array:
        dtype = jax.tree.leaves(x)[0].dtype
        return self.kernel.pair(*(cast_float_leaves(self.kernel.prepare(p), dtype) for p in (x, y)))


def _defer_large_preparations(
    kernel: Kernel, datasets: Sequence[Points], jaxpr_hash: str
) -> Kernel:
    """Return the kernel, with `prepare` moved into the tile loop if its output is too large."""
    leaves = [leaf.kernel for leaf in iterate_leaves(kernel)]
    deferrable = [leaf for leaf in leaves if _has_prepare(leaf) and not has_profile(leaf)]
    if not deferrable:
        return kernel
    device_profile = get_operand_profile(datasets)
    outputs = [
        _prepare_batches.eval_shape(kernel, points, datasets[0], jaxpr_hash, device_profile)
        for points in datasets
        if points.size
    ]
    byte_count = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(outputs))
    if byte_count <= device_profile.max_prepared_bytes:
        return kernel

    def is_deferrable(node: object) -> bool:
        return any(node is leaf for leaf in deferrable)

    return jax.tree.map(
        lambda k: _DeferredKernel(k, k.symmetric, k.differentiable) if is_deferrable(k) else k,
        kernel,
        is_leaf=is_deferrable,
    )


def prepare_datasets(
    kernel: Kernel, datasets: dict[str, Points], jaxpr_hash: str, mesh: Mesh | None
) -> tuple[Kernel, dict[str, PreparedPoints]]:
    """Return the kernel to evaluate, and the validated input of each of its leaves.

    The data sets and the inputs are keyed by parameter name.
    """
    leaves = list(iterate_leaves(kernel))
    results = {name: {_RAW_PATH: points} for name, points in datasets.items()}
    if any(leaf.preparations for leaf in leaves):
        kernel = _defer_large_preparations(kernel, list(datasets.values()), jaxpr_hash)
        leaves, first = list(iterate_leaves(kernel)), next(iter(datasets.values()))
        for name, points in datasets.items():
            anchors = first if first.size else points
            results[name] = prepare_points(kernel, points, anchors, jaxpr_hash, mesh)
    for leaf in leaves:
        for name, prepared in results.items():
            _check_leaf_input(leaf, prepared[leaf.source], name)
    return kernel, results


def prepare_points(
    kernel: Kernel, points: Points, anchors: Points, jaxpr_hash: str, mesh: Mesh | None = None
) -> PreparedPoints:
    """Return the input of each kernel leaf.

    A shift-invariant step gets the points relative to the first of `anchors`. `jaxpr_hash` is the
    result of `compute_kernel_hash`, and only extends the jit cache key.
    """
    is_raw = [not leaf.preparations for leaf in iterate_leaves(kernel)]
    raw = {_RAW_PATH: points} if any(is_raw) else {}
    if all(is_raw):
        return raw
    if mesh is not None:
        return raw | _prepare_shards(kernel, points, anchors, jaxpr_hash, mesh)
    prepare = use_huge_pages(_prepare_batches)
    return raw | prepare(kernel, points, anchors, jaxpr_hash, get_operand_profile(points))


def _check_leaf_input(leaf: KernelLeaf, points: Points, name: str) -> None:
    for scales in leaf.feature_scales:
        leaf.kernel.check_shape(points.get_point_shape())
        hyperparameters.check_feature_count(scales, points.get_point_shape().size)
    kernel, values = leaf.kernel, points.values
    if isinstance(kernel, ProfileKernel) and kernel.needs_non_negative:
        if contains_tracer(values):
            return
        with jax.ensure_compile_time_eval():
            array = values if meshes.is_multi_device(values) else np.asarray(values)
            minimum = float(array.min(initial=0))
        if minimum < 0:
            raise ValueError(
                f"{type(kernel).__name__} takes non-negative features, "
                f"but {name} has the negative value {minimum:.3g}."
            )


@jit(static_argnames=("jaxpr_hash", "mesh"))
def _prepare_shards(
    kernel: Kernel, points: Points, anchors: Points, jaxpr_hash: str, mesh: Mesh
) -> PreparedPoints:
    def prepare_shard(kernel: Kernel, shard: Points, anchors: Points) -> PreparedPoints:
        anchor = sharding.gather_sharded_rows(anchors, jnp.zeros(1, np.int32))
        return _prepare_batches(kernel, shard, anchor, jaxpr_hash, get_operand_profile())

    layouts = REPLICATED, ROW_SHARDED, ROW_SHARDED
    return sharding.map_shards(prepare_shard, mesh, layouts, ROW_SHARDED)(kernel, points, anchors)


@jit(static_argnames=("jaxpr_hash", "device_profile"))
def _prepare_batches(
    kernel: Kernel, points: Points, anchors: Points, jaxpr_hash: str, device_profile: DeviceProfile
) -> PreparedPoints:
    dtype = jax.tree.leaves(points)[0].dtype
    kernel = cast_float_leaves(kernel, dtype)
    anchor = jax.tree.map(lambda array: array[:1].sum(0), anchors)

    def apply_steps(steps: Sequence[PreparationStep], raw: Points, cache: PreparedPoints) -> Points:
        if not steps:
            return raw
        *earlier, step = steps
        if step.node_path not in cache:
            point = apply_steps(earlier, raw, cache)
            if step.kernel.shift_invariant:
                origin = lax.stop_gradient(apply_steps(earlier, anchor, {}).values)
                difference, error = add_with_error(point.values, -origin)
                point = Points(difference, (error, *point.cast_residuals))
            in_float64 = bool(raw.cast_residuals) and dtype == np.float32
            has_reference = in_float64 and not earlier and _maps_to_distances(step.kernel)
            reference = anchor if has_reference else None
            cache[step.node_path] = _apply_step(step, point, dtype, in_float64, reference)
        return cache[step.node_path]

    def prepare_point(raw: Points) -> PreparedPoints:
        cache: PreparedPoints = {}
        leaves = [leaf for leaf in iterate_leaves(kernel) if leaf.preparations]
        results = {leaf.source: apply_steps(leaf.preparations, raw, cache) for leaf in leaves}
        # Residuals that come only from rescaling must not make a `pair` run in float64.
        exact = {leaf.source for leaf in leaves if raw.cast_residuals or has_profile(leaf.kernel)}
        return {key: p if key in exact else Points(p.values) for key, p in results.items()}

    with jax.default_matmul_precision("highest"):
        cost = estimate_cost(lambda x, _: prepare_point(x), get_point_shape(points), None)
        batch_size = min(_MAX_BATCH_SIZE, device_profile.get_point_batch_size(cost.point_size))
        return vmap_in_batches(prepare_point, points, batch_size)


def _apply_step(
    step: PreparationStep,
    point: Points,
    dtype: np.dtype,
    in_float64: bool,
    reference: Points | None,
) -> Points:
    """Apply one step to one point. `in_float64` keeps the precision of its cast residuals.

    The derivative at `reference` is subtracted, so that a common offset cancels in float64.
    """
    kernel = step.kernel

    def apply_function(values: PyTree, dtype: np.dtype) -> PyTree:
        cast = cast_float_leaves(kernel, dtype)
        function = cast.function if isinstance(cast, Mapped) else cast.prepare
        result = cast_float_leaves(call_with_copied_constants(lambda: function(values)), dtype)
        if isinstance(kernel, Mapped):
            kernel.kernel.check_shape(result)
        return result

    def apply_to_sum(dtype: np.dtype) -> list[PyTree]:
        result = apply_function(sum_components(point.components, dtype), dtype)
        if reference is not None:
            shift = apply_function(sum_components(reference.components, dtype), dtype)
            result -= jnp.nan_to_num(shift - lax.stop_gradient(shift))
        return split_into_components(result)

    if _has_prepare_pieces(kernel):
        return Points(cast_float_leaves(kernel.prepare_pieces(*point.components), dtype))
    if scales := step.feature_scales:
        values = apply_function(point.values, dtype)
        product, error = multiply_with_error(*lax.stop_gradient((point.values, scales.scales)))
        residual = sum(map(scales, point.cast_residuals), error)
        return Points(attach_tangent(product, values), (residual,))
    if (
        point.cast_residuals
        and isinstance(kernel, Mapped)
        and _is_selection(kernel.feature_map, point)
    ):
        values, *residuals = (apply_function(component, dtype) for component in point.components)
    elif in_float64:
        values, *residuals = call_in_float64(apply_to_sum)
    else:
        values, residuals = apply_function(point.values, dtype), []
    return Points(values, tuple(residuals))


def _maps_to_distances(kernel: Kernel) -> bool:
    """Return whether the kernel has a feature map whose output enters only through differences."""
    return isinstance(kernel, Mapped) and all(
        isinstance(leaf.kernel, DistanceKernel)
        and has_profile(leaf.kernel)
        and not leaf.preparations
        for leaf in iterate_leaves(kernel.kernel)
    )


def _is_selection(feature_map: Callable[[PyTree], PyTree], point: Points) -> bool:
    """Return whether the map only selects and rearranges entries, which is exact."""

    def classify_outputs(equation: core.JaxprEqn, inputs: list[object]) -> Sequence[str]:
        labels = [label if isinstance(label, str) else "constant" for label in inputs]
        if set(labels) <= {"constant"}:
            label = "constant"
        elif equation.primitive.name in _SELECTION_PRIMITIVES and set(labels[1:]) <= {"constant"}:
            label = labels[0]
        elif equation.primitive.name in _JOIN_PRIMITIVES and set(labels) == {"selected"}:
            label = "selected"
        else:
            label = "computed"
        return [label] * len(equation.outvars)

    jaxpr = jax.make_jaxpr(lambda values: feature_map(values))(point.values)
    outputs = interpret_jaxpr(jaxpr, ["selected"] * len(jaxpr.in_avals), classify_outputs)
    return all(isinstance(label, str) and label == "selected" for label in outputs)
