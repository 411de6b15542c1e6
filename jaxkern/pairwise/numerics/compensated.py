"""Error-free transformations: sums and products that also return their rounding error."""

import jax
import jax.numpy as jnp
from jax import lax


def add_with_error(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the rounded a + b and its exact rounding error (Knuth's two-sum)."""
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)


def multiply_with_error(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a * b as two terms, with twice the precision. It is not differentiable.

    Every partial product is exact, so a fused multiply-add does not change the result.
    """
    (a_high, a_low), (b_high, b_low) = _split_mantissa(a), _split_mantissa(b)
    total, first_error = add_with_error(a_high * b_high, a_high * b_low)
    total, second_error = add_with_error(total, a_low * b_high)
    return total, first_error + second_error + a_low * b_low


def accumulate_term(running: tuple[jax.Array, ...], term: jax.Array) -> tuple[jax.Array, ...]:
    """Add `term` to a compensated sum, which is a pair of a total and its rounding error."""
    total, error = running
    total, new_error = add_with_error(total, term)
    return total, error + new_error


def _split_mantissa(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    info = jnp.finfo(a.dtype)
    bits = lax.bitcast_convert_type(a, jnp.dtype(f"int{info.bits}"))
    high = lax.bitcast_convert_type(bits & -(1 << (info.nmant // 2 + 1)), a.dtype)
    return high, a - high
