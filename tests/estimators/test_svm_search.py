"""SVMSearchCV against scikit-learn's GridSearchCV."""

import numpy as np
import pandas as pd
import pytest
from sklearn import svm
from sklearn.datasets import make_classification
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold

import jaxkern as jk
from jaxkern.solvers.qp import solver_selection

X, Y = make_classification(
    240, 5, n_informative=4, n_redundant=0, n_classes=3, weights=[0.5, 0.3], random_state=0
)
GRID = {"C": [10, 0.3, 1], "gamma": [0.05, "scale"]}


def score_decisions(model, x, y):
    """Return a score that is sensitive to any change in the decision values."""
    return np.mean(np.tanh(getattr(model, "decision_function", model.predict)(x)).T * (y + 1))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SVC", {"class_weight": "balanced", "decision_function_shape": "ovo"}),
        pytest.param("SVR", {}, marks=pytest.mark.slow),
    ],
)
def test_search_results_match_grid_search(name, options, platform, small_blocks):
    actual = jk.SVMSearchCV(getattr(jk, name)(**options), GRID, scoring=score_decisions, cv=3).fit(
        X, Y
    )
    expected = GridSearchCV(getattr(svm, name)(**options), GRID, scoring=score_decisions, cv=3).fit(
        X, Y
    )
    for key in ("split0_test_score", "mean_test_score", "std_test_score", "rank_test_score"):
        np.testing.assert_allclose(actual.cv_results_[key], expected.cv_results_[key], atol=1e-3)
    assert actual.best_params_ == expected.best_params_
    assert actual.score(X, Y) == pytest.approx(expected.score(X, Y), abs=1e-3)
    assert pd.DataFrame(actual.cv_results_)["param_C"].tolist() == [10, 10, 0.3, 0.3, 1, 1]


def test_search_with_groups_and_weights_matches_separate_fits(rng):
    weights, groups, folds = rng.uniform(0, 2, len(Y)), np.arange(len(Y)) % 7, GroupKFold(3)
    expected = [
        svm.SVC(C=3, gamma=0.2)
        .fit(X[train], Y[train], weights[train])
        .score(X[test], Y[test], weights[test])
        for train, test in folds.split(X, Y, groups)
    ]
    for kernel, grid, x in [
        (jk.kernels.RBF(), {"C": [3], "kernel__gamma": [0.2]}, pd.DataFrame(X)),
        ("precomputed", {"C": [3]}, rbf_kernel(X, gamma=0.2)),
    ]:
        search = jk.SVMSearchCV(jk.SVC(kernel=kernel), grid, cv=folds, refit=False)
        search.fit(x, Y, sample_weight=weights, groups=groups)
        assert search.best_score_ == pytest.approx(np.mean(expected))


def test_search_takes_fewer_iterations_than_separate_fits(monkeypatch):
    iterations, solve = [], solver_selection.run_qp_solver

    def solve_and_count(*arguments):
        solution = solve(*arguments)
        iterations.append(solution.iterations.sum())
        return solution

    monkeypatch.setattr(solver_selection, "run_qp_solver", solve_and_count)
    grid = {"C": [1, 1.1, 1.2, 1.3]}
    jk.SVMSearchCV(jk.SVC(gamma=0.2), grid, refit=False).fit(X, Y)
    search_iterations = sum(iterations)
    GridSearchCV(jk.SVC(gamma=0.2), grid, refit=False).fit(X, Y)
    assert search_iterations < 0.8 * (sum(iterations) - search_iterations)


@pytest.mark.slow
def test_search_float32_wide_range_of_c_matches_grid_search(small_blocks):
    x, y, grid = X[Y < 2].astype(np.float32), Y[Y < 2], {"C": [1e-7, 0.05], "gamma": [0.2]}
    actual, expected = (
        search(module.SVC(class_weight={0: 0.7}), grid, scoring=score_decisions, cv=3).fit(x, y)
        for search, module in [(jk.SVMSearchCV, jk), (GridSearchCV, svm)]
    )
    np.testing.assert_allclose(
        actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], atol=1e-3
    )


def test_score_path_follows_input_order_and_leaves_estimator_unfitted():
    estimator, rows = jk.SVC(gamma=0.2), np.arange(len(Y))
    scores = estimator.score_path(
        X, Y, [3, 1], [rows[::2], rows[1::2]], lambda fitted, fold: 10 * fitted.C + fold
    )
    np.testing.assert_array_equal(scores, [[30, 31], [10, 11]])
    assert vars(estimator) == vars(jk.SVC(gamma=0.2))


def test_search_unsupported_estimator_raises():
    with pytest.raises(TypeError, match="Use GridSearchCV for other estimators"):
        jk.SVMSearchCV(svm.SVC(), GRID).fit(X, Y)
