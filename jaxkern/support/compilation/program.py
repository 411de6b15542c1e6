"""Loading or compiling the program of a function for one signature."""

import logging
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from jaxkern.support import memory_maps, xla_workarounds
from jaxkern.support.compilation import directory, keys
from jaxkern.support.devices import get_device_profile
from jaxkern.support.typing import PyTree
from jaxkern.support.xla_workarounds import CompilerOptions

_JAX_CACHE_HIT_EVENT = "/jax/compilation_cache/cache_hits"

_logger = logging.getLogger(__name__)
_jax_cache_hit_count = 0


class Executable(NamedTuple):
    """A function of the leaves of the arguments, and the structure of its results."""

    compiled: jax.stages.Compiled | None
    """None if there is nothing to run: the results are static, or only their types are needed."""
    result_tree: PyTreeDef
    result_types: Sequence[jax.ShapeDtypeStruct]


class Request(NamedTuple):
    """Everything that is needed to trace and compile a function for one signature."""

    name: str
    function: Callable[..., PyTree]
    """It takes the leaves of the arguments."""
    argument_types: Sequence[jax.ShapeDtypeStruct]
    donated_indices: Sequence[int]
    keep_unused: bool
    compiler_options: CompilerOptions
    device: jax.Device
    is_abstract: bool
    """Whether only the types of the results are needed."""
    description: bytes
    """The pickled signature, which determines all of the other fields."""


class Program:
    """An executable that is loaded or compiled once, by the first thread that needs it."""

    def __init__(self, request: Request):
        self.executable: Executable | None = None
        self.is_prefetched = False
        self._request = request
        self._lock = threading.Lock()

    def get_executable(self) -> Executable:
        """Return the executable, and wait for it if another thread is creating it."""
        with self._lock:
            if self.executable is None:
                self.executable = _load_or_compile(self._request)
            return self.executable


def _load_or_compile(request: Request) -> Executable:
    # A user who dumps the programs needs them to be compiled.
    path = None if jax.config.values["jax_dump_ir_to"] else directory.open_directory()
    key = path and keys.compute_key(request.description, request.device)
    if not path or not key:
        return _compile_executable(request)
    if payload := directory.read_entry(path, key):
        try:
            return _deserialize_executable(payload, request)
        except Exception as error:
            _logger.info("%s is not loaded: %r", request.name, error)
    hit_count = _jax_cache_hit_count
    executable = _compile_executable(request)
    # An executable from JAX's own persistent cache serializes without its CPU kernels. The key
    # changes if tracing has imported an edited file.
    is_complete = hit_count == _jax_cache_hit_count
    if is_complete and key == keys.compute_key(request.description, request.device):
        try:
            directory.write_entry(path, key, _serialize_executable(executable, request))
        except Exception as error:
            _logger.info("%s is not stored: %r", request.name, error)
    return executable


def _compile_executable(request: Request) -> Executable:
    result_trees = []

    def compute_leaves(*leaves: jax.Array) -> list[jax.Array]:
        results, tree = jax.tree.flatten(request.function(*leaves))
        result_trees.append(tree)
        return results

    compute_leaves.__name__ = compute_leaves.__qualname__ = request.name
    traced = jax.jit(
        compute_leaves, donate_argnums=request.donated_indices, keep_unused=request.keep_unused
    ).trace(*request.argument_types)
    types = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        for aval in traced.jaxpr.out_avals
    ]
    if request.is_abstract or not (types or traced.jaxpr.effects):
        return Executable(None, result_trees[0], types)
    defaults = xla_workarounds.get_compiler_options(
        traced.jaxpr, get_device_profile(request.device)
    )
    compiled = traced.lower().compile({**defaults, **request.compiler_options})
    return Executable(compiled, result_trees[0], types)


def _serialize_executable(executable: Executable, request: Request) -> bytes:
    """Return the payload of an entry. This raises for an executable with a host callback."""
    compiled, tree, types = executable
    if pickle.loads(keys.pickle_strictly(tree)) != tree:
        raise pickle.PicklingError(f"The result structure {tree} changes when it is pickled.")
    if compiled and any(s.device_set != {request.device} for s in compiled.output_shardings):
        raise ValueError(f"The results are not on the device {request.device}.")
    type_fields = [(type_.shape, type_.dtype, type_.weak_type) for type_ in types]
    xla_workarounds.pickle_auto_layout_by_name()
    serialized = compiled and serialize_executable.serialize(compiled)
    return keys.pickle_strictly((serialized, tree, type_fields))


def _deserialize_executable(payload: bytes, request: Request) -> Executable:
    serialized, tree, type_fields = pickle.loads(payload)
    types = [jax.ShapeDtypeStruct(*fields, weak_type=is_weak) for *fields, is_weak in type_fields]
    if serialized is None:
        return Executable(None, tree, types)
    start_time, device = time.perf_counter(), request.device
    placement = {"backend": device.client, "execution_devices": [device]}
    xla_workarounds.initialize_custom_calls(payload)
    compiled = serialize_executable.deserialize_and_load(*serialized, **placement)
    jax.monitoring.record_event_duration_secs(
        memory_maps.LOAD_EVENT, time.perf_counter() - start_time, fun_name=f"jit({request.name})"
    )
    return Executable(compiled, tree, types)


def _count_jax_cache_hit(event: str, **_details: object) -> None:
    global _jax_cache_hit_count
    if event == _JAX_CACHE_HIT_EVENT:
        _jax_cache_hit_count += 1


jax.monitoring.register_event_listener(_count_jax_cache_hit)
