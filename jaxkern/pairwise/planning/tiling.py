"""The choice of a tile shape that suits the kernel and the device."""

import dataclasses
import math

import jax

from jaxkern.linalg.matmul import get_max_contraction_size
from jaxkern.pairwise.planning.cost_model import (
    ELEMENTWISE_COST,
    PROFILE_COST,
    PairCost,
    estimate_cost,
)
from jaxkern.pairwise.planning.evaluation_plan import build_unchecked_plan
from jaxkern.pairwise.planning.metrics import (
    MatmulMetric,
    MetricOperand,
    PairFunctionMetric,
    PairwiseMetric,
    UnrolledSumMetric,
)
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support.batching import TiledAxis
from jaxkern.support.compilation import jit
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import PyTree

_MIN_TILE_LENGTH = 32


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tiling:
    """The tiles of one problem on one type of device."""

    device_profile: DeviceProfile
    rows: TiledAxis
    columns: TiledAxis
    cost_per_entry: int
    """In multiply-adds of a matrix product."""
    temporary_size: int
    """The size of the largest temporary array for one entry."""
    captures_tracer: bool
    """Whether a user's function closes over a tracer, which is not among the pytree's leaves."""
    is_one_operation: bool
    """Whether the dense matrix is one matrix product or one fused loop, with no temporaries."""

    def count_tiles_per_chunk(self) -> int:
        """Return how many tiles take one to two seconds, or all of them if they are traced."""
        if self.captures_tracer:
            return self.rows.tile_count * self.columns.tile_count
        tile_cost = self.rows.tile_size * self.columns.tile_size * self.cost_per_entry
        return max(1, int(self.device_profile.work_per_chunk / tile_cost))


# The result contains no arrays: jit only caches it for each problem structure and shape.
@jit(static_argnames=("device_profile", "aspect_ratio", "values_per_entry", "max_columns"))
def choose_tiling(
    problem: GramProblem,
    device_profile: DeviceProfile,
    aspect_ratio: int = 1,
    values_per_entry: int = 1,
    max_columns: int = 0,
) -> Tiling:
    """Return tiles whose temporary arrays fit in `device_profile.tile_entries`.

    `aspect_ratio` is the preferred width divided by the height. `values_per_entry` is how many
    values the caller derives from each entry. `max_columns` limits the width, unless it is 0.
    """
    plan = build_unchecked_plan(problem, device_profile)
    costs = list(map(_estimate_metric_cost, plan.metrics, plan.rows))
    scalars = [jax.ShapeDtypeStruct((), problem.dtype)] * len(costs)
    formula_cost = estimate_cost(lambda x, y, *values: plan.formula(*values), None, None, *scalars)
    temporary_size = values_per_entry * max(cost.pair_size for cost in [formula_cost, *costs])
    entry_count = device_profile.tile_entries * 4 // problem.dtype.itemsize // temporary_size
    point_size = _count_values_per_point(plan.rows)
    max_length = max(_MIN_TILE_LENGTH, device_profile.tile_entries // point_size)
    if any(isinstance(metric, PairFunctionMetric) for metric in plan.metrics):
        max_length = device_profile.get_point_batch_size(point_size)

    n, m = problem.shape
    length = min(math.isqrt(entry_count // aspect_ratio), max_length)
    rows = TiledAxis.create_balanced(n, min(max(length, entry_count // m), max_length))
    columns = TiledAxis.create_balanced(
        m, min(max(length, entry_count // rows.tile_size), max_length)
    )
    columns = rows if n == m and aspect_ratio == 1 else columns
    if max_columns and columns.tile_size > max_columns:
        rows = TiledAxis.create_balanced(n, min(entry_count // max_columns, max_length))
        columns = TiledAxis(m, max_columns)

    jaxpr = jax.make_jaxpr(lambda plan: plan.formula(*plan.compute_self_pairs(plan.rows)))(plan)
    is_one_loop = temporary_size == 1 and list(map(type, plan.metrics)) == [UnrolledSumMetric]
    is_short = point_size <= get_max_contraction_size(device_profile, problem.dtype, problem.shape)
    is_one_product = plan.formula.is_plain_dot_product() and is_short and not problem.symmetric
    return Tiling(
        device_profile=device_profile,
        rows=rows,
        columns=columns,
        cost_per_entry=values_per_entry * PROFILE_COST + sum(cost.pair_cost for cost in costs),
        temporary_size=temporary_size,
        captures_tracer=contains_tracer(jaxpr.consts),
        is_one_operation=is_one_loop or is_one_product,
    )


def _estimate_metric_cost(metric: PairwiseMetric, operand: MetricOperand) -> PairCost:
    if isinstance(metric, PairFunctionMetric):
        return metric.estimate_pair_cost(operand.points)
    cost_per_feature = 1 if isinstance(metric, MatmulMetric) else ELEMENTWISE_COST
    return PairCost(1, _count_values_per_point(operand.points) * cost_per_feature)


def _count_values_per_point(tree: PyTree) -> int:
    return sum(math.prod(array.shape[1:]) for array in jax.tree.leaves(tree))
