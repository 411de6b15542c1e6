"""Selection of the points in a model's kernel expansion."""

import numbers
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.linalg import DenseOperator, LinearOperator, ScaledOperator
from jaxkern.models.kernel_expansion import KernelExpansion
from jaxkern.models.training_set import TrainingSet
from jaxkern.models.whitening import Whitening, compute_whitening
from jaxkern.solvers import pivoted_cholesky
from jaxkern.support import tracers, validation
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import LIGHTLY_OPTIMIZED, UNOPTIMIZED
from jaxkern.support.float64_fallback import check_resolved
from jaxkern.support.host_computation import compute_on_host
from jaxkern.support.indexing import take_rows
from jaxkern.support.meshes import is_multi_device
from jaxkern.support.typing import Array, ArrayLike, PyTree

Sampling = Literal["uniform", "pivoted"]
Negatives = Literal["drop", "flip"]

# Pivots are drawn from a subsample whose Cholesky factor has at most this many entries.
_MAX_PIVOTING_ENTRIES = 2**26
_MAX_STORED_ENTRIES = 2**24
# The peak number of (n_landmarks, n_landmarks) matrices in a fit.
_WORKSPACE_MATRIX_COUNT = 9
# Above this ratio of column ranges, a narrow column is below the rounding error of a wide one.
_MAX_RANGE_RATIO = 32


class Landmarks(NamedTuple):
    """A subset of a training set's points."""

    training: TrainingSet
    indices: Array | None
    """None for all points."""
    is_used: Array
    """False for padding and for points with zero weight. Their features are treated as zero."""

    @classmethod
    def from_training_set(
        cls,
        training: TrainingSet,
        landmarks: ArrayLike | None,
        sampling: Sampling = "uniform",
        key: int | jax.Array = 0,
    ) -> "Landmarks":
        """Validate `landmarks`: None for all points, a count, or indices where -1 is padding."""
        validation.check_choice("sampling", sampling, Sampling)
        if landmarks is None:
            return cls(training, None, training.weights > 0)
        if isinstance(landmarks, numbers.Integral):
            count = validation.validate_positive_integer(landmarks, "landmarks", training.size)
            landmarks = _sample_landmark_indices(training, count, sampling, validation.as_key(key))
        indices = tracers.convert_concrete_to_numpy(validation.as_array(landmarks, "landmarks"))
        is_vector = indices.ndim == 1 and indices.size > 0 and indices.dtype.kind in "iu"
        validation.check_condition(
            is_vector and ((indices >= -1) & (indices < training.size)).all(),
            lambda: (
                f"landmarks must be an integer or a vector of indices below {training.size}, "
                f"got {indices}."
            ),
        )
        xp = tracers.get_array_namespace(indices, training.weights)
        is_used = (indices >= 0) & (xp.asarray(training.weights)[indices] > 0)
        return cls(training, xp.maximum(indices, 0), is_used)

    def build_feature_matrix(self) -> LinearOperator:
        """Return the (n_samples, n_landmarks) matrix of kernel values.

        It is stored if it is small, or no larger than the matrices that `check_memory` counts. The
        executables that use it then depend on neither the kernel nor the number of features.
        """
        matrix = self.training.matrix
        matrix = matrix if self.indices is None else matrix.take_submatrix(None, self.indices)
        row_count, count = matrix.shape
        is_small = row_count * count <= max(_MAX_STORED_ENTRIES, count**2)
        return DenseOperator(matrix.to_array()) if is_small and not matrix.mesh else matrix

    def check_memory(self) -> None:
        """Raise TooLargeError unless a fit's (n_landmarks, n_landmarks) matrices fit in memory."""
        count = len(self.is_used)
        description, alternative = f"A fit on {count:,} points", "Use fewer points as landmarks."
        self.training.check_memory(_WORKSPACE_MATRIX_COUNT * count**2, description, alternative)

    def compute_whitening(self, negatives: Negatives = "drop") -> tuple[Whitening, Array]:
        """Return the eigenbasis of the landmarks' Gram matrix, and whether the dtype resolves it.

        The small eigenvalues of well-scaled data are the kernel's own decay, and may be dropped.
        """
        validation.check_choice("negatives", negatives, Negatives)
        self.check_memory()
        matrix = self.training.matrix
        if self.indices is not None:
            matrix = matrix.take_submatrix(self.indices, self.indices)
        whitening = compute_whitening(matrix.to_array(), self.is_used, negatives == "flip")
        if matrix.dtype == np.float64:
            return whitening, tracers.convert_concrete_to_numpy(whitening.norm) < np.inf
        is_resolved = tracers.convert_concrete_to_numpy(whitening.is_well_conditioned)
        if not tracers.is_concretely_true(is_resolved):
            is_well_scaled = tracers.convert_concrete_to_numpy(whitening.is_well_scaled)
            is_resolved = is_resolved | (is_well_scaled & self._has_similar_columns())
        check_resolved(is_resolved)
        return whitening, is_resolved

    def create_expansion(
        self, weights: jax.Array, offset: jax.Array | float = 0.0
    ) -> KernelExpansion:
        """Return the function that has one row of `weights` per landmark."""
        kernel, names = self.training.kernel, self.training.column_names
        if kernel is not None:
            return KernelExpansion(kernel, self._get_points(), weights, offset, names)
        if self.indices is not None:
            weights = _scatter_rows(weights, self.indices, self.training.size)
        return KernelExpansion(None, None, weights, offset, names)

    def _has_similar_columns(self) -> Array | bool:
        """Return whether the non-constant columns have similar ranges; False if precomputed."""
        if self.training.kernel is None:
            return False
        arrays = jax.tree.leaves(tracers.convert_concrete_to_numpy(self._get_points()))
        xp = tracers.get_array_namespace(arrays)
        ranges = xp.concatenate([(array.max(0) * 1.0 - array.min(0)).ravel() for array in arrays])
        return ((ranges == 0) | (ranges >= ranges.max() / _MAX_RANGE_RATIO)).all()

    def _get_points(self) -> PyTree:
        points, indices = self.training.points, self.indices
        if indices is None:
            return points
        return jax.tree.map(lambda array: _take_rows(array, indices), points)


def _take_rows(array: Array, indices: Array) -> Array:
    if isinstance(array, np.ndarray) or is_multi_device(array):
        return take_rows(array, indices)
    return compute_on_host(take_rows, array, indices)


@jit(static_argnames="row_count")
def _scatter_rows(rows: jax.Array, indices: Array, row_count: int) -> jax.Array:
    return jnp.zeros((row_count, *rows.shape[1:]), rows.dtype).at[indices].add(rows)


def shuffle_indices(weights: Array, key: jax.Array) -> Array:
    """Return all row indices in a random order, with the points of zero weight last."""
    return tracers.convert_concrete_to_numpy(_sort_by_random_keys(weights, key))


@jit(compiler_options=LIGHTLY_OPTIMIZED)
def _sort_by_random_keys(weights: Array, key: jax.Array) -> jax.Array:
    return jnp.argsort(jax.random.uniform(key, weights.shape, np.float32) - (weights > 0))


@jit(compiler_options=LIGHTLY_OPTIMIZED)
def _split_key(key: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(key))


def _sample_landmark_indices(
    training: TrainingSet, count: int, sampling: Sampling, key: jax.Array
) -> Array:
    order_key, pivot_key = _split_key(key)
    order = shuffle_indices(training.weights, order_key)
    if sampling == "uniform":
        return order[:count]
    sample = order[: max(_MAX_PIVOTING_ENTRIES // count, 2 * count)]
    mask = jax.device_put(take_rows(training.weights > 0, sample).astype(training.dtype))
    matrix = ScaledOperator(training.matrix.take_submatrix(sample, sample), mask)
    pivots = pivoted_cholesky(matrix, count, key=pivot_key).pivots
    return _select_pivot_rows(sample, pivots, mask)


@jit(compiler_options=UNOPTIMIZED)
def _select_pivot_rows(sample: Array, pivots: jax.Array, mask: Array) -> jax.Array:
    """Return `sample[pivots]`, with other rows in place of those that `mask` excludes.

    The pivots that follow the rank of the matrix are arbitrary, so they may have zero weight.
    """
    count = len(pivots)
    ranks = jnp.full(len(sample), count, np.int32).at[pivots].set(jnp.arange(count, dtype=np.int32))
    return sample[jnp.argsort(jnp.where(mask > 0, ranks, count + 1))[:count]]
