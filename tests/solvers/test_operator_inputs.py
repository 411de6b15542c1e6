"""Every solver on a user-defined operator and on a Hessian operator, against dense results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxkern as jk
from jaxkern import solvers
from jaxkern.linalg import BlockAccessor
from jaxkern.support.devices import get_operand_profile

pytestmark = pytest.mark.usefixtures("quick_module")

# This exceeds the size up to which `top_eigenpairs` uses a dense decomposition.
SIZE, SHIFT = 128, 0.5
POINTS = np.random.default_rng(0).normal(size=(SIZE // 2, 2)).astype(np.float32)
FACTOR = (
    np.random.default_rng(1).normal(size=(SIZE, 3)).astype(np.float32) * np.float32([3, 2, 1]) / 8
)
B = np.random.default_rng(2).normal(size=SIZE).astype(np.float32)


class LowRankOperator(jk.LinearOperator):
    """F F' + SHIFT I, with only the required methods."""

    factor: jax.Array

    @property
    def shape(self):
        return len(self.factor), len(self.factor)

    @property
    def dtype(self):
        return self.factor.dtype

    def __matmul__(self, v):
        return (
            jnp.einsum("ik,jk,jc->ic", self.factor, self.factor, v, precision="highest") + SHIFT * v
        )


class LowRankAccessor(BlockAccessor):
    factor: jax.Array

    def get_block(self, rows, columns):
        products = (self.factor[rows, None] * self.factor[columns]).sum(-1)
        return products + jnp.where(rows[:, None] == columns, SHIFT, 0)

    def get_diagonal(self, indices):
        return (self.factor[indices] ** 2).sum(-1) + SHIFT


class IndexableOperator(LowRankOperator):
    def create_block_accessor(self, *, symmetric=False):
        profile = get_operand_profile(self)
        return LowRankAccessor(self.factor, device_profile=profile, shape=self.shape)


def compute_low_rank_matrix():
    return FACTOR.astype(float) @ FACTOR.T + SHIFT * np.eye(SIZE)


def compute_hessian_matrix():
    """Returns d2k / dx dy = (I - r r') k for k = exp(-|r|^2 / 2), plus SHIFT I."""
    r = POINTS.astype(float)[:, None] - POINTS
    blocks = np.eye(2) - r[..., None] * r[..., None, :]
    blocks *= np.exp(-(r**2).sum(-1) / 2)[..., None, None]
    return blocks.transpose(0, 2, 1, 3).reshape(SIZE, SIZE) + SHIFT * np.eye(SIZE)


@pytest.fixture(params=["user", "hessian"])
def operator_and_matrix(request):
    if request.param == "user":
        return LowRankOperator(jnp.asarray(FACTOR)), compute_low_rank_matrix()
    operator = jk.HessianOperator(jk.kernels.RBF(0.5), POINTS).as_matrix(SHIFT)
    return operator, compute_hessian_matrix()


def test_conjugate_gradient_product_only_operator_matches_dense(operator_and_matrix):
    operator, matrix = operator_and_matrix
    solution = solvers.conjugate_gradient(operator, B)
    assert solution.record.converged
    np.testing.assert_allclose(solution.x, np.linalg.solve(matrix, B), atol=5e-3)


def test_top_eigenpairs_product_only_operator_matches_dense(operator_and_matrix):
    operator, matrix = operator_and_matrix
    pairs = solvers.top_eigenpairs(operator, 2)
    assert pairs.record.iterations > 0
    np.testing.assert_allclose(pairs.values, np.linalg.eigvalsh(matrix)[:-3:-1], rtol=1e-4)


def test_generalized_eigh_product_only_operator_matches_dense(operator_and_matrix):
    operator, matrix = operator_and_matrix
    a = np.diag(np.linspace(1, 2, SIZE, dtype=np.float32))
    values, _ = solvers.generalized_eigh(a, operator)
    np.testing.assert_allclose(values, scipy.linalg.eigvalsh(a, matrix)[::-1], rtol=1e-3)


def test_trace_estimators_product_only_operator_match_dense(operator_and_matrix):
    operator, matrix = operator_and_matrix
    values = np.linalg.eigvalsh(matrix)
    for estimate, expected in [
        (solvers.trace(operator, jnp.square, steps=16), (values**2).sum()),
        (solvers.log_determinant(operator, 1.0, steps=16), np.log(values + 1).sum()),
        (solvers.effective_dimension(operator, 1.0, steps=16), (values / (values + 1)).sum()),
    ]:
        assert estimate.value == pytest.approx(expected, rel=0.01)


def test_entrywise_solvers_product_only_operator_raise_with_method_name():
    operator = LowRankOperator(jnp.asarray(FACTOR))
    with pytest.raises(TypeError, match="create_block_accessor"):
        solvers.pivoted_cholesky(operator, 3)
    with pytest.raises(TypeError, match="create_block_accessor"):
        solvers.solve_qp(operator, B, -1, 1)


def test_pivoted_cholesky_user_block_accessor_is_exact_on_pivots():
    factor, pivots, _ = solvers.pivoted_cholesky(IndexableOperator(jnp.asarray(FACTOR)), 4)
    factor, pivots = np.asarray(factor, float), np.asarray(pivots)
    np.testing.assert_allclose(
        factor[pivots] @ factor.T, compute_low_rank_matrix()[pivots], atol=1e-5
    )


def test_solve_qp_user_block_accessor_matches_closed_form():
    solution = solvers.solve_qp(IndexableOperator(jnp.asarray(FACTOR)), B, -100, 100, tol=1e-4)
    system = np.block([[compute_low_rank_matrix(), np.ones((SIZE, 1))], [np.ones(SIZE), 0]])
    assert solution.converged
    np.testing.assert_allclose(solution.x, np.linalg.solve(system, np.r_[-B, 0])[:-1], atol=1e-3)
