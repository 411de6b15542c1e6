"""The `jit` decorator, and the dispatch of an eager call to the program for its signature."""

import contextlib
import functools
import inspect
import logging
import pickle
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, overload

import jax
import numpy as np

# JAX does not export the settings in the keys of its own caches. The public equivalents of the
# other names would add microseconds to each call.
from jax._src.array import ArrayImpl
from jax._src.config import trace_context, trace_context_names
from jax._src.core import trace_ctx
from jax.extend.backend import register_backend_cache
from jax.tree_util import PyTreeDef, default_registry

from jaxkern.support import devices, meshes
from jaxkern.support.compilation import keys
from jaxkern.support.compilation.program import Program, Request
from jaxkern.support.devices import TuningTable
from jaxkern.support.thread_settings import bind_settings
from jaxkern.support.tracers import is_eager
from jaxkern.support.typing import PyTree, Result
from jaxkern.support.xla_workarounds import CompilerOptions

Names: TypeAlias = str | Sequence[str]
_Options: TypeAlias = CompilerOptions | TuningTable[Any] | None

PREFETCH_THREAD_NAME = "jaxkern-prefetch"

# This bounds the references to users' functions, each of which has its own key.
_MAX_KEYS_PER_FUNCTION = 2048
_PLAIN_JIT_OPTIONS = ("jax_disable_jit", "jax_debug_key_reuse", "jax_enable_pgle")
_SCALAR_TYPES = {bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64}

_logger = logging.getLogger(__name__)


class _Structure(NamedTuple):
    """A call, apart from the leaves of its arguments."""

    tree: PyTreeDef
    """The structure of `(args, kwargs)`, with None for each static argument."""
    static_arguments: tuple[tuple[int, str, str, Hashable], ...]
    """The index, name, type and value of each."""
    is_abstract: bool


class CompiledFunction(Generic[Result]):
    """A function that `jit` has decorated. Like `jax.jit`, it accepts NumPy for any JAX array."""

    def __init__(
        self,
        function: Callable[..., Result],
        static_argnames: Names,
        donate_argnames: Names,
        keep_unused: bool,
        compiler_options: TuningTable[CompilerOptions | None],
    ):
        functools.update_wrapper(self, function)
        self._function = function
        self._static = _find_parameters(function, static_argnames)
        self._donated = _find_parameters(function, donate_argnames)
        self._keep_unused = keep_unused
        self._compiler_options = compiler_options
        create_jit = functools.partial(
            jax.jit,
            function,
            static_argnames=static_argnames,
            donate_argnames=donate_argnames,
            keep_unused=keep_unused,
        )
        self._jitted = create_jit()
        self._jitted_by_profile = TuningTable(
            **{
                name: create_jit(compiler_options=dict(options or {}))
                for name, options in compiler_options.values.items()
            }
        )
        self._has_options = any(compiler_options.values.values())
        self.trace = self._jitted.trace
        self._programs: dict[tuple, Program | None] = {}
        self._lock = threading.Lock()
        register_backend_cache(self, "jaxkern executables")

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> Result:
        program, leaves = self._find_program(args, kwargs)
        if program is not None:
            compiled, result_tree, _ = program.executable or program.get_executable()
            try:
                return result_tree.unflatten(compiled(*leaves) if compiled else ())
            except (TypeError, ValueError):
                # `jax.jit` accepts more, such as a custom layout, or has the standard message.
                pass
        if self._has_options and is_eager((args, kwargs)):
            profile = devices.get_operand_profile((args, kwargs))
            return self._jitted_by_profile[profile](*args, **kwargs)
        return self._jitted(*args, **kwargs)

    def prefetch_program(self, *args: PyTree, **kwargs: PyTree) -> None:
        """Start to load or compile the program for these arguments, in a background thread.

        A `jax.ShapeDtypeStruct` stands for an array, which is committed if it has a sharding.
        A later call waits for the program, and raises any error.
        """
        program, _ = self._find_program(args, kwargs)
        if program is None or program.executable or program.is_prefetched:
            return
        program.is_prefetched, context = True, _get_context()

        def create_executable() -> None:
            # A context from `jax.make_user_context` cannot be copied to another thread.
            if _get_context() == context:
                with contextlib.suppress(Exception):
                    program.get_executable()

        thread = threading.Thread(
            target=bind_settings(create_executable), name=PREFETCH_THREAD_NAME
        )
        # No thread can start while the interpreter shuts down.
        with contextlib.suppress(RuntimeError):
            thread.start()

    def eval_shape(self, *args: PyTree, **kwargs: PyTree) -> Result:
        """Return the result with a `jax.ShapeDtypeStruct` for each array, without compiling."""
        program, _ = self._find_program(args, kwargs, is_abstract=True)
        if program is None:
            return self._jitted.eval_shape(*args, **kwargs)
        _, result_tree, result_types = program.executable or program.get_executable()
        return result_tree.unflatten(result_types)

    def cache_clear(self) -> None:
        """Release the executables. `jax.clear_caches` calls this."""
        with self._lock:
            self._programs = {}

    def __reduce__(self) -> str:
        return self._function.__qualname__

    def _find_program(
        self, args: tuple, kwargs: dict[str, PyTree], is_abstract: bool = False
    ) -> tuple[Program | None, list[PyTree]]:
        """Return the program, or None if the call needs `jax.jit`, and the arguments' leaves."""
        if not trace_ctx.is_top_level() or jax.config.jax_debug_nans or jax.config.jax_debug_infs:
            return None, []
        positional, static_arguments = [*args], []
        for index, name in self._static:
            if name in kwargs:
                value, kwargs = kwargs[name], kwargs | {name: None}
            elif index < len(args):
                value, positional[index] = args[index], None
            else:
                continue
            static_arguments.append((index, name, repr(type(value)), value))
        leaves, tree = default_registry.flatten((positional, kwargs))
        structure = tree, tuple(static_arguments), is_abstract
        try:
            key = structure, trace_context(), *map(_get_leaf_key, leaves)
            return self._programs[key], leaves
        except TypeError:
            return None, []
        except KeyError:
            if meshes.resolve_mesh() is not None:
                return None, []
        with self._lock:
            program = self._programs[key] = self._find_shared_program(
                _Structure(*structure), leaves
            )
            while len(self._programs) > _MAX_KEYS_PER_FUNCTION:
                del self._programs[next(iter(self._programs))]
        return program, leaves

    def _find_shared_program(self, structure: _Structure, leaves: list[PyTree]) -> Program | None:
        """Return the one program for all leaves of these types, whether in NumPy or in JAX."""
        shardings = {sharding for sharding in map(get_committed_sharding, leaves) if sharding}
        if len(shardings) > 1 or not all(map(_is_single_device, shardings)) or _needs_plain_jit():
            return None
        sharding, default_device = next(iter(shardings), None), devices.get_device(None)
        device = min(sharding.device_set) if sharding else default_device
        types = tuple((aval.shape, aval.dtype, aval.weak_type) for aval in map(jax.typeof, leaves))
        # Without x64, a `ShapeDtypeStruct` cannot describe a 64-bit JAX array.
        if any(dtype != jax.dtypes.canonicalize_dtype(dtype, True) for _, dtype, _ in types):
            return None
        # Traced code reads the profile of the default device.
        placement = (device.platform, device.id), bool(sharding), default_device.platform
        signature = structure, _get_context(), types, placement
        if signature in self._programs:
            return self._programs[signature]
        compiler_options = dict(self._compiler_options[devices.get_device_profile(device)] or {})
        options = self._donated, self._keep_unused, compiler_options
        try:
            location = keys.identify_function(self._function)
            description = keys.pickle_strictly((location, options, signature))
        except pickle.PicklingError as error:
            _logger.info("%r is not cached: %s", self._function, error)
            return None
        request = Request(
            name=self._function.__name__,
            function=functools.partial(self._call_with_leaves, structure),
            argument_types=[
                jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=is_weak)
                for shape, dtype, is_weak in types
            ],
            donated_indices=self._find_donated_indices(structure.tree),
            keep_unused=self._keep_unused,
            compiler_options=compiler_options,
            device=device,
            is_abstract=structure.is_abstract,
            description=description,
        )
        program = self._programs[signature] = Program(request)
        return program

    def _call_with_leaves(self, structure: _Structure, *leaves: jax.Array) -> Result:
        args, kwargs = structure.tree.unflatten(leaves)
        for index, name, _, value in structure.static_arguments:
            if name in kwargs:
                kwargs[name] = value
            else:
                args[index] = value
        # The inner `jax.jit` shares its trace with the calls from other jitted functions.
        return self._jitted(*args, **kwargs)

    def _find_donated_indices(self, tree: PyTreeDef) -> list[int]:
        if not self._donated:
            return []
        args, kwargs = tree.unflatten(range(tree.num_leaves))
        positional = dict(enumerate(args))
        return jax.tree.leaves([kwargs.get(name, positional.get(i)) for i, name in self._donated])


def _find_parameters(function: Callable, names: Names) -> list[tuple[int, str]]:
    """Return the index and the name of each of these parameters of `function`."""
    names = [names] if isinstance(names, str) else names
    parameters = list(inspect.signature(function).parameters) if names else []
    return [(parameters.index(name), name) for name in names]


def _get_leaf_key(leaf: Any) -> object:
    """Return a key that determines the type and the device of `leaf`, or raise TypeError."""
    leaf_type = type(leaf)
    if leaf_type is ArrayImpl:
        return leaf.aval, leaf.committed and leaf.sharding
    if leaf_type is np.ndarray:
        return leaf.shape, leaf.dtype
    if leaf_type in _SCALAR_TYPES:
        return leaf_type
    if isinstance(leaf, jax.core.Tracer) or type(jax.typeof(leaf)) is not jax.core.ShapedArray:
        raise TypeError(f"A {leaf_type.__name__} is not a concrete array.")
    return jax.typeof(leaf), get_committed_sharding(leaf)


def get_committed_sharding(leaf: Any) -> jax.sharding.Sharding | None:
    """Return the sharding of `leaf` if it is committed to its devices, and otherwise None."""
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


def _is_single_device(sharding: jax.sharding.Sharding) -> bool:
    if isinstance(sharding, jax.NamedSharding) or sharding.num_devices > 1:
        return False
    device: Any = min(sharding.device_set)
    return sharding.memory_kind == device.default_memory().kind


def _needs_plain_jit() -> bool:
    """Return whether a debugging mode, a mesh context or another process is involved."""
    options = jax.config.values
    return (
        any(map(options.get, _PLAIN_JIT_OPTIONS))
        or not jax.sharding.get_abstract_mesh().empty
        or jax.process_count() > 1
    )


def _get_context() -> tuple[Hashable, ...]:
    """Return the settings that tracing depends on, except the default device."""
    settings = zip(trace_context_names(), trace_context(), strict=True)
    return tuple(value for name, value in settings if name != "jax_default_device")


@overload
def jit(
    function: Callable[..., Result],
    /,
    *,
    static_argnames: Names = (),
    donate_argnames: Names = (),
    keep_unused: bool = False,
    compiler_options: _Options = None,
) -> CompiledFunction[Result]: ...


@overload
def jit(
    *,
    static_argnames: Names = (),
    donate_argnames: Names = (),
    keep_unused: bool = False,
    compiler_options: _Options = None,
) -> Callable[[Callable[..., Result]], CompiledFunction[Result]]: ...


def jit(
    function: Callable | None = None,
    /,
    *,
    static_argnames: Names = (),
    donate_argnames: Names = (),
    keep_unused: bool = False,
    compiler_options: _Options = None,
) -> Callable:
    """Compile `function` as `jax.jit` does, and keep its executables in the disk cache.

    The cache serves eager calls on one device whose arguments refer to no user's code. Every other
    call goes to `jax.jit`. `compiler_options` apply only to eager calls, because before JAX 0.12
    they raise under a transform. A table of them is indexed by the device of the operands.
    """
    table = compiler_options
    options = table if isinstance(table, TuningTable) else TuningTable(default=table)

    def wrap_function(function: Callable) -> CompiledFunction:
        return CompiledFunction(function, static_argnames, donate_argnames, keep_unused, options)

    return wrap_function if function is None else wrap_function(function)
