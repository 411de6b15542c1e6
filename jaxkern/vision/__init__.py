"""Edges, chamfer matching, and forest-based localization, detection, segmentation and encoding."""

from typing import TYPE_CHECKING

from jaxkern.imaging.canny import edges
from jaxkern.imaging.distances.transform import distance_transform
from jaxkern.support.lazy_import import create_lazy_getattr
from jaxkern.vision.chamfer import Chamfer, chamfer_distance
from jaxkern.vision.matching import Matches, chamfer_match, chamfer_scores

if TYPE_CHECKING:
    from jaxkern.vision.codebook import ForestCodebook
    from jaxkern.vision.edge_detector import EdgeDetector
    from jaxkern.vision.keypoints.localization import Location
    from jaxkern.vision.keypoints.recognizer import KeypointRecognizer
    from jaxkern.vision.parts.detector import PartDetector
    from jaxkern.vision.parts.search import Detections
    from jaxkern.vision.textons.segmenter import TextonForest

__all__ = [
    "Chamfer",
    "Detections",
    "EdgeDetector",
    "ForestCodebook",
    "KeypointRecognizer",
    "Location",
    "Matches",
    "PartDetector",
    "TextonForest",
    "chamfer_distance",
    "chamfer_match",
    "chamfer_scores",
    "distance_transform",
    "edges",
]

__getattr__ = create_lazy_getattr(
    __name__,
    {
        "codebook": "ForestCodebook",
        "edge_detector": "EdgeDetector",
        "keypoints.localization": "Location",
        "keypoints.recognizer": "KeypointRecognizer",
        "parts.detector": "PartDetector",
        "parts.search": "Detections",
        "textons.segmenter": "TextonForest",
    },
)


def __dir__() -> list[str]:
    return __all__
