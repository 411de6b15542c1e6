"""Rounding sizes up and padding arrays, which limits the number of distinct compiled shapes."""

from typing import TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

Integer = TypeVar("Integer", int, np.ndarray, jax.Array)


def ceil_divide(numerator: Integer, denominator: int) -> Integer:
    """Return `ceil(numerator / denominator)`. A JAX `numerator` must be int32 and non-negative."""
    if isinstance(numerator, jax.Array):
        # Truncating division omits the sign correction of `//`.
        return jax.lax.div(numerator + (denominator - 1), np.int32(denominator))
    return -(-numerator // denominator)


def round_up_to_multiple(size: int, step: int) -> int:
    """Return the smallest multiple of `step` that is at least `size`."""
    return size + -size % step


def round_up_to_bucket(size: int, *, min_step: int = 64, max_power_of_two: int = 512) -> int:
    """Return the size to pad to, so that most new sizes reuse a compiled executable.

    Buckets are powers of two up to `max_power_of_two`. Above it there are four for each doubling,
    so padding adds at most 25%. Every bucket is a multiple of `min_step`.
    """
    size = max(int(size), 1)
    power = 1 << (size - 1).bit_length()
    step = power if power <= max_power_of_two else power // 8
    return round_up_to_multiple(size, max(step, min_step))


def pad_with_zeros(array: np.ndarray, row_count: int) -> np.ndarray:
    """Return `array` extended to `row_count` rows with zeros."""
    if len(array) == row_count:
        return array
    padding = np.zeros((row_count - len(array), *array.shape[1:]), array.dtype)
    return np.concatenate([array, padding])


def pad_columns(matrix: np.ndarray, column_count: int, dtype: DTypeLike) -> np.ndarray:
    """Return `matrix` in `dtype`, extended to `column_count` columns with zeros."""
    padded = np.zeros((len(matrix), column_count), dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded
