"""The Makefile's choice of interpreter and CUDA extra, with mock executables."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture
def run_make(tmp_path):
    """Returns the commands of `make run`, with only awk and `scripts` on PATH."""
    if not (make := shutil.which("make")):
        pytest.skip("needs make")
    (tmp_path / "awk").symlink_to(shutil.which("awk"))

    def run_dry(scripts, *arguments):
        for name, body in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        command = [make, "--dry-run", "run", f"VENV={tmp_path}/venv", *arguments]
        environment = dict.fromkeys(["PATH", "HOME"], os.fspath(tmp_path))
        return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)

    return run_dry


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (["580.65.06, 9.0"], "plot,cuda"),
        (["595.10, 7.5", "595.10, 12.0"], "plot,cuda"),
        (["575.57.08, 9.0"], "plot,cuda12"),
        (["580.65.06, 7.0"], "plot,cuda12"),
        (["580.65.06, 10.0", "580.65.06, 6.1", "580.65.06, 8.0"], "plot,cuda12"),
        (["520.61.05, 8.0"], "plot"),
        (["535.54, 5.0"], "plot"),
        (["NVIDIA-SMI has failed"], "plot"),
        ([], "plot"),
    ],
)
def test_makefile_selects_extra_supported_by_driver_and_all_gpus(gpus, expected, run_make):
    scripts = {"nvidia-smi": "\n".join(f"echo '{gpu}'" for gpu in gpus)} if gpus else {}
    assert f'".[{expected}]"' in run_make(scripts)
    assert set(expected.split(",")) <= set(PROJECT["optional-dependencies"])


@pytest.mark.parametrize(
    ("scripts", "arguments", "expected"),
    [
        ({"python3": "exit 0", "python3.13": "exit 0"}, [], "python3"),
        ({"python3": "exit 1", "python3.13": "exit 0"}, [], "python3.13"),
        ({"python3": "exit 1"}, [], "python3"),
        ({"python3": "exit 0"}, ["PYTHON=python3.11"], "python3.11"),
    ],
)
def test_makefile_prefers_python_that_supports_fused_backend(
    scripts, arguments, expected, run_make
):
    assert re.findall(r"(\S+) -m venv", run_make(scripts, *arguments)) == [expected]


def test_dependency_lower_bounds_satisfy_oldest_jax():
    requirements = map(Requirement, PROJECT["dependencies"])
    bounds = {item.name: next(iter(item.specifier)).version for item in requirements}
    if importlib.metadata.version("jax") != bounds["jax"]:
        pytest.skip("needs the oldest supported jax")
    for requirement in map(Requirement, importlib.metadata.requires("jax")):
        if requirement.name in bounds:
            assert bounds[requirement.name] in requirement.specifier
