"""Planning a `GramProblem` for the host backend. The passes over the points run in NumPy."""

import dataclasses
import functools
import typing

import jax
import numpy as np

from jaxkern.kernels import RBF
from jaxkern.kernels.hyperparameters import cast_float_leaves
from jaxkern.pairwise.backends.host.executables import TileFunction
from jaxkern.pairwise.backends.host.matrix import HostGramMatrix
from jaxkern.pairwise.backends.host.panels import COPY_COST, PanelAxis, map_tasks
from jaxkern.pairwise.numerics.direct_summation import Components
from jaxkern.pairwise.numerics.error_bounds import (
    RecomputeInterval,
    differentiate_curve,
    get_matmul_tolerance,
    is_gaussian_accurate,
)
from jaxkern.pairwise.planning.cost_model import ELEMENTWISE_COST, PROFILE_COST
from jaxkern.pairwise.planning.evaluation_plan import Formula, create_value_curves, decompose_kernel
from jaxkern.pairwise.planning.metrics import (
    DirectSumMetric,
    MatmulMetric,
    MetricOperand,
    UnrolledSumMetric,
)
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support.compilation import jit
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.padding import pad_with_zeros, round_up_to_bucket, round_up_to_multiple
from jaxkern.support.typing import Array

_NORM_CHUNK_ELEMENTS = 2**17
_NORM_LEVELS = 2.0 ** (np.arange(-63, 1) / 2)
"""The squared norms, relative to the largest, near which the kernel's scale is sampled."""


def create_host_matrix(problem: GramProblem, device_profile: DeviceProfile) -> HostGramMatrix:
    """Return the matrix of a concrete problem with a single metric and no additive terms."""
    # Points that overflow get an interval that contains every estimate.
    with np.errstate(all="ignore"):
        kernel = cast_float_leaves(problem.kernel, problem.dtype, np)
        x, y = jax.tree.map(np.asarray, (problem.x, problem.y))
        problem = dataclasses.replace(problem, kernel=kernel, x=x, y=y)
        formula, (metric,), select_points = decompose_kernel(problem, device_profile)
        assert isinstance(metric, DirectSumMetric)
        rows = _create_operand(metric, *select_points(x))
        columns = rows if y is None else _create_operand(metric, *select_points(y))
        if isinstance(metric, MatmulMetric) and problem.precision == "full":
            interval = _find_recompute_interval(formula, metric, rows, columns)
            rows = rows._replace(recompute_interval=interval)
    feature_count = _round_up_feature_count(metric, rows.points[0].shape[1])
    padded_metric = jax.tree.map(lambda array: pad_with_zeros(array, feature_count), metric)
    row_axis = PanelAxis(rows, feature_count, problem.dtype)
    cost_per_feature = 1 if isinstance(metric, MatmulMetric) else ELEMENTWISE_COST
    return HostGramMatrix(
        function=TileFunction(formula, padded_metric),
        rows=row_axis,
        columns=row_axis if problem.symmetric else PanelAxis(columns, feature_count, problem.dtype),
        precision=problem.precision,
        cost_per_entry=PROFILE_COST + feature_count * cost_per_feature,
    )


def _round_up_feature_count(metric: DirectSumMetric, count: int) -> int:
    """Return the bucket size. Buckets are narrow where the features dominate the cost."""
    if isinstance(metric, UnrolledSumMetric):
        return round_up_to_multiple(count, 3)
    if not isinstance(metric, MatmulMetric):
        return round_up_to_bucket(count, min_step=4, max_power_of_two=8)
    return round_up_to_multiple(count, 16 if count <= 16 else max(32, 1 << count.bit_length() >> 5))


def _create_operand(metric: DirectSumMetric, points: Components) -> MetricOperand:
    if not isinstance(metric, MatmulMetric):
        return MetricOperand(points)
    row_count, feature_count = points[0].shape
    step = max(_NORM_CHUNK_ELEMENTS // feature_count, 1)

    def compute_norms(start: int) -> Array:
        with np.errstate(all="ignore"):
            return metric.compute_norms([array[start : start + step] for array in points])

    norms = map_tasks(compute_norms, range(0, row_count, step), points[0].size * COPY_COST)
    return MetricOperand(points, np.concatenate(norms))


def _find_recompute_interval(
    formula: Formula, metric: MatmulMetric, rows: MetricOperand, columns: MetricOperand
) -> RecomputeInterval | None:
    """Return each row's interval, or None if all are empty and no recomputation need compile."""
    if formula.is_plain_dot_product():
        return None
    error = metric.estimate_relative_error(rows)
    # The default kernel has a bound in closed form, which usually saves the executable below.
    gamma = typing.cast(RBF, formula.profiles[0]).gamma if type(formula.kernel) is RBF else None
    if gamma is not None and is_gaussian_accurate(gamma, rows.norms, columns.norms, error):
        return None
    # Norms of actual points keep the kernel's scale, and so the tolerance, from being inflated.
    norms = np.sort(rows.norms)
    samples = norms[np.maximum(norms.searchsorted(norms[-1] * _NORM_LEVELS, "right") - 1, 0)]
    # Without its per-feature arrays, the metric selects one executable for all feature counts.
    function = TileFunction(formula, jax.tree.map(lambda _: None, metric))
    curve = functools.partial(_sample_curve, function, samples, columns.norms.max(keepdims=True))
    return metric.compute_recompute_interval([curve], rows, columns, error)


@jit
def _sample_curve(
    function: TileFunction, row_norms: Array, column_norms: Array, values: Array
) -> tuple[Array, Array, Array]:
    """Evaluate the `SampledCurve` of a matrix whose points have these squared norms."""
    plan = function.create_plan(MetricOperand(None, row_norms), MetricOperand(None, column_norms))
    (curve,) = create_value_curves(plan, 0, get_matmul_tolerance(values.dtype))
    return differentiate_curve(curve)(values)
