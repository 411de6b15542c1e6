"""Segmentation and categorization on MSRC. Odd indices are for training, even ones for testing."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxkern as jk
from bench import datasets
from bench.cases import TimedCall
from bench.datasets import Split
from jaxkern.support import threads
from jaxkern.vision.codebook import DESCRIPTOR_SHAPE

_TRAINING_PIXELS = 200_000
_CLUSTERED_DESCRIPTORS = 50_000
_BATCH_IMAGES = 30
_MAX_FOLDS = 5


def load_msrc(step: int, by_pixel: bool) -> Split:
    """Return the images, with label maps if `by_pixel` and else with categories."""
    images = datasets.load_images("msrc_v2_subset", "image")
    if by_pixel:
        labels = datasets.load_images("msrc_v2_subset", "label")
    else:
        labels = datasets.load_arrays("msrc_v2_subset")["category"]
    train, test = slice(1, None, 2 * step), slice(0, None, 2 * step)
    return Split(images[train], labels[train], images[test], labels[test])


def prepare_textons(data: Split) -> TimedCall:
    """Return a call that fits a `TextonForest` and segments the test images."""
    return lambda: jk.vision.TextonForest(random_state=0).fit(data.x, data.y).predict(data.x_test)


def prepare_filter_bank(data: Split) -> TimedCall:
    """Return the segmentation with scikit-learn's forest on scikit-image's multiscale features."""
    from skimage.feature import multiscale_basic_features
    from sklearn.ensemble import RandomForestClassifier

    def compute_features(image: np.ndarray) -> np.ndarray:
        return multiscale_basic_features(image, channel_axis=-1).reshape(image[..., 0].size, -1)

    def fit_and_predict() -> list[np.ndarray]:
        y = np.concatenate([labels.ravel() for labels in data.y])
        rows = np.random.default_rng(0).permutation(np.flatnonzero(y))[:_TRAINING_PIXELS]
        x = np.concatenate(list(map(compute_features, data.x)))[rows]
        forest = RandomForestClassifier(n_jobs=-1, random_state=0).fit(x, y[rows])
        return [
            forest.predict(compute_features(image)).reshape(image.shape[:2])
            for image in data.x_test
        ]

    return fit_and_predict


def compute_pixel_error(data: Split, predictions: list[np.ndarray]) -> float:
    """Return the fraction of labeled test pixels that are misclassified."""
    pairs = zip(data.y_test, predictions, strict=True)
    return np.concatenate([(expected != actual)[expected > 0] for expected, actual in pairs]).mean()


def prepare_forest_words(data: Split) -> TimedCall:
    """Return a call that computes the word histograms of the training and then the test images."""
    codebook = jk.vision.ForestCodebook(random_state=0).fit(data.x, data.y)
    return lambda: codebook.transform(data.x + data.x_test)


def prepare_kmeans_words(data: Split) -> TimedCall:
    """Return the histograms with k-means, on the descriptors and word count of `ForestCodebook`."""
    from sklearn.cluster import KMeans

    codebook = jk.vision.ForestCodebook(random_state=0).fit(data.x, data.y)

    def compute_descriptors(images: list[np.ndarray]) -> list[np.ndarray]:
        batches = [images[k : k + _BATCH_IMAGES] for k in range(0, len(images), _BATCH_IMAGES)]
        batch_maps = threads.map_in_threads(
            codebook.descriptor_maps, batches, threads.count_cores()
        )
        grids = (
            sliding_window_view(np.float32(feature_map), (*DESCRIPTOR_SHAPE, feature_map.shape[2]))
            for feature_maps in batch_maps
            for feature_map in feature_maps
        )
        return [grid.reshape(-1, grid[0, 0].size) for grid in grids]

    sample = np.random.default_rng(0).permutation(np.concatenate(compute_descriptors(data.x)))
    kmeans = KMeans(codebook.n_words_, random_state=0).fit(sample[:_CLUSTERED_DESCRIPTORS])

    def compute_histograms() -> np.ndarray:
        descriptors = compute_descriptors(data.x + data.x_test)
        offsets = np.cumsum(list(map(len, descriptors)))[:-1]
        image_words = np.split(kmeans.predict(np.concatenate(descriptors)), offsets)
        return np.float32(
            [np.bincount(words, minlength=codebook.n_words_) / len(words) for words in image_words]
        )

    return compute_histograms


def compute_category_error(data: Split, histograms: np.ndarray) -> float:
    """Return the test error of an SVM with the intersection kernel and a cross-validated C."""
    from sklearn.model_selection import GridSearchCV

    train, test = np.split(histograms, [len(data.x)])
    fold_count = min(_MAX_FOLDS, np.unique(data.y, return_counts=True)[1].min())
    model = jk.SVC(kernel=jk.kernels.Intersection())
    search = GridSearchCV(model, {"C": [1, 10, 100]}, cv=fold_count)
    return 1 - search.fit(train, data.y).score(test, data.y_test)
