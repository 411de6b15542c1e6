"""Kernel PCA, ridge, discriminants and maps, against scikit-learn and on degenerate input."""

import copy
import pickle

import numpy as np
import pytest
from sklearn import decomposition, kernel_approximation, kernel_ridge
from sklearn.datasets import load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.preprocessing import scale

import jaxkern as jk
from jaxkern.models.ridge import fit
from tests.marks import mark_slow_except

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
RAW, Y = load_wine(return_X_y=True)
X = scale(RAW)
NAMES = ["KernelPCA", "KernelRidge", "KernelDiscriminant", "TargetClassDiscriminant"]
NAMES += ["EmpiricalKernelMap", "Nystroem", "RandomFourierFeatures"]


@pytest.mark.parametrize(
    "options",
    [
        {"n_components": 4, "kernel": "rbf"},
        pytest.param({"kernel": "linear"}, marks=pytest.mark.slow),
        pytest.param({"n_components": 3, "kernel": "poly", "degree": 2}, marks=pytest.mark.slow),
    ],
    ids=lambda options: options["kernel"],
)
def test_kernel_pca_matches_scikit_learn(options, platform):
    model, reference = (
        m.KernelPCA(**options, fit_inverse_transform=True, alpha=0.1) for m in (jk, decomposition)
    )
    scores = reference.fit_transform(X)
    np.testing.assert_allclose(model.fit_transform(X), scores, atol=1e-6)
    np.testing.assert_allclose(model.transform(X + 0.3), reference.transform(X + 0.3), atol=1e-6)
    np.testing.assert_allclose(
        model.inverse_transform(scores), reference.inverse_transform(scores), atol=1e-6
    )
    for name in ("eigenvalues_", "eigenvectors_", "X_fit_", "gamma_"):
        np.testing.assert_allclose(getattr(model, name), getattr(reference, name), atol=1e-6)


@pytest.mark.slow
def test_kernel_pca_float32_with_large_offset_matches_pca():
    x = np.float32(X + 3000)
    expected = decomposition.PCA(3).fit(np.float64(x)).singular_values_ ** 2
    np.testing.assert_allclose(jk.KernelPCA(3).fit(x).eigenvalues_, expected, rtol=1e-4)


def test_kernel_pca_components_beyond_rank_are_zero():
    x, model = [[-1], [0], [1]], jk.KernelPCA(3)
    scores = model.fit_transform(x)
    np.testing.assert_allclose(model.eigenvalues_, [2, 0, 0], atol=1e-12)
    np.testing.assert_allclose(scores, [[1, 0, 0], [0, 0, 0], [-1, 0, 0]], atol=1e-12)
    np.testing.assert_allclose(model.transform(x), scores, atol=1e-12)


@pytest.mark.parametrize("solver", ["auto", "cg"])
def test_kernel_ridge_matches_scikit_learn(solver, platform, rng):
    y, weights = np.c_[Y, RAW[:, 0]], rng.uniform(0, 2, len(Y))
    model = jk.KernelRidge(0.1, kernel="rbf", solver=solver, tol=1e-8).fit(X, y, weights)
    reference = kernel_ridge.KernelRidge(alpha=0.1, kernel="rbf").fit(X, y, weights)
    np.testing.assert_allclose(model.predict(X + 0.1), reference.predict(X + 0.1), atol=1e-4)
    np.testing.assert_allclose(model.dual_coef_, reference.dual_coef_, atol=1e-4)


def test_kernel_ridge_ill_conditioned_float32_matches_float64():
    x = np.float32(RAW)
    expected = kernel_ridge.KernelRidge().fit(np.float64(x), Y).predict(np.float64(x))
    np.testing.assert_allclose(jk.KernelRidge().fit(x, Y).predict(x), expected, atol=1e-4)


def test_kernel_ridge_singular_or_indefinite_system_is_solved_or_reported(monkeypatch):
    with pytest.warns(ConvergenceWarning, match="singular"):
        actual = jk.KernelRidge(0).fit(X, Y).predict(X)
    np.testing.assert_allclose(actual, X @ np.linalg.lstsq(X, Y)[0], atol=1e-7)
    monkeypatch.setitem(fit._MAX_CHOLESKY_ROWS.values, "cpu", 0)
    gram = np.tanh(X @ X.T)
    actual = jk.KernelRidge(0.1, kernel="precomputed").fit(gram, Y).dual_coef_
    np.testing.assert_allclose(actual, np.linalg.solve(gram + 0.1 * np.eye(len(Y)), Y), atol=1e-6)
    with pytest.raises(ValueError, match="not positive definite"):
        jk.KernelRidge(0.1, kernel="precomputed", solver="cg").fit(gram, Y)


def test_kernel_ridge_alphas_selects_lowest_leave_one_out_error():
    x, y, alphas = X[::6], Y[::6], [1e-3, 0.1, 10]
    references = (kernel_ridge.KernelRidge(alpha=alpha, kernel="rbf") for alpha in alphas)
    errors = [
        ((cross_val_predict(model, x, y, cv=LeaveOneOut()) - y) ** 2).mean() for model in references
    ]
    model = jk.KernelRidge(kernel="rbf", alphas=alphas).fit(x, y)
    np.testing.assert_allclose(model.loo_errors_, errors)
    assert model.alpha_ == alphas[np.argmin(errors)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kernel_discriminant_linear_kernel_matches_lda(dtype, platform):
    x = X[:, :4].astype(dtype)
    model = jk.KernelDiscriminant(kernel="linear", alpha=1e-6).fit(x, Y)
    reference = LinearDiscriminantAnalysis(solver="eigen").fit(np.float64(x), Y)
    np.testing.assert_allclose(model.predict_proba(x), reference.predict_proba(x), atol=1e-4)
    np.testing.assert_allclose(
        abs(model.transform(x)), abs(reference.transform(x - x.mean(0))), atol=1e-4
    )


@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_kernel_discriminant_singular_scatter_gives_finite_directions(alpha):
    x = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1.0]])
    model = jk.KernelDiscriminant(kernel="linear", alpha=alpha).fit(x, x[:, 0])
    along, across = model.transform([[1, 0], [0, 1]])
    assert along.shape == (1,)
    assert 0 < abs(along) < np.inf
    assert abs(across) < 1e-6 * abs(along)
    np.testing.assert_array_equal(model.predict(x), x[:, 0])


@pytest.mark.parametrize("name", mark_slow_except(NAMES, ["KernelPCA", "Nystroem"]))
def test_estimator_constant_kernel_gives_finite_results(name):
    x, model = np.ones((12, 13)), getattr(jk, name)()
    model.set_params(**{"n_components": 5} if name in ("KernelPCA", "Nystroem") else {})
    model.fit(x, np.arange(12) % 2)
    assert np.isfinite(getattr(model, "transform", getattr(model, "predict", None))(x)).all()


def test_nystroem_pivoted_beyond_rank_selects_distinct_training_rows():
    x = X[:40, :3]
    model = jk.Nystroem("linear", n_components=30, sampling="pivoted", random_state=0).fit(x)
    assert len(set(model.component_indices_) & set(range(40))) == 30
    features = model.transform(x)
    np.testing.assert_allclose(features @ features.T, x @ x.T, atol=1e-8)


def test_nystroem_matches_scikit_learn():
    model, reference = (
        m.Nystroem(n_components=40, random_state=3).fit(X) for m in (jk, kernel_approximation)
    )
    np.testing.assert_allclose(model.transform(X), reference.transform(X), atol=1e-8)
    for name in ("component_indices_", "components_", "normalization_"):
        np.testing.assert_allclose(getattr(model, name), getattr(reference, name), atol=1e-8)


@pytest.mark.parametrize("name", mark_slow_except(NAMES[:-1], ["KernelPCA", "Nystroem"]))
def test_estimator_named_precomputed_and_callable_kernels_agree(name):
    def fit_and_apply(kernel, x, x_test, **options):
        size = {"n_components" if name == "Nystroem" else "n_landmarks": 30}
        size |= {"n_components": 3} if name == "KernelPCA" else {}
        model = getattr(jk, name)(kernel=kernel, random_state=0, **size, **options).fit(
            x, Y[::3] == 1
        )
        model = pickle.loads(pickle.dumps(model))
        return getattr(model, "transform", getattr(model, "predict", None))(x_test)

    x, x_test = X[::3], X[1::3]
    expected = fit_and_apply("rbf", x, x_test, gamma=0.1)
    for actual in [
        fit_and_apply(jk.kernels.RBF(0.1), x, x_test),
        fit_and_apply("precomputed", rbf_kernel(x, gamma=0.1), rbf_kernel(x_test, x, gamma=0.1)),
        fit_and_apply(evaluate_rbf_pair, x, x_test, kernel_params={"gamma": 0.1}),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_kernel_discriminant_asymmetric_callable_matches_precomputed():
    x, y = X[::6], Y[::6]
    by_function = jk.KernelDiscriminant(kernel=lambda p, q: np.tanh(p[:4] @ q[4:8])).fit(x, y)
    matrix = np.tanh(x[:, :4] @ x[:, 4:8].T)
    by_matrix = jk.KernelDiscriminant(kernel="precomputed").fit(matrix, y)
    np.testing.assert_allclose(by_function.transform(x), by_matrix.transform(matrix), atol=1e-6)


def evaluate_rbf_pair(p, q, gamma):
    return np.exp(-gamma * ((p - q) ** 2).sum())


@pytest.mark.parametrize("gamma", [None, 0.1])
def test_kernel_params_with_named_kernel_matches_scikit_learn(gamma):
    options = {"kernel": "rbf", "gamma": gamma, "kernel_params": {"gamma": 0.5}}
    actual, expected = (m.KernelRidge(**options).fit(X, Y).predict(X) for m in (jk, kernel_ridge))
    np.testing.assert_allclose(actual, expected, atol=1e-8)
    actual, expected = (
        m.Nystroem(**copy.deepcopy(options), n_components=40, random_state=3).fit_transform(X)
        for m in (jk, kernel_approximation)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_nystroem_callable_kernel_is_evaluated_only_at_landmarks():
    calls = []

    def evaluate_pair(p, q):
        calls.append(None)
        return evaluate_rbf_pair(p, q, 0.1)

    model = jk.Nystroem(evaluate_pair, n_components=5, random_state=0).fit(X)
    actual = model.transform(X)
    assert len(calls) == 5 * 5 + 5 * len(X)
    reference = kernel_approximation.Nystroem(gamma=0.1, n_components=5, random_state=0).fit(X)
    np.testing.assert_allclose(actual, reference.transform(X), atol=1e-8)
    np.testing.assert_array_equal(model.component_indices_, reference.component_indices_)


@pytest.mark.parametrize("function", [np.multiply, lambda p, q: np.nan, lambda p, q: None])
def test_callable_kernel_invalid_result_raises(function):
    with pytest.raises(ValueError, match="one finite number per pair"):
        jk.KernelRidge(kernel=function).fit(X, Y)


@pytest.mark.parametrize(
    ("name", "options"), [("KernelRidge", {}), ("KernelPCA", {"n_components": 3})]
)
def test_x_fit_is_unchanged_after_input_is_modified(name, options):
    x = X + 100
    model = getattr(jk, name)(**options).fit(x, Y)
    x[...] = 0
    np.testing.assert_array_equal(model.X_fit_, X + 100)
