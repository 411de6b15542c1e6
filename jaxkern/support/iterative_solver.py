"""The drivers of solvers that iterate until convergence.

A traced call runs as one loop. A concrete call runs in compiled chunks, between which the host
handles Ctrl-C and updates a progress bar. `solver_batch` has the driver for many problems.
"""

import abc
import functools
import time
from collections.abc import Callable
from typing import ClassVar, Generic, Protocol, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm import tqdm

from jaxkern.support import memory, meshes, sharding
from jaxkern.support.compilation import CompiledFunction, jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.progress import create_progress_bar
from jaxkern.support.tracers import is_eager, is_top_level
from jaxkern.support.typing import Array, PyTree, Result, Tree

_CHUNK_SECONDS = 0.5
_MAX_CHUNK_GROWTH = 4
MAX_STEPS = 2**31 - 1


class SolverState(Protocol):
    """The fields or properties that the drivers read from a solver's state, which is a pytree."""

    @property
    def done(self) -> Array:
        """Whether the solver has terminated, as a boolean scalar."""

    @property
    def progress(self) -> Array:
        """The estimated fraction of the work that is complete, for the progress bar."""


Problem = TypeVar("Problem")
State = TypeVar("State", bound=SolverState)


class Solver(eqx.Module, Generic[Problem, State, Result]):
    """An iterative method. Its fields hold the data that all problems of a batch share."""

    # Equinox wraps each bound method in a module, which costs about 50 microseconds a call.
    __getattribute__ = object.__getattribute__

    first_chunk_steps: ClassVar[int] = 8
    """The number of steps in the first chunk. Later chunks are sized by elapsed time."""
    compiler_options: ClassVar[tuple[tuple[str, str], ...]] = ()
    """XLA options. They apply only to concrete calls, because a nested `jit` rejects them."""

    @abc.abstractmethod
    def init(self, problem: Problem) -> State:
        """Return the state before the first step."""

    @abc.abstractmethod
    def step(self, problem: Problem, state: State, workspace: PyTree) -> tuple[State, PyTree]:
        """Return the state and the workspace after a bounded amount of work."""

    @abc.abstractmethod
    def finish(self, problem: Problem, state: State) -> Result:
        """Return the result for the final state."""

    def create_workspace(self) -> PyTree:
        """Return large scratch arrays, which a worker reuses for all of its problems."""
        return None


def apply_if(condition: Array, update: Callable[[Tree], Tree], value: Tree) -> Tree:
    """Return `update(value)` if `condition` is true, and otherwise `value`.

    Unlike `lax.cond`, this copies nothing, and under `vmap` it is skipped if no element needs it.
    """
    start: tuple[Array | np.bool_, Tree] = condition, value
    return lax.while_loop(lambda s: s[0], lambda s: (np.False_, update(s[1])), start)[1]


def run_solver(
    solver: Solver[Problem, State, Result],
    problem: Problem,
    device: jax.Device,
    description: str,
    verbose: bool | None,
) -> Result:
    """Solve a single problem. The result holds JAX arrays."""
    if not is_eager((solver, problem)):
        return run_solver_traced(solver, problem)
    run_chunk, steps = _compile_chunk(solver.compiler_options), solver.first_chunk_steps
    with jax.default_device(device), create_progress_bar(1, description, verbose) as bar:
        state, workspace = _initialize_state(solver, problem), allocate_workspace(solver)
        while True:
            start_time = time.perf_counter()
            state, workspace, result = run_chunk(solver, problem, state, workspace, np.int32(steps))
            if _report_progress(state, bar):
                return jax.tree.map(_gather_on_device, result)
            steps = resize_chunk(steps, time.perf_counter() - start_time)


def prefetch_solver(solver: Solver, problem: PyTree) -> None:
    """Start to compile the loop of an eager `run_solver`, for a solver without a workspace.

    `problem` may hold a `jax.ShapeDtypeStruct` for each array that is yet to be computed.
    """
    if is_top_level():
        state = _initialize_state.eval_shape(solver, problem)
        _compile_chunk(solver.compiler_options).prefetch_program(
            solver, problem, state, None, np.int32(0)
        )


def run_solver_stepwise(
    solver: Solver[Problem, State, Result], problem: Problem, description: str, verbose: bool | None
) -> Result:
    """Solve a single problem with a solver whose methods call compiled functions themselves.

    A concrete call compiles no loop, so its steps share their executables with other callers.
    """
    if not is_eager((solver, problem)):
        return run_solver_traced(solver, problem)
    with create_progress_bar(1, description, verbose) as bar:
        state, workspace = solver.init(problem), allocate_workspace(solver)
        while not _report_progress(state, bar):
            state, workspace = solver.step(problem, state, workspace)
    return jax.tree.map(_gather_on_device, solver.finish(problem, state))


def run_solver_traced(solver: Solver[Problem, State, Result], problem: Problem) -> Result:
    """Solve a single problem in one loop of the caller's trace."""
    start = solver.init(problem), solver.create_workspace()
    state, _ = lax.while_loop(lambda s: ~s[0].done, lambda s: solver.step(problem, *s), start)
    return solver.finish(problem, state)


@jit(keep_unused=True, compiler_options=UNOPTIMIZED)
def _initialize_state(solver: Solver, problem: PyTree) -> SolverState:
    # A weak type would differ from the type after a step, and compile the loop twice.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), solver.init(problem))


def allocate_workspace(solver: Solver) -> PyTree:
    """Return the workspace of an eager solve, in huge pages."""
    return memory.use_huge_pages(type(solver).create_workspace)(solver)


def advance_state(
    solver: Solver, problem: PyTree, state: SolverState, workspace: PyTree, max_steps: Array
) -> tuple[SolverState, PyTree, jax.Array]:
    """Return the state and workspace after at most `max_steps` steps, and the unused step count."""
    (state, workspace), remaining_steps = lax.while_loop(
        lambda carry: ~carry[0][0].done & (carry[1] > 0),
        lambda carry: (solver.step(problem, *carry[0]), carry[1] - 1),
        ((state, workspace), max_steps),
    )
    return state, workspace, jnp.asarray(remaining_steps)


def _run_chunk(
    solver: Solver, problem: PyTree, state: SolverState, workspace: PyTree, max_steps: Array
) -> tuple[SolverState, PyTree, PyTree]:
    state, workspace, _ = advance_state(solver, problem, state, workspace, max_steps)
    return state, workspace, solver.finish(problem, state)


@functools.cache
def _compile_chunk(options: tuple[tuple[str, str], ...]) -> CompiledFunction[PyTree]:
    return jit(_run_chunk, donate_argnames="workspace", compiler_options=dict(options))


def resize_chunk(steps: int, elapsed_seconds: float) -> int:
    """Return the step count of the chunk that follows one of `steps` steps."""
    growth = min(_CHUNK_SECONDS / elapsed_seconds, _MAX_CHUNK_GROWTH)
    # All processes must run the same chunks, so their sizes cannot depend on timing.
    return min(max(int(steps * growth), 1), MAX_STEPS) if jax.process_count() == 1 else steps


def _report_progress(state: SolverState, bar: tqdm) -> bool:
    """Update a bar whose total is 1, and return whether the solver has terminated."""
    is_done = bool(np.asarray(state.done))
    if not bar.disable:
        bar.update(max(0, (1 if is_done else float(state.progress)) - bar.n))
    return is_done


def _gather_on_device(array: jax.Array) -> jax.Array:
    return jax.device_put(sharding.fetch_to_host(array)) if meshes.is_multi_device(array) else array
