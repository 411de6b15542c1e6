"""The steps that adapt a pure fit function and its model to an estimator.

Data is padded to a bucket size, so that a new row count rarely compiles a new executable. The
computation runs in the dtype of the data, and its results are returned as NumPy arrays.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from jaxkern.estimators.validation import FeatureMatrix, densify_matrix
from jaxkern.support import memory, meshes, sharding
from jaxkern.support.convergence import ConvergenceInfo
from jaxkern.support.float64_fallback import add_float64_fallback
from jaxkern.support.typing import Array, DTypeLike

Model = TypeVar("Model")

# scikit-learn's modules here wrap or delegate to estimator methods.
_INTERNAL_MODULES = "jaxkern.", "sklearn.base", "sklearn.utils._set_output"


def use_compute_dtype(dtype: DTypeLike) -> contextlib.AbstractContextManager:
    """Return a context in which JAX computes in `dtype`, regardless of the global x64 setting."""
    return jax.enable_x64(bool(dtype == np.float64))


def pad_array(array: np.ndarray, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return a copy of `array` in `dtype`, with its leading axes padded to `shape`.

    Points (a `shape` of length 1) are repeated, which preserves the range of the data. A Gram
    matrix (a `shape` of length 2) is padded with zeros.
    """
    padded = memory.allocate_aligned((*shape, *array.shape[len(shape) :]), np.dtype(dtype))
    rows, columns = array.shape[:2]
    padded[:rows, :columns], padded[:rows, columns:] = array, 0
    if len(shape) == 2:
        padded[rows:] = 0
    else:
        padded[:rows].take(np.arange(shape[0] - rows) % rows, 0, padded[rows:], mode="clip")
    return padded


def pad_to_device(array: np.ndarray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return `pad_array` on the default device, or on the host if a mesh is active."""
    padded = pad_array(array, shape, dtype)
    # On a mesh, each device later transfers only its own rows.
    return padded if meshes.resolve_mesh() else sharding.transfer_to_device(padded)


def fit_with_float64_fallback(
    fit: Callable[[Array], Model], x: np.ndarray, shape: tuple[int, ...]
) -> Model:
    """Return `fit` of `x` padded to `shape`, as a pytree of NumPy arrays.

    The fit runs in the dtype of `x`, and is repeated in float64 if float32 is too imprecise.
    """
    with use_compute_dtype(x.dtype):
        return _fit_padded(fit, x, shape)


@add_float64_fallback("x")
def _fit_padded(fit: Callable[[Array], Model], x: np.ndarray, shape: tuple[int, ...]) -> Model:
    # The fallback would round JAX arrays to float32, but it returns NumPy arrays unchanged.
    return sharding.fetch_tree_to_host(fit(pad_to_device(x, shape, x.dtype)))


def predict_in_padded_batches(
    predict: Callable[[Array, int], Array],
    X: FeatureMatrix,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    pad: Callable[[np.ndarray, tuple[int, ...], DTypeLike], Array] = pad_to_device,
) -> np.ndarray:
    """Return the predictions for all rows of `X`, computed in `dtype` in batches of `shape[0]`.

    Each batch is densified and converted by `pad(batch, shape, dtype)`. `predict` receives that
    array and the row count without padding, and returns at least that many rows.
    """
    with use_compute_dtype(dtype):
        for start in range(0, X.shape[0], shape[0]):
            rows = slice(start, start + shape[0])
            batch = densify_matrix(X[rows])
            values = np.asarray(predict(pad(batch, shape, dtype), len(batch)))
            if start == 0:
                predictions = np.empty((X.shape[0], *values.shape[1:]), values.dtype)
            predictions[rows] = values[: len(batch)]
    return predictions


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the innermost caller outside this package."""
    frame, stack_level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_INTERNAL_MODULES):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, category, stacklevel=stack_level)


def warn_convergence(estimator: BaseEstimator, record: ConvergenceInfo, remedy: str) -> None:
    """Issue a `ConvergenceWarning` with the solver's status and `remedy`, unless it converged."""
    if not np.all(record.converged):
        warn_user(
            f"{type(estimator).__name__} stopped after {np.max(record.iterations):,} iterations "
            f"with residual={np.max(record.residual):.3g}, because "
            f"{record.get_worst_status().description}. {remedy}",
            ConvergenceWarning,
        )
