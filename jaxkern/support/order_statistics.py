"""Order statistics by bisection and counting, which XLA runs far faster than a sort."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support.compilation import jit


@jit
def compute_weighted_median(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the median of `values`, with `weights` as their multiplicities."""
    half = weights.sum() / 2
    lower = compute_weighted_quantile(values, weights, half)
    upper = jnp.where((values > lower) & (weights > 0), values, np.inf).min()
    is_tied = (jnp.where(values <= lower, weights, 0).sum() <= half) & (upper < np.inf)
    return jnp.where(is_tied, lower / 2 + upper / 2, lower)


@jit
def compute_weighted_quantile(
    values: jax.Array, weights: jax.Array, cumulative_weight: jax.Array
) -> jax.Array:
    """Return the smallest value for which the weight at or below it reaches `cumulative_weight`."""
    # Bit patterns sort like the floats once the negative ones are inverted and the sign is flipped.
    dtype = np.dtype(f"uint{8 * values.dtype.itemsize}")
    sign = dtype.type(1 << (8 * dtype.itemsize - 1))
    bits = lax.bitcast_convert_type(lax.stop_gradient(values), dtype)
    keys = jnp.where(bits >= sign, ~bits, bits | sign)
    key = bisect_integer(
        lambda k: jnp.where(keys <= k, weights, 0).sum() >= cumulative_weight, dtype
    )
    return jnp.where(keys <= key, values, -np.inf).max()


def bisect_integer(predicate: Callable[[jax.Array], jax.Array], dtype: np.dtype) -> jax.Array:
    """Return the smallest integer of the unsigned `dtype` that satisfies a monotone `predicate`."""

    def choose_bit(key: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where(predicate(key | (bit - 1)), key, key | bit), None

    bits = dtype.type(1) << np.arange(8 * dtype.itemsize, dtype=dtype)[::-1]
    return lax.scan(choose_bit, jnp.zeros((), dtype), bits)[0]


def quantize_sort_keys(values: jax.Array) -> jax.Array:
    """Return 16-bit keys that order non-negative `values` with a relative resolution of 0.5%."""
    return (lax.bitcast_convert_type(values.astype(np.float32), np.uint32) >> 15).astype(np.uint16)
