"""Solving many small problems in one call, since the host's overhead would exceed their work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.linalg import BlockAccessor, HostMatrix
from jaxkern.solvers.qp import smo
from jaxkern.solvers.qp.base import PROGRESS_DESCRIPTION
from jaxkern.solvers.qp.full_problem_solvers import SingleBlockSolver
from jaxkern.solvers.qp.problem import QPIterate, QPProblem, QPStart
from jaxkern.solvers.qp.settings import QPSettings
from jaxkern.solvers.qp.sparse_matvec import SparseMatvec
from jaxkern.support import devices, threads, xla_workarounds
from jaxkern.support.compilation import jit
from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.memory import allocate_aligned
from jaxkern.support.padding import ceil_divide
from jaxkern.support.progress import create_progress_bar
from jaxkern.support.typing import Array

MAX_MATRIX_ROWS = 4096
"""Entries are stored in a buffer for this many rows, whose unused pages take no memory."""
_MAX_PROBLEMS_PER_CALL = 32


class _FlatBlockAccessor(BlockAccessor):
    """The entries of a symmetric matrix whose size is not part of the executable."""

    entries: jax.Array
    stride: jax.Array

    def get_block(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        # XLA clamps an unsigned index on one side only, which makes the gather faster.
        indices = rows[:, None] * self.stride + columns
        return gather_in_bounds(self.entries, indices.astype(np.uint32))

    def get_diagonal(self, indices: jax.Array) -> jax.Array:
        return gather_in_bounds(self.entries, indices * (self.stride + 1))


def solve_small_problems(
    matrix: HostMatrix, problems: QPProblem, values: np.ndarray, size: int, settings: QPSettings
) -> tuple[QPIterate, np.ndarray]:
    """Store `matrix`, and take one step of `SingleBlockSolver` for each problem of `size` rows.

    Return the iterates, and which of them are final. The step is nearly always enough.
    """
    (count, _, length), row_count = values.shape, matrix.shape[0]
    entries = allocate_aligned((MAX_MATRIX_ROWS**2,), values.dtype)
    vectors = np.stack([problems.linear, *problems.bounds, values], 1)[..., :size]
    arrays = vectors, problems.row_indices[:, :size], problems.totals
    shapes = (*vectors.shape[1:3], size), (size,), (problems.equality_count,)

    def create_arguments(batch: slice) -> tuple[np.ndarray, ...]:
        """Return few arrays, since each adds to the time of a call."""
        padded = map(_pad_batch, (array[batch] for array in arrays), shapes)
        counts = np.array([row_count, len(vectors[batch]), settings.max_iter], np.int32)
        return entries, *padded, np.asarray(settings.tol), counts

    def solve_batch(batch: slice) -> list[np.ndarray]:
        problem_count = len(vectors[batch])
        results = [
            np.asarray(array)[:problem_count] for array in _step_problems(*create_arguments(batch))
        ]
        bar.update(problem_count)
        return results

    _step_problems.prefetch_program(*create_arguments(slice(0)))
    step = min(ceil_divide(count, threads.count_cores()), _MAX_PROBLEMS_PER_CALL)
    batches = (slice(start, start + step) for start in range(0, count, step))
    with create_progress_bar(count, PROGRESS_DESCRIPTION, settings.verbose) as bar:
        matrix.write_entries(entries[: row_count**2].reshape(row_count, row_count))
        results = threads.map_in_threads(solve_batch, batches, threads.count_cores())
    new_values, product, *scalars, is_done = map(np.concatenate, zip(*results, strict=True))
    final = QPIterate(values.copy(), np.zeros((count, length), values.dtype), *scalars)
    final.values[..., :size], final.product[:, :size] = (
        new_values[..., :length],
        product[:, :length],
    )
    return final, is_done


def _pad_batch(array: Array, shape: tuple[int, ...]) -> np.ndarray:
    padded = np.zeros((_MAX_PROBLEMS_PER_CALL, *shape), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


@jit(compiler_options=xla_workarounds.SINGLE_THREADED_SOLVER)
def _step_problems(
    entries: jax.Array,
    vectors: jax.Array,
    row_indices: jax.Array,
    totals: jax.Array,
    tol: jax.Array,
    counts: jax.Array,
) -> tuple[jax.Array, ...]:
    """Return the fields of each problem's `QPIterate`, and whether it is final."""
    (stride, problem_count, max_iter), size = counts, row_indices.shape[1]
    accessor = _FlatBlockAccessor(entries, stride, device_profile=devices.CPU, shape=(size, size))
    matvec = SparseMatvec(accessor, size, size)
    solver = SingleBlockSolver(
        matvec,
        tol,
        max_iter,
        may_be_unbounded=False,
        stores_matrix=True,
        smo_backend=smo.run_smo_xla,
    )

    def step_problem(index: jax.Array, results: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        rows, (*terms, values), total = gather_in_bounds((row_indices, vectors, totals), index)
        zeros = jnp.zeros_like(values[0])
        problem = (
            QPProblem._make([rows, np.array(size), *terms, total]),
            QPStart(values, zeros, zeros),
        )
        state, _ = solver.step(problem, solver.init(problem), None)
        store = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(store, results, (*solver.finish(problem, state), state.done))

    count, zeros = len(vectors), jnp.zeros_like(vectors[:, 0])
    initial = zeros, zeros[:, 0], zeros[:, 0, 0], jnp.zeros(count, np.int32), jnp.zeros(count, bool)
    return lax.fori_loop(np.int32(0), problem_count, step_problem, initial)
