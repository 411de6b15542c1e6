"""Validating label maps that contain void pixels, and sampling training pixels from them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxkern.vision.base import Images

# The expected sample size of a class is at least this, so that rare classes are represented.
_MIN_PIXELS_PER_CLASS = 50
_MAX_CLASSES = 1024


class LabelMaps(NamedTuple):
    """The sorted classes, and for each image a map of class indices in which -1 is void."""

    classes: np.ndarray
    indices: list[np.ndarray]

    @classmethod
    def from_labels(cls, label_maps: Images, images: Sequence[np.ndarray], void: object) -> Self:
        """Validate and encode one label map per image. Masked entries are void."""
        inputs = list(label_maps)
        if len(inputs) != len(images):
            raise ValueError(f"images has {len(images)} entries, but label_maps has {len(inputs)}.")
        masks, values = [], []
        for index, (raw_labels, image) in enumerate(zip(inputs, images, strict=True)):
            labels = np.asarray(raw_labels)
            if labels.shape != image.shape[:2]:
                raise ValueError(
                    f"label_maps[{index}] must have the height and width of images[{index}], "
                    f"{image.shape[:2]}, got the shape {labels.shape}."
                )
            masks.append(_is_labeled(labels, void) & ~np.ma.getmask(raw_labels))
            values.append(labels[masks[-1]])
        classes = np.unique(np.concatenate([np.unique(labels) for labels in values]))
        if classes.dtype.kind == "f" and len(invalid := classes[classes % 1 != 0]):
            raise ValueError(f"label_maps must contain class labels, got the value {invalid[0]}.")
        if not 0 < len(classes) <= _MAX_CLASSES:
            raise ValueError(
                f"label_maps must contain 1 to {_MAX_CLASSES} classes other than void={void!r}, "
                f"got {len(classes)}."
            )
        indices = [np.full(mask.shape, -1, np.int16) for mask in masks]
        for index_map, mask, labels in zip(indices, masks, values, strict=True):
            index_map[mask] = np.searchsorted(classes, labels)
        return cls(classes, indices)

    def sample_pixels(
        self, pixel_count: int, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Sample about `pixel_count` labeled pixels.

        Return their (2, n) rows and columns in each image, and all their class indices.
        """
        maps = self.indices
        sizes = sum(np.bincount(y[y >= 0], minlength=len(self.classes)) for y in maps)
        # The void index -1 selects the appended probability 0.
        rates = np.append(np.maximum(pixel_count / np.sum(sizes), _MIN_PIXELS_PER_CLASS / sizes), 0)
        pixels = [np.array(np.nonzero(rng.random(y.shape) < rates[y])) for y in maps]
        return pixels, np.concatenate([y[*index] for y, index in zip(maps, pixels, strict=True)])

    def compute_accuracy(self, predictions: Sequence[np.ndarray]) -> float:
        """Return the fraction of labeled pixels whose label equals that in `predictions`."""
        pairs = zip(self.indices, predictions, strict=True)
        is_correct = [(self.classes[y] == predicted)[y >= 0] for y, predicted in pairs]
        return float(np.concatenate(is_correct).mean())


def _is_labeled(labels: np.ndarray, void: object) -> np.ndarray:
    if isinstance(void, float) and np.isnan(void):
        return ~np.isnan(labels)
    # For string labels, the default void=0 denotes the empty string.
    return labels != ("" if void == 0 and labels.dtype.kind == "U" else void)
