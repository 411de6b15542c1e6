"""The classes and functions that stored data may name, as declared in `schema.toml`."""

import dataclasses
import functools
import importlib
import inspect
import sys
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

from jaxkern.support.callables import Function

Fields = dict[str, Any]
"""The stored state of one object: its field or attribute values by name."""


class SchemaEntry(NamedTuple):
    """The declaration of one tag. `schema.toml` explains the keys."""

    location: str
    fields: Sequence[str] | None = None
    fitted: Sequence[str] = ()
    optional: Sequence[str] = ()


def read_table(file_name: str) -> dict[str, Fields]:
    """Parse a TOML file of this package."""
    return tomllib.loads(resources.files("jaxkern.storage").joinpath(file_name).read_text("utf-8"))


@functools.cache
def get_schema() -> dict[str, SchemaEntry]:
    """Return the declarations by tag."""
    return {tag: SchemaEntry(**entry) for tag, entry in read_table("schema.toml").items()}


# Pickles refer to this function by its module and name.
def resolve_tag(tag: str) -> Any:
    """Import and return the class or function that has `tag`."""
    if tag not in get_schema():
        raise ValueError(f"the tag {tag!r} is unknown to this version of jaxkern.")
    module_name, name = get_schema()[tag].location.split(":")
    return getattr(importlib.import_module(module_name), name)


def find_tag(definition: object) -> str | None:
    """Return the tag of a class or function, or None. Subclasses do not inherit a tag."""
    name = getattr(definition, "__name__", None)
    if not isinstance(name, str):
        return None
    # A module that has not been imported cannot have defined the object.
    for tag, module_name in _index_tags_by_name().get(name, ()):
        if getattr(sys.modules.get(module_name), name, None) is definition:
            return tag
    return None


@functools.cache
def _index_tags_by_name() -> dict[str, list[tuple[str, str]]]:
    index: dict[str, list[tuple[str, str]]] = {}
    for tag, entry in get_schema().items():
        module_name, name = entry.location.split(":")
        index.setdefault(name, []).append((tag, module_name))
    return index


def get_fields(instance: Any) -> Fields:
    """Return the state to store for an instance of a registered class."""
    if isinstance(instance, Function):
        # Its own fields include a PyTreeDef, which has no stable serialization.
        return {"function": instance.unwrap()}
    if hasattr(instance, "_asdict"):
        return instance._asdict()
    if dataclasses.is_dataclass(instance):
        return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    state = instance.__getstate__() or {}
    return {name: value for name, value in state.items() if name != "_sklearn_version"}


@functools.lru_cache(maxsize=256)
def get_defaults(cls: type) -> Fields:
    """Return the defaults of fields or constructor parameters, for data that predates them."""
    if dataclasses.is_dataclass(cls):
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        return {name: value for name, value in defaults.items() if value is not dataclasses.MISSING}
    entry = get_schema().get(find_tag(cls) or "")
    if entry is None or entry.fields is None:
        return {}
    parameters = inspect.signature(cls).parameters.values()
    return {item.name: item.default for item in parameters if item.default is not item.empty}


def validate_fields(tag: str, fields: Fields) -> None:
    """Raise ValueError unless the names in `fields` are those that the schema declares."""
    entry, cls = get_schema()[tag], resolve_tag(tag)
    if entry.fields is None:
        return
    is_fitted = any(name in fields for name in entry.fitted)
    expected = {*entry.fields, *(entry.fitted if is_fitted else ())}
    if missing := expected - fields.keys():
        raise ValueError(f"{tag} lacks the fields {sorted(missing)}.")
    # Users and scikit-learn may set additional attributes on an estimator.
    has_fixed_fields = issubclass(cls, tuple) or dataclasses.is_dataclass(cls)
    if has_fixed_fields and (unexpected := fields.keys() - expected):
        raise ValueError(f"{tag} has the unexpected fields {sorted(unexpected)}.")


def create_object(tag: str, fields: Fields) -> object:
    """Return a validated instance with `fields`, bypassing the conversions in its constructor."""
    cls = resolve_tag(tag)
    fields = get_defaults(cls) | fields
    validate_fields(tag, fields)
    if issubclass(cls, tuple):
        return cls(**fields)
    if cls is Function:
        return Function(fields["function"])
    instance = object.__new__(cls)
    vars(instance).update(fields)
    return instance
