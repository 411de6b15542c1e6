"""Conversion of scikit-learn's inputs: sparse matrices, labels, class weights and seeds."""

from collections.abc import Container, Mapping
from typing import TypeAlias, TypeGuard

import numpy as np
import scipy.sparse
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from jaxkern.support import memory, meshes
from jaxkern.support.typing import ArrayLike, DTypeLike, RandomState
from jaxkern.support.validation import has_finite_values

FeatureMatrix: TypeAlias = np.ndarray | scipy.sparse.csr_array
"""A validated `X`."""

ClassWeight: TypeAlias = Mapping[object, float] | str | None
"""The `class_weight` parameter of a classifier."""

FLOAT_DTYPES = [np.float64, np.float32]
"""The `dtype` for scikit-learn's validation: all dtypes except float32 become float64."""

_LABEL_DTYPES = [np.int64, np.int32, np.int8, np.uint8, np.bool, *FLOAT_DTYPES]


def densify_matrix(X: FeatureMatrix) -> np.ndarray:
    """Return a sparse `X` as an array, or raise TooLargeError. An array is returned unchanged."""
    if not isinstance(X, scipy.sparse.sparray | scipy.sparse.spmatrix):
        return X
    memory.check_available_memory(
        2 * X.shape[0] * X.shape[1] * X.dtype.itemsize,
        None,
        f"Converting the sparse X of shape {X.shape} to dense arrays",
        "Reduce the number of features, for example with TruncatedSVD, or precompute the kernel.",
    )
    return X.toarray()


def is_valid_array(array: object, dtypes: Container[DTypeLike], ndim: int) -> TypeGuard[np.ndarray]:
    """Return whether `array` is a finite, non-empty NumPy array of `ndim` axes and one of `dtypes`.

    scikit-learn's validation would return it unchanged, and takes as long as a small fit.
    """
    if type(array) is not np.ndarray or array.ndim != ndim or not array.size:
        return False
    return array.dtype in dtypes and has_finite_values(array)


def validate_targets(y: ArrayLike | None, *, multi_output: bool) -> np.ndarray:
    """Return regression targets in float64, as a vector or with `multi_output` also a matrix."""
    if is_valid_array(y, FLOAT_DTYPES, ndim=1):
        return y.astype(np.float64, copy=False)
    targets = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
    return targets if multi_output else column_or_1d(targets, warn=True)


def encode_labels(y: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    """Validate class labels, and return the sorted classes and the class index of each label."""
    if not is_valid_array(y, _LABEL_DTYPES, ndim=1):
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
    if (vector := np.asarray(y)).dtype.kind not in "biuU":
        check_classification_targets(vector)
        return np.unique(vector, return_inverse=True)
    classes, labels = np.unique(vector, return_inverse=True)
    if 2 * len(classes) > len(vector):
        # Discrete labels are always valid, but scikit-learn warns if most of them are distinct.
        check_classification_targets(vector)
    return classes, labels


def compute_class_weights(
    class_weight: ClassWeight,
    classes: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the weight of each class, from the samples' class indices `labels` and `weights`."""
    class_weights, totals = np.ones(len(classes)), np.bincount(labels, weights, len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        class_weights[totals > 0] = totals[totals > 0].mean() / totals[totals > 0]
    elif class_weight is not None:
        present = np.unique(labels)
        class_weights[present] = compute_class_weight(
            class_weight, classes=classes[present], y=classes[labels]
        )
    return class_weights


def resolve_random_state(random_state: RandomState) -> np.random.RandomState:
    """Return a generator. If unseeded, all processes of a mesh use the seed of process 0."""
    generator, mesh = check_random_state(random_state), meshes.resolve_mesh()
    if random_state is None and mesh is not None and mesh.is_multi_process:
        seeds = meshes.gather_from_processes([generator.randint(2**31)], mesh)
        return np.random.RandomState(seeds[0])
    return generator


def draw_seed(random_state: RandomState) -> int:
    """Return an integer for the `key` argument of a pure function."""
    return resolve_random_state(random_state).randint(2**31)
