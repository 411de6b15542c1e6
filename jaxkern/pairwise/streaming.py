"""Iteration over the row blocks of a Gram matrix, and resumable saving to a .npy file."""

import hashlib
import io
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from jaxkern.pairwise.backends.base import EvaluationOptions
from jaxkern.pairwise.backends.dispatch import compute_diagonal, select_backend
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support import atomic_write
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.jaxprs import find_constants, hash_arrays
from jaxkern.support.padding import ceil_divide
from jaxkern.support.progress import create_progress_bar

_ROW_BLOCK_BYTES = 2**28


def iterate_row_blocks(
    problem: GramProblem,
    options: EvaluationOptions,
    block_rows: int | None = None,
    first_row: int = 0,
) -> Iterator[tuple[slice, jax.Array]]:
    """Yield the slice and the entries of each block of `block_rows` rows, from `first_row` on."""
    row_count = problem.shape[0]
    block_rows = block_rows or _choose_block_rows(problem)
    for start in range(first_row, row_count, block_rows):
        rows = slice(start, min(start + block_rows, row_count))
        yield rows, _compute_row_block(problem, options._replace(verbose=False), rows)


def save_matrix(problem: GramProblem, options: EvaluationOptions, path: Path) -> None:
    """Write the matrix to `path`, resuming an interrupted call with the same fingerprint."""
    problem.check_dtype()
    if problem.mesh and problem.mesh.is_multi_process:
        raise ValueError("save does not support a multi-process mesh. Write the blocks() instead.")
    row_count, row_bytes = problem.shape[0], _count_row_bytes(problem)
    header, block_rows = _create_header(problem), _choose_block_rows(problem)
    file_bytes = len(header) + row_count * row_bytes
    with atomic_write.write_atomically(path, file_bytes, _compute_fingerprint(problem)) as file:
        # Each block is synced before the next starts, so only the last one can be corrupt.
        started_rows = ceil_divide(file.tell() - len(header), max(row_bytes, 1))
        first_row = max(started_rows - 1, 0) // block_rows * block_rows
        file.seek(0)
        file.write(header)
        file.seek(first_row * row_bytes, io.SEEK_CUR)
        description = f"Saving {path.name}"
        with create_progress_bar(row_count, description, options.verbose, first_row) as bar:
            for _, block in iterate_row_blocks(problem, options, block_rows, first_row):
                file.write(np.asarray(block).ravel().data)
                atomic_write.sync_to_disk(file)
                bar.update(len(block))


@convert_explicit_axes
def _compute_row_block(problem: GramProblem, options: EvaluationOptions, rows: slice) -> jax.Array:
    block = problem.take_submatrix(np.arange(rows.start, rows.stop), None)
    return select_backend(block, options, "dense").compute_dense(block)


def _count_row_bytes(problem: GramProblem) -> int:
    return problem.shape[1] * problem.dtype.itemsize


def _choose_block_rows(problem: GramProblem) -> int:
    return max(1, _ROW_BLOCK_BYTES // max(_count_row_bytes(problem), 1))


def _create_header(problem: GramProblem) -> bytes:
    fields = {"descr": problem.dtype.str, "fortran_order": False, "shape": problem.shape}
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def _compute_fingerprint(problem: GramProblem) -> str:
    """Return a hash of the data, the hyperparameters and the lowered code of the kernel."""
    # One entry, with x and y as separate arguments, so that the code shows their order.
    corner = problem.take_submatrix(*(np.arange(min(length, 1)) for length in problem.shape))
    traced = compute_diagonal.trace(corner)
    lowered_text = traced.lower().as_text()
    if re.search(r"custom_call @\w*callback", lowered_text):
        # The text does not show what a host callback computes, so no saved row can be reused.
        return uuid.uuid4().hex
    # The text omits large constants, such as the weights that a Custom kernel closes over.
    array_hash = hash_arrays([*find_constants(traced.jaxpr), *jax.tree.leaves(problem)])
    description = f"{problem.shape} {problem.precision} {lowered_text} {array_hash}"
    return hashlib.sha256(description.encode()).hexdigest()
