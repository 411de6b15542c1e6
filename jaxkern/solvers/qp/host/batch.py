"""Choosing the method and the sizes for a batch of problems, and solving them in threads."""

import concurrent.futures
import dataclasses
import threading

import numpy as np

from jaxkern.linalg.host_matrix import HostMatrix, StoredHostMatrix
from jaxkern.solvers.qp import tuning
from jaxkern.solvers.qp.base import PROGRESS_DESCRIPTION
from jaxkern.solvers.qp.host.columns import Columns
from jaxkern.solvers.qp.host.refinement import Refinement
from jaxkern.solvers.qp.host.small_problems import MAX_MATRIX_ROWS, solve_small_problems
from jaxkern.solvers.qp.host.subproblem import SubproblemSolver
from jaxkern.solvers.qp.problem import QPIterate, QPProblem, QPStart
from jaxkern.solvers.qp.settings import QPSettings
from jaxkern.support import threads
from jaxkern.support.indexing import take_rows
from jaxkern.support.padding import round_up_to_multiple
from jaxkern.support.progress import create_progress_bar
from jaxkern.support.tracers import convert_concrete_to_numpy


def solve_on_host(
    matrix: HostMatrix, problems: QPProblem, starts: QPStart, settings: QPSettings, cache_bytes: int
) -> QPIterate:
    """Solve a batch of concrete problems that share a symmetric `matrix`.

    `settings.max_iter` must be set, and `cache_bytes` replaces `settings.cache_size`.
    """
    problems, starts = convert_concrete_to_numpy((problems, starts))
    settings = dataclasses.replace(settings, tol=np.asarray(settings.tol, problems.linear.dtype))
    if len(problems.row_count) > 1 and matrix.cost_per_entry:
        matrix, problems = _sort_rows(matrix, problems)
    if not (size := _choose_small_problem_size(matrix, problems, cache_bytes)):
        iterations = np.zeros(len(starts.values), np.int32)
        return _refine_batch(matrix, problems, starts, iterations, settings, cache_bytes)
    final, is_done = solve_small_problems(matrix, problems, starts.values, size, settings)
    if len(rest := np.flatnonzero(~is_done)):
        problems, starts = take_rows((problems, starts._replace(values=final.values)), rest)
        iterations = np.asarray(final.iterations)[rest]
        refined = _refine_batch(matrix, problems, starts, iterations, settings, cache_bytes)
        for array, update in zip(final, refined, strict=True):
            array[rest] = update
    return final


def _choose_small_problem_size(matrix: HostMatrix, problems: QPProblem, cache_bytes: int) -> int:
    """Return the padded row count for `solve_small_problems`, or 0 if that does not apply."""
    limits, (count, part_count, _) = tuning.HOST_TUNING, problems.linear.shape
    size = round_up_to_multiple(int(problems.row_count.max()), limits.small_problem_step)
    max_count = limits.max_small_problem_variables * (2 if count > 1 else 1)
    is_small = size * part_count <= max_count and _is_storable(matrix, MAX_MATRIX_ROWS, cache_bytes)
    return size if is_small and problems.has_finite_bounds else 0


def _is_storable(matrix: HostMatrix, max_rows: int, cache_bytes: int) -> bool:
    row_count = matrix.shape[0]
    return row_count <= max_rows and row_count**2 * matrix.dtype.itemsize <= cache_bytes


def _refine_batch(
    matrix: HostMatrix,
    problems: QPProblem,
    starts: QPStart,
    iterations: np.ndarray,
    settings: QPSettings,
    cache_bytes: int,
) -> QPIterate:
    """Solve each problem by `Refinement`. `iterations` holds the steps already taken."""
    limits, count, dtype = tuning.HOST_TUNING, len(iterations), problems.linear.dtype
    solver, is_single_block = _create_subproblem_solver(matrix, problems)
    solver.prefetch_executable()
    min_cost, max_rows = limits.min_batch_stored_cost, limits.max_stored_rows
    if count == 1:
        min_cost, max_rows = limits.min_stored_cost, min(max_rows, limits.max_single_stored_rows)
    if matrix.cost_per_entry >= min_cost and _is_storable(matrix, max_rows, cache_bytes):
        matrix = _store_matrix(matrix)
    worker_count = min(count, threads.count_cores())
    is_cached = matrix.cost_per_entry >= limits.min_cached_cost and not is_single_block
    cache_entries = cache_bytes // (worker_count * dtype.itemsize) if is_cached else 0
    product = np.zeros_like(starts.checkpoint_product)
    final = QPIterate(starts.values.copy(), product, np.zeros(count, dtype), iterations.copy())
    completed, cancellation = np.zeros(count), threading.Event()

    def solve_problem(index: int) -> None:
        def report_progress(fraction: float) -> None:
            if cancellation.is_set():
                raise concurrent.futures.CancelledError
            completed[index] = fraction
            bar.update(max(0, completed.sum() - bar.n))

        if length := int(problems.row_count[index]):
            problem = QPProblem(*(array[index] for array in problems)).take_rows(np.arange(length))
            start = QPStart(*(array[index, ..., :length] for array in starts))
            rows, buffer_size = np.asarray(problem.row_indices), min(cache_entries, length**2)
            buffer = np.empty(buffer_size, dtype) if buffer_size >= length else None
            columns = Columns(matrix.take_submatrix(rows, rows), buffer)
            # The solution's status reports an overflow.
            with np.errstate(all="ignore"):
                refinement = Refinement(problem, columns, solver, settings, report_progress)
                result = refinement.solve_problem(start, int(iterations[index]))
            final.values[index, :, :length], final.product[index, :length] = result[:2]
            final.max_diagonal[index], final.iterations[index] = result[2:]
        report_progress(1)

    with create_progress_bar(count, PROGRESS_DESCRIPTION, settings.verbose) as bar:
        # The largest problems come first, which balances the threads.
        order = np.argsort(-problems.row_count, stable=True)
        threads.map_in_threads(solve_problem, order, worker_count, cancellation)
    return final


def _create_subproblem_solver(
    matrix: HostMatrix, problems: QPProblem
) -> tuple[SubproblemSolver, bool]:
    """Return the solver, and whether one working set contains all variables of each problem."""
    limits, equality_count = tuning.HOST_TUNING, problems.equality_count
    can_move = problems.group_by_equality(problems.lower < problems.upper)
    variable_count = can_move.sum(-1).max() * equality_count
    if sizes := [size for size in limits.single_block_sizes if size >= variable_count]:
        return SubproblemSolver(equality_count, min(sizes)), True
    is_large = problems.row_count.max() >= limits.min_large_rows
    is_large &= matrix.cost_per_entry < limits.min_cached_cost
    size = limits.large_working_set_size if is_large else limits.working_set_size
    return SubproblemSolver(equality_count, size), False


def _sort_rows(matrix: HostMatrix, problems: QPProblem) -> tuple[HostMatrix, QPProblem]:
    """Order the rows by their first use, so that a class is contiguous in a stored matrix."""
    indices = problems.row_indices
    used = indices[np.arange(indices.shape[1]) < problems.row_count[:, None]]
    first_use = np.full(matrix.shape[0], len(used))
    np.minimum.at(first_use, used, np.arange(len(used)))
    order = np.argsort(first_use)[: np.count_nonzero(first_use < len(used))]
    new_indices = np.zeros(len(first_use), np.int32)
    new_indices[order] = np.arange(len(order))
    return matrix.take_submatrix(order, order), problems._replace(row_indices=new_indices[indices])


def _store_matrix(matrix: HostMatrix) -> HostMatrix:
    entries = np.empty(matrix.shape, matrix.dtype)
    matrix.write_entries(entries)
    return StoredHostMatrix(entries, is_symmetric=True)
