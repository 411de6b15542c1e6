"""Chamfer distances, the chamfer kernel and template matching, compared with brute force."""

import pickle

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline

import jaxkern as jk
from jaxkern.vision import Chamfer, chamfer_distance, chamfer_match, chamfer_scores


def compute_directed_distance(a, b, cap):
    if not a.any():
        return cap * b.any()
    channels = zip(a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:]), strict=True)
    nearest = [cdist(np.argwhere(p), np.argwhere(q)).min(1, initial=cap) for p, q in channels]
    return np.concatenate(nearest).mean()


def compute_distance_matrix(a, b, cap):
    return np.array([[compute_directed_distance(p, q, cap) for q in b] for p in a])


@pytest.mark.parametrize(("shape", "cap"), [((9, 12), None), ((3, 9, 12), 2.5)])
def test_chamfer_distance_and_kernel_on_random_maps_match_brute_force(
    shape, cap, rng, small_tiles, platform
):
    a, b = (rng.random((n, *shape)) < rng.uniform(0, 0.1, (n, *[1] * len(shape))) for n in (12, 7))
    a[0] = b[0] = False
    forward, backward, within_a = (
        compute_distance_matrix(*pair, cap or 15) for pair in [(a, b), (b, a), (a, a)]
    )
    for actual, expected in [
        (chamfer_distance(a, 255 * np.uint8(b), False, cap=cap), forward),
        (jax.jit(lambda a, b: chamfer_distance(a, b, cap=cap))(a, b), (forward + backward.T) / 2),
        (chamfer_distance(a, cap=cap), (within_a + within_a.T) / 2),
        (jk.gram(Chamfer(2.0, cap=cap), a), np.exp(-(within_a + within_a.T) / 16)),
        (
            jk.GramOperator(Chamfer(2.0, symmetric=False, cap=cap), a, b).T.sum(1),
            np.exp(-forward / 8).sum(0),
        ),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_chamfer_on_grayscale_images_or_mismatched_shapes_raises(rng):
    images = rng.random((4, 8, 8))
    for call in (chamfer_distance, jk.KernelPCA(kernel=Chamfer()).fit):
        with pytest.raises(ValueError, match=r"vision\.edges"):
            call(images)
    with pytest.raises(ValueError, match="one shape"):
        chamfer_distance(images > 0.5, images[:, :4] > 0.5)


def test_kernel_ridge_with_chamfer_kernel_uses_positive_definite_part(rng):
    x, y = rng.random((64, 6, 6)) < 0.08, rng.standard_normal(64)
    kernel = Chamfer(3.0)
    eigenvalues, vectors = np.linalg.eigh(np.float64(jk.gram(kernel, x)))
    assert eigenvalues[0] < -0.02
    clipped = vectors * np.maximum(eigenvalues, 0) @ vectors.T
    # At this alpha, the system of the unclipped matrix is singular.
    expected = KernelRidge(-eigenvalues[0], kernel="precomputed").fit(clipped, y).predict(clipped)
    actual = jk.KernelRidge(-eigenvalues[0], kernel=kernel).fit(x, y).predict(x)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    with pytest.raises(ValueError, match="indefinite"):
        jk.models.mmd(2 * kernel, x, x)


@pytest.mark.parametrize("use_kernel_map", [True, False])
@pytest.mark.slow
def test_chamfer_pipeline_after_pickling_classifies_digits(use_kernel_map, platform):
    digits = load_digits(n_class=3)
    images, y = np.kron(digits.images[:128], np.ones((3, 3))), digits.target[:128]
    kernel = Chamfer(symmetric=False, cap=4)
    steps = (
        [jk.EmpiricalKernelMap(kernel), jk.SVC(kernel="linear")]
        if use_kernel_map
        else [jk.SVC(kernel=kernel, C=10)]
    )
    model = make_pipeline(jk.vision.EdgeDetector(orientations=4), *steps).fit(images[:64], y[:64])
    assert pickle.loads(pickle.dumps(model)).score(images[64:], y[64:]) > 0.8


def test_chamfer_scores_on_scene_batch_match_brute_force(rng, platform):
    template, scenes = rng.random((2, 5, 7)) < 0.3, rng.random((3, 2, 12, 15)) < 0.05
    expected = np.zeros((3, 8, 9))
    for index, top, left in np.ndindex(expected.shape):
        shifted = np.pad(template, ((0, 0), (top, 7 - top), (left, 8 - left)))
        expected[index, top, left] = compute_directed_distance(shifted, scenes[index], 4)
    np.testing.assert_allclose(chamfer_scores(template, scenes, cap=4), expected, rtol=1e-6)
    matches = jax.jit(lambda t, s: chamfer_match([t], s, cap=4, max_matches=80, overlap=1))(
        template, scenes
    )
    np.testing.assert_allclose(matches.scores[:, :72], np.sort(expected.reshape(3, -1)), rtol=1e-6)
    assert np.isinf(matches.scores[:, 72:]).all()


def test_chamfer_match_in_clutter_finds_each_template_once(rng, platform):
    def draw_ring(radius):
        return abs(np.hypot(*(np.indices((2 * radius + 1,) * 2) - radius)) - radius) < 0.5

    scene = rng.random((120, 150)) < 0.02
    scene[20:81, 70:131] |= draw_ring(30)
    scene[90:105, 5:35] |= np.pad(np.zeros((13, 28), bool), 1, constant_values=True)
    rectangle = np.pad(np.zeros((18, 38), bool), 1, constant_values=True)
    matches = chamfer_match([draw_ring(20), rectangle], scene, [0.75, 1, 1.5, 9], threshold=0.8)
    order = np.argsort(matches.templates)
    np.testing.assert_allclose(matches.boxes[order], [[20, 70, 81, 131], [90, 5, 105, 35]], atol=2)
    assert matches.scales[order].tolist() == [1.5, 0.75]
    with pytest.raises(ValueError, match="no edges"):
        chamfer_match(0 * rectangle, scene)


@pytest.mark.parametrize(
    ("templates", "scene_shape", "message"),
    [
        ([], (8, 8), "must be non-empty"),
        ([np.eye(3), np.ones((2, 3, 3))], (2, 8, 8), "same orientation channels"),
        ([np.ones((2, 3, 3))], (4, 8, 8), "same orientation channels"),
        ([np.ones((2, 3, 3))], (8, 8), "same orientation channels"),
        (np.ones((2, 3, 3)), (2, 8, 8), r"ambiguous shape \(2, 3, 3\)"),
    ],
)
def test_chamfer_match_with_incompatible_templates_raises(templates, scene_shape, message):
    with pytest.raises(ValueError, match=message):
        chamfer_match(templates, np.ones(scene_shape, bool))
