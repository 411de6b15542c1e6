"""Pickles that survive refactoring, and a loader for the pickles of format version 1.

A pickle names a registered class or function by its tag, and records the format version with the
fields. The only jaxkern module paths in it are those of the functions marked by a comment.
"""

import bz2
import functools
import gzip
import importlib
import inspect
import io
import lzma
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxkern.storage import migration, registry
from jaxkern.storage.migration import FORMAT_VERSION
from jaxkern.storage.registry import Fields
from jaxkern.support import pickling
from jaxkern.support.callables import Function

_VERSION_KEY = "__jaxkern_version__"
_PUBLIC_MODULES = "", ".kernels", ".models", ".solvers", ".trees", ".vision"
# The formats of `joblib.dump(compress=...)`, by their leading bytes.
_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x78": zlib.decompress,
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
    b"\x5d\x00": lzma.decompress,
}


class _DeferredCall:
    """Is unpickled as `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object):
        self.reduction = function, arguments

    def __reduce__(self) -> pickling.Reduction:
        return self.reduction


def reduce_object(instance: object, protocol: int) -> pickling.Reduction:
    """Implement `__reduce_ex__` for the classes that `register_pickling` decorates."""
    tag = registry.find_tag(type(instance))
    if tag is None:
        reduction: list[Any] = list(object.__reduce_ex__(instance, protocol))
        # A subclass with its own `__setstate__` must receive exactly the state that it returned.
        has_default_setter = inspect.getattr_static(instance, "__setstate__") is pickling.set_state
        if has_default_setter and len(reduction) > 2 and isinstance(reduction[2], dict):
            reduction[2] = _create_state(reduction[2])
        return tuple(reduction)
    state = _create_state(registry.get_fields(instance))
    if isinstance(instance, tuple | Function):
        return restore_object, (tag, state)
    # Setting the state in a second step allows reference cycles.
    return allocate_object, (tag,), state


def _create_state(fields: Fields) -> Fields:
    state = {name: _replace_function_by_tag(value) for name, value in fields.items()}
    return state | {_VERSION_KEY: FORMAT_VERSION}


def _replace_function_by_tag(value: object) -> object:
    if not callable(value):
        return value
    if type(value) is jax.tree_util.Partial and not value.keywords:
        function = _replace_function_by_tag(value.func)
        is_tagged = function is not value.func
        return _DeferredCall(jax.tree_util.Partial, function, *value.args) if is_tagged else value
    tag = registry.find_tag(value)
    return _DeferredCall(registry.resolve_tag, tag) if tag else value


# Pickles refer to this function by its module and name.
def allocate_object(tag: str) -> object:
    """Return an instance without fields, which `set_state` then assigns."""
    return object.__new__(registry.resolve_tag(tag))


# Pickles refer to this function by its module and name.
def restore_object(tag: str, state: Fields) -> object:
    """Return an instance of a class that needs its fields at construction."""
    return registry.create_object(tag, _migrate_state(tag, state))


def set_state(instance: object, state: Fields) -> None:
    """Implement `__setstate__`. A user's subclass is migrated like its registered base class."""
    cls: type = type(instance)
    base_tag = next(filter(None, map(registry.find_tag, cls.__mro__)), "")
    vars(instance).update(registry.get_defaults(cls) | _migrate_state(base_tag, state))


def _migrate_state(tag: str, state: Fields) -> Fields:
    fields = dict(state)
    version = fields.pop(_VERSION_KEY, 1)
    return migration.migrate_fields(tag, fields, version)


pickling.state_handlers.reduce_object = reduce_object
pickling.state_handlers.set_state = set_state


def load_pickle(path: Path) -> object:
    """Load a file written by `pickle.dump` or `joblib.dump`, in any format version."""
    # joblib's unpickler reads plain pickles too. It is imported here to keep start-up fast.
    from joblib.numpy_pickle import NumpyUnpickler

    class MigratingUnpickler(NumpyUnpickler):
        def find_class(self, module_name: str, name: str) -> object:
            return _find_global(module_name, name, super().find_class)

    # joblib 1.5 added this required parameter.
    has_byte_order = "ensure_native_byte_order" in inspect.signature(NumpyUnpickler).parameters
    options = {"ensure_native_byte_order": True} if has_byte_order else {}
    data = path.read_bytes()
    try:
        for signature, decompress in _DECOMPRESSORS.items():
            if data.startswith(signature):
                data = decompress(data)
                break
        return MigratingUnpickler(str(path), io.BytesIO(data), **options).load()
    except Exception as error:  # Unpickling runs arbitrary code, which can raise anything.
        raise ValueError(f"Cannot load {path} as a pickle: {error!r}") from error


def _find_global(module_name: str, name: str, find_default: Callable[[str, str], Any]) -> object:
    """Return the current equivalent of a class or function that a pickle names."""
    for tag, entry in migration.get_version_1_table().items():
        if entry.location == f"{module_name}:{name}":
            return _create_tuple_adapter(tag) if entry.positions else registry.resolve_tag(tag)
    if module_name.startswith("jax.") and name == "_reconstruct_array":
        return functools.partial(pickling.restore_array, find_default(module_name, name))
    if (module_name, name) in (("copy_reg", "_reconstructor"), ("copyreg", "_reconstructor")):
        return functools.partial(_reconstruct_object, find_default(module_name, name))
    try:
        return find_default(module_name, name)
    except (ImportError, AttributeError):
        if module_name.partition(".")[0] != "jaxkern":
            raise
    # Public names never change, although the modules that define them do.
    for suffix in _PUBLIC_MODULES:
        if name in (module := importlib.import_module(f"jaxkern{suffix}")).__all__:
            return getattr(module, name)
    raise pickle.UnpicklingError(f"{module_name}.{name} is internal to another jaxkern release.")


class _TupleAdapter:
    """Replaces a named tuple class of version 1, whose pickles hold the fields by position."""

    tag: str

    def __new__(cls, *values: object) -> Any:
        names = migration.get_version_1_table()[cls.tag].positions
        return restore_object(cls.tag, dict(zip(names, values, strict=True)))


def _create_tuple_adapter(tag: str) -> type:
    return type(tag, (_TupleAdapter,), {"tag": tag})


def _reconstruct_object(
    reconstruct: Callable[..., object], cls: type, base: type, state: Any
) -> object:
    """Replace `copyreg._reconstructor`, by which protocols 0 and 1 bypass `cls.__new__`."""
    return cls(*state) if issubclass(cls, _TupleAdapter) else reconstruct(cls, base, state)
