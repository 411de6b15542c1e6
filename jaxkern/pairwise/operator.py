"""The public interface to Gram matrices: `gram` and `GramOperator`."""

import copy
import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxkern.kernels import Kernel
from jaxkern.linalg import (
    BlockAccessor,
    DenseOperator,
    HostMatrix,
    LinearOperator,
    Precision,
    check_block_symmetry,
)
from jaxkern.pairwise import streaming
from jaxkern.pairwise.backends.base import BackendName, EvaluationOptions
from jaxkern.pairwise.backends.dispatch import compute_diagonal, select_backend
from jaxkern.pairwise.backends.host.backend import HostBackend
from jaxkern.pairwise.planning.tiling import choose_tiling
from jaxkern.pairwise.problem import AdditiveTerms, AxisTerms, GramProblem, build_gram_problem
from jaxkern.support import memory, meshes, sharding
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.devices import get_operand_profile
from jaxkern.support.float64_fallback import add_float64_fallback
from jaxkern.support.summation import sum_blockwise
from jaxkern.support.tracers import contains_tracer, is_top_level
from jaxkern.support.typing import Array, ArrayLike, DTypeLike, PyTree
from jaxkern.support.validation import (
    as_array,
    as_finite_arrays,
    check_choice,
    validate_positive_integer,
)

if TYPE_CHECKING:
    import scipy.sparse.linalg

_SYMMETRY_SAMPLE_SIZE = 128
_SYMMETRY_RTOLS = {"full": 2e-4, "fast": 1e-2}


@convert_explicit_axes
@add_float64_fallback("x", "y")
def gram(
    kernel: Kernel,
    x: PyTree,
    y: PyTree = None,
    *,
    precision: Precision = "full",
    backend: BackendName = "auto",
    mesh: Mesh | None = None,
    verbose: bool | None = None,
) -> jax.Array:
    """Return the Gram matrix K[i, j] = kernel(x[i], y[j]).

    Parameters
    ----------
    kernel : Kernel
        Any kernel from `jaxkern.kernels`.
    x : array-like of shape (n, ...) or pytree of such arrays
        The points of the rows, stacked along the first axis.
    y : array-like of shape (m, ...) or pytree of such arrays, optional
        The points of the columns. The default is `x`.
    precision : {"full", "fast"}, default="full"
        "full" keeps every float32 entry within 2e-5 times the largest k(x, x). "fast" skips the
        error control, and has about three significant digits on a GPU.
    backend : {"auto", "xla", "fused"}, default="auto"
        "xla" runs on any device, and "fused" is a custom kernel for NVIDIA GPUs.
    mesh : jax.sharding.Mesh, optional
        The devices to shard over. The default is the mesh of sharded input or of `use_mesh`.
    verbose : bool, optional
        Whether to show a progress bar. By default, a slow call shows one on a terminal.

    Returns
    -------
    jax.Array of shape (n, m)

    Raises
    ------
    TooLargeError
        Before any computation, if the matrix does not fit in memory.

    See Also
    --------
    GramOperator : Products and reductions that do not store the matrix.
    """
    return GramOperator(
        kernel, x, y, precision=precision, backend=backend, mesh=mesh, verbose=verbose
    ).dense()


class GramOperator(LinearOperator):
    """The Gram matrix K[i, j] = kernel(x[i], y[j]), computed tile by tile and never stored.

    It is a pytree, so it can be passed to and built inside `jax.jit`, `jax.vmap` and `jax.grad`.
    `K @ v` and `u @ K` take vectors and matrices.

    Parameters
    ----------
    kernel : Kernel
        Any kernel from `jaxkern.kernels`.
    x : array-like of shape (n, ...) or pytree of such arrays
        The points of the rows, stacked along the first axis: a NumPy, JAX or torch array, a list
        or a data frame, or a tuple or dictionary of arrays.
    y : array-like of shape (m, ...) or pytree of such arrays, optional
        The points of the columns. The default is `x`.
    precision : {"full", "fast"}, default="full"
        "full" keeps every float32 entry within 2e-5 times the largest k(x, x). "fast" skips the
        error control, and has about three significant digits on a GPU.
    backend : {"auto", "xla", "fused"}, default="auto"
        "xla" runs on any device, and "fused" is a custom kernel for NVIDIA GPUs.
    mesh : jax.sharding.Mesh, optional
        The devices to shard the points and the computation over. The default is the mesh of
        sharded input or of `use_mesh`, and otherwise a single device.
    verbose : bool, optional
        Whether to show a progress bar. By default, a slow call shows one on a terminal.

    Examples
    --------
    >>> K = jk.GramOperator(jk.kernels.RBF(0.5), np.eye(3))
    >>> (K.plus_diagonal(0.1) @ np.ones(3)).shape
    (3,)
    """

    problem: GramProblem
    options: EvaluationOptions = eqx.field(static=True)

    # Makes `numpy_array @ K` call __rmatmul__.
    __array_ufunc__ = None

    def __init__(
        self,
        kernel: Kernel,
        x: PyTree,
        y: PyTree = None,
        *,
        precision: Precision = "full",
        backend: BackendName = "auto",
        mesh: Mesh | None = None,
        verbose: bool | None = None,
    ):
        check_choice("backend", backend, BackendName)
        self.problem = _build_problem(kernel, x, y, precision, mesh)
        self.options = EvaluationOptions(backend, verbose)

    @property
    def shape(self) -> tuple[int, int]:
        """The row count n and the column count m."""
        return self.problem.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype that entries are computed in."""
        return self.problem.dtype

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the points are sharded over, or None on a single device."""
        return self.problem.mesh

    @property
    def T(self) -> "GramOperator":  # noqa: N802
        """The lazy transpose."""
        return self._replace_problem(self.problem.transpose())

    @convert_explicit_axes
    def __matmul__(self, v: ArrayLike) -> jax.Array:
        """Return the product K v.

        Parameters
        ----------
        v : array-like of shape (m,) or (m, n_columns)

        Returns
        -------
        jax.Array of shape (n,) or (n, n_columns)
        """
        array = sharding.replicate_array(as_array(v, "v"))
        if array.ndim not in (1, 2) or len(array) != self.shape[1]:
            raise ValueError(
                f"K has shape {self.shape}, so v must have shape ({self.shape[1]},) or "
                f"({self.shape[1]}, n_columns), got {array.shape}."
            )
        (matrix,) = as_finite_arrays(self.dtype, v=array)
        matrix = memory.reshape_array(matrix, (len(matrix), 1)) if array.ndim == 1 else matrix
        backend = select_backend(self.problem, self.options, "product", matrix)
        product = backend.compute_product(self.problem, matrix)
        return memory.reshape_array(product, (len(product),)) if array.ndim == 1 else product

    @convert_explicit_axes
    def __rmatmul__(self, v: ArrayLike) -> jax.Array:
        return (self.T @ as_array(v, "v").T).T

    @convert_explicit_axes
    def dense(self) -> jax.Array:
        """Return all entries.

        Returns
        -------
        jax.Array of shape (n, m)

        Raises
        ------
        TooLargeError
            Before any computation, if the matrix does not fit in memory.
        """
        return select_backend(self.problem, self.options, "dense").compute_dense(self.problem)

    @convert_explicit_axes
    def diagonal(self) -> jax.Array:
        """Return the entries K[i, i].

        Returns
        -------
        jax.Array of shape (min(n, m),)
        """
        return compute_diagonal(self.problem)

    @convert_explicit_axes
    def block(self, rows: slice | ArrayLike, columns: slice | ArrayLike) -> jax.Array:
        """Return the dense block of some rows and columns.

        Parameters
        ----------
        rows, columns : slice, integer array-like or boolean mask
            Indices may be negative, repeated or traced. A mask must be concrete.

        Returns
        -------
        jax.Array of shape (n_selected_rows, n_selected_columns)

        Raises
        ------
        IndexError
            If a concrete index is out of bounds.
        """
        n, m = self.shape
        problem = self.problem.take_submatrix(
            _validate_selection(rows, n, "rows"), _validate_selection(columns, m, "columns")
        )
        return select_backend(problem, self.options, "dense").compute_dense(problem)

    @convert_explicit_axes
    def sum(self, axis: int | None = None) -> jax.Array:
        """Return the sums of the entries along an axis.

        Parameters
        ----------
        axis : {0, 1}, optional
            The axis to sum over. By default, all entries are summed.

        Returns
        -------
        jax.Array of shape (m,), (n,) or ()
        """
        operator = self._move_axis_last(axis)
        # An eager `jnp.ones` would compile, and a trace would store NumPy's as a constant.
        ones = (np if is_top_level() else jnp).ones(operator.shape[1], self.dtype)
        sums = operator @ ones
        return sum_blockwise(sums) if axis is None else sums

    @convert_explicit_axes
    def log_sum(self, axis: int | None = None, log_weights: ArrayLike | None = None) -> jax.Array:
        """Return log sum_j exp(log_weights[j]) K[i, j], accurate even if every entry underflows.

        Parameters
        ----------
        axis : {0, 1}, optional
            The axis to sum over. By default, all entries are summed.
        log_weights : array-like of shape (n,) or (m,), optional
            The logarithm of a weight for each index of `axis`, or for each column if `axis` is
            None. Minus infinity omits a term.

        Returns
        -------
        jax.Array of shape (m,), (n,) or ()
        """
        problem = self._move_axis_last(axis).problem
        weights = _validate_log_weights(log_weights, problem.shape[1], self.dtype)
        backend = select_backend(problem, self.options, "log_sum", weights)
        log_sums = backend.compute_log_row_sums(problem, weights)
        return jax.nn.logsumexp(log_sums) if axis is None else log_sums

    @convert_explicit_axes
    def topk(self, k: int) -> tuple[jax.Array, jax.Array]:
        """Return the k largest entries of each row, in descending order.

        Entries that underflow to zero are still ranked by their exact values.

        Parameters
        ----------
        k : int
            The number of entries per row, from 1 to m.

        Returns
        -------
        values : jax.Array of shape (n, k)
        indices : jax.Array of shape (n, k)
            The columns of `values`.
        """
        k = validate_positive_integer(k, "k", self.shape[1])
        return select_backend(self.problem, self.options, "top_k").compute_top_k(self.problem, k)

    @convert_explicit_axes
    def centered(self) -> "GramOperator":
        """Return the operator with its row means and column means subtracted.

        The means are computed at once, with one pass over the matrix for each distinct axis.

        Returns
        -------
        GramOperator
        """
        n, m = self.shape
        row_means = self.sum(1) / m
        # Centering and diagonal shifts keep a symmetric matrix symmetric.
        column_means = row_means if self.problem.symmetric else self.sum(0) / n
        half_mean = sum_blockwise(row_means) / (2 * n)
        rows, columns = self._get_additive_terms()
        return self._replace_additive_terms(
            rows._replace(offset=rows.offset + (half_mean - row_means)),
            columns._replace(offset=columns.offset + (half_mean - column_means)),
        )

    @convert_explicit_axes
    def plus_diagonal(self, alpha: ArrayLike) -> "GramOperator":
        """Return the lazy sum K + diag(alpha), for a square K.

        Parameters
        ----------
        alpha : float or array-like of shape (n,)
            The value to add to each diagonal entry.

        Returns
        -------
        GramOperator
        """
        n, m = self.shape
        array = sharding.replicate_array(as_array(alpha, "alpha"))
        if n != m or array.shape not in ((), (n,)):
            raise ValueError(
                f"plus_diagonal needs a square K and alpha of shape () or ({n},), "
                f"got K.shape={self.shape} and alpha.shape={array.shape}."
            )
        rows, columns = self._get_additive_terms()
        shift = rows.diagonal_shift + as_finite_arrays(self.dtype, alpha=array)[0]
        return self._replace_additive_terms(rows._replace(diagonal_shift=shift), columns)

    def blocks(self, rows: int | None = None) -> Iterator[tuple[slice, jax.Array]]:
        """Iterate over consecutive blocks of rows.

        Parameters
        ----------
        rows : int, optional
            The number of rows in a block. By default, a block takes about 256 MB.

        Yields
        ------
        row_slice : slice
        block : jax.Array of shape (n_block_rows, m)
            `K[row_slice, :]`.
        """
        block_rows = None if rows is None else validate_positive_integer(rows, "rows")
        return streaming.iterate_row_blocks(self.problem, self.options, block_rows)

    @convert_explicit_axes
    def save(self, path: str | os.PathLike[str]) -> None:
        """Stream the matrix into a .npy file, which may be larger than memory.

        The file appears at `path` only when it is complete. After an interruption, a call with the
        same kernel and data resumes from the last complete block.

        Parameters
        ----------
        path : str or path-like
            The output file, which is replaced if it exists.

        Raises
        ------
        OSError
            Before any computation, if the disk has too little free space.
        """
        streaming.save_matrix(self.problem, self.options, Path(path))

    def as_scipy(self) -> "scipy.sparse.linalg.LinearOperator":
        """Return a SciPy view of the operator. Most SciPy solvers also take K directly.

        Returns
        -------
        scipy.sparse.linalg.LinearOperator
        """
        import scipy.sparse.linalg

        products = {name: getattr(self, name) for name in ("rmatvec", "matmat", "rmatmat")}
        return scipy.sparse.linalg.LinearOperator(
            self.shape, self.matvec, dtype=self.dtype, **products
        )

    def matvec(self, v: ArrayLike) -> np.ndarray:
        """Return `K @ v` as a writable NumPy array, for SciPy.

        Parameters
        ----------
        v : array-like of shape (m,) or (m, n_columns)

        Returns
        -------
        numpy.ndarray of shape (n,) or (n, n_columns)
        """
        product = self @ v
        return np.array(product, np.result_type(product.dtype, np.asarray(v).dtype))

    def rmatvec(self, v: ArrayLike) -> np.ndarray:
        """Return `K.T @ v` as a writable NumPy array, for SciPy.

        Parameters
        ----------
        v : array-like of shape (n,) or (n, n_columns)

        Returns
        -------
        numpy.ndarray of shape (m,) or (m, n_columns)
        """
        return self.T.matvec(v)

    matmat = matvec
    rmatmat = rmatvec

    def take_submatrix(self, rows: Array | None, columns: Array | None) -> "GramOperator":
        """Return a lazy submatrix, for solvers. `block` validates its indices and is dense.

        Parameters
        ----------
        rows, columns : integer arrays or None
            Non-negative indices, which are not validated. None selects the full axis.
        """
        return self._replace_problem(self.problem.take_submatrix(rows, columns))

    def create_block_accessor(self, *, symmetric: bool = False) -> BlockAccessor:
        """Return an object that computes blocks inside a solver's compiled loop.

        Parameters
        ----------
        symmetric : bool, default=False
            Ignored, since computing rows and computing columns have the same cost.
        """
        backend = select_backend(self.problem, self.options, "block_access")
        return backend.create_block_accessor(self.problem)

    def create_host_matrix(
        self, *, symmetric: bool = False, max_stored_bytes: int = 0
    ) -> HostMatrix | None:
        """Return the matrix for an algorithm that the host controls, on a CPU, or None.

        Parameters
        ----------
        symmetric : bool, default=False
            Whether the caller guarantees symmetry, so that rows may be read in place of columns.
        max_stored_bytes : int, default=0
            The size up to which the entries are stored, if the host backend does not apply.
        """
        backend = select_backend(self.problem, self.options, "block_access")
        if isinstance(backend, HostBackend):
            return backend.create_host_matrix(self.problem)
        is_small = 0 < math.prod(self.shape) * self.dtype.itemsize <= max_stored_bytes
        if (
            self.mesh
            or not is_small
            or not is_top_level()
            or not get_operand_profile(self).is_host_driven
        ):
            return None
        return DenseOperator(self.dense()).create_host_matrix(symmetric=symmetric)

    def check_symmetry(self, name: str) -> bool | Array:
        """Raise ValueError if sampled entries are asymmetric. If traced, return the check's result.

        Parameters
        ----------
        name : str
            What the error message calls the operator.
        """
        rtol = _SYMMETRY_RTOLS[self.problem.precision]
        remedy = "Use one data set, and the kernel (k(x, y) + k(y, x)) / 2."
        return self.problem.symmetric or check_block_symmetry(
            self, name, sample_size=_SYMMETRY_SAMPLE_SIZE, rtol=rtol, remedy=remedy
        )

    def should_materialize(self) -> bool:
        """Return whether the points are on one device, and entries are slower than memory reads."""
        if self.mesh:
            return False
        device_profile = get_operand_profile(self)
        cost_per_entry = choose_tiling(self.problem, device_profile).cost_per_entry
        return cost_per_entry >= device_profile.min_compute_bound_cost

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(sharding.fetch_to_host(self.dense()), dtype, copy=copy)

    def __repr__(self) -> str:
        name = type(self.problem.kernel).__name__
        return f"<GramOperator of {name}, {self.shape[0]} x {self.shape[1]}, {self.dtype}>"

    def _read_block(self, indices: np.ndarray) -> Array:
        return self.block(indices, indices)

    def _replace_problem(self, problem: GramProblem) -> "GramOperator":
        # `dataclasses.replace` would call __init__, which takes raw input.
        operator = copy.copy(self)
        vars(operator)["problem"] = problem
        return operator

    def _get_additive_terms(self) -> AdditiveTerms:
        zeros = (AxisTerms.create_zeros(size, self.dtype) for size in self.shape)
        return self.problem.additive_terms or AdditiveTerms(*zeros)

    def _replace_additive_terms(self, rows: AxisTerms, columns: AxisTerms) -> "GramOperator":
        terms = AdditiveTerms(rows, columns)
        return self._replace_problem(dataclasses.replace(self.problem, additive_terms=terms))

    def _move_axis_last(self, axis: int | None) -> "GramOperator":
        if axis not in (None, 0, 1, -1, -2):
            raise ValueError(f"axis must be 0, 1 or None, got {axis}.")
        return self.T if axis in (0, -2) else self


@convert_explicit_axes
def _build_problem(
    kernel: Kernel, x: PyTree, y: PyTree, precision: Precision, mesh: Mesh | None
) -> GramProblem:
    return build_gram_problem(kernel, x, y, precision, meshes.resolve_mesh((x, y), mesh))[0]


def _validate_log_weights(
    log_weights: ArrayLike | None, length: int, dtype: np.dtype
) -> jax.Array | None:
    if log_weights is None:
        return None
    array = sharding.replicate_array(as_array(log_weights, "log_weights"))
    if array.shape != (length,):
        raise ValueError(f"log_weights must have shape ({length},), got {array.shape}.")
    xp = np if isinstance(array, np.ndarray) else jnp
    is_omitted = xp.isneginf(array)
    (finite,) = as_finite_arrays(dtype, log_weights=xp.where(is_omitted, 0, array))
    return jnp.where(is_omitted, -np.inf, finite)


def _validate_selection(selection: slice | ArrayLike, length: int, name: str) -> Array | None:
    """Return a selection along an axis as non-negative indices, or None for the full axis."""
    if isinstance(selection, slice):
        bounds = selection.indices(length)
        return None if bounds == (0, length, 1) else np.arange(*bounds)
    indices = as_array(selection, name)
    if indices.dtype == bool and indices.shape == (length,):
        if contains_tracer(indices):
            raise ValueError(f"{name} is a traced mask, which has no static size. Pass indices.")
        return np.flatnonzero(indices)
    if indices.ndim > 1 or (indices.size and not jnp.issubdtype(indices.dtype, jnp.integer)):
        raise ValueError(
            f"{name} must be a slice, a vector of indices or a mask of length {length}, "
            f"got dtype={indices.dtype} and shape={indices.shape}."
        )
    if contains_tracer(indices):
        return jnp.where(indices < 0, indices + length, indices).ravel()
    indices = np.asarray(indices, np.int64).ravel()
    if len(invalid := indices[(indices < -length) | (indices >= length)]):
        raise IndexError(f"{name} contains index {invalid[0]}, out of bounds for length {length}.")
    return np.where(indices < 0, indices + length, indices)
