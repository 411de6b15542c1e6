"""Pixel tests and ferns, compared with NumPy."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxkern as jk
from jaxkern.imaging.channels import compute_orientation_histograms
from jaxkern.trees import fit_ferns
from jaxkern.trees.features.patch_tests import PatchTests

DIGITS = load_digits()
FORMULAS = {
    "value": lambda a: a,
    "sum": lambda a, b: a + b,
    "difference": lambda a, b: a - b,
    "absolute_difference": lambda a, b: abs(a - b),
    "comparison": lambda a, b: a > b,
    "two_differences": lambda a, b, c, d: a - b > c - d,
}


@pytest.mark.parametrize("test_type", FORMULAS)
def test_patch_tests_of_each_type_match_formula(test_type, rng):
    patches = rng.integers(0, 256, (9, 4, 5, 3), np.uint8)
    patches.flat[0] = 0
    tests = PatchTests.draw_random(patches, test_type, 20, rng)
    actual = jax.jit(
        lambda t, x: t.read_features(t.flatten_samples(x), np.arange(9)[:, None], np.arange(20))
    )(tests, patches)
    pixels = np.int32(patches.reshape(9, -1))
    np.testing.assert_array_equal(
        actual, FORMULAS[test_type](*(pixels[:, indices] for indices in tests.indices))
    )


def test_orientation_histograms_of_ramp_fill_one_bin():
    rows, columns = np.indices((16, 16), np.float32)
    inner = compute_orientation_histograms(3 * (rows + columns), (4, 4), 8)[:, 1:3, 1:3]
    np.testing.assert_allclose(
        inner, 16 * 18**0.5 * np.eye(8)[2, :, None, None] * np.ones((2, 2)), 1e-6
    )


@pytest.mark.parametrize(
    "model",
    [
        jk.RandomForestClassifier(30, patch_tests="all"),
        pytest.param(
            jk.ExtraTreesClassifier(30, patch_tests=["orientations"]), marks=pytest.mark.slow
        ),
        pytest.param(jk.RandomFernsClassifier(patch_tests="comparison"), marks=pytest.mark.slow),
    ],
    ids=["all", "orientations", "ferns"],
)
def test_classifier_on_patches_with_offset_and_outlier_is_accurate(model, platform):
    images = DIGITS.images / 16 + 1e9
    images[0, 0, 0] += 65535
    model.set_params(random_state=0).fit(images[:1000], DIGITS.target[:1000])
    assert model.score(images[1000:], DIGITS.target[1000:]) > 0.85


def test_ferns_with_weights_match_naive_bayes(rng, platform):
    x, y, weights = np.float32(rng.standard_normal((90, 4))), np.arange(90) % 3, rng.random(90)
    weights /= np.bincount(y, weights)[y] / 30
    ferns = fit_ferns(x, y, 5, 3, prior=0.5, sample_weight=weights)
    indices = ((x[:, ferns.features] > ferns.thresholds) << np.arange(3)[:, None]).sum(1)
    counts = np.zeros((5, 8, 3))
    np.add.at(counts, (np.arange(5), indices, y[:, None]), weights[:, None])
    likelihoods = ((counts + 0.5) / (30 + 8 * 0.5))[np.arange(5), indices].prod(1)
    expected = likelihoods / likelihoods.sum(1, keepdims=True)
    np.testing.assert_allclose(jax.jit(lambda f, x: f.predict_proba(x))(ferns, x), expected, 1e-4)


def test_ferns_partial_fit_in_any_order_gives_same_model():
    x, y = DIGITS.data[:300], np.array(list("abcdefghij"))[DIGITS.target[:300]]
    first, second = (
        jk.RandomFernsClassifier(8, random_state=0).partial_fit(x[:5], y[:5], classes=y)
        for _ in "12"
    )
    assert set(first.predict(x)) <= set("abcde")
    first.partial_fit(x[5:], y[5:])
    second.partial_fit(x[100:], y[100:]).partial_fit(x[5:100], y[5:100])
    np.testing.assert_array_equal(first.predict_proba(x), second.predict_proba(x))
    with pytest.raises(ValueError, match="not among the classes"):
        first.partial_fit(x[:1], ["z"])


def test_comparison_ferns_with_one_initial_sample_match_full_fit():
    x, y = DIGITS.images[:300], DIGITS.target[:300]
    single_batch, incremental = (
        jk.RandomFernsClassifier(8, patch_tests="comparison", random_state=0) for _ in "12"
    )
    incremental.partial_fit(x[:1], y[:1], classes=y).partial_fit(x[1:], y[1:])
    np.testing.assert_array_equal(
        incremental.predict_proba(x), single_batch.fit(x, y).predict_proba(x)
    )
