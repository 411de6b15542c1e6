"""Process-level effects of the package: forks, memory maps and background threads."""

import gc
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.support import forking, memory_maps
from tests.model_files import compute_output

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

SCRIPT = """
import multiprocessing, os, threading
os.environ["JAX_PLATFORMS"] = "cpu"
import jaxkern as jk

def compute_entry(verbose):
    try:
        return float(jk.gram(jk.kernels.Linear(), [[2.0]], verbose=verbose)[0, 0])
    except RuntimeError as error:
        return str(error)

def run_forked():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(compute_entry, [None]).get(timeout=120)

for verbose in (False, None, True):
    jk.support.progress.create_progress_bar(1, "", verbose).close()
assert multiprocessing.get_start_method(allow_none=True) is None
assert threading.active_count() == 1
assert run_forked() == 4
assert compute_entry(None) == 4
assert "'spawn'" in run_forked()
assert compute_entry(None) == 4
"""


def test_fork_raises_only_after_jax_started_and_progress_bars_have_no_side_effects(quick_compiler):
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("model_files/*.npz")), ids=lambda path: path.stem
)
def test_model_in_forked_process_raises(path, monkeypatch, compilations):
    saved = jk.load(path)
    compilations.clear()
    monkeypatch.setattr(forking, "_is_forked", True)
    with pytest.raises(RuntimeError, match="spawn"):
        compute_output(saved["model"], saved["x"])
    assert not compilations


@pytest.fixture
def install_monitor():
    monitors = []

    def register_monitor(free_count):
        monitors.append(memory_maps.MapMonitor(memory_maps.count_maps() + free_count))
        jax.monitoring.register_event_duration_secs_listener(monitors[-1])
        return monitors[-1]

    yield register_monitor
    jax.monitoring.unregister_event_duration_listener(*monitors)


def test_map_monitor_keeps_map_count_below_limit(install_monitor, compilations):
    jax.clear_caches()
    gc.collect()
    monitor, add_one = install_monitor(free_count=90), jax.jit(lambda x: x + 1)
    for size in range(1, 50):
        assert np.asarray(add_one(np.zeros(size, np.float32))).sum() == size
        assert memory_maps.count_maps() < monitor.limit
    assert len(compilations) == 49


def test_map_monitor_with_foreign_maps_clears_caches_once(install_monitor, monkeypatch):
    releases = []
    monkeypatch.setattr(jax, "clear_caches", lambda: releases.append(True))
    install_monitor(free_count=100)
    for size in range(1, 4):
        jax.jit(lambda x: x + 1)(np.zeros(size))
    assert len(releases) == 1
