"""Validation of a model's training data, which is the host stage that all fits share."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.linalg import LinearOperator, as_linear_operator, as_square_operator
from jaxkern.models.psd_projection import PSDProjection
from jaxkern.pairwise import GramOperator, as_array_tree
from jaxkern.support.column_names import ColumnNames, get_column_names
from jaxkern.support.devices import TuningTable, get_device, get_device_profile, get_operand_profile
from jaxkern.support.memory import check_available_memory, copy_aligned, get_available_bytes
from jaxkern.support.meshes import resolve_mesh
from jaxkern.support.sharding import replicate_array, transfer_to_device
from jaxkern.support.tracers import contains_tracer, get_array_namespace, is_top_level
from jaxkern.support.typing import Array, ArrayLike, PyTree
from jaxkern.support.validation import (
    as_array,
    as_finite_arrays,
    check_condition,
    get_working_dtype,
    validate_sample_weight,
)

KernelOrMatrix = Kernel | Literal["precomputed"]
"""With "precomputed", the data is a matrix with one column per training point."""

# The fused GPU kernel computes a matrix about as fast as it can be read from memory.
_MAX_DENSE_BYTES = TuningTable(cpu=2**31, default=2**30)
# Measuring the free memory takes about as long as computing a matrix of this size.
_NEGLIGIBLE_BYTES = 2**22


class TrainingSet(NamedTuple):
    """Validated training data. `kernel` and `points` are None if the matrix is precomputed."""

    kernel: Kernel | None
    points: PyTree
    matrix: LinearOperator
    weights: Array
    column_names: ColumnNames = None
    is_symmetric: Array | bool = True
    """False if a traced matrix must be symmetric and is not. A concrete one raises ValueError."""

    @classmethod
    def from_inputs(
        cls,
        kernel: KernelOrMatrix,
        x: PyTree,
        sample_weight: ArrayLike | None,
        *,
        symmetric: bool = True,
    ) -> "TrainingSet":
        """Return the training set, or raise ValueError.

        `symmetric=True` is for a model that requires a positive definite kernel. A kernel that
        declares itself indefinite is then replaced by its `PSDProjection`.
        """
        if isinstance(kernel, str) and kernel == "precomputed":
            matrix = as_square_operator(x, "A precomputed x")
            weights = validate_sample_weight(sample_weight, matrix.shape[0], matrix.dtype)
            is_symmetric = not symmetric or matrix.check_symmetry("A precomputed x")
            return cls(None, None, matrix, weights, get_column_names(x), is_symmetric)
        # The caller may modify a NumPy array after the fit.
        points = jax.tree.map(_copy_host_array, as_array_tree(x, "x"))
        arrays = jax.tree.leaves(points)
        if not len(arrays[0]):
            raise ValueError(f"x must not be empty, got shape {arrays[0].shape}.")
        dtype = get_working_dtype(arrays)
        weights = validate_sample_weight(sample_weight, len(arrays[0]), dtype)
        if symmetric and getattr(kernel, "indefinite", False):
            kernel = PSDProjection(kernel, points, weights)
        # The operator would copy a NumPy array again, but shares the memory of a JAX array.
        is_shared = isinstance(points, np.ndarray) and points.dtype == dtype and _runs_on_host()
        matrix = GramOperator(kernel, transfer_to_device(points) if is_shared else points)
        is_symmetric = not symmetric or matrix.check_symmetry("The kernel's matrix")
        return cls(kernel, points, matrix, weights, get_column_names(x), is_symmetric)

    @property
    def size(self) -> int:
        """The number of points."""
        return self.matrix.shape[0]

    @property
    def dtype(self) -> np.dtype:
        """The dtype to compute in."""
        return self.matrix.dtype

    @property
    def has_positive_weight(self) -> np.ndarray:
        """A concrete mask of the points with positive weight; all true for traced weights."""
        if contains_tracer(self.weights):
            return np.ones(self.size, bool)
        return np.asarray(self.weights) > 0

    @property
    def fits_in_memory(self) -> bool:
        """Whether the dense matrix takes at most a quarter of the memory of a single device."""
        if self.matrix.mesh:
            return False
        if (byte_count := self.size**2 * self.dtype.itemsize) <= _NEGLIGIBLE_BYTES:
            return True
        device = get_device(self.matrix)
        limit = min(_MAX_DENSE_BYTES[get_device_profile(device)], get_available_bytes(device) // 4)
        return byte_count <= limit

    def check_memory(self, entry_count: int, description: str, alternative: str) -> None:
        """Raise TooLargeError unless `entry_count` more values fit on the matrix's device."""
        size, inputs = entry_count * self.dtype.itemsize, (self.matrix, self.weights)
        check_available_memory(size, get_device(self.matrix), description, alternative, inputs)

    def validate_targets(self, y: ArrayLike) -> tuple[jax.Array, tuple[int, ...]]:
        """Return real targets as an (n_samples, n_targets) matrix, and their original shape."""
        array = replicate_array(as_array(y, "y"))
        if array.ndim not in (1, 2) or len(array) != self.size or not array.size:
            raise ValueError(f"x has {self.size} points, but y has shape {array.shape}.")
        return as_finite_arrays(self.dtype, y=array.reshape(self.size, -1))[0], array.shape


def build_prediction_matrix(
    kernel: Kernel | None, x: PyTree, points: PyTree, point_count: int
) -> LinearOperator:
    """Return the matrix between new points `x` and a model's `point_count` stored `points`."""
    if kernel is not None:
        return GramOperator(kernel, x, points)
    matrix = as_linear_operator(x, "x")
    if matrix.shape[1] != point_count:
        raise ValueError(
            f"A precomputed x needs a column for each of the {point_count} training points, "
            f"got shape {matrix.shape}."
        )
    return matrix


def encode_labels(
    y: Array, classes: ArrayLike | None, has_positive_weight: np.ndarray
) -> tuple[Array, Array, Array | bool]:
    """Return each label's class index, the sorted classes, and whether the labels are valid.

    Invalid concrete labels raise ValueError. Traced labels without `classes` must be binary.
    """
    xp = get_array_namespace(y, classes)
    if classes is None:
        classes = jnp.stack([y.min(), y.max()]) if contains_tracer(y) else np.unique(y)
    sorted_classes = xp.sort(xp.asarray(classes))
    labels = xp.minimum(xp.searchsorted(sorted_classes, y), len(sorted_classes) - 1)
    is_valid = check_condition(
        (sorted_classes[labels] == y).all(),
        lambda: f"y has labels that are not among the classes {sorted_classes.tolist()}.",
    )
    if contains_tracer(labels):
        return labels, sorted_classes, is_valid & (y.min() < y.max())
    if len(np.unique(labels[has_positive_weight])) < 2:
        raise ValueError("y must have at least two classes with a positive weight, got 1 class.")
    return labels, sorted_classes, True


def _runs_on_host() -> bool:
    return is_top_level() and get_operand_profile().uses_host_memory and not resolve_mesh()


def _copy_host_array(array: Array) -> Array:
    return copy_aligned(array, array.dtype) if isinstance(array, np.ndarray) else array
