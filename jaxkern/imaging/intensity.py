"""Conversion to grayscale, and normalization of intensities across dtypes and value ranges."""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support.pickling import register_pickling

Image = TypeVar("Image", np.ndarray, jax.Array)

_FULL_SCALE_BY_DTYPE = {"bool": 1, "uint8": 255, "uint16": 65535}
_STANDARD_FULL_SCALES = 1, 255, 65535
_MAX_OVERSHOOT = 2
_MAX_RANGE_RATIO = 32
# ITU-R BT.601. Integer weights keep the sum exact.
_LUMA_WEIGHTS = 299, 587, 114
# An image with no step finer than an 8-bit one is rounded to integer levels, which removes the
# rounding error of any earlier scaling. The offset prevents ties at exact halves.
_MAX_LEVEL = 4095
_FINEST_8_BIT_STEP = 1 / 300
_ROUNDING_OFFSET = 0.501


@register_pickling
class IntensityNormalization(NamedTuple):
    """The range of the training images, as fractions of full scale (such as 255 for uint8)."""

    low: float
    span: float
    full_scale_value: float
    """For images whose dtype implies none, or 0 if no training image had such a dtype."""
    is_grayscale: bool
    """Whether color images are converted to grayscale."""

    @classmethod
    def from_images(cls, images: Sequence[np.ndarray], is_grayscale: bool = False) -> Self:
        """Return the normalization that maps the range of `images` to [0, 1]."""
        peaks = [float(a.max()) for a in images if a.dtype.name not in _FULL_SCALE_BY_DTYPE]
        full_scale = _infer_full_scale(max(peaks)) if peaks else 0.0
        is_grayscale = is_grayscale or all(a.ndim == 2 for a in images)
        base = cls(low=0.0, span=1.0, full_scale_value=full_scale, is_grayscale=is_grayscale)
        ends = [np.array([a.min(), a.max()], float) / base._get_full_scale(a) for a in images]
        return base._replace(low=np.min(ends), span=np.ptp(ends) or 1.0)

    def normalize_image(self, image: np.ndarray) -> np.ndarray:
        """Return `image` in float32, or raise ValueError if its scale is inconsistent."""
        full_scale = self._get_full_scale(image)
        low, span = float(self.low * full_scale), float(self.span * full_scale)
        if image.dtype.name not in _FULL_SCALE_BY_DTYPE:
            peak, high = float(image.max()), low + span
            is_unit_range = peak <= 1 < high / _MAX_RANGE_RATIO and (image % 1).any()
            if is_unit_range or peak > low + _MAX_RANGE_RATIO * span:
                raise ValueError(
                    f"An image has values up to {peak:g}, but the training images had the range "
                    f"[{low:g}, {high:g}]. Scale it as they were scaled."
                )
        shifted = np.subtract(image, low, dtype=np.result_type(image, np.float32))
        scaled = np.asarray(shifted * (1 / span), np.float32)
        return compute_luma(scaled) if self.is_grayscale else scaled

    def _get_full_scale(self, image: np.ndarray) -> float:
        full_scale = _FULL_SCALE_BY_DTYPE.get(image.dtype.name) or self.full_scale_value
        return full_scale or _infer_full_scale(image.max() / (self.low + self.span or 1))


def _infer_full_scale(peak: float) -> float:
    return float(next((s for s in _STANDARD_FULL_SCALES if peak <= _MAX_OVERSHOOT * s), peak))


def compute_luma(image: Image) -> Image:
    """Return the luma of one image, in the image's own units."""
    return image if image.ndim == 2 else _sum_weighted_channels(image) / sum(_LUMA_WEIGHTS)


def compute_normalized_luma(image: np.ndarray | jax.Array) -> jax.Array:
    """Return the luma of one image in float32, rescaled to [0, 1]."""
    luma = compute_luma(rescale_to_unit_range(jnp.asarray(image, np.float32)))
    return rescale_to_unit_range(luma)


def compute_quantized_luma(image: jax.Array) -> jax.Array:
    """Return a multiple of one image's luma, which does not depend on its offset and scale."""
    image = image.astype(np.float32)
    # Compute the steps before scaling, after which equal pixels could round differently.
    corner, span = image[:-1, :-1], image.max() - image.min()
    steps = abs(image[1:, :-1] - corner), abs(image[:-1, 1:] - corner)
    finest = jnp.minimum(*(jnp.where(step > 0, step, np.inf) for step in steps)).min(initial=np.inf)
    levels = rescale_to_unit_range(image) * _MAX_LEVEL
    is_continuous = finest < _FINEST_8_BIT_STEP * span
    levels = jnp.where(is_continuous, levels, jnp.floor(levels + _ROUNDING_OFFSET))
    return levels if levels.ndim == 2 else _sum_weighted_channels(levels)


def rescale_to_unit_range(values: Image, axes: tuple[int, ...] | None = None) -> Image:
    """Map the range of `values` along `axes` to [0, 1]. Constant values become 0."""
    # Halving first prevents overflow in the subtractions.
    low, high = values.min(axes, keepdims=True) / 2, values.max(axes, keepdims=True) / 2
    return (values / 2 - low) / (high - low + (high == low))


def _sum_weighted_channels(image: Image) -> Image:
    red, green, blue = (weight * image[..., c] for c, weight in enumerate(_LUMA_WEIGHTS))
    return red + green + blue
