"""Training a part model, with data augmentation, hard negative mining and score calibration."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkern import trees
from jaxkern.imaging.resizing import pad_image, resize_image
from jaxkern.support.progress import map_with_progress
from jaxkern.trees.features.pixel_tests import PixelTests
from jaxkern.vision.feature_maps import pad_border
from jaxkern.vision.parts import search
from jaxkern.vision.parts.model import PartLayout, PartModel

_SHIFTED_COPIES = 2
# The forests for mining and calibration have this fraction of `n_trees`.
_AUXILIARY_FRACTION = 0.25
_MINING_OVERLAP = 0.5


class AugmentedWindows(NamedTuple):
    """The feature maps of the training windows and of their shifted and mirrored copies."""

    maps: list[np.ndarray]
    is_object: np.ndarray
    source_indices: np.ndarray
    """The position of each entry's original window within its class, counted from 1."""


class PartTrainer(NamedTuple):
    """The validated parameters of `PartDetector`, and the training procedure."""

    layout: PartLayout
    n_trees: int
    mirror: bool
    mining_rounds: int
    verbose: bool | None
    seed: int

    def fit_model(
        self, windows: list[np.ndarray], is_object: np.ndarray, backgrounds: Sequence[np.ndarray]
    ) -> PartModel:
        """Return the model of grayscale windows, which include at least 2 of each class."""
        for _ in range(self.mining_rounds if backgrounds else 0):
            model = self._fit_forest(self._augment_windows(windows, is_object), _AUXILIARY_FRACTION)
            negatives = self._mine_hard_negatives(model, backgrounds, int(is_object.sum()))
            windows, is_object = windows + negatives, np.pad(is_object, (0, len(negatives)))
        data = self._augment_windows(windows, is_object)
        model = self._fit_forest(data, tree_fraction=1)
        return dataclasses.replace(model, score_offset=self._calibrate_offset(data))

    def _augment_windows(
        self, windows: list[np.ndarray], is_object: np.ndarray
    ) -> AugmentedWindows:
        """Add copies that are shifted by up to half a cell, the maximum error of the search."""
        (height, width), margin = self.layout.window_shape, self.layout.cell_size // 2
        rng, copies = np.random.default_rng(self.seed), list(windows)
        for window in windows * _SHIFTED_COPIES:
            top, left = rng.integers(2 * margin + 1, size=2)
            copies.append(pad_border(window, margin)[top : top + height, left : left + width])
        copies += [window[:, ::-1] for window in copies] if self.mirror else []
        source_indices = np.where(is_object, is_object.cumsum(), (~is_object).cumsum())
        repeated = (np.resize(array, len(copies)) for array in (is_object, source_indices))
        return AugmentedWindows(self.layout.compute_feature_maps(copies), *repeated)

    def _fit_forest(
        self, data: AugmentedWindows, tree_fraction: float, mask: np.ndarray | bool = True
    ) -> PartModel:
        """Return an uncalibrated model of the windows in `mask`."""
        part_count, parts = len(self.layout.part_corners), self.layout.extract_parts(data.maps)
        forest = trees.fit_forest_classifier(
            parts,
            np.where(data.is_object[:, None], np.arange(part_count), part_count).ravel(),
            sample_weight=np.broadcast_to(mask, len(data.maps)).repeat(part_count),
            patch_tests=PixelTests.from_pixels(parts.window_shape),
            n_estimators=max(1, int(tree_fraction * self.n_trees)),
            max_features=32,
            min_samples_split=8,
            bootstrap=False,
            verbose=self.verbose,
            key=self.seed,
        )
        return PartModel(forest, np.float64(0), self.layout)

    def _calibrate_offset(self, data: AugmentedWindows) -> np.float64:
        """Return the score that is equally many standard deviations from both class means.

        The scores come from 2-fold cross-validation. All copies of a window are in the same fold.
        """
        is_odd = data.source_indices % 2 == 1
        even, odd = (
            self._fit_forest(data, _AUXILIARY_FRACTION, mask) for mask in (~is_odd, is_odd)
        )
        scores = np.where(is_odd, even.score_windows(data.maps), odd.score_windows(data.maps))
        classes = scores[data.is_object], scores[~data.is_object]
        means, deviations = np.array([(a.mean(), a.std() + 1e-6) for a in classes], np.float64).T
        return np.average(means, weights=1 / deviations)

    def _mine_hard_negatives(
        self, model: PartModel, backgrounds: Sequence[np.ndarray], count: int
    ) -> list[np.ndarray]:
        """Return the `count` windows of `backgrounds` with the highest scores."""
        shape = self.layout.window_shape

        def search_scene(scene: np.ndarray) -> list[tuple[float, np.ndarray, np.ndarray]]:
            scales = search.list_default_scales(scene.shape, shape)
            candidates = search.find_candidates(model, scene, scales, verbose=False)
            boxes, scores = search.select_detections(candidates, -np.inf, _MINING_OVERLAP, count)
            return [(score, scene, box) for score, box in zip(scores, boxes, strict=True)]

        results = map_with_progress(search_scene, backgrounds, "Mining", self.verbose)
        detections = sorted(itertools.chain(*results), key=lambda detection: -detection[0])
        return [_crop_window(scene, box, shape) for _, scene, box in detections[:count]]


def _crop_window(scene: np.ndarray, box: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the contents of `box`, resized to `shape`. The scene's border is repeated outward."""
    rows, columns = (np.arange(box[k], box[k + 2]).clip(0, scene.shape[k] - 1) for k in (0, 1))
    window = resize_image(scene[np.ix_(rows, columns)], shape[0] / len(rows))
    return pad_image(window[: shape[0], : shape[1]], shape)
