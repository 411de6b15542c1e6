import os
import queue
import threading
import time

import jax
import joblib
import pytest

from jaxkern.support import threads


@pytest.fixture
def eight_cores(monkeypatch, mock_cgroups):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    mock_cgroups(2, {})


@pytest.mark.parametrize(
    ("version", "contents", "expected"),
    [
        (2, {"cpu.max": "max 100000", "job/cpu.max": "250000 100000"}, 3),
        (2, {"job/step/cpu.max": "max 100000"}, 8),
        (1, {"job/cpu.cfs_quota_us": 50000, "job/cpu.cfs_period_us": 100000}, 1),
        (1, {"job/cpu.cfs_quota_us": -1, "job/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_count_cores_applies_cpu_quota(version, contents, expected, eight_cores, mock_cgroups):
    mock_cgroups(version, contents)
    assert threads.count_cores() == expected


@pytest.mark.parametrize(
    ("limit", "expected"), [("3", 3), ("2,1", 2), ("64", 8), ("0", 8), ("", 8)]
)
def test_count_cores_applies_openmp_limit(limit, expected, eight_cores, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert threads.count_cores() == expected


def test_count_cores_applies_joblib_limit(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert threads.count_cores() == 1


@pytest.mark.parametrize(
    "create_context",
    [
        jax.enable_x64,
        jax.disable_jit,
        lambda: jax.debug_nans(True),
        lambda: jax.default_matmul_precision("bfloat16"),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.transfer_guard("log"),
    ],
)
def test_map_in_threads_propagates_jax_configuration_contexts(create_context):
    default_values = jax.config.values
    with create_context():
        expected = jax.config.values
        assert expected != default_values
        assert threads.map_in_threads(lambda _: jax.config.values, range(2), 2) == [expected] * 2


def test_map_in_threads_error_in_another_thread_stops_remaining_items():
    caller, started, barrier = threading.get_ident(), [], threading.Barrier(2, timeout=10)
    has_failed = threading.Event()

    def process_item(item):
        started.append(item)
        if item < 2:
            barrier.wait()
        if threading.get_ident() != caller:
            has_failed.set()
            raise ValueError("failed")
        has_failed.wait(10)
        time.sleep(0.01)

    with pytest.raises(ValueError, match="failed"):
        threads.map_in_threads(process_item, range(1000), 2)
    assert len(started) < 1000


@pytest.mark.parametrize("fails_in_caller", [False, True])
def test_map_in_threads_first_error_cancels_running_item(fails_in_caller):
    caller, cancellation, was_cancelled = threading.get_ident(), threading.Event(), queue.Queue()
    barrier = threading.Barrier(2, timeout=10)

    def process_item(_):
        barrier.wait()
        if (threading.get_ident() == caller) == fails_in_caller:
            raise ValueError("failed")
        was_cancelled.put(cancellation.wait(10))
        raise RuntimeError("cancelled")

    with pytest.raises(ValueError, match="failed"):
        threads.map_in_threads(process_item, range(2), 2, cancellation)
    assert was_cancelled.get(timeout=20)


def test_map_in_threads_nested_calls_keep_order():
    def multiply_range(factor):
        return threads.map_in_threads(lambda item: factor * item, range(50), 4)

    expected = [[factor * item for item in range(50)] for factor in range(3)]
    assert threads.map_in_threads(multiply_range, range(3), 4) == expected
