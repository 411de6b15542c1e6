"""User-defined kernels on data that float32 cannot represent, and under both x64 settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import logsumexp

import jaxkern as jk
from jaxkern.kernels import RBF, Custom
from tests.reference import compute_squared_distances

pytestmark = pytest.mark.usefixtures("quick_module")

TIMESTAMPS = 1.7e9 + np.random.default_rng(0).standard_normal((12, 2))
DISTANCES = compute_squared_distances(TIMESTAMPS, TIMESTAMPS)
EXPECTED = np.exp(-0.5 * DISTANCES)


def compute_gaussian(gamma, x, y):
    return jnp.exp(-gamma * ((x - y) ** 2).sum())


def scale_point(gamma, x):
    return jnp.sqrt(gamma) * x


def create_custom(gamma):
    return Custom(Partial(compute_gaussian, gamma))


def create_mapped(gamma):
    return RBF(1.0).on(Partial(scale_point, gamma))


@pytest.mark.parametrize("create_kernel", [create_custom, create_mapped])
def test_user_kernel_on_timestamps_under_transforms_is_accurate(create_kernel, platform):
    def compute_sum(gamma):
        return jk.gram(create_kernel(gamma), TIMESTAMPS).sum()

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_sum)))(jnp.array([0.5, 2.0]))
    assert values.dtype == np.float32
    np.testing.assert_allclose(values[0], EXPECTED.sum(), 2e-5)
    np.testing.assert_allclose(gradients[0], -(DISTANCES * EXPECTED).sum(), 1e-4)


def test_log_sum_of_float64_points_does_not_underflow():
    actual = jk.GramOperator(create_custom(0.5), TIMESTAMPS, TIMESTAMPS + 50).log_sum(1)
    expected = logsumexp(-0.5 * compute_squared_distances(TIMESTAMPS, TIMESTAMPS + 50), 1)
    np.testing.assert_allclose(actual, expected, 1e-6)


def test_jacobian_on_timestamps_is_accurate():
    expected = (TIMESTAMPS - TIMESTAMPS[:, None]) * EXPECTED[..., None]
    np.testing.assert_allclose(jk.jacobian_gram(create_custom(0.5), TIMESTAMPS), expected, 0, 2e-5)


@pytest.mark.parametrize("first", [np.int32(20_000_000), np.int64(2**52)])
def test_custom_kernel_large_integers_stay_distinct(first):
    identifiers = first + np.arange(4, dtype=first.dtype)
    np.testing.assert_array_equal(jk.gram(Custom(jnp.equal), identifiers), np.eye(4))


def test_feature_map_on_representable_integers_is_accurate():
    actual = jk.gram(RBF(1.0).on(lambda x: x / 3), np.array([16_000_000, 16_000_001]))
    np.testing.assert_allclose(actual[0, 1], np.exp(-1 / 9), 2e-5)


@pytest.mark.parametrize("kernel", [RBF(0.5), create_custom(0.5), create_mapped(0.5)])
def test_kernel_call_on_timestamps_is_accurate(kernel):
    value = kernel(TIMESTAMPS[0], TIMESTAMPS[1].tolist())
    assert value.dtype == np.float32
    np.testing.assert_allclose(value, EXPECTED[0, 1], 1e-6)


@pytest.mark.parametrize("unit", [2.0**-40, 2.0**40])
def test_matern_hessian_at_extreme_scales_matches_formula(unit):
    x = np.float32(TIMESTAMPS - 1.7e9)
    differences = np.float64(x[:, None] - x)
    r = np.sqrt(5 * (differences**2).sum(2))[..., None, None]
    outer = differences[..., None] * differences[..., None, :]
    expected = 5 / 3 * np.exp(-r) * ((1 + r) * np.eye(2) - 5 * outer)
    actual = jk.hessian_gram(jk.kernels.Matern(unit, 2.5), x * np.float32(unit))
    np.testing.assert_allclose(np.float64(actual) * unit**2, expected, 0, 4e-5)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_scale_beyond_float32_range_raises(unit):
    x = (TIMESTAMPS - 1.7e9) * unit
    with pytest.raises(ValueError, match="range of float32"):
        jk.GramOperator(RBF(unit**-2), x)
    with pytest.raises(ValueError, match="range of float32"):
        jk.median_gamma(x)


def test_custom_kernel_rejecting_float64_runs_in_float32():
    kernel = Custom(lambda x, y: jax.lax.mul(x * y, jnp.full(2, 2, np.float32)).sum())
    x = TIMESTAMPS - 1.7e9
    np.testing.assert_allclose(jk.gram(kernel, x), 2 * x @ x.T, atol=1e-5)


def test_custom_kernel_changed_low_order_bits_of_constant_change_result():
    kernel = Custom(lambda x, y: x[0] - epoch)
    for epoch in (1.7e9, 1.7e9 + 1):
        np.testing.assert_allclose(
            jk.gram(kernel, TIMESTAMPS)[0, 0], TIMESTAMPS[0, 0] - epoch, 1e-6
        )


@pytest.mark.parametrize("is_closure", [False, True])
def test_kernel_under_both_x64_settings_is_accurate(is_closure):
    gamma, x = np.full(2, 0.1), TIMESTAMPS - 1.7e9
    kernel = Custom(lambda x, y: jnp.exp(-((x - y) ** 2) @ gamma)) if is_closure else RBF(gamma)
    compute_gram = jax.jit(lambda x: jk.gram(kernel, x))
    np.testing.assert_allclose(compute_gram(x), np.exp(-0.1 * DISTANCES), 0, 2e-5)
    with jax.enable_x64():
        np.testing.assert_allclose(jk.gram(kernel, x), np.exp(-0.1 * DISTANCES), 0, 1e-11)
