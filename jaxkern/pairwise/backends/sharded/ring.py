"""Ring algorithms on a mesh. Row shards are stationary, and column shards circulate.

In each rotation, a device evaluates its rows against one column shard, and then passes that shard
to the previous device. After one rotation per device, every row has met every column.
"""

import abc
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.pairwise.backends.xla.reductions import (
    Accumulator,
    LogSumReduction,
    TopKCandidates,
    TopKReduction,
    apply_additive_terms_to_product,
)
from jaxkern.pairwise.inputs.preprocessing import PreparedPoints
from jaxkern.pairwise.numerics.log_domain import LogScaledArray, as_log_scaled
from jaxkern.pairwise.planning.tiling import choose_tiling
from jaxkern.pairwise.problem import AdditiveTerms, AxisTerms, GramProblem
from jaxkern.support import sharding
from jaxkern.support.batching import TiledAxis
from jaxkern.support.chunked_loop import ChunkedLoop, Step, run_traced
from jaxkern.support.devices import get_operand_profile
from jaxkern.support.padding import round_up_to_multiple
from jaxkern.support.sharding import REPLICATED, ROW_SHARDED
from jaxkern.support.typing import PyTree

if TYPE_CHECKING:
    from jaxkern.pairwise.backends.sharded.backend import ShardedBackend


class _Shard(NamedTuple):
    """The data of the rows or of the columns. Inside `map_shards`, it is one device's part."""

    points: PreparedPoints
    axis_terms: AxisTerms | None
    column_data: PyTree = None


class _RingState(NamedTuple):
    columns: _Shard
    accumulator: Accumulator


class RingLoop(ChunkedLoop):
    """One step for each rotation and each block of a device's rows."""

    problem: GramProblem
    backend: "ShardedBackend" = eqx.field(static=True)
    row_blocks: TiledAxis = eqx.field(static=True)
    entries_per_chunk: float = eqx.field(static=True)

    @abc.abstractmethod
    def create_accumulator(self, row_count: int) -> Accumulator:
        """Return the initial accumulator of `row_count` rows."""

    @abc.abstractmethod
    def accumulate_block(
        self, accumulator: Accumulator, block: GramProblem, column_data: PyTree, start: jax.Array
    ) -> Accumulator:
        """Return the accumulator updated with `block`, whose first column has index `start`."""

    @property
    def step_count(self) -> int:
        return self.backend.mesh.size * self.row_blocks.tile_count

    @property
    def steps_per_chunk(self) -> int:
        entries_per_step = (
            self.row_blocks.tile_size * self.problem.shape[1] / self.backend.mesh.size
        )
        return max(1, int(self.entries_per_chunk / entries_per_step))

    def init_state(self) -> _RingState:
        mesh, terms = self.backend.mesh, self._pad_additive_terms()
        columns = _Shard(self.problem.columns, terms and terms.columns, self._get_column_data())
        state = _RingState(columns, self.create_accumulator(self.row_blocks.length * mesh.size))
        return sharding.constrain_sharding(state, mesh, ROW_SHARDED)

    def make_step(self) -> Step:
        mesh, blocks = self.backend.mesh, self.row_blocks
        to_previous = [(device, (device - 1) % mesh.size) for device in range(mesh.size)]

        def update_shard(
            template: GramProblem, index: jax.Array, all_rows: _Shard, state: _RingState
        ) -> _RingState:
            axis_names, columns = sharding.get_mesh_axis_names(), state.columns
            rotation, i = jnp.divmod(index, blocks.tile_count)
            rows = blocks.take_tile(all_rows, i)
            terms = None
            if rows.axis_terms and columns.axis_terms:
                terms = AdditiveTerms(rows.axis_terms, columns.axis_terms)
            block = template.replace_points(rows.points, columns.points, terms)
            start = (lax.axis_index(axis_names) + rotation) % mesh.size * block.shape[1]
            previous = blocks.take_tile(state.accumulator, i)
            updated = jax.tree.map(
                lambda new, old: jnp.where(blocks.get_non_overlap_mask(i), new.T, old.T).T,
                self.accumulate_block(previous, block, columns.column_data, start),
                previous,
            )
            columns = lax.cond(
                i == blocks.tile_count - 1,
                lambda shard: lax.ppermute(shard, axis_names, to_previous),
                lambda shard: shard,
                columns,
            )
            return _RingState(columns, blocks.put_tile(state.accumulator, updated, i))

        layouts = REPLICATED, REPLICATED, ROW_SHARDED, ROW_SHARDED
        update = sharding.map_shards(update_shard, mesh, layouts, ROW_SHARDED)
        template, terms = self.problem.drop_points(), self._pad_additive_terms()
        all_rows = _Shard(self.problem.x, terms and terms.rows)
        return lambda state, index: update(template, index, all_rows, state)

    def _gather_accumulator(self, state: _RingState) -> Accumulator:
        """Return the replicated accumulator, without the padding rows."""
        accumulator = sharding.constrain_sharding(state.accumulator, self.backend.mesh, REPLICATED)
        return jax.tree.map(lambda array: array[: self.problem.shape[0]], accumulator)

    def _get_column_data(self) -> PyTree:
        return None

    def _pad_additive_terms(self) -> AdditiveTerms | None:
        terms = self.problem.additive_terms
        return terms and sharding.pad_to_equal_shards(terms.attach_indices(), self.backend.mesh)


class DenseRing(RingLoop):
    """The dense matrix."""

    def create_accumulator(self, row_count: int) -> jax.Array:
        width = self.problem.shape[1]
        padded_width = round_up_to_multiple(width, self.backend.mesh.size)
        return jnp.zeros((row_count, padded_width), self.problem.dtype)

    def accumulate_block(
        self, accumulator: jax.Array, block: GramProblem, column_data: None, start: jax.Array
    ) -> jax.Array:
        entries = self.backend.compute_local_block(block)
        return lax.dynamic_update_slice_in_dim(accumulator, entries, start, 1)

    def compute_result(self, state: _RingState) -> jax.Array:
        (n, m), mesh = self.problem.shape, self.backend.mesh
        layout = REPLICATED if n % mesh.size else ROW_SHARDED
        padded = sharding.constrain_sharding(state.accumulator, mesh, layout)
        return sharding.constrain_sharding(padded[:n, :m], mesh, layout)


class ProductRing(RingLoop):
    """K @ v. The additive terms are applied once, at the end."""

    v: jax.Array

    def create_accumulator(self, row_count: int) -> jax.Array:
        return jnp.zeros((row_count, self.v.shape[1]), self.v.dtype)

    def accumulate_block(
        self, accumulator: jax.Array, block: GramProblem, column_data: jax.Array, start: jax.Array
    ) -> jax.Array:
        return accumulator + self.backend.compute_local_block(block, column_data)

    def compute_result(self, state: _RingState) -> jax.Array:
        product = self._gather_accumulator(state)
        return apply_additive_terms_to_product(product, self.problem, self._replicate_v())

    def _get_column_data(self) -> jax.Array:
        return sharding.pad_to_equal_shards(self._replicate_v(), self.backend.mesh, "constant")

    def _pad_additive_terms(self) -> None:
        return None

    def _replicate_v(self) -> jax.Array:
        # Otherwise XLA would shard a solver's vectors, which one process could then not read.
        return sharding.constrain_sharding(self.v, self.backend.mesh, REPLICATED)


class _PartialLogSum(LogSumReduction):
    def finalize_accumulator(self, accumulator: Accumulator) -> LogScaledArray:
        return self.get_partial_result(accumulator)


class LogSumRing(RingLoop):
    """log sum_j exp(log_weights[j]) K[i, j]."""

    log_weights: jax.Array | None

    def create_accumulator(self, row_count: int) -> LogScaledArray:
        return as_log_scaled(jnp.zeros(row_count, self.problem.dtype))

    def accumulate_block(
        self, accumulator: LogScaledArray, block: GramProblem, column_data: PyTree, start: jax.Array
    ) -> LogScaledArray:
        loop = _PartialLogSum(
            block,
            choose_tiling(block, get_operand_profile(block)),
            differentiable=True,
            log_weights=column_data,
            valid_column_count=self.problem.shape[1] - start,
        )
        return accumulator.add(run_traced(loop))

    def compute_result(self, state: _RingState) -> jax.Array:
        return self._gather_accumulator(state).log()

    def _get_column_data(self) -> jax.Array | None:
        log_weights = sharding.constrain_sharding(self.log_weights, self.backend.mesh, REPLICATED)
        return sharding.pad_to_equal_shards(log_weights, self.backend.mesh, "constant")


class _PartialTopK(TopKReduction):
    def finalize_accumulator(self, accumulator: TopKCandidates) -> TopKCandidates:
        return accumulator


class TopKRing(RingLoop):
    """The k largest entries of each row, and their columns."""

    k: int = eqx.field(static=True)

    def create_accumulator(self, row_count: int) -> TopKCandidates:
        return TopKCandidates.create_empty((row_count, self.k), self.problem.dtype)

    def accumulate_block(
        self, accumulator: TopKCandidates, block: GramProblem, column_data: None, start: jax.Array
    ) -> TopKCandidates:
        loop = _PartialTopK(
            block,
            choose_tiling(block, get_operand_profile(block), _PartialTopK.aspect_ratio),
            differentiable=True,
            k=self.k,
            valid_column_count=self.problem.shape[1] - start,
        )
        candidates = run_traced(loop)
        return accumulator.merge_candidates(candidates.keys, start + candidates.columns)

    def compute_result(self, state: _RingState) -> tuple[jax.Array, jax.Array]:
        return self._gather_accumulator(state).decode_entries()
