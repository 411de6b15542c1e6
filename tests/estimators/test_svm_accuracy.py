"""The estimators against LIBSVM, and on degenerate input."""

import os
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from sklearn import svm
from sklearn.datasets import load_digits, load_iris, load_svmlight_file
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk
from bench import datasets
from bench.workloads import svm as svm_workload
from tests.marks import mark_slow_except

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
IRIS, SPECIES = load_iris(return_X_y=True)


def generate_noisy_data(rng, n=40):
    x = rng.normal(size=(n, 2))
    return x, (x[:, 0] + rng.normal(size=n) > 0).astype(int)


def compute_scores(model, x):
    return getattr(model, "decision_function", model.predict)(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SVC", {"C": 3, "class_weight": "balanced"}),
        ("NuSVC", {"nu": 0.3, "decision_function_shape": "ovo"}),
        ("SVR", {"C": 3, "epsilon": 0.2}),
        ("NuSVR", {"C": 3, "nu": 0.4}),
        ("OneClassSVM", {"nu": 0.2}),
    ],
)
def test_svm_with_sample_weights_matches_scikit_learn(name, options, dtype, platform, rng):
    x, x_test = rng.normal(size=(2, 1100, 2)).astype(dtype)
    y = np.sin(2 * x[:, 0]) + x[:, 1] + 0.3 * rng.normal(size=len(x))
    y = np.digitize(y, [-1, 0.5]) if name.endswith("SVC") else y
    weights = rng.uniform(0.5, 2, len(x))
    model, reference = (getattr(m, name)(**options).fit(x, y, weights) for m in (jk, svm))
    if name == "NuSVC":
        # The margin is small here, and LIBSVM's default tolerance is too inaccurate.
        reference.set_params(tol=1e-7).fit(x, y, weights)
    expected = compute_scores(reference, x_test)
    assert np.quantile(abs(compute_scores(model, x_test) - expected), 0.995) < 1e-2 * expected.std()
    assert model.dual_coef_.shape == (len(reference.dual_coef_), len(model.support_))
    np.testing.assert_allclose(model.n_support_, reference.n_support_, rtol=0.05)
    assert (model.kkt_gap_ <= 1e-3).all()


def test_svc_fitted_attributes_match_scikit_learn():
    for rows in (slice(None), slice(50, None)):
        x, y = IRIS[rows] + np.linspace(0, 0.01, 150)[rows, None], SPECIES[rows]
        model, reference = (m.SVC(kernel="linear", tol=1e-8).fit(x, y) for m in (jk, svm))
        for name in ("support_", "n_support_", "support_vectors_", "classes_", "shape_fit_"):
            np.testing.assert_array_equal(getattr(model, name), getattr(reference, name))
        for name in ("dual_coef_", "intercept_", "coef_", "class_weight_", "fit_status_"):
            np.testing.assert_allclose(getattr(model, name), getattr(reference, name), atol=5e-3)
        np.testing.assert_allclose(
            model.margin_, 2 / np.linalg.norm(reference.coef_, axis=1), rtol=1e-3
        )
        assert model.n_iter_.shape == reference.n_iter_.shape
    assert not hasattr(jk.SVC().fit(IRIS, SPECIES), "coef_")


@pytest.mark.parametrize("kernel", mark_slow_except(["poly", "sigmoid", rbf_kernel], ["poly"]))
def test_svc_named_and_callable_kernels_match_scikit_learn(kernel):
    options = {
        "kernel": kernel,
        "gamma": 0.01,
        "coef0": -0.5 if kernel == "sigmoid" else 1,
        "degree": 2,
    }
    model, reference = (
        m.SVC(**options, decision_function_shape="ovo").fit(IRIS, SPECIES) for m in (jk, svm)
    )
    np.testing.assert_allclose(
        model.decision_function(IRIS + 0.1), reference.decision_function(IRIS + 0.1), atol=1e-2
    )


def test_svc_ten_classes_with_break_ties_matches_scikit_learn(platform):
    x, y = load_digits(return_X_y=True)
    model, reference = (m.SVC(break_ties=True).fit(x[:900], y[:900]) for m in (jk, svm))
    assert (model.predict(x) == reference.predict(x)).mean() > 0.998
    assert svm_workload.compute_dual_objective(
        model, x[:900], y[:900], reference._gamma
    ) == pytest.approx(model.objective_.sum())


def test_svc_sparse_input_matches_dense_input():
    sparse = scipy.sparse.coo_array(IRIS)
    model, dense = (jk.SVC(kernel="linear").fit(x, SPECIES) for x in (sparse, IRIS))
    np.testing.assert_allclose(model.decision_function(sparse), dense.decision_function(IRIS))
    np.testing.assert_allclose(model.coef_.toarray(), dense.coef_)
    with pytest.raises(jk.TooLargeError, match="TruncatedSVD"):
        jk.SVC().fit(scipy.sparse.eye_array(10**6), np.arange(10**6) % 2)


def test_svc_hard_margin_ignores_zero_weight_point():
    x, y = [[0, 0], [0, 1], [4, 0], [5, 3], [0.1, 0]], [0, 0, 1, 1, 1]
    model = jk.SVC(kernel="linear", C=np.inf, tol=1e-8).fit(x, y, [1, 1, 1, 1, 0])
    np.testing.assert_allclose(model.coef_, [[0.5, 0]], atol=1e-7)
    np.testing.assert_allclose(model.margin_, [4])


def test_svc_zero_weight_class_is_never_predicted():
    model = jk.SVC().fit(IRIS, SPECIES, SPECIES != 1)
    assert set(model.predict(IRIS)) == {0, 2}


@pytest.mark.parametrize(
    "name", mark_slow_except(["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"], ["SVC"])
)
def test_svm_warm_start_reduces_iterations(name):
    model = getattr(jk, name)(warm_start=True).fit(IRIS, SPECIES)
    cold_iterations, expected = np.sum(model.n_iter_), compute_scores(model, IRIS)
    assert np.sum(model.fit(IRIS, SPECIES).n_iter_) < cold_iterations / 4
    np.testing.assert_allclose(compute_scores(model, IRIS), expected, atol=1e-2)
    shuffled = np.random.default_rng(0).permutation(150)
    np.testing.assert_allclose(
        compute_scores(model.fit(IRIS[shuffled], SPECIES[shuffled]), IRIS), expected, atol=2e-2
    )


def test_nu_svc_class_weight_shifts_predictions(rng):
    x, y = generate_noisy_data(rng, 200)
    positive_fractions = [
        jk.NuSVC(nu=0.7, class_weight={1: weight}).fit(x, y).predict(x).mean()
        for weight in (0.7, 1, 1.4)
    ]
    assert positive_fractions[0] < positive_fractions[1] < positive_fractions[2]
    with pytest.warns(ConvergenceWarning, match="nu=0.5 is infeasible for class_weight"):
        jk.NuSVC(class_weight={1: 10}).fit(x, y)


def test_svr_float64_fallback_converges_and_reports_iterations():
    model = jk.SVR().fit(IRIS.astype(np.float32), 1e6 * IRIS[:, 0])
    assert model.n_iter_ > 50
    assert model.kkt_gap_ <= 1e-3


def test_svr_without_support_vectors_predicts_constant():
    model = jk.SVR(epsilon=10).fit(IRIS, SPECIES)
    assert len(model.support_) == 0
    np.testing.assert_allclose(model.predict(IRIS), 1)


def test_svr_float32_with_large_target_offset_matches_scikit_learn():
    x = IRIS.astype(np.float32)
    expected = svm.SVR().fit(x, SPECIES).predict(x)
    np.testing.assert_allclose(jk.SVR().fit(x, SPECIES + 1e8).predict(x) - 1e8, expected, atol=1e-2)


def test_svc_new_sizes_and_hyperparameters_compile_nothing(compilations, rng):
    x, y = generate_noisy_data(rng, 1000)
    x = np.tile(x, 5).astype(np.float32)
    model = jk.SVC().fit(x, y)
    model.predict(x)
    compilations.clear()
    for rows in (1, 100, 700, 1000):
        model.predict(x[:rows])
    for gamma, C in [(0.001, 0.1), (0.01, 10)]:
        jk.SVC(C=C, gamma=gamma).fit(x[:950, 1:], y[:950]).predict(x[:, 1:])
    assert compilations == []

    # The first kernel that is narrow enough to need recomputed entries compiles that code.
    jk.SVC(gamma=30).fit(x, y).predict(x)
    compilations.clear()
    jk.SVC(C=10, gamma=20).fit(x[:950], y[:950]).predict(x)
    assert compilations == []


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("gamma", ["scale", 1])
@pytest.mark.slow
def test_svc_polynomial_kernel_on_large_features_separates_classes(gamma, dtype):
    x = np.array([[3, 9e4], [4, 9e4]], dtype)
    assert jk.SVC(kernel="poly", degree=2, gamma=gamma).fit(x, [0, 1]).predict(x).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("scale", "C"),
    mark_slow_except([(1e4, 1), (1, np.inf)], [(1e4, 1)]),
    ids=["unscaled", "inseparable"],
)
def test_svc_unconverged_fit_warns_with_remedy(scale, C, platform, rng):
    x, y = generate_noisy_data(rng)
    with pytest.warns(ConvergenceWarning, match="Scale the features.*decrease C"):
        model = jk.SVC(kernel="linear", C=C).fit(scale * x, y)
    assert model.fit_status_ == 1
    assert np.isfinite(model.decision_function(x)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_svc_xor_with_small_gamma_reaches_unit_margin(dtype, platform):
    x = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]], dtype)
    model = jk.SVC(gamma=1e-3, C=1e7).fit(x, [1, 1, 0, 0])
    np.testing.assert_allclose(model.decision_function(x), [1, 1, -1, -1], atol=1e-3)
    # A float32 prediction could repeat the rounding errors of the fit, and so hide them.
    matrix = np.exp(-1e-3 * ((x[:, None].astype(float) - model.support_vectors_) ** 2).sum(-1))
    decisions = matrix @ model.dual_coef_[0] + model.intercept_
    np.testing.assert_allclose(decisions, [1, 1, -1, -1], atol=1e-3)


@pytest.mark.parametrize("n", [500, 2500])
@pytest.mark.slow
def test_svc_infeasible_hard_margin_stops_early(n, rng):
    with pytest.warns(ConvergenceWarning, match="no solution if the classes overlap"):
        model = jk.SVC(kernel="linear", C=np.inf).fit(*generate_noisy_data(rng, n))
    assert model.n_iter_ < 10**6


def test_svc_support_indices_count_zero_weight_rows():
    assert set(jk.SVC().fit([[9], [-1], [1]], [1, 0, 1], [0, 1, 1]).support_) == {1, 2}


@pytest.mark.parametrize("order", [1, -1])
def test_svc_decision_sign_is_independent_of_row_order(order):
    model = jk.SVC(kernel="linear").fit([[3], [1]][::order], [1, 0][::order])
    np.testing.assert_allclose([model.coef_[0, 0], model.intercept_[0]], [1, -2])


def test_svc_max_iter_one_warns_and_reports_one_iteration(rng):
    with pytest.warns(ConvergenceWarning, match=r"increase max_iter \(currently 1\)"):
        assert jk.SVC(max_iter=1).fit(*generate_noisy_data(rng)).n_iter_.tolist() == [1]


def test_svc_precomputed_multiclass_matches_named_kernel():
    gram = rbf_kernel(IRIS, gamma=0.3)
    actual = jk.SVC(kernel="precomputed", tol=1e-8).fit(gram, SPECIES).decision_function(gram[:70])
    np.testing.assert_allclose(
        actual,
        jk.SVC(gamma=0.3, tol=1e-8).fit(IRIS, SPECIES).decision_function(IRIS[:70]),
        atol=1e-6,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_svc_intercept_without_free_support_vectors_matches_scikit_learn(dtype, rng):
    x, y = generate_noisy_data(rng)[0].astype(dtype), np.arange(40) % 2
    model, reference = (m.SVC(C=0.01).fit(x, y) for m in (jk, svm))
    np.testing.assert_allclose(abs(model.dual_coef_), np.full((1, 40), 0.01), rtol=1e-6)
    np.testing.assert_allclose(model.intercept_, reference.intercept_, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (jk.SVC(), [[0], [1]], [1, 1], "at least two classes"),
        (jk.SVC(), [[0], [np.nan]], [0, 1], "contains NaN"),
        (jk.SVR(), [[0], [1]], [0, np.nan], "contains NaN"),
        (jk.SVC(), [[0], [1], [2]], [0, 1], "inconsistent numbers of samples"),
        (jk.NuSVC(nu=0.9), [[0], [1], [2], [3]], [0, 1, 1, 1], "nu=0.9 exceeds 0.5,"),
        (jk.OneClassSVM(nu=0), [[0], [1]], None, r"nu must be in \(0, 1\]"),
        (jk.SVR(epsilon=-1), [[0], [1]], [0, 1], "epsilon must be"),
        (jk.SVC(kernel="gauss"), [[0], [1]], [0, 1], "kernel must be one of"),
        (jk.SVC(gamma="big"), [[0], [1]], [0, 1], "gamma must be"),
        (jk.SVC(kernel="precomputed"), [[0], [1]], [0, 1], "must be a square matrix"),
        (jk.SVC(kernel="precomputed"), [[1, 0], [1, 1]], [0, 1], "must be symmetric"),
        (jk.SVC(tol=None), [[0], [1]], [0, 1], "tol must be"),
        (jk.SVC(kernel="poly", gamma=1), [[1e200], [1]], [0, 1], "overflowed"),
    ],
)
def test_svm_invalid_input_raises(model, x, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(x, y)


@pytest.mark.skipif("JAXKERN_DATA" not in os.environ, reason="needs the public data sets")
@pytest.mark.parametrize("name", ["heart_scale", "a9a", "ijcnn1", "usps", "letter", "shuttle"])
def test_svc_public_data_set_matches_libsvm(name, platform):
    if name == "heart_scale":
        x, y = load_svmlight_file(Path(os.environ["JAXKERN_DATA"], name))
        x, x_test, options = x.toarray(), x.toarray(), {"C": 1, "gamma": 1 / 13}
    else:
        x, y, x_test, _ = datasets.load_split(name)
        options = svm_workload.PARAMETERS[name]
    reference = svm.SVC(**options, cache_size=2000).fit(x, y)
    expected_objective = svm_workload.compute_dual_objective(reference, x, y, reference._gamma)
    expected = reference.predict(x_test)
    for dtype in (np.float32, np.float64):
        model = jk.SVC(**options).fit(x.astype(dtype), y)
        assert svm_workload.compute_dual_objective(model, x, y, reference._gamma) == pytest.approx(
            expected_objective, rel=1e-4
        )
        assert (model.predict(x_test.astype(dtype)) == expected).mean() >= 0.998
