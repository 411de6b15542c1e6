"""The public interface of derivative kernels: two lazy operators and their dense forms."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.linalg import BlockAccessor, LinearOperator, Precision
from jaxkern.linalg.matmul import get_max_contraction_size
from jaxkern.pairwise.derivatives import dense
from jaxkern.pairwise.derivatives.differentiability import check_differentiability
from jaxkern.pairwise.derivatives.problem import DerivativeProblem
from jaxkern.pairwise.derivatives.products import DerivativeProduct
from jaxkern.pairwise.planning.cost_model import ELEMENTWISE_COST
from jaxkern.pairwise.planning.tiling import choose_tiling
from jaxkern.pairwise.problem import build_gram_problem
from jaxkern.support import chunked_loop, memory, tracers
from jaxkern.support.api_boundary import convert_explicit_axes, use_standard_promotion
from jaxkern.support.devices import get_device, get_operand_profile
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import ArrayLike, Scalar
from jaxkern.support.validation import as_array, as_finite_arrays


@convert_explicit_axes
def jacobian_gram(
    kernel: Kernel,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    precision: Precision = "full",
    verbose: bool | None = None,
) -> jax.Array:
    """Compute dk(x_i, y_j) / dx for all pairs of points.

    It works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    kernel : Kernel
        A kernel that has this derivative.
    x : array of shape (n, d)
        Row points. A point may be an array of any shape, which then replaces d.
    y : array of shape (m, d), optional
        Column points. The default is `x`.
    precision : {"full", "fast"}, default="full"
        Precision of the matrix products, as in `GramOperator`.
    verbose : bool, optional
        Whether to show progress. By default, a slow computation shows it on a terminal.

    Returns
    -------
    jax.Array of shape (n, m, d)
        The gradients. `JacobianOperator` computes products without storing them.

    Raises
    ------
    ValueError
        If the kernel does not have this derivative.
    TooLargeError
        If the result does not fit in memory.
    """
    return JacobianOperator(kernel, x, y, precision=precision, verbose=verbose).dense()


@convert_explicit_axes
def hessian_gram(
    kernel: Kernel,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    precision: Precision = "full",
    verbose: bool | None = None,
) -> jax.Array:
    """Compute d2k(x_i, y_j) / dx dy for all pairs of points.

    It works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    kernel : Kernel
        A kernel that has this derivative.
    x : array of shape (n, d)
        Row points. A point may be an array of any shape, which then replaces d.
    y : array of shape (m, d), optional
        Column points. The default is `x`.
    precision : {"full", "fast"}, default="full"
        Precision of the matrix products, as in `GramOperator`.
    verbose : bool, optional
        Whether to show progress. By default, a slow computation shows it on a terminal.

    Returns
    -------
    jax.Array of shape (n, m, d, d)
        The mixed derivatives, with the feature of x first. `HessianOperator` computes products
        without storing them.

    Raises
    ------
    ValueError
        If the kernel does not have this derivative.
    TooLargeError
        If the result does not fit in memory.
    """
    return HessianOperator(kernel, x, y, precision=precision, verbose=verbose).dense()


@register_pickling
class DerivativeOperator(eqx.Module):
    """A kernel's derivatives at all pairs of points, computed tile by tile on use.

    Its operand has a number for each y_j, or a vector if y is differentiated. Its product has the
    same for each x_i. `as_matrix` flattens both, to give a `LinearOperator`.
    """

    derivative: DerivativeProblem
    verbose: bool | None = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `dense`: (n, m), followed by the shape of a point for each derivative."""
        return sum(self.derivative.point_shapes, self.derivative.problem.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the entries."""
        return self.derivative.problem.dtype

    @property
    def T(self) -> "DerivativeOperator":  # noqa: N802
        """The transposed operator."""
        return DerivativeOperator(self.derivative.transpose(), self.verbose)

    @convert_explicit_axes
    def __matmul__(self, v: ArrayLike) -> jax.Array:
        """Return the product with `v`. An additional last axis of `v` indexes separate operands."""
        array, (product_shape, shape) = as_array(v, "v"), self.derivative.axis_shapes
        if array.shape[: len(shape)] != shape or array.ndim > len(shape) + 1:
            raise ValueError(
                f"v must have shape {shape}, with an optional last axis, got shape {array.shape}."
            )
        batch_shape, problem = array.shape[len(shape) :], self.derivative.problem
        problem.check_dtype()
        (operand,) = as_finite_arrays(self.dtype, v=array)
        if not operand.size * problem.shape[0]:
            return jnp.zeros(product_shape + batch_shape, self.dtype)
        operand = jnp.moveaxis(operand, -1, 1) if batch_shape else operand[:, None]
        profile, orders = get_operand_profile((problem, operand)), self.derivative.orders
        # The row derivative sums over a tile's columns in one uncompensated matrix product.
        output_shape = problem.shape[0], profile.max_direct_features
        max_columns = get_max_contraction_size(profile, self.dtype, output_shape) * orders[0]
        size = operand.shape[1] * sum(orders)
        tiling = choose_tiling(problem, profile, values_per_entry=size, max_columns=max_columns)
        is_traced = tracers.contains_tracer((self, operand))
        loop = DerivativeProduct(problem, tiling, is_traced, self.derivative, operand)
        product = chunked_loop.run_loop(loop, "Derivative product", self.verbose)
        return jnp.moveaxis(product, 1, -1) if batch_shape else product[:, 0]

    @convert_explicit_axes
    def dense(self) -> jax.Array:
        """Compute all entries.

        Returns
        -------
        jax.Array
            An array of shape `shape`.

        Raises
        ------
        TooLargeError
            If the array does not fit in memory.
        """
        self.derivative.problem.check_dtype()
        if not (byte_count := math.prod(self.shape) * self.dtype.itemsize):
            return jnp.zeros(self.shape, self.dtype)
        memory.check_available_memory(
            byte_count,
            get_device(self),
            f"A dense {' x '.join(f'{length:,}' for length in self.shape)} array of derivatives",
            "jaxkern.JacobianOperator and HessianOperator compute products without storing it.",
            operands=self.derivative,
        )
        tiling = dense.choose_dense_tiling(self.derivative, get_operand_profile(self))
        loop = dense.DenseDerivative(self.derivative, tiling)
        return chunked_loop.run_loop(loop, "Derivatives", self.verbose)

    @convert_explicit_axes
    def as_matrix(self, ridge: Scalar = 0.0) -> LinearOperator:
        """Flatten the operator to a lazy matrix, which `jaxkern.solvers` accepts.

        Parameters
        ----------
        ridge : float, default=0.0
            Value that is added to the diagonal.

        Returns
        -------
        LinearOperator
            Of shape (n * d, m) for a Jacobian, and (n * d, m * d) for a Hessian. The index of
            feature f of point i is i * d + f.
        """
        (shift,) = as_finite_arrays(self.dtype, ridge=as_array(ridge, "ridge"))
        return _FlattenedDerivativeOperator(self, shift)


class JacobianOperator(DerivativeOperator):
    """The (n, m, d) array of dk(x_i, y_j) / dx, which is never stored.

    For v of shape (m,), `J @ v` is the (n, d) gradient of `sum_j v_j k(x, y_j)` at each x_i.
    `J.T @ u` maps the shape (n, d) to (m,). An operand may have an additional last axis. Products
    work under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    kernel : Kernel
        A kernel that has this derivative.
    x : array of shape (n, d)
        Row points. A point may be an array of any shape, which then replaces d.
    y : array of shape (m, d), optional
        Column points. The default is `x`.
    precision : {"full", "fast"}, default="full"
        Precision of the matrix products, as in `GramOperator`.
    verbose : bool, optional
        Whether to show progress. By default, a slow computation shows it on a terminal.

    Raises
    ------
    ValueError
        If the kernel does not have this derivative.
    """

    def __init__(
        self,
        kernel: Kernel,
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        precision: Precision = "full",
        verbose: bool | None = None,
    ):
        super().__init__(_build_derivative_problem(kernel, x, y, precision, (1, 0)), verbose)


class HessianOperator(DerivativeOperator):
    """The (n, m, d, d) array of d2k(x_i, y_j) / dx dy, which is never stored.

    `H @ v` maps the shape (m, d) to (n, d), by summing over j and the features of y. An operand
    may have an additional last axis. Products work under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    kernel : Kernel
        A kernel that has this derivative.
    x : array of shape (n, d)
        Row points. A point may be an array of any shape, which then replaces d.
    y : array of shape (m, d), optional
        Column points. The default is `x`.
    precision : {"full", "fast"}, default="full"
        Precision of the matrix products, as in `GramOperator`.
    verbose : bool, optional
        Whether to show progress. By default, a slow computation shows it on a terminal.

    Raises
    ------
    ValueError
        If the kernel does not have this derivative.
    """

    def __init__(
        self,
        kernel: Kernel,
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        precision: Precision = "full",
        verbose: bool | None = None,
    ):
        super().__init__(_build_derivative_problem(kernel, x, y, precision, (1, 1)), verbose)


@convert_explicit_axes
def _build_derivative_problem(
    kernel: Kernel, x: ArrayLike, y: ArrayLike | None, precision: Precision, orders: tuple[int, int]
) -> DerivativeProblem:
    problem, point_sets = build_gram_problem(kernel, x, y, precision)
    rows, columns = point_sets[0], point_sets[-1]
    if not eqx.is_array(rows.values):
        raise ValueError(
            f"Derivatives require x to be a single array, got a {type(x).__name__} of arrays. "
            "Concatenate them, and split each point with kernel.on(function)."
        )
    check_differentiability(problem, rows, columns, sum(orders))
    problem = dataclasses.replace(problem, y=problem.columns)
    return DerivativeProblem(problem, rows, columns, rows, orders)


class _FlattenedDerivativeOperator(LinearOperator):
    operator: DerivativeOperator
    ridge: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        row_shape, column_shape = self.operator.derivative.axis_shapes
        return math.prod(row_shape), math.prod(column_shape)

    @property
    def dtype(self) -> np.dtype:
        return self.operator.dtype

    @use_standard_promotion
    def __matmul__(self, v: jax.Array) -> jax.Array:
        operand = v.reshape(*self.operator.derivative.axis_shapes[1], *v.shape[1:])
        product, length = (self.operator @ operand).reshape(-1, *v.shape[1:]), min(self.shape)
        return product.at[:length].add(self.ridge * v[:length])

    def create_block_accessor(self, *, symmetric: bool = False) -> BlockAccessor:
        derivative = self.operator.derivative
        # Only the solvers for symmetric matrices read entries, so a Jacobian needs no accessor.
        if not all(derivative.orders):
            return super().create_block_accessor(symmetric=symmetric)
        point_size = math.prod(derivative.point_shapes[0])
        return dense.HessianBlockAccessor(
            device_profile=get_operand_profile(self),
            shape=self.shape,
            cost_per_entry=ELEMENTWISE_COST * point_size,
            temporary_size=point_size,
            derivative=derivative,
            ridge=self.ridge,
        )
