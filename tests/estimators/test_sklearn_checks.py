"""Conventions that every exported estimator follows, including scikit-learn's common checks."""

import inspect
import re

import numpy as np
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.datasets import load_iris
from sklearn.utils.estimator_checks import check_estimator

import jaxkern as jk
from jaxkern.estimators.base import Estimator
from jaxkern.support.api_boundary import gather_sharded_arguments
from tests.marks import mark_slow_except

ESTIMATORS = {
    type(estimator).__name__: estimator
    for estimator in [
        jk.SVC(),
        jk.NuSVC(),
        jk.SVR(),
        jk.NuSVR(),
        jk.OneClassSVM(),
        jk.SVMSearchCV(jk.SVC(), {"C": [0.5, 2]}, cv=2),
        jk.KernelPCA(),
        jk.KernelRidge(),
        jk.KernelDiscriminant(),
        jk.TargetClassDiscriminant(),
        jk.EmpiricalKernelMap(),
        jk.Nystroem(),
        jk.RandomFourierFeatures(),
        jk.JacobianKernelPCA(degree=1, method="taubin"),
        jk.RandomForestClassifier(5),
        jk.RandomForestRegressor(5),
        jk.ExtraTreesClassifier(5),
        jk.ExtraTreesRegressor(5),
        jk.RandomFernsClassifier(10, depth=4),
    ]
}
WEIGHT_CHECKS = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
# scikit-learn's own SVMs and random forests are exempt from the same checks.
SVM_FAILURES = dict.fromkeys(WEIGHT_CHECKS, "gamma='scale' ignores weights, and tol is finite")
BOOTSTRAP_FAILURES = dict.fromkeys(WEIGHT_CHECKS, "weights and repeated rows give different draws")
EXPECTED_FAILURES = {
    **dict.fromkeys(["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"], SVM_FAILURES),
    **dict.fromkeys(["RandomForestClassifier", "RandomForestRegressor"], BOOTSTRAP_FAILURES),
}
# These options make an estimator set its optional attributes.
OPTIONAL_ATTRIBUTE_PARAMETERS = {
    "oob_score": True,
    "bootstrap": True,
    "fit_inverse_transform": True,
    "alphas": [0.1, 1],
}


def get_exported_estimators(namespace):
    exports = {name: getattr(namespace, name) for name in namespace.__all__}
    return {
        name: value
        for name, value in exports.items()
        if inspect.isclass(value) and issubclass(value, BaseEstimator)
    }


def test_estimator_list_contains_every_exported_estimator():
    # The estimators of jk.vision take images, whereas the common checks generate tables.
    assert ESTIMATORS.keys() == get_exported_estimators(jk).keys()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", mark_slow_except(ESTIMATORS, ["SVC", "KernelPCA", "Nystroem"]))
def test_estimator_passes_check_estimator(name, quick_compiler):
    results = check_estimator(
        ESTIMATORS[name], expected_failed_checks=EXPECTED_FAILURES.get(name), on_fail=None
    )
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", mark_slow_except(ESTIMATORS, ["SVC"]))
def test_estimator_docstring_lists_every_fitted_attribute(name, quick_compiler):
    estimator, (x, y) = clone(ESTIMATORS[name]), load_iris(return_X_y=True)
    parameters = estimator.get_params().keys() & OPTIONAL_ATTRIBUTE_PARAMETERS.keys()
    estimator.set_params(**{key: OPTIONAL_ATTRIBUTE_PARAMETERS[key] for key in parameters})
    estimator.fit(x, np.minimum(y, 1))
    fitted = {key for key in dir(estimator) if key.endswith("_") and not key.startswith("_")}
    documented = re.findall(r"^(\w+_) :", inspect.getdoc(estimator), re.MULTILINE)
    assert fitted
    assert fitted - set(documented) == set()


@pytest.mark.parametrize("namespace", [jk, jk.vision], ids=lambda namespace: namespace.__name__)
def test_public_methods_gather_sharded_arguments(namespace):
    def is_decorated(method):
        return method is not None and (
            method.__code__ is wrapper_code or is_decorated(getattr(method, "__wrapped__", None))
        )

    wrapper_code = gather_sharded_arguments(print).__wrapped__.__code__
    undecorated = [
        f"{class_name}.{name}"
        for class_name, estimator_class in get_exported_estimators(namespace).items()
        if issubclass(estimator_class, Estimator)
        for name, method in inspect.getmembers(estimator_class, inspect.isfunction)
        if (name == "score" or method.__module__.startswith("jaxkern."))
        and not name.startswith(("_", "get_params", "set_params"))
        and not is_decorated(method)
    ]
    assert undecorated == []
