"""Dense, scaled, shifted and centered operators, and products with any operator."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxkern.linalg.base import LinearOperator, check_block_symmetry
from jaxkern.linalg.block_access import (
    BlockAccessor,
    DenseBlockAccessor,
    ScaledBlockAccessor,
    SymmetricBlockAccessor,
)
from jaxkern.linalg.host_matrix import HostMatrix, StoredHostMatrix
from jaxkern.linalg.matmul import multiply_blockwise
from jaxkern.support import meshes, sharding
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.devices import DeviceProfile, get_operand_profile
from jaxkern.support.host_computation import compute_on_host
from jaxkern.support.tracers import contains_tracer, is_top_level
from jaxkern.support.typing import Array, Scalar
from jaxkern.support.xla_workarounds import has_slow_matvec

_MIN_LARGE_MATRIX_SIZE = 2**20
_SYMMETRY_SAMPLE_SIZE = 512
# A stored matrix may come from half-precision arithmetic.
_SYMMETRY_RTOL = 1e-2


class DenseOperator(LinearOperator):
    """A stored matrix. `as_linear_operator` builds one from unvalidated input."""

    array: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        row_count, column_count = self.array.shape
        return row_count, column_count

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def T(self) -> "DenseOperator":  # noqa: N802
        return DenseOperator(self.array.T)

    def __matmul__(self, v: Array) -> jax.Array:
        return multiply_matrix(self.array, v)

    def dense(self) -> jax.Array:
        return self.array

    def take_submatrix(self, rows: Array | None, columns: Array | None) -> "DenseOperator":
        return DenseOperator(compute_on_host(_take_submatrix, self.array, rows, columns))

    def create_block_accessor(self, *, symmetric: bool = False) -> BlockAccessor:
        accessor_class = SymmetricBlockAccessor if symmetric else DenseBlockAccessor
        device_profile = get_operand_profile(self.array)
        return accessor_class(self.array, device_profile=device_profile, shape=self.shape)

    def create_host_matrix(
        self, *, symmetric: bool = False, max_stored_bytes: int = 0
    ) -> HostMatrix | None:
        is_concrete = is_top_level() and not meshes.has_named_sharding(self.array)
        if not is_concrete or not get_operand_profile(self.array).is_host_driven:
            return None
        array = np.asarray(self.array)
        return StoredHostMatrix(array if symmetric else array.T, is_symmetric=symmetric)

    def check_symmetry(self, name: str) -> bool | Array:
        remedy = "(K + K.T) / 2 is the nearest symmetric matrix."
        return check_block_symmetry(
            self, name, sample_size=_SYMMETRY_SAMPLE_SIZE, rtol=_SYMMETRY_RTOL, remedy=remedy
        )

    def _read_block(self, indices: np.ndarray) -> Array:
        if not contains_tracer(self.array) and get_operand_profile(self.array).uses_host_memory:
            return sharding.fetch_to_host(self.array)[np.ix_(indices, indices)]
        with jax.ensure_compile_time_eval():
            return sharding.replicate_array(self.array[np.ix_(indices, indices)])


def _take_submatrix(array: Array, rows: Array | None, columns: Array | None) -> Array:
    array = array if rows is None else array[rows]
    return array if columns is None else array[:, columns]


class WrappedOperator(LinearOperator):
    """An operator with the shape, dtype and mesh of another. A subclass defines `__matmul__`."""

    operator: LinearOperator

    @property
    def shape(self) -> tuple[int, int]:
        return self.operator.shape

    @property
    def dtype(self) -> np.dtype:
        return self.operator.dtype

    @property
    def mesh(self) -> Mesh | None:
        return self.operator.mesh


class ScaledOperator(WrappedOperator):
    """diag(scales) A diag(scales), for a square A."""

    scales: jax.Array

    def __matmul__(self, v: jax.Array) -> jax.Array:
        return self.scales[:, None] * (self.operator @ (self.scales[:, None] * v))

    def create_block_accessor(self, *, symmetric: bool = False) -> BlockAccessor:
        accessor = self.operator.create_block_accessor(symmetric=symmetric)
        return ScaledBlockAccessor(accessor, self.scales)


class ShiftedOperator(WrappedOperator):
    """A + shift I, for a square A."""

    shift: Scalar

    def __matmul__(self, v: jax.Array) -> jax.Array:
        return self.operator @ v + self.shift * v


class CenteredOperator(WrappedOperator):
    """W^(1/2) C' A C W^(1/2), with W = diag(weights) and C = I - weights 1' / sum(weights).

    If A is a Gram matrix, this is that of the same points centered at their weighted mean.
    """

    weights: Array

    def __matmul__(self, v: jax.Array) -> jax.Array:
        return _center_products(self.operator @ center_coefficients(v, self.weights), self.weights)


@jit(compiler_options=UNOPTIMIZED)
def center_coefficients(v: jax.Array, weights: Array) -> jax.Array:
    """Return C W^(1/2) v of `CenteredOperator`: coefficients on the uncentered points."""
    scaled = jnp.sqrt(weights)[:, None] * v
    return scaled - normalize_weights(weights) * scaled.sum(0)


@jit(compiler_options=UNOPTIMIZED)
def _center_products(products: jax.Array, weights: Array) -> jax.Array:
    # jax 0.10 would fuse a plain sum with the product, which then takes 50 times as long.
    means = multiply_matrix(normalize_weights(weights).T, products)
    return jnp.sqrt(weights)[:, None] * (products - means)


def normalize_weights(weights: Array) -> Array:
    """Return the weights divided by their sum, with shape (n, 1). NumPy weights stay in NumPy."""
    return (weights / weights.sum())[:, None]


def multiply_matrix(matrix: Array | LinearOperator, v: Array) -> jax.Array:
    """Return `matrix @ v` at full precision, for an array or an operator."""
    if not isinstance(matrix, jax.Array | np.ndarray):
        return matrix @ v  # type: ignore[operator]
    is_large = matrix.ndim == 2 and matrix.size >= _MIN_LARGE_MATRIX_SIZE
    if is_large and v.shape[1:] == (1,) and has_slow_matvec(get_operand_profile(matrix)):
        return _multiply_as_two_columns(matrix, v)
    return _multiply_arrays(matrix, v)


@jit
def _multiply_arrays(left: Array, right: Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest")


@jit
def _multiply_as_two_columns(matrix: Array, v: Array) -> jax.Array:
    """Return `matrix @ v` for one column, without the slow matrix-vector loop."""
    return _multiply_arrays(matrix, jnp.hstack([v, -v]))[:, :1]


def multiply_transposed(operator: LinearOperator, v: Array) -> jax.Array:
    """Return `operator.T @ v`, without a transposed copy of a stored matrix."""
    if isinstance(operator, DenseOperator):
        return _multiply_transposed_array(operator.array, v, get_operand_profile(operator))
    return multiply_matrix(operator.T, v)


@jit(static_argnames="device_profile")
def _multiply_transposed_array(
    matrix: jax.Array, v: Array, device_profile: DeviceProfile
) -> jax.Array:
    columns = (
        jnp.hstack([v, -v])
        if v.shape[1] == 1 and has_slow_matvec(device_profile)
        else jnp.asarray(v)
    )
    product = multiply_blockwise(device_profile, columns, matrix, "full", "ki,kj")
    return product[: v.shape[1]].T


def differentiate_product(
    matrix: jax.Array | LinearOperator, tangent: jax.Array | LinearOperator, v: jax.Array
) -> jax.Array:
    """Return dA @ v, where `tangent` is a tangent of the pytree `matrix`."""
    return jax.jvp(lambda operator: multiply_matrix(operator, v), (matrix,), (tangent,))[1]
