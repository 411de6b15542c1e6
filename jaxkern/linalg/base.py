"""The base class of all linear operators."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxkern.linalg.block_access import BlockAccessor
from jaxkern.linalg.host_matrix import HostMatrix
from jaxkern.support import sharding
from jaxkern.support.custom_derivatives import stop_gradients
from jaxkern.support.tracers import convert_concrete_to_numpy, get_array_namespace
from jaxkern.support.typing import Array


class LinearOperator(eqx.Module):
    """A matrix that is defined by its products, and need not be stored.

    A subclass declares its fields as an `equinox.Module` does, and defines `shape`, `dtype` and
    `__matmul__`. That is enough for `conjugate_gradient`, `top_eigenpairs` and `log_determinant`
    in `jaxkern.solvers`. `pivoted_cholesky` and `solve_qp` read single entries, so they also need
    `create_block_accessor`.

    An operator is an immutable pytree, so it works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Examples
    --------
    >>> class Diagonal(jk.LinearOperator):
    ...     entries: jax.Array
    ...
    ...     @property
    ...     def shape(self):
    ...         return len(self.entries), len(self.entries)
    ...
    ...     @property
    ...     def dtype(self):
    ...         return self.entries.dtype
    ...
    ...     def __matmul__(self, v):
    ...         return self.entries[:, None] * v
    >>> solution = jk.solvers.conjugate_gradient(Diagonal(jnp.arange(1.0, 4.0)), jnp.ones(3))
    """

    # Equinox wraps each bound method in a module, which costs about 50 microseconds a call, and
    # hashes the leaves, which would make `jax.jit(operator.dense)` raise.
    __getattribute__ = object.__getattribute__
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """The row count n and the column count m."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The floating-point dtype of the entries."""

    @abc.abstractmethod
    def __matmul__(self, v: jax.Array) -> jax.Array:
        """Return the product A v.

        Parameters
        ----------
        v : array of shape (m, n_columns)
            Solvers always pass a matrix, even for one column.

        Returns
        -------
        jax.Array of shape (n, n_columns)
        """

    @property
    def T(self) -> "LinearOperator":  # noqa: N802
        """The lazy transpose. By default, its products come from `jax.vjp` of `__matmul__`."""
        return _TransposedOperator(self)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the operator's data is sharded over, or None on a single device."""
        return None

    def dense(self) -> jax.Array:
        """Return all entries. By default, this is the product with the identity matrix.

        Returns
        -------
        jax.Array of shape (n, m)
        """
        return self @ jnp.eye(self.shape[1], dtype=self.dtype)

    def to_array(self) -> jax.Array:
        """Return `dense()` for a factorization: the same, but replicated if there is a `mesh`.

        Returns
        -------
        jax.Array of shape (n, m)
        """
        array, mesh = self.dense(), self.mesh
        return sharding.constrain_sharding(array, mesh, sharding.REPLICATED) if mesh else array

    def take_submatrix(self, rows: Array | None, columns: Array | None) -> "LinearOperator":
        """Return the operator that is restricted to some rows and columns.

        Parameters
        ----------
        rows, columns : integer arrays or None
            Non-negative indices, which are not validated. None selects the full axis.

        Returns
        -------
        LinearOperator

        Raises
        ------
        TypeError
            If the subclass does not override this method.
        """
        raise TypeError(f"{type(self).__name__} does not implement take_submatrix.")

    def create_block_accessor(self, *, symmetric: bool = False) -> BlockAccessor:
        """Return an object that reads blocks of entries at indices that may be traced.

        Parameters
        ----------
        symmetric : bool, default=False
            Whether the caller guarantees symmetry, so that rows may be read in place of columns.

        Returns
        -------
        jaxkern.linalg.BlockAccessor

        Raises
        ------
        TypeError
            If the subclass does not override this method.
        """
        raise TypeError(
            f"This solver reads single entries, but {type(self).__name__} does not implement "
            "create_block_accessor. Pass operator.dense(), or implement that method."
        )

    def create_host_matrix(
        self, *, symmetric: bool = False, max_stored_bytes: int = 0
    ) -> HostMatrix | None:
        """Return the matrix for an algorithm that the host controls on a CPU. By default, None.

        Parameters
        ----------
        symmetric : bool, default=False
            Whether the caller guarantees symmetry, so that rows may be read in place of columns.
        max_stored_bytes : int, default=0
            The size up to which the operator may store its entries, if it has no other host matrix.

        Returns
        -------
        jaxkern.linalg.HostMatrix or None
            None selects the compiled algorithm, which calls `create_block_accessor`.
        """
        return None

    def sample_block(self, indices: np.ndarray) -> Array:
        """Return a principal submatrix for validation or scaling, without derivatives.

        Parameters
        ----------
        indices : integer array of shape (k,)
            The indices of both the rows and the columns.

        Returns
        -------
        array of shape (k, k)
            A NumPy array, unless the operator is traced.
        """
        operator = stop_gradients(self)
        return convert_concrete_to_numpy(sharding.replicate_array(operator._read_block(indices)))

    def check_symmetry(self, name: str) -> bool | Array:
        """Check a sample of the entries for symmetry. By default, an operator is trusted.

        Parameters
        ----------
        name : str
            What the error message calls the operator.

        Returns
        -------
        bool or array of shape ()
            True if the sample is concrete, and otherwise the traced result of the check.

        Raises
        ------
        ValueError
            If a concrete sample is asymmetric.
        """
        return True

    def should_materialize(self) -> bool:
        """Return whether repeated products would be faster with a dense copy. By default, False."""
        return False

    def _read_block(self, indices: np.ndarray) -> Array:
        return self.create_block_accessor().get_block(jnp.asarray(indices), jnp.asarray(indices))


class _TransposedOperator(LinearOperator):
    operator: LinearOperator

    @property
    def shape(self) -> tuple[int, int]:
        return self.operator.shape[::-1]

    @property
    def dtype(self) -> np.dtype:
        return self.operator.dtype

    def __matmul__(self, v: jax.Array) -> jax.Array:
        zeros = jnp.zeros((self.shape[0], *v.shape[1:]), self.dtype)
        return jax.vjp(self.operator.__matmul__, zeros)[1](v)[0]


def check_block_symmetry(
    operator: LinearOperator, name: str, *, sample_size: int, rtol: float, remedy: str
) -> bool | Array:
    """Implement `LinearOperator.check_symmetry` on `sample_size` evenly spaced rows and columns.

    `rtol` is relative to the largest sampled entry. `remedy` ends the error message.
    """
    size = operator.shape[0]
    block = operator.sample_block(np.linspace(0, size - 1, min(size, sample_size), dtype=np.int32))
    xp = get_array_namespace(block)
    # The caller reports overflow.
    block = xp.where(xp.isfinite(block) & xp.isfinite(block.T), block, 0)
    asymmetry = abs(block - block.T).max()
    is_symmetric = asymmetry <= rtol * abs(block).max()
    if xp is np and not is_symmetric:
        raise ValueError(
            f"{name} must be symmetric, but K[i, j] and K[j, i] differ by {asymmetry:.3g}. {remedy}"
        )
    return is_symmetric
