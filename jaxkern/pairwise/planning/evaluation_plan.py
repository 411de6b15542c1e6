"""Decomposition of a kernel into shared pairwise metrics and an elementwise formula over them.

For example, RBF + Matern + Linear has the metrics `SquaredDistance` and `DotFromDistance`, so a
tile needs only one matrix product.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.kernels import DistanceKernel, DotProductKernel, Kernel, Linear, ProfileKernel
from jaxkern.kernels.algebra import Combination, Power
from jaxkern.kernels.hyperparameters import cast_float_leaves
from jaxkern.kernels.mapped import Mapped
from jaxkern.pairwise.inputs.kernel_validation import iterate_modules
from jaxkern.pairwise.inputs.preprocessing import (
    KernelLeaf,
    PreparedPoints,
    has_profile,
    iterate_leaves,
)
from jaxkern.pairwise.numerics.centering import compute_dithered_center
from jaxkern.pairwise.numerics.direct_summation import CompensatedDot, TermSum
from jaxkern.pairwise.numerics.error_bounds import (
    ErrorCurve,
    differentiate_curve,
    get_matmul_tolerance,
)
from jaxkern.pairwise.numerics.log_domain import LogScaledArray, trace_log_scaled
from jaxkern.pairwise.planning.metrics import (
    DirectSumMetric,
    DotFromDistance,
    DotProduct,
    MatmulMetric,
    MetricOperand,
    PairFunctionMetric,
    PairwiseMetric,
    SquaredDistance,
    UnrolledSumMetric,
    as_kernel_value,
)
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.pytrees import PytreeDataclass
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import PyTree

MetricOperands = tuple[MetricOperand, ...]


class Formula(PytreeDataclass):
    """The kernel as an elementwise function of the values of its metrics."""

    kernel: Kernel
    profiles: tuple[ProfileKernel | None, ...]
    """For each kernel leaf, the kernel whose profile applies to its metric, or None."""
    metric_indices: tuple[int, ...] = eqx.field(static=True)
    """For each kernel leaf, the index of its metric."""

    def __call__(self, *values: jax.Array) -> jax.Array:
        leaf_values = (
            values[index] if leaf is None else _apply_profile(leaf, values[index])
            for leaf, index in zip(self.profiles, self.metric_indices, strict=True)
        )
        return _combine_leaves(self.kernel, leaf_values).astype(values[0].dtype)

    def wrap_log_domain(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """Return `function`, which calls this formula, in the log domain if the kernel takes roots.

        The root of a value that has underflowed may itself be significant.
        """
        powers = [module for module in iterate_modules(self.kernel) if isinstance(module, Power)]
        if all(power.exponent.is_integer() for power in powers):
            return function
        return lambda *arguments: trace_log_scaled(function)(*arguments).to_array()

    def is_plain_dot_product(self) -> bool:
        """Return whether the kernel is x . y itself, whose error is always within the bound."""
        kernel = self.kernel
        while isinstance(kernel, Mapped):
            kernel = kernel.kernel
        return has_profile(kernel) and type(kernel).profile is Linear.profile


class EvaluationPlan(NamedTuple):
    """All that is needed to compute any tile. `rows` and `columns` have one operand per metric."""

    formula: Formula
    metrics: tuple[PairwiseMetric, ...]
    rows: MetricOperands
    columns: MetricOperands

    def compute_tile(self, rows: MetricOperands, columns: MetricOperands) -> jax.Array:
        """Return the kernel's values between slices of `self.rows` and `self.columns`."""
        return self.formula.wrap_log_domain(self._evaluate_formula)(rows, columns)

    def compute_log_scaled_tile(
        self, rows: MetricOperands, columns: MetricOperands
    ) -> LogScaledArray:
        """Return `compute_tile` in a form that does not underflow."""
        return trace_log_scaled(self._evaluate_formula)(rows, columns)

    def compute_metric_tiles(
        self, rows: MetricOperands, columns: MetricOperands
    ) -> list[jax.Array]:
        """Return each metric between slices of `self.rows` and `self.columns`."""
        tiles: list[jax.Array] = []
        for metric, x, y in zip(self.metrics, rows, columns, strict=True):
            tiles.append(metric.compute_tile(x, y, tiles))
        return tiles

    def compute_paired(self) -> jax.Array:
        """Return the kernel's value for row i and column i, for each i."""

        def evaluate_pairs() -> jax.Array:
            operands = zip(self.metrics, self.rows, self.columns, strict=True)
            return self.formula(*(m.compute_paired(x.points, y.points) for m, x, y in operands))

        return self.formula.wrap_log_domain(evaluate_pairs)()

    def compute_self_pairs(self, operands: MetricOperands) -> list[jax.Array]:
        """Return each metric between each point and itself."""
        return [m.compute_self_pairs(x) for m, x in zip(self.metrics, operands, strict=True)]

    def _evaluate_formula(self, rows: MetricOperands, columns: MetricOperands) -> jax.Array:
        return self.formula(*self.compute_metric_tiles(rows, columns))


def build_plan(
    problem: GramProblem, device_profile: DeviceProfile, *, relative: bool = False
) -> EvaluationPlan:
    """Return the plan, with error control unless the problem's precision is "fast".

    With `relative`, the logarithms of the entries are accurate, however small the entries are.
    """
    plan = build_unchecked_plan(problem, device_profile)
    create_curves = _create_log_curves if relative else create_value_curves
    return attach_recompute_intervals(plan, problem, device_profile, create_curves)


def attach_recompute_intervals(
    plan: EvaluationPlan,
    problem: GramProblem,
    device_profile: DeviceProfile,
    create_curves: Callable[[EvaluationPlan, int, float], Sequence[ErrorCurve]],
) -> EvaluationPlan:
    """Return the plan with error control for each `MatmulMetric`.

    `create_curves(plan, metric_index, tolerance)` returns the functions that must stay accurate.
    """
    constant = lax.stop_gradient(plan)
    metrics = {i: m for i, m in enumerate(constant.metrics) if isinstance(m, MatmulMetric)}
    if problem.precision == "fast" or not metrics or plan.formula.is_plain_dot_product():
        return plan
    tolerance = get_matmul_tolerance(problem.dtype) / len(metrics)
    rows = list(plan.rows)
    for index, metric in metrics.items():
        curves = list(map(differentiate_curve, create_curves(constant, index, tolerance)))
        x, y = constant.rows[index], constant.columns[index]
        floor = device_profile.norm_floor * jnp.maximum(x.norms.max(), y.norms.max())
        x, error = x._replace(norms=x.norms + floor), metric.estimate_relative_error(x)
        interval = metric.compute_recompute_interval(curves, x, y, error)
        rows[index] = rows[index]._replace(recompute_interval=interval)
    return plan._replace(rows=tuple(rows))


def build_unchecked_plan(
    problem: GramProblem, device_profile: DeviceProfile, columns: PreparedPoints | None = None
) -> EvaluationPlan:
    """Return the plan without error control. `columns` replaces the problem's column points."""
    cast = dataclasses.replace(problem, kernel=cast_float_leaves(problem.kernel, problem.dtype))
    formula, metrics, select_points = decompose_kernel(cast, device_profile)

    def create_operands(prepared: PreparedPoints) -> MetricOperands:
        pairs = zip(metrics, select_points(prepared), strict=True)
        return tuple(metric.create_operand(points) for metric, points in pairs)

    rows = create_operands(problem.x)
    columns = problem.y if columns is None else columns
    return EvaluationPlan(
        formula, metrics, rows, rows if columns is None else create_operands(columns)
    )


def decompose_kernel(
    problem: GramProblem, device_profile: DeviceProfile
) -> tuple[Formula, tuple[PairwiseMetric, ...], Callable[[PreparedPoints], list[PyTree]]]:
    """Return the formula, the metrics, and a function that selects each metric's points.

    The kernel must have the problem's dtype. A concrete problem is processed in NumPy.
    """
    leaves = enumerate(iterate_leaves(problem.kernel))
    specs = [_build_metric_spec(leaf, index, problem) for index, leaf in leaves]
    # Dot products come last, so that they can be derived from a distance.
    distinct = {s.key: s for s in sorted(specs, key=lambda s: s.term is DotProductKernel.term)}
    keys = list(distinct)
    metrics = tuple(_create_metric(s, keys, problem, device_profile) for s in distinct.values())
    profiles = tuple(spec.kernel if has_profile(spec.kernel) else None for spec in specs)
    formula = Formula(problem.kernel, profiles, tuple(keys.index(spec.key) for spec in specs))

    def select_points(prepared: PreparedPoints) -> list[PyTree]:
        return [spec.select_points(prepared, problem.dtype) for spec in distinct.values()]

    return formula, metrics, select_points


@dataclasses.dataclass
class _MetricSpec:
    """The metric that one kernel leaf needs. Leaves with equal keys share it."""

    kernel: Kernel
    source: str
    owner: Hashable
    """The leaf's index if it cannot share a metric, and otherwise the paths of its scalings."""
    term: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] | None = None
    """The `ProfileKernel.term` to sum, or None to call `kernel.pair`."""
    component_count: int = 0
    weights: jax.Array | None = None

    @property
    def key(self) -> Hashable:
        return self.term, self.source, self.owner

    def select_points(self, prepared: PreparedPoints, dtype: np.dtype) -> PyTree:
        """Return the metric's input. For a sum, it is `component_count` matrices."""
        points = prepared[self.source]
        if self.term is None:
            return points if points.cast_residuals else points.values
        xp = get_array_namespace(points)
        matrices = [xp.asarray(a.reshape(points.size, -1), dtype) for a in points.components]
        missing = range(self.component_count - len(matrices))
        return matrices + [xp.zeros_like(matrices[0]) for _ in missing]


def _build_metric_spec(leaf: KernelLeaf, leaf_index: int, problem: GramProblem) -> _MetricSpec:
    kernel, x, y = leaf.kernel, problem.x[leaf.source], problem.columns[leaf.source]
    if not has_profile(kernel):
        return _MetricSpec(kernel, leaf.source, owner=leaf_index)
    feature_count = math.prod(x.values.shape[1:])
    # Equinox wraps a bound method in a module, which takes longer than this method does.
    kernel, weights = type(kernel).split_weights(kernel, feature_count)
    owner = tuple(step.node_path for step in leaf.scalings) if weights is None else leaf_index
    for feature_scales in leaf.feature_scales:
        xp = get_array_namespace(feature_scales)
        scales = xp.broadcast_to(feature_scales.scales, (feature_count,))
        weights = xp.abs(scales) ** (kernel.term_degree or 0) * (1 if weights is None else weights)
    component_count = max(len(x.components), len(y.components))
    return _MetricSpec(kernel, leaf.source, owner, kernel.term, component_count, weights)


def _create_metric(
    spec: _MetricSpec, keys: list[Hashable], problem: GramProblem, device_profile: DeviceProfile
) -> PairwiseMetric:
    if spec.term is None:
        return PairFunctionMetric(
            spec.kernel, problem.dtype, problem.swaps_arguments, device_profile
        )
    matmul_fields = spec.weights, device_profile, problem.precision
    if spec.term is DotProductKernel.term:
        distance_key = dataclasses.replace(spec, term=DistanceKernel.term).key
        if distance_key in keys:
            return DotFromDistance(CompensatedDot(), *matmul_fields, keys.index(distance_key))
        return DotProduct(CompensatedDot(), *matmul_fields)
    x = spec.select_points(problem.x, problem.dtype)[0]
    is_distance = spec.term is DistanceKernel.term
    is_narrow = x.shape[1] <= device_profile.max_direct_features
    if is_distance and not is_narrow:
        center = compute_dithered_center(x, spec.weights)
        return SquaredDistance(TermSum(spec.term), *matmul_fields, center)
    # On a CPU, XLA does not fuse unrolled terms other than a distance into one loop.
    is_unrolled = is_narrow and (is_distance or device_profile.is_bandwidth_bound)
    return (UnrolledSumMetric if is_unrolled else DirectSumMetric)(TermSum(spec.term), spec.weights)


def _apply_profile(kernel: ProfileKernel, values: jax.Array) -> jax.Array:
    """Apply the profile, which may be written for a scalar, to each element."""
    if jnp.ndim(values):
        return jax.vmap(lambda row: _apply_profile(kernel, row))(values)
    return as_kernel_value(kernel, kernel.profile(values), values.dtype)


def _combine_leaves(kernel: Kernel, leaf_values: Iterator[jax.Array]) -> jax.Array:
    if isinstance(kernel, Combination):
        return kernel.combine_values(*(_combine_leaves(part, leaf_values) for part in kernel.parts))
    if isinstance(kernel, Mapped):
        return _combine_leaves(kernel.kernel, leaf_values)
    return next(leaf_values)


def restrict_to_metric(plan: EvaluationPlan, index: int) -> Callable[[jax.Array], jax.Array]:
    """Return the kernel as a function of metric `index`. Others are at their self-pair maxima."""
    formula = plan.formula.wrap_log_domain(plan.formula)
    rows, columns = plan.compute_self_pairs(plan.rows), plan.compute_self_pairs(plan.columns)
    fixed = [jnp.maximum(x.max(), y.max()) for x, y in zip(rows, columns, strict=True)]
    return lambda values: formula(*fixed[:index], values, *fixed[index + 1 :])


def create_value_curves(plan: EvaluationPlan, index: int, tolerance: float) -> Sequence[ErrorCurve]:
    """Return `restrict_to_metric`, with a `tolerance` relative to the largest k(x, x)."""
    formula, function = plan.formula.wrap_log_domain(plan.formula), restrict_to_metric(plan, index)
    self_pairs = [plan.compute_self_pairs(operands) for operands in (plan.rows, plan.columns)]
    scale = jnp.maximum(*(jnp.abs(formula(*values)).max() for values in self_pairs))

    def evaluate_curve(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs = function(values)
        return outputs, tolerance * jnp.maximum(scale, jnp.abs(outputs))

    return [evaluate_curve]


def _create_log_curves(plan: EvaluationPlan, index: int, tolerance: float) -> Sequence[ErrorCurve]:
    """Return the logarithm of each leaf that uses metric `index`, since any may dominate."""

    def evaluate_curve(leaf: ProfileKernel, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs = trace_log_scaled(lambda values: _apply_profile(leaf, values))(values)
        logs = outputs.compute_log_magnitude()
        return logs, tolerance * jnp.maximum(1, jnp.abs(logs))

    leaves = zip(plan.formula.profiles, plan.formula.metric_indices, strict=True)
    return [
        functools.partial(evaluate_curve, leaf)
        for leaf, i in leaves
        if leaf is not None and i == index
    ]
