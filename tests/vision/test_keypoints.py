"""Keypoint recognition and localization, on synthetic views of a photograph."""

import pickle

import numpy as np
import pytest
from skimage import data, transform

import jaxkern as jk
from jaxkern.vision.keypoints import viewpoints

QUICK_OPTIONS = {"n_keypoints": 200, "n_views": 60, "n_trees": 6, "random_state": 0}
CORNERS = np.array([[0, 0], [511, 0], [511, 511], [0, 511]])


def render_frame(image, rotation, zoom, tilt):
    """Return the coffee photograph with `image` warped onto it, and the transform."""
    steps = [
        transform.AffineTransform(translation=(-256, -256)),
        transform.AffineTransform(scale=(zoom * np.cos(np.radians(tilt)), zoom)),
        transform.AffineTransform(rotation=rotation, translation=(300, 200)),
    ]
    warp = steps[0] + steps[1] + steps[2]
    smooth = transform.resize(transform.rescale(image, zoom, channel_axis=2), image.shape)
    warped = transform.warp(smooth, warp.inverse, output_shape=(400, 600), cval=np.nan)
    return np.where(np.isnan(warped), data.coffee() / 255, warped), warp


def test_locate_on_warped_and_occluded_frames_recovers_the_homography(platform):
    image = data.astronaut()
    recognizer = jk.vision.KeypointRecognizer(**QUICK_OPTIONS).fit(image)
    for view in [(2.0, 0.8, 60), (4.0, 0.25, 0), (0.0, 1.0, 0)]:
        frame, warp = render_frame(image, *view)
        location = recognizer.locate(np.uint8(200 * frame))
        outline = transform.ProjectiveTransform(location.homography)(CORNERS)
        np.testing.assert_allclose(outline, warp(CORNERS), atol=1.5)
        model_points, frame_points = location.matches[location.inliers].swapaxes(0, 1)
        assert np.median(abs(warp(model_points) - frame_points)) < 2

    frame, warp = render_frame(image, 0.3, 0.75, 20)
    rows, columns = np.indices((400, 600, 1))[:2]
    is_located = []
    for right, bottom in [(340, 400), (300, 200), (280, 150), (250, 130), (200, 400), (600, 90)]:
        occluded = np.where((columns < right) & (rows < bottom), frame, data.coffee() / 255)
        homography = recognizer.locate(occluded).homography
        is_located.append(homography is not None)
        if homography is not None:
            outline = transform.ProjectiveTransform(homography)(CORNERS)
            np.testing.assert_allclose(outline, warp(CORNERS), atol=5)
    assert is_located[0]

    location = recognizer.locate(np.uint8(200 * frame))
    restored_location = pickle.loads(pickle.dumps(recognizer)).locate(np.uint8(200 * frame))
    np.testing.assert_array_equal(restored_location.homography, location.homography)
    for unrelated_frame in [
        data.coffee(),
        np.zeros((400, 600, 3), np.uint8),
        np.uint8(200 * frame[:, ::-1]),
    ]:
        location = recognizer.locate(unrelated_frame)
        assert location.homography is None
        assert not location.inliers.any()


@pytest.mark.slow
def test_locate_on_repeated_texture_returns_correct_homography_or_none():
    image = np.tile(data.astronaut()[50:306, 100:356], (2, 2, 1))
    recognizer = jk.vision.KeypointRecognizer("trees", **QUICK_OPTIONS).fit(image)
    for view in [(0.0, 0.7, 0), (2.0, 0.6, 30), (4.0, 0.5, 45), (1.0, 0.55, 10)]:
        frame, warp = render_frame(image, *view)
        outline = transform.ProjectiveTransform(recognizer.locate(frame).homography)
        np.testing.assert_allclose(outline(CORNERS), warp(CORNERS), atol=2)
    # With 1 of the 2 columns of tiles visible, 2 positions fit equally well.
    frame, _ = render_frame(image, 0.0, 0.7, 0)
    frame[:, 300:] = 0.5
    assert recognizer.locate(frame).homography is None


@pytest.mark.slow
def test_recognition_rate_at_steep_tilt_is_higher_with_two_stages(platform):
    two_stage, trees, ferns = (
        jk.vision.KeypointRecognizer(method, **QUICK_OPTIONS)
        .fit(data.astronaut())
        .recognition_rate(60)
        for method in ("two-stage", "trees", "ferns")
    )
    assert two_stage > trees > 0.4
    assert ferns > 0.4


def test_compute_tilts_on_random_matrices_matches_svd(rng):
    matrices = rng.normal(size=(20, 2, 2))
    matrices[:, 0] *= np.sign(np.linalg.det(matrices))[:, None]
    _, singular_values, axes = np.linalg.svd(matrices)
    expected = (
        np.log(singular_values[:, 0] / singular_values[:, 1])
        * (axes[:, 0, 0] + 1j * axes[:, 0, 1]) ** 2
    )
    np.testing.assert_allclose(viewpoints.compute_tilts(matrices), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "image", "message"),
    [
        ({}, np.zeros((20, 20)), "too small or too uniform"),
        ({}, np.zeros((5, 20, 20)), "must have shape"),
        ({}, np.full((20, 20), np.nan), "NaN"),
        ({"method": "sift"}, np.eye(20), "method"),
        ({"n_views": 0}, np.eye(20), "n_views"),
    ],
)
def test_fit_with_invalid_input_raises(options, image, message):
    with pytest.raises(ValueError, match=message):
        jk.vision.KeypointRecognizer(**options).fit(image)
