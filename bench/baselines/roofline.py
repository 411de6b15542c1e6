"""Memory and arithmetic throughput, which give lower bounds on the time of a Gram computation."""

import jax
import jax.numpy as jnp
import numpy as np

from bench.cases import TimedCall
from jaxkern.support import threads

# Tensor cores need three half-precision products for float32 accuracy.
_SPLIT_TERMS = 3


def prepare_write(entry_count: int) -> TimedCall:
    """Return a call that writes `entry_count` float32 values."""
    if jax.default_backend() == "gpu":
        fill_array = jax.jit(lambda value: jnp.full(entry_count, value))
        return lambda: fill_array(np.float32(1))
    chunks = np.array_split(np.zeros(entry_count, np.float32), threads.count_cores())
    return lambda: threads.map_in_threads(lambda chunk: chunk.fill(1), chunks, len(chunks))


def prepare_matmul(multiply_add_count: int) -> TimedCall:
    """Return a square matrix product with the cost of `multiply_add_count` float32 operations."""
    is_gpu = jax.default_backend() == "gpu"
    size = round((multiply_add_count * (_SPLIT_TERMS if is_gpu else 1)) ** (1 / 3) / 16) * 16
    matrix = np.random.default_rng(0).random((size, size), np.float32)
    matrix = jnp.asarray(matrix, np.float16) if is_gpu else matrix
    return lambda: matrix @ matrix
