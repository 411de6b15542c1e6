"""Validation of the samples that forests and ferns take."""

from typing import Any

import jax
import numpy as np

from jaxkern.support.tracers import is_eager
from jaxkern.support.typing import Array, ArrayLike
from jaxkern.support.validation import as_array, check_values, validate_sample_weight
from jaxkern.trees.features.windows import Windows

_MAX_ROWS = 2**29


def convert_key_to_seed(key: int | jax.Array) -> int:
    """Return a NumPy seed for a JAX key or an integer."""
    is_integer = isinstance(key, int | np.integer)
    return int(key if is_integer else jax.random.bits(key, dtype=np.uint32))


def validate_samples(x: ArrayLike, shape: tuple[int, ...] | None = None) -> Array:
    """Return `x` as an array whose samples have `shape`, if that is set. NaN is a missing value."""
    array = as_array(x, "x")
    if array.ndim < 2 or 0 in array.shape[1:] or shape not in (None, array.shape[1:]):
        expected = ", ".join(map(str, shape or ["n_features"]))
        raise ValueError(f"x must have shape (n_samples, {expected}), got {array.shape}.")
    if array.dtype.kind == "f":
        check_values(array, lambda a: not np.isinf(a).any(), "x must not contain infinity.")
    return array


def validate_training_data(
    x: ArrayLike | Windows, y: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[Any, np.ndarray, np.ndarray]:
    """Return `x`, `y` and the sample weights as NumPy arrays. `Windows` are returned unchanged."""
    if not is_eager((x, y, sample_weight)):
        raise ValueError("A fit of trees or ferns cannot be traced. Fit outside the JAX transform.")
    x = x if isinstance(x, Windows) else np.asarray(validate_samples(x))
    if np.ma.is_masked(y):
        raise ValueError("y must not contain masked values.")
    y = np.asarray(y)
    if not 0 < len(x) <= _MAX_ROWS:
        raise ValueError(f"x must have 1 to {_MAX_ROWS:,} samples, got {len(x):,}.")
    if y.shape[:1] != (len(x),) or not y.size:
        raise ValueError(f"x has {len(x)} samples, but y has shape {y.shape}.")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise ValueError("y must not contain NaN or infinity.")
    return x, y, np.asarray(validate_sample_weight(sample_weight, len(x), np.dtype(float)))


def validate_table(x: np.ndarray) -> np.ndarray:
    """Return the table `x` in float32 if that is lossless for its dtype, and else in float64."""
    if x.ndim != 2:
        raise ValueError(f"x must have 2 axes, got shape {x.shape}. For images, set patch_tests.")
    fits_float32 = x.dtype.itemsize <= 2 or x.dtype == np.float32
    return x.astype(np.float32 if fits_float32 else np.float64, copy=False)
