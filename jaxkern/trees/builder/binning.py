"""Per-node histogram bins, which cover only the range of that node's values."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# At each end, bin_count >> _EDGE_SHIFT bins hold one value each, which isolates rare extremes.
_EDGE_SHIFT = 3
_SCALE_BITS = 23


class ThresholdBinning(NamedTuple):
    """Two bins, for random thresholds. The first contains the values up to `threshold`."""

    threshold: jax.Array

    def compute_bin_indices(self, values: jax.Array) -> jax.Array:
        """Return the bin of each value."""
        return (values > self.threshold).astype(np.int32)

    def refine_around_cut(self, cut: jax.Array) -> Self:
        """Return the same bins, since the threshold is exact."""
        return self


class RangeBinning(NamedTuple):
    """A non-decreasing map from the integers in [low, high] to bins. The fields broadcast."""

    low: jax.Array
    high: jax.Array
    scale: jax.Array
    """Inner bins per integer, in fixed point with `_SCALE_BITS` fractional bits."""
    bin_count: jax.Array

    @classmethod
    def from_range(cls, low: jax.Array, high: jax.Array, bin_count: jax.Array) -> Self:
        """Return `bin_count` bins over [low, high], with one for each integer if they suffice."""
        inner_count = bin_count - 2 * _count_edge_bins(bin_count)
        scale = lax.div(inner_count << _SCALE_BITS, jnp.maximum(high - low + 1, 1))
        return cls(low, high, scale, bin_count)

    def compute_bin_indices(self, values: jax.Array) -> jax.Array:
        """Return the bin of each value, after clipping it to [low, high]."""
        values = jnp.minimum(jnp.maximum(values, self.low), self.high)
        from_low, from_high = values - self.low, self.bin_count - 1 - (self.high - values)
        uniform = _count_edge_bins(self.bin_count) + (from_low * self.scale >> _SCALE_BITS)
        return jnp.minimum(from_low, jnp.maximum(uniform, from_high))

    def refine_around_cut(self, cut: jax.Array) -> Self:
        """Narrow the range to the bins next to bin `cut`, where a bin holds several integers."""
        span, edge = self.high - self.low, _count_edge_bins(self.bin_count)
        width = (1 << _SCALE_BITS) / jnp.maximum(self.scale, 1).astype(np.float64)
        first, last = (
            self.low + jnp.clip((cut - edge + step) * width, 0, span).astype(np.int32) + step * edge
            for step in (-1, 2)
        )
        is_coarse = (span >= self.bin_count) & (cut < self.bin_count) & (self.scale > 0)
        low = jnp.where(is_coarse, jnp.clip(first, self.low, self.high - 1), self.low)
        high = jnp.where(is_coarse, jnp.minimum(last, self.high), self.high)
        return self.from_range(low, high, self.bin_count)


Binning = ThresholdBinning | RangeBinning


def _count_edge_bins(bin_count: jax.Array) -> jax.Array:
    return jnp.maximum(bin_count >> _EDGE_SHIFT, 1)
