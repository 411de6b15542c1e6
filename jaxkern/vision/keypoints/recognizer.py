"""The estimator interface of keypoint recognition."""

import functools
from typing import Self

import numpy as np

from jaxkern.estimators.validation import draw_seed
from jaxkern.imaging.validation import validate_image, validate_images
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.typing import ArrayLike, RandomState
from jaxkern.support.validation import check_choice, validate_scalar
from jaxkern.vision.base import VisionEstimator
from jaxkern.vision.keypoints.localization import Location, Locator
from jaxkern.vision.keypoints.model import KeypointModel
from jaxkern.vision.keypoints.training import MIN_KEYPOINTS, KeypointTrainer, Method
from jaxkern.vision.keypoints.views import render_random_view

_EVALUATION_VIEW_COUNT = 20


class KeypointRecognizer(VisionEstimator[KeypointModel]):
    """Locate one planar, textured object in frames, by classifying patches (Lepetit and Fua).

    `fit` renders random affine views of a model image, and makes each stable keypoint a class.
    `locate` classifies the blobs of a frame, estimates a homography with RANSAC, and refines and
    verifies it by aligning image patches.

    Parameters
    ----------
    method : {"two-stage", "trees", "ferns"}, default="two-stage"
        "trees" and "ferns" classify each patch directly. "two-stage" first estimates the viewpoint
        of a patch, rectifies the patch, and then classifies it with the forest of that viewpoint.
    n_keypoints : int, default=600
        The maximum number of keypoints, at least 20.
    n_views : int, default=600
        The number of random training views.
    n_trees : int, default=12
        The number of trees in each forest. `method="ferns"` uses `3 * n_trees` ferns.
    random_state : int, numpy.random.RandomState or None, default=None
        The seed for the views and the classifiers.
    verbose : bool, optional
        Whether to show a progress bar. By default, slow calls show one on a terminal.

    Attributes
    ----------
    keypoints_ : ndarray of shape (n_keypoints, 2)
        The (x, y) of the keypoints in the model image, sorted by decreasing stability.
    """

    def __init__(
        self,
        method: Method = "two-stage",
        *,
        n_keypoints: int = 600,
        n_views: int = 600,
        n_trees: int = 12,
        random_state: RandomState = None,
        verbose: bool | None = None,
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, image: ArrayLike, y: None = None) -> Self:
        """Select the keypoints of the model image, and train classifiers to recognize them.

        Parameters
        ----------
        image : array of shape (height, width) or (height, width, 3)
            A frontal view of the object, of any dtype and value range.
        y : None
            Ignored.

        Returns
        -------
        KeypointRecognizer
            This estimator.

        Raises
        ------
        ValueError
            If `image` has too few stable keypoints, or cannot be located in itself.
        """
        check_choice("method", self.method, Method)
        n_keypoints, n_views, n_trees = self._validate_counts("n_keypoints", "n_views", "n_trees")
        if n_keypoints < MIN_KEYPOINTS:
            raise ValueError(f"n_keypoints must be >= {MIN_KEYPOINTS}, got {n_keypoints}.")
        seed = draw_seed(self.random_state)
        trainer = KeypointTrainer(self.method, n_keypoints, n_views, n_trees, self.verbose, seed)
        model = trainer.fit_model(_validate_image(image, "image"))
        locator = Locator(model)
        if locator.locate_model(model.image).homography is None:
            raise ValueError(
                "image cannot be located in itself. It is too small, too uniform, too repetitive "
                f"or rotationally symmetric, or n_views={self.n_views} is too small."
            )
        self.model_, self.keypoints_, self._locator = model, model.get_input_coordinates(), locator
        return self

    @gather_sharded_arguments
    def locate(self, frame: ArrayLike) -> Location:
        """Locate the model image in a frame.

        Parameters
        ----------
        frame : array of shape (height, width) or (height, width, 3)
            An image of any size, dtype and value range.

        Returns
        -------
        Location
            The homography, the matches and the inlier mask. The homography is None if the object is
            absent, or if its visible part does not determine the homography.
        """
        return self._locator.locate_model(_validate_image(frame, "frame"))

    @gather_sharded_arguments
    def recognition_rate(self, tilt: float) -> float:
        """Measure the classification accuracy on 20 new synthetic views of the model image.

        Parameters
        ----------
        tilt : float
            The angle between the viewing direction and the object's normal, in [0, 90) degrees.

        Returns
        -------
        float
            The fraction of the detected keypoints that are classified correctly.
        """
        model, is_correct = self._locator.model, []
        validate_scalar(tilt, "tilt", "in [0, 90)", lambda a: 0 <= a < 90, np.dtype(float))
        for seed in range(_EVALUATION_VIEW_COUNT):
            view = render_random_view(model.image, seed, float(tilt))
            labels = view.label_blobs(model.keypoints)
            predictions, _ = model.recognize_blobs(view.scene)
            is_correct.append((predictions == labels)[labels >= 0])
        return float(np.concatenate(is_correct).mean())

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_locator"}

    @functools.cached_property
    def _locator(self) -> Locator:
        """A cache that is derived from `model_`, and is not saved."""
        return Locator(self._fitted_model)


def _validate_image(image: ArrayLike, name: str) -> np.ndarray:
    """Return one image, rescaled if a cast to float32 would lose precision."""
    return np.asarray(validate_images(validate_image(image, name))[0])
