"""The base class of the estimators that learn from images."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import Estimator
from jaxkern.imaging.intensity import IntensityNormalization
from jaxkern.support.typing import Array, ArrayLike
from jaxkern.support.validation import validate_positive_integer

Model = TypeVar("Model")
Images = Array | Sequence[ArrayLike]
"""One image, a stack of images, or a sequence of images of any sizes."""


class VisionEstimator(Estimator, Generic[Model]):
    """An estimator of images, whose fitted state is the pytree `model_`."""

    model_: Model
    intensity_normalization_: IntensityNormalization

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    @property
    def _fitted_model(self) -> Model:
        """`model_`. Raises NotFittedError before `fit`."""
        check_is_fitted(self)
        return self.model_

    def _validate_counts(self, *names: str) -> list[int]:
        """Return the values of the parameters `names`, which must be positive integers."""
        return [validate_positive_integer(getattr(self, name), name) for name in names]

    def _normalize_images(self, images: list[np.ndarray]) -> list[np.ndarray]:
        return [self.intensity_normalization_.normalize_image(image) for image in images]
