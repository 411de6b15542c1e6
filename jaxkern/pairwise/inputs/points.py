"""Conversion of user data to finite arrays of one floating-point dtype, with cast residuals."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.pairwise.numerics.compensated import add_with_error
from jaxkern.support.column_names import check_column_order
from jaxkern.support.float64_fallback import convert_node, convert_to_float64
from jaxkern.support.memory import allocate_aligned
from jaxkern.support.meshes import is_multi_device
from jaxkern.support.mixed_precision import is_lossy_cast
from jaxkern.support.padding import ceil_divide
from jaxkern.support.pickling import register_pickling
from jaxkern.support.sharding import transfer_to_device
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import Array, PyTree
from jaxkern.support.validation import as_array, as_finite_arrays, get_working_dtype

_SAMPLE_ROWS = 256
_SMALL_VALUE_RANGE = 0.01
_MIDDLE_BITS = 20
# Up to this magnitude, one float32 rounding error is below the absolute error bound of 2e-5.
_SMALL_MAGNITUDE = 256


@register_pickling
class Points(NamedTuple):
    """A data set: a pytree of arrays that stack points along their first axis.

    The exact data is `values` plus the `cast_residuals`, which are the low-order parts that a cast
    from a wider dtype removed. Differences include them, so float64 timestamps stay distinct in
    float32.
    """

    values: PyTree
    cast_residuals: tuple[PyTree, ...] = ()

    @property
    def size(self) -> int:
        """The number of points."""
        return jax.tree.leaves(self.values)[0].shape[0]

    @property
    def components(self) -> tuple[PyTree, ...]:
        """The pytrees that sum to the exact data: `values`, then the `cast_residuals`."""
        return (self.values, *self.cast_residuals)

    def pad_components(self, count: int) -> "Points":
        """Return the same points with at least `count` components. The new ones are zero."""
        missing = range(count - len(self.components))
        zeros = [jax.tree.map(jnp.zeros_like, self.values) for _ in missing]
        return Points(self.values, (*self.cast_residuals, *zeros))

    def get_point_shape(self) -> PyTree:
        """Return the shapes and dtypes of one point."""
        return get_point_shape(self.values)


def get_point_shape(tree: PyTree) -> PyTree:
    """Return a `jax.ShapeDtypeStruct` for one row of each array."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), tree)


def as_point_sets(**datasets: PyTree) -> list[Points]:
    """Validate data sets, keyed by parameter name, and return them in a common dtype."""
    trees, dtype = validate_datasets(**datasets)
    return cast_to_points(dtype, **trees)


def validate_datasets(**datasets: PyTree) -> tuple[dict[str, PyTree], np.dtype]:
    """Return `as_array_tree` of data sets whose points have one shape, and the working dtype."""
    if len(datasets) > 1:
        check_column_order(**datasets)
    trees = {name: as_array_tree(dataset, name) for name, dataset in datasets.items()}
    dtype = get_working_dtype(jax.tree.leaves(trees))
    shapes = [jax.tree.map(lambda leaf: leaf.shape[1:], tree) for tree in trees.values()]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(
            f"{' and '.join(datasets)} must have the same features, but their points have the "
            f"shapes {' and '.join(map(str, shapes))}."
        )
    return trees, dtype


def as_array_tree(dataset: PyTree, name: str) -> PyTree:
    """Return a data set as a pytree of arrays of equal length, in their original dtypes."""

    def is_array_like(node: object) -> bool:
        is_nested_numbers = type(node) is tuple and not any(
            getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(node)
        )
        return isinstance(node, list) or is_nested_numbers

    leaves, structure = jax.tree.flatten(dataset, is_array_like)
    arrays = [as_array(leaf, name) for leaf in leaves]
    shapes = [array.shape for array in arrays]
    if not shapes or not all(shapes):
        raise ValueError(f"{name} must stack points along its first axis, got shapes {shapes}.")
    if any(shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(f"The arrays in {name} must have one length, got shapes {shapes}.")
    if any(0 in shape[1:] for shape in shapes):
        raise ValueError(f"The points in {name} have no features: got shapes {shapes}.")
    return jax.tree.unflatten(structure, arrays)


def cast_to_points(dtype: np.dtype, **trees: PyTree) -> list[Points]:
    """Cast pytrees of arrays, keyed by parameter name, to `dtype`. NaN and infinity raise."""
    return list(map(_attach_cast_residuals, trees.values(), as_finite_arrays(dtype, **trees)))


def _attach_cast_residuals(original: PyTree, values: PyTree) -> Points:
    arrays, structure = jax.tree.flatten(values)
    residuals = list(map(_compute_cast_residuals, jax.tree.leaves(original), arrays))
    if not (count := max(map(len, residuals))):
        return Points(values)
    padded = [
        [*components, *(jnp.zeros_like(array) for _ in range(count - len(components)))]
        for components, array in zip(residuals, arrays, strict=True)
    ]
    return Points(
        values, tuple(jax.tree.unflatten(structure, c) for c in zip(*padded, strict=True))
    )


def _compute_cast_residuals(array: Array, cast: jax.Array) -> list[jax.Array]:
    """Return up to two arrays that sum to `array - cast`, in the dtype of `cast`."""
    if array is cast or array.size == 0 or not is_lossy_cast(array.dtype, cast.dtype):
        return []
    dtype, is_integer = cast.dtype, jnp.issubdtype(array.dtype, jnp.integer)
    if contains_tracer(array) or is_multi_device(array):
        low = array % 4096
        high = jnp.asarray(array - low).astype(dtype)
        return [add_with_error(high, jnp.asarray(low).astype(dtype))[1]] if is_integer else []

    array = np.asarray(array)
    if is_integer and max(int(array.max()), -int(array.min())) > 2**53:
        array = array.astype(np.longdouble)  # Exact on platforms that have long doubles.
    first = allocate_aligned(array.shape, dtype)
    np.subtract(
        array, array.astype(dtype) if contains_tracer(cast) else np.asarray(cast), out=first
    )
    if not first.any():
        return []
    # Two float32 components hold 48 bits. A third matters only for huge or closely spaced values.
    sample = slice(None, None, ceil_divide(len(array), _SAMPLE_ROWS))
    error = array[sample] - array[sample].astype(dtype) - first[sample]
    value_range = np.ptp(array[sample] / 1, axis=0)
    if (np.abs(error) <= np.finfo(dtype).eps * np.minimum(value_range, _SMALL_VALUE_RANGE)).all():
        return [transfer_to_device(first)]
    # The middle component has a short mantissa, so that its differences are exact.
    residual = array - array.astype(dtype)
    mantissa, exponent = np.frexp(residual)
    middle = np.ldexp(np.round(mantissa * 2**_MIDDLE_BITS), exponent - _MIDDLE_BITS)
    return [
        transfer_to_device(component.astype(dtype)) for component in (middle, residual - middle)
    ]


def has_large_wide_values(array: Array, dtype: np.dtype) -> bool:
    """Return whether arithmetic in `dtype` can lose precision, even if the cast to it is exact."""
    if not is_lossy_cast(array.dtype, dtype) or not array.size or contains_tracer(array):
        return False
    with jax.ensure_compile_time_eval():
        return max(float(array.max()), -float(array.min())) > _SMALL_MAGNITUDE


def sum_components(components: Sequence[PyTree], dtype: np.dtype) -> PyTree:
    """Return the sum of `Points.components` in `dtype`. Integer leaves are returned unchanged."""

    def sum_leaves(first: jax.Array, *residuals: jax.Array) -> jax.Array:
        if not jnp.issubdtype(first.dtype, jnp.floating):
            return first
        return sum((residual.astype(dtype) for residual in residuals), first.astype(dtype))

    return jax.tree.map(sum_leaves, *components)


def split_into_components(tree: PyTree) -> list[PyTree]:
    """Return three pytrees that sum to a traced float64 one, each representable in float32."""

    def split_leaf(leaf: jax.Array) -> list[jax.Array]:
        array = jnp.asarray(leaf)
        if array.dtype != np.float64:
            return [array, jnp.zeros_like(array), jnp.zeros_like(array)]
        # XLA may remove a cast to float32 and back, but never reduce_precision.
        constant = lax.stop_gradient(array)
        residual = jnp.nan_to_num(constant - lax.reduce_precision(constant, 11, 23))
        middle = lax.reduce_precision(residual, 11, _MIDDLE_BITS - 1)
        return [array - residual, middle, residual - middle]

    components = jax.tree.map(split_leaf, tree)
    return jax.tree.transpose(jax.tree.structure(tree), jax.tree.structure([0] * 3), components)


@convert_node.register
def _convert_points(points: Points) -> Points:
    """Return the points in float64, which represents the sum of their components."""
    return Points(jax.tree.map(lambda *leaves: sum(leaves), *convert_to_float64(points.components)))
