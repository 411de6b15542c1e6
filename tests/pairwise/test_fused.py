"""The fused kernel without a GPU: interpreted, lowered, and compiled for each architecture."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import kernels
from jaxkern.support.chunked_loop import run_traced
from jaxkern.support.devices import get_device_profile
from tests import reference
from tests.marks import mark_slow_except

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("the fused kernel needs jax 0.11.2", allow_module_level=True)

from jaxkern.pairwise.backends.fused import operations
from jaxkern.support import mosaic


def compute_product(problem, v, interpret=False):
    return run_traced(operations.FusedProduct(problem, operations.Target("wgmma", interpret), v))


def lower_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def create_points(rng, name, d, label="near duplicates"):
    points = reference.create_ill_conditioned_data(rng, 280, d)[label].astype(np.float32)
    return np.split(np.abs(points) if name in reference.NON_NEGATIVE else points, [130])


@pytest.mark.parametrize(
    ("name", "d", "label"),
    [
        ("rbf", 3, "two clusters"),
        pytest.param("rbf", 128, "outliers", marks=pytest.mark.slow),
        pytest.param("rbf", 784, "normal", marks=pytest.mark.slow),
        pytest.param("rbf", 20, "sentinel", marks=pytest.mark.slow),
        pytest.param("matern12", 20, "near duplicates", marks=pytest.mark.slow),
        ("weighted", 20, "uneven"),
        pytest.param("sigmoid", 20, "wide", marks=pytest.mark.slow),
        pytest.param("linear", 20, "tiny", marks=pytest.mark.slow),
        pytest.param("laplacian", 20, "offset", marks=pytest.mark.slow),
        pytest.param("root", 3, "normal", marks=pytest.mark.slow),
    ],
)
def test_interpreted_product_matches_float64(name, d, label, rng):
    case, (x, y) = reference.create_kernel_cases(d)[name], create_points(rng, name, d, label)
    v = rng.standard_normal((150, 2), np.float32)
    actual = compute_product(jk.GramOperator(case.kernel, x, y).problem, v, interpret=True)
    reference.assert_product(actual, case.compute_expected(x, y), v, case.compute_scale(x, y) / 10)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs wgmma from registers interpreted")
def test_interpreted_product_with_many_columns_matches_float64(rng):
    case, (x, y) = reference.create_rbf_case(0.05), create_points(rng, "rbf", 20)
    v = rng.standard_normal((150, 37), np.float32)
    actual = compute_product(jk.GramOperator(case.kernel, x, y).problem, v, interpret=True)
    reference.assert_product(actual, case.compute_expected(x, y), v, 0.01)


@pytest.mark.parametrize(("d", "column_count"), [(20, 1), (140, 37)])
def test_interpreted_mma_product_matches_float64(d, column_count, rng, monkeypatch):
    # The interpreter has no rule for the instruction itself.
    monkeypatch.setattr(mosaic.plgpu, "mma", lambda c, a, b: c + jnp.float32(a) @ jnp.float32(b))
    case, (x, y) = reference.create_rbf_case(1 / d), create_points(rng, "rbf", d)
    v = rng.standard_normal((150, column_count), np.float32)
    problem = jk.GramOperator(case.kernel, x, y).problem
    loop = operations.FusedProduct(problem, operations.Target("mma", True), v)
    reference.assert_product(run_traced(loop), case.compute_expected(x, y), v, 0.01)


def test_interpreted_product_in_spans_and_row_blocks_matches_float64(rng, monkeypatch):
    monkeypatch.setattr(operations, "_PAIRS_PER_STEP", 10**5)
    x, y = 1.7e9 + rng.random((131, 2)), 1.7e9 + rng.random((1100, 2))
    v = rng.standard_normal((1100, 1), np.float32)
    actual = compute_product(jk.GramOperator(kernels.RBF(2.0), x, y).problem, v, interpret=True)
    reference.assert_product(actual, reference.create_rbf_case(2.0).compute_expected(x, y), v, 0.01)


@pytest.mark.parametrize(
    ("d", "is_symmetric"),
    mark_slow_except([(3, False), (128, False), (20, True), (200, True)], [(3, False)]),
)
def test_interpreted_dense_matrix_matches_float64(d, is_symmetric, rng):
    case, (x, y) = reference.create_kernel_cases(d)["matern12"], create_points(rng, "matern12", d)
    x, y = (np.r_[x, y], None) if is_symmetric else (x, y)
    K = operations.compute_dense(jk.GramOperator(case.kernel, x, y).problem, interpret=True)
    reference.assert_entries(K, case.compute_expected(x, y), 1)
    assert not is_symmetric or (K == K.T).all()


class Profile(kernels.DistanceKernel):
    function: kernels.Custom

    def profile(self, squared_distance):
        return self.function.function(squared_distance)


def create_kernel(function):
    return Profile(kernels.Custom(function))


PROFILES = {
    "powers": lambda s: (1 + s) ** -1.5 + (s - 2) ** 3.0 / 1e3 + 1 / (1 + s) ** 2 + s**1 / 99,
    "logs": lambda s: jnp.log1p(s * 1e-6) * 1e5 + jnp.log(1 + s) - jnp.expm1(-s * 1e-4) * 1e3,
    "waves": lambda s: jnp.sin(s) * jnp.cos(jnp.sqrt(s)) + jnp.sign(s) + jnp.where(True, s, 0) / 50,
    "saturating": lambda s: jnp.tanh(3 - s) + jax.nn.sigmoid(-s) + jax.nn.relu(1 - s),
    "compact": lambda s: jnp.where((s < 1) & ~(s < 0), jnp.square(1 - s), 0) * (s <= 2),
    "clipped": lambda s: jnp.clip(jnp.abs(s - 1), 0.1, 2) + jnp.exp2(-s) + jax.lax.rsqrt(1 + s),
    "derived": lambda s: jax.grad(lambda t: t * jnp.exp(-t) + t / 9)(s),
}


@pytest.mark.parametrize("name", PROFILES)
@pytest.mark.parametrize("mode", ["interpreted", pytest.param("compiled", marks=pytest.mark.gpu)])
def test_user_defined_profile_matches_float64(name, mode, rng, device):
    x, y = rng.standard_normal((2, 128, 2), np.float32)
    problem = jk.GramOperator(create_kernel(PROFILES[name]), x, y).problem
    if mode == "compiled" and get_device_profile(device).matrix_instruction != "wgmma":
        pytest.skip("needs a Hopper GPU")
    with jax.enable_x64():
        expected = np.asarray(
            jax.vmap(jax.vmap(PROFILES[name]))(reference.compute_squared_distances(x, y))
        )
    actual = operations.compute_dense(problem, interpret=mode == "interpreted")
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-5)
    assert "mosaic_gpu" in lower_for_cuda(operations.compute_dense, problem)


@pytest.mark.parametrize("name", sorted(set(reference.KERNEL_NAMES) - reference.NOT_FUSED))
def test_built_in_profile_lowers_for_cuda(name, rng):
    kernel = reference.create_kernel_cases(20)[name].kernel
    problem = jk.GramOperator(kernel, *create_points(rng, name, 20)).problem
    assert operations.check_fused_support(problem).unsupported_reason is None
    assert "mosaic_gpu" in lower_for_cuda(compute_product, problem, np.ones((150, 1), np.float32))


@pytest.mark.parametrize(
    ("instruction", "backend", "expected"),
    [
        ("wgmma", "auto", {"dense", "product"}),
        ("wgmma", "xla", set()),
        ("mma", "auto", set()),
        ("mma", "fused", {"product", "log_sum", "topk"}),
    ],
)
def test_backend_option_selects_the_documented_gpu_kernels(
    instruction, backend, expected, override_profiles
):
    override_profiles(matrix_instruction=instruction)
    calls = {
        "dense": lambda K: K.dense(),
        "product": lambda K: K @ np.ones(16, np.float32),
        "log_sum": lambda K: K.log_sum(1),
        "topk": lambda K: K.topk(2),
    }

    def is_fused(name):
        def compute_result(x):
            return calls[name](jk.GramOperator(kernels.RBF(), x, backend=backend))

        return "mosaic_gpu" in lower_for_cuda(compute_result, np.ones((16, 2), np.float32))

    assert set(filter(is_fused, calls)) == expected


@pytest.mark.slow
def test_batch_of_fused_gradients_lowers_for_cuda_and_runs_on_the_cpu(rng, override_profiles):
    override_profiles(matrix_instruction="wgmma")
    x, gammas = rng.standard_normal((30, 20), np.float32), np.float32([0.03, 0.1])

    def compute_loss(gamma, backend):
        K = jk.GramOperator(kernels.RBF(gamma), x, backend=backend)
        return K.sum() + K.log_sum(1).sum() + K.topk(2)[0].sum()

    fused, tiled = (
        jax.vmap(jax.grad(functools.partial(compute_loss, backend=name)))
        for name in ("fused", "xla")
    )
    assert "mosaic_gpu" in lower_for_cuda(fused, gammas)
    np.testing.assert_allclose(jax.jit(fused)(gammas), jax.jit(tiled)(gammas), rtol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "d", "expected_reason"),
    [
        (create_kernel(jax.scipy.special.gammaln), 3, "cannot lower lgamma"),
        (create_kernel(lambda s: jnp.floor(s).astype(int) * 1.0), 3, "cannot lower floor"),
        (kernels.Custom(jnp.vdot), 3, "must be a profile"),
        (kernels.RBF() + kernels.Laplacian(), 3, "must be a profile"),
        (kernels.RBF(), 5000, "at most"),
    ],
)
def test_unsupported_problem_reports_the_reason(kernel, d, expected_reason):
    problem = jk.GramOperator(kernel, np.ones((4, d))).problem
    assert expected_reason in operations.check_fused_support(problem).unsupported_reason


@pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None
    and "JAXKERN_MUST_COMPILE" not in os.environ,
    reason="needs the CUDA plugin and compiler",
)
@pytest.mark.parametrize(
    ("capability", "workload", "expected_count"),
    [
        ("9.0", "3", 7),
        ("9.0", "128", 7),
        ("9.0", "784", 6),
        ("9.0", "smo", 2),
        ("8.0", "64", 5),
        ("8.9", "3", 5),
        ("12.0", "16", 5),
    ],
)
def test_kernels_compile_for_each_architecture(capability, workload, expected_count):
    # The plugin must be loaded while no GPU is visible, in a separate process.
    command = [sys.executable, "-m", "tests.compile_for_gpu", capability, workload]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    root = Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["compiled"] * expected_count
