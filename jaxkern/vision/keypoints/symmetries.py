"""Translations and rotations that map much of the model image onto itself, as in a tiling."""

from typing import NamedTuple

import numpy as np

from jaxkern.imaging.blobs import Blobs
from jaxkern.support.typing import Array
from jaxkern.vision.keypoints.detection import Scene

_MIN_PATCH_CORRELATION = 0.8
_DUPLICATES_PER_KEYPOINT = 16
_MIN_PAIRS = 8
_MAX_PROPOSALS = 512
_MAX_SYMMETRIES = 24
# In pixels, and in radians for the orientation of a single patch.
_POSITION_TOLERANCE, _ANGLE_TOLERANCE = 4, 0.15
# A patch excludes a symmetry if its correlation with the frame exceeds its correlation with the
# transformed model by this margin.
_CORRELATION_MARGIN = 0.15
_MIN_EXCLUDING_COUNT, _MIN_EXCLUDING_FRACTION = 4, 0.2


class Symmetries(NamedTuple):
    """Approximate symmetries of the model image."""

    transforms: np.ndarray
    """Shape (n_symmetries, 3, 3), in unit coordinates."""
    correlations: np.ndarray
    """Shape (n_symmetries, n_keypoints): the correlation of each keypoint's patch with the patch
    that it maps to, or 0 if that is outside the model."""

    def find_ambiguous(self, correlations: Array, is_similar: Array) -> np.ndarray | None:
        """Return a symmetry under which the patches that match a frame would also match, or None.

        Of several, return that with the least overlap, which corrects the largest displacement.
        """
        is_distinct = self.correlations < correlations - _CORRELATION_MARGIN
        counts = (is_distinct & is_similar).sum(1)
        is_visible = np.isfinite(np.asarray(correlations))
        is_testable = (self.correlations < 1 - 2 * _CORRELATION_MARGIN) & is_visible
        required = np.maximum(_MIN_EXCLUDING_FRACTION * is_testable.sum(1), _MIN_EXCLUDING_COUNT)
        (indices,) = np.nonzero(counts < np.minimum(required, is_similar.sum() / 2))
        if not len(indices):
            return None
        return self.transforms[indices[self.correlations[indices].sum(1).argmin()]]


def propose_symmetries(scene: Scene, keypoints: Blobs) -> list[tuple[complex, complex]]:
    """Return each (a, b) for which a z + b maps many keypoints z = x + iy to similar patches."""
    sources, targets, rotations = _match_duplicates(scene, keypoints)
    # Every `step`-th pair proposes a rigid transform, and all pairs vote on it.
    step = max(1, len(sources) // _MAX_PROPOSALS)
    offsets = sources - sources[::step, None]
    errors = abs(targets[::step, None] + rotations[::step, None] * offsets - targets)
    votes = errors < _POSITION_TOLERANCE + _ANGLE_TOLERANCE / 2 * abs(offsets)
    votes &= abs(rotations - rotations[::step, None]) < _ANGLE_TOLERANCE
    proposals: list[tuple[complex, complex]] = []
    for _ in range(2 * _MAX_SYMMETRIES if len(sources) else 0):
        index = votes.sum(1).argmax()
        inliers = votes[index].copy()
        if inliers.sum() < _MIN_PAIRS or len(proposals) == _MAX_SYMMETRIES:
            break
        design = np.c_[sources, np.ones(len(sources))]
        for tolerance in (4 * _POSITION_TOLERANCE, _POSITION_TOLERANCE):
            factor, shift = np.linalg.lstsq(design[inliers], targets[inliers])[0]
            inliers = abs(factor * sources + shift - targets) < tolerance
        if inliers.sum() >= _MIN_PAIRS:
            proposals.append((factor, shift))
        votes[index], votes[:, inliers] = False, False
    return proposals


def _match_duplicates(scene: Scene, keypoints: Blobs) -> tuple[np.ndarray, ...]:
    """Pair each keypoint with the nearest other blobs that have a similar patch.

    Return the complex positions of both sides of the pairs, and their relative rotations.
    """
    sources, source_orientations, source_vectors = _describe_blobs(scene._replace(blobs=keypoints))
    targets, target_orientations, target_vectors = _describe_blobs(scene)
    distances = abs(sources[:, None] - targets)
    is_duplicate = (
        (source_vectors @ target_vectors.T > _MIN_PATCH_CORRELATION)
        & (keypoints.levels[:, None] == scene.blobs.levels)
        & (distances > _POSITION_TOLERANCE)
    )
    nearest = np.where(is_duplicate, distances, np.inf).argsort(1)[:, :_DUPLICATES_PER_KEYPOINT]
    rows, ranks = np.nonzero(np.take_along_axis(is_duplicate, nearest, 1))
    columns = nearest[rows, ranks]
    return sources[rows], targets[columns], target_orientations[columns] / source_orientations[rows]


def _describe_blobs(scene: Scene) -> tuple[np.ndarray, ...]:
    """Return the complex positions and orientations, and the patches as unit vectors."""
    patches, frames = scene.extract_patches()
    vectors = patches.reshape(len(patches), -1).astype(np.float32)
    vectors -= vectors.mean(1, keepdims=True)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)
    orientations = np.exp(1j * np.arctan2(frames[:, 1, 0], frames[:, 0, 0]))
    return np.asarray(scene.blobs.x + 1j * scene.blobs.y), orientations, vectors
