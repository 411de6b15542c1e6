"""Locating a model image in a sequence of frames, in jaxkern and in OpenCV."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxkern as jk
from bench import datasets
from bench.cases import TimedCall

_MAX_PIXEL_ERROR = 5
# Lowe's ratio test: the maximum ratio of the nearest to the second-nearest descriptor distance.
_MAX_DISTANCE_RATIO = 0.8

Homography = np.ndarray | None
"""None if the model is absent from the frame."""
Locator = Callable[[np.ndarray], Homography]


class ImageSequence(NamedTuple):
    """A model image, and frames with their true homographies."""

    model: np.ndarray
    frames: list[np.ndarray]
    true_homographies: list[Homography]

    def compute_failure_rate(self, homographies: list[Homography]) -> float:
        """Return the fraction of frames whose mean error is `_MAX_PIXEL_ERROR` or more.

        The error is measured on a grid over the central 60% of the model.
        """
        x, y = np.meshgrid(*(np.linspace(0.2, 0.8, 5) * size for size in self.model.shape[::-1]))
        grid = np.stack([x.ravel(), y.ravel(), np.ones(x.size)])

        def is_correct(homography: Homography, true_homography: Homography) -> bool:
            if homography is None or true_homography is None:
                return homography is true_homography
            actual, expected = homography @ grid, true_homography @ grid
            errors = np.hypot(*(actual / actual[2] - expected / expected[2])[:2])
            return errors.mean() < _MAX_PIXEL_ERROR

        return 1 - np.mean(list(map(is_correct, homographies, self.true_homographies)))


def load_oxford_sequence(name: str) -> ImageSequence:
    """Return "graf" or "boat". "unrelated" pairs the graf model with 50 unrelated images."""
    if name == "unrelated":
        frames = datasets.load_images("inria_backgrounds", "test")
        return ImageSequence(load_oxford_sequence("graf").model, frames, [None] * 50)
    arrays = datasets.load_arrays("oxford_affine")
    model, *frames = (arrays[f"{name}_img{number}"] for number in range(1, 7))
    return ImageSequence(model, frames, [arrays[f"{name}_H1to{number}"] for number in range(2, 7)])


def generate_astronaut_sequence() -> ImageSequence:
    """Return affine views of scikit-image's astronaut on a background. No data set is required."""
    from skimage import color, data, transform

    model, scene = color.rgb2gray(data.astronaut()), transform.resize(data.camera(), (640, 800))
    frames, homographies = [], []
    for rotation, zoom, tilt in [(0.3, 1, 20), (2, 1, 60), (4, 0.5, 40), (5, 0.4, 0)]:
        scale = zoom * np.cos(np.radians(tilt)), zoom
        warp = transform.AffineTransform(translation=(-256, -256))
        warp += transform.AffineTransform(scale=scale, rotation=rotation, translation=(400, 320))
        warped = transform.warp(model, warp.inverse, output_shape=scene.shape, cval=np.nan)
        frames.append(np.uint8(255 * np.where(np.isnan(warped), scene, warped)))
        homographies.append(warp.params)
    return ImageSequence(np.uint8(255 * model), frames, homographies)


def prepare_localization(
    sequence: ImageSequence, fit_locator: Callable[[np.ndarray], Locator]
) -> TimedCall:
    """Return a call that locates the model in every frame. `fit_locator` is not timed."""
    locator = fit_locator(sequence.model)
    return lambda: [locator(frame) for frame in sequence.frames]


def prepare_recognition_rate(sequence: ImageSequence, method: str, **options: int) -> TimedCall:
    """Return a call that computes the mean recognition rate at tilts of 50, 60 and 70 degrees."""
    recognizer = jk.vision.KeypointRecognizer(method, random_state=0, **options).fit(sequence.model)
    return lambda: np.mean([recognizer.recognition_rate(tilt) for tilt in (50, 60, 70)])


def fit_jaxkern_locator(model: np.ndarray, **options: int) -> Locator:
    """Return a locator that uses `KeypointRecognizer`."""
    recognizer = jk.vision.KeypointRecognizer(random_state=0, **options).fit(model)
    return lambda frame: recognizer.locate(frame).homography


def fit_opencv_locator(model: np.ndarray, is_affine: bool = False) -> Locator:
    """Return a locator that uses SIFT (ASIFT if `is_affine`), a k-d forest and USAC."""
    import cv2

    detector = cv2.AffineFeature_create(cv2.SIFT_create()) if is_affine else cv2.SIFT_create()
    model_keypoints, model_descriptors = detector.detectAndCompute(model, None)
    model_points = cv2.KeyPoint_convert(model_keypoints)
    index = cv2.flann_Index(model_descriptors, {"algorithm": 1, "trees": 4})

    def locate_model(frame: np.ndarray) -> Homography:
        keypoints, descriptors = detector.detectAndCompute(frame, None)
        neighbors, squares = index.knnSearch(descriptors, 2, params={"checks": 32, "cores": 0})
        is_match = squares[:, 0] < _MAX_DISTANCE_RATIO**2 * squares[:, 1]
        pairs = model_points[neighbors[is_match, 0]], cv2.KeyPoint_convert(keypoints)[is_match]
        return cv2.findHomography(*pairs, cv2.USAC_DEFAULT, 3.0)[0]

    return locate_model
