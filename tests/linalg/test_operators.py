"""The LinearOperator interface and its implementations, compared with float64 matrices."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import linalg
from tests import reference

pytestmark = pytest.mark.usefixtures("quick_module")

CASE = reference.create_rbf_case(0.3)
X = np.random.default_rng(0).standard_normal((12, 3), np.float32)
EXPECTED = CASE.compute_expected(X)
WEIGHTS = np.linspace(0.5, 2, 12, dtype=np.float32)


class LowRankOperator(jk.LinearOperator):
    """left @ right, with only the three required members."""

    left: jax.Array
    right: jax.Array

    @property
    def shape(self):
        return len(self.left), self.right.shape[1]

    @property
    def dtype(self):
        return self.left.dtype

    def __matmul__(self, v):
        return self.left @ (self.right @ v)


def assert_close(actual, expected, atol=2e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=atol)


@pytest.fixture(params=["dense", "gram"])
def operator(request):
    if request.param == "gram":
        return jk.GramOperator(CASE.kernel, X)
    return linalg.as_linear_operator(EXPECTED, "matrix")


def test_subclass_with_required_members_has_dense_and_transpose():
    operator = LowRankOperator(jnp.asarray(X), jnp.asarray(X[:5].T))
    assert_close(operator.dense(), X @ X[:5].T)
    assert_close(operator.T.dense(), X[:5] @ X.T)


def test_subclass_in_conjugate_gradient_matches_dense_solution():
    operator = linalg.ShiftedOperator(LowRankOperator(jnp.asarray(X), jnp.asarray(X.T)), 2.0)
    solution = jk.solvers.conjugate_gradient(operator, WEIGHTS)
    assert_close(solution.x, np.linalg.solve(X @ X.T + 2 * np.eye(12), WEIGHTS), atol=1e-3)


def test_subclass_without_block_access_in_pivoted_cholesky_raises_type_error():
    operator = LowRankOperator(jnp.asarray(X), jnp.asarray(X.T))
    with pytest.raises(TypeError, match="LowRankOperator does not implement create_block_accessor"):
        jk.solvers.pivoted_cholesky(operator, 2)


def test_scaled_shifted_and_centered_operators_match_formulas(operator):
    weights, identity = jnp.asarray(WEIGHTS), np.eye(12)
    centering = (identity - WEIGHTS[:, None] / WEIGHTS.sum()) * np.sqrt(WEIGHTS)
    assert_close(
        linalg.ScaledOperator(operator, weights).dense(), np.outer(WEIGHTS, WEIGHTS) * EXPECTED
    )
    assert_close(linalg.ShiftedOperator(operator, 0.5).dense(), EXPECTED + 0.5 * identity)
    assert_close(
        linalg.CenteredOperator(operator, weights).dense(), centering.T @ EXPECTED @ centering
    )


def test_take_submatrix_matches_indexed_matrix(operator):
    rows = np.array([7, 0, 7])
    assert_close(operator.take_submatrix(rows, None).to_array(), EXPECTED[rows])
    assert_close(operator.take_submatrix(None, rows).T.to_array(), EXPECTED[:, rows].T)


@pytest.mark.parametrize("symmetric", [False, True])
def test_scaled_block_accessor_with_traced_indices_matches_indexed_matrix(operator, symmetric):
    scaled = linalg.ScaledOperator(operator, jnp.asarray(WEIGHTS))
    expected = np.outer(WEIGHTS, WEIGHTS) * EXPECTED
    rows, columns = np.int32([11, 0, 4]), np.int32([4, 2])

    @jax.jit
    def read_entries(accessor, rows, columns):
        return (
            accessor.get_block(rows, columns),
            accessor.get_diagonal(rows),
            accessor.get_rows(rows),
            accessor.combine_columns(columns, jnp.array([1.0, -2.0])),
        )

    accessor = scaled.create_block_accessor(symmetric=symmetric)
    block, diagonal, full_rows, combination = read_entries(accessor, rows, columns)
    assert_close(block, expected[np.ix_(rows, columns)])
    assert_close(diagonal, expected.diagonal()[rows])
    assert_close(full_rows, expected[rows])
    assert_close(combination, expected[:, columns] @ [1, -2])
    assert_close(scaled.sample_block(rows), expected[np.ix_(rows, rows)])


def test_gram_operator_bound_method_can_be_jitted():
    assert_close(jax.jit(jk.GramOperator(CASE.kernel, X).dense)(), EXPECTED)


def test_gram_operator_after_pickling_has_same_entries():
    operator = jk.GramOperator(CASE.kernel, X).plus_diagonal(1.0)
    assert_close(pickle.loads(pickle.dumps(operator)).T.dense(), EXPECTED + np.eye(12))


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones(3), r"a must be a matrix, but has shape \(3,\)"),
        (np.ones((2, 3)), r"a must be square and not empty, but has shape \(2, 3\)"),
        (np.array([[1.0, 2.0], [0.0, 1.0]]), "a must be symmetric, .* differ by 2"),
        (np.array([[np.nan]]), "a contains NaN"),
    ],
)
def test_as_symmetric_operator_invalid_matrix_raises(matrix, message):
    with pytest.raises(ValueError, match=message):
        linalg.as_symmetric_operator(matrix, "a")
