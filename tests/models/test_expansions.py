"""The pure functions of PCA, ridge, discriminants and maps, against their dense formulas."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import scipy.linalg
from sklearn.decomposition import KernelPCA
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk
from jaxkern import models
from jaxkern.models.ridge import fit as ridge_fit
from jaxkern.solvers import SolverStatus
from tests.marks import mark_slow_except

KERNEL = jk.kernels.RBF(0.3)
X, X_TEST = np.split(np.random.default_rng(0).normal(size=(420, 3)).astype(np.float32), [400])
Y = np.c_[np.sin(X[:, 0]), X[:, 1] * X[:, 2]]
SAMPLE_WEIGHT = np.arange(400) % 3
LANDMARKS = np.arange(0, 400, 10)


@pytest.fixture(params=mark_slow_except(["stored", "matrix_free"], ["stored"]))
def landmark_features(request, monkeypatch):
    """Runs a fit on landmarks with each representation of its feature matrix."""
    if request.param == "matrix_free":
        monkeypatch.setattr("jaxkern.models.landmarks._MAX_STORED_ENTRIES", 0)
        monkeypatch.setattr("jaxkern.models.ridge.nystroem._ROWS_PER_LANDMARK", 4)


def compute_gram(a, b):
    return rbf_kernel(np.float64(a), np.float64(b), gamma=0.3)


@pytest.mark.parametrize(
    "options",
    [
        {"route": "dense"},
        pytest.param({"route": "matrix_free"}, marks=pytest.mark.slow),
        pytest.param({"landmarks": 200, "sampling": "pivoted"}, marks=pytest.mark.slow),
    ],
)
def test_kernel_pca_with_integer_weights_matches_repeated_rows(options, platform):
    model = models.fit_kernel_pca(KERNEL, X, 5, sample_weight=SAMPLE_WEIGHT, **options)
    reference = KernelPCA(5, kernel="rbf", gamma=0.3).fit(
        np.repeat(np.float64(X), SAMPLE_WEIGHT, 0)
    )
    np.testing.assert_allclose(model.eigenvalues, reference.eigenvalues_, rtol=1e-3)
    np.testing.assert_allclose(model.transform(X_TEST), reference.transform(X_TEST), atol=3e-3)
    np.testing.assert_allclose(model.scores, reference.transform(X), atol=3e-3)


@pytest.mark.parametrize("route", ["cholesky", "cg"])
def test_kernel_ridge_with_weights_and_alpha_per_target_matches_sklearn(route, platform):
    model = models.fit_kernel_ridge(
        KERNEL, X, Y, [0.1, 2], route=route, sample_weight=SAMPLE_WEIGHT, tol=1e-4
    )
    reference = KernelRidge(alpha=[0.1, 2], kernel="rbf", gamma=0.3).fit(
        np.float64(X), Y, SAMPLE_WEIGHT
    )
    assert model.record.converged
    np.testing.assert_allclose(model.predict(X_TEST), reference.predict(X_TEST), atol=1e-3)


def test_kernel_ridge_on_landmarks_solves_normal_equations(platform, landmark_features):
    features = compute_gram(X, X[LANDMARKS])
    normal = features.T * SAMPLE_WEIGHT @ features + 0.1 * features[LANDMARKS]
    expected = compute_gram(X_TEST, X[LANDMARKS]) @ np.linalg.solve(
        normal, features.T * SAMPLE_WEIGHT @ Y
    )
    weights = SAMPLE_WEIGHT + 1e-9
    for kernel, x, x_test in [
        (KERNEL, X, X_TEST),
        ("precomputed", compute_gram(X, X), compute_gram(X_TEST, X)),
    ]:
        model = models.fit_kernel_ridge(
            kernel, x, Y, 0.1, landmarks=LANDMARKS, sample_weight=weights, tol=1e-4
        )
        np.testing.assert_allclose(model.predict(x_test), expected, atol=5e-3)


@pytest.mark.parametrize("route", ["cholesky", "cg"])
def test_kernel_ridge_gradient_under_jit_matches_finite_differences(route):
    def compute_expected(gamma, alpha):
        return (
            KernelRidge(alpha=alpha, kernel="rbf", gamma=gamma)
            .fit(np.float64(X), Y)
            .predict(X_TEST)
            .sum()
        )

    def compute_actual(gamma, alpha):
        return (
            models.fit_kernel_ridge(jk.kernels.RBF(gamma), X, Y, alpha, route=route, tol=1e-4)
            .predict(X_TEST)
            .sum()
        )

    expected = [
        compute_expected(0.3001, 1) - compute_expected(0.2999, 1),
        compute_expected(0.3, 1.0001) - compute_expected(0.3, 0.9999),
    ]
    np.testing.assert_allclose(
        jax.jit(jax.grad(compute_actual, (0, 1)))(0.3, 1.0), np.divide(expected, 2e-4), rtol=2e-2
    )


@pytest.mark.slow
def test_pca_and_discriminant_under_vmap_match_eager_calls():
    labels, gammas = X[:, 0] > 0, np.float32([0.3, 1])

    def compute_eigenvalues(gamma):
        kernel = jk.kernels.RBF(gamma)
        fisher = models.fit_kernel_discriminant(kernel, X, labels, landmarks=40)
        return jnp.append(models.fit_kernel_pca(kernel, X, 3).eigenvalues, fisher.eigenvalues)

    np.testing.assert_allclose(
        jax.vmap(compute_eigenvalues)(gammas)[1], compute_eigenvalues(1.0), rtol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"route": "cg"}, {"landmarks": LANDMARKS}, {"alpha": np.float32([0.1, 0.2])}]
)
def test_robust_ridge_with_outliers_reduces_error_eagerly_and_under_jit(options):
    corrupted = Y + 50 * (np.arange(400) % 20 == 1)[:, None]

    def fit_and_predict(y):
        options_with_alpha = {"alpha": 0.1} | options
        return models.fit_robust_ridge(KERNEL, X, y, **options_with_alpha).predict(X)

    eager = np.asarray(fit_and_predict(corrupted))
    squared_loss_fit = models.fit_kernel_ridge(KERNEL, X, corrupted, 0.1).predict(X)
    assert np.median(abs(eager - Y)) < 0.4 * np.median(abs(squared_loss_fit - Y))
    np.testing.assert_allclose(jax.jit(fit_and_predict)(corrupted), eager, atol=0.02)


def compute_scatter(rows):
    return rows.T @ rows / len(X)


def test_kernel_discriminant_on_landmarks_solves_generalized_eigenproblem(
    platform, landmark_features
):
    labels, features = np.digitize(Y[:, 1], [-0.3, 0.3]), compute_gram(X, X[LANDMARKS])
    means = np.array([features[labels == c].mean(0) for c in range(3)])[labels]
    within = compute_scatter(features - means) + 1e-3 * np.eye(40)
    between = compute_scatter(means - features.mean(0))
    values, directions = (array[..., :-3:-1] for array in scipy.linalg.eigh(between, within))
    model = models.fit_kernel_discriminant(KERNEL, X, labels, landmarks=LANDMARKS)
    np.testing.assert_allclose(model.eigenvalues, values, rtol=1e-3)
    np.testing.assert_allclose(
        abs(model.transform(X)), abs((features - features.mean(0)) @ directions), atol=5e-3
    )
    assert (model.predict(X) == labels).mean() > 0.8


def test_target_class_discriminant_on_landmarks_matches_dense_formula(platform, landmark_features):
    is_target, features = (X**2).sum(1) < 2, compute_gram(X, X[LANDMARKS])
    target_mean, overall_mean = features[is_target].mean(0), features.mean(0)
    within = compute_scatter(features[is_target] - target_mean) + 1e-3 * np.eye(40)
    between = compute_scatter(np.where(is_target[:, None], target_mean, features) - overall_mean)
    directions = scipy.linalg.eigh(between, within)[1][:, -6:]
    model = models.fit_target_class_discriminant(
        KERNEL, X, is_target, components=6, landmarks=LANDMARKS
    )
    distances = np.linalg.norm((features - target_mean) @ directions, axis=1)
    np.testing.assert_allclose(model.threshold - model.decision_function(X), distances, rtol=5e-3)

    def compute_balanced_accuracy(threshold):
        return (distances[is_target] < threshold).mean() + (
            distances[~is_target] >= threshold
        ).mean()

    assert compute_balanced_accuracy(float(model.threshold)) == pytest.approx(
        max(map(compute_balanced_accuracy, distances)), abs=0.01
    )


@pytest.mark.parametrize("negatives", ["drop", "flip"])
def test_empirical_kernel_map_of_asymmetric_indefinite_matrix_matches_dense_formula(negatives, rng):
    similarity = rng.normal(size=(30, 30))
    values, vectors = np.linalg.eigh((similarity + similarity.T) / 2)
    inverse_roots = abs(values) ** -0.5 * ((values > 0) | (negatives == "flip"))
    actual = models.fit_empirical_kernel_map(
        "precomputed", similarity, negatives=negatives
    ).transform(similarity)
    np.testing.assert_allclose(
        actual, similarity @ (vectors * inverse_roots) @ vectors.T, atol=2e-3
    )
    unwhitened = models.fit_empirical_kernel_map("precomputed", similarity, whiten=False)
    np.testing.assert_allclose(unwhitened.transform(similarity), similarity, atol=1e-6)


def test_nystroem_with_pivoted_sampling_approximates_isolated_points():
    x = np.vstack([0.1 * X, 8 * X_TEST[:6]])
    errors = {}
    for sampling in ("uniform", "pivoted"):
        features = np.asarray(models.fit_nystroem(KERNEL, x, 24, sampling=sampling).transform(x))
        errors[sampling] = abs(features @ features.T - compute_gram(x, x)).max()
    assert errors["pivoted"] < 0.01 < 0.9 < errors["uniform"]


@pytest.mark.parametrize(
    "kernel",
    [
        jk.kernels.RBF([0.1, 0.5, 0.2]),
        jk.kernels.Laplacian([0.1, 0.5, 0.2]),
        jk.kernels.Matern(1.5, nu=0.5),
        jk.kernels.RationalQuadratic(1.5, alpha=0.7),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_fourier_features_with_large_offset_approximate_kernel(kernel):
    x = np.float64(X_TEST) + 1.7e9
    features = np.asarray(models.fit_random_fourier_features(kernel, x, 40_001).transform(x))
    np.testing.assert_allclose(features @ features.T, jk.gram(kernel, X_TEST), atol=0.025)


@pytest.mark.parametrize(
    "options",
    [{"route": "matrix_free"}, pytest.param({"landmarks": LANDMARKS}, marks=pytest.mark.slow)],
    ids=["compute_expected", "landmarks"],
)
def test_kernel_pca_gradient_under_jit_matches_finite_differences(options, quick_compiler):
    def compute_reference(gamma):
        x, x_test = np.float64(X), np.float64(X_TEST)
        if "landmarks" not in options:
            return (KernelPCA(2, kernel="rbf", gamma=gamma).fit(x).transform(x_test) ** 2).sum()
        features = Nystroem(gamma=gamma, n_components=len(LANDMARKS)).fit(x[LANDMARKS])
        return (
            KernelPCA(2).fit(features.transform(x)).transform(features.transform(x_test)) ** 2
        ).sum()

    def compute_objective(gamma):
        model = models.fit_kernel_pca(jk.kernels.RBF(gamma), X, 2, **options)
        return (model.transform(X_TEST) ** 2).sum()

    expected = (compute_reference(0.3001) - compute_reference(0.2999)) / 2e-4
    assert jax.jit(jax.grad(compute_objective))(0.3) == pytest.approx(expected, rel=2e-2)


@pytest.mark.parametrize(
    "fit",
    [
        lambda x: models.fit_kernel_pca(KERNEL, x, 2000),
        lambda x: models.fit_kernel_ridge(KERNEL, x, x[:, 0], route="cholesky"),
        lambda x: models.leave_one_out(KERNEL, x, x[:, 0], 1.0),
        lambda x: models.fit_empirical_kernel_map(KERNEL, x),
    ],
)
def test_fit_without_memory_for_workspace_raises_too_large_error(fit, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4e7))
    with pytest.raises(jk.TooLargeError, match="2,000 points"):
        fit(np.tile(X, (5, 1)))


def test_fit_with_asymmetric_kernel_raises_value_error():
    kernel = jk.kernels.Custom(lambda a, b: jnp.exp(-((a - b - 1) ** 2).sum()))
    for call in (
        lambda: models.fit_kernel_pca(kernel, X_TEST, 2),
        lambda: models.fit_kernel_ridge(kernel, X_TEST, X_TEST[:, 0]),
        lambda: models.hsic(kernel, X_TEST, KERNEL, X_TEST),
        lambda: models.mmd(kernel, X_TEST[:10], X_TEST[10:]),
        lambda: jk.solvers.top_eigenpairs(jk.GramOperator(kernel, X_TEST), 2),
    ):
        with pytest.raises(ValueError, match="must be symmetric"):
            call()


def test_kernel_ridge_on_indefinite_matrix_falls_back_to_cholesky_only_eagerly(monkeypatch):
    monkeypatch.setitem(ridge_fit._MAX_CHOLESKY_ROWS.values, "cpu", 0)
    matrix, y = np.float32(compute_gram(X_TEST, X_TEST) - 3 * np.eye(20)), X_TEST[:, 0]

    def fit_ridge(matrix):
        return models.fit_kernel_ridge("precomputed", matrix, y)

    eager, traced = fit_ridge(matrix), jax.jit(fit_ridge)(matrix)
    assert eager.record.get_worst_status() == SolverStatus.CONVERGED
    expected = np.linalg.solve(matrix + np.eye(20), y)
    np.testing.assert_allclose(eager.expansion.weights, expected, atol=1e-3)
    assert traced.record.get_worst_status() == SolverStatus.INDEFINITE
    assert (traced.is_indefinite, traced.stagnated) == (True, False)
