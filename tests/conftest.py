import contextlib
import gc
import os
import re
import tempfile
import threading

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest
from hypothesis import settings

from jaxkern.linalg import block_access
from jaxkern.solvers.qp import tuning
from jaxkern.support import devices, memory_maps
from jaxkern.support.compilation.function import PREFETCH_THREAD_NAME

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    """Give this run, its workers and their subprocesses a temporary executable cache."""
    if not hasattr(config, "workerinput"):
        directory = tempfile.TemporaryDirectory(prefix="jaxkern-cache-", ignore_cleanup_errors=True)
        os.environ["JAXKERN_CACHE_DIR"] = directory.name
        config.add_cleanup(directory.cleanup)


def pytest_collection_modifyitems(config, items):
    """Deselect the slow CPU cases, unless --all is passed."""
    if config.getoption("all"):
        return
    selected, deselected = [], []
    for item in items:
        is_slow = item.get_closest_marker("slow") and not item.get_closest_marker("gpu")
        (deselected if is_slow else selected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


@pytest.fixture(autouse=True)
def device(request):
    """Tests marked `gpu` run on the GPU, and all others on the CPU."""
    platform = "gpu" if request.node.get_closest_marker("gpu") else "cpu"
    if platform == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    selected_device = jax.devices(platform)[0]
    with jax.default_device(selected_device):
        yield selected_device


@pytest.fixture(
    params=[
        pytest.param("xla", id="cpu"),
        pytest.param("auto", id="cpu-host"),
        pytest.param("xla", id="gpu-xla", marks=pytest.mark.gpu),
        pytest.param("wgmma", id="gpu-wgmma", marks=pytest.mark.gpu),
        pytest.param("mma", id="gpu-mma", marks=pytest.mark.gpu),
    ]
)
def backend(request, use_matrix_instruction):
    """Each implementation of the Gram operations."""
    if request.param in ("xla", "auto"):
        return request.param
    use_matrix_instruction(request.param)
    return "fused"


@pytest.fixture
def override_profiles():
    """Returns a function that replaces fields of every device profile until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **fields: stack.enter_context(devices.override_device_profiles(**fields))


@pytest.fixture
def use_matrix_instruction(device, override_profiles):
    """Returns a function that selects the fused backend's instruction. Hopper supports both."""

    def set_instruction(instruction):
        if devices.get_device_profile(device).matrix_instruction not in (instruction, "wgmma"):
            pytest.skip(f"needs a GPU with {instruction}")
        override_profiles(matrix_instruction=instruction)

    return set_instruction


@pytest.fixture
def small_tiles(override_profiles):
    """Makes a few hundred points span several tiles and several host-side chunks."""
    override_profiles(tile_entries=96**2, work_per_chunk=3e6)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    """Runs the test on each platform."""
    return request.param


@pytest.fixture(params=["host", pytest.param("compiled", marks=pytest.mark.slow)])
def small_blocks(request, device, monkeypatch, override_profiles):
    """Makes a few hundred points need many working sets, shrinking and the cache."""
    if request.param == "compiled":
        override_profiles(is_host_driven=False)
    elif device.platform != "cpu":
        pytest.skip("the host solver runs only on a CPU")
    monkeypatch.setattr(block_access.BlockAccessor, "is_compute_bound", True)
    for name, block in [("cpu", 32), ("default", 128)]:
        shapes = (tuning.QPShapes(block, 48, 8),) * 2
        small = tuning.QP_TUNING.values[name]._replace(
            max_single_block_variables=0, max_dense_rows=0, single_problem=shapes, batched=shapes
        )
        monkeypatch.setitem(tuning.QP_TUNING.values, name, small)
    small = tuning.HOST_TUNING._replace(
        max_small_problem_variables=0,
        single_block_sizes=(),
        working_set_size=32,
        max_stored_rows=0,
        min_cached_cost=0,
    )
    monkeypatch.setattr(tuning, "HOST_TUNING", small)


def disable_optimizations():
    """Speeds up tests of interfaces, which compile many executables for tiny inputs."""
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=0"
    jax.config.update("jax_disable_most_optimizations", True)
    # This process must not read the flags, which are for the subprocesses of a test.
    jax.devices()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", flags)
        yield
    jax.config.update("jax_disable_most_optimizations", False)
    # Later tests must run the optimized executables.
    jax.clear_caches()


quick_compiler = pytest.fixture(disable_optimizations, name="quick_compiler")
quick_module = pytest.fixture(disable_optimizations, name="quick_module", scope="module")


@pytest.fixture
def compilations():
    """The names of the executables that XLA compiles, or loads from disk, during the test."""
    for thread in threading.enumerate():
        if thread.name == PREFETCH_THREAD_NAME:
            thread.join()
    # Near the limit on memory maps the package clears JAX's caches, which a test must not see.
    if memory_maps.count_maps() > 40_000:
        jax.clear_caches()
        gc.collect()
    names = []

    def record_event(event, _seconds, **details):
        if event in (memory_maps.COMPILATION_EVENT, memory_maps.LOAD_EVENT):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture
def stated_precision(tmp_path_factory):
    """Fails if the test compiles a float32 product that a GPU would compute in TF32."""
    directory = tmp_path_factory.mktemp("ir")
    jax.config.update("jax_dump_ir_to", str(directory))
    yield
    jax.config.update("jax_dump_ir_to", "")
    product = re.compile(r"stablehlo\.(?:dot_general|convolution)(?!.*(?:HIGHEST|algorithm)).*f32>")
    matches = {path.name: product.findall(path.read_text()) for path in directory.iterdir()}
    assert {name: lines for name, lines in matches.items() if lines} == {}


@pytest.fixture
def rng():
    return np.random.default_rng(0)
