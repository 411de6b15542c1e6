"""Selecting the keypoints of a model image, and training classifiers on random views of them."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from jaxkern import trees
from jaxkern.imaging import intensity
from jaxkern.imaging.blobs import Blobs
from jaxkern.imaging.resizing import resize_image
from jaxkern.support.indexing import concatenate_rows, take_rows
from jaxkern.support.progress import map_with_progress
from jaxkern.vision.keypoints import viewpoints
from jaxkern.vision.keypoints.detection import CANDIDATE_CELL_SIZE, Scene
from jaxkern.vision.keypoints.model import KeypointModel, extract_patch_groups
from jaxkern.vision.keypoints.views import View, render_random_view

Method = Literal["trees", "ferns", "two-stage"]
Rows = TypeVar("Rows", np.ndarray, tuple[np.ndarray, ...])

MIN_KEYPOINTS = 20
# Finer detail is lost in strongly tilted or distant views, and other views do not require it.
_MAX_MODEL_PIXELS = 400**2
_MAX_PATCHES_PER_VIEW = 768
_VIEWPOINT_CLASSES, _VIEWPOINT_TREES = 5, 8
_FERNS_PER_TREE = 3
# The number of views in each training stage, relative to `n_views`. The name of a stage is part of
# the seed of its views, so the stages use disjoint views, and renaming one changes the models.
_VIEW_FRACTIONS = {"Keypoints": 0.12, "Viewpoints": 0.3, "Calibration": 0.04, "Views": 1}


class KeypointTrainer(NamedTuple):
    """The validated parameters of `KeypointRecognizer`, and the training procedure."""

    method: Method
    n_keypoints: int
    n_views: int
    n_trees: int
    verbose: bool | None
    seed: int

    def fit_model(self, image: np.ndarray) -> KeypointModel:
        """Return the model of a validated image, or raise ValueError if it has few keypoints."""
        scale = np.float64(min(1.0, (_MAX_MODEL_PIXELS / image.shape[0] / image.shape[1]) ** 0.5))
        image = np.asarray(intensity.compute_normalized_luma(resize_image(image, float(scale))))
        keypoints = self._select_stable_keypoints(image)
        first_stage = self._fit_viewpoint_classifier(image) if self.method == "two-stage" else None

        def extract_samples(view: View) -> tuple[np.ndarray, ...]:
            labels = view.label_blobs(keypoints)
            indices = _subsample_evenly(np.flatnonzero(labels >= 0))
            return *extract_patch_groups(view.scene, first_stage, indices), labels[indices]

        patches, groups, labels = self._map_views(extract_samples, image, "Views")
        classifiers = []
        for group in range(_VIEWPOINT_CLASSES if first_stage else 1):
            # A viewpoint class without samples is trained on all samples.
            rows = groups == group if group in groups else slice(None)
            classifiers.append(self._fit_classifier(patches[rows], labels[rows]))
        return KeypointModel(image, scale, keypoints, tuple(classifiers), first_stage)

    def _select_stable_keypoints(self, image: np.ndarray) -> Blobs:
        """Return the blobs that are detected in the most views."""
        candidates = Scene.from_image(image, CANDIDATE_CELL_SIZE).blobs
        counts = np.zeros(len(candidates.x), int)
        if len(counts):
            labels = self._map_views(lambda view: view.label_blobs(candidates), image, "Keypoints")
            counts = np.bincount(labels[labels >= 0], minlength=len(counts))
        if (stable_count := np.count_nonzero(counts)) < MIN_KEYPOINTS:
            raise ValueError(
                f"image has {stable_count} stable keypoints, and at least {MIN_KEYPOINTS} are "
                "required. It is too small or too uniform."
            )
        order = np.argsort(-counts, stable=True)
        return take_rows(candidates, order[: min(stable_count, self.n_keypoints)])

    def _fit_viewpoint_classifier(self, image: np.ndarray) -> viewpoints.ViewpointClassifier:
        def extract_samples(view: View) -> tuple[np.ndarray, ...]:
            indices = _subsample_evenly(np.arange(len(view.scene.blobs.x)))
            patches, frames = view.scene.select_blobs(indices).extract_patches()
            return patches, viewpoints.compute_tilts(view.to_model @ frames)

        patches, tilts = self._map_views(extract_samples, image, "Viewpoints")
        class_tilts = viewpoints.cluster_tilts(tilts, _VIEWPOINT_CLASSES)
        labels = viewpoints.find_nearest_tilts(class_tilts, tilts)
        forest = self._fit_forest(patches, labels, _VIEWPOINT_TREES)
        classifier = viewpoints.ViewpointClassifier(forest, class_tilts, gain=np.float64(1))

        def compute_moments(view: View) -> np.ndarray:
            estimates = classifier.estimate_tilts(view.scene)
            products = estimates.conj() * viewpoints.compute_tilts(view.to_model)
            return np.c_[products.real, abs(estimates) ** 2]

        # The gain is the least-squares slope of the true tilts on their estimates.
        product, square = self._map_views(compute_moments, image, "Calibration").sum(0)
        return dataclasses.replace(classifier, gain=product / square)

    def _fit_classifier(self, patches: np.ndarray, y: np.ndarray) -> trees.Forest | trees.Ferns:
        if self.method != "ferns":
            return self._fit_forest(patches, y, self.n_trees)
        fern_count = _FERNS_PER_TREE * self.n_trees
        ferns = trees.fit_ferns(patches, y, fern_count, patch_tests="comparison", key=self.seed)
        # Only incremental updates need the counts.
        return dataclasses.replace(ferns, counts=None)  # type: ignore[arg-type]

    def _fit_forest(self, patches: np.ndarray, y: np.ndarray, tree_count: int) -> trees.Forest:
        return trees.fit_forest_classifier(
            patches,
            y,
            patch_tests="difference",
            n_estimators=tree_count,
            splitter="random",
            max_features=4,
            min_samples_split=6,
            bootstrap=False,
            verbose=self.verbose,
            key=self.seed,
        )

    def _map_views(self, function: Callable[[View], Rows], image: np.ndarray, stage: str) -> Rows:
        """Apply `function` to the random views of a training stage, and concatenate the rows."""

        def process_view(index: int) -> Rows:
            return function(render_random_view(image, [self.seed, index, *stage.encode()]))

        indices = range(int(_VIEW_FRACTIONS[stage] * self.n_views) + 1)
        return concatenate_rows(map_with_progress(process_view, indices, stage, self.verbose))


def _subsample_evenly(indices: np.ndarray) -> np.ndarray:
    count = min(len(indices), _MAX_PATCHES_PER_VIEW)
    return indices[np.arange(count) * len(indices) // max(count, 1)]
