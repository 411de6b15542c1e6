"""Input that skips scikit-learn's validation has the same results, errors and warnings."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

import jaxkern as jk
from jaxkern.estimators import base, validation

X = np.random.default_rng(0).standard_normal((30, 3))
MATRICES = {
    "float64": X,
    "float32": X.astype(np.float32),
    "float16": X.astype(np.float16),
    "big_endian": X.astype(">f8"),
    "integer": X.astype(int),
    "fortran": np.asfortranarray(X),
    "strided": X[::-2],
    "overflowing_sum": np.full((30, 3), 3e38, np.float32),
    "nan": np.where(X[-1, -1] == X, np.nan, X),
    "infinity": np.asfortranarray(np.where(X[-1, 0] == X, -np.inf, X)),
    "no_rows": X[:0],
    "no_features": X[:, :0],
    "fewer_features": X[:, :2],
    "vector": X[0],
    "stack": X[None],
    "frame": pd.DataFrame(X, columns=list("abc")),
}
VECTORS = {
    "integer": np.arange(30) % 3,
    "boolean": X[:, 0] > 0,
    "string": np.array(list("abc") * 10),
    "object": (np.arange(30) % 3).astype(object),
    "whole_floats": np.arange(30.0) % 3,
    "distinct": np.arange(30),
    "continuous": X[:, 0].astype(np.float32),
    "nan": np.array([0, 1, np.nan]),
    "column": np.arange(30)[:, None] % 3,
    "matrix": X,
    "empty": np.zeros(0, int),
}


def record_outcome(function):
    """Return the result or the error message of a call, and the messages of its warnings."""
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        try:
            result = repr(function())
        except (TypeError, ValueError) as error:
            result = repr(error)
    # scikit-learn's finiteness check may overflow, with a RuntimeWarning.
    return result, [str(r.message) for r in records if r.category is not RuntimeWarning]


@pytest.mark.parametrize("reset", [True, False])
@pytest.mark.parametrize("training_name", ["float64", "frame"])
def test_validate_points_on_any_matrix_matches_sklearn(training_name, reset):
    options = {"dtype": validation.FLOAT_DTYPES}
    for name, matrix in MATRICES.items():
        actual, expected = jk.SVC(), jk.SVC()
        actual._validate_points(MATRICES[training_name], reset=True)
        validate_data(expected, MATRICES[training_name], **options)
        assert record_outcome(
            lambda m=actual, x=matrix: m._validate_points(x, reset=reset)
        ) == record_outcome(
            lambda m=expected, x=matrix: validate_data(m, x, reset=reset, **options)
        ), name
        for attribute in ("n_features_in_", "feature_names_in_"):
            np.testing.assert_equal(*(getattr(m, attribute, None) for m in (actual, expected)))


@pytest.mark.parametrize("y", VECTORS.values(), ids=VECTORS)
def test_target_validation_on_any_vector_matches_sklearn(y):
    def convert_vector(dtype):
        return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)

    def encode_labels():
        check_classification_targets(labels := convert_vector(None))
        return np.unique(labels, return_inverse=True)

    assert record_outcome(lambda: validation.encode_labels(y)) == record_outcome(encode_labels)
    actual = record_outcome(lambda: validation.validate_targets(y, multi_output=False))
    assert actual == record_outcome(lambda: convert_vector(np.float64))


def test_validation_of_plain_arrays_does_not_call_sklearn(monkeypatch):
    monkeypatch.delattr(base, "validate_data")
    monkeypatch.delattr(validation, "check_array")
    monkeypatch.delattr(validation, "check_classification_targets")
    assert jk.SVC()._validate_points(X, reset=True) is X
    assert validation.encode_labels(VECTORS["integer"])[0].tolist() == [0, 1, 2]
    np.testing.assert_equal(validation.validate_targets(X[:, 0], multi_output=True), X[:, 0])
