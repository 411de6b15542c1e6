"""The error bound of docs/precision.md, on every backend."""

import itertools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxkern as jk
from bench import datasets
from jaxkern import kernels
from tests import reference
from tests.marks import mark_slow_except
from tests.reference import assert_entries, assert_product


def check_ill_conditioned_data(name, d, dtype, backend, n=320):
    rng = np.random.default_rng(d)
    case = reference.create_kernel_cases(d)[name]
    v = rng.standard_normal(n).astype(dtype)
    for label, data in reference.create_ill_conditioned_data(rng, 2 * n, d).items():
        if label == "sentinel" and name in ("polynomial", "periodic"):
            continue  # The polynomial overflows, and rounding destroys the periodic phase.
        data = (np.abs(data) if name in reference.NON_NEGATIVE else data).astype(dtype)
        x, y = data[:n], data[n:]
        K = jk.GramOperator(case.kernel, x, y, backend=backend)
        expected, scale = case.compute_expected(x, y), case.compute_scale(x, y)
        assert_entries(K.dense(), expected, scale, label)
        assert_product(K @ v, expected, v, scale, label)


@pytest.mark.parametrize(
    ("name", "d"),
    mark_slow_except(
        itertools.product(sorted(set(reference.KERNEL_NAMES) - {"periodic", "rescaled"}), [3, 24]),
        [(name, 3) for name in ("cauchy", "laplacian", "mixed", "sigmoid")]
        + [(name, 24) for name in ("cosine", "matern12", "quadratic", "weighted")],
    ),
)
def test_kernel_on_ill_conditioned_data_meets_error_bound(name, d, backend):
    if backend == "fused" and name in reference.NOT_FUSED:
        backend = "auto"
    check_ill_conditioned_data(name, d, np.float32, backend)


@pytest.mark.parametrize(
    ("name", "d"),
    mark_slow_except(
        itertools.product(["rbf", "matern12", "polynomial", "linear"], [128, 784]),
        [("rbf", 128), ("polynomial", 784)],
    ),
)
def test_kernel_with_many_features_meets_error_bound(name, d, backend):
    check_ill_conditioned_data(name, d, np.float32, backend)


@pytest.mark.parametrize(
    "name", mark_slow_except(["rbf", "polynomial", "linear", "intersection"], ["rbf"])
)
def test_kernel_with_6000_features_meets_error_bound(name, backend):
    check_ill_conditioned_data(
        name, 6000, np.float32, "auto" if backend == "fused" else backend, n=48
    )


@pytest.mark.parametrize(
    "name",
    mark_slow_except(
        ["rbf", "matern12", "weighted", "polynomial", "sum", "laplacian"], ["rbf", "laplacian"]
    ),
)
def test_kernel_in_float64_meets_error_bound(name, backend):
    with jax.enable_x64():
        check_ill_conditioned_data(name, 24, np.float64, "auto" if backend == "fused" else backend)


@pytest.mark.parametrize("d", [3, 24])
def test_rescaled_kernel_with_offset_meets_error_bound(d, backend, rng):
    scales = rng.uniform(0.1, 0.4, d).astype(np.float32)
    x = reference.create_ill_conditioned_data(rng, 200, d)["two clusters"].astype(np.float32)
    expected = reference.create_rbf_case(1.0).compute_expected(x.astype(np.float64) * scales)
    assert_entries(jk.gram(kernels.RBF(1.0).rescaled(scales), x, backend=backend), expected, 1)


@pytest.mark.parametrize("d", [1, 24])
def test_periodic_kernel_with_offset_meets_error_bound(d, backend, rng):
    case = reference.create_kernel_cases(d)["periodic"]
    x = 1.7e9 + 10 * rng.standard_normal((200, d))
    assert_entries(jk.gram(case.kernel, x, backend=backend), case.compute_expected(x), 1)


@pytest.mark.parametrize("name", mark_slow_except(["rbf", "matern12", "sigmoid"], ["rbf"]))
@pytest.mark.usefixtures("small_tiles")
def test_symmetric_matrix_of_ill_conditioned_data_meets_error_bound(name, backend, rng):
    case = reference.create_kernel_cases(24)[name]
    v = rng.standard_normal((333, 7)).astype(np.float32)
    for label, x in reference.create_ill_conditioned_data(rng, 333, 24).items():
        x = x.astype(np.float32)
        K = jk.GramOperator(case.kernel, x, backend=backend)
        dense, expected = K.dense(), case.compute_expected(x)
        assert_entries(dense, expected, 1, label)
        np.testing.assert_array_equal(dense, dense.T, label)
        assert_product(K @ v, expected, v, 1, label)


@pytest.mark.parametrize("d", [1, 40])
@pytest.mark.parametrize(
    ("starts", "step", "dtype"),
    [
        ([20000], 1, np.float32),
        ([20000, -20000], 1, np.float32),
        ([1.7e9], 1, np.float64),
        ([1.7e9, 1.73e9, 0], 1, np.float64),
        ([1.7e9 + 63.9995], 1e-3, np.float64),
        ([1.7e9 + 60.123, 1.6e9 + 60.123], 2.0**-10, np.float64),
        ([1_700_000_000_123_456_789, 0], 1, np.int64),
        ([1_700_000_000], 1, np.int32),
        ([1_700_000_000_000], 1, np.int64),
    ],
)
def test_gram_neighbors_with_offset_meet_error_bound(starts, step, dtype, d, backend):
    x = np.zeros((2 * len(starts), d), dtype)
    x[:, 0] = [start + offset for start in starts for offset in (0, step)]
    gap = float(x[1, 0] - x[0, 0])
    K = np.asarray(jk.gram(kernels.RBF(gap**-2), x, backend=backend))
    expected = np.kron(np.eye(len(starts)), [[1, np.exp(-1)], [np.exp(-1), 1]])
    assert_entries(K, expected, 1)


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.RBF(1.0).on(lambda point: point[1]),
        kernels.RBF(1.0).on(lambda point: jnp.stack([point[1], point[0]])),
        kernels.Laplacian(0.5).rescaled(-4.0).rescaled([1, 0.5]),
        kernels.RBF(0.25).rescaled(2.0),
        kernels.RBF(1.0) + 1e-30 * kernels.Linear(),
    ],
)
def test_composite_kernel_on_timestamps_meets_error_bound(kernel):
    x = np.array([[5.0, 1.7e9], [5.0, 1.7e9 + 1]])
    assert jk.gram(kernel, x)[0, 1] == pytest.approx(np.exp(-1), abs=2e-5)


def test_gram_traced_large_integers_meet_error_bound():
    x = jnp.array([1_700_000_001, 1_700_000_002])
    assert jax.jit(jk.gram)(kernels.RBF(1.0), x)[0, 1] == pytest.approx(np.exp(-1), abs=2e-5)


@pytest.mark.parametrize("d", [2, 40])
def test_gram_of_one_dataset_is_symmetric_positive_semidefinite(d, backend, rng):
    x = rng.standard_normal((256, d), np.float32)
    K = np.asarray(jk.gram(kernels.RBF(1 / d), x, backend=backend), np.float64)
    np.testing.assert_array_equal(K, K.T)
    np.testing.assert_array_equal(np.diag(K), 1)
    assert np.linalg.eigvalsh(K).min() > -1e-5


@pytest.mark.slow
def test_product_of_equal_points_equals_point_count(backend):
    n = 200_000
    K = jk.GramOperator(kernels.RBF(1.0), np.full((n, 2), 0.3, np.float32), backend=backend)
    np.testing.assert_array_equal(K @ np.ones(n), n)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_gram_beyond_int32_entry_count_meets_error_bound(backend, rng):
    x, case = rng.standard_normal((47_000, 20), np.float32), reference.create_rbf_case(0.05)
    rows = np.array([0, 23_456, 46_999])
    assert_entries(
        jk.gram(case.kernel, x, backend=backend)[rows], case.compute_expected(x[rows], x), 1
    )


@pytest.mark.parametrize("columns", [1, 16])
def test_product_with_millions_of_terms_meets_error_bound(columns, backend):
    m = 3_000_000
    x, y = np.zeros((600, 1), np.float32), np.full((m, 1), 0.3, np.float32)
    v = np.tile(np.linspace(0.1, 0.9, columns, dtype=np.float32), (m, 1))
    product = jk.GramOperator(kernels.RBF(1.0), x, y, backend=backend) @ v
    expected = m * np.exp(-(np.float64(y[0, 0]) ** 2)) * v[0].astype(np.float64)
    np.testing.assert_allclose(product, np.tile(expected, (600, 1)), rtol=1e-5)


# Equal terms have rounding errors of one sign. Each shape below selects a different XLA loop.
EQUAL_TERMS = np.float32([0.53, 0.59, 0.6667, 0.71, 0.77, 0.81, 0.913])


@pytest.mark.parametrize(
    ("n", "m", "columns"),
    [(1, 10**6, 1), (1, 10**6, 2), (3, 5000, 3), (8, 10**5, 16), (40, 2000, 2)],
)
def test_product_with_few_rows_meets_error_bound(n, m, columns, backend):
    x, y = np.zeros((n, 1), np.float32), np.zeros((m, 1), np.float32)
    K = jk.GramOperator(kernels.RBF(1.0), x, y, backend=backend)
    for term in EQUAL_TERMS:
        v = np.full((m, columns), term)
        np.testing.assert_allclose(K @ v, m * float(term), rtol=2e-5)
        assert abs(K.centered() @ v).max() < 2e-5 * m * term


@pytest.mark.parametrize(("n", "d"), [(1, 100_000), (8, 16_384), (600, 2048), (600, 4096)])
def test_linear_kernel_with_equal_terms_meets_error_bound(n, d, platform):
    ones = np.ones((n + 1, d), np.float32)
    for term in EQUAL_TERMS:
        x = np.full((n, d), term)
        np.testing.assert_allclose(jk.gram(kernels.Linear(), x, ones), d * float(term), rtol=2e-5)
        diagonal = jk.GramOperator(kernels.Linear(), x).diagonal()
        np.testing.assert_allclose(diagonal, d * float(term) ** 2, rtol=2e-5)


def test_jacobian_product_with_one_row_meets_error_bound(platform):
    m = 200_000
    x, y = np.eye(1, 20, dtype=np.float32) / 2, np.zeros((m, 20), np.float32)
    J = jk.JacobianOperator(kernels.RBF(1.0), x, y)
    for term in EQUAL_TERMS:
        gradient = (J @ np.full(m, term))[0, 0]
        np.testing.assert_allclose(gradient, -np.exp(-0.25) * m * float(term), rtol=2e-5)


@given(
    name=st.sampled_from(["rbf", "matern12", "cauchy"]),
    offset=st.floats(-3, 7),
    log_scale=st.floats(-3, 4),
    jitter=st.floats(-7, 0),
    seed=st.integers(0, 1000),
)
def test_gram_any_offset_and_scale_meets_error_bound(name, offset, log_scale, jitter, seed):
    rng = np.random.default_rng(seed)
    centers = 10**offset + 10**log_scale * rng.standard_normal((rng.integers(1, 200), 24))
    data = centers[rng.integers(len(centers), size=640)] + 10**jitter * rng.normal(size=(640, 24))
    x, y = np.split(data.astype(np.float32), 2)
    case = reference.create_kernel_cases(24)[name]
    assert_entries(jk.gram(case.kernel, x, y), case.compute_expected(x, y), 1)


def test_gram_fast_precision_skips_error_control(backend, rng):
    data = reference.create_ill_conditioned_data(rng, 256, 24)
    case = reference.create_rbf_case(1 / 24)

    def compute_error(x):
        x = x.astype(np.float32)
        fast = jk.gram(case.kernel, x, precision="fast", backend=backend)
        return np.abs(fast - case.compute_expected(x)).max()

    assert compute_error(data["normal"]) < 2e-3
    assert compute_error(data["two clusters"]) > 1e-2


@pytest.mark.skipif("JAXKERN_DATA" not in os.environ, reason="JAXKERN_DATA is not set")
@pytest.mark.parametrize(
    ("name", "gamma"),
    [
        ("a9a", 0.05),
        ("ijcnn1", 2.0),
        ("fashion_mnist", 0.01),
        ("letter", 4.0),
        ("california_housing", 0.3),
        ("shuttle", 1e-3),
    ],
)
def test_gram_on_public_dataset_meets_error_bound(name, gamma, backend):
    if not Path(os.environ["JAXKERN_DATA"], f"{name}.npz").exists():
        pytest.skip(f"{name} is not in JAXKERN_DATA")
    y = datasets.load_points(name)
    # The rows farthest from the mean have the largest rounding errors.
    order = np.argsort(np.linalg.norm(y - y.mean(0), axis=1))
    x, y = y[np.r_[order[-150:], :150]], y[np.r_[order[-6000:], :2000]]
    for case in (reference.create_rbf_case(gamma), reference.create_matern_case(0.5, gamma**-0.5)):
        assert_entries(jk.gram(case.kernel, x, y, backend=backend), case.compute_expected(x, y), 1)
