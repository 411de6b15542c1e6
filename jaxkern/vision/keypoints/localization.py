"""Locating the model image in a frame, from the frame's recognized blobs."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxkern.imaging.blobs import Blobs
from jaxkern.imaging.scale_space import ScaleSpace, compute_level_sigma
from jaxkern.support.compilation import jit
from jaxkern.support.indexing import concatenate_rows, take_rows
from jaxkern.support.padding import round_up_to_bucket
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Array
from jaxkern.vision.keypoints import homographies
from jaxkern.vision.keypoints.alignment import Alignment, Template, align_homography
from jaxkern.vision.keypoints.detection import CANDIDATE_CELL_SIZE, Scene
from jaxkern.vision.keypoints.homographies import Correspondences
from jaxkern.vision.keypoints.model import KeypointModel
from jaxkern.vision.keypoints.symmetries import Symmetries, propose_symmetries

_ALIGNMENT_POINT_COUNT = 256
_FINE_OCTAVES = 2
# By chance, a frame has up to 7 inliers, and up to a quarter of its patches have this correlation.
_MIN_CORRELATION = 0.75
_MIN_INLIERS, _CONFIDENT_INLIERS = 8, 20
# An object counts as occluded if a smaller fraction of its patches reaches `_MIN_CORRELATION`.
_UNOCCLUDED_FRACTION = 0.4
# The standard error of the model's corners must be below one of these: in unit coordinates, or in
# the frame's pixels. Actual errors are about 5 times the standard error.
_MAX_UNIT_ERROR, _MAX_PIXEL_ERROR = 0.004, 0.4
_MAX_CORRECTIONS = 8


@register_pickling
class Location(NamedTuple):
    """The result of `KeypointRecognizer.locate`.

    Attributes
    ----------
    homography : ndarray of shape (3, 3) or None
        Maps (x, y, 1) in the model image to the frame. None if the object is absent, or if its
        visible part does not determine the homography.
    matches : ndarray of shape (n_matches, 2, 2)
        For each match, an (x, y) in the model image and an (x, y) in the frame, sorted by
        decreasing confidence.
    inliers : ndarray of bool of shape (n_matches,)
        Which matches are consistent with `homography`.
    """

    homography: np.ndarray | None
    matches: np.ndarray
    inliers: np.ndarray


class Locator:
    """A keypoint model, with the data that every frame needs precomputed and on the device."""

    def __init__(self, model: KeypointModel):
        classifiers = jax.device_put(model.classifiers, may_alias=True)
        self.model = dataclasses.replace(model, classifiers=classifiers)
        size = np.array(model.image.shape[::-1], np.float32)
        center, radius = (size - 1) / 2, size.max() / 2
        self.points = (np.c_[model.keypoints.x, model.keypoints.y] - center) / radius
        self.sigmas = compute_level_sigma(model.keypoints.levels) / radius
        self.alignment_points = self.points[:_ALIGNMENT_POINT_COUNT]
        scene = Scene.from_image(model.image, CANDIDATE_CELL_SIZE)
        self.template = jax.device_put(Template(scene.space, center, radius, self.alignment_points))
        self.corners = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]]) * center / radius
        self.symmetries = self._find_symmetries(scene, center, radius)
        self.input_to_unit = np.diag([model.image_scale / radius] * 2 + [1])
        self.input_to_unit[:2, 2] = (model.image_scale / 2 - 0.5 - center) / radius

    def locate_model(self, frame: np.ndarray) -> Location:
        """Return the location in a validated frame.

        Each finer octave has 4 times as many blobs, and is classified only if the coarser octaves
        give fewer than `_CONFIDENT_INLIERS` inliers.
        """
        scene, recognitions, locations = Scene.from_image(frame), [], []
        blob_octaves = np.minimum(scene.blobs.levels // 2, _FINE_OCTAVES)
        for octave in range(_FINE_OCTAVES, -1, -1):
            subset = scene.select_blobs(blob_octaves == octave)
            recognitions.append((subset.blobs, *self.model.recognize_blobs(subset)))
            locations.append(self._locate_from_blobs(scene, *concatenate_rows(recognitions)))
            if locations[-1].inliers.sum() >= _CONFIDENT_INLIERS:
                break
        # Ties go to the finest octave.
        return max(reversed(locations), key=lambda a: (a.homography is not None, a.inliers.sum()))

    def _locate_from_blobs(
        self, scene: Scene, blobs: Blobs, labels: np.ndarray, confidences: np.ndarray
    ) -> Location:
        # Retain the most confident blob of each keypoint, in order of decreasing confidence.
        order = np.argsort(-confidences, stable=True)
        order = order[np.sort(np.unique(labels[order], return_index=True)[1])]
        blobs, labels = take_rows((blobs, labels), order)
        positions, sigmas = np.c_[blobs.x, blobs.y], compute_level_sigma(blobs.levels)
        matches = np.stack([self.model.get_input_coordinates(labels), positions], 1)
        not_located = Location(None, matches, np.zeros(len(labels), bool))
        if len(labels) < _MIN_INLIERS:
            return not_located
        pairs = Correspondences(self.points[labels], positions, self.sigmas[labels], sigmas)
        # The padding of the model points is finite, because their Jacobians are summed.
        pairs = Correspondences(*map(self._pad_rows, pairs, (0, np.nan, np.nan, np.nan)))
        initial = homographies.estimate_homography(pairs)
        alignment, errors = self._align_homography(scene, initial, pairs)
        correlations = np.asarray(alignment.correlations)
        # An occluded object has few similar patches, so it requires more inliers.
        min_similar = _UNOCCLUDED_FRACTION * np.isfinite(correlations).sum()
        is_occluded = (correlations > _MIN_CORRELATION).sum() < min_similar
        if (errors <= 1).sum() < (_CONFIDENT_INLIERS if is_occluded else _MIN_INLIERS):
            return not_located
        for _ in range(_MAX_CORRECTIONS):
            is_similar = alignment.correlations > _MIN_CORRELATION
            if is_similar.sum() < _CONFIDENT_INLIERS:
                break
            symmetry = self.symmetries.find_ambiguous(alignment.correlations, is_similar)
            if symmetry is None and self._is_determined(alignment):
                homography = np.asarray(alignment.homography) @ self.input_to_unit
                return Location(homography / homography[2, 2], matches, errors[: len(labels)] <= 1)
            if symmetry is None:
                break
            initial = (alignment.homography @ np.linalg.inv(symmetry)).astype(np.float32)
            alignment, errors = self._align_homography(scene, initial, pairs)
        return not_located

    def _align_homography(
        self, scene: Scene, initial: Array, pairs: Correspondences
    ) -> tuple[Alignment, np.ndarray]:
        """Return the alignment and the reprojection errors of `pairs`, as NumPy arrays."""
        size = np.array(scene.shape[::-1], np.float32)
        return jax.device_get(_refine_homography(self.template, scene.space, size, initial, pairs))

    def _is_determined(self, alignment: Alignment) -> bool:
        """Return whether the visible patches determine the homography over the entire model."""
        terms = alignment.hessians, alignment.negative_gradients
        error = homographies.estimate_corner_error(self.alignment_points, *terms, self.corners)
        homography = np.asarray(alignment.homography, np.float64)
        scale = abs(np.linalg.det(homography / homography[2, 2])) ** 0.5
        return bool(error <= _MAX_UNIT_ERROR or error * scale <= _MAX_PIXEL_ERROR)

    def _find_symmetries(self, scene: Scene, center: np.ndarray, radius: np.float32) -> Symmetries:
        keypoints = take_rows(self.model.keypoints, slice(_ALIGNMENT_POINT_COUNT))
        to_pixels = np.array([[radius, 0, center[0]], [0, radius, center[1]], [0, 0, 1]])
        points, sigmas = self._pad_rows(self.points, np.nan), self._pad_rows(self.sigmas, np.nan)
        pairs, transforms, correlations = Correspondences(points, points, sigmas, sigmas), [], []
        for a, b in propose_symmetries(scene, keypoints):
            similarity = np.array([[a.real, -a.imag, b.real], [a.imag, a.real, b.imag], [0, 0, 1]])
            initial = (similarity @ to_pixels).astype(np.float32)
            alignment, _ = self._align_homography(scene, initial, pairs)
            symmetry = np.linalg.solve(to_pixels, alignment.homography)
            # Along a straight edge, a proposal can converge to the identity.
            is_identity = np.allclose(symmetry / symmetry[2, 2], np.eye(3), atol=2 / radius)
            similar_count = (alignment.correlations > _MIN_CORRELATION).sum()
            if similar_count >= _MIN_INLIERS and not is_identity:
                transforms.append(symmetry)
                correlations.append(np.nan_to_num(alignment.correlations))
        return Symmetries(np.array(transforms), np.reshape(correlations, (-1, len(keypoints.x))))

    def _pad_rows(self, array: Array, fill_value: float) -> np.ndarray:
        """Pad to a row count that depends only on the model, so that no frame recompiles."""
        shape = round_up_to_bucket(len(self.points)), *array.shape[1:]
        padded = np.full(shape, fill_value, np.float32)
        padded[: len(array)] = array
        return padded


@jit
def _refine_homography(
    template: Template, frame: ScaleSpace, size: Array, initial: jax.Array, pairs: Correspondences
) -> tuple[Alignment, jax.Array]:
    alignment = align_homography(template, frame, size, initial)
    return alignment, homographies.compute_reprojection_errors(pairs, alignment.homography)
