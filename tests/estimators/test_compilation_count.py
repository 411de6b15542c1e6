"""Padding to bucket sizes lets the folds of a cross-validation share their executables."""

import numpy as np
import pytest
from sklearn.model_selection import KFold

from bench.workloads.estimators import ESTIMATORS, EstimatorWorkload
from tests.marks import mark_slow_except

pytestmark = pytest.mark.usefixtures("quick_module", "stated_precision")


CASES = [*((name, {}) for name in ESTIMATORS), ("KernelRidge", {"loss": "huber"})]
DEFAULT_CASES = [
    (name, {}) for name in ("SVC", "KernelRidge", "KernelDiscriminant", "ExtraTreesRegressor")
]


@pytest.mark.parametrize(("name", "options"), mark_slow_except(CASES, DEFAULT_CASES))
def test_cross_validation_compiles_only_in_first_fold(name, options, compilations):
    workload, counts = EstimatorWorkload.generate_synthetic(name, 73, np.float64), []
    model, (x, y, _, _) = workload.create_estimator("jaxkern"), workload.data
    predict = getattr(model.set_params(**options), "predict", None) or model.transform
    for train, test in KFold(5).split(x):
        model.fit(x[train], y[train])
        predict(x[test])
        counts.append(len(compilations))
    assert counts == counts[:1] * 5
