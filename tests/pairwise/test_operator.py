"""The methods of GramOperator, compared with dense float64 matrices."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import linalg
from scipy.special import logsumexp, softmax

import jaxkern as jk
from jaxkern import kernels
from jaxkern.support.batching import TiledAxis
from tests import reference
from tests.marks import mark_slow_except

pytestmark = pytest.mark.usefixtures("small_tiles")

CASE = reference.create_rbf_case(0.2)


def assert_close(actual, expected, atol=2e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=atol)


def center_matrix(matrix):
    return matrix - matrix.mean(0) - matrix.mean(1, keepdims=True) + matrix.mean()


@pytest.fixture(params=["rectangular", "symmetric", "centered", "shifted, centered, shifted"])
def operator_and_expected(request, rng, backend):
    """An operator and its float64 reference matrix."""
    x, y = rng.standard_normal((203, 5)), rng.standard_normal((131, 5))
    if request.param in ("rectangular", "centered"):
        K = jk.GramOperator(CASE.kernel, x, y, backend=backend)
        expected = CASE.compute_expected(x, y)
        return (
            (K, expected)
            if request.param == "rectangular"
            else (K.centered(), center_matrix(expected))
        )
    K, expected = jk.GramOperator(CASE.kernel, x, backend=backend), CASE.compute_expected(x)
    if request.param == "symmetric":
        return K, expected
    alpha = rng.random(203)
    K = K.plus_diagonal(alpha).centered().plus_diagonal(2)
    return K, center_matrix(expected + np.diag(alpha)) + 2 * np.eye(203)


def test_operator_entries_match_reference(operator_and_expected):
    K, expected = operator_and_expected
    assert (K.shape, K.T.shape, K.dtype) == (expected.shape, expected.T.shape, np.float32)
    assert_close(np.asarray(K), expected)
    assert_close(K.T.dense(), expected.T)
    assert_close(K.diagonal(), np.diag(expected))
    assert_close(np.vstack([block for _, block in K.blocks(rows=120)]), expected)
    assert [rows for rows, _ in K.blocks(rows=120)] == [slice(0, 120), slice(120, 203)]


def test_block_with_any_selection_matches_reference(operator_and_expected):
    K, expected = operator_and_expected
    assert_close(K.block([7, -1, 7], slice(3, 9)), expected[[7, -1, 7], 3:9])
    assert_close(
        K.T.block(slice(None, None, -50), np.arange(203) % 70 == 0), expected.T[::-50, ::70]
    )
    assert_close(
        jax.jit(jk.GramOperator.block)(K, jnp.array([5, 2]), jnp.array([2])), expected[[5, 2], 2:3]
    )
    assert K.block([], slice(None)).shape == (0, K.shape[1])


def test_products_and_sums_match_reference(operator_and_expected, rng):
    K, expected = operator_and_expected
    u, v = rng.standard_normal(K.shape[0]), rng.standard_normal((K.shape[1], 6))
    assert_close(K @ v, expected @ v)
    assert_close(K @ list(v[:, 0]), expected @ v[:, 0])
    assert_close(u @ K, u @ expected)
    for axis in (0, 1, -1):
        assert_close(K.sum(axis), expected.sum(axis), atol=1e-4)
    assert_close(K.sum(), expected.sum(), atol=2e-3)


def test_topk_matches_sorted_reference(operator_and_expected):
    K, expected = operator_and_expected
    for k in (3, 110):
        values, indices = K.topk(k)
        assert_close(values, -np.sort(-expected)[:, :k])
        assert_close(values, np.take_along_axis(expected, np.asarray(indices), 1))
        assert all(len(set(row)) == k for row in np.asarray(indices))


@pytest.mark.parametrize("columns", [3, 5, 40])
def test_product_with_many_columns_matches_reference(columns, backend, rng):
    x = rng.normal(size=(150, 70))
    y = rng.normal(size=(700, 70))
    v = rng.normal(size=(700, columns))
    case = reference.create_rbf_case(1 / 70)
    assert_close(
        jk.GramOperator(case.kernel, x, y, backend=backend) @ v, case.compute_expected(x, y) @ v
    )


def compute_distances(x, y):
    return np.sqrt(reference.compute_squared_distances(x, y))


# Kernels, and their logarithms as functions of the distance.
LOG_FORMULAS = {
    "rbf": (kernels.RBF(5.0), lambda r: -5 * r**2),
    "matern": (kernels.Matern(0.01), lambda r: np.log1p(100 * 3**0.5 * r) - 100 * 3**0.5 * r),
    "sum": (
        3 * kernels.RBF(5.0) ** 2 + kernels.RBF(9.0) + 0.0,
        lambda r: np.logaddexp(np.log(3) - 10 * r**2, -9 * r**2),
    ),
    "custom": (
        kernels.Custom(lambda a, b: jnp.exp(-((a - b) ** 2)).prod() / 2),
        lambda r: -r * r - np.log(2),
    ),
}


@pytest.mark.parametrize(
    ("name", "d"),
    mark_slow_except(itertools.product(LOG_FORMULAS, [2, 30]), [("rbf", 2), ("sum", 30)]),
)
def test_log_sum_and_topk_with_underflow_match_reference(name, d, rng):
    kernel, log_formula = LOG_FORMULAS[name]
    x, y = rng.standard_normal((110, d), np.float32) + 20, rng.standard_normal((250, d), np.float32)
    K, logs = jk.GramOperator(kernel, x, y), log_formula(compute_distances(x, y))
    assert not K.dense().any()
    assert_close(K.log_sum(1), logsumexp(logs, 1))
    assert_close(K.log_sum(0), logsumexp(logs, 0))
    assert_close(K.log_sum(), logsumexp(logs))
    assert_close(np.take_along_axis(logs, np.asarray(K.topk(2)[1]), 1), -np.sort(-logs)[:, :2])


def test_log_sum_close_pairs_far_from_center_matches_reference(rng):
    x, y = np.split(
        reference.create_ill_conditioned_data(rng, 400, 30)["wide"].astype(np.float32), 2
    )
    K = jk.GramOperator(kernels.RBF(10.0), x, y)
    assert_close(K.log_sum(1), logsumexp(-10 * reference.compute_squared_distances(x, y), 1))


def test_log_sum_with_negative_entries_and_shift_matches_reference(rng):
    x = rng.standard_normal((120, 2))
    K = jk.GramOperator(kernels.Linear() + 1.0, x).plus_diagonal(50.0)
    assert_close(K.log_sum(1), np.log((x @ x.T + 1).sum(1) + 50))


def test_topk_overflowing_row_returns_distinct_columns():
    x, y = np.float32([[3e19], [-3e19]]), np.float32([[3e19], [2e19]])
    values, indices = jk.GramOperator(kernels.Linear(), x, y).topk(2)
    np.testing.assert_array_equal(values, [[np.inf] * 2, [-np.inf] * 2])
    np.testing.assert_array_equal(np.sort(indices), [[0, 1]] * 2)


def test_log_sum_with_weights_matches_float64(rng):
    x, y = rng.standard_normal((110, 2), np.float32), rng.standard_normal((250, 2), np.float32)
    K = jk.GramOperator(kernels.RBF(5.0), x, y)
    logs = -5 * reference.compute_squared_distances(x, y)
    log_weights = np.r_[[-np.inf] * 100, 300 * rng.standard_normal(150)]
    assert_close(K.log_sum(1, log_weights), logsumexp(logs + log_weights, 1))
    assert_close(K.T.log_sum(0, list(log_weights)), logsumexp(logs + log_weights, 1))
    gradient = jax.grad(lambda w: K.log_sum(log_weights=w))(np.float32(log_weights / 300))
    assert_close(gradient, softmax(logs + log_weights / 300).sum(0))
    np.testing.assert_array_equal(K.log_sum(1, np.full(250, -np.inf)), -np.inf)


def test_operator_in_scipy_solvers_matches_dense_solution(rng):
    x, b = rng.standard_normal((150, 3)), rng.standard_normal(150)
    K = jk.GramOperator(CASE.kernel, x).plus_diagonal(1)
    expected = CASE.compute_expected(x) + np.eye(150)
    for solve in (linalg.cg, linalg.gmres, linalg.lsqr):
        assert_close(solve(K, b)[0], np.linalg.solve(expected, b), atol=2e-3)
    assert_close(linalg.eigsh(K.as_scipy(), 3)[0], np.linalg.eigvalsh(expected)[-3:])


def test_operator_without_columns_returns_identity_values():
    K = jk.GramOperator(CASE.kernel, np.ones((4, 3)), np.ones((0, 3)))
    assert (K.dense().shape, K.diagonal().shape, K.T.topk(2)[0].shape) == ((4, 0), (0,), (0, 2))
    np.testing.assert_array_equal(K.sum(1), np.zeros(4))
    np.testing.assert_array_equal(K.log_sum(1), np.full(4, -np.inf))


@given(length=st.integers(1, 5000), max_tile_size=st.integers(1, 1100))
@pytest.mark.slow
def test_tiled_axis_any_length_covers_each_index_once(length, max_tile_size):
    axis = TiledAxis.create_balanced(length, max_tile_size)
    tiles = jnp.arange(axis.tile_count)
    indices, non_overlap_mask = (
        np.asarray(jax.vmap(f)(tiles)) for f in (axis.get_indices, axis.get_non_overlap_mask)
    )
    np.testing.assert_array_equal(indices[non_overlap_mask], np.arange(length))
    np.testing.assert_array_equal(axis.stack_tiles(np.arange(length)), indices)
    np.testing.assert_array_equal(axis.unstack_tiles(indices), np.arange(length))


@pytest.mark.parametrize(
    ("call_method", "error", "message"),
    [
        (lambda K: K @ np.ones(3), ValueError, r"v must have shape \(4,\)"),
        (lambda K: K @ np.full(4, np.nan), ValueError, "v contains NaN"),
        (lambda K: K @ np.ones(4, complex), ValueError, "v must contain real numbers"),
        (lambda K: K.block([3], [0]), IndexError, "rows contains index 3, out of bounds"),
        (lambda K: K.block([0], [0.5]), ValueError, "columns must be a slice"),
        (
            lambda K: jax.jit(lambda m: K.block(m, [0]))(jnp.ones(3, bool)),
            ValueError,
            "traced mask",
        ),
        (lambda K: K.topk(5), ValueError, "k must be an integer from 1 to 4"),
        (lambda K: K.log_sum(0, np.ones(4)), ValueError, r"log_weights must have shape \(3,\)"),
        (lambda K: K.log_sum(1, [0, 0, np.inf, 0]), ValueError, "log_weights contains NaN or inf"),
        (lambda K: K.sum(2), ValueError, "axis must be"),
        (lambda K: K.plus_diagonal(1.0), ValueError, "needs a square K"),
        (lambda K: K.blocks(0), ValueError, "rows must be a positive"),
    ],
)
def test_operator_invalid_argument_raises(call_method, error, message):
    with pytest.raises(error, match=message):
        call_method(jk.GramOperator(CASE.kernel, np.ones((3, 2)), np.ones((4, 2))))
