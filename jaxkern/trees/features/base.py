"""The interfaces through which prediction and training read feature values.

A *test* is a feature and a direction for its missing values: test `2 * f` reads feature `f` and
sends NaN to the left child, and test `2 * f + 1` sends it to the right child.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support.typing import Array
from jaxkern.trees.features.hashing import hash_rows
from jaxkern.trees.features.windows import Samples

MISSING = 2**30
"""In training, a missing value reads as `-MISSING` in an even test and `MISSING` in an odd one."""


class FeatureReader(eqx.Module):
    """Computes the features of new samples for a fitted model."""

    shape: tuple[int, ...] = eqx.field(static=True)
    """The shape of one sample."""

    def flatten_samples(self, x: Samples) -> Samples:
        """Convert validated samples to the matrix that `read_features` takes."""
        return x

    @abc.abstractmethod
    def read_features(self, matrix: Samples, rows: Array, features: Array) -> jax.Array:
        """Return the values of `features` in `rows`. The two index arrays broadcast."""


class QuantizedFeatures(eqx.Module):
    """Training samples whose features are integers with the same order as the original values."""

    matrix: Samples
    has_missing: bool = eqx.field(static=True)

    @abc.abstractmethod
    def read_tests(self, rows: jax.Array, tests: jax.Array) -> jax.Array:
        """Return the int32 values of `tests` in `rows`. The two index arrays broadcast."""

    def compute_row_hashes(self) -> jax.Array:
        """Return a hash of each row. Rows that no test can distinguish have equal hashes."""
        return hash_rows(self.matrix)

    def interpolate_cut(
        self, tests: jax.Array, low: jax.Array, high: jax.Array, fraction: jax.Array
    ) -> jax.Array:
        """Return the largest integer whose value is at most `fraction` of the way to `high`."""
        return low + ((high - low).astype(fraction.dtype) * fraction).astype(np.int32)


class ValueTable(NamedTuple):
    """Integer `i` of feature `f` encodes the value `values[starts[f] + i]`."""

    values: np.ndarray
    starts: np.ndarray


class QuantizedDataset(NamedTuple):
    """Quantized features on the device, and the host data that decodes their integers."""

    features: QuantizedFeatures
    reader: FeatureReader
    feature_count: int
    """The number of features, without padding."""
    level_count: int
    """The maximum number of distinct integers in one feature."""
    value_table: ValueTable | None = None
    """None if each integer is its own value."""

    def decode_thresholds(self, tests: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the midpoints of the values that the integers `low` and `high` encode."""
        table, is_missing = self.value_table, [low == -MISSING, high == MISSING]
        lower, upper = (
            table.values[table.starts[tests >> 1] + levels] if table else levels.astype(np.float32)
            for levels in map(np.where, is_missing, (0, 0), (low, high))
        )
        midpoints = compute_midpoints(lower, upper)
        return np.select(is_missing, [-np.inf, np.inf], midpoints).astype(lower.dtype)


def compute_midpoints(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return `(low + high) / 2`, or `low` where that would round up to `high`."""
    midpoints = low / 2 + high / 2
    return np.where((low <= midpoints) & (midpoints < high), midpoints, low)


def is_right_branch(values: jax.Array, tests: jax.Array, thresholds: jax.Array) -> jax.Array:
    """Return which feature values go to the right child."""
    return (values > thresholds) | (jnp.isnan(values) & (tests & 1 == 1))
