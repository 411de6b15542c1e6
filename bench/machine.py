"""Print a JSON description of the hardware and the installed packages."""

import contextlib
import importlib.metadata
import json
import platform
import re
from pathlib import Path

import jax
import psutil

import jaxkern
from bench.cases import MachineInfo

_PACKAGES = (
    "jax",
    "numpy",
    "scikit-learn",
    "scikit-learn-intelex",
    "pykeops",
    "torch",
    "gpytorch",
    "scikit-image",
    "opencv-python-headless",
    "edt",
    "scipy",
)


def describe_machine() -> MachineInfo:
    """Return the CPU model, the GPU model or None, and the package versions."""
    versions = {"python": platform.python_version(), "jaxkern": jaxkern.__version__}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": f"{model[1] if model else platform.machine()}, {psutil.cpu_count()} threads",
        "gpu": jax.devices()[0].device_kind if jax.default_backend() == "gpu" else None,
        "versions": versions,
    }


if __name__ == "__main__":
    print(json.dumps(describe_machine()))
