"""Edge detection as a step of a scikit-learn pipeline."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from jaxkern.imaging.canny import edges
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import ArrayLike
from jaxkern.support.validation import as_array


@register_pickling
class EdgeDetector(TransformerMixin, BaseEstimator):
    """Transform a stack of images into Canny edge maps. It is stateless, and wraps `edges`.

    Parameters
    ----------
    sigma : float, default=1.5
        The standard deviation of the Gaussian smoothing, in pixels.
    quantiles : (float, float), default=(0.7, 0.85)
        The low and high hysteresis thresholds, as quantiles of each image's gradient magnitudes.
    orientations : int, optional
        The number of channels to split the edges into, by gradient orientation.
    color : bool, optional
        Whether the last axis of a 4-dimensional input holds colors. By default, it does if its
        length is 3 or 4. A 3-dimensional input is always a stack of grayscale images.
    """

    def __init__(
        self,
        sigma: float = 1.5,
        *,
        quantiles: tuple[float, float] = (0.7, 0.85),
        orientations: int | None = None,
        color: bool | None = None,
    ):
        self.sigma = sigma
        self.quantiles = quantiles
        self.orientations = orientations
        self.color = color

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Return the estimator unchanged.

        Parameters
        ----------
        X : array
            Ignored.
        y : array, optional
            Ignored.

        Returns
        -------
        EdgeDetector
            This estimator.
        """
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Detect the edges of each image.

        Parameters
        ----------
        X : array of shape (n_images, height, width) or (n_images, height, width, 3)
            Images of any dtype and value range.

        Returns
        -------
        ndarray of shape (n_images, height, width) or (n_images, orientations, height, width)
            Zeros and ones in float32, so that later pipeline steps compute in float32.
        """
        images = as_array(X, "X")
        if images.ndim not in (3, 4):
            raise ValueError(f"X must have shape (n, H, W) or (n, H, W, 3), got {images.shape}.")
        options = self.get_params() | ({"color": False} if images.ndim == 3 else {})
        return np.asarray(edges(images, **options), np.float32)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit, tags.input_tags.three_d_array = False, True
        return tags
