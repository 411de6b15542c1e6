"""solve_qp and SMO, against float64 KKT conditions and SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk
from jaxkern.solvers import SolverStatus, solve_qp
from jaxkern.solvers.qp import smo
from jaxkern.solvers.qp.problem import Subproblem
from tests.marks import mark_slow_except

METHODS = ["decomposition", "projected_gradient"]


def compute_kkt_gap(matrix, linear, lower, upper, x, weights=1.0):
    """Returns the KKT gap of x in float64, for one equality."""
    x = np.asarray(x, float)
    gradient = (matrix @ x + linear) / weights
    can_increase = np.where(weights > 0, x < upper, x > lower)
    can_decrease = np.where(weights > 0, x > lower, x < upper)
    return max(
        gradient[can_decrease].max(initial=-np.inf) - gradient[can_increase].min(initial=np.inf), 0
    )


def create_svm_dual(rng, n=400, C=4.0, gamma=0.5):
    x = rng.normal(size=(n, 3)).astype(np.float32)
    t = np.sign(x[:, 0] * x[:, 1] + 0.3 * rng.normal(size=n))
    terms = (-t, np.minimum(C * t, 0), np.maximum(C * t, 0))
    return x, rbf_kernel(x.astype(float), gamma=gamma), terms


@pytest.mark.parametrize("method", METHODS)
@given(seed=st.integers(0, 2**16), rank=st.integers(1, 14))
def test_solve_qp_random_problem_satisfies_kkt_conditions(method, seed, rank):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(14, rank))
    matrix, linear, feasible = factor @ factor.T, 3 * rng.normal(size=14), rng.normal(size=14)
    lower, upper = (feasible + sign * rng.choice([0, 0.5, 3], 14) for sign in (-1, 1))
    if rank == 14:
        lower[:3], upper[2:5] = -np.inf, np.inf
    weights = rng.choice([-2, -1, 0.3, 1], 14)
    with jax.enable_x64():
        options = {"coefficients": weights, "total": weights @ feasible, "tol": 1e-7}
        solution = jax.device_get(solve_qp(matrix, linear, lower, upper, method=method, **options))
    x = solution.x
    assert solution.converged
    assert ((lower <= x) & (x <= upper)).all()
    assert weights @ x == pytest.approx(weights @ feasible, abs=1e-9)
    assert compute_kkt_gap(matrix, linear, lower, upper, x, weights) <= 1e-7
    np.testing.assert_allclose(solution.gradient, matrix @ x + linear, atol=1e-9)

    reference = minimize(
        lambda x: (x @ matrix @ x / 2 + linear @ x, matrix @ x + linear),
        feasible,
        jac=True,
        method="SLSQP",
        bounds=list(zip(lower, upper, strict=True)),
        constraints={"type": "eq", "fun": lambda x: weights @ (x - feasible)},
        options={"ftol": 1e-12, "maxiter": 500},
    )
    assert solution.objective == pytest.approx(reference.fun, abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"cache_size": 0},
        {"cache_size": 0.02},
        {"cache_size": 200, "shrinking": False},
        {"cache_size": 0, "method": "projected_gradient"},
    ],
    ids=["no_cache", "overflowing_cache", "full_cache", "matrix_free_projected_gradient"],
)
def test_solve_qp_each_cache_setting_meets_tol(options, platform, small_blocks, rng):
    x, matrix, terms = create_svm_dual(rng)
    solution = solve_qp(jk.GramOperator(jk.kernels.RBF(0.5), x), *terms, **options)
    true_gap = compute_kkt_gap(matrix, *terms, solution.x)
    assert solution.converged
    assert true_gap < 1.1e-3
    assert solution.kkt_gap == pytest.approx(true_gap, abs=1e-4)
    assert abs(np.sum(solution.x, dtype=np.float32)) < 1e-3


def test_solve_qp_shifted_gram_operator_meets_tol(small_blocks, rng):
    x, matrix, terms = create_svm_dual(rng, 200)
    solution = solve_qp(jk.GramOperator(jk.kernels.RBF(0.5), x).plus_diagonal(0.5), *terms)
    assert compute_kkt_gap(matrix + 0.5 * np.eye(200), *terms, solution.x) < 1.1e-3


@pytest.mark.parametrize("method", METHODS)
def test_solve_qp_ill_conditioned_float32_converges(method, platform, rng):
    _, matrix, terms = create_svm_dual(rng, C=100.0, gamma=0.1)
    assert np.linalg.cond(matrix) > 1e12
    solution = solve_qp(matrix.astype(np.float32), *terms, method=method)
    assert solution.converged
    assert compute_kkt_gap(matrix, *terms, solution.x) < 2e-3


@pytest.mark.parametrize("method", METHODS)
def test_solve_qp_tol_below_rounding_error_reports_rounding_limited(method, rng):
    _, matrix, terms = create_svm_dual(rng, C=100.0, gamma=0.1)
    # A concrete call would be repeated in float64.
    solve = jax.jit(lambda matrix: solve_qp(matrix, *terms, method=method, tol=1e-7))
    solution = solve(matrix.astype(np.float32))
    assert not solution.converged
    assert solution.record.get_worst_status() is SolverStatus.ROUNDING_LIMITED
    assert 1e-7 < solution.noise < 1e-3
    assert compute_kkt_gap(matrix, *terms, solution.x) < 2e-3


def test_solve_qp_sorted_labels_error_is_within_noise_estimate(rng):
    x, t = rng.integers(0, 2, (6000, 12)).astype(np.float32), np.repeat([2.0, -1.0], [2000, 4000])
    operator = jk.GramOperator(jk.kernels.RBF(0.05), x)
    solution = solve_qp(
        operator, -t, np.minimum(10 * t, 0), np.maximum(10 * t, 0), start=10 * t, max_iter=0
    )
    exact = rbf_kernel(x[::10].astype(float), x.astype(float), gamma=0.05) @ (10 * t)
    assert np.std(solution.product[::10] - exact) < 2 * solution.noise


def test_solve_qp_max_iter_reached_reports_true_gaps(small_blocks, rng):
    _, matrix, terms = create_svm_dual(rng)
    solve = functools.partial(solve_qp, matrix.astype(np.float32), *terms)
    optimal, truncated = solve(), solve(max_iter=300)
    assert not truncated.converged
    assert truncated.record.get_worst_status() is SolverStatus.MAX_ITER_REACHED
    assert truncated.iterations == 300
    assert truncated.kkt_gap == pytest.approx(
        compute_kkt_gap(matrix, *terms, truncated.x), abs=1e-4
    )
    assert 0 < truncated.objective - optimal.objective <= truncated.duality_gap
    assert optimal.duality_gap < 1e-3 * abs(optimal.objective)
    assert solve(start=optimal.x).iterations == 0


@pytest.mark.parametrize("method", METHODS)
def test_solve_qp_two_equalities_satisfies_both(method, small_blocks, rng):
    _, matrix, (_, lower, upper) = create_svm_dual(rng, 200)
    bounds = np.stack([0 * upper, lower]), np.stack([upper, 0 * lower])
    solution = solve_qp(matrix.astype(np.float32), 0, *bounds, total=[150, -120], method=method)
    np.testing.assert_allclose(solution.x.sum(1), [150, -120], rtol=1e-5)
    for part, low, high, other in zip(solution.x, *bounds, solution.x[::-1], strict=True):
        assert compute_kkt_gap(matrix, matrix @ np.asarray(other), low, high, part) < 1.1e-3


def test_solve_qp_three_equalities_meets_tol(small_blocks, rng):
    _, matrix, _ = create_svm_dual(rng, 100)
    linear = rng.normal(size=(3, 100))
    solution = solve_qp(matrix.astype(np.float32), linear, -1, 1, total=[0, 1, 2])
    for part, part_linear in zip(np.asarray(solution.x), linear, strict=True):
        cross_term = matrix @ (np.asarray(solution.x).sum(0) - part)
        assert compute_kkt_gap(matrix, part_linear + cross_term, -1, 1, part) < 1.1e-3


@pytest.mark.parametrize("method", mark_slow_except(METHODS, ["decomposition"]))
def test_solve_qp_under_jit_and_vmap_meets_tol(method, platform, small_blocks, rng):
    x, _, (linear, lower, upper) = create_svm_dual(rng, 200)

    def solve_dual(gamma, C):
        operator = jk.GramOperator(jk.kernels.RBF(gamma), x)
        return solve_qp(operator, linear, C * lower, C * upper, method=method)

    gammas, costs = np.float32([0.2, 1, 2]), np.float32([1, 0.25, 2])
    solutions = jax.jit(jax.vmap(solve_dual))(gammas, costs)
    assert solutions.converged.all()
    for gamma, C, actual in zip(gammas, costs, solutions.x, strict=True):
        matrix = rbf_kernel(x.astype(float), gamma=float(gamma))
        assert compute_kkt_gap(matrix, linear, C * lower, C * upper, actual) < 1.1e-3


def test_solve_qp_unbounded_problem_terminates_unconverged():
    for method in METHODS:
        solution = solve_qp(np.ones((2, 2)), [-1, 1], [0, -np.inf], [np.inf, 0], method=method)
        assert not solution.converged


def test_solve_qp_traced_infeasible_constraints_returns_nan():
    solution = jax.jit(lambda total: solve_qp(jnp.eye(2), 0, 0, 1, total=total))(3.0)
    assert not solution.converged
    assert solution.record.get_worst_status() is SolverStatus.INVALID_INPUT
    assert np.isnan(solution.x).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"matrix": np.ones((3, 2))}, "must be square"),
        ({"matrix": np.full((3, 3), np.nan)}, "matrix contains NaN"),
        ({"linear": [1, 2]}, r"has 3 rows.*'linear': \(2,\)"),
        ({"linear": [1, np.inf, 0]}, "linear contains NaN or infinity"),
        ({"lower": [0, 2, 0]}, "lower must not exceed upper.*index 1"),
        ({"upper": [1, 1, np.nan]}, "neither may be NaN.*index 2"),
        ({"total": 4}, r"total is \[4.0\].*\[0.0\] to \[3.0\]"),
        ({"coefficients": [1, 0, 1]}, "nonzero, got 0 at index 1"),
        ({"total": np.zeros(17)}, "at most 16 entries, got 17"),
        ({"tol": 0}, "tol must be"),
        ({"max_iter": 1.5}, "max_iter must be"),
        ({"method": "newton"}, "method must be"),
        ({"cache_size": -1}, "cache_size must be"),
    ],
)
def test_solve_qp_invalid_argument_raises(change, message):
    with pytest.raises(ValueError, match=message):
        solve_qp(**{"matrix": np.eye(3), "linear": 0, "lower": 0, "upper": 1} | change)


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs Mosaic GPU's interpreter")
def test_fused_smo_interpreted_matches_xla(rng):
    from jaxkern.solvers.qp import fused_smo

    _, matrix, terms = create_svm_dual(rng, 100)
    block = Subproblem(*(jnp.float32(term).reshape(2, -1) for term in terms))
    arguments = block, jnp.float32(matrix), jnp.float32(1e-3), 0, jnp.int32(20)
    change, steps = smo.minimize_subproblem(
        *arguments, functools.partial(fused_smo.launch_smo_kernel, interpret=True)
    )
    assert steps == 20
    np.testing.assert_allclose(
        change, smo.minimize_subproblem(*arguments, smo.run_smo_xla)[0], atol=1e-5
    )
