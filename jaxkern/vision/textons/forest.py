"""The first stage: a forest of tests on the colors around each pixel, whose leaves are textons."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import numpy as np

from jaxkern import trees
from jaxkern.imaging import channels
from jaxkern.support.pickling import register_pickling
from jaxkern.trees.features.pixel_tests import PixelTests, cycle_test_types, get_test_terms
from jaxkern.trees.features.windows import Windows
from jaxkern.vision.feature_maps import compute_feature_maps, pad_border

_TEST_TYPES = "value", "sum", "difference", "absolute_difference"
_TEST_COUNT = 4096
# The context stage receives the paths through this many levels of this many trees.
_CODE_DEPTH, _CODE_TREES = 3, 2


class StageTask(NamedTuple):
    """The training pixels of one stage."""

    pixels: list[np.ndarray]
    """The (2, n_pixels) rows and columns in each image."""
    seed: int
    fit_forest: Callable[..., trees.Forest]
    """`trees.fit_forest_classifier`, with the labels, weights and shared options already bound."""


@register_pickling
class TextonStage(eqx.Module):
    """A forest that classifies each pixel of the maps of `compute_color_maps`."""

    forest: trees.Forest
    path_codes: np.ndarray
    """For each node, the first `_CODE_DEPTH` branches from the root, as the bits of an integer."""

    @classmethod
    def fit(cls, maps: list[np.ndarray], task: StageTask, patch_size: int, max_depth: int) -> Self:
        """Fit the stage to the patches around the sampled pixels of each color map."""
        patches = _extract_patches(maps, patch_size, task.pixels)
        signs, output_operations = get_test_terms(cycle_test_types(_TEST_TYPES, _TEST_COUNT))
        rng, shape = np.random.default_rng(task.seed), patches.window_shape
        # The tests are concentrated near the center, and half of them use a single channel.
        radii = patch_size // 2 * rng.random(_TEST_COUNT) ** 1.5
        offsets = np.round(radii * rng.uniform(-1, 1, (2, *signs.shape)))
        rows, columns = (patch_size // 2 + offsets).astype(np.int32)
        planes = rng.integers(shape[2], size=signs.shape)
        planes = np.where(rng.random(_TEST_COUNT) < 0.5, planes[0], planes)
        indices = np.ravel_multi_index((rows, columns, planes), shape).astype(np.int32)
        tests = PixelTests(shape, indices, signs, output_operations)
        forest = task.fit_forest(patches, patch_tests=tests, max_features=64, max_depth=max_depth)
        return cls(forest, _compute_path_codes(forest))

    def predict_proba(self, colors: np.ndarray) -> np.ndarray:
        """Return the (height, width, n_classes) mean of the leaves' class distributions."""
        probabilities = self.forest.predict_proba(self._extract_all_patches(colors))
        return np.asarray(probabilities, np.float32).reshape(*colors.shape[:2], -1)

    def compute_leaves(self, colors: np.ndarray) -> np.ndarray:
        """Return the (height, width, n_trees) leaves, as indices into all nodes of the forest."""
        leaves = np.asarray(self.forest.apply(self._extract_all_patches(colors)))
        return (leaves + self.forest.roots[:-1]).reshape(*colors.shape[:2], -1)

    def encode_path_codes(self, colors: np.ndarray) -> np.ndarray:
        """Return the concatenated one-hot path codes of each pixel in the first `_CODE_TREES`."""
        forest = dataclasses.replace(self.forest, roots=self.forest.roots[: _CODE_TREES + 1])
        codes = self.path_codes[TextonStage(forest, self.path_codes).compute_leaves(colors)]
        return np.eye(2**_CODE_DEPTH, dtype=np.float32)[codes].reshape(*colors.shape[:2], -1)

    def compute_histogram(self, leaves: np.ndarray) -> np.ndarray:
        """Return the fraction of pixels that visit each node, from (n_pixels, n_trees) leaves."""
        parents = self.forest.parents()
        has_parent = parents != np.arange(len(parents))
        total = frontier = np.bincount(leaves.ravel(), minlength=len(parents)) / max(len(leaves), 1)
        while frontier.any():
            frontier = np.bincount(parents, frontier * has_parent, len(parents))
            total = total + frontier
        return total

    def _extract_all_patches(self, colors: np.ndarray) -> Windows:
        return _extract_patches([colors], self.forest.reader.shape[0], None)


def compute_color_maps(images: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the quantized brightness and opponent colors of each pixel of each image."""
    return compute_feature_maps(_compute_color_features, images, 1)


def _compute_path_codes(forest: trees.Forest) -> np.ndarray:
    parents = forest.parents()
    nodes, codes = np.arange(len(parents)), np.zeros(len(parents), np.int32)
    # From leaf to root, each branch enters as the lowest bit, and the deepest branch is dropped.
    while (has_parent := parents[nodes] != nodes).any():
        first_siblings = forest.child[parents[nodes]]
        extended_codes = 2 * codes + nodes - first_siblings
        codes = np.where(has_parent, extended_codes, codes)
        nodes, codes = parents[nodes], codes % 2**_CODE_DEPTH
    return codes.astype(np.int32)


def _compute_color_features(image: jax.Array, _cell_size: int) -> jax.Array:
    return channels.quantize_channels(channels.compute_opponent_colors(image))


def _extract_patches(
    maps: Sequence[np.ndarray], patch_size: int, pixels: list[np.ndarray] | None
) -> Windows:
    padded = [pad_border(array, patch_size // 2, "symmetric") for array in maps]
    return Windows.from_maps(padded, (patch_size, patch_size), pixels)
