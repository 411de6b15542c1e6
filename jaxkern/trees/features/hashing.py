"""Integer hashes, which make a node's random numbers independent of its batch and device."""

from typing import TypeVar

import jax
import numpy as np

from jaxkern.support.batching import vmap_in_batches
from jaxkern.support.compilation import jit

Keys = TypeVar("Keys", np.ndarray, jax.Array)

_ENTRIES_PER_BATCH = 2**18


def hash_keys(keys: Keys, salt: int | Keys) -> Keys:
    """Return a non-negative int32 hash of int32 `keys`, for NumPy or JAX arrays."""
    bits = (keys + salt * np.int32(0x1E3779B9)).astype(np.uint32)
    for shift, factor in [(16, 0x7FEB352D), (15, 0x846CA68B)]:
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return ((bits ^ (bits >> 16)) >> 1).astype(np.int32)


@jit
def hash_rows(matrix: jax.Array) -> jax.Array:
    """Return a hash of each row of an integer matrix."""
    salts = hash_keys(np.arange(matrix.shape[1], dtype=np.int32), 1)

    def hash_row(row: jax.Array) -> jax.Array:
        return hash_keys(row.astype(np.int32) + salts, 2).sum(dtype=np.int32) >> 1

    return vmap_in_batches(hash_row, matrix, _ENTRIES_PER_BATCH // matrix.shape[1])
