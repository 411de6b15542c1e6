"""Computations on a mesh of CPU devices, in one process and in two."""

import inspect
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jaxkern as jk
from jaxkern.support.api_boundary import convert_explicit_axes

pytestmark = pytest.mark.usefixtures("quick_module")


@pytest.mark.parametrize(
    ("device_count", "process_count", "checks"),
    [
        (4, 1, "operator precision_and_preparation chunked_product explicit_axes"),
        (4, 1, "sharded_input estimators block_accessor"),
        (1, 2, "operator"),
        pytest.param(1, 2, "sharded_input estimators", marks=pytest.mark.slow),
    ],
)
def test_mesh_results_match_single_device(device_count, process_count, checks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # A proxy would intercept the loopback connection.
    environment = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tests.distributed_worker",
                *map(str, (device_count, process_count, process_index, address)),
                *checks.split(),
            ],
            cwd=Path(__file__).parents[1],
            env=environment | {"JAX_PLATFORMS": "cpu"},
        )
        for process_index in range(process_count)
    ]
    try:
        assert [process.wait(400) for process in processes] == [0] * process_count
    finally:
        for process in processes:
            process.kill()


def converts_explicit_axes(function):
    wrapper_code = convert_explicit_axes(lambda: None).__wrapped__.__code__
    wrapper = inspect.unwrap(function, stop=lambda f: f.__code__ is wrapper_code)
    return wrapper.__code__ is wrapper_code


@pytest.mark.parametrize("namespace", [jk, jk.models, jk.solvers], ids=lambda m: m.__name__)
def test_public_functions_with_array_arguments_convert_explicit_axes(namespace):
    # fit_nystroem only calls a decorated function, and the others take no data set.
    exempt = {"fit_nystroem", "trial_count", "huber", "log_cosh", "smoothed_absolute"}
    exempt |= {"compare_devices", "load", "save", "use_mesh"}
    functions = {name: getattr(namespace, name) for name in set(namespace.__all__) - exempt}
    assert not [
        name
        for name, function in functions.items()
        if inspect.isfunction(function) and not converts_explicit_axes(function)
    ]
