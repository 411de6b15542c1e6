import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from jaxkern.imaging import scale_space
from jaxkern.imaging.blobs import detect_blobs
from jaxkern.imaging.intensity import IntensityNormalization
from jaxkern.imaging.resizing import resize_image
from jaxkern.imaging.validation import validate_image


def test_scale_space_at_subpixel_positions_matches_scipy(rng, platform):
    image = rng.random((40, 50), np.float32)
    x, y = rng.uniform(12, 28, (2, 30)).astype(np.float32).round()
    space = jax.jit(lambda a: scale_space.ScaleSpace.from_octaves(scale_space.build_octaves(a)))(
        image
    )
    for level, (sample_x, sample_y) in enumerate(
        [(x + 0.3, y - 0.6), (x, y + 0.5), (x // 2 * 2, y // 2 * 2)]
    ):
        sigma = np.sqrt(scale_space.compute_level_sigma(np.int32(level)) ** 2 - 0.25)
        expected = ndimage.map_coordinates(
            ndimage.gaussian_filter(image, sigma), [sample_y, sample_x], order=1
        )
        np.testing.assert_allclose(
            space.interpolate_levels(np.int32(level), sample_x, sample_y), expected, atol=2e-4
        )


def test_detect_blobs_of_either_sign_finds_subpixel_centers():
    y, x = np.indices((60, 70))
    spots = [(20.3, 15.6, 1), (50.8, 41.2, -1)]
    image = sum(s * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 8) for a, b, s in spots)
    blobs = jax.jit(lambda a: detect_blobs(scale_space.build_octaves(a), 12))(np.float32(image))
    best = np.argsort(-np.where(blobs.levels == 0, blobs.strengths, 0))[:2]
    actual = sorted(np.c_[blobs.x, blobs.y][best].tolist())
    np.testing.assert_allclose(actual, np.array(spots)[:, :2], atol=0.06)


@given(st.floats(0.26, 0.49))
def test_resize_image_when_downsampling_preserves_ramp_without_aliasing(zoom):
    y, x = np.indices((64, 64))
    result = resize_image(np.float32(x + 2 * y + (-1) ** (x + y)), zoom)
    sample_y, sample_x = (np.indices(result.shape) + 0.5) / zoom - 0.5
    np.testing.assert_allclose(result[2:-2, 2:-2], (sample_x + 2 * sample_y)[2:-2, 2:-2], atol=0.35)


def test_intensity_normalization_across_dtypes_is_consistent(rng):
    image = rng.integers(20, 200, (9, 9, 3), np.uint8)
    variants = [
        image,
        image / 255,
        np.float32(image),
        image.astype(int),
        np.uint16(image) * 257,
    ]
    for variant in variants:
        expected = (image - image.min()) / np.ptp(image)
        np.testing.assert_allclose(
            IntensityNormalization.from_images([image]).normalize_image(variant),
            expected,
            atol=1e-6,
        )
        np.testing.assert_allclose(
            IntensityNormalization.from_images([variant]).normalize_image(image),
            expected,
            atol=1e-6,
        )
    with pytest.raises(ValueError, match="training images had the range"):
        IntensityNormalization.from_images([image / 255]).normalize_image(image * 1.0)
    with pytest.raises(ValueError, match="training images had the range"):
        IntensityNormalization.from_images([image * 1.0]).normalize_image(image / 255)
    normalization = IntensityNormalization.from_images([np.uint16(image)])
    np.testing.assert_array_equal(
        normalization.normalize_image(np.float32(image)),
        normalization.normalize_image(np.uint16(image)),
    )


@pytest.mark.parametrize("mode", ["P", "CMYK"])
def test_validate_image_with_non_rgb_mode_returns_rgb(mode):
    image = np.uint8(255 * np.eye(3))[None]
    np.testing.assert_array_equal(validate_image(Image.fromarray(image).convert(mode), "x"), image)
