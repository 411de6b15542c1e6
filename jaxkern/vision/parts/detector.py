"""The estimator interface of part-based detection."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from sklearn.utils import check_consistent_length

from jaxkern.estimators.base import Classifier
from jaxkern.estimators.validation import draw_seed, encode_labels
from jaxkern.imaging.intensity import IntensityNormalization
from jaxkern.imaging.validation import validate_image, validate_image_list
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.typing import ArrayLike, RandomState
from jaxkern.support.validation import validate_positive_integer, validate_scalar
from jaxkern.vision.base import Images, VisionEstimator
from jaxkern.vision.parts import search
from jaxkern.vision.parts.model import PartLayout, PartModel
from jaxkern.vision.parts.training import PartTrainer

_MIN_SCALE = 1 / 8
_MAX_PARTS_PER_AXIS = 8
_FLOAT = np.dtype(float)


class PartDetector(Classifier, VisionEstimator[PartModel]):
    """Classify windows as object or background, and detect the object in scenes.

    A window is divided into overlapping parts. One forest classifies the histograms of gradients of
    a part as one of the object's parts or as background. The score of a window is the mean, over
    its parts, of the log-odds of the part at that position against the background.

    Parameters
    ----------
    parts : (int, int), optional
        The numbers of rows and columns of parts, each at most 8. The default is 3 along the longer
        side of the window and 2 along the shorter side.
    pos_label : int, float, bool or str, optional
        The label of the object. For numeric labels, the default is the greater label.
    n_trees : int, default=100
        The number of trees.
    mirror : bool, default=False
        Whether to also train on the horizontally flipped windows.
    mining_rounds : int, default=2
        The number of rounds of hard negative mining in the `backgrounds` of `fit`. Each round adds
        as many negative windows as there are positive windows.
    random_state : int, numpy.random.RandomState or None, default=None
        The seed for the data augmentation and the forest.
    verbose : bool, optional
        Whether to show a progress bar. By default, slow calls show one on a terminal.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        The sorted labels.
    """

    def __init__(
        self,
        parts: tuple[int, int] | None = None,
        *,
        pos_label: object = None,
        n_trees: int = 100,
        mirror: bool = False,
        mining_rounds: int = 2,
        random_state: RandomState = None,
        verbose: bool | None = None,
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, windows: Images, labels: ArrayLike, backgrounds: Images | None = None) -> Self:
        """Train the detector on labeled windows.

        Parameters
        ----------
        windows : list or array of images
            All have the same shape, (height, width) or (height, width, 3). Color is discarded.
        labels : array of shape (n_windows,)
            Two classes, object and background, with at least 2 windows in each.
        backgrounds : list or array of images, optional
            Images of any size that do not contain the object, to mine for hard negatives.

        Returns
        -------
        PartDetector
            This estimator.
        """
        images, (classes, y) = _validate_windows(windows), encode_labels(labels)
        check_consistent_length(images, y)
        if len(classes) != 2 or np.bincount(y).min() < 2:
            raise ValueError(
                "labels must contain 2 classes with at least 2 windows each, got the classes "
                f"{classes.tolist()} with the counts {np.bincount(y).tolist()}."
            )
        scenes = [] if backgrounds is None else validate_image_list(backgrounds, "backgrounds")
        n_trees, mining_rounds = self._validate_counts("n_trees", "mining_rounds")
        layout, seed = self._build_layout(*images[0].shape[:2]), draw_seed(self.random_state)
        trainer = PartTrainer(layout, n_trees, self.mirror, mining_rounds, self.verbose, seed)
        with self._restore_state_on_error():
            self.classes_, self._positive_index = classes, self._find_positive_index(classes)
            normalization = IntensityNormalization.from_images(images, is_grayscale=True)
            self.intensity_normalization_ = normalization
            images, scenes = self._normalize_images(images), self._normalize_images(scenes)
            self.model_ = trainer.fit_model(images, y == self._positive_index, scenes)
        return self

    @gather_sharded_arguments
    def decision_function(self, windows: Images) -> np.ndarray:
        """Compute the score of each window.

        Parameters
        ----------
        windows : list or array of images
            Images with the height and width of the training windows.

        Returns
        -------
        ndarray of shape (n_windows,)
            The scores. A positive score indicates the object.
        """
        model = self._fitted_model
        images = self._normalize_images(_validate_windows(windows, model.layout.window_shape))
        return model.score_windows(model.layout.compute_feature_maps(images))

    @gather_sharded_arguments
    def predict(self, windows: Images) -> np.ndarray:
        """Predict the label of each window.

        Parameters
        ----------
        windows : list or array of images
            Images with the height and width of the training windows.

        Returns
        -------
        ndarray of shape (n_windows,)
            Labels from `classes_`.
        """
        is_object = self.decision_function(windows) > 0
        return self.classes_[np.where(is_object, self._positive_index, 1 - self._positive_index)]

    @gather_sharded_arguments
    def detect(
        self,
        scene: ArrayLike,
        scales: Sequence[float] | None = None,
        *,
        threshold: float = 0.0,
        overlap: float = 0.3,
        max_detections: int = 100,
    ) -> search.Detections:
        """Detect the objects in a scene, with a sliding window and non-maximum suppression.

        Parameters
        ----------
        scene : array of shape (height, width) or (height, width, 3)
            An image of any size.
        scales : sequence of float, optional
            The object sizes to search for, relative to the training windows, each at least 1/8. The
            default is 4 scales per octave, from 1 to the size of the scene.
        threshold : float, default=0.0
            The score that a detection must exceed.
        overlap : float, default=0.3
            The maximum intersection over union of two returned boxes.
        max_detections : int, default=100
            The maximum number of detections.

        Returns
        -------
        Detections
            The boxes and their scores, sorted by decreasing score.
        """
        model, image = self._fitted_model, validate_image(scene, "scene")
        default_scales = search.list_default_scales(image.shape[:2], model.layout.window_shape)
        factors = np.ravel(default_scales if scales is None else scales).astype(float)
        if not len(factors) or not (np.isfinite(factors) & (factors >= _MIN_SCALE)).all():
            raise ValueError(f"scales must be finite and at least {_MIN_SCALE}, got {scales}.")
        validate_scalar(threshold, "threshold", "a number", lambda a: not np.isnan(a), _FLOAT)
        validate_scalar(overlap, "overlap", "in [0, 1]", lambda a: 0 <= a <= 1, _FLOAT)
        max_detections = validate_positive_integer(max_detections, "max_detections")
        image = self.intensity_normalization_.normalize_image(image)
        candidates = search.find_candidates(model, image, factors.tolist(), self.verbose)
        return search.select_detections(candidates, np.float64(threshold), overlap, max_detections)

    def _build_layout(self, height: int, width: int) -> PartLayout:
        grid = ((3, 2) if height >= width else (2, 3)) if self.parts is None else self.parts
        if np.shape(grid) != (2,):
            raise ValueError(f"parts must be a pair (rows, columns), got {grid!r}.")
        counts = [validate_positive_integer(n, "Each of parts", _MAX_PARTS_PER_AXIS) for n in grid]
        return PartLayout.from_grid((height, width), counts)

    def _find_positive_index(self, classes: np.ndarray) -> int:
        label, labels = self.pos_label, classes.tolist()
        if label not in labels and (label is not None or isinstance(labels[0], str)):
            raise ValueError(f"pos_label must be the object's label in {labels}, got {label!r}.")
        return 1 if label is None else labels.index(label)


def _validate_windows(windows: Images, shape: tuple[int, int] | None = None) -> list[np.ndarray]:
    images = validate_image_list(windows, "windows")
    expected = shape or images[0].shape[:2]
    if mismatches := {image.shape[:2] for image in images} - {expected}:
        raise ValueError(f"All windows must have the size {expected}, got {min(mismatches)}.")
    return images
