"""Enumeration of the public API, for the reference pages and for tests/test_public_api.py."""

import functools
import inspect
from types import ModuleType

import jaxkern as jk

NAMESPACES = jk, jk.kernels, jk.models, jk.solvers, jk.trees, jk.vision, jk.plot
_PROTOCOL_METHODS = "tree_flatten", "tree_unflatten", "get_params", "set_params"


def get_exports(namespace: ModuleType) -> dict[str, object]:
    """Return the functions and classes that `namespace` exports, in alphabetical order."""
    exports = {name: getattr(namespace, name) for name in sorted(namespace.__all__, key=str.lower)}
    return {name: value for name, value in exports.items() if not inspect.ismodule(value)}


def get_members(cls: object) -> dict[str, object]:
    """Return the public methods and properties of `cls` that jaxkern defines.

    Members that implement an interface are listed only for the exported class that declares it,
    so the kernels do not repeat those of `Kernel`.
    """
    if not inspect.isclass(cls):
        return {}
    is_kernel = jk.kernels.Kernel in cls.__mro__[1:]
    exported_kernels = get_exports(jk.kernels).values()
    bases = [base for base in cls.__mro__[1:] if is_kernel and base in exported_kernels]
    return {
        name: member
        for name in dir(cls)
        if not name.startswith("_") and name not in _PROTOCOL_METHODS
        if not any(hasattr(base, name) for base in bases)
        if _is_defined_in_jaxkern(member := getattr(cls, name, None))
    }


def is_property(member: object) -> bool:
    """Return whether `member` is read as an attribute instead of called."""
    return isinstance(member, property | functools.cached_property)


def _is_defined_in_jaxkern(member: object) -> bool:
    if is_property(member):
        member = member.fget if isinstance(member, property) else member.func
    is_function = callable(member) and not inspect.isclass(member)
    return is_function and (getattr(member, "__module__", None) or "").startswith("jaxkern")
