"""Eigensolvers, conjugate gradients, Cholesky and trace estimates, against NumPy and SciPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk
from jaxkern import solvers
from jaxkern.solvers import SolverStatus, cholesky
from jaxkern.support import xla_workarounds

N = 600
X = np.random.default_rng(0).normal(size=(N, 3)).astype(np.float32)
MATRIX = rbf_kernel(X.astype(float), gamma=0.3)
VALUES, VECTORS = (array[..., ::-1] for array in np.linalg.eigh(MATRIX))


def create_operator(gamma=0.3):
    return jk.GramOperator(jk.kernels.RBF(gamma), X)


@given(seed=st.integers(0, 2**16), rank=st.integers(1, 8), common_nullity=st.integers(0, 3))
def test_generalized_eigh_singular_pencil_satisfies_definition(seed, rank, common_nullity):
    rng, n = np.random.default_rng(seed), 8
    span = np.linalg.qr(rng.normal(size=(n, n)))[0][:, common_nullity:]
    rank = min(rank, n - common_nullity)
    inner = rng.normal(size=(n - common_nullity,) * 2)
    factor = span @ rng.normal(size=(n - common_nullity, rank))
    a, b = span @ (inner + inner.T) @ span.T, factor @ factor.T
    with jax.enable_x64():
        values, vectors = jax.device_get(solvers.generalized_eigh(a, b))
    is_finite = np.isfinite(values) & vectors.any(0)
    assert (is_finite.sum(), np.isinf(values).sum()) == (rank, n - common_nullity - rank)
    assert not vectors[:, n - common_nullity :].any()
    finite, infinite = vectors[:, is_finite], vectors[:, np.isinf(values)]
    scale = 1e-8 * abs(a @ finite).max()
    np.testing.assert_allclose(a @ finite, b @ finite * values[is_finite], atol=scale)
    np.testing.assert_allclose(finite.T @ b @ finite, np.eye(rank), atol=1e-7)
    np.testing.assert_allclose(
        infinite.T @ a @ infinite, np.diag(np.sign(values[np.isinf(values)])), atol=1e-7
    )
    assert (
        sorted(values[: n - common_nullity], reverse=True) == values[: n - common_nullity].tolist()
    )


def test_generalized_eigh_unequal_units_in_float32_matches_scipy(platform, rng):
    units = np.logspace(-4, 4, 30)
    a, b = (units[:, None] * np.cov(rng.normal(size=(30, 90))) * units for _ in range(2))
    values, _ = jax.jit(solvers.generalized_eigh)(np.float32(a), np.float32(b))
    np.testing.assert_allclose(values, scipy.linalg.eigh(a, b)[0][::-1], rtol=1e-4)


def test_top_eigenpairs_gram_operator_matches_eigh(platform):
    values, vectors, record = solvers.top_eigenpairs(create_operator(), 10)
    assert record.converged
    assert 1 < record.iterations < 10
    np.testing.assert_allclose(values, VALUES[:10], rtol=1e-5)
    np.testing.assert_allclose(abs(VECTORS[:, :10].T @ np.asarray(vectors)), np.eye(10), atol=5e-3)
    record = solvers.top_eigenpairs(create_operator(), 10, max_iter=1).record
    assert not record.converged
    assert record.get_worst_status() is SolverStatus.MAX_ITER_REACHED


def test_top_eigenpairs_degenerate_spectra_under_vmap_converges():
    spectra = [
        np.r_[5, 5, 5, np.zeros(N - 3)],
        np.r_[3, 2, 1, 0.5, -np.linspace(0, 30, N - 4)],
        np.zeros(N),
    ]
    stack = np.float32([VECTORS * spectrum @ VECTORS.T for spectrum in spectra])
    values, vectors, record = jax.vmap(lambda matrix: solvers.top_eigenpairs(matrix, 4))(stack)
    assert record.converged.all()
    np.testing.assert_allclose(values, np.array(spectra)[:, :4], atol=1e-4)
    np.testing.assert_allclose(vectors.mT @ vectors, [np.eye(4)] * 3, atol=1e-4)


def test_conjugate_gradient_with_preconditioner_needs_fewer_iterations(platform, rng):
    b = rng.normal(size=(N, 4)) * [1, 1e-20, 1e20, 0]
    system = create_operator().plus_diagonal(0.5)
    preconditioner = solvers.pivoted_cholesky(create_operator(), 150).inverse(0.5)
    unpreconditioned, preconditioned = (
        solvers.conjugate_gradient(system, b, preconditioner=p) for p in (None, preconditioner)
    )
    assert preconditioned.record.iterations < unpreconditioned.record.iterations / 4
    expected = np.linalg.solve(MATRIX + 0.5 * np.eye(N), b)
    for solution in (unpreconditioned, preconditioned):
        assert solution.record.converged
        assert (abs(solution.x - expected) <= 1e-3 * abs(expected).max(0)).all()


def test_conjugate_gradient_failure_reports_its_cause(rng):
    b = rng.normal(size=N)
    stagnated = solvers.conjugate_gradient(
        np.float32(MATRIX + 0.01 * np.eye(N)), b, tol=1e-7, max_iter=5000
    )
    true_residual = np.linalg.norm(
        (MATRIX + 0.01 * np.eye(N)) @ np.asarray(stagnated.x, float) - b
    ) / np.linalg.norm(b)
    assert stagnated.stagnated
    assert not stagnated.record.converged
    assert true_residual / 10 < stagnated.record.residual < 10 * true_residual
    assert solvers.conjugate_gradient(np.float32(MATRIX - np.eye(N)), b).is_indefinite
    truncated = solvers.conjugate_gradient(np.float32(MATRIX + np.eye(N)), b, max_iter=2)
    assert (truncated.record.iterations, truncated.record.converged) == (2, False)
    assert not truncated.stagnated
    assert truncated.record.get_worst_status() is SolverStatus.MAX_ITER_REACHED


def test_conjugate_gradient_under_grad_matches_finite_difference(rng):
    b = rng.normal(size=N).astype(np.float32)

    def compute_expected(gamma):
        return b @ np.linalg.solve(rbf_kernel(X.astype(float), gamma=gamma) + np.eye(N), b)

    def compute_quadratic_form(gamma):
        return b @ solvers.conjugate_gradient(create_operator(gamma).plus_diagonal(1), b).x

    actual = jax.grad(compute_quadratic_form)(0.3)
    assert actual == pytest.approx(
        (compute_expected(0.3001) - compute_expected(0.2999)) / 2e-4, rel=5e-3
    )


def test_pivoted_cholesky_gram_operator_is_exact_on_pivots_and_near_optimal(platform):
    factor, pivots, residual = jax.device_get(
        solvers.pivoted_cholesky(create_operator(), 50, key=1)
    )
    error = MATRIX - factor.astype(float) @ factor.T
    assert len(set(pivots)) == 50
    assert abs(error[pivots]).max() < 1e-4
    np.testing.assert_allclose(residual, error.diagonal(), atol=1e-4)
    assert VALUES[50:].sum() < residual.sum() < 6 * VALUES[50:].sum()


def test_pivoted_cholesky_excess_rank_gives_zero_columns():
    matrix = np.repeat(X[:50], 4, 0) @ np.repeat(X[:50], 4, 0).T
    factor = np.asarray(solvers.pivoted_cholesky(matrix, 40).factor)
    assert factor.any(0).sum() == 3
    np.testing.assert_allclose(factor @ factor.T, matrix, atol=1e-3)


def test_trace_estimators_gram_operator_are_within_reported_error(platform):
    for estimate, expected in [
        (solvers.trace(create_operator()), N),
        (solvers.log_determinant(create_operator(), 0.5), np.log(VALUES + 0.5).sum()),
        (solvers.effective_dimension(create_operator(), 0.5), (VALUES / (VALUES + 0.5)).sum()),
    ]:
        assert abs(estimate.value - expected) < 4 * estimate.error < 0.1 * abs(expected)
        assert estimate.truncation < estimate.error
    assert solvers.log_determinant(2 * jnp.eye(N)).value == pytest.approx(N * np.log(2), rel=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solvers.top_eigenpairs(np.eye(3), 4), "k must be an integer from 1 to 3"),
        (
            lambda: solvers.conjugate_gradient(np.eye(3), [1, 2]),
            r"b must have shape \(3,\).*got \(2,\)",
        ),
        (lambda: solvers.conjugate_gradient(np.eye(2), [1, 2], tol=0), "tol must be between"),
        (lambda: solvers.generalized_eigh(np.eye(2), np.eye(3)), "the same shape"),
        (lambda: solvers.pivoted_cholesky(np.tri(3), 2), "must be symmetric"),
        (lambda: solvers.trace(jk.GramOperator(jk.kernels.RBF(), X, X[:5])), "must be square"),
    ],
)
def test_solvers_invalid_argument_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def differentiate_matrix():
    """Returns the derivative of MATRIX in gamma."""
    return MATRIX * np.log(MATRIX) / 0.3


def test_log_determinant_under_grad_matches_closed_form(quick_compiler):
    def estimate_value(gamma, shift):
        return solvers.log_determinant(create_operator(gamma), shift).value

    inverse = np.linalg.inv(MATRIX + 0.1 * np.eye(N))
    expected = (inverse * differentiate_matrix()).sum(), inverse.trace()
    np.testing.assert_allclose(jax.grad(estimate_value, (0, 1))(0.3, 0.1), expected, rtol=0.05)
    with pytest.raises(TypeError, match="not differentiable twice"):
        jax.eval_shape(jax.grad(jax.grad(estimate_value)), 0.3, 0.1)


def test_top_eigenpairs_under_grad_matches_finite_difference(quick_compiler):
    def summarize_pairs(values, vectors):
        return values[:2].sum() + ((X[:, 0] @ vectors[:, :2]) ** 2).sum()

    def summarize_expected_pairs(step):
        pairs = np.linalg.eigh(MATRIX + step * differentiate_matrix())
        return summarize_pairs(*(array[..., ::-1] for array in pairs))

    actual = jax.grad(
        lambda gamma: summarize_pairs(*solvers.top_eigenpairs(create_operator(gamma), 2)[:2])
    )(0.3)
    expected = (summarize_expected_pairs(1e-5) - summarize_expected_pairs(-1e-5)) / 2e-5
    assert actual == pytest.approx(expected, rel=5e-3)


def test_compute_cholesky_above_lapack_limit_factors_in_blocks(monkeypatch):
    monkeypatch.setattr(xla_workarounds, "MAX_LAPACK_CHOLESKY_ROWS", 8)
    matrix = MATRIX[:21, :21] + np.eye(21)
    factor = jax.jit(lambda a: cholesky.compute_cholesky(a))
    np.testing.assert_allclose(factor(matrix), np.linalg.cholesky(matrix), atol=1e-5)
    assert np.isnan(factor(matrix - 5 * np.diag(np.arange(21) == 0))[-1, -1])
    row_counts = re.findall(r"potrf.*?tensor<(\d+)x", factor.lower(matrix).as_text())
    assert max(map(int, row_counts)) <= 8
