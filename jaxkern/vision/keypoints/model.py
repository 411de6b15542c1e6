"""The fitted keypoint model, which classifies the blobs of a scene as keypoints."""

import equinox as eqx
import numpy as np

from jaxkern.imaging.blobs import Blobs
from jaxkern.support import threads
from jaxkern.support.devices import get_operand_profile
from jaxkern.support.pickling import register_pickling
from jaxkern.trees import Ferns, Forest
from jaxkern.vision.keypoints.detection import Scene, Selection
from jaxkern.vision.keypoints.viewpoints import ViewpointClassifier

# The probabilities of all patches of a large frame would take far more memory than the frame.
_PATCH_BATCH_SIZE = 2**13


@register_pickling
class KeypointModel(eqx.Module):
    """The model image, its keypoints, and the classifiers that recognize them."""

    image: np.ndarray
    """The training image in grayscale, resized by `image_scale`. `keypoints` refers to it."""
    image_scale: np.float64
    keypoints: Blobs
    classifiers: tuple[Forest | Ferns, ...]
    """One for each viewpoint class, or a single one if `viewpoint_classifier` is None."""
    viewpoint_classifier: ViewpointClassifier | None

    def get_input_coordinates(self, selection: Selection = slice(None)) -> np.ndarray:
        """Return the (x, y) of the selected keypoints in the training image, before resizing."""
        return (np.c_[self.keypoints.x, self.keypoints.y][selection] + 0.5) / self.image_scale - 0.5

    def recognize_blobs(self, scene: Scene) -> tuple[np.ndarray, np.ndarray]:
        """Return the most probable keypoint of each blob, and a confidence for ranking them."""
        patches, groups = extract_patch_groups(scene, self.viewpoint_classifier)
        labels, confidences = np.zeros(len(patches), int), np.zeros(len(patches))

        def classify_group(group: int) -> None:
            classifier, members = self.classifiers[group], np.flatnonzero(groups == group)
            for start in range(0, len(members), _PATCH_BATCH_SIZE):
                rows = members[start : start + _PATCH_BATCH_SIZE]
                labels[rows], confidences[rows] = _classify_patches(classifier, patches[rows])

        worker_count = threads.get_worker_count(get_operand_profile(scene.space))
        threads.map_in_threads(classify_group, range(len(self.classifiers)), worker_count)
        return labels, confidences


def extract_patch_groups(
    scene: Scene, classifier: ViewpointClassifier | None, selection: Selection = slice(None)
) -> tuple[np.ndarray, np.ndarray]:
    """Return the patches of the selected blobs, and each one's index into the `classifiers`."""
    if classifier is not None:
        return classifier.extract_rectified_patches(scene, selection)
    patches, _ = scene.select_blobs(selection).extract_patches()
    return patches, np.zeros(len(patches), int)


def _classify_patches(classifier: Forest | Ferns, patches: np.ndarray) -> tuple[np.ndarray, ...]:
    if isinstance(classifier, Forest):
        scores = np.asarray(classifier.predict_proba(patches))
        confidences = scores.max(1)
    else:
        # Naive Bayes probabilities saturate at 1, so rank by the margin over the mean class.
        scores = np.asarray(classifier.predict_log_proba(patches))
        confidences = scores.max(1) - scores.mean(1)
    return np.asarray(classifier.classes)[scores.argmax(1)], confidences
