import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import timing
from tests import reference


def test_time_call_separates_cold_and_warm_times(monkeypatch):
    clock, durations = [0.0], iter([9, 0.3, 0.1, 0.2])

    def advance_clock():
        clock[0] += next(durations)
        return "done"

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    assert timing.time_call(advance_clock, repeats=3) == (9, pytest.approx(0.2), "done")


def test_compare_devices_on_gram_returns_timings_and_result(rng):
    x, case = rng.random((40, 3), np.float32), reference.create_rbf_case(0.5)
    comparison = jk.compare_devices(jk.gram, case.kernel, x)
    assert comparison.agree
    assert {t.device.platform for t in comparison.timings} == {"cpu", jax.default_backend()}
    assert all(min(t.compile, t.transfer, t.run) > 0 for t in comparison.timings)
    reference.assert_entries(comparison.result, case.compute_expected(x), 1)
    assert str(comparison).split()[:5] == ["device", "compile", "transfer", "run", "difference"]


@pytest.mark.gpu
def test_compare_devices_on_cpu_and_gpu_agrees(rng):
    x = rng.random((3000, 30), np.float32)
    comparison = jk.compare_devices(lambda x: jk.GramOperator(jk.kernels.RBF(), x).sum(1), x)
    assert [t.device.platform for t in comparison.timings] == ["cpu", "gpu"]
    assert comparison.agree


def test_compare_devices_with_untraceable_function_and_constants_succeeds():
    def compute_sum(x, axis):
        return {"sum": np.asarray(x).sum(axis), "non_finite": jnp.array([np.nan, np.inf])}

    comparison = jk.compare_devices(compute_sum, np.ones((2, 3)), 1, devices=jax.devices("cpu") * 2)
    assert comparison.agree
    np.testing.assert_array_equal(comparison.result["sum"], [3, 3])


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (np.array([[0.1, 1e9], [0.2, 1e9]]), np.float32),
        (np.array([[0.1, 1e9], [0.2, 1e9 + 1]]), np.float64),
        (np.float64(1e-60), np.float64),
        (np.array([1, 2]), np.int32),
        (np.array([1, 2**40]), np.int64),
        (np.ma.masked_equal([0.1, -9], -9), np.float32),
    ],
)
def test_compare_devices_casts_to_32_bits_only_if_accurate(x, dtype):
    actual = jk.compare_devices(lambda x: x, x).result
    assert actual.dtype == dtype
    expected = x.filled(np.nan) if np.ma.is_masked(x) else x
    np.testing.assert_array_equal(actual, expected.astype(dtype))


@pytest.mark.parametrize("second", [1.01, np.nan])
def test_compare_devices_with_different_results_warns(second):
    values = itertools.chain([1.0], itertools.repeat(second))
    with pytest.warns(RuntimeWarning, match="DISAGREE"):
        comparison = jk.compare_devices(
            lambda x: x * next(values), np.ones(2), devices=jax.devices("cpu") * 2
        )
    assert not comparison.agree
