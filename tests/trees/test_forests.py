"""Forests, compared with scikit-learn's trees and with a Python traversal."""

import inspect
import pickle
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import ensemble, tree
from sklearn.base import is_classifier
from sklearn.datasets import load_digits, make_friedman1

import jaxkern as jk
from jaxkern.trees import fit_forest_classifier, fit_forest_regressor
from jaxkern.trees.builder import grower, tuning
from jaxkern.trees.features.tabular import quantize_table
from tests.marks import mark_slow_except

ONE_TREE = {"n_estimators": 1, "bootstrap": False, "max_features": None, "random_state": 0}
DIGITS = load_digits()
TRAIN, TEST = slice(0, 1000), slice(1000, None)


def create_table(rng, row_count=60):
    x = np.float32(rng.standard_normal((row_count, 3)))
    return x, x[:, 0] * x[:, 1] + x[:, 2] + 0.3 * rng.standard_normal(row_count)


def find_leaves(forest, x):
    def find_leaf(point, node):
        while forest.child[node] != node:
            value, test = point[forest.test[node] // 2], forest.test[node]
            node = forest.child[node] + (
                test % 2 if np.isnan(value) else value > forest.threshold[node]
            )
        return node

    return np.array([[find_leaf(point, root) - root for root in forest.roots[:-1]] for point in x])


@pytest.mark.parametrize(
    "options",
    [
        {"max_depth": 4},
        {"max_depth": 4, "min_samples_leaf": 5},
        {"max_depth": 4, "min_weight_fraction_leaf": 0.1, "min_samples_split": 15},
        {"max_leaf_nodes": 6},
        {"max_leaf_nodes": 9, "max_depth": 4},
        {"min_impurity_decrease": 0.04},
        {"max_depth": 4, "ccp_alpha": 0.03},
        {"max_depth": 5, "ccp_alpha": 0.1},
    ],
    ids=str,
)
def test_regression_tree_with_stopping_options_matches_sklearn(options, rng, platform):
    (x, y), weights = create_table(rng), rng.uniform(0.1, 3, 60) * (np.arange(60) > 2)
    y = np.c_[y, 1e6 + x[:, 0]]
    actual = jk.RandomForestRegressor(**ONE_TREE, **options).fit(x, y, weights)
    expected = tree.DecisionTreeRegressor(**options).fit(x, y - [0, 1e6], weights)
    np.testing.assert_allclose(actual.predict(x[3:]) - [0, 1e6], expected.predict(x[3:]), atol=1e-8)
    np.testing.assert_allclose(
        actual.feature_importances_, expected.feature_importances_, atol=0.01
    )


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
@pytest.mark.parametrize("has_missing", [False, True])
def test_classification_tree_with_weights_matches_sklearn(criterion, has_missing, rng, platform):
    (x, y), weights = create_table(rng, 120), rng.uniform(0.1, 3, 120)
    x[rng.random(x.shape) < 0.2 * has_missing] = np.nan
    options = {"criterion": criterion, "max_depth": 3, "class_weight": {0: 1, 1: 2, 2: 0.5}}
    actual, expected = (
        model.fit(x, np.digitize(y, [-0.5, 0.5]), weights).predict_proba(x)
        for model in (
            jk.RandomForestClassifier(**ONE_TREE, **options),
            tree.DecisionTreeClassifier(**options),
        )
    )
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from(["best", "random"]), st.sampled_from([2, 30]))
@pytest.mark.slow
def test_forest_without_limits_separates_all_distinct_rows(seed, splitter, level_count):
    rng = np.random.default_rng(seed)
    x, y = np.float32(rng.integers(level_count, size=(250, 6))), rng.permutation(250) % 3
    x[rng.random(x.shape) < 0.05] = np.nan
    forest = fit_forest_classifier(
        x, y, n_estimators=3, bootstrap=False, splitter=splitter, key=seed
    )
    groups = np.unique(np.nan_to_num(x, nan=-1), axis=0, return_inverse=True)[1].ravel()
    expected = [
        np.bincount(y[groups == group], minlength=3) / (groups == group).sum() for group in groups
    ]
    np.testing.assert_allclose(forest.predict_proba(x), expected, atol=1e-6)
    np.testing.assert_array_equal(forest.apply(x[:40] + 0.25), find_leaves(forest, x[:40] + 0.25))


@pytest.mark.parametrize("name", mark_slow_except(["RandomForest", "ExtraTrees"], ["RandomForest"]))
def test_forest_with_bootstrap_matches_sklearn_scores_and_importances(name, platform):
    x, y = make_friedman1(2000, noise=1, random_state=0)
    for suffix, inputs, targets in [
        ("Classifier", DIGITS.data, DIGITS.target),
        ("Regressor", x, y),
    ]:
        actual, expected = (
            getattr(module, name + suffix)(50, bootstrap=True, oob_score=True, random_state=0).fit(
                inputs[TRAIN], targets[TRAIN]
            )
            for module in (jk, ensemble)
        )
        assert (
            actual.score(inputs[TEST], targets[TEST])
            > expected.score(inputs[TEST], targets[TEST]) - 0.015
        )
        assert actual.oob_score_ == pytest.approx(expected.oob_score_, abs=0.015)
        np.testing.assert_allclose(
            actual.feature_importances_, expected.feature_importances_, atol=0.02
        )


def test_threshold_in_child_node_is_midpoint_of_its_values():
    x = np.c_[np.r_[0, 100, np.arange(1, 30)], np.arange(31) > 1]
    model = jk.RandomForestRegressor(**ONE_TREE).fit(x, np.r_[0, 1, [50] * 29])
    assert model.predict([[49.9, 0], [50.1, 0]]).tolist() == [0, 1]


def test_classifier_on_xor_with_large_offset_fits_exactly():
    x = np.array([[0, 0], [0, 1], [1, 0], [1, 1], [2, 0], [2, 1]]) + 1.7e9
    y = ["a", "b", "b", "a", "a", "b"]
    assert jk.RandomForestClassifier(**ONE_TREE).fit(x, y).predict(x).tolist() == y
    assert fit_forest_classifier(x, y, bootstrap=False).predict(x).tolist() == y


def test_classifier_on_extreme_and_adjacent_values_separates_them(rng):
    x = np.float32(rng.standard_normal((20_000, 1)))
    x[:5, 0], x[5:10, 0] = 1e6 + np.arange(5), 0.5 + 1e-7 * np.arange(5)
    stump = jk.RandomForestClassifier(**ONE_TREE, max_depth=1).fit(x, x[:, 0] > 1e5)
    assert stump.predict([[10], [9e5]]).tolist() == [False, True]
    y = np.isin(np.arange(len(x)), [5, 7, 9])
    assert jk.RandomForestClassifier(**ONE_TREE).fit(x, y).score(x, y) == 1


def test_forest_with_1000_classes_stores_sparse_leaves(rng):
    x, y = np.float32(rng.standard_normal((2000, 3))), np.arange(2000) % 1000
    forest = fit_forest_classifier(x, y, n_estimators=2, bootstrap=False)
    np.testing.assert_array_equal(forest.predict(x), y)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(forest)) < 100 * forest.roots[-1]


def test_forest_with_warm_start_and_small_batches_is_unchanged(rng, monkeypatch, platform):
    x, y = create_table(rng, 500)

    def fit_and_predict(model):
        return model.fit(x, y, np.arange(500) % 7 + 0.5).predict(x + 0.1)

    expected = fit_and_predict(jk.RandomForestRegressor(9, random_state=0))
    warm = jk.RandomForestRegressor(4, random_state=0, warm_start=True, n_jobs=1)
    assert not np.array_equal(fit_and_predict(warm), expected)
    for name, budget in list(tuning._BUDGETS.values.items()):
        small = budget._replace(batch_size=20, slot_count=1024)
        monkeypatch.setitem(tuning._BUDGETS.values, name, small)
    np.testing.assert_array_equal(fit_and_predict(warm.set_params(n_estimators=9)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model",
    [
        jk.RandomForestClassifier(9),
        jk.RandomForestClassifier(9, criterion="entropy", max_depth=5),
        jk.RandomForestRegressor(9),
        jk.ExtraTreesRegressor(9),
    ],
    ids=repr,
)
def test_forest_on_gpu_equals_forest_on_cpu(model, rng):
    x, y = create_table(rng, 5000)
    x[rng.random(x.shape) < 0.05] = np.nan
    y = np.round(y) if is_classifier(model) else y
    actual = model.set_params(random_state=0).fit(x, y).forest_
    with jax.default_device(jax.devices("cpu")[0]):
        expected = model.fit(x, y).forest_
    for name in ("child", "test", "threshold"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


def test_split_nodes_when_lowered_has_no_integer_abs_or_negate(rng, monkeypatch):
    # ptxas 13.0 miscompiles the maximum of those, which a result on a CPU cannot reveal.
    split_nodes = grower.split_nodes

    def check_lowered_text(*arguments):
        text = split_nodes.trace(*arguments).lower().as_text()
        assert re.findall(r"stablehlo\.(?:abs|negate) .*xi32>", text) == []
        raise InterruptedError

    monkeypatch.setattr(grower, "split_nodes", check_lowered_text)
    x, y = create_table(rng)
    with pytest.raises(InterruptedError):
        fit_forest_regressor(np.where(x > 1, np.nan, x), y, n_estimators=1)


@pytest.mark.parametrize("free_bytes", [2**29, 3 * 2**30, 2**37])
def test_choose_budget_on_gpu_fits_free_memory_with_same_bins(free_bytes, monkeypatch):
    monkeypatch.setattr(tuning.memory, "get_available_bytes", lambda _: free_bytes)
    budget = tuning.choose_budget(SimpleNamespace(platform="gpu"))
    shapes = tuning.select_shapes(2048, 100, False, 2, False, budget)
    cpu_shapes = tuning.select_shapes(2048, 100, False, 2, False, tuning._BUDGETS.values["cpu"])
    histogram_bytes = 8 * shapes.max_bins * shapes.batch_size * 200
    assert histogram_bytes + 4 * shapes.slot_count * 100 < free_bytes / 3
    assert shapes.max_bins == cpu_shapes.max_bins


@pytest.mark.parametrize("fill_count", [1, 40])
def test_regressor_with_extreme_targets_preserves_other_splits(fill_count, rng):
    x, y = create_table(rng)
    x[:fill_count], y[:fill_count] = 9, 1e20
    model = jk.RandomForestRegressor(**ONE_TREE, max_depth=4).fit(x, y)
    x, y = x[fill_count:], y[fill_count:]
    expected = tree.DecisionTreeRegressor(max_depth=3).fit(x, y).predict(x)
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-12)


def test_forest_with_new_feature_count_in_bucket_compiles_nothing(rng, compilations):
    x = rng.standard_normal((50, 8), np.float32)
    fit_forest_regressor(x, x[:, 0], n_estimators=1, bootstrap=False).means(x)
    compilations.clear()
    x = x[:45, :7]
    forest = fit_forest_regressor(x, x[:, 6], n_estimators=1, bootstrap=False)
    np.testing.assert_allclose(np.asarray(forest.means(x))[:, 0], x[:, 6], rtol=1e-6)
    assert compilations == []
    assert (forest.gains.shape, forest.test[0] // 2) == ((7,), 6)


@pytest.mark.slow
@pytest.mark.parametrize("splitter", ["best", "random"])
def test_forest_is_independent_of_candidate_padding(splitter, rng, monkeypatch):
    x = rng.integers(3, size=(60, 11)).astype(np.float32)
    x[::7, 2] = np.nan
    options = {"y": rng.integers(3, size=60), "max_features": 5, "splitter": splitter}
    padded = fit_forest_classifier(x, **options)
    monkeypatch.setattr(tuning, "_MAX_PADDED_VALUES", 0)
    jax.tree.map(np.testing.assert_array_equal, padded, fit_forest_classifier(x, **options))


def test_fit_with_new_depth_and_tree_count_compiles_nothing(rng, compilations):
    x, y = create_table(rng, 500)
    fit_forest_regressor(x, y, n_estimators=2, max_depth=2)
    compilations.clear()
    fit_forest_regressor(x[:490], y[:490], n_estimators=70)
    assert compilations == []


def test_fit_with_integer_weights_equals_repeated_rows(rng):
    (x, y), repeats = create_table(rng), rng.integers(4, size=60)
    weighted = jk.ExtraTreesClassifier(9, random_state=0).fit(x, y > 0, repeats)
    repeated = jk.ExtraTreesClassifier(9, random_state=0).fit(
        x.repeat(repeats, 0), y.repeat(repeats) > 0
    )
    np.testing.assert_array_equal(weighted.predict_proba(x + 0.1), repeated.predict_proba(x + 0.1))


@pytest.mark.slow
def test_fit_with_class_weight_or_max_samples_reweights_samples(rng):
    x, y = np.zeros((200, 1)), np.arange(200) < 20
    for weighting, fraction in [(None, 0.1), ("balanced", 0.5), ("balanced_subsample", 0.5)]:
        model = jk.RandomForestClassifier(class_weight=weighting, random_state=0).fit(x, y)
        assert model.predict_proba([[0]])[0, 1] == pytest.approx(fraction, abs=0.02)
    assert fit_forest_regressor(*create_table(rng), n_estimators=1, max_samples=5).roots[-1] <= 9


def test_unpickled_forest_under_jit_and_as_kernel_matches_traversal(rng, platform):
    x, y = create_table(rng)
    model = pickle.loads(pickle.dumps(jk.RandomForestRegressor(7, max_depth=4).fit(x, y)))
    traced = jax.jit(lambda forest, x: forest.predict(x))(model.forest_, x)
    np.testing.assert_allclose(traced, model.predict(x), atol=1e-6)
    leaves = find_leaves(model.forest_, x)
    matrix = (leaves[:, None] == leaves).mean(2)
    np.testing.assert_allclose(jk.GramOperator(model.kernel_, x) @ y, matrix @ y, atol=1e-5)
    actual = jk.KernelRidge(kernel=model.kernel_).fit(x, y).dual_coef_
    np.testing.assert_allclose(actual, np.linalg.solve(matrix + np.eye(60), y), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "poisson"}, "criterion"),
        ({"max_features": "all"}, "max_features"),
        ({"max_depth": 0}, "max_depth"),
        ({"max_samples": 0.5, "bootstrap": False}, "max_samples"),
        ({"oob_score": True, "bootstrap": False}, "bootstrap"),
        ({"monotonic_cst": [1, 0, 0]}, "monotonic_cst"),
        ({"patch_tests": "all"}, "patches"),
    ],
)
def test_fit_with_invalid_option_raises_naming_it(options, message, rng):
    with pytest.raises(ValueError, match=message):
        jk.RandomForestRegressor(**options).fit(*create_table(rng))


@pytest.mark.parametrize("threshold", [-3.1, 0.3, 2.9])
def test_stump_on_many_rows_finds_exact_threshold(threshold, rng):
    x = np.float32(rng.standard_normal((20_000, 1)))
    stump = jk.RandomForestClassifier(**ONE_TREE, max_depth=1).fit(x, x[:, 0] > threshold)
    assert stump.score(x, x[:, 0] > threshold) == 1


def test_leaf_agreement_with_large_offset_is_exact_in_float32(rng):
    x, y = create_table(rng)
    model = jk.RandomForestRegressor(7).fit(x := 1.7e9 + np.float64(x), y)
    leaves = find_leaves(model.forest_, x)
    np.testing.assert_allclose(jk.gram(model.kernel_, x), (leaves[:, None] == leaves).mean(2), 1e-6)


@pytest.mark.parametrize(
    ("function", "estimator"),
    [
        (fit_forest_classifier, jk.RandomForestClassifier),
        (fit_forest_regressor, jk.RandomForestRegressor),
    ],
)
def test_fit_function_defaults_equal_estimator_defaults(function, estimator):
    parameters, expected = inspect.signature(function).parameters, estimator().get_params()
    names = parameters.keys() & expected.keys() - {"verbose"}
    assert len(names) >= 15
    assert {name: parameters[name].default for name in names} == {n: expected[n] for n in names}


def test_quantize_table_in_one_row_bucket_has_equal_shapes(rng):
    tables = (rng.standard_normal((row_count, 20), np.float32) for row_count in (2700, 3000))
    features = [quantize_table(x, is_random=True, thread_count=1).features for x in tables]
    first, second = (jax.tree.flatten(jax.tree.map(jax.typeof, tree)) for tree in features)
    assert first == second
