"""Invariance cases for forests and ferns."""

import jaxkern as jk
from jaxkern import trees
from tests.invariance.harness import Case

NO_TARGETS = {"extreme_target": "It takes labels."}
# A fraction of the samples, so that its count must not follow the weights' unit.
FOREST_OPTIONS = {"n_estimators": 3, "bootstrap": True, "max_samples": 0.8}


def create_classifier_case(fit):
    return Case(fit, lambda model, data: model.predict_proba(data.x_test), NO_TARGETS)


def create_regressor_case(fit):
    reason = "It changes the splits above its leaf. test_forests.py checks the other leaves."
    return Case(fit, lambda model, data: model.predict(data.x_test), {"extreme_target": reason})


def fit_estimator(estimator_class, field, **options):
    def fit_data(data):
        estimator = estimator_class(random_state=0, **options)
        return estimator.fit(data.x, getattr(data, field), data.weights)

    return fit_data


def fit_function(function, field, **options):
    return lambda data: function(
        data.x, getattr(data, field), sample_weight=data.weights, **options
    )


CASES = {
    **{
        name: create_classifier_case(fit_estimator(getattr(jk, name), "labels", **FOREST_OPTIONS))
        for name in ("RandomForestClassifier", "ExtraTreesClassifier")
    },
    **{
        name: create_regressor_case(fit_estimator(getattr(jk, name), "targets", **FOREST_OPTIONS))
        for name in ("RandomForestRegressor", "ExtraTreesRegressor")
    },
    "RandomFernsClassifier": create_classifier_case(
        fit_estimator(jk.RandomFernsClassifier, "labels", n_ferns=4, depth=3)
    ),
    "trees.fit_ferns": create_classifier_case(
        fit_function(trees.fit_ferns, "labels", n_ferns=4, depth=3)
    ),
    "trees.fit_forest_classifier": create_classifier_case(
        fit_function(trees.fit_forest_classifier, "labels", **FOREST_OPTIONS)
    ),
    "trees.fit_forest_regressor": create_regressor_case(
        fit_function(trees.fit_forest_regressor, "targets", **FOREST_OPTIONS)
    ),
    "trees.LeafAgreement": Case(
        fit_function(trees.fit_forest_classifier, "labels", **FOREST_OPTIONS),
        lambda forest, data: jk.gram(trees.LeafAgreement(forest), data.x_test),
        {**NO_TARGETS, "reordered_columns": "A kernel reads a point's features by index."},
    ),
}
EXCLUDED = dict.fromkeys(
    ["trees.Forest", "trees.Ferns"], "It is the result of a fit, whose case calls its methods."
)
