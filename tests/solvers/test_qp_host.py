"""The host solver's float32 rounds, cache and batches, against float64 KKT conditions."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk
from jaxkern.linalg.host_matrix import StoredHostMatrix
from jaxkern.solvers import solve_qp
from jaxkern.solvers.qp import tuning
from jaxkern.solvers.qp.host.columns import Columns
from tests.solvers.test_qp import compute_kkt_gap


@pytest.fixture(params=[(512,), ()], ids=["single_block", "working_sets"])
def force_refinement(request, monkeypatch):
    """Sends a few hundred points through rounds of float32 working sets."""
    limits = tuning.HOST_TUNING._replace(
        max_small_problem_variables=0, single_block_sizes=request.param, working_set_size=64
    )
    monkeypatch.setattr(tuning, "HOST_TUNING", limits)


def solve_svm_dual(x, labels, gamma, costs, tol):
    terms = -labels, np.minimum(costs * labels, 0), np.maximum(costs * labels, 0)
    with jax.enable_x64():
        operator = jk.GramOperator(jk.kernels.RBF(gamma), x)
        return jax.device_get(solve_qp(operator, *terms, tol=tol)), terms


@pytest.mark.parametrize(
    ("offset", "gamma", "C"),
    [(0, 0.1, 3), (1e9, 0.1, 3), (0, 1e-9, 1e8), (1e40, 1e-60, 1), (0, 0.1, 1e-50)],
    ids=["plain", "offset", "flat_kernel", "beyond_float32", "tiny_bounds"],
)
def test_host_solver_float64_result_has_no_float32_error(offset, gamma, C, force_refinement, rng):
    points = rng.normal(size=(300, 8))
    labels = np.sign(points[:, 0] + points[:, 1] ** 2 - 1 + rng.normal(size=300))
    x, costs = offset + points * max(offset * 1e-10, 1), C * rng.uniform(0.1, 1, 300)
    tol = 1e-4 if C > 1e6 else 1e-9
    solution, terms = solve_svm_dual(x, labels, gamma, costs, tol)
    assert solution.converged
    assert compute_kkt_gap(rbf_kernel(x - x[0], gamma=gamma), *terms, solution.x) < 1.5 * tol
    assert ((terms[1] <= solution.x) & (solution.x <= terms[2])).all()
    assert abs(solution.x.sum()) < 1e-12 * C


def test_host_solver_variables_all_on_bounds_give_libsvm_intercept(force_refinement, rng):
    x, y = rng.normal(size=(300, 8)), np.arange(300) % 3 == 0
    options = {"C": 1e-3, "class_weight": {True: 0.7, False: 0.35}}
    actual, expected = (module.SVC(**options).fit(x, y) for module in (jk, svm))
    np.testing.assert_array_equal(actual.support_, expected.support_)
    np.testing.assert_allclose(actual.intercept_, expected.intercept_, atol=1e-3)


@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
def test_host_solver_stored_batch_matches_libsvm(name, force_refinement, rng):
    y = rng.integers(4, size=400)
    x = rng.normal(size=(400, 100)) + 0.2 * y[:, None]
    options = {"tol": 1e-6, "decision_function_shape": "ovo"}
    actual, expected = (getattr(module, name)(**options).fit(x, y) for module in (jk, svm))
    np.testing.assert_allclose(
        actual.decision_function(x), expected.decision_function(x), atol=1e-4
    )


@pytest.mark.parametrize("cache_size", [0, 200], ids=["refinement", "stored_matrix"])
def test_host_solver_many_small_problems_match_libsvm(cache_size, rng):
    y = rng.integers(9, size=300)
    x, weights = rng.normal(size=(300, 8)) + 0.3 * y[:, None], rng.uniform(0.5, 2, 300)
    options = {"tol": 1e-6, "decision_function_shape": "ovo"}
    actual = jk.SVC(cache_size=cache_size, **options).fit(x, y, weights).decision_function(x)
    expected = svm.SVC(**options).fit(x, y, weights).decision_function(x)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_host_solver_small_problem_continues_after_its_first_step(rng):
    x, labels = rng.normal(size=(120, 8)), rng.choice([-1.0, 1.0], 120)
    solution, terms = solve_svm_dual(x, labels, 1e-3, 1e7, 1e-3)
    assert solution.iterations > 2 * jk.solvers.qp.base.MAX_SMO_STEPS
    assert compute_kkt_gap(rbf_kernel(x, gamma=1e-3), *terms, solution.x) < 1.1e-3


@given(seed=st.integers(0, 99), capacity=st.sampled_from([1, 7, 40, 60]))
def test_columns_any_capacity_give_dense_products_and_blocks(seed, capacity):
    rng = np.random.default_rng(seed)
    array = rbf_kernel(rng.normal(size=(60, 2)))
    array = (array + array.T) / 2
    columns = Columns(StoredHostMatrix(array, is_symmetric=True), np.full(capacity * 60, np.nan))
    for _ in range(6):
        indices, block = rng.integers(60, size=20), np.empty((20, 20))
        weights, priorities = rng.normal(size=20), rng.normal(size=60) if seed % 2 else None
        product = columns.compute_product(indices, weights, priorities)
        np.testing.assert_allclose(product, array[:, indices] @ weights, atol=1e-12)
        indices[10:] = rng.integers(60, size=10)
        columns.write_block(indices, block)
        np.testing.assert_array_equal(block, array[np.ix_(indices, indices)])
