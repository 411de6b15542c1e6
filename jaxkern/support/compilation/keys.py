"""The disk key of a program: a hash of its signature and of everything else that it depends on.

Values are described by their pickles. A pickle refers to code by name, which identifies it only
if the key also has the version of that code. Any other code, such as a user's kernel, is refused.
"""

import functools
import hashlib
import io
import itertools
import os
import pickle
import platform
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jaxlib
import ml_dtypes
import numpy as np
from jax.extend.backend import get_compile_options

from jaxkern.support.compilation import source

_LIBRARIES = (eqx, jax, jaxlib, ml_dtypes, np)
_STANDARD_MODULES = ("builtins", "collections", "copyreg", "functools")
_VERSIONED_PACKAGES = {source.PACKAGE, *_STANDARD_MODULES, *(m.__name__ for m in _LIBRARIES)}
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "MOSAIC_", "NVIDIA_TF32_OVERRIDE")
_ACCELERATOR_DISTRIBUTIONS = ("jax", "libtpu", "nvidia")
_DEVICE_ATTRIBUTES = ("platform", "device_kind", "id", "compute_capability", "core_count")
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU ", "Features", "isa")
# All of JAX's other options are in the key, including those that a later version adds.
_IGNORED_OPTIONS = {
    "jax_compilation_cache_dir",
    "jax_default_device",
    "jax_explain_cache_misses",
    "jax_log_compiles",
    "jax_logging_level",
    "jax_no_tracing",
    "jax_platforms",
}


class _EmptyModule(eqx.Module):
    pass


@functools.cache
def _get_equinox_sentinel() -> object:
    """Return the marker in the pytree structure of each module, which Equinox tests with `is`."""
    structure: Any = jax.tree.structure(_EmptyModule())
    _, static_data = structure.node_data()
    return static_data[0]


class _StrictPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is _get_equinox_sentinel():
            return _get_equinox_sentinel, ()
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        _check_versioned((value if is_code else type(value)).__module__ or "", value)
        if type(value) is object:
            raise pickle.PicklingError("A plain object has only an identity.")
        return NotImplemented


def pickle_strictly(value: object) -> bytes:
    """Return a pickle of `value` that does not depend on which of its parts are the same object.

    Raises
    ------
    pickle.PicklingError
        If `value` cannot be pickled, or refers to code whose version is not in the key.
    """
    file = io.BytesIO()
    pickler = _StrictPickler(file)
    pickler.fast = True
    try:
        pickler.dump(value)
    except Exception as error:
        raise pickle.PicklingError(str(error)) from error
    return file.getvalue()


def identify_function(function: Callable) -> tuple[str, str, int]:
    """Return the location of a function in the source. Raise PicklingError for a closure."""
    # Unlike `__qualname__` and `__module__`, a decorator does not copy these to its wrapper.
    if not isinstance(function, types.FunctionType) or "<" in function.__code__.co_qualname:
        raise pickle.PicklingError(f"{function!r} is not a named function of a module.")
    module_name = function.__globals__.get("__name__", "")
    _check_versioned(module_name, function)
    return module_name, function.__code__.co_qualname, function.__code__.co_firstlineno


def compute_key(description: bytes, device: jax.Device) -> str | None:
    """Return the key of the program with this pickled signature, or None if it has no valid key."""
    if (source_hash := source.snapshot.get_hash()) is None:
        return None
    options = {k: v for k, v in jax.config.values.items() if k not in _IGNORED_OPTIONS}
    environment = (
        source_hash,
        [sys.version, *(library.__version__ for library in _LIBRARIES)],
        sorted(options.items()),
        sorted(item for item in os.environ.items() if item[0].startswith(_COMPILER_VARIABLES)),
        # XLA parses its flags once, so these can differ from the current XLA_FLAGS.
        get_compile_options(1, 1).SerializeAsString(),
        _describe_device(device),
        _describe_cpu(),
        # XLA divides a CPU kernel into one task for each core.
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    )
    try:
        return hashlib.sha256(pickle_strictly((description, environment))).hexdigest()
    except pickle.PicklingError:
        return None


def _check_versioned(module_name: str, value: object) -> None:
    if module_name.partition(".")[0] not in _VERSIONED_PACKAGES:
        raise pickle.PicklingError(f"A {type(value).__name__} is defined in {module_name!r}.")


@functools.cache
def _describe_device(device: jax.Device) -> list[str]:
    """Return the model of `device`, and the versions of its driver, plugin and libraries."""
    # These directory names have the versions, and are faster to read than the metadata.
    names = (path.name for path in Path(jaxlib.__file__).parents[1].glob("*.dist-info"))
    return [
        *(str(getattr(device, name, None)) for name in _DEVICE_ATTRIBUTES),
        device.client.platform_version,
        *sorted(name for name in names if name.startswith(_ACCELERATOR_DISTRIBUTIONS)),
    ]


@functools.cache
def _describe_cpu() -> list[str]:
    """Return the model and features of the CPU, or the host name if the system lists none."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            first_core = itertools.takewhile(str.strip, file)
            fields = [line for line in first_core if line.startswith(_CPU_FIELDS)]
    except OSError:
        fields = []
    return [sys.platform, platform.machine(), *(fields or [platform.node()])]
