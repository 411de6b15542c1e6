"""The description of a Gram matrix's derivatives, and the evaluation plan for their tiles."""

import dataclasses
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.pairwise.derivatives.small_distance_approximation import approximate_near_zero
from jaxkern.pairwise.inputs.points import Points
from jaxkern.pairwise.inputs.preprocessing import prepare_points
from jaxkern.pairwise.numerics.error_bounds import ErrorCurve, detect_gradient_cancellation
from jaxkern.pairwise.planning import evaluation_plan
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan, MetricOperands
from jaxkern.pairwise.planning.metrics import SquaredDistance
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.typing import PyTree

_Elementwise = Callable[[jax.Array], jax.Array]

_SAMPLE_SIZE = 64
_MAX_SCALE_EXPONENT = 50


class DerivativeProblem(eqx.Module):
    """A Gram matrix, differentiated in its row points, its column points, or both."""

    problem: GramProblem
    x: Points
    y: Points
    anchors: Points
    """The points relative to which `problem` prepared its points."""
    orders: tuple[int, int] = eqx.field(static=True)
    """The order of the derivative, 0 or 1, in the row point and in the column point."""

    @property
    def point_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The axes that the row derivative and the column derivative add to an entry."""
        shape = self.x.values.shape[1:]
        return shape * self.orders[0], shape * self.orders[1]

    @property
    def axis_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape of a product, and the shape of its operand."""
        (row_count, column_count), (row_shape, column_shape) = self.problem.shape, self.point_shapes
        return (row_count, *row_shape), (column_count, *column_shape)

    def compute_tangent_scale(self) -> jax.Array | int:
        """Return a power of two near the points' extent, as the length of a Hessian's tangents.

        With unit tangents, an intermediate value would scale with the inverse cube of that extent.
        """
        if not all(self.orders):
            return 1
        sample = lax.stop_gradient(self.x.values[:_SAMPLE_SIZE])
        extent = abs(sample - lax.stop_gradient(self.y.values[-1])).mean()
        exponent = jnp.clip(jnp.frexp(extent)[1], -_MAX_SCALE_EXPONENT, _MAX_SCALE_EXPONENT)
        return jnp.ldexp(jnp.ones_like(extent), exponent)

    def transpose(self) -> "DerivativeProblem":
        """Return the problem with rows and columns exchanged."""
        problem, orders = self.problem.transpose(), self.orders[::-1]
        return DerivativeProblem(problem, self.y, self.x, self.anchors, orders)

    def prepare_operands(self, points: Points, profile: DeviceProfile) -> MetricOperands:
        """Return the plan's metric operands for `points`, as a differentiable function of them."""
        problem = self.problem
        prepared = prepare_points(problem.kernel, points, self.anchors, problem.jaxpr_hash)
        return evaluation_plan.build_unchecked_plan(problem, profile, prepared).columns

    def build_plan(self, profile: DeviceProfile) -> EvaluationPlan:
        """Return a plan whose derivatives of this order satisfy the error bound."""
        problem, order = self.problem, sum(self.orders)
        plan = evaluation_plan.build_unchecked_plan(problem, profile)
        kernels = (approximate_near_zero(k, problem.dtype, order) for k in plan.formula.profiles)
        plan = plan._replace(formula=dataclasses.replace(plan.formula, profiles=tuple(kernels)))

        def create_curves(plan: EvaluationPlan, index: int, rtol: float) -> Sequence[ErrorCurve]:
            first = _differentiate_along_metric(plan, index)
            second = lambda values: jax.jvp(first, (values,), (values,))[1]  # noqa: E731
            curves = [_create_tolerance_curve(f, rtol) for f in [first, second][:order]]
            # With a single metric, the kernel's value is not a factor of its derivatives.
            if len(plan.metrics) > 1:
                return [*evaluation_plan.create_value_curves(plan, index, rtol), *curves]
            return curves

        plan = evaluation_plan.attach_recompute_intervals(plan, problem, profile, create_curves)
        return _mark_cancellation_rows(plan)


def get_differentiable_arrays(operands: MetricOperands) -> PyTree:
    """Return the arrays of `operands` that are differentiable functions of the points."""
    arrays = [(operand.points, operand.norms) for operand in operands]
    return eqx.filter(arrays, eqx.is_inexact_array)


def replace_differentiable_arrays(operands: MetricOperands, arrays: PyTree) -> MetricOperands:
    """Return `operands` with `arrays` as the result of `get_differentiable_arrays`."""
    return tuple(
        operand._replace(points=eqx.combine(points, operand.points), norms=norms)
        for operand, (points, norms) in zip(operands, arrays, strict=True)
    )


def _differentiate_along_metric(plan: EvaluationPlan, index: int) -> _Elementwise:
    function = evaluation_plan.restrict_to_metric(plan, index)
    return lambda values: jax.jvp(function, (values,), (jnp.ones_like(values),))[1]


def _create_tolerance_curve(function: _Elementwise, rtol: float) -> ErrorCurve:
    def evaluate_curve(metric_values: jax.Array) -> tuple[jax.Array, jax.Array]:
        values = function(metric_values)
        return values, jnp.full_like(values, rtol * abs(values).max())

    return evaluate_curve


def _mark_cancellation_rows(plan: EvaluationPlan) -> EvaluationPlan:
    """Mark the rows so far from the center that the gradient x sum(c) - sum(c y) cancels."""
    constant, operands = lax.stop_gradient(plan), list(plan.rows)
    for index, (metric, rows) in enumerate(zip(constant.metrics, constant.rows, strict=True)):
        if isinstance(metric, SquaredDistance) and rows.recompute_interval:
            gradient = _differentiate_along_metric(constant, index)
            mask = detect_gradient_cancellation(gradient, rows.norms, constant.columns[index].norms)
            interval = rows.recompute_interval._replace(has_gradient_cancellation=mask)
            operands[index] = operands[index]._replace(recompute_interval=interval)
    return plan._replace(rows=tuple(operands))
