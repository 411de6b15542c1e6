"""Reductions over each row of a Gram matrix, which hold one tile at a time."""

import abc
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.linalg import matmul
from jaxkern.pairwise.numerics.compensated import accumulate_term
from jaxkern.pairwise.numerics.log_domain import LogScaledArray, as_log_scaled
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan, MetricOperands, build_plan
from jaxkern.pairwise.planning.tiling import Tiling
from jaxkern.pairwise.problem import AdditiveTerms, AxisTerms, GramProblem
from jaxkern.support.chunked_loop import ChunkedLoop, Step
from jaxkern.support.padding import ceil_divide
from jaxkern.support.typing import PyTree

Accumulator = PyTree
"""The running result of a reduction. The leading axes of every leaf index the rows."""

# Entries of smaller magnitude are ranked by their logarithms.
_LOG_RANKING_THRESHOLD = 1e-20
_TOP_K_GROUP_SIZE = 16


class TileOperands(NamedTuple):
    """The data of one tile's rows, or of its columns."""

    metric_operands: MetricOperands
    axis_terms: AxisTerms | None
    column_data: PyTree = None
    """For the columns, their part of `RowReduction._get_column_data`."""


_Visitor = Callable[[Accumulator, TileOperands, jax.Array], tuple[Accumulator, PyTree]]
_ColumnScan = Callable[[_Visitor, Accumulator], tuple[Accumulator, PyTree]]


class RowReduction(ChunkedLoop):
    """One step for each tile of rows, which scans over the column tiles.

    A subclass defines `create_accumulator`, `accumulate_tile` and `finalize_accumulator`.
    """

    problem: GramProblem
    tiling: Tiling
    differentiable: bool = eqx.field(static=True)
    """Whether to copy the columns into a stack of tiles. A backward pass then updates the gradient
    of one tile at a time, instead of the gradient of all columns for each tile."""
    valid_column_count: jax.Array | None = eqx.field(default=None, kw_only=True)
    """If set, `_get_column_mask` excludes the later columns, which are padding."""
    needs_relative_accuracy: ClassVar[bool] = True

    @abc.abstractmethod
    def create_accumulator(self, *shape: int) -> Accumulator:
        """Return the initial accumulator, for rows that are laid out in `shape`."""

    @abc.abstractmethod
    def accumulate_tile(
        self,
        accumulator: Accumulator,
        plan: EvaluationPlan,
        rows: TileOperands,
        columns: TileOperands,
        j: jax.Array,
    ) -> Accumulator:
        """Return the accumulator of a tile of rows, updated with column tile `j`."""

    @abc.abstractmethod
    def finalize_accumulator(self, accumulator: Accumulator) -> PyTree:
        """Return the result from the accumulator of all rows."""

    @property
    def step_count(self) -> int:
        return self.tiling.rows.tile_count

    @property
    def steps_per_chunk(self) -> int:
        return max(1, self.tiling.count_tiles_per_chunk() // self.tiling.columns.tile_count)

    def init_state(self) -> Accumulator:
        return self.create_accumulator(self.tiling.rows.tile_count, self.tiling.rows.tile_size)

    def make_step(self) -> Step:
        plan, terms = self._build_plan(), self.problem.additive_terms
        row_terms, column_terms = terms.attach_indices() if terms else (None, None)
        all_rows = TileOperands(plan.rows, row_terms)
        all_columns = TileOperands(plan.columns, column_terms, self._get_column_data())
        axis = self.tiling.columns
        stacked = axis.stack_tiles(all_columns) if self.differentiable else None

        def scan_columns(visit: _Visitor, initial: Accumulator) -> tuple[Accumulator, PyTree]:
            def visit_tile(
                accumulator: Accumulator, item: tuple[jax.Array, TileOperands | None]
            ) -> tuple[Accumulator, PyTree]:
                j, columns = item
                return visit(accumulator, columns or axis.take_tile(all_columns, j), j)

            items = jnp.arange(axis.tile_count, dtype=jnp.int32), stacked
            return lax.scan(jax.checkpoint(visit_tile, prevent_cse=False), initial, items)

        return lambda state, i: self._reduce_row_tile(
            state, i, plan, self.tiling.rows.take_tile(all_rows, i), scan_columns
        )

    def compute_result(self, state: Accumulator) -> PyTree:
        return self.finalize_accumulator(self.tiling.rows.unstack_tiles(state))

    def _build_plan(self) -> EvaluationPlan:
        device_profile = self.tiling.device_profile
        return build_plan(self.problem, device_profile, relative=self.needs_relative_accuracy)

    def _get_column_data(self) -> PyTree:
        """Return the arrays with a row for each column, which are tiled along with the points."""
        return None

    def _get_column_mask(self, j: jax.Array) -> jax.Array:
        """Return which columns of tile `j` are neither in an earlier tile nor padding."""
        axis, count = self.tiling.columns, self.valid_column_count
        return axis.get_non_overlap_mask(j) & (count is None or axis.get_indices(j) < count)

    def _reduce_row_tile(
        self,
        state: Accumulator,
        i: jax.Array,
        plan: EvaluationPlan,
        rows: TileOperands,
        scan_columns: _ColumnScan,
    ) -> Accumulator:
        reduced, _ = scan_columns(
            lambda running, columns, j: (
                self.accumulate_tile(running, plan, rows, columns, j),
                None,
            ),
            self.create_accumulator(self.tiling.rows.tile_size),
        )
        return jax.tree.map(lambda tiles, tile: tiles.at[i].set(tile), state, reduced)


class ProductReduction(RowReduction):
    """K @ v for a matrix v. The accumulator is a compensated sum over the tiles."""

    v: jax.Array
    needs_relative_accuracy = False

    def create_accumulator(self, *shape: int) -> Accumulator:
        return (jnp.zeros((*shape, self.v.shape[1]), self.v.dtype),) * 2

    def accumulate_tile(
        self,
        accumulator: Accumulator,
        plan: EvaluationPlan,
        rows: TileOperands,
        columns: TileOperands,
        j: jax.Array,
    ) -> Accumulator:
        tile = plan.compute_tile(rows.metric_operands, columns.metric_operands)
        product = self._multiply_tile(tile, self._mask_overlap(columns.column_data, j), "ik")
        return accumulate_term(accumulator, product)

    def finalize_accumulator(self, accumulator: Accumulator) -> jax.Array:
        total, error = accumulator
        return apply_additive_terms_to_product(total + error, self.problem, self.v)

    def _get_column_data(self) -> jax.Array:
        return self.v

    def _mask_overlap(self, v: jax.Array, j: jax.Array) -> jax.Array:
        return jnp.where(self.tiling.columns.get_non_overlap_mask(j)[:, None], v, 0)

    def _multiply_tile(self, tile: jax.Array, v: jax.Array, axes: str) -> jax.Array:
        device_profile, precision = self.tiling.device_profile, self.problem.precision
        return matmul.multiply_tile(device_profile, tile, v, axes, precision)


class SymmetricProductReduction(ProductReduction):
    """K @ v for a symmetric K. Each tile above the diagonal also serves as its transpose."""

    def _reduce_row_tile(
        self,
        state: Accumulator,
        i: jax.Array,
        plan: EvaluationPlan,
        rows: TileOperands,
        scan_columns: _ColumnScan,
    ) -> Accumulator:
        v_rows = self._mask_overlap(self.tiling.rows.take_tile(self.v, i), i)

        def compute_products(columns: TileOperands, j: jax.Array) -> tuple[jax.Array, jax.Array]:
            tile = plan.compute_tile(rows.metric_operands, columns.metric_operands)
            product = self._multiply_tile(tile, self._mask_overlap(columns.column_data, j), "ik")
            return product, self._multiply_tile(tile, jnp.where(j > i, v_rows, 0), "ki")

        def visit_tile(
            accumulator: Accumulator, columns: TileOperands, j: jax.Array
        ) -> tuple[Accumulator, jax.Array]:
            compute = jax.checkpoint(compute_products, prevent_cse=False)
            zeros = self.create_accumulator(self.tiling.rows.tile_size)
            product, mirrored = lax.cond(j >= i, compute, lambda *_: zeros, columns, j)
            return accumulate_term(accumulator, product), mirrored

        reduced, mirrored = scan_columns(visit_tile, jax.tree.map(lambda tiles: tiles[i], state))
        state = jax.tree.map(lambda tiles, tile: tiles.at[i].set(tile), state, reduced)
        return accumulate_term(state, mirrored)


class LogSumReduction(RowReduction):
    """log sum_j exp(log_weights[j]) K[i, j].

    The accumulator is the sum of the completed blocks of tiles, and that of the current block. With
    sqrt(tile_count) tiles per block, the rounding error grows as sqrt(tile_count).
    """

    log_weights: jax.Array | None = None

    def create_accumulator(self, *shape: int) -> tuple[LogScaledArray, LogScaledArray]:
        zeros = jnp.zeros(shape, self.problem.dtype)
        return as_log_scaled(zeros), as_log_scaled(zeros)

    def accumulate_tile(
        self,
        accumulator: Accumulator,
        plan: EvaluationPlan,
        rows: TileOperands,
        columns: TileOperands,
        j: jax.Array,
    ) -> Accumulator:
        mantissa, exponent = _compute_log_scaled_entries(plan, rows, columns)
        exponent = exponent if columns.column_data is None else exponent + columns.column_data
        terms = LogScaledArray(jnp.where(self._get_column_mask(j), mantissa, 0), exponent)
        total, block_sum = accumulator
        block_sum = block_sum.add(terms.sum(1))
        ends_block = (j + 1) % math.isqrt(self.tiling.columns.tile_count) == 0
        flushed = total.add(block_sum), self.create_accumulator(self.tiling.rows.tile_size)[1]
        return jax.tree.map(lambda a, b: jnp.where(ends_block, a, b), flushed, (total, block_sum))

    def get_partial_result(self, accumulator: Accumulator) -> LogScaledArray:
        """Return the row sums before the logarithm, to which other columns can be added."""
        total, block_sum = accumulator
        return total.add(block_sum)

    def finalize_accumulator(self, accumulator: Accumulator) -> PyTree:
        return self.get_partial_result(accumulator).log()

    def _get_column_data(self) -> jax.Array | None:
        return self.log_weights


class TopKCandidates(NamedTuple):
    """The largest ranking keys of each row so far, in descending order, and their columns."""

    keys: jax.Array
    columns: jax.Array

    @classmethod
    def create_empty(cls, shape: tuple[int, ...], dtype: jnp.dtype) -> "TopKCandidates":
        """Return candidates that every entry outranks."""
        return cls(jnp.full(shape, -jnp.inf, dtype), jnp.zeros(shape, jnp.int32))

    def merge_candidates(self, keys: jax.Array, columns: jax.Array) -> "TopKCandidates":
        """Return as many candidates as before: the largest of these and of the new ones."""
        keys, order = lax.top_k(jnp.hstack([self.keys, keys]), self.keys.shape[1])
        columns = jnp.take_along_axis(jnp.hstack([self.columns, columns]), order, 1)
        return TopKCandidates(keys, columns)

    def decode_entries(self) -> tuple[jax.Array, jax.Array]:
        """Return the entries, by the inverse of `compute_ranking_keys`, and their columns."""
        constant, threshold = lax.stop_gradient(self.keys), _LOG_RANKING_THRESHOLD
        small = jnp.sign(constant) * threshold * jnp.exp(1 - (threshold / constant) ** 2)
        keys = jnp.where(self.keys == jnp.finfo(self.keys.dtype).min, -jnp.inf, self.keys)
        return jnp.where(jnp.abs(keys) < threshold, small, keys), self.columns


class TopKReduction(RowReduction):
    """The k largest entries of each row in descending order, and their columns."""

    k: int = eqx.field(static=True)
    # Selection has a fixed cost for each row of a tile, so wide tiles are faster.
    aspect_ratio: ClassVar[int] = 32

    def create_accumulator(self, *shape: int) -> TopKCandidates:
        return TopKCandidates.create_empty((*shape, self.k), self.problem.dtype)

    def accumulate_tile(
        self,
        accumulator: TopKCandidates,
        plan: EvaluationPlan,
        rows: TileOperands,
        columns: TileOperands,
        j: jax.Array,
    ) -> TopKCandidates:
        axis = self.tiling.columns
        keys = compute_ranking_keys(_compute_log_scaled_entries(plan, rows, columns))
        keys = jnp.where(self._get_column_mask(j), keys, -jnp.inf)
        keys, indices = _select_top_k(keys, min(self.k, axis.tile_size))
        return accumulator.merge_candidates(keys, axis.get_start(j) + indices)

    def finalize_accumulator(self, accumulator: TopKCandidates) -> tuple[jax.Array, jax.Array]:
        return accumulator.decode_entries()


def apply_additive_terms_to_product(
    product: jax.Array, problem: GramProblem, v: jax.Array
) -> jax.Array:
    """Return the `product` of the kernel values with `v`, plus that of the additive terms."""
    terms = problem.additive_terms
    return product if terms is None else product + terms.multiply(v)


def compute_ranking_keys(entries: LogScaledArray) -> jax.Array:
    """Return keys in the order of the exact entries, even where those underflow.

    A key equals its entry above `_LOG_RANKING_THRESHOLD`, and is a monotonic function of the
    logarithm below it. Minus infinity marks an empty slot, so it maps to the lowest finite key.
    """
    values, threshold = entries.to_array(), _LOG_RANKING_THRESHOLD
    values = jnp.where(values == -jnp.inf, jnp.finfo(values.dtype).min, values)
    constant = lax.stop_gradient(entries)
    log_distance = 1 + math.log(threshold) - constant.compute_log_magnitude()
    is_small = jnp.abs(values) < threshold
    small_keys = jnp.sign(constant.mantissa) * threshold * lax.rsqrt(log_distance)
    return jnp.where(is_small, small_keys, values)


def _compute_log_scaled_entries(
    plan: EvaluationPlan, rows: TileOperands, columns: TileOperands
) -> LogScaledArray:
    entries = plan.compute_log_scaled_tile(rows.metric_operands, columns.metric_operands)
    if rows.axis_terms is None or columns.axis_terms is None:
        return entries
    return entries.add(as_log_scaled(AdditiveTerms(rows.axis_terms, columns.axis_terms).to_array()))


def _select_top_k(keys: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Return `lax.top_k`, searching only the `k` groups of columns with the largest maxima."""
    (height, width), size = keys.shape, _TOP_K_GROUP_SIZE
    # XLA sorts full rows of float64, so a padded copy is worthwhile only for that dtype.
    if width < 2 * k * size or (width % size and keys.dtype == jnp.float32):
        return lax.top_k(keys, k)
    group_count = ceil_divide(width, size)
    keys = jnp.pad(keys, [(0, 0), (0, -width % size)], constant_values=-jnp.inf)
    _, groups = lax.top_k(lax.stop_gradient(keys).reshape(height, size, group_count).max(1), k)
    indices = groups[:, :, None] + group_count * jnp.arange(size, dtype=jnp.int32)
    indices = indices.reshape(height, -1)
    values, order = lax.top_k(jnp.take_along_axis(keys, indices, 1), k)
    return values, jnp.take_along_axis(indices, order, 1)
