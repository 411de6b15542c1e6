"""The `GramBackend` for a mesh, and the blocks that solvers read from it."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxkern.linalg import BlockAccessor
from jaxkern.pairwise.backends.base import EvaluationOptions, GramBackend, Operation
from jaxkern.pairwise.backends.sharded import ring
from jaxkern.pairwise.backends.xla import backend as xla_backend
from jaxkern.pairwise.inputs.preprocessing import PreparedPoints
from jaxkern.pairwise.planning.tiling import choose_tiling
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support import sharding
from jaxkern.support.batching import TiledAxis
from jaxkern.support.chunked_loop import run_loop
from jaxkern.support.compilation import jit
from jaxkern.support.devices import get_device, get_operand_profile
from jaxkern.support.memory import check_available_memory
from jaxkern.support.padding import ceil_divide
from jaxkern.support.sharding import REPLICATED, ROW_SHARDED
from jaxkern.support.tracers import is_eager
from jaxkern.support.typing import PyTree

_MIN_BLOCK_ROWS = 1024
_BLOCK_ACCESS_OPTIONS = EvaluationOptions("auto", verbose=False)


@dataclasses.dataclass(frozen=True)
class ShardedBackend:
    """Each device evaluates its own rows. All results except a dense matrix are replicated."""

    mesh: Mesh
    options: EvaluationOptions
    select_backend: Callable[..., GramBackend]
    """`dispatch.select_backend`, which chooses the backend for each device's local block."""

    def get_unsupported_reason(self, problem: GramProblem, operation: Operation) -> str | None:
        return None

    def compute_dense(self, problem: GramProblem) -> jax.Array:
        """Return the matrix. It is sharded by rows if the device count divides the row count."""
        n, m = problem.shape
        shard_count = 1 if n % self.mesh.size else self.mesh.size
        check_available_memory(
            2 * n * m * problem.dtype.itemsize // shard_count,
            get_device(problem),
            f"One device's shard of a dense {n:,} x {m:,} Gram matrix",
            "Use the products of GramOperator instead.",
            operands=problem,
        )
        return self._run_ring(ring.DenseRing, problem, "Gram matrix")

    def compute_product(self, problem: GramProblem, v: jax.Array) -> jax.Array:
        return self._run_ring(ring.ProductRing, problem, "Gram product", v)

    def compute_log_row_sums(
        self, problem: GramProblem, log_weights: jax.Array | None
    ) -> jax.Array:
        return self._run_ring(ring.LogSumRing, problem, "Gram log-sum", log_weights)

    def compute_top_k(self, problem: GramProblem, k: int) -> tuple[jax.Array, jax.Array]:
        return self._run_ring(ring.TopKRing, problem, "Gram top-k", k)

    def compute_diagonal(self, problem: GramProblem) -> jax.Array:
        return _compute_diagonal(problem, self.mesh)

    def create_block_accessor(self, problem: GramProblem) -> BlockAccessor:
        return ShardedBlockAccessor(
            problem,
            dataclasses.replace(self, options=_BLOCK_ACCESS_OPTIONS),
            device_profile=get_operand_profile(problem),
            shape=problem.shape,
            # A column cache would be replicated on every device.
            supports_caching=False,
            # Concurrent problems would issue their collective operations in different orders.
            max_batch_size=1,
            is_sharded=True,
        )

    def compute_local_block(self, block: GramProblem, v: jax.Array | None = None) -> jax.Array:
        """Return a single-device `block`, or its product with `v`, inside `map_shards`."""
        if v is None:
            return self.select_backend(block, self.options, "dense").compute_dense(block)
        return self.select_backend(block, self.options, "product", v).compute_product(block, v)

    def _run_ring(
        self, ring_class: type[ring.RingLoop], problem: GramProblem, description: str, *args: PyTree
    ) -> PyTree:
        device_profile = get_operand_profile(problem)
        height, width = (ceil_divide(size, self.mesh.size) for size in problem.shape)
        shard = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((height, *a.shape[1:]), a.dtype), problem.x
        )
        tiling = choose_tiling.eval_shape(problem.replace_points(shard, shard), device_profile)
        entries_per_chunk = device_profile.work_per_chunk / tiling.cost_per_entry
        # Only an eager loop can be interrupted between blocks.
        block_rows = max(_MIN_BLOCK_ROWS, int(entries_per_chunk / width))
        rows = TiledAxis.create_balanced(
            height, block_rows if is_eager((problem, args)) else height
        )
        quiet = dataclasses.replace(self, options=self.options._replace(verbose=False))
        loop = ring_class(problem, quiet, rows, entries_per_chunk, *args)
        return run_loop(loop, description, self.options.verbose)


class ShardedBlockAccessor(BlockAccessor):
    """The entries of a Gram matrix on a mesh. The selected points are sent to every device."""

    problem: GramProblem
    backend: ShardedBackend = eqx.field(static=True)

    def get_block(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        return self._evaluate_block(rows, columns)

    def get_diagonal(self, indices: jax.Array) -> jax.Array:
        return self.backend.compute_diagonal(self.problem)[indices]

    def get_rows(self, rows: jax.Array) -> jax.Array:
        return self._evaluate_block(None, rows).T

    def combine_columns(self, columns: jax.Array, weights: jax.Array) -> jax.Array:
        return self._evaluate_block(None, columns, weights[:, None])[:, 0]

    def _evaluate_block(
        self, rows: jax.Array | None, columns: jax.Array, v: jax.Array | None = None
    ) -> jax.Array:
        """Return a replicated block, or its product with the single column `v`.

        `rows=None` selects all rows, and each device then evaluates its own.
        """

        def evaluate_shard(replicated: PyTree, x: PreparedPoints, y: PreparedPoints) -> jax.Array:
            template, rows, columns, v = replicated
            x = x if rows is None else sharding.gather_sharded_rows(x, rows)
            block = template.replace_points(x, sharding.gather_sharded_rows(y, columns))
            result = self.backend.compute_local_block(block, v)
            if rows is None:
                return lax.all_gather(result, sharding.get_mesh_axis_names(), tiled=True)
            return result

        problem, layouts = self.problem, (REPLICATED, ROW_SHARDED, ROW_SHARDED)
        evaluate = sharding.map_shards(evaluate_shard, self.backend.mesh, layouts, REPLICATED)
        result = evaluate((problem.drop_points(), rows, columns, v), problem.x, problem.columns)
        result = result[: problem.shape[0]] if rows is None else result
        if problem.additive_terms is None:
            return result
        terms = problem.additive_terms.take_submatrix(rows, columns).to_array()
        return result + (terms if v is None else (terms * v.T).sum(1, keepdims=True))


@jit(static_argnames="mesh")
def _compute_diagonal(problem: GramProblem, mesh: Mesh) -> jax.Array:
    length = min(problem.shape)
    if problem.y is not None:
        problem = problem.take_submatrix(np.arange(length), np.arange(length))

    def evaluate_shard(
        template: GramProblem, x: PreparedPoints, y: PreparedPoints | None
    ) -> jax.Array:
        return xla_backend.compute_diagonal(template.replace_points(x, y))

    layouts, terms = (REPLICATED, ROW_SHARDED, ROW_SHARDED), problem.additive_terms
    evaluate = sharding.map_shards(evaluate_shard, mesh, layouts, ROW_SHARDED)
    values = evaluate(problem.drop_points(), problem.x, problem.y)
    values = sharding.constrain_sharding(values, mesh, REPLICATED)[:length]
    return values if terms is None else values + terms.compute_paired()
