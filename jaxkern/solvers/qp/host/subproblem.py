"""The executable that runs SMO on one working set, and the buffer for its matrix."""

import threading

import jax
import numpy as np

from jaxkern.solvers.qp import smo
from jaxkern.solvers.qp.problem import Subproblem
from jaxkern.support import xla_workarounds
from jaxkern.support.compilation import jit
from jaxkern.support.memory import allocate_aligned


class Block:
    """A square matrix that is zero outside its top left corner."""

    def __init__(self, size: int, dtype: np.dtype):
        self.entries, self._used_size = allocate_aligned((size, size), dtype), size

    def resize_corner(self, size: int) -> np.ndarray:
        """Return the corner of `size` rows, which the caller must overwrite."""
        previous, self._used_size = self._used_size, size
        self.entries[size:previous, :previous] = self.entries[:size, size:previous] = 0
        return self.entries[:size, :size]


class SubproblemSolver:
    """SMO on working sets of one shape. Each thread reuses its own `Block` for all of them."""

    def __init__(self, equality_count: int, max_size: int):
        step = 4 * equality_count
        self.size = max(max_size // step, 1) * step
        self.shape = equality_count, self.size // equality_count
        self._blocks: dict[tuple[int, np.dtype], Block] = {}

    def get_block(self, dtype: np.dtype) -> Block:
        """Return this thread's buffer for the matrix of a working set."""
        key = threading.get_ident(), dtype
        if key not in self._blocks:
            self._blocks[key] = Block(self.size, dtype)
        return self._blocks[key]

    def prefetch_executable(self) -> None:
        """Start to compile the float32 executable in the background."""
        block = self.get_block(np.dtype(np.float32))
        _minimize_subproblem.prefetch_program(
            *_cast_arguments(block, np.zeros((3, *self.shape)), 0, 0, 0)
        )

    def minimize_subproblem(
        self, block: Block, vectors: np.ndarray, tol: float, gap_fraction: float, max_steps: int
    ) -> tuple[np.ndarray, int]:
        """Return `smo.minimize_subproblem` for the stacked fields of a `Subproblem`."""
        arguments = _cast_arguments(block, vectors, tol, gap_fraction, max_steps)
        change, steps = _minimize_subproblem(*arguments)
        return np.asarray(change), int(steps)


def _cast_arguments(
    block: Block, vectors: np.ndarray, tol: float, gap_fraction: float, max_steps: int
) -> tuple[np.ndarray, ...]:
    gaps = np.array([tol, gap_fraction], block.entries.dtype)
    return block.entries, vectors.astype(gaps.dtype), gaps, np.array(max_steps, np.int32)


@jit(compiler_options=xla_workarounds.SINGLE_THREADED_SOLVER)
def _minimize_subproblem(
    matrix: jax.Array, vectors: jax.Array, gaps: jax.Array, max_steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    subproblem, (tol, gap_fraction) = Subproblem(*vectors), gaps
    return smo.minimize_subproblem(
        subproblem, matrix, tol, gap_fraction, max_steps, smo.run_smo_xla
    )
