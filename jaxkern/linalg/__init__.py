"""Linear operators: the interface that all solvers take, and its kernel-independent forms."""

from jaxkern.linalg.base import LinearOperator, check_block_symmetry
from jaxkern.linalg.block_access import BlockAccessor
from jaxkern.linalg.conversion import as_linear_operator, as_square_operator, as_symmetric_operator
from jaxkern.linalg.grouped_product import compute_grouped_product
from jaxkern.linalg.host_matrix import HostMatrix
from jaxkern.linalg.matmul import Precision
from jaxkern.linalg.operators import (
    CenteredOperator,
    DenseOperator,
    ScaledOperator,
    ShiftedOperator,
    WrappedOperator,
    center_coefficients,
    differentiate_product,
    multiply_matrix,
    multiply_transposed,
    normalize_weights,
)
from jaxkern.linalg.scatter_matrix import compute_scatter_matrix

__all__ = [
    "BlockAccessor",
    "CenteredOperator",
    "DenseOperator",
    "HostMatrix",
    "LinearOperator",
    "Precision",
    "ScaledOperator",
    "ShiftedOperator",
    "WrappedOperator",
    "as_linear_operator",
    "as_square_operator",
    "as_symmetric_operator",
    "center_coefficients",
    "check_block_symmetry",
    "compute_grouped_product",
    "compute_scatter_matrix",
    "differentiate_product",
    "multiply_matrix",
    "multiply_transposed",
    "normalize_weights",
]
