"""Multiscale sliding-window search with a part model, and non-maximum suppression."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxkern.imaging.boxes import suppress_non_maxima
from jaxkern.imaging.resizing import resize_image
from jaxkern.support.compilation import jit
from jaxkern.support.indexing import concatenate_rows, take_rows
from jaxkern.support.padding import pad_with_zeros, round_up_to_bucket
from jaxkern.support.pickling import register_pickling
from jaxkern.support.progress import map_with_progress
from jaxkern.vision.feature_maps import pad_border
from jaxkern.vision.parts.model import PartModel

_SCALE_STEP = 2**0.25
# A window may extend past the scene by this fraction of its height and width.
_MARGIN_FRACTION = 0.15

_suppress_non_maxima = jit(suppress_non_maxima, static_argnames="count")


@register_pickling
class Detections(NamedTuple):
    """The result of `PartDetector.detect`, sorted by decreasing score.

    Attributes
    ----------
    boxes : ndarray of shape (n_detections, 4)
        (top, left, bottom, right) in the scene's pixels. A box may extend slightly past the scene.
    scores : ndarray of shape (n_detections,)
        The window scores, on the scale of `PartDetector.decision_function`.
    """

    boxes: np.ndarray
    scores: np.ndarray


def list_default_scales(scene_shape: Sequence[int], window_shape: Sequence[int]) -> list[float]:
    """Return geometrically spaced scales, from 1 to the largest at which a window fits."""
    max_scale = np.divide(scene_shape, window_shape).min() / (1 - 2 * _MARGIN_FRACTION)
    step_count = int(np.log(max_scale) / np.log(_SCALE_STEP)) + 1
    return [_SCALE_STEP**step for step in range(max(1, step_count))]


def find_candidates(
    model: PartModel, scene: np.ndarray, scales: Sequence[float], verbose: bool | None
) -> Detections:
    """Return the unsorted windows of a grayscale scene that are local maxima at their scale."""
    window_shape, cell_size = np.array(model.layout.window_shape), model.layout.cell_size
    margins = np.ceil(_MARGIN_FRACTION * window_shape / cell_size).astype(int) * cell_size

    def search_scale(scale: float) -> Detections:
        image = pad_border(resize_image(scene, 1 / scale), margins)
        scores = model.compute_score_map(*model.layout.compute_feature_maps([image]))
        cells = _find_local_maxima(scores)
        corners = cells * cell_size - margins
        return Detections(np.c_[corners, corners + window_shape] * scale, scores[*cells.T])

    return concatenate_rows(map_with_progress(search_scale, scales, "Scales", verbose))


def select_detections(
    candidates: Detections, threshold: float, overlap: float, max_count: int
) -> Detections:
    """Apply the score threshold and non-maximum suppression, and round the boxes to pixels."""
    boxes, scores = candidates = take_rows(candidates, candidates.scores > threshold)
    size = round_up_to_bucket(len(scores))
    boxes = pad_with_zeros(boxes, size).T.astype(np.float32)
    scores = np.r_[scores, np.full(size - len(scores), -np.inf)].astype(np.float32)
    count = min(size, round_up_to_bucket(max_count))
    order, scores = jax.device_get(_suppress_non_maxima(boxes, scores, count, float(overlap)))
    boxes, scores = take_rows(candidates, order[scores > -np.inf][:max_count])
    return Detections(np.round(boxes).astype(int), scores)


def _find_local_maxima(scores: np.ndarray) -> np.ndarray:
    """Return the (n, 2) indices of the entries that are maxima of their 3 x 3 neighborhood."""
    maxima = np.pad(scores, 1, constant_values=-np.inf)
    for _ in range(2):
        maxima = np.maximum.reduce([maxima[:-2], maxima[1:-1], maxima[2:]]).T
    return np.argwhere(scores == maxima)
