"""Features that combine up to four pixels of a patch, and are computed only when they are read."""

import functools
import math
import typing
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support.compilation import jit
from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.padding import pad_with_zeros, round_up_to_bucket
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Array
from jaxkern.support.validation import check_choice
from jaxkern.trees.features.base import FeatureReader, QuantizedDataset, QuantizedFeatures
from jaxkern.trees.features.hashing import hash_rows
from jaxkern.trees.features.windows import Samples, Windows, read_entries

PixelTestType = Literal[
    "value",
    "sum",
    "difference",
    "absolute_difference",
    "comparison",
    "two_differences",
    "orientations",
]

LEVEL_COUNT = 2**14
"""The number of integer levels to which a range of pixel values is quantized."""

# The output operations. Model files store these numbers.
_IDENTITY, _ABSOLUTE, _IS_POSITIVE = range(3)
_SIGNS_AND_OPERATIONS = {
    "value": ((1, 0, 0, 0), _IDENTITY),
    "sum": ((1, 1, 0, 0), _IDENTITY),
    "difference": ((1, -1, 0, 0), _IDENTITY),
    "absolute_difference": ((1, -1, 0, 0), _ABSOLUTE),
    "comparison": ((1, -1, 0, 0), _IS_POSITIVE),
    "two_differences": ((1, -1, -1, 1), _IS_POSITIVE),
    "orientations": ((1, -1, 0, 0), _IS_POSITIVE),
}
_HASHED_FEATURE_COUNT = 32


@register_pickling
class PixelTests(FeatureReader):
    """Features of flattened integer patches: `operation(sum_i signs[i] * patch[indices[i]])`."""

    indices: Array
    """(terms, features): the index of each term in a flattened patch."""
    signs: Array
    """(terms, features): the coefficient of each term, which is -1, 0 or 1."""
    output_operations: Array
    """(features,): the operation that is applied to each sum."""

    @staticmethod
    def from_pixels(shape: tuple[int, ...]) -> "PixelTests":
        """Return one feature for each entry of a patch of `shape`."""
        indices = np.arange(math.prod(shape), dtype=np.int32)[None]
        return PixelTests(shape, indices, *get_test_terms(np.full(indices.size, "value")))

    @staticmethod
    def from_rectangles(
        shape: tuple[int, ...], starts: np.ndarray, stops: np.ndarray, channels: np.ndarray
    ) -> "PixelTests":
        """Return rectangle sums, for patches that are integral images.

        `starts` and `stops` have shape (2, features): rows, then columns. `stops` is exclusive.
        """
        corners = [(y, x, channels) for y in (starts[0], stops[0]) for x in (starts[1], stops[1])]
        indices = np.array([np.ravel_multi_index(corner, shape) for corner in corners], np.int32)
        signs = np.array([1, -1, -1, 1], np.int32)[:, None].repeat(len(channels), 1)
        return PixelTests(shape, indices, signs, np.full(len(channels), _IDENTITY, np.int32))

    @property
    def is_binary(self) -> Array:
        """The mask of the features whose values are 0 or 1."""
        return self.output_operations == _IS_POSITIVE

    def read_features(self, matrix: Samples, rows: Array, features: Array) -> jax.Array:
        columns = (gather_in_bounds(indices, features) for indices in self.indices)
        values = [read_entries(matrix, rows, column).astype(np.int32) for column in columns]
        if len(values) == 1:
            return values[0]
        signs = (gather_in_bounds(row, features) for row in self.signs)
        total = functools.reduce(jnp.add, map(jnp.multiply, signs, values))
        operation = gather_in_bounds(self.output_operations, features)
        magnitude = jnp.where(operation == _ABSOLUTE, abs(total), total)
        return jnp.where(operation == _IS_POSITIVE, total > 0, magnitude)

    def quantize_samples(self, x: Samples) -> QuantizedDataset:
        """Return the training samples `x` on the device, padded to a size bucket."""
        size = round_up_to_bucket(len(x))
        if isinstance(x, Windows):
            positions = np.asarray(x.origins), np.asarray(x.row_gaps)
            x = x.select_windows(*(pad_with_zeros(array, size) for array in positions))
        else:
            x = self.flatten_samples(pad_with_zeros(np.asarray(x), size))
        features = jax.device_put(
            _PixelTestFeatures(x, has_missing=False, reader=self), may_alias=True
        )
        level_count = 2 if self.is_binary.all() else LEVEL_COUNT
        return QuantizedDataset(features, self, len(self.output_operations), level_count)


def cycle_test_types(types: str | Sequence[str], count: int) -> np.ndarray:
    """Return `count` test types that cycle through `types`: "all", one name or several names."""
    names: Sequence[str] = [types] if isinstance(types, str) else list(types)
    names = typing.get_args(PixelTestType) if names == ["all"] else names
    for name in names or [""]:
        check_choice("Each of patch_tests", name, PixelTestType)
    return np.resize(names, count)


def get_test_terms(types: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `PixelTests.signs` and `PixelTests.output_operations` for an array of test types."""
    columns = zip(*map(_SIGNS_AND_OPERATIONS.get, types), strict=True)
    signs, operations = (np.array(column, np.int32) for column in columns)
    return signs.T[: signs.any(0).sum()], operations


class _PixelTestFeatures(QuantizedFeatures):
    reader: PixelTests

    def read_tests(self, rows: jax.Array, tests: jax.Array) -> jax.Array:
        return self.reader.read_features(self.matrix, rows, tests >> 1)

    def compute_row_hashes(self) -> jax.Array:
        # Hashing every entry of overlapping windows would cost as much as copying them.
        is_windowed = isinstance(self.matrix, Windows)
        return hash_rows(_read_feature_subset(self) if is_windowed else self.matrix)


@jit
def _read_feature_subset(features: _PixelTestFeatures) -> jax.Array:
    feature_count = len(features.reader.output_operations)
    subset = np.linspace(0, feature_count - 1, _HASHED_FEATURE_COUNT, dtype=np.int32)
    rows = lax.iota(np.int32, len(features.matrix))[:, None]
    return features.read_tests(rows, jnp.asarray(2 * subset))
