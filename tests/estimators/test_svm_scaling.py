"""Support vector machines on weights, targets and kernel values that are far from 1."""

import jax
import numpy as np
import pytest
import sklearn.model_selection
import sklearn.svm

import jaxkern as jk
from tests.invariance.harness import create_data

pytestmark = pytest.mark.usefixtures("quick_module")

DATA = create_data()
X, Y = DATA.x, np.float64(DATA.targets)


def assert_close(actual, expected, tolerance=5e-3):
    np.testing.assert_allclose(actual, expected, 0, tolerance * abs(expected).max())


def fit_libsvm_one_class(nu, **options):
    return sklearn.svm.OneClassSVM(nu=nu, tol=1e-9, **options).fit(X).decision_function(X)


def test_one_class_svm_small_nu_scales_decisions():
    expected = fit_libsvm_one_class(1 / 60, gamma=0.1)
    assert_close(
        jk.OneClassSVM(nu=1e-6 / 60, gamma=0.1).fit(X).decision_function(X) * 1e6, expected
    )


def test_fit_one_class_svm_traced_small_weights_scale_decisions():
    @jax.jit
    def compute_decisions(weights):
        model = jk.models.fit_one_class_svm(jk.kernels.RBF(0.1), X, sample_weight=weights)
        return model.decision_function(X)

    assert_close(compute_decisions(np.full(60, 1e-9)) * 1e9, fit_libsvm_one_class(0.5, gamma=0.1))


def test_one_class_svm_nearly_constant_kernel_is_resolved():
    # To first order the kernel is 1 - gamma |x - y|^2, and a constant changes no decision.
    shifted = -((X[:, None] - np.float64(X)) ** 2).sum(2)
    reference = sklearn.svm.OneClassSVM(kernel="precomputed", tol=1e-9).fit(shifted)
    actual = jk.OneClassSVM(gamma=1e-8).fit(X).decision_function(X) * 1e8
    assert_close(actual, reference.decision_function(shifted))


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize("name", ["SVR", "NuSVR"])
def test_regressor_scaled_targets_scale_predictions(name, unit):
    options = {"epsilon": 0.1 * unit} if name == "SVR" else {}
    model = getattr(jk, name)(C=unit, **options).fit(X, unit * Y)
    assert_close(model.predict(X) / unit, getattr(sklearn.svm, name)(tol=1e-9).fit(X, Y).predict(X))


def test_search_scaled_targets_give_same_score():
    search = jk.SVMSearchCV(jk.SVR(epsilon=1e-7), {"C": [1e-6]}, cv=2).fit(X, 1e-6 * Y)
    expected = sklearn.model_selection.cross_val_score(sklearn.svm.SVR(), X, Y, cv=2).mean()
    np.testing.assert_allclose(search.best_score_, expected, atol=2e-3)


def test_linear_svr_large_offset_preserves_hyperplane():
    reference = sklearn.svm.SVR(kernel="linear", tol=1e-9).fit(X, Y)
    model = jk.SVR(kernel="linear", tol=1e-6).fit(np.float64(X) + 1e9, Y)
    assert_close(model.coef_, reference.coef_, 1e-4)
    decisions = (np.float64(X) + 1e9) @ model.coef_[0] + model.intercept_
    assert_close(decisions, reference.predict(X), 1e-4)


def test_fit_svr_small_tol_falls_back_to_float64():
    model = jk.models.fit_svr(jk.kernels.RBF(0.5), X, Y, tol=1e-9)
    assert model.record.converged.all()
    assert model.predict(X).dtype == np.float32
    assert_close(model.predict(X), sklearn.svm.SVR(gamma=0.5, tol=1e-9).fit(X, Y).predict(X), 1e-5)


@pytest.mark.parametrize("score_request", [False, "score_weight"])
def test_search_metadata_routing_matches_grid_search(score_request):
    labels = DATA.labels
    params = {"fit_weight": 1 + 19 * (labels == 1), "groups": np.arange(60) % 2}
    params |= {score_request: DATA.weights} if score_request else {}
    with sklearn.config_context(enable_metadata_routing=True):
        actual, expected = (
            search(
                estimator.set_fit_request(sample_weight="fit_weight").set_score_request(
                    sample_weight=score_request
                ),
                {"C": [0.05, 1]},
                cv=sklearn.model_selection.GroupKFold(2),
            )
            .fit(X, labels, **params)
            .cv_results_["mean_test_score"]
            for search, estimator in [
                (jk.SVMSearchCV, jk.SVC()),
                (sklearn.model_selection.GridSearchCV, sklearn.svm.SVC()),
            ]
        )
    np.testing.assert_allclose(actual, expected)
