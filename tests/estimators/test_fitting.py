"""The adapter steps that the estimators share."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

import jaxkern as jk
from jaxkern.estimators import fitting
from jaxkern.support.float64_fallback import check_resolved

X, Y = load_iris(return_X_y=True)


@pytest.mark.parametrize("is_resolved", [True, False])
def test_fit_with_float64_fallback_repeats_only_an_unresolved_fit(is_resolved):
    dtypes = []

    def fit(x):
        dtypes.append(x.dtype)
        check_resolved(is_resolved)
        return x

    padded = fitting.fit_with_float64_fallback(fit, np.float32(X), (256,))
    assert dtypes == ([np.float32] if is_resolved else [np.float32, np.float64])
    assert (type(padded), padded.dtype) == (np.ndarray, dtypes[-1])
    np.testing.assert_array_equal(padded, np.float32(X)[np.arange(256) % len(X)])


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_predict_in_padded_batches_uses_one_shape_and_drops_padding(convert):
    calls = []

    def predict(batch, row_count):
        calls.append((batch.shape, row_count))
        return np.asarray(batch)[:, 0]

    actual = fitting.predict_in_padded_batches(predict, convert(X), (64,), np.float64)
    assert calls == [((64, 4), 64), ((64, 4), 64), ((64, 4), 22)]
    np.testing.assert_array_equal(actual, X[:, 0])


@pytest.mark.parametrize(
    ("estimator", "method", "category"),
    [
        (jk.SVC(max_iter=1), "fit", ConvergenceWarning),
        (jk.Nystroem(n_components=200), "fit_transform", UserWarning),
    ],
)
def test_warning_is_attributed_to_the_caller(estimator, method, category):
    with pytest.warns(category) as records:
        getattr(estimator, method)(X, Y)
    assert [record.filename for record in records] == [__file__]
