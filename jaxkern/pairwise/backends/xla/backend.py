"""The `GramBackend` that runs on any single device."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxkern.linalg import BlockAccessor
from jaxkern.pairwise.backends.base import Operation, check_dense_memory, check_top_k_memory
from jaxkern.pairwise.backends.xla.block_access import create_gram_accessor
from jaxkern.pairwise.backends.xla.dense import DenseLoop, compute_paired_entries, compute_untiled
from jaxkern.pairwise.backends.xla.reductions import (
    LogSumReduction,
    ProductReduction,
    SymmetricProductReduction,
    TopKReduction,
)
from jaxkern.pairwise.planning.tiling import choose_tiling
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support import devices
from jaxkern.support.chunked_loop import run_loop
from jaxkern.support.compilation import jit
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.tracers import contains_tracer, is_eager


@dataclasses.dataclass(frozen=True)
class XLABackend:
    """Loops over tiles whose shape suits `device_profile`. It supports every problem."""

    device_profile: DeviceProfile
    verbose: bool | None

    def get_unsupported_reason(self, problem: GramProblem, operation: Operation) -> str | None:
        return None

    def compute_dense(self, problem: GramProblem) -> jax.Array:
        if 0 in problem.shape:
            return jnp.zeros(problem.shape, problem.dtype)
        check_dense_memory(problem)
        loop = DenseLoop(problem, choose_tiling(problem, self.device_profile))
        is_one_chunk = 1 < loop.step_count <= loop.steps_per_chunk and not self.verbose
        if loop.tiling.is_one_operation and is_one_chunk and is_eager(loop):
            return compute_untiled(loop)
        return run_loop(loop, "Gram matrix", self.verbose)

    def compute_product(self, problem: GramProblem, v: jax.Array) -> jax.Array:
        if 0 in problem.shape or not v.size:
            return jnp.zeros((problem.shape[0], v.shape[1]), problem.dtype)
        tiling = choose_tiling(problem, self.device_profile)
        # A GPU computes a cheap tile twice in less time than it takes to store it.
        is_cheap = tiling.is_one_operation and self.device_profile.is_bandwidth_bound
        uses_symmetry = problem.symmetric and tiling.rows.tile_count > 1 and not is_cheap
        reduction_class = SymmetricProductReduction if uses_symmetry else ProductReduction
        loop = reduction_class(problem, tiling, contains_tracer((problem, v)), v)
        return run_loop(loop, "Gram product", self.verbose)

    def compute_log_row_sums(
        self, problem: GramProblem, log_weights: jax.Array | None
    ) -> jax.Array:
        if 0 in problem.shape:
            return jnp.full(problem.shape[0], -jnp.inf, problem.dtype)
        tiling = choose_tiling(problem, self.device_profile)
        is_traced = contains_tracer((problem, log_weights))
        loop = LogSumReduction(problem, tiling, is_traced, log_weights)
        return run_loop(loop, "Gram log-sum", self.verbose)

    def compute_top_k(self, problem: GramProblem, k: int) -> tuple[jax.Array, jax.Array]:
        if not problem.shape[0]:
            return jnp.zeros((0, k), problem.dtype), jnp.zeros((0, k), jnp.int32)
        check_top_k_memory(problem, k)
        tiling = choose_tiling(problem, self.device_profile, TopKReduction.aspect_ratio)
        loop = TopKReduction(problem, tiling, contains_tracer(problem), k)
        return run_loop(loop, "Gram top-k", self.verbose)

    def compute_diagonal(self, problem: GramProblem) -> jax.Array:
        return compute_diagonal(problem)

    def create_block_accessor(self, problem: GramProblem) -> BlockAccessor:
        return create_gram_accessor(problem, self.device_profile)


@jit
def compute_diagonal(problem: GramProblem) -> jax.Array:
    """Return the entries K[i, i]. They are direct sums, so one profile serves every device."""
    length = min(problem.shape)
    if length == 0:
        return jnp.zeros(0, problem.dtype)
    if problem.y is not None:
        problem = problem.take_submatrix(jnp.arange(length), jnp.arange(length))
    return compute_paired_entries(problem, devices.CPU)
