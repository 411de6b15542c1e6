"""Validation of matrix arguments, and their conversion to `LinearOperator`."""

import jax
import numpy as np

from jaxkern.linalg.base import LinearOperator
from jaxkern.linalg.operators import DenseOperator
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import ArrayLike, PyTree
from jaxkern.support.validation import as_array, as_finite_arrays, get_working_dtype


def as_linear_operator(matrix: ArrayLike | LinearOperator, name: str) -> LinearOperator:
    """Return an operator unchanged, and a finite two-dimensional array as a `DenseOperator`."""
    if isinstance(matrix, LinearOperator):
        return matrix
    array = as_array(matrix, name)
    if array.ndim != 2:
        raise ValueError(f"{name} must be a matrix, but has shape {array.shape}.")
    return DenseOperator(*as_finite_arrays(get_working_dtype([array]), **{name: array}))


def as_square_operator(matrix: ArrayLike | LinearOperator, name: str) -> LinearOperator:
    """Return `as_linear_operator`, or raise ValueError if it is empty or not square."""
    operator = as_linear_operator(matrix, name)
    if operator.shape[0] != operator.shape[1] or not operator.shape[0]:
        raise ValueError(f"{name} must be square and not empty, but has shape {operator.shape}.")
    return operator


def as_symmetric_operator(
    matrix: ArrayLike | LinearOperator, name: str, *, matrix_free: bool = False
) -> LinearOperator:
    """Return `as_square_operator`, or raise ValueError if concrete entries are asymmetric.

    A caller that needs only products sets `matrix_free`. Any pytree with `shape`, `dtype` and `@`
    is then accepted too.
    """
    is_custom_pytree = hasattr(matrix, "__matmul__") and not jax.tree_util.all_leaves([matrix])
    if matrix_free and is_custom_pytree and not isinstance(matrix, LinearOperator):
        matrix = _DuckTypedOperator(matrix)
    operator = as_square_operator(matrix, name)
    if not contains_tracer(operator):
        operator.check_symmetry(name)
    return operator


class _DuckTypedOperator(LinearOperator):
    """An adapter for a pytree that has `shape`, `dtype` and `@`, but another base class."""

    pytree: PyTree

    @property
    def shape(self) -> tuple[int, int]:
        return self.pytree.shape

    @property
    def dtype(self) -> np.dtype:
        return self.pytree.dtype

    def __matmul__(self, v: jax.Array) -> jax.Array:
        return self.pytree @ v
