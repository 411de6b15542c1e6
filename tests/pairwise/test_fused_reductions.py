"""The fused log-sum-exp, top-k and gradient, through the public interface.

Each test runs on a GPU with both matrix instructions, and on the CPU in Mosaic's interpreter.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import jaxkern as jk
from jaxkern import kernels
from jaxkern.pairwise.backends.xla import backend as xla_backend
from tests import reference
from tests.pairwise.test_transforms import assert_trees_close, call_in_float64, compute_naive_gram

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("the fused kernel needs jax 0.11.2", allow_module_level=True)

from jaxkern.pairwise.backends.fused import launches

create_operator = functools.partial(jk.GramOperator, backend="fused")


@pytest.fixture(
    autouse=True,
    params=["interpreted", *(pytest.param(i, marks=pytest.mark.gpu) for i in ("wgmma", "mma"))],
)
def instruction(request, monkeypatch, override_profiles, use_matrix_instruction):
    """Selects the fused backend, and makes the XLA backend's reductions fail."""
    for name in ("LogSum", "TopK", "Product", "SymmetricProduct"):
        monkeypatch.setattr(xla_backend, f"{name}Reduction", None)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cuda, default: cuda(*args))
    if request.param == "interpreted":
        override_profiles(matrix_instruction="wgmma")
        monkeypatch.setattr(launches, "Target", functools.partial(launches.Target, interpret=True))
    else:
        use_matrix_instruction(request.param)
    return request.param


def create_points(rng, name, d, label, row_count=70, column_count=600):
    data_sets = reference.create_ill_conditioned_data(rng, row_count + column_count, d)
    points = np.float32(data_sets[label])
    return np.split(np.abs(points) if name in reference.NON_NEGATIVE else points, [row_count])


@pytest.mark.parametrize(
    ("name", "d", "label"),
    [
        ("rbf", 20, "wide"),
        pytest.param("rbf", 3, "two clusters", marks=pytest.mark.slow),
        pytest.param("matern32", 70, "near duplicates", marks=pytest.mark.slow),
        pytest.param("sum", 20, "normal", marks=pytest.mark.slow),
        pytest.param("intersection", 5, "binary", marks=pytest.mark.slow),
    ],
)
def test_weighted_log_sum_matches_float64(name, d, label, rng):
    case, (x, y) = reference.create_kernel_cases(d)[name], create_points(rng, name, d, label)
    log_weights = np.float32(20 * rng.standard_normal(len(y)))
    log_weights[:70] = -np.inf
    with np.errstate(divide="ignore"):
        logs = (
            -reference.compute_squared_distances(x, y) / d
            if name == "rbf"
            else np.log(case.compute_expected(x, y))
        )
    actual = create_operator(case.kernel, x, y).log_sum(1, log_weights)
    np.testing.assert_allclose(actual, logsumexp(logs + log_weights, 1), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "d", "label", "k"),
    [
        ("rbf", 20, "wide", 10),
        pytest.param("rbf", 3, "normal", 1, marks=pytest.mark.slow),
        pytest.param("matern32", 70, "near duplicates", 32, marks=pytest.mark.slow),
        pytest.param("linear", 20, "normal", 8, marks=pytest.mark.slow),
        pytest.param("laplacian", 12, "duplicates", 5, marks=pytest.mark.slow),
    ],
)
def test_top_k_matches_brute_force(name, d, label, k, rng):
    case, (x, y) = reference.create_kernel_cases(d)[name], create_points(rng, name, d, label)
    values, indices = map(np.asarray, create_operator(case.kernel, x, y).topk(k))
    expected_matrix = case.compute_expected(x, y)
    reference.assert_entries(
        values, np.take_along_axis(expected_matrix, indices, 1), case.compute_scale(x, y)
    )
    assert (np.diff(values) <= 0).all()
    assert (np.diff(np.sort(indices)) > 0).all()
    keys = -reference.compute_squared_distances(x, y) / d if name == "rbf" else expected_matrix
    expected = -np.sort(-keys)[:, :k]
    np.testing.assert_allclose(np.take_along_axis(keys, indices, 1), expected, 4e-5, 4e-5)


def test_top_k_of_equal_or_infinite_entries_gives_the_first_columns():
    x, y = np.float32([[0], [-3e19]]), np.full((70, 1), 3e19, np.float32)
    indices = create_operator(kernels.Linear(), x, y).topk(3)[1]
    np.testing.assert_array_equal(indices, [[0, 1, 2]] * 2)


def test_gradient_of_top_k_matches_float64(rng):
    kernel, (x, y) = kernels.RBF(0.3), create_points(rng, "rbf", 3, "normal", 20, 100)
    actual = jax.grad(lambda k, x, y: create_operator(k, x, y).topk(3)[0].sum(), (0, 1, 2))
    expected = jax.grad(lambda *a: jax.lax.top_k(compute_naive_gram(*a), 3)[0].sum(), (0, 1, 2))
    assert_trees_close(jax.jit(actual)(kernel, x, y), call_in_float64(expected, kernel, x, y))


@pytest.mark.parametrize(
    ("name", "d", "label", "column_count"),
    [
        ("weighted", 20, "two clusters", 1),
        pytest.param("weighted", 3, "offset", 1, marks=pytest.mark.slow),
        pytest.param("weighted", 70, "normal", 3, marks=pytest.mark.slow),
        pytest.param("weighted", 20, "sentinel", 1, marks=pytest.mark.slow),
        pytest.param("matern12", 20, "near duplicates", 2, marks=pytest.mark.slow),
        ("sum", 20, "outliers", 1),
        pytest.param("sigmoid", 20, "normal", 6, marks=pytest.mark.slow),
        pytest.param("laplacian", 70, "duplicates", 1, marks=pytest.mark.slow),
        pytest.param("chi2", 5, "normal", 1, marks=pytest.mark.slow),
        pytest.param("periodic", 4, "normal", 1, marks=pytest.mark.slow),
    ],
)
def test_gradient_of_a_product_matches_float64(name, d, label, column_count, instruction, rng):
    if instruction == "interpreted" and jax.__version_info__ < (0, 12):
        pytest.skip("needs wgmma from registers interpreted")
    kernel = reference.create_kernel_cases(d)[name].kernel
    (x, y) = create_points(rng, name, d, label, 70, 130)
    kernel = kernel.rescaled(np.linspace(0.5, 1, d)) if name == "sigmoid" else kernel
    u, v = (rng.standard_normal((len(a), column_count), np.float32) for a in (x, y))
    actual = jax.grad(lambda k, x, y, v: jnp.vdot(u, create_operator(k, x, y) @ v), range(4))
    expected = jax.grad(lambda k, x, y, v: jnp.vdot(u, compute_naive_gram(k, x, y) @ v), range(4))
    arguments = kernel, x, y, v
    assert_trees_close(jax.jit(actual)(*arguments), call_in_float64(expected, *arguments), 5e-5)


@pytest.mark.slow
def test_gradient_of_a_shifted_symmetric_product_matches_float64(rng):
    kernel, x = kernels.Matern(2.0), rng.standard_normal((100, 2), np.float32)
    u, v, alpha = rng.standard_normal((3, 100), np.float32)
    actual = jax.grad(lambda k, x, a: u @ (create_operator(k, x).plus_diagonal(a) @ v), range(3))
    expected = jax.grad(
        lambda k, x, a: u @ (compute_naive_gram(k, x, x) + jnp.diag(a)) @ v, range(3)
    )
    assert_trees_close(actual(kernel, x, alpha), call_in_float64(expected, kernel, x, alpha), 5e-5)
