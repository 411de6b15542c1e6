"""Derivatives of a QP solution, from its optimality conditions instead of the solver's steps.

A variable on a bound follows that bound. The free variables change so that their gradients stay
equal within each equality, which is a linear system in their rows and columns of the matrix.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg

from jaxkern.linalg import LinearOperator
from jaxkern.solvers.qp import kkt, solver_selection, tuning
from jaxkern.solvers.qp.problem import QPProblem, QPSolution, QPStart
from jaxkern.solvers.qp.settings import QPSettings
from jaxkern.solvers.qp.sparse_matvec import IndexList, SparseMatvec, SparseVector
from jaxkern.support import tracers
from jaxkern.support.api_boundary import use_standard_promotion
from jaxkern.support.compilation import jit
from jaxkern.support.convergence import SolverStatus, select_status
from jaxkern.support.custom_derivatives import attach_tangent
from jaxkern.support.typing import Array, Scalar

_TOLERANCE_FACTOR = 1e-4
"""A differentiated solve reduces `tol` by this factor, to identify the free variables reliably."""
_MAX_CG_STEPS = 20_000
_MAX_RELATIVE_RESIDUAL = 1e-2
"""A linear solve with a larger residual returns NaN instead of an incorrect derivative."""

_Arguments = tuple[LinearOperator, QPProblem, QPStart, Scalar]
_Matvec = Callable[[jax.Array], jax.Array]


def solve_with_implicit_gradients(
    operator: LinearOperator, problem: QPProblem, start: QPStart, settings: QPSettings
) -> QPSolution:
    """Return the result of `run_qp_solver`, differentiable in `operator` and `problem`."""
    if not tracers.contains_tracer((operator, problem, start, settings.tol)):
        return solver_selection.run_qp_solver(operator, problem, start, settings)

    @jax.custom_jvp
    def solve_batch(arguments: _Arguments) -> QPSolution:
        operator, problem, start, tol = arguments
        options = dataclasses.replace(settings, tol=tol)
        solution = solver_selection.run_qp_solver(operator, problem, start, options)
        return jax.tree.map(jnp.asarray, solution)

    @solve_batch.defjvp
    @use_standard_promotion
    def differentiate_solution(
        primals: tuple[_Arguments], tangents: tuple[_Arguments]
    ) -> tuple[QPSolution, QPSolution]:
        [(operator, problem, start, tol)], [(operator_dot, problem_dot, _, _)] = primals, tangents
        solution = solve_batch((operator, problem, start, _TOLERANCE_FACTOR * tol))
        converged = (solution.kkt_gap <= tol) & (solution.noise <= tol)
        status = select_status(converged, SolverStatus.CONVERGED, solution.record.status)
        solution = solution._replace(record=dataclasses.replace(solution.record, status=status))
        linearized = functools.partial(_linearize_solution, solution)
        return solution, jax.jvp(linearized, (operator, problem), (operator_dot, problem_dot))[1]

    return solve_batch((operator, problem, start, settings.tol))


@jit
def _linearize_solution(
    solution: QPSolution, operator: LinearOperator, problem: QPProblem
) -> QPSolution:
    """Return `solution` as a function of `operator` and `problem` that is exact to first order."""
    solution, constant_operator, constant_problem = lax.stop_gradient((solution, operator, problem))
    x, rows = jnp.asarray(solution.x), problem.row_indices
    is_at_lower, is_at_upper = x <= constant_problem.lower, x >= constant_problem.upper
    is_free = ~is_at_lower & ~is_at_upper

    def multiply_batch(operator: LinearOperator, values: jax.Array) -> jax.Array:
        columns = jnp.arange(len(values))[:, None]
        vectors = jnp.zeros((operator.shape[1], len(values)), x.dtype)
        return (operator @ vectors.at[rows, columns].add(values.sum(1)))[rows, columns]

    values = jnp.where(is_at_lower, problem.lower, jnp.where(is_at_upper, problem.upper, x))
    deficits = problem.totals - problem.group_by_equality(values).sum(-1)
    values += _distribute_totals(problem, deficits, is_free)
    product = multiply_batch(operator, values)
    residual = _project_onto_null_space(problem, kkt.compute_gradient(problem, product), is_free)
    b = lax.stop_gradient(residual) - residual
    correction = _solve_reduced_system(constant_operator, constant_problem, is_free, b)
    values = attach_tangent(x, values + correction)
    product += multiply_batch(constant_operator, correction)
    product = attach_tangent(jnp.asarray(solution.product), product)
    return solution._replace(
        x=values,
        product=product,
        gradient=kkt.compute_gradient(problem, product),
        multiplier=kkt.compute_multipliers(problem, values, product),
        objective=kkt.compute_objective(problem, values, product),
    )


def _solve_reduced_system(
    operator: LinearOperator, problem: QPProblem, is_free: Array, b: jax.Array
) -> jax.Array:
    """Solve the system of `_multiply_reduced` for each problem of the batch."""
    accessor = operator.create_block_accessor(symmetric=True)
    matvec = tuning.create_sparse_matvec(accessor, problem.row_indices.shape[1], is_batched=False)

    def map_problems(function: Callable[[_Matvec, jax.Array], jax.Array], v: Array) -> jax.Array:
        def apply_function(arguments: tuple[QPProblem, jax.Array, jax.Array]) -> jax.Array:
            problem, is_free, vector = arguments
            rows = IndexList.from_mask(is_free.any(0))
            multiply = functools.partial(_multiply_reduced, matvec, problem, is_free, rows)
            return function(multiply, vector)

        return lax.map(apply_function, (problem, is_free, v))

    multiply = functools.partial(map_problems, lambda multiply, vector: multiply(vector))
    solve = functools.partial(map_problems, _solve_by_cg)
    return lax.custom_linear_solve(multiply, b, lambda _, b: solve(b), symmetric=True)


def _multiply_reduced(
    matvec: SparseMatvec, problem: QPProblem, is_free: jax.Array, rows: IndexList, v: jax.Array
) -> jax.Array:
    """Return (P K P + I - P) v, where P is the projection of `_project_onto_null_space`."""
    projected = _project_onto_null_space(problem, v, is_free)
    vector = SparseVector(rows.indices, projected.sum(0)[rows.indices], rows.length)
    product = matvec.multiply_rows(problem.row_indices, rows, vector)
    return _project_onto_null_space(problem, product, is_free) + (v - projected)


def _solve_by_cg(multiply: _Matvec, b: jax.Array) -> jax.Array:
    x, _ = cg(multiply, b, tol=float(jnp.finfo(b.dtype).eps) ** 0.7, maxiter=_MAX_CG_STEPS)
    residual = jnp.linalg.norm(multiply(x) - b)
    return jnp.where(residual <= _MAX_RELATIVE_RESIDUAL * jnp.linalg.norm(b), x, jnp.nan)


def _project_onto_null_space(problem: QPProblem, v: Array, is_free: Array) -> jax.Array:
    """Return the free entries of `v` minus their mean in each equality, and zero elsewhere."""
    v = jnp.where(is_free, v, 0)
    return v - _distribute_totals(problem, problem.group_by_equality(v).sum(-1), is_free)


def _distribute_totals(problem: QPProblem, totals: Array, is_free: Array) -> jax.Array:
    """Divide each equality's entry of `totals` equally among its free variables."""
    mask = problem.group_by_equality(is_free)
    means = totals / jnp.maximum(mask.sum(-1), 1).astype(totals.dtype)
    return jnp.where(mask, means[..., None], 0).reshape(is_free.shape)
