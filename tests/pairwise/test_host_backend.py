"""The host backend, against float64 formulas, across tile and panel boundaries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxkern as jk
from jaxkern.linalg.host_matrix import StoredHostMatrix
from jaxkern.pairwise import uses_host_tiles
from jaxkern.pairwise.backends.host.executables import PANEL_SIZE
from tests import reference
from tests.marks import mark_slow_except

SIZES = st.sampled_from([1, 2, 127, 128, 129, 700, 1024, 1025, 2200])


@pytest.mark.parametrize("feature_count", mark_slow_except([3, 20, 300], [20]))
@given(n=SIZES, m=st.none() | SIZES, column_count=st.sampled_from([1, 5]))
def test_host_backend_any_shape_matches_formula(feature_count, n, m, column_count):
    rng, case = np.random.default_rng(n), reference.create_rbf_case(0.5 / feature_count)
    x = rng.standard_normal((n, feature_count), np.float32)
    y = None if m is None else rng.standard_normal((m, feature_count), np.float32)
    v = rng.standard_normal((m or n, column_count), np.float32)
    operator, expected = jk.GramOperator(case.kernel, x, y), case.compute_expected(x, y)
    matrix = np.asarray(operator.dense())
    reference.assert_entries(matrix, expected, 1)
    reference.assert_product(operator @ v, expected, v, 1)
    if y is None:
        np.testing.assert_array_equal(matrix, matrix.T)
        np.testing.assert_array_equal(matrix.diagonal(), 1)


def test_host_backend_new_shapes_in_feature_bucket_compile_nothing(compilations, rng):
    def evaluate_gram(n, m, feature_count):
        x, y = (rng.standard_normal((size, feature_count), np.float32) for size in (n, m))
        kernel = jk.kernels.RBF(1 / n / feature_count)
        return jk.gram(kernel, x), jk.gram(kernel, x, y), jk.GramOperator(kernel, x, y) @ y[:, 0]

    evaluate_gram(1000, 1000, 20)
    compilations.clear()
    for shape in [(1001, 1, 17), (1, 100, 32), (3000, 700, 21)]:
        evaluate_gram(*shape)
    assert compilations == []


def test_host_backend_new_hyperparameters_compile_at_most_two_variants(compilations, rng):
    x = rng.standard_normal((50, 40), np.float32)
    for value in np.logspace(-3, 4, 8):
        kernel = value * jk.kernels.RBF(value) + jk.kernels.Matern(value**-0.5)
        jk.GramOperator(kernel, x) @ x[:, 0]
    # One has the code that recomputes inaccurate entries.
    assert compilations.count("jit(multiply_panels)") == 2


def test_host_backend_distant_clusters_are_recomputed(rng):
    case, x = reference.create_rbf_case(0.1), rng.standard_normal((300, 10), np.float32)
    operator = jk.GramOperator(case.kernel, x)
    assert operator.create_host_matrix().rows.source.recompute_interval is None
    x[::2] += 1000
    reference.assert_entries(jk.gram(case.kernel, x), case.compute_expected(x), 1)


def test_host_backend_result_is_not_overwritten_by_later_call(rng):
    x = rng.standard_normal((50, 10), np.float32)
    first = jk.gram(jk.kernels.RBF(0.1), x)
    expected = np.array(first)
    jk.gram(jk.kernels.RBF(0.1), 2 * x)
    np.testing.assert_array_equal(first, expected)


@pytest.mark.parametrize("is_committed", [False, True])
def test_host_backend_result_is_committed_like_its_input(is_committed, device):
    x = jax.device_put(np.eye(8, dtype=np.float32), device if is_committed else None)
    operator = jk.GramOperator(jk.kernels.RBF(), x)
    assert operator.dense().committed == (operator @ np.ones(8)).committed == is_committed


def test_host_backend_works_after_its_buffers_are_deleted():
    x = np.eye(8, dtype=np.float32)
    expected = np.array(jk.gram(jk.kernels.RBF(), x))
    for array in jax.live_arrays():
        if array.shape[:1] == (PANEL_SIZE,) and array.size > PANEL_SIZE**2:
            array.delete()
    np.testing.assert_array_equal(jk.gram(jk.kernels.RBF(), x), expected)


def test_uses_host_tiles_is_true_only_for_one_metric_of_raw_points():
    rbf, weighted = jk.kernels.RBF(), jk.kernels.RBF([1, 2])
    assert all(map(uses_host_tiles, [2.0 * weighted + 1.0, rbf * jk.kernels.Matern()]))
    unsupported = [None, rbf + jk.kernels.Linear(), rbf + weighted, rbf.on(jnp.tanh)]
    assert not any(map(uses_host_tiles, unsupported))


@given(seed=st.integers(0, 99), is_contiguous=st.booleans())
def test_stored_host_matrix_submatrix_matches_numpy(seed, is_contiguous):
    rng = np.random.default_rng(seed)
    array, columns = rng.normal(size=(90, 150)), rng.integers(150, size=rng.integers(1, 140))
    rows = np.r_[60:80, 0:7] if is_contiguous else rng.integers(90, size=40)
    matrix = StoredHostMatrix(array.T).take_submatrix(rows, None).take_submatrix(None, columns)
    expected, v = array[np.ix_(rows, columns)], rng.normal(size=(len(columns), 3))
    actual = np.empty(matrix.shape)
    matrix.write_entries(actual)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_allclose(matrix @ v, expected @ v, atol=1e-12)
