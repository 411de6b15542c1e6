"""All SMO steps of a subproblem as one GPU kernel, with the vectors in registers.

With XLA, each step takes several kernel launches.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.solvers.qp.smo import SMOLimits, SMOVectors, run_smo_steps, run_smo_xla
from jaxkern.support import mosaic
from jaxkern.support.typing import PyTree

_THREAD_COUNT = 128


def run_smo_fused(
    matrix: jax.Array, vectors: SMOVectors, limits: SMOLimits, equality_count: int
) -> tuple[jax.Array, jax.Array]:
    """Run the steps in the kernel, or with XLA if a traced call is compiled for the CPU."""
    fused = functools.partial(launch_smo_kernel, equality_count=equality_count)
    fallback = functools.partial(run_smo_xla, equality_count=equality_count)
    return lax.platform_dependent(matrix, vectors, limits, cuda=fused, default=fallback)


def launch_smo_kernel(
    matrix: jax.Array,
    vectors: SMOVectors,
    limits: SMOLimits,
    equality_count: int,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Return the result of `run_smo_xla` from the kernel. `interpret` emulates it on the CPU."""

    def run_kernel(_block: jax.Array, input_refs: PyTree, output_ref: PyTree, _: None) -> None:
        matrix_ref, vector_refs, limit_refs = input_refs
        vectors = SMOVectors(*map(mosaic.load_vector, vector_refs))
        limits = SMOLimits(*(ref[0] for ref in limit_refs))

        def get_element(vector: jax.Array, index: jax.Array) -> jax.Array:
            return jnp.where(vectors.indices == index, vector, -np.inf).max()

        def get_row(index: jax.Array) -> jax.Array:
            return mosaic.load_vector(matrix_ref.at[index])

        change, steps = run_smo_steps(get_row, get_element, vectors, limits, equality_count)
        output_ref[0] = change
        output_ref[1] = 0 * change + steps.astype(change.dtype)

    # The padding variables have zero bounds.
    size, padding = len(matrix), (0, -len(matrix) % _THREAD_COUNT)
    matrix, vectors = jax.tree.map(lambda array: jnp.pad(array, padding), (matrix, vectors))
    inputs = matrix, vectors._replace(indices=lax.iota(np.int32, len(matrix))), limits
    output_type = jax.ShapeDtypeStruct((2, len(matrix)), matrix.dtype)
    output = mosaic.launch_kernel(
        run_kernel, inputs, output_type, None, 1, fast_math=False, interpret=interpret
    )
    return output[0, :size], output[1, 0].astype(jnp.int32)
