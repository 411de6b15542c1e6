"""Gram operators under jit, vmap and differentiation."""

import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import kernels
from tests import reference
from tests.marks import mark_slow_except


def compute_naive_gram(kernel, x, y):
    return jax.vmap(lambda a: jax.vmap(lambda b: kernel(a, b))(y))(x)


def call_in_float64(function, *arguments):
    with jax.enable_x64():
        return jax.device_get(function(*jax.tree.map(lambda a: np.asarray(a, float), arguments)))


def assert_trees_close(actual, expected, tolerance=2e-4):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max())


@pytest.fixture
def arrays(rng):
    return tuple(rng.random(shape, np.float32) for shape in [(130, 20), (110, 20), (110, 2)])


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "name",
    mark_slow_except(
        [
            "matern12",
            "weighted",
            "rescaled",
            "sigmoid",
            "chi2",
            "periodic",
            "root",
            "mixed",
            "custom",
        ],
        ["matern12", "periodic"],
    ),
)
def test_product_gradient_matches_naive_float64(name, arrays, backend):
    kernel = reference.create_kernel_cases(20)[name].kernel
    backend = "auto" if backend == "fused" and name in reference.NOT_FUSED else backend

    def compute_actual(kernel, x, y, v):
        return jnp.sin(jk.GramOperator(kernel, x, y, backend=backend) @ v / 50).sum()

    def compute_expected(kernel, x, y, v):
        return jnp.sin(compute_naive_gram(kernel, x, y) @ v / 50).sum()

    assert_trees_close(
        jax.jit(jax.value_and_grad(compute_actual, range(4)))(kernel, *arrays),
        call_in_float64(jax.value_and_grad(compute_expected, range(4)), kernel, *arrays),
    )


OPERATIONS = {
    "dense": (lambda K: K.dense(), lambda A: A),
    "sum": (lambda K: K.sum(1), lambda A: A.sum(1)),
    "log_sum": (lambda K: K.log_sum(1), lambda A: jnp.log(A.sum(1))),
    "topk": (lambda K: K.topk(3)[0], lambda A: jax.lax.top_k(A, 3)[0]),
    "centered diagonal": (
        lambda K: K.centered().diagonal(),
        lambda A: jnp.diag(A) - 2 * A.mean(1) + A.mean(),
    ),
}


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.slow
def test_symmetric_operator_jvp_and_grad_match_naive_float64(operation, arrays, backend):
    kernel, x = kernels.Matern(2.0), arrays[0]

    def compute_derivatives(function, kernel, x):
        tangent = jax.jvp(function, (kernel, x), (kernel, jnp.cos(7 * x)))[1]
        return tangent, jax.grad(lambda k, x: (function(k, x) ** 2).sum(), (0, 1))(kernel, x)

    apply_lazy, apply_dense = OPERATIONS[operation]
    actual = jax.jit(compute_derivatives, static_argnums=0)(
        lambda k, x: apply_lazy(jk.GramOperator(k, x, backend=backend)), kernel, x
    )
    expected = call_in_float64(
        lambda *arguments: compute_derivatives(
            lambda k, x: apply_dense(compute_naive_gram(k, x, x)), *arguments
        ),
        kernel,
        x,
    )
    assert_trees_close(actual, expected)


def test_sum_gradient_matches_finite_differences(arrays):
    x, y, _ = arrays
    gradient = jax.grad(lambda gamma: jk.GramOperator(kernels.RBF(gamma), x, y).sum())(0.3)
    above, below = (
        reference.create_rbf_case(0.3 + step).compute_expected(x, y).sum() for step in (1e-6, -1e-6)
    )
    assert gradient == pytest.approx((above - below) / 2e-6, rel=1e-5)


def test_sum_gradient_far_from_center_matches_naive_float64(rng):
    x = reference.create_ill_conditioned_data(rng, 100, 20)["two clusters"].astype(np.float32)
    kernel = kernels.RBF(np.full(20, 0.05))
    assert_trees_close(
        jax.grad(lambda k, x: jk.GramOperator(k, x).sum(), (0, 1))(kernel, x),
        call_in_float64(
            jax.grad(lambda k, x: compute_naive_gram(k, x, x).sum(), (0, 1)), kernel, x
        ),
    )


@pytest.mark.parametrize(
    ("nu", "d"),
    mark_slow_except(
        itertools.product([0.5, 1.5, 2.5, "laplacian"], [2, 20]), [(0.5, 2), (2.5, 20)]
    ),
)
def test_gram_gradient_at_duplicate_rows_is_zero(nu, d):
    kernel = kernels.Laplacian(1.0) if nu == "laplacian" else kernels.Matern(nu=nu)
    x = np.full((4, d), 0.3, np.float32)
    gradient = jax.grad(lambda k, x: jk.gram(k, x, x + 0)[0].sum(), (0, 1))(kernel, x)
    for leaf in jax.tree.leaves(gradient):
        np.testing.assert_allclose(leaf, 0, atol=1e-6)


@pytest.mark.parametrize(("nu", "expected"), [(1.5, 3), (2.5, 5 / 3), (np.inf, 1)])
def test_matern_mixed_derivative_at_equal_points_matches_formula(nu, expected):
    x = jnp.array([0.3, -1.0])
    mixed = jax.jacfwd(jax.grad(kernels.Matern(nu=nu)), 1)(x, x)
    np.testing.assert_allclose(mixed, expected * np.eye(2), rtol=1e-6)


def test_sum_second_derivative_matches_formula(arrays, backend):
    x, y, _ = arrays

    def compute_total(gamma):
        return jk.GramOperator(kernels.RBF(gamma), x, y, backend=backend).sum()

    squared = reference.compute_squared_distances(x, y)
    expected = (squared**2 * np.exp(-0.3 * squared)).sum()
    assert jax.jit(jax.grad(jax.grad(compute_total)))(0.3) == pytest.approx(expected, rel=1e-4)


@pytest.mark.usefixtures("small_tiles")
def test_sum_gradient_through_closure_matches_formula(arrays):
    x, y, _ = arrays

    def compute_total(scale):
        return jk.GramOperator(kernels.Custom(lambda a, b: scale * (a @ b)), x, y).sum()

    assert jax.grad(compute_total)(2.0) == pytest.approx((x @ y.T).sum(dtype=float), rel=1e-5)


@pytest.mark.usefixtures("small_tiles")
def test_operator_under_vmap_matches_reference(arrays, backend):
    x, y, v = arrays
    gammas, shifts = np.float32([0.1, 0.5]), np.float32([0, 1e3])
    xs = np.stack([np.r_[x[:60] + shift, x[60:]] for shift in shifts])

    def compute_results(gamma, x):
        K = jk.GramOperator(kernels.RBF(gamma), x, y, backend=backend)
        return K.dense(), K @ v

    dense, products = jax.vmap(compute_results)(gammas, xs)
    for i, gamma in enumerate(gammas):
        expected = reference.create_rbf_case(gamma).compute_expected(xs[i], y)
        reference.assert_entries(dense[i], expected, 1)
        reference.assert_product(products[i], expected, v, 1)


def test_operator_in_jax_cg_matches_dense_solution(arrays, backend):
    x, b = arrays[1], arrays[2][:, 0]
    K = jk.GramOperator(kernels.RBF(0.5), x, backend=backend).plus_diagonal(1.0)
    solution = jax.jit(lambda K: jax.scipy.sparse.linalg.cg(lambda v: K @ v, b)[0])(K)
    expected = np.linalg.solve(reference.create_rbf_case(0.5).compute_expected(x) + np.eye(110), b)
    np.testing.assert_allclose(solution, expected, atol=1e-3)


def test_operator_with_new_hyperparameters_does_not_recompile(arrays, caplog):
    x, y, v = arrays

    def evaluate_operator(value):
        kernel = value * kernels.RBF(value) + kernels.Matern(value)
        K = jk.GramOperator(kernel, x, y, backend="xla")
        return K.dense(), K @ v

    with jax.log_compiles():
        evaluate_operator(0.5)
        assert "Compiling" in caplog.text
        caplog.clear()
        evaluate_operator(3), evaluate_operator(np.float32(1e4))
        assert "Compiling" not in caplog.text


@pytest.mark.gpu
def test_gram_of_cpu_arrays_on_gpu_host_stays_on_cpu(arrays):
    x = jax.device_put(arrays[0], jax.devices("cpu")[0])
    for function in (jk.gram, jax.jit(jk.gram)):
        K = function(kernels.RBF(0.5), x)
        assert K.devices() == x.devices()
        reference.assert_entries(K, reference.create_rbf_case(0.5).compute_expected(x), 1)


@pytest.mark.slow
def test_sum_gradient_beyond_int32_entry_count_uses_under_1_gb():
    # The matrix would take 9 GB. XLA's own estimates miss some buffers, so measure the RSS.
    script = """
import os; os.environ["JAX_PLATFORMS"] = "cpu"
import jax, numpy as np, psutil, threading, time, jaxkern as jk
x = np.repeat(np.float32([0, 1]), 24_000)
compute_total = lambda k, x: jk.GramOperator(k, x).sum() / len(x) ** 2.0
sizes = []
def sample_memory():
    while True:
        sizes.append(psutil.Process().memory_info().rss); time.sleep(0.01)
threading.Thread(target=sample_memory, daemon=True).start()
print(float(jax.grad(compute_total, (0, 1))(jk.kernels.RBF(1.0), x)[0].gamma))
print(max(sizes) - sizes[0])
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    gradient, growth = map(float, output.stdout.split())
    assert gradient == pytest.approx(-np.exp(-1) / 2, rel=1e-4)
    assert growth < 1e9


@pytest.mark.parametrize(
    "kernel",
    [
        (kernels.RBF(1.0) + kernels.Laplacian()).rescaled(0.7),
        kernels.Periodic(1.0, 7.0),
        kernels.Periodic(1.0, 7.0).on(lambda t: t[None]),
    ],
)
@pytest.mark.slow
def test_hyperparameter_gradient_on_timestamps_matches_naive_float64(kernel, rng):
    x, y = 20 * rng.random((2, 30))
    assert_trees_close(
        jax.grad(lambda k: jk.gram(k, 1.7e9 + x, 1.7e9 + y).sum())(kernel),
        call_in_float64(jax.grad(lambda k, x, y: compute_naive_gram(k, x, y).sum()), kernel, x, y),
    )


def test_sum_gradient_with_respect_to_operator_matches_formula():
    K = jk.GramOperator(kernels.RBF(0.5), [0.0, 1.0]).plus_diagonal(1.0)
    assert jax.grad(jk.GramOperator.sum)(K).problem.kernel.gamma == pytest.approx(-2 / np.e**0.5)


def test_float64_operator_outside_x64_raises():
    with jax.enable_x64():
        K = jk.GramOperator(kernels.RBF(1.0), [1.7e9, 1.7e9 + 1])
    for operation in (K.dense, K.diagonal, K.log_sum, lambda: K.topk(1), lambda: K @ [1, 0]):
        with pytest.raises(ValueError, match="built in float64"):
            operation()
