"""The weighted scatter matrix of the rows of a tall operator, accumulated block by block."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.linalg.base import LinearOperator
from jaxkern.linalg.block_access import BlockAccessor
from jaxkern.linalg.operators import multiply_matrix
from jaxkern.support.batching import TiledAxis
from jaxkern.support.chunked_loop import ChunkedLoop, Step, run_loop
from jaxkern.support.typing import Array

_MAX_BLOCK_ROWS = 2048


def compute_scatter_matrix(
    operator: LinearOperator,
    weights: Array,
    centers: Array,
    labels: Array,
    basis: Array | None = None,
) -> jax.Array:
    """Return sum_i weights[i] r_i' r_i, where r_i = (operator[i] - centers[labels[i]]) @ basis."""
    accessor, (n, m) = operator.create_block_accessor(), operator.shape
    height = _MAX_BLOCK_ROWS
    while height > 1 and not accessor.is_within_memory(height, m):
        height //= 2
    rows = TiledAxis.create_balanced(n, height)
    loop = _ScatterMatrixLoop(accessor, weights, centers, labels, basis, rows)
    return run_loop(loop, "Scatter matrix", None)


class _ScatterMatrixLoop(ChunkedLoop):
    accessor: BlockAccessor
    weights: Array
    centers: Array
    labels: Array
    basis: Array | None
    rows: TiledAxis = eqx.field(static=True)

    @property
    def step_count(self) -> int:
        return self.rows.tile_count

    @property
    def steps_per_chunk(self) -> int:
        width = self.centers.shape[1]
        step_cost = self.rows.tile_size * width * (self.accessor.cost_per_entry + 2 * width)
        return max(1, int(self.accessor.device_profile.work_per_chunk / step_cost))

    def init_state(self) -> jax.Array:
        size = (self.centers if self.basis is None else self.basis).shape[1]
        return jnp.zeros((size, size), self.centers.dtype)

    def make_step(self) -> Step:
        def add_block(total: jax.Array, index: jax.Array) -> jax.Array:
            rows, columns = self.rows.get_indices(index), lax.iota(jnp.int32, self.centers.shape[1])
            block = self.accessor.get_block(rows, columns) - self.centers[self.labels[rows]]
            block = block if self.basis is None else multiply_matrix(block, self.basis)
            weights = jnp.where(self.rows.get_non_overlap_mask(index), self.weights[rows], 0)
            return total + multiply_matrix(block.T, weights[:, None] * block)

        return add_block

    def compute_result(self, state: jax.Array) -> jax.Array:
        return state
