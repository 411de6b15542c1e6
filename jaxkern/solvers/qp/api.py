"""`solve_qp`: validation of a user's quadratic program, and its conversion to standard form."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.linalg import LinearOperator, ScaledOperator, as_symmetric_operator
from jaxkern.solvers.qp import scaling, smo
from jaxkern.solvers.qp.implicit_differentiation import solve_with_implicit_gradients
from jaxkern.solvers.qp.problem import QPProblem, QPSolution, find_feasible_start, is_feasible
from jaxkern.solvers.qp.settings import MethodName, QPSettings
from jaxkern.support import validation
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.convergence import SolverStatus
from jaxkern.support.float64_fallback import add_float64_fallback, check_resolved
from jaxkern.support.tracers import contains_tracer, convert_concrete_to_numpy, get_array_namespace
from jaxkern.support.typing import Array, ArrayLike, Scalar


@convert_explicit_axes
@add_float64_fallback("matrix")
def solve_qp(
    matrix: LinearOperator | ArrayLike,
    linear: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    *,
    coefficients: ArrayLike | None = None,
    total: ArrayLike = 0.0,
    start: ArrayLike | None = None,
    tol: Scalar = 1e-3,
    max_iter: int | None = None,
    method: MethodName = "auto",
    cache_size: float = 200,
    shrinking: bool = True,
    verbose: bool | None = None,
) -> QPSolution:
    """Minimize x' K x / 2 + linear . x, subject to lower <= x <= upper, coefficients . x = total.

    It works under `jit` and `vmap`, and is differentiable in K and in every term of the problem.

    Parameters
    ----------
    matrix : LinearOperator or array of shape (n, n)
        The symmetric matrix K. An operator must implement `create_block_accessor`, as
        `GramOperator` does. If K is not positive semi-definite, the solution satisfies the KKT
        conditions but may not be the global minimum.
    linear : float or array of shape (n,) or (parts, n)
        The linear term. If any argument has a `parts` axis, each row of K has one variable in each
        part, and K acts on the sum of the parts.
    lower, upper : float or array of shape (n,) or (parts, n)
        The bounds, which may be infinite.
    coefficients : array of shape (n,), optional
        The nonzero coefficients of the equality. The default is all ones. The KKT gap is measured
        in the gradient divided by them.
    total : float or array of shape (parts,), default=0.0
        The right-hand side of the equality. An array gives each of up to 16 parts its own equality.
    start : float or array of shape (n,) or (parts, n), optional
        An initial guess, which need not be feasible.
    tol : float, default=1e-3
        The KKT gap to reach. It is relative if the gradient's scale is below 1/4 or above 1e6.
    max_iter : int, optional
        The maximum number of steps. The default is 200,000 gradient steps, or 10 million
        two-variable steps but at least 100 for each variable.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        The algorithm. "auto" selects a form of decomposition by problem size and device.
    cache_size : float, default=200
        The memory for stored entries of K, in megabytes.
    shrinking : bool, default=True
        Whether decomposition skips the gradient updates of variables that stay on a bound.
    verbose : bool, optional
        Whether to show a progress bar. By default, a slow solve shows one on a terminal.

    Returns
    -------
    QPSolution
        The solution `x`, its optimality measures and its convergence `record`.

    Raises
    ------
    ValueError
        If the constraints are infeasible. If they are traced, `x` is NaN instead, and the status is
        `SolverStatus.INVALID_INPUT`.
    TypeError
        If `matrix` is an operator that provides only products.
    """
    settings = QPSettings(tol, max_iter, method, cache_size, shrinking, verbose)
    operator = as_symmetric_operator(matrix, "matrix", matrix_free=True)
    (size, _), dtype, start = operator.shape, operator.dtype, 0 if start is None else start
    inputs = {"linear": linear, "lower": lower, "upper": upper, "start": start, "total": total}
    arrays = {name: validation.as_array(value, name) for name, value in inputs.items()}
    arrays = {name: convert_concrete_to_numpy(array) for name, array in arrays.items()}
    totals = arrays.pop("total")
    shape = _get_variable_shape(arrays, totals, size)
    weights = _validate_coefficients(coefficients, size, dtype)
    validation.as_finite_arrays(dtype, linear=arrays["linear"], total=totals, start=arrays["start"])
    xp = get_array_namespace(arrays, totals, weights)
    terms = {name: xp.broadcast_to(array, shape) for name, array in arrays.items()}
    terms = {name: array.reshape(1, -1, size).astype(dtype) for name, array in terms.items()}

    # In the variables z = coefficients * x, the equality constrains an unweighted sum.
    z_at_lower, z_at_upper = terms["lower"] * weights, terms["upper"] * weights
    problem = QPProblem(
        row_indices=np.arange(size, dtype=np.int32)[None],
        row_count=np.array([size], np.int32),
        linear=terms["linear"] / weights,
        lower=xp.where(weights > 0, z_at_lower, z_at_upper),
        upper=xp.where(weights > 0, z_at_upper, z_at_lower),
        totals=totals.reshape(1, -1).astype(dtype),
    )
    is_valid = is_feasible(problem).all()
    validation.check_condition(is_valid, lambda: _describe_infeasibility(problem))
    unit = scaling.choose_unit(_estimate_gradient_scale(operator, problem, weights), dtype)
    if coefficients is not None:
        operator = ScaledOperator(operator, jnp.asarray(1 / weights))
    initial = find_feasible_start(problem, terms["start"] * weights)
    batch = scaling.solve_rescaled(
        solve_with_implicit_gradients, operator, problem, initial, settings, unit
    )
    check_resolved(batch.record.has_status(SolverStatus.CONVERGED, SolverStatus.MAX_ITER_REACHED))
    solution = jax.tree.map(lambda array: array[0], batch)

    xp = get_array_namespace(solution)
    # The division by a coefficient must not round a variable off its bound.
    x = xp.where(solution.x == z_at_lower[0], terms["lower"][0], solution.x / weights)
    x = xp.where(solution.x == z_at_upper[0], terms["upper"][0], x)
    solution = solution._replace(
        x=xp.where(is_valid, x, np.nan).reshape(shape),
        product=solution.product * weights,
        gradient=(solution.gradient * weights).reshape(shape),
        multiplier=solution.multiplier.reshape(totals.shape),
        record=solution.record.require_condition(is_valid),
    )
    return jax.tree.map(jnp.asarray, solution)


def _estimate_gradient_scale(operator: LinearOperator, problem: QPProblem, weights: Array) -> Array:
    """Return the typical difference between two entries of the gradient near the origin."""
    xp, can_move = get_array_namespace(problem), problem.lower < problem.upper
    deviations = problem.linear - scaling.compute_median(problem.linear, can_move)
    scale = scaling.compute_typical_magnitude(xp.where(can_move, deviations, 0))
    # A concrete linear term of this size makes it unnecessary to evaluate the matrix.
    if not contains_tracer(scale) and scale >= scaling.MIN_ABSOLUTE_SCALE:
        return scale
    magnitude = scaling.compute_typical_magnitude(find_feasible_start(problem).values / weights**2)
    variance = scaling.estimate_feature_variance(operator, np.arange(len(weights)))
    return get_array_namespace(scale, magnitude, variance).maximum(scale, magnitude * variance)


def _get_variable_shape(arrays: dict[str, Array], totals: Array, size: int) -> tuple[int, ...]:
    """Return the shape of x, or raise ValueError if the arguments do not broadcast to one."""
    shapes = {name: array.shape for name, array in arrays.items()}
    leading = ({shape[:-1] for shape in shapes.values()} | {totals.shape}) - {()}
    has_size = all(shape[-1:] in ((), (size,)) for shape in shapes.values())
    if not has_size or len(leading) > 1 or any(len(shape) > 1 for shape in leading):
        raise ValueError(
            f"matrix has {size} rows, so vectors must have shape ({size},) or (parts, {size}), and "
            f"total shape () or (parts,). Got the shapes {shapes | {'total': totals.shape}}."
        )
    if totals.size > smo.MAX_EQUALITIES:
        raise ValueError(f"total may have at most {smo.MAX_EQUALITIES} entries, got {totals.size}.")
    return (*next(iter(leading), ()), size)


def _validate_coefficients(coefficients: ArrayLike | None, size: int, dtype: np.dtype) -> Array:
    if coefficients is None:
        return np.ones(size, dtype)
    array = validation.as_array(coefficients, "coefficients")
    (array,) = convert_concrete_to_numpy(validation.as_finite_arrays(dtype, coefficients=array))
    if array.shape != (size,):
        raise ValueError(f"coefficients must have shape ({size},), got {array.shape}.")
    validation.check_condition(
        array != 0, lambda: f"coefficients must be nonzero, got 0 at index {np.argmin(array != 0)}."
    )
    return array


def _describe_infeasibility(problem: QPProblem) -> str:
    is_empty = ~(problem.lower <= problem.upper) | (problem.lower == np.inf)
    if is_empty.any():
        index = np.argwhere(is_empty)[0, -1]
        return f"lower must not exceed upper, and neither may be NaN. This fails at index {index}."
    low, high = (problem.group_by_equality(bound).sum(-1)[0] for bound in problem.bounds)
    return (
        f"The constraints are infeasible: total is {problem.totals[0].tolist()}, but lower and "
        f"upper allow sums from {low.tolist()} to {high.tolist()}."
    )
