"""The standard form of a quadratic program, and the types that its solvers exchange.

Each row of a symmetric matrix K has one variable in each of one or more parts. With b the sum of
the parts z_k, the problem is

    minimize  b' K b / 2 + sum(linear * z)  subject to  lower <= z <= upper,

where either all variables together, or the variables of each part, have a fixed sum.
"""

from typing import NamedTuple

import numpy as np

from jaxkern.support.convergence import ConvergenceInfo
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array, Scalar

BOUND_EPS_MULTIPLE = 64
"""Rounding errors can leave a variable this multiple of eps away from its bound."""


class QPProblem(NamedTuple):
    """One problem in standard form. In a batch, every field has an additional leading axis."""

    row_indices: Array
    """(n,): the row of K that each variable belongs to."""
    row_count: Array
    """How many of the n rows are in use. The variables of the other rows have zero bounds."""
    linear: Array
    """(parts, n), as are the bounds."""
    lower: Array
    upper: Array
    totals: Array
    """(1,) for one equality constraint, or (parts,) for one in each part."""

    @property
    def equality_count(self) -> int:
        """The number of equality constraints."""
        return self.totals.shape[-1]

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The lower and the upper bounds."""
        return self.lower, self.upper

    @property
    def has_finite_bounds(self) -> bool:
        """Whether no bound of a concrete problem is infinite, so that it cannot be unbounded."""
        return all(np.isfinite(np.asarray(bound)).all() for bound in self.bounds)

    def take_rows(self, rows: np.ndarray) -> "QPProblem":
        """Return the variables of some rows of a single, concrete problem, with the same totals."""
        arrays = self.row_indices, self.linear, *self.bounds
        row_indices, linear, lower, upper = (array.take(rows, -1) for array in arrays)
        return QPProblem(row_indices, np.array(len(rows)), linear, lower, upper, self.totals)

    def group_by_equality(self, array: Array) -> Array:
        """Reshape a (..., parts, n) array to one row for each equality constraint."""
        return array.reshape(*array.shape[:-2], self.equality_count, -1)


class QPStart(NamedTuple):
    """The initial point of a solve."""

    values: Array
    """(parts, n): a feasible point."""
    checkpoint_vector: Array
    """(n,): any vector whose product with K is known. Entries that match `values` save work."""
    checkpoint_product: Array


class Subproblem(NamedTuple):
    """A problem in the change of its variables. Each row of the change must sum to zero."""

    gradient: Array
    lower: Array
    upper: Array


class QPIterate(NamedTuple):
    """The final point of a solver."""

    values: Array
    product: Array
    """K times the sum of the parts, recomputed from `values`."""
    max_diagonal: Array
    """The largest magnitude among the diagonal entries that the solver has read."""
    iterations: Array


@register_pickling
class QPSolution(NamedTuple):
    """The result of `solve_qp`. Every quantity is computed from a recomputed gradient at `x`.

    Attributes
    ----------
    x : array of shape (n,) or (parts, n)
        The final point.
    product : array of shape (n,)
        K times the sum of the parts of `x`.
    gradient : array of the shape of `x`
        The gradient of the objective.
    multiplier : array of the shape of `total`
        For each equality, gradient / coefficient of the variables that are strictly within their
        bounds. If there are none, it is the midpoint of its feasible interval.
    objective : scalar array
        The value of the objective.
    duality_gap : scalar array
        An upper bound on `objective` minus its minimum. Infinite bounds are excluded from it.
    noise : scalar array
        An estimate of the rounding error in `gradient`. No smaller KKT gap can be verified.
    record : ConvergenceInfo
        Its residual is the KKT gap.
    """

    x: Array
    product: Array
    gradient: Array
    multiplier: Array
    objective: Array
    duality_gap: Array
    noise: Array
    record: ConvergenceInfo

    @property
    def kkt_gap(self) -> Array:
        """The largest violation of the KKT conditions by a pair of variables, as in LIBSVM."""
        return self.record.residual

    @property
    def converged(self) -> Array:
        """Whether both `kkt_gap` and `noise` are within the tolerance."""
        return self.record.converged

    @property
    def iterations(self) -> Array:
        """The number of two-variable steps, or of gradient steps."""
        return self.record.iterations


def is_feasible(problem: QPProblem) -> Array:
    """Return whether each equality can be satisfied within the bounds, up to rounding errors."""
    lower, upper = map(problem.group_by_equality, problem.bounds)
    slack = 8 * np.finfo(lower.dtype).eps * abs(problem.totals)
    is_ordered = ((lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all(-1)
    with np.errstate(invalid="ignore"):
        min_sum, max_sum = lower.sum(-1), upper.sum(-1)
    return is_ordered & (min_sum <= problem.totals + slack) & (max_sum >= problem.totals - slack)


def find_feasible_start(problem: QPProblem, guess: Scalar = 0) -> QPStart:
    """Return a feasible start that changes few entries of `guess`, to preserve its sparsity."""
    xp = get_array_namespace(problem, guess)
    lower, upper = map(problem.group_by_equality, problem.bounds)
    # NumPy would promote a Python scalar to 64 bits, and the error estimates follow the dtype.
    guess = xp.asarray(guess, lower.dtype)
    values = problem.group_by_equality(xp.clip(guess, problem.lower, problem.upper))
    eps = np.finfo(values.dtype).eps
    if xp is np and not (values.any() or problem.totals.any()):
        return _create_start(problem, values)
    # A rescaled guess matches its bounds only up to rounding errors.
    for bound in (lower, upper):
        is_near = abs(values - bound) <= BOUND_EPS_MULTIPLE * eps * abs(values)
        values = xp.where(is_near, bound, values)
    # The second pass corrects the rounding errors of the first pass's cumulative sum.
    for _ in range(2):
        deficit = problem.totals[..., None] - values.sum(-1, keepdims=True)
        # Correcting a deficit of the size of a rounding error would move a variable off its bound.
        rounding_error = eps * xp.abs(values).sum(-1, keepdims=True)
        deficit = xp.where(abs(deficit) > rounding_error, deficit, 0)
        if xp is np and not deficit.any():
            break
        bound = xp.where(deficit > 0, upper, lower)
        slack = xp.minimum(abs(bound - values), abs(deficit))
        change = xp.clip(abs(deficit) - (xp.cumsum(slack, -1) - slack), 0, slack)
        values = xp.where(change >= abs(bound - values), bound, values + xp.sign(deficit) * change)
    return _create_start(problem, values)


def apply_change(values: Array, change: Array, lower: Array, upper: Array) -> Array:
    """Return `values + change`, with results within rounding error of a bound set to that bound."""
    xp, result = get_array_namespace(values, change, lower, upper), values + change
    errors = [np.finfo(array.dtype).eps * abs(array) for array in (values, change)]
    slack = 2 * (errors[0] + errors[1]) * (change != 0)
    result = xp.where(result <= lower + slack, lower, result)
    return xp.where(result >= upper - slack, upper, result)


def _create_start(problem: QPProblem, values: Array) -> QPStart:
    values = values.reshape(problem.lower.shape)
    zeros = get_array_namespace(values).zeros_like(values[..., 0, :])
    return QPStart(values, checkpoint_vector=zeros, checkpoint_product=zeros)
