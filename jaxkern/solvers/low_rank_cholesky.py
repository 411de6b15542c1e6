"""Randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022), in blocks of pivots."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxkern import linalg
from jaxkern.linalg import LinearOperator, multiply_matrix
from jaxkern.solvers.numerics import RANK_EPS_MULTIPLE, compute_column_norms
from jaxkern.support import devices, float64_fallback, memory, validation
from jaxkern.support.api_boundary import convert_explicit_axes, use_standard_promotion
from jaxkern.support.chunked_loop import ChunkedLoop, Step, run_loop
from jaxkern.support.compilation import jit
from jaxkern.support.padding import ceil_divide
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import ArrayLike, PyTree, Scalar

_MAX_BLOCK_SIZE = 128
_MIN_BLOCK_COUNT = 12
"""The pivots of one block are drawn from the same residual, so few large blocks lose accuracy."""
_PIVOT_EPS_MULTIPLE = 256
"""A pivot is linearly dependent if its residual is below this multiple of eps times its entry."""
_MIN_TRAILING_FRACTION = 1e-2
"""A column that leaves less than this fraction of the trace may hide others in its rounding."""


class ShiftedInverse(LinearOperator):
    """(F F' + shift I)^-1, applied by the Woodbury identity."""

    factor: jax.Array
    core_factor: jax.Array
    """The lower Cholesky factor of F' F + shift I."""
    shift: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.factor), len(self.factor)

    @property
    def dtype(self) -> np.dtype:
        return self.factor.dtype

    def __matmul__(self, v: jax.Array) -> jax.Array:
        coefficients = cho_solve((self.core_factor, True), multiply_matrix(v.T, self.factor).T)
        return (v - multiply_matrix(self.factor, coefficients)) / self.shift


@register_pickling
class LowRankApproximation(NamedTuple):
    """The result of `pivoted_cholesky`: the approximation ``factor @ factor.T``.

    Attributes
    ----------
    factor : array of shape (n, rank)
        A pivot that is linearly dependent on the preceding pivots has a column of zeros.
    pivots : int32 array of shape (rank,)
        The indices of the rows on which the approximation is exact.
    residual : array of shape (n,)
        The diagonal of the approximation error. Its sum is the error in the trace norm.
    """

    factor: jax.Array
    pivots: jax.Array
    residual: jax.Array

    @use_standard_promotion
    def inverse(self, shift: Scalar) -> LinearOperator:
        """Build a preconditioner for K + shift I, where K is the approximated matrix.

        Parameters
        ----------
        shift : float
            The non-negative term on the diagonal. The mean of `residual` is added to it.

        Returns
        -------
        LinearOperator of shape (n, n)
            An approximate inverse, for `conjugate_gradient`.
        """
        return _build_shifted_inverse(self, shift)


@convert_explicit_axes
@float64_fallback.add_float64_fallback("matrix")
def pivoted_cholesky(
    matrix: LinearOperator | ArrayLike,
    rank: int,
    *,
    key: int | jax.Array = 0,
    verbose: bool | None = None,
) -> LowRankApproximation:
    """Approximate a positive semi-definite matrix K by F F', where F has `rank` columns.

    Each pivot is drawn with a probability proportional to the residual diagonal, and only the
    columns of K at the pivots are evaluated. It works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    matrix : LinearOperator or array of shape (n, n)
        K. An operator must implement `create_block_accessor`, as `GramOperator` does.
    rank : int
        The number of pivots, from 1 to n.
    key : int or JAX key, default=0
        The seed of the pivots.
    verbose : bool, optional
        Whether to show a progress bar. By default, a slow call shows one on a terminal.

    Returns
    -------
    LowRankApproximation
        The `factor` F, the `pivots` and the `residual` diagonal.

    Raises
    ------
    TypeError
        If `matrix` is an operator that provides only products.
    """
    # In a float64 retry, the rounding errors of stored float32 entries would count as rank.
    is_stored = isinstance(matrix, linalg.DenseOperator) or not isinstance(matrix, LinearOperator)
    is_rounded = is_stored and getattr(matrix, "dtype", None) == np.float32
    operator = linalg.as_symmetric_operator(matrix, "matrix", matrix_free=True)
    (size, _), dtype = operator.shape, operator.dtype
    rank = validation.validate_positive_integer(rank, "rank", size)
    byte_count, subject = 2 * size * rank * dtype.itemsize, f"A factor of {size:,} x {rank:,}"
    memory.check_available_memory(byte_count, devices.get_device(operator), subject, "Reduce rank.")
    accessor = operator.create_block_accessor(symmetric=True)
    loop = _PivotedCholeskyLoop(accessor, validation.as_key(key), rank, dtype)
    approximation = run_loop(loop, "Pivots", verbose)
    if float64_fallback.is_float32_attempt() and not is_rounded:
        float64_fallback.check_resolved(_is_resolved(approximation))
    return approximation


@jit
def _is_resolved(approximation: LowRankApproximation) -> jax.Array:
    """Return False if columns were dropped next to a dominant one, as a large offset causes."""
    traces = (approximation.factor**2).sum(0)
    total = traces.sum() + approximation.residual.sum()
    is_balanced = traces.max() < (1 - _MIN_TRAILING_FRACTION) * total
    return jnp.isfinite(traces).all() & ((traces > 0).all() | is_balanced)


class _PivotedCholeskyLoop(ChunkedLoop):
    """One step for each block of pivots. The state holds F', whose rows are written in place."""

    accessor: linalg.BlockAccessor
    key: jax.Array
    rank: int = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)

    @property
    def block_size(self) -> int:
        return min(_MAX_BLOCK_SIZE, ceil_divide(self.rank, _MIN_BLOCK_COUNT))

    @property
    def step_count(self) -> int:
        return ceil_divide(self.rank, self.block_size)

    @property
    def steps_per_chunk(self) -> int:
        cost = self.accessor.shape[0] * self.block_size * (self.accessor.cost_per_entry + self.rank)
        return max(1, int(self.accessor.device_profile.work_per_chunk / cost))

    def init_state(self) -> LowRankApproximation:
        capacity, size = self.step_count * self.block_size, self.accessor.shape[0]
        rows, pivots = jnp.zeros((capacity, size), self.dtype), jnp.full(capacity, size, jnp.int32)
        return LowRankApproximation(rows, pivots, self._compute_diagonal())

    def make_step(self) -> Step:
        diagonal, limits, width = self._compute_diagonal(), jnp.finfo(self.dtype), self.block_size
        thresholds = _PIVOT_EPS_MULTIPLE * limits.eps * diagonal

        def step(state: LowRankApproximation, index: jax.Array) -> LowRankApproximation:
            # The top scores under Gumbel noise are a weighted sample without replacement.
            logits = jnp.log(jnp.maximum(lax.stop_gradient(state.residual), limits.tiny))
            noise = jax.random.gumbel(jax.random.fold_in(self.key, index), logits.shape, np.float32)
            scores = (logits + noise).at[state.pivots].set(-np.inf, mode="drop")
            _, pivots = lax.top_k(scores.astype(np.float32), width)
            is_within_rank = index * width + lax.iota(np.int32, width) < self.rank

            rows = self.accessor.get_rows(pivots)
            rows -= multiply_matrix(state.factor[:, pivots].T, state.factor)
            min_pivots = jnp.where(is_within_rank, thresholds[pivots], np.inf)
            core, is_accepted = _factor_pivot_block(rows[:, pivots], min_pivots)
            inverse = solve_triangular(core, jnp.diag(is_accepted.astype(self.dtype)), lower=True)
            rows = multiply_matrix(inverse, rows)
            return LowRankApproximation(
                factor=lax.dynamic_update_slice_in_dim(state.factor, rows, index * width, 0),
                pivots=lax.dynamic_update_slice_in_dim(state.pivots, pivots, index * width, 0),
                residual=jnp.maximum(state.residual - (rows * rows).sum(0), 0),
            )

        return step

    def compute_result(self, state: LowRankApproximation) -> LowRankApproximation:
        return state._replace(factor=state.factor[: self.rank].T, pivots=state.pivots[: self.rank])

    def _compute_diagonal(self) -> jax.Array:
        indices = lax.iota(np.int32, self.accessor.shape[0])
        return jnp.maximum(self.accessor.get_diagonal(indices), 0)


def _factor_pivot_block(block: jax.Array, min_pivots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the Cholesky factor, and which pivots exceed `min_pivots`. Others get unit rows."""
    indices = lax.iota(np.int32, len(block))

    def eliminate_pivot(schur: jax.Array, i: jax.Array) -> tuple[jax.Array, PyTree]:
        is_accepted = schur[i, i] > min_pivots[i]
        root = jnp.sqrt(jnp.where(is_accepted, schur[i, i], 1))
        column = jnp.where(is_accepted & (indices >= i), schur[i] / root, 0)
        return schur - column[:, None] * column, (column, is_accepted)

    _, (columns, is_accepted) = lax.scan(eliminate_pivot, block, indices)
    identity = jnp.eye(len(block), dtype=block.dtype)
    return jnp.where(is_accepted[:, None], columns.T, identity), is_accepted


@jit
def _build_shifted_inverse(approximation: LowRankApproximation, shift: Scalar) -> ShiftedInverse:
    gram = multiply_matrix(approximation.factor.T, approximation.factor)
    # The Woodbury identity cancels terms of the size of `gram`, so it cannot resolve less.
    eps, norm = jnp.finfo(gram.dtype).eps, compute_column_norms(gram.ravel())
    shift = jnp.maximum(shift + approximation.residual.mean(), RANK_EPS_MULTIPLE * eps * norm)
    shift = jnp.where(shift > 0, shift, 1).astype(gram.dtype)
    core_factor = jnp.linalg.cholesky(gram + shift * jnp.eye(len(gram), dtype=gram.dtype))
    return ShiftedInverse(approximation.factor, core_factor, shift)
