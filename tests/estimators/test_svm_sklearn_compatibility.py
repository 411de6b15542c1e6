"""The support vector estimators in scikit-learn's pipelines, searches and calibration."""

import pickle

import numpy as np
import pytest
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_moons
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk

X, Y = make_moons(120, noise=0.3, random_state=0)


def test_grid_search_over_kernel_gamma_in_pipeline_matches_scikit_learn():
    gammas = [0.01, 1, 100]
    model = make_pipeline(StandardScaler(), jk.SVC(kernel=jk.kernels.RBF()))
    actual = GridSearchCV(model, {"svc__kernel__gamma": gammas}, cv=3).fit(X, Y)
    reference = make_pipeline(StandardScaler(), svm.SVC())
    expected = GridSearchCV(reference, {"svc__gamma": gammas}, cv=3).fit(X, Y)
    scores = actual.cv_results_["mean_test_score"]
    np.testing.assert_allclose(scores, expected.cv_results_["mean_test_score"])
    assert len(set(scores)) == 3
    assert model[-1].kernel.gamma is None


def test_nested_kernel_parameters_are_listed_and_validated():
    model = jk.SVC(kernel=jk.kernels.RBF(0.5) + jk.kernels.Matern(nu=1.5))
    assert model.get_params()["kernel__parts__0__gamma"] == 0.5
    changed = clone(model).set_params(kernel__parts__1__nu=2.5, C=3)
    assert (changed.kernel.parts[1].nu, changed.C, model.kernel.parts[1].nu) == (2.5, 3, 1.5)
    with pytest.raises(ValueError, match="gamma must be positive"):
        model.set_params(kernel__parts__0__gamma=-1)
    with pytest.raises(ValueError, match="Invalid parameter 'gama'"):
        model.set_params(kernel__parts__0__gama=1)
    with pytest.raises(ValueError, match="as kernel__gamma"):
        model.set_params(gamma=2).fit(X, Y)


def test_svc_calibration_matches_scikit_learn():
    actual, expected = (
        CalibratedClassifierCV(m.SVC(), ensemble=False).fit(X, Y) for m in (jk, svm)
    )
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=2e-3)
    with pytest.raises(ValueError, match="CalibratedClassifierCV"):
        jk.SVC(probability=True).fit(X, Y)


def test_cross_validation_slices_both_axes_of_precomputed_kernel():
    gram = np.exp(-((X[:, None] - X) ** 2).sum(2))
    actual = cross_val_score(jk.SVC(kernel="precomputed"), gram, Y)
    np.testing.assert_allclose(actual, cross_val_score(svm.SVC(gamma=1), X, Y))


def test_svc_pickle_preserves_float64_and_string_labels():
    model = jk.SVC().fit(X + 1e9, np.array(["no", "yes"])[Y])
    restored = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(
        restored.decision_function(X + 1e9), model.decision_function(X + 1e9)
    )
    assert restored.score(X + 1e9, np.array(["no", "yes"])[Y]) > 0.85


def test_svc_failed_fit_preserves_previous_fit():
    model = jk.SVC().fit(X, Y)
    expected = model.predict(X)
    with pytest.raises(ValueError, match="two classes"):
        model.fit(np.ones((5, 7)), ["a"] * 5)
    np.testing.assert_array_equal(model.predict(X), expected)
