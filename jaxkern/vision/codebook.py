"""Visual words from the leaves of extremely randomized trees (Moosmann, Triggs and Jurie)."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_consistent_length

from jaxkern import trees
from jaxkern.estimators.validation import draw_seed, encode_labels
from jaxkern.imaging import channels
from jaxkern.imaging.intensity import IntensityNormalization
from jaxkern.imaging.resizing import pad_image
from jaxkern.imaging.validation import validate_image, validate_image_list
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.pickling import register_pickling
from jaxkern.support.progress import map_with_progress
from jaxkern.support.typing import ArrayLike, RandomState
from jaxkern.trees.features.pixel_tests import PixelTests
from jaxkern.trees.features.windows import Windows, count_window_positions
from jaxkern.vision.base import Images, VisionEstimator
from jaxkern.vision.feature_maps import compute_feature_maps

DESCRIPTOR_SHAPE = 4, 4
"""The rows and columns of cells in a descriptor."""
_BATCH_PIXELS = 2**20
# Nodes split down to this fraction of the mean sample count per word, before the trees are pruned.
_MIN_SPLIT_FRACTION = 0.25


@register_pickling
class Vocabulary(NamedTuple):
    """A forest whose leaves are the visual words."""

    forest: trees.Forest
    node_words: np.ndarray
    """The word index of each node. Only the entries of leaves are used."""

    @property
    def word_count(self) -> int:
        """The number of leaves in all trees."""
        return int(self.node_words[-1]) + 1

    def assign_words(self, maps: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the (rows, columns, n_trees) words of the descriptors in each feature map."""
        leaves = np.asarray(self.forest.apply(Windows.from_maps(maps, DESCRIPTOR_SHAPE)))
        grids = [count_window_positions(array.shape, DESCRIPTOR_SHAPE) for array in maps]
        offsets = np.prod(grids, 1).cumsum()[:-1]
        nodes = leaves + self.forest.roots[:-1]
        map_words = np.split(self.node_words.take(nodes), offsets)
        return [words.reshape(*grid, -1) for words, grid in zip(map_words, grids, strict=True)]

    def compute_histograms(self, maps: Sequence[np.ndarray]) -> np.ndarray:
        """Return the (n_maps, n_words) relative frequencies of the words."""
        map_words = self.assign_words(maps)
        counts = [np.bincount(words.ravel(), minlength=self.word_count) for words in map_words]
        return (counts / np.sum(counts, 1, keepdims=True)).astype(np.float32)


class ForestCodebook(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, VisionEstimator[Vocabulary]
):
    """Encode images of any size as normalized histograms of visual words.

    A descriptor is a square of 4 x 4 cells, with the color, gradients and contrast of each cell.
    One descriptor starts at every cell. Extremely randomized trees learn to predict the label of an
    image from its descriptors, and each tree assigns a descriptor one word: its leaf.

    Parameters
    ----------
    n_words : int, default=1000
        The maximum number of words in all trees together, at least `2 * n_trees`. There are fewer
        if the descriptors do not support that many splits.
    n_trees : int, default=5
        The number of trees.
    cell : int, default=4
        The side length of a cell in pixels.
    n_descriptors : int, default=200000
        The maximum number of training descriptors. Every image contributes the same number.
    random_state : int, numpy.random.RandomState or None, default=None
        The seed for sampling descriptors and growing trees.
    verbose : bool, optional
        Whether to show a progress bar. By default, slow calls show one on a terminal.

    Attributes
    ----------
    n_words_ : int
        The length of a histogram.
    """

    def __init__(
        self,
        n_words: int = 1000,
        *,
        n_trees: int = 5,
        cell: int = 4,
        n_descriptors: int = 200_000,
        random_state: RandomState = None,
        verbose: bool | None = None,
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, X: Images, y: ArrayLike) -> Self:
        """Grow the trees whose leaves are the words.

        Parameters
        ----------
        X : list or array of images
            Each has shape (height, width) or (height, width, 3). The sizes may differ.
        y : array of shape (n_images,)
            The class of each image. There must be at least two classes.

        Returns
        -------
        ForestCodebook
            This estimator.
        """
        self._validate_counts("n_words", "n_trees", "cell", "n_descriptors")
        if self.n_words < 2 * self.n_trees:
            raise ValueError(f"n_words={self.n_words} must be >= 2 * n_trees={self.n_trees}.")
        self._require_target(y)
        images, (classes, labels) = validate_image_list(X, "X"), encode_labels(y)
        check_consistent_length(images, labels)
        if len(classes) < 2:
            raise ValueError(f"y must contain at least 2 classes, got {classes.tolist()}.")
        with self._restore_state_on_error():
            self.intensity_normalization_ = IntensityNormalization.from_images(images)
            self._cell_size, batches = int(self.cell), _split_into_batches(images)
            maps = map_with_progress(self.descriptor_maps, batches, "Descriptors", self.verbose)
            self.model_ = self._fit_vocabulary(list(itertools.chain(*maps)), labels)
            self.n_words_ = self._n_features_out = self.model_.word_count
        return self

    @gather_sharded_arguments
    def transform(self, X: Images) -> np.ndarray:
        """Compute the word histogram of each image.

        Parameters
        ----------
        X : list or array of images
            Each has shape (height, width) or (height, width, 3). The sizes may differ.

        Returns
        -------
        ndarray of shape (n_images, n_words_)
            Relative frequencies in float32. Each row sums to one.
        """
        model, batches = self._fitted_model, _split_into_batches(validate_image_list(X, "X"))

        def encode_batch(images: list[np.ndarray]) -> np.ndarray:
            return model.compute_histograms(self.descriptor_maps(images))

        return np.concatenate(map_with_progress(encode_batch, batches, "Words", self.verbose))

    @gather_sharded_arguments
    def words(self, image: ArrayLike) -> np.ndarray:
        """Assign words to all descriptors of one image.

        Parameters
        ----------
        image : array of shape (height, width) or (height, width, 3)
            The image.

        Returns
        -------
        ndarray of shape (n_rows, n_columns, n_trees)
            For the descriptor that starts at each cell, its word index in each tree.
        """
        model = self._fitted_model
        return model.assign_words(self.descriptor_maps([validate_image(image, "image")]))[0]

    @gather_sharded_arguments
    def descriptor_maps(self, pictures: list[np.ndarray]) -> list[np.ndarray]:
        """Compute the cell features that descriptors consist of.

        Parameters
        ----------
        pictures : list of ndarray
            Images of shape (height, width) or (height, width, 3).

        Returns
        -------
        list of ndarray of shape (n_rows, n_columns, n_channels)
            One feature map per image. A map smaller than one descriptor is padded to 4 x 4 cells.
        """
        images = self._normalize_images(pictures)
        return list(map(_pad_map, compute_feature_maps(_compute_features, images, self._cell_size)))

    def _fit_vocabulary(self, maps: list[np.ndarray], labels: np.ndarray) -> Vocabulary:
        seed, leaf_count = draw_seed(self.random_state), int(self.n_words // self.n_trees)
        rng = np.random.default_rng(seed)
        grids = [count_window_positions(array.shape, DESCRIPTOR_SHAPE) for array in maps]
        count_per_map = int(np.clip(self.n_descriptors // len(maps), 1, np.prod(grids, 1).max()))
        indices = (np.resize(rng.permutation(size), count_per_map) for size in np.prod(grids, 1))
        corners = list(map(np.unravel_index, indices, grids))
        descriptors = Windows.from_maps(maps, DESCRIPTOR_SHAPE, corners)
        forest = trees.fit_forest_classifier(
            descriptors,
            labels.repeat(count_per_map),
            patch_tests=PixelTests.from_pixels(descriptors.window_shape),
            n_estimators=int(self.n_trees),
            splitter="random",
            max_features=16,
            max_leaf_nodes=leaf_count,
            min_samples_split=max(2, int(_MIN_SPLIT_FRACTION * len(descriptors) / leaf_count)),
            bootstrap=False,
            verbose=self.verbose,
            key=seed,
        )
        is_leaf = forest.child[: forest.roots[-1]] == np.arange(forest.roots[-1])
        return Vocabulary(forest, is_leaf.cumsum(dtype=np.int32) - 1)


def _split_into_batches(images: list[np.ndarray]) -> list[list[np.ndarray]]:
    """Return consecutive groups of images with about `_BATCH_PIXELS` pixels each."""
    batch_ids = np.cumsum([image.shape[0] * image.shape[1] for image in images]) // _BATCH_PIXELS
    offsets = [0, *np.flatnonzero(np.diff(batch_ids)) + 1, len(images)]
    return [images[start:end] for start, end in itertools.pairwise(offsets)]


def _compute_features(image: jax.Array, cell_size: int) -> jax.Array:
    return channels.quantize_channels(channels.compute_appearance_channels(image, cell_size))


def _pad_map(array: np.ndarray) -> np.ndarray:
    """Return the feature map, padded if it is smaller than one descriptor."""
    shape = tuple(map(max, array.shape, DESCRIPTOR_SHAPE))
    return array if shape == array.shape[:2] else pad_image(array, shape)
