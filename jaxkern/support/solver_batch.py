"""The driver of a `Solver` for a batch of problems.

The problems are assigned round-robin to workers. Each worker solves its problems sequentially in
one compiled loop. Workers are threads on a CPU and a `vmap` axis on a GPU.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm import tqdm

from jaxkern.support import devices, meshes, threads
from jaxkern.support.compilation import jit
from jaxkern.support.iterative_solver import (
    MAX_STEPS,
    Problem,
    Solver,
    SolverState,
    State,
    advance_state,
    allocate_workspace,
    resize_chunk,
)
from jaxkern.support.padding import round_up_to_multiple
from jaxkern.support.progress import create_progress_bar
from jaxkern.support.tracers import is_eager
from jaxkern.support.typing import Array, PyTree, Result


class _WorkerState(NamedTuple):
    completed_count: jax.Array
    is_started: jax.Array
    """Whether `state` belongs to the current problem."""
    state: SolverState
    workspace: PyTree
    results: PyTree


def run_solver_batch(
    solver: Solver[Problem, State, Result],
    problems: Problem,
    *,
    worker_count: int,
    device: jax.Device,
    description: str,
    verbose: bool | None,
) -> Result:
    """Solve problems that are stacked along their first axis. Concrete results are NumPy arrays."""
    count, is_concrete = _count_problems(problems), is_eager((solver, problems))
    uses_vmap = worker_count > 1 and devices.get_device_profile(device).batches_with_vmap
    worker_count = worker_count if is_concrete or uses_vmap else 1
    # Each row lists the problem indices of one worker. Indices from `count` on are padding.
    padded_count = round_up_to_multiple(count, worker_count)
    table = np.arange(padded_count, dtype=np.int32).reshape(-1, worker_count).T
    schedules = [table] if uses_vmap else list(table)
    if is_concrete:
        with jax.default_device(device), create_progress_bar(count, description, verbose) as bar:
            results = _run_batch_from_host(solver, problems, schedules, bar)
    else:
        results = [_run_batch_traced(solver, problems, schedules[0])]

    def restore_order(*parts: Array) -> Array:
        xp = np if is_concrete else jnp
        by_worker = parts[0] if uses_vmap else xp.stack(parts)
        return xp.swapaxes(by_worker, 0, 1).reshape(-1, *by_worker.shape[2:])[:count]

    return jax.tree.map(restore_order, *results)


@jit
def _run_batch_traced(solver: Solver, problems: PyTree, schedule: Array) -> PyTree:
    worker = _create_worker_state(solver, problems, schedule)
    return _advance_worker(solver, problems, schedule, worker, MAX_STEPS).results


def _run_batch_from_host(
    solver: Solver, problems: PyTree, schedules: list[np.ndarray], bar: tqdm
) -> list[PyTree]:
    """Run each schedule in its own thread, in chunks that `resize_chunk` sizes."""
    problems = jax.tree.map(
        lambda array: array if meshes.is_multi_device(array) else jax.device_put(array), problems
    )
    workers = [_create_worker_state(solver, problems, schedule) for schedule in schedules]
    run_chunk = functools.partial(_compile_worker(solver.compiler_options), solver, problems)
    completed, cancellation = np.zeros(len(schedules)), threading.Event()

    def run_worker(index: int) -> PyTree:
        schedule, worker, steps = schedules[index], workers[index], solver.first_chunk_steps
        problem_counts = (schedule < _count_problems(problems)).sum(-1)
        while not cancellation.is_set():
            start_time = time.perf_counter()
            worker = run_chunk(schedule, worker, steps)
            counters = worker.completed_count, worker.is_started, worker.state.progress
            completed_count, is_started, fraction = jax.device_get(counters)
            completed[index] = (completed_count + is_started * fraction).sum()
            bar.update(max(0, completed.sum() - bar.n))
            if (completed_count >= problem_counts).all():
                break
            steps = resize_chunk(steps, time.perf_counter() - start_time)
        return jax.device_get(worker.results)

    if len(schedules) > 1:
        # A chunk of zero steps compiles the loop once, before the threads start.
        workers[0] = run_chunk(schedules[0], workers[0], 0)
    return threads.map_in_threads(run_worker, range(len(schedules)), len(schedules), cancellation)


def _count_problems(problems: PyTree) -> int:
    return len(jax.tree.leaves(problems)[0])


def _create_worker_state(solver: Solver, problems: PyTree, schedule: Array) -> _WorkerState:
    def create_zeros(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
        return jax.tree.map(lambda leaf: np.zeros((*shape, *leaf.shape), leaf.dtype), tree)

    state, result = _initialize_first_problem.eval_shape(solver, problems)
    vmap_shape = schedule.shape[:-1]
    count, is_started, state = create_zeros((np.int32(0), np.False_, state), vmap_shape)
    worker = _WorkerState(count, is_started, state, None, create_zeros(result, schedule.shape))
    workspace = None if vmap_shape else allocate_workspace(solver)
    return jax.device_put(worker)._replace(workspace=workspace)


@jit
def _initialize_first_problem(solver: Solver, problems: PyTree) -> tuple[SolverState, PyTree]:
    problem = jax.tree.map(lambda array: array[0], problems)
    state = solver.init(problem)
    return state, solver.finish(problem, state)


def _advance_worker(
    solver: Solver, problems: PyTree, schedule: Array, worker: _WorkerState, max_steps: int
) -> _WorkerState:
    """Return the worker's state after `max_steps` steps, or at the end of its schedule."""
    if schedule.ndim > 1:
        advance = functools.partial(_advance_worker, solver, problems, max_steps=max_steps)
        return jax.vmap(advance)(schedule, worker)
    problem_count = (schedule < _count_problems(problems)).sum()

    def advance_problem(carry: tuple[_WorkerState, jax.Array]) -> tuple[_WorkerState, jax.Array]:
        worker, remaining_steps = carry
        index = worker.completed_count
        problem = jax.tree.map(lambda array: array[schedule[index]], problems)
        resume = functools.partial(lax.select, worker.is_started)
        state = jax.tree.map(resume, worker.state, solver.init(problem))
        state, workspace, remaining_steps = advance_state(
            solver, problem, state, worker.workspace, remaining_steps
        )
        store = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        results = jax.tree.map(store, worker.results, solver.finish(problem, state))
        is_done = jnp.asarray(state.done)
        worker = _WorkerState(index + is_done, ~is_done, state, workspace, results)
        return worker, remaining_steps

    def has_work(carry: tuple[_WorkerState, jax.Array]) -> jax.Array:
        worker, remaining_steps = carry
        return (worker.completed_count < problem_count) & (remaining_steps > 0)

    return lax.while_loop(has_work, advance_problem, (worker, jnp.int32(max_steps)))[0]


@functools.cache
def _compile_worker(options: tuple[tuple[str, str], ...]) -> Callable[..., _WorkerState]:
    return jit(_advance_worker, donate_argnames="worker", compiler_options=dict(options))
