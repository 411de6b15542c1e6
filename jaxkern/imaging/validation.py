"""Validation of images, masks and edge maps."""

from typing import Any

import numpy as np

from jaxkern.imaging.intensity import rescale_to_unit_range
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import Array, ArrayLike
from jaxkern.support.validation import as_array, check_values

_CHANNEL_SHAPES = (1,), (3,), (4,)
# Pillow's modes whose values are neither grayscale nor RGB.
_NON_RGB_MODES = "P", "PA", "LA", "CMYK", "YCbCr", "HSV", "LAB"
_MAX_CHECKED_IMAGES = 16


def validate_images(images: ArrayLike, color: bool | None = None) -> tuple[Array, int]:
    """Return the images, and the number of axes of one image: 2, or 3 for color.

    NumPy images whose dtype does not fit in float32 are rescaled to [0, 1].
    """
    array, ndim = _validate_pixels(_convert_to_pixels(images, "images"), color, "images")
    if isinstance(array, np.ndarray) and array.dtype.itemsize > 2 and array.dtype != np.float32:
        # Subtract the offset before JAX rounds the pixels to float32.
        axes = tuple(range(-ndim, 0))
        array = rescale_to_unit_range(array.astype(float), axes).astype(np.float32)
    return array, ndim


def validate_image(image: ArrayLike, name: str) -> np.ndarray:
    """Return one image on the host with its values unchanged, in shape (H, W) or (H, W, 3)."""
    array = _convert_to_pixels(image, name)
    if array.ndim != 2 and array.shape[2:] not in _CHANNEL_SHAPES:
        raise ValueError(f"{name} must have shape (H, W) or (H, W, 3), got {array.shape}.")
    return np.asarray(_validate_pixels(array, None, name)[0])


def is_single_image(images: Any) -> bool:
    """Return whether `images` is one image, as opposed to a stack or a sequence of images."""
    is_sequence = isinstance(images, list | tuple) and images
    shape = (len(images), *np.shape(images[0])) if is_sequence else np.shape(images)
    return len(shape) == 2 or shape[2:] in _CHANNEL_SHAPES or hasattr(images, "getpalette")


def validate_image_list(images: Any, name: str) -> list[np.ndarray]:
    """Apply `validate_image` to one image, to a stack, or to a sequence of images of any sizes."""
    images = [images] if is_single_image(images) else images
    arrays = [validate_image(image, f"Each of {name}") for image in images]
    if not arrays:
        raise ValueError(f"{name} must contain at least one image.")
    return arrays


def validate_mask(data: ArrayLike, name: str, image_ndim: int) -> Array:
    """Return the mask of non-zero pixels. The last `image_ndim` axes must not be empty."""
    array = as_array(data, name)
    if array.ndim < image_ndim or 0 in array.shape[-image_ndim:]:
        raise ValueError(f"{name} must end in {image_ndim} axes of pixels, got {array.shape}.")
    if array.dtype.kind == "f":
        check_values(array, lambda a: not np.isnan(a).any(), f"{name} must not contain NaN.")
    return array if array.dtype == bool else array != 0


def check_binary_values(array: Array, name: str) -> None:
    """Raise ValueError if `array` has several non-zero values, and so is not an edge map."""
    if array.dtype != bool and not contains_tracer(array):
        values = np.asarray(array[:_MAX_CHECKED_IMAGES] if array.ndim > 2 else array)
        if ((values != 0) & (values != values.max(initial=0))).any():
            raise ValueError(
                f"{name} must be edge maps, with 0 for no edge and only one other value. "
                "Use jaxkern.vision.edges to compute the edge maps of images."
            )


def validate_edge_map(data: ArrayLike, name: str) -> Array:
    """Return the mask of binary images, whose last two axes are the pixels."""
    array = as_array(data, name)
    mask = validate_mask(array, name, 2)
    check_binary_values(array, name)
    return mask


def _convert_to_pixels(images: Any, name: str) -> Array:
    requires_conversion = hasattr(images, "getpalette") and images.mode in _NON_RGB_MODES
    return as_array(images.convert("RGB") if requires_conversion else images, name)


def _validate_pixels(array: Array, color: bool | None, name: str) -> tuple[Array, int]:
    has_channels = array.ndim >= 3 and array.shape[-1] in (3, 4)
    ndim = 2 + (has_channels if color is None else bool(color))
    if array.ndim < 2 or 0 in array.shape[-ndim:] or (color and not has_channels):
        raise ValueError(
            f"{name} must have shape (..., H, W) or (..., H, W, 3), got {array.shape}."
        )
    if array.ndim >= 3 and array.shape[-1] == 1 and color is None:
        array = array[..., 0]
    array = array[..., :3] if ndim == 3 else array
    if array.dtype.kind == "f":
        check_values(array, np.isfinite, f"{name} must not contain NaN or infinity.")
    return array, ndim
