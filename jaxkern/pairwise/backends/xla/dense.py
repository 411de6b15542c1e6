"""Computation of a dense Gram matrix, tile by tile."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.pairwise.planning.evaluation_plan import build_plan, build_unchecked_plan
from jaxkern.pairwise.planning.metrics import PairFunctionMetric
from jaxkern.pairwise.planning.tiling import Tiling
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support.chunked_loop import ChunkedLoop, Step, create_initial_state
from jaxkern.support.compilation import jit
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.memory import allocate_uninitialized


class DenseLoop(ChunkedLoop):
    """One step for each tile. A symmetric matrix mirrors the tiles of its upper triangle."""

    problem: GramProblem
    tiling: Tiling

    @property
    def step_count(self) -> int:
        rows, columns = self.tiling.rows.tile_count, self.tiling.columns.tile_count
        return rows * (rows + 1) // 2 if self.problem.symmetric else rows * columns

    @property
    def steps_per_chunk(self) -> int:
        return self.tiling.count_tiles_per_chunk()

    def init_state(self) -> jax.Array:
        device_profile = self.tiling.device_profile
        return allocate_uninitialized(self.problem.shape, self.problem.dtype, device_profile)

    def make_step(self) -> Step:
        plan = build_plan(self.problem, self.tiling.device_profile)
        rows, columns = self.tiling.rows, self.tiling.columns

        def write_tile(
            matrix: jax.Array, i: jax.Array, j: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            row_operands = rows.take_tile(plan.rows, i)
            tile = plan.compute_tile(row_operands, columns.take_tile(plan.columns, j))
            if any(isinstance(metric, PairFunctionMetric) for metric in plan.metrics):
                # Otherwise XLA transposes each intermediate array for the mirrored tile.
                tile = lax.optimization_barrier(tile)
            corner = rows.get_start(i), columns.get_start(j)
            return lax.dynamic_update_slice(matrix, tile, corner), tile

        def write_next_tile(matrix: jax.Array, index: jax.Array) -> jax.Array:
            return write_tile(matrix, *jnp.divmod(index, columns.tile_count))[0]

        def write_mirrored_tiles(matrix: jax.Array, index: jax.Array) -> jax.Array:
            i, j = jnp.asarray(np.triu_indices(rows.tile_count), jnp.int32)[:, index]
            matrix, tile = write_tile(matrix, i, j)
            # A tile on the diagonal mirrors its own upper triangle, for exact symmetry.
            mirror = jnp.where((i == j) & ~jnp.tri(rows.tile_size, dtype=bool), tile, tile.T)
            return lax.dynamic_update_slice(matrix, mirror, (rows.get_start(j), rows.get_start(i)))

        return write_mirrored_tiles if self.problem.symmetric else write_next_tile

    def compute_result(self, matrix: jax.Array) -> jax.Array:
        if self.problem.y is None:
            plan = build_unchecked_plan(self.problem, self.tiling.device_profile)
            diagonal = plan.formula.wrap_log_domain(
                lambda: plan.formula(*plan.compute_self_pairs(plan.rows))
            )()
            matrix = jnp.fill_diagonal(matrix, diagonal, inplace=False)
        return apply_additive_terms(matrix, self.problem)


def compute_untiled(loop: DenseLoop) -> jax.Array:
    """Return the matrix from one operation. This donates a buffer, so it must run eagerly."""
    return _overwrite_buffer(create_initial_state(loop), loop)


@jit(donate_argnames="buffer", keep_unused=True)
def _overwrite_buffer(buffer: jax.Array, loop: DenseLoop) -> jax.Array:
    plan = build_unchecked_plan(loop.problem, loop.tiling.device_profile)
    return apply_additive_terms(plan.compute_tile(plan.rows, plan.columns), loop.problem)


def apply_additive_terms(matrix: jax.Array, problem: GramProblem) -> jax.Array:
    """Return a matrix of kernel values plus the problem's additive terms."""
    return matrix if problem.additive_terms is None else matrix + problem.additive_terms.to_array()


def compute_paired_entries(problem: GramProblem, device_profile: DeviceProfile) -> jax.Array:
    """Return the entries K[i, i] of a square problem."""
    values = build_unchecked_plan(problem, device_profile).compute_paired()
    terms = problem.additive_terms
    return values if terms is None else values + terms.compute_paired()
