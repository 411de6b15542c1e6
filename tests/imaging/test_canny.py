import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import data, feature

from jaxkern.imaging.canny import apply_hysteresis
from jaxkern.vision import edges

PHOTO = data.astronaut()[:200, 100:260]
GRAY = PHOTO[..., 1]


def test_edges_of_photograph_match_scikit_image(platform):
    expected = feature.canny(GRAY, 1.5, 0.7, 0.85, use_quantiles=True, mode="nearest")
    assert (edges(GRAY) != expected).sum() < 0.03 * expected.sum()


@pytest.mark.parametrize("image", [GRAY, PHOTO], ids=["gray", "color"])
def test_edges_with_other_dtype_and_range_are_unchanged(image, platform):
    variants = [
        np.uint16(image) * 257,
        image / 255,
        np.float32(image) / 127.5 - 1,
        image + 1e12,
    ]
    for variant in variants:
        np.testing.assert_array_equal(edges(variant), edges(image))


def test_edges_of_batch_use_per_image_thresholds():
    stack = np.float32([GRAY, GRAY / 1000, 0 * GRAY])
    np.testing.assert_array_equal(jax.jit(edges)(stack), [edges(GRAY), edges(GRAY), 0 * GRAY])
    np.testing.assert_array_equal(edges(np.dstack([PHOTO, 0 * GRAY])), edges(PHOTO))


def test_edges_of_step_are_one_line_in_its_orientation_channel():
    rows, columns = np.indices((40, 40))
    stack = np.array([columns > 19, rows + columns > 39, rows > 19, rows > columns])
    actual = np.asarray(edges(stack, orientations=4))[:, :, 8:-8, 8:-8]
    np.testing.assert_array_equal(actual.any((2, 3)), np.eye(4))
    assert (actual[0, 0].sum(1) == 1).all()


@given(st.integers(0, 999), st.floats(0.2, 0.9))
def test_hysteresis_on_random_masks_retains_components_with_strong_pixel(seed, density):
    weak, strong = np.random.default_rng(seed).random((2, 70, 23)) < [[[density]], [[0.004]]]
    labels, _ = ndimage.label(weak, np.ones((3, 3)))
    expected = weak & np.isin(labels, labels[strong])
    np.testing.assert_array_equal(jax.jit(apply_hysteresis)(strong, weak), expected)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([1, 2], {}, "shape"),
        ([[np.inf]], {}, "infinity"),
        (GRAY, {"quantiles": (50, 100)}, "quantiles"),
        (GRAY, {"orientations": 0}, "orientations"),
    ],
)
def test_edges_with_invalid_argument_raises_naming_it(images, options, message):
    with pytest.raises(ValueError, match=message):
        edges(images, **options)
