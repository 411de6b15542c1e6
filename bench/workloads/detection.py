"""Part-based detection on the INRIA person and UIUC car data sets."""

import numpy as np

import jaxkern as jk
from bench import datasets
from bench.cases import TimedCall
from bench.datasets import Split
from bench.workloads import pedestrians

_CAR_SHAPE = np.array([40, 100])


def load_occluded_people(step: int) -> Split:
    """Return the INRIA crops with one third of each test window occluded, cycling over sides."""
    data, rng = pedestrians.load_pedestrians(step), np.random.default_rng(0)
    height, width = np.array(data.x.shape[1:]) // 3
    regions = np.s_[:height], np.s_[-height:], np.s_[:, :width], np.s_[:, -width:]
    windows, backgrounds = data.x_test.copy(), data.x_test[data.y_test < 0]
    for index, window in enumerate(windows):
        region = regions[index % len(regions)]
        window[region] = rng.choice(backgrounds)[region]
    return data._replace(x_test=windows)


def load_cars(step: int) -> Split:
    """Return the training windows, and the single-scale scenes with their (top, left) corners."""
    arrays, scenes = datasets.load_arrays("uiuc_cars"), datasets.load_images("uiuc_cars", "test")
    locations = arrays["test_locations"]
    corners = [locations[locations[:, 0] == index, 1:] for index in range(len(scenes))]
    return Split(
        arrays["x_train"][::step], arrays["y_train"][::step], scenes[::step], corners[::step]
    )


def prepare_fit(data: Split, parts: tuple[int, int] | None = None) -> TimedCall:
    """Return a call that fits a detector."""
    return lambda: jk.vision.PartDetector(parts, random_state=0).fit(data.x, data.y)


def prepare_detection(data: Split) -> TimedCall:
    """Return a call that searches every scene at scale 1."""
    detector = prepare_fit(data)()
    return lambda: [detector.detect(scene, [1], threshold=-np.inf) for scene in data.x_test]


def compute_miss_rate(data: Split, detections: list["jk.vision.Detections"]) -> float:
    """Return 1 - recall at the threshold where recall equals precision, by the UIUC protocol.

    A detection is correct if its corner is within an ellipse around the true corner, with semi-axes
    of a quarter of the window. Each car matches at most one detection.
    """
    outcomes = []
    for (boxes, scores), corners in zip(detections, data.y_test, strict=True):
        is_unmatched = np.ones(len(corners), bool)
        for box, score in zip(boxes, scores, strict=True):
            distances = np.hypot(*((corners - box[:2]) / (_CAR_SHAPE / 4)).T)
            matches = np.flatnonzero(is_unmatched & (distances <= 1))
            is_unmatched[matches[:1]] = False
            outcomes.append((-score, len(matches) > 0))
    car_count = sum(map(len, data.y_test))
    return 1 - sum(is_correct for _, is_correct in sorted(outcomes)[:car_count]) / car_count
