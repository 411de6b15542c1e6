"""Explicit entries of a Gram matrix's derivatives: the full array, and blocks of a Hessian."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.linalg import BlockAccessor
from jaxkern.pairwise.derivatives.problem import DerivativeProblem
from jaxkern.pairwise.inputs.points import Points
from jaxkern.pairwise.planning.cost_model import estimate_cost
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan
from jaxkern.pairwise.planning.metrics import MatmulMetric
from jaxkern.pairwise.planning.tiling import Tiling, choose_tiling
from jaxkern.support import memory
from jaxkern.support.chunked_loop import ChunkedLoop, Step
from jaxkern.support.compilation import jit
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.typing import PyTree

# Wide tiles are written to memory in long contiguous ranges.
_TILE_ASPECT_RATIO = 16


class DenseDerivative(ChunkedLoop):
    """Fills the full array, one tile per step. Matrix products compute the metrics of a tile."""

    derivative: DerivativeProblem
    tiling: Tiling

    @property
    def step_count(self) -> int:
        return self.tiling.rows.tile_count * self.tiling.columns.tile_count

    @property
    def steps_per_chunk(self) -> int:
        return self.tiling.count_tiles_per_chunk()

    def init_state(self) -> jax.Array:
        problem = self.derivative.problem
        shape = sum(self.derivative.point_shapes, problem.shape)
        return memory.allocate_uninitialized(shape, problem.dtype, self.tiling.device_profile)

    def make_step(self) -> Step:
        derivative, rows, columns = self.derivative, self.tiling.rows, self.tiling.columns
        plan = derivative.build_plan(self.tiling.device_profile)
        compute_entry = _create_entry_function(derivative, plan, self.tiling.device_profile)
        compute_tile = jax.vmap(jax.vmap(compute_entry, (None, 0, 0)), (0, None, 0))

        def write_tile(output: jax.Array, index: jax.Array) -> jax.Array:
            i, j = jnp.divmod(index, columns.tile_count)
            operands = rows.take_tile(plan.rows, i), columns.take_tile(plan.columns, j)
            metric_tiles = plan.compute_metric_tiles(*operands)
            x, y = rows.take_tile(derivative.x, i), columns.take_tile(derivative.y, j)
            tile = compute_tile(x, y, metric_tiles)
            start = rows.get_start(i), columns.get_start(j), *[jnp.int32(0)] * (output.ndim - 2)
            return lax.dynamic_update_slice(output, tile, start)

        return write_tile

    def compute_result(self, state: jax.Array) -> jax.Array:
        return state


class HessianBlockAccessor(BlockAccessor):
    """Entries of a flattened Hessian plus `ridge` I. Each entry is one Hessian-vector product."""

    derivative: DerivativeProblem
    ridge: jax.Array

    def get_block(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        return jax.vmap(jax.vmap(self._compute_entry, (None, 0)), (0, None))(rows, columns)

    def get_diagonal(self, indices: jax.Array) -> jax.Array:
        return jax.vmap(self._compute_entry)(indices, indices)

    def _compute_entry(self, row: jax.Array, column: jax.Array) -> jax.Array:
        derivative, profile = self.derivative, self.device_profile
        compute_entry = _create_entry_function(derivative, derivative.build_plan(profile), profile)
        size = derivative.x.values[0].size
        x, y = map(gather_in_bounds, (derivative.x, derivative.y), (row // size, column // size))
        hessian_column = compute_entry(x, y, None, column[None] % size)
        return hessian_column.ravel()[row % size] + self.ridge * (row == column)


@jit(static_argnames="profile")
def choose_dense_tiling(derivative: DerivativeProblem, profile: DeviceProfile) -> Tiling:
    """Return a tiling that accounts for the temporaries of one entry."""
    plan = derivative.build_plan(profile)
    x, y = jax.tree.map(lambda array: array[0], (derivative.x, derivative.y))
    metric_values = [jnp.zeros((), x.values.dtype)] * len(plan.metrics)
    cost = estimate_cost(_create_entry_function(derivative, plan, profile), x, y, metric_values)
    return choose_tiling(derivative.problem, profile, _TILE_ASPECT_RATIO, cost.pair_size)


def _create_entry_function(
    derivative: DerivativeProblem, plan: EvaluationPlan, profile: DeviceProfile
) -> Callable[..., jax.Array]:
    """Return a function that computes the derivative at two single points `x` and `y`.

    Its `metric_values` are the precomputed values of the plan's metrics, or None to compute them
    directly. Its `features` restricts a Hessian to these flat feature indices of y.
    """
    scale = derivative.compute_tangent_scale()

    def prepare_point(point: Points, values: jax.Array) -> list[PyTree]:
        points = jax.tree.map(lambda array: array[None], point._replace(values=values))
        operands = derivative.prepare_operands(points, profile)
        return jax.tree.map(lambda array: array[0], [operand.points for operand in operands])

    def compute_entry(
        x: Points,
        y: Points,
        metric_values: list[jax.Array] | None,
        features: jax.Array | None = None,
    ) -> jax.Array:
        def evaluate_kernel(x_values: jax.Array, y_values: jax.Array) -> jax.Array:
            pairs = zip(prepare_point(x, x_values), prepare_point(y, y_values), strict=True)
            values = [m.compute_pair(*pair) for m, pair in zip(plan.metrics, pairs, strict=True)]
            for index, value in enumerate(metric_values or ()):
                if isinstance(plan.metrics[index], MatmulMetric):
                    values[index] = _substitute_value(value, values[index])
            return plan.formula.wrap_log_domain(plan.formula)(*values)

        gradient = jax.grad(evaluate_kernel, derivative.orders.index(1))
        if not all(derivative.orders):
            return gradient(x.values, y.values)

        def multiply_hessian(tangent: jax.Array) -> jax.Array:
            return jax.jvp(functools.partial(gradient, x.values), [y.values], [tangent])[1]

        shape, size, dtype = y.values.shape, y.values.size, y.values.dtype
        if features is None:
            basis, y_shape = jnp.eye(size, dtype=dtype), shape
        else:
            basis, y_shape = jax.nn.one_hot(features, size, dtype=dtype), features.shape
        hessian = jax.vmap(multiply_hessian, out_axes=-1)(scale * basis.reshape(-1, *shape))
        return hessian.reshape(shape + y_shape) / scale

    return compute_entry


@jax.custom_jvp
def _substitute_value(value: jax.Array, expression: jax.Array) -> jax.Array:
    """Return `value` with the derivatives of the equal `expression`, which is not evaluated."""
    return value


_substitute_value.defjvp(lambda primals, tangents: (_substitute_value(*primals), tangents[1]))
