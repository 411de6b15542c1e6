"""QP solvers whose subproblem contains all variables."""

import abc
import functools
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.solvers.qp import kkt, projected_gradient, smo
from jaxkern.solvers.qp.base import (
    MAX_SMO_STEPS,
    ConvergenceMonitor,
    QPInput,
    QPSolver,
    compute_inner_tolerance,
    compute_ray_scale,
)
from jaxkern.solvers.qp.problem import QPIterate, QPProblem, Subproblem, apply_change
from jaxkern.solvers.qp.projected_gradient import Momentum
from jaxkern.solvers.qp.sparse_matvec import IndexList, SparseVector
from jaxkern.support import convergence, xla_workarounds
from jaxkern.support.iterative_solver import apply_if
from jaxkern.support.typing import Array

_SUMMATION_SEGMENTS = 16
_DENSE_GRADIENT_STEPS, _MATRIX_FREE_GRADIENT_STEPS = 256, 32
"""The number of inner steps between two checks."""


class _State(NamedTuple):
    values: Array
    product: Array
    """K times the sum of the parts at the last check. It matches `values` once `done` is true."""
    momentum: Momentum | None
    monitor: ConvergenceMonitor
    max_diagonal: jax.Array
    iterations: jax.Array
    is_stalled: jax.Array
    """Whether the last subproblem took no step."""
    done: Array
    progress: Array


class FullProblemSolver(QPSolver[_State]):
    """Alternates a check of the recomputed gradient with a bounded run of an inner method."""

    stores_matrix: bool = eqx.field(static=True)
    has_momentum: ClassVar[bool] = False

    @abc.abstractmethod
    def solve_subproblem(
        self, problem: QPProblem, state: _State, matrix: jax.Array | None, tol: Array
    ) -> tuple[jax.Array, jax.Array, Momentum | None]:
        """Return the change of the variables, the step count and the momentum."""

    def init(self, qp_input: QPInput) -> _State:
        problem, start = qp_input
        shape, dtype = problem.group_by_equality(start.values).shape, start.values.dtype
        return _State(
            values=start.values,
            product=start.checkpoint_product,
            momentum=Momentum.create_initial(shape, dtype) if self.has_momentum else None,
            monitor=ConvergenceMonitor.create_initial(dtype),
            max_diagonal=jnp.zeros((), dtype),
            iterations=jnp.int32(0),
            is_stalled=jnp.bool(False),
            done=jnp.bool(False),
            progress=jnp.zeros((), dtype),
        )

    def step(self, qp_input: QPInput, state: _State, _workspace: None) -> tuple[_State, None]:
        (problem, _), accessor = qp_input, self.matvec.accessor
        rows = jnp.asarray(problem.row_indices)
        matrix = accessor.get_block(rows, rows) if self.stores_matrix else None
        diagonal = accessor.get_diagonal(rows) if matrix is None else jnp.diagonal(matrix)
        # The check of the second round usually ends the solve, so both rounds share `matrix`.
        return lax.while_loop(
            lambda carry: ~carry[0].done & (carry[1] < 2),
            lambda carry: (self._run_round(problem, carry[0], matrix), carry[1] + 1),
            (state._replace(max_diagonal=abs(diagonal).max()), jnp.int32(0)),
        )[0], None

    def finish(self, qp_input: QPInput, state: _State) -> QPIterate:
        return QPIterate(state.values, state.product, state.max_diagonal, state.iterations)

    def _run_round(self, problem: QPProblem, state: _State, matrix: jax.Array | None) -> _State:
        values, vector = state.values, state.values.sum(0)
        product: Array
        if matrix is None:
            rows = IndexList.from_prefix(problem.row_count, len(vector))
            sparse = SparseVector.from_dense(vector)
            product = self.matvec.multiply_rows(problem.row_indices, rows, sparse)
        elif vector.dtype == jnp.float64:
            product = self.matvec.accessor.multiply_block(matrix, jnp.asarray(vector))
        else:
            product = _multiply_interleaved(matrix, vector)
        if self.may_be_unbounded:
            scale = compute_ray_scale(problem, values, product)
            values, product = scale * values, scale * product
        interval = kkt.compute_feasible_gradients(problem, values, product).compute_interval()
        gap = interval.compute_gap()
        noise = kkt.estimate_rounding_error(values, product, interval, state.max_diagonal)
        monitor = state.monitor.record_check(gap, noise)
        must_terminate = state.is_stalled | (state.iterations >= self.max_iter)
        done = monitor.should_terminate(gap, noise, self.tol) | must_terminate
        progress = convergence.compute_progress_fraction(monitor.max_gap, gap, self.tol)

        def update_values(state: _State) -> _State:
            tol = compute_inner_tolerance(self.tol, noise)
            change, steps, momentum = self.solve_subproblem(problem, state, matrix, tol)
            updated = apply_change(values, change.reshape(values.shape), *problem.bounds)
            state = state._replace(values=updated, momentum=momentum, is_stalled=steps == 0)
            return state._replace(iterations=state.iterations + steps)

        state = state._replace(values=values, product=product, monitor=monitor)
        return apply_if(~done, update_values, state._replace(done=done, progress=progress))


class SingleBlockSolver(FullProblemSolver):
    """SMO on a problem that is small enough to be one working set. It needs `stores_matrix`."""

    smo_backend: smo.SMOBackend = eqx.field(static=True)
    compiler_options = xla_workarounds.NO_TREE_REDUCTIONS

    def solve_subproblem(
        self, problem: QPProblem, state: _State, matrix: jax.Array | None, tol: Array
    ) -> tuple[jax.Array, jax.Array, None]:
        assert matrix is not None
        subproblem, part_count = _build_subproblem(problem, state), len(state.values)
        matrix, backend = jnp.tile(matrix, (part_count, part_count)), self.smo_backend
        max_steps = jnp.minimum(self.max_iter - state.iterations, MAX_SMO_STEPS)
        return *smo.minimize_subproblem(subproblem, matrix, tol, 0, max_steps, backend), None


class ProjectedGradientSolver(FullProblemSolver):
    """Accelerated projected gradient, on a stored matrix or matrix-free."""

    has_momentum = True

    def solve_subproblem(
        self, problem: QPProblem, state: _State, matrix: jax.Array | None, tol: Array
    ) -> tuple[jax.Array, jax.Array, Momentum]:
        assert state.momentum is not None
        subproblem, (part_count, size) = _build_subproblem(problem, state), state.values.shape
        if matrix is None:
            # Shrinking: fix the variables that cannot be in a violating pair, and skip their rows.
            gradients = kkt.compute_feasible_gradients(problem, state.values, state.product)
            is_active = gradients.get_active_mask(gradients.compute_interval())
            is_active |= state.momentum.velocity != 0
            gradient, lower, upper = subproblem
            subproblem = Subproblem(gradient, *(jnp.where(is_active, b, 0) for b in (lower, upper)))
            rows = IndexList.from_mask(jnp.any(is_active.reshape(part_count, size), 0))

        def multiply_change(change: jax.Array) -> jax.Array:
            vector = change.reshape(part_count, size).sum(0)
            if matrix is None:
                sparse = SparseVector.from_dense(vector)
                product = self.matvec.multiply_rows(problem.row_indices, rows, sparse)
            else:
                product = self.matvec.accessor.multiply_block(matrix, vector)
            return jnp.tile(product, part_count).reshape(change.shape)

        round_steps = _MATRIX_FREE_GRADIENT_STEPS if matrix is None else _DENSE_GRADIENT_STEPS
        max_steps = jnp.minimum(self.max_iter - state.iterations, round_steps)
        return projected_gradient.minimize_subproblem(
            subproblem, multiply_change, state.momentum, jnp.asarray(tol), max_steps
        )


def _build_subproblem(problem: QPProblem, state: _State) -> Subproblem:
    bounds = problem.lower - state.values, problem.upper - state.values
    return Subproblem(*map(problem.group_by_equality, (state.product + problem.linear, *bounds)))


def _multiply_interleaved(matrix: jax.Array, vector: Array) -> jax.Array:
    """Return the product, adding distant terms first so that sorted signs cancel early."""
    terms = jnp.pad(matrix * vector, ((0, 0), (0, -len(vector) % _SUMMATION_SEGMENTS)))
    return functools.reduce(jnp.add, jnp.split(terms, _SUMMATION_SEGMENTS, 1)).sum(1)
