"""The Karush-Kuhn-Tucker (KKT) optimality conditions of one problem or of a batch.

The functions compute in JAX inside a solver's loop, and in NumPy for a concrete final point.
Throughout, `product` is K times the sum of the parts of `values`.
"""

from typing import NamedTuple, Self

import numpy as np

from jaxkern.solvers.qp.problem import BOUND_EPS_MULTIPLE, QPIterate, QPProblem, QPSolution
from jaxkern.support.convergence import ConvergenceInfo, classify_failure
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array, Scalar

ROUNDING_MARGIN = 64
"""A KKT gap within this multiple of the gradient's rounding error may be caused by that error."""
_VARIABLE_AXES = (-2, -1)


class MultiplierInterval(NamedTuple):
    """The minimum of `gradient_up` and the maximum of `gradient_low`, of shape (equalities, 1)."""

    low: Array
    high: Array

    def compute_gap(self) -> Array:
        """Return the KKT gap: the largest `high - low` of any equality, or 0."""
        return get_array_namespace(self).maximum((self.high - self.low).max(_VARIABLE_AXES), 0)

    def compute_midpoint(self) -> Array:
        """Return the midpoints, or the finite end where there is only one."""
        xp, has_low, has_high = get_array_namespace(self), self.low < np.inf, self.high > -np.inf
        total = xp.where(has_low, self.low, 0) + xp.where(has_high, self.high, 0)
        return xp.where(has_low & has_high, total / 2, total)


class FeasibleGradients(NamedTuple):
    """The gradient on LIBSVM's index sets I_up and I_low, with one row for each equality.

    At the optimum, no entry of `gradient_up` is less than an entry of `gradient_low` in its row.
    """

    gradient_up: Array
    """The gradient of the variables that can increase, and inf for the others."""
    gradient_low: Array
    """The gradient of the variables that can decrease, and -inf for the others."""

    @classmethod
    def from_gradient(
        cls, gradient: Array, can_increase: Array, can_decrease: Array, equalities: int
    ) -> Self:
        """Mask a (..., parts, n) gradient with the two index sets."""
        xp = get_array_namespace(gradient, can_increase, can_decrease)
        up = xp.where(can_increase, gradient, np.inf)
        low = xp.where(can_decrease, gradient, -np.inf)
        return cls(*(array.reshape(*array.shape[:-2], equalities, -1) for array in (up, low)))

    def compute_interval(self) -> MultiplierInterval:
        """Return the extremes of each row."""
        up, low = self.gradient_up, self.gradient_low
        return MultiplierInterval(up.min(-1, keepdims=True), low.max(-1, keepdims=True))

    def compute_violations(self, interval: MultiplierInterval) -> Array:
        """Return the KKT violations for an increase and for a decrease, stacked on a new axis."""
        xp, midpoint = get_array_namespace(self), interval.compute_midpoint()
        return xp.stack([midpoint - self.gradient_up, self.gradient_low - midpoint])

    def get_active_mask(self, interval: MultiplierInterval) -> Array:
        """Return which variables can belong to a violating pair. Shrinking retains these."""
        return (self.gradient_up <= interval.high) | (self.gradient_low >= interval.low)


def compute_gradient(problem: QPProblem, product: Array) -> Array:
    """Return the gradient of the objective."""
    return product[..., None, :] + problem.linear


def compute_feasible_gradients(
    problem: QPProblem, values: Array, product: Array
) -> FeasibleGradients:
    """Return the gradients of all variables, masked by the directions in which they can move."""
    gradient = compute_gradient(problem, product)
    masks = values < problem.upper, values > problem.lower
    return FeasibleGradients.from_gradient(gradient, *masks, problem.equality_count)


def compute_multipliers(problem: QPProblem, values: Array, product: Array) -> Array:
    """Return the mean gradient of each equality's free variables, or its interval's midpoint."""
    xp, eps = get_array_namespace(problem, values, product), np.finfo(values.dtype).eps
    # Without the slack, a variable within rounding error of its bound could set the result alone.
    slack = BOUND_EPS_MULTIPLE * eps * xp.abs(values).max(_VARIABLE_AXES, keepdims=True)
    can_increase, can_decrease = values < problem.upper - slack, values > problem.lower + slack
    gradient = compute_gradient(problem, product)
    gradients = FeasibleGradients.from_gradient(
        gradient, can_increase, can_decrease, problem.equality_count
    )
    midpoint = gradients.compute_interval().compute_midpoint()
    is_free = problem.group_by_equality(can_increase & can_decrease)
    excess = xp.where(is_free, problem.group_by_equality(gradient) - midpoint, 0)
    return midpoint[..., 0] + excess.sum(-1) / xp.maximum(is_free.sum(-1), 1).astype(values.dtype)


def compute_objective(problem: QPProblem, values: Array, product: Array) -> Array:
    """Return the value of the objective."""
    return (values * compute_gradient(problem, product / 2)).sum(_VARIABLE_AXES)


def estimate_rounding_error(
    values: Array, product: Array, interval: MultiplierInterval, max_entry: Array
) -> Array:
    """Return the typical rounding error of a gradient, for matrix entries up to `max_entry`."""
    entry_error = ((values.sum(-2) * max_entry[..., None]) ** 2).sum(-1) ** 0.5
    xp = get_array_namespace(product, interval)
    sum_error = xp.abs(product).max(-1) + xp.abs(interval.compute_midpoint()).max(_VARIABLE_AXES)
    return np.finfo(values.dtype).eps * (entry_error + sum_error)


def build_solution(problem: QPProblem, last: QPIterate, tol: Scalar, max_iter: Array) -> QPSolution:
    """Evaluate the optimality conditions and the status at a solver's final point."""
    xp, values, product = get_array_namespace(problem, last), last.values, last.product
    interval = compute_feasible_gradients(problem, values, product).compute_interval()
    gap, gradient = interval.compute_gap(), compute_gradient(problem, product)
    noise = estimate_rounding_error(values, product, interval, last.max_diagonal)
    multiplier = compute_multipliers(problem, values, product)
    reduced_gradient = gradient - multiplier[..., None]
    optimal_bound = xp.where(reduced_gradient > 0, problem.lower, problem.upper)
    distance = values - xp.where(xp.isinf(optimal_bound), 0, optimal_bound)
    # More iterations cannot reduce a gap that is near the rounding error.
    failure = classify_failure((last.iterations >= max_iter) & (gap > ROUNDING_MARGIN * noise))
    converged = (gap <= tol) & (noise <= tol)
    return QPSolution(
        x=values,
        product=product,
        gradient=gradient,
        multiplier=multiplier,
        objective=compute_objective(problem, values, product),
        duality_gap=abs(reduced_gradient * distance).sum(_VARIABLE_AXES),
        noise=noise,
        record=ConvergenceInfo.from_flags(converged, last.iterations, gap, failure),
    )
