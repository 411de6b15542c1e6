"""Each kernel's formula, against scikit-learn and NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics.pairwise import pairwise_kernels

import jaxkern as jk
from jaxkern import kernels
from tests import reference


@pytest.fixture
def points(rng):
    x, y = rng.random((9, 4)), rng.random((7, 4))
    x[0], y[0], y[1] = 0, 0, x[1]
    return x, y


@pytest.mark.parametrize(
    ("metric", "kernel_class", "options"),
    [
        ("rbf", kernels.RBF, {}),
        ("rbf", kernels.RBF, {"gamma": 0.7}),
        ("laplacian", kernels.Laplacian, {}),
        ("polynomial", kernels.Polynomial, {}),
        ("polynomial", kernels.Polynomial, {"degree": 2, "gamma": 0.3, "coef0": -0.5}),
        ("sigmoid", kernels.Sigmoid, {}),
        ("linear", kernels.Linear, {}),
        ("cosine", kernels.Cosine, {}),
        ("chi2", kernels.Chi2, {}),
    ],
)
def test_gram_matches_sklearn_pairwise_kernels(metric, kernel_class, options, points):
    with jax.enable_x64():
        actual = np.asarray(jk.gram(kernel_class(**options), *points))
    np.testing.assert_allclose(actual, pairwise_kernels(*points, metric, **options), atol=1e-13)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, 3.5, 10.5, np.inf])
def test_matern_with_per_feature_scales_matches_sklearn(nu, rng):
    x, y, scales = rng.random((9, 4)), rng.random((7, 4)), [0.5, 1.0, 2.0, 3.0]
    with jax.enable_x64():
        actual = np.asarray(jk.gram(kernels.Matern(scales, nu=nu), x, y))
    np.testing.assert_allclose(actual, gp.Matern(scales, nu=nu)(x, y), atol=1e-12)


def test_rational_quadratic_and_periodic_match_sklearn(points):
    x, y = points
    np.testing.assert_allclose(
        jk.gram(kernels.RationalQuadratic(0.7, 2.0), x, y),
        gp.RationalQuadratic(0.7, 2.0)(x, y),
        atol=1e-6,
    )
    np.testing.assert_allclose(
        jk.gram(kernels.Periodic(0.8, 0.3), x[:, 0], y[:, 0]),
        gp.ExpSineSquared(0.8, 0.3)(x[:, :1], y[:, :1]),
        atol=1e-5,
    )


@pytest.mark.parametrize("name", reference.KERNEL_NAMES)
def test_kernel_call_on_two_points_matches_reference(name, points):
    case, (x, y) = reference.create_kernel_cases(4)[name], points
    assert case.kernel(x[2], list(y[2])) == pytest.approx(
        case.compute_expected(x, y)[2, 2], abs=1e-5
    )


@pytest.mark.parametrize(
    ("kernel", "formula"),
    [
        (kernels.Laplacian([1.0, 2.0]), lambda a, b: np.exp(-np.abs(a - b) @ [1, 2])),
        (kernels.Chi2([1.0, 2.0]), lambda a, b: np.exp(-((a - b) ** 2) / (a + b) @ [1, 2])),
        (kernels.Polynomial(2, [1.0, 2.0]), lambda a, b: (a * b @ [1, 2] + 1) ** 2),
        (kernels.Linear().rescaled([2.0, -3.0]), lambda a, b: a * b @ [4, 9]),
        (kernels.Intersection().rescaled([2.0, 3.0]), lambda a, b: np.minimum(a, b) @ [2, 3]),
        (
            (kernels.Linear() + kernels.RBF(0.1)).rescaled([2.0, 3.0]) + kernels.RBF(0.1),
            lambda a, b: (
                a * b @ [4, 9] + np.exp(-((a - b) ** 2) @ [[0.4, 0.1], [0.9, 0.1]]).sum(-1)
            ),
        ),
        (
            kernels.Periodic([1.0, 2.0], [3.0, 4.0]),
            lambda a, b: np.exp(-2 * np.sin(np.pi * (a - b) / [3, 4]) ** 2 @ [1, 0.25]),
        ),
    ],
)
def test_per_feature_hyperparameters_match_formula(kernel, formula, rng):
    x = rng.random((5, 2))
    np.testing.assert_allclose(jk.gram(kernel, x), formula(x[:, None], x), rtol=1e-5)


def test_cosine_with_extreme_magnitudes_is_accurate():
    x = np.array([[3e30, 4e30], [4e-30, 3e-30]], np.float32)
    np.testing.assert_allclose(jk.gram(kernels.Cosine(), x), [[1, 0.96], [0.96, 1]], rtol=1e-6)


def test_matern_with_overflowing_distance_is_zero():
    x = np.array([[0], [1e30]], np.float32)
    np.testing.assert_array_equal(jk.gram(kernels.Matern(nu=2.5), x), np.eye(2))


@given(name=st.sampled_from(reference.KERNEL_NAMES), seed=st.integers(0, 1000))
def test_kernel_flags_match_gram_matrix(name, seed):
    kernel = reference.create_kernel_cases(4)[name].kernel
    x = 3 * np.random.default_rng(seed).random((30, 4), np.float32)
    K = np.asarray(jk.gram(kernel, x, x.copy()), np.float64)
    assert np.allclose(K, K.T, atol=1e-5 * K.max()) == kernel.symmetric
    assert not kernel.positive_definite or np.linalg.eigvalsh(K).min() > -1e-5 * K.max()


def test_median_gamma_matches_median_squared_distance(rng):
    x = rng.standard_normal((60, 9)) + 1e6
    squared = reference.compute_squared_distances(x, x)[np.triu_indices(60, 1)]
    assert jk.median_gamma(x) == pytest.approx(1 / np.median(squared), rel=1e-4)
    assert jk.median_gamma(rng.standard_normal((5000, 50))) == pytest.approx(0.01, rel=0.05)


def test_median_gamma_ignores_duplicates():
    assert jk.median_gamma([[0.0]] * 20 + [[2.0]]) == 0.25
    assert jk.median_gamma(np.ones((5, 6, 5))) == 1
    assert jk.median_gamma([[1.0, 2.0]]) == 1
