"""Conversion of a model to and from a JSON description and a list of arrays.

JSON primitives represent themselves. Any other value is a pair of a tag and its contents.
"""

import collections
import sys
from typing import Any

import jax
import numpy as np

from jaxkern.storage import migration, registry
from jaxkern.storage.archive import ArchiveContents, Description
from jaxkern.storage.registry import Fields
from jaxkern.support import sharding

_PRIMITIVE_TYPES = type(None), bool, int, float, str
_SEQUENCE_TYPES = {"list": list, "tuple": tuple}
_DEFAULT_FACTORIES = {cls.__name__: cls for cls in (bool, int, float, str, list, tuple, dict)}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def encode_model(model: object) -> tuple[Description, list[np.ndarray]]:
    """Return the description and the arrays of `model`, or raise ValueError."""
    arrays: list[np.ndarray] = []
    # The reference to each array prevents its id from being reused.
    indices_by_id: dict[int, tuple[int, object]] = {}

    def store_array(array: np.ndarray, location: str) -> int:
        if id(array) not in indices_by_id:
            if getattr(array.dtype, "kind", "V") == "V":
                raise ValueError(f"Cannot save {location}: dtype={array.dtype} is not supported.")
            indices_by_id[id(array)] = len(arrays), array
            arrays.append(sharding.fetch_to_host(array))
        return indices_by_id[id(array)][0]

    def encode_value(value: Any, location: str) -> Description:
        if type(value) in _PRIMITIVE_TYPES:
            return value
        if tag := _get_array_tag(value):
            return tag, store_array(value, location)
        tag, fields = _serialize_object(value, location)
        return tag, {
            name: encode_value(item, f"{location}.{name}") for name, item in fields.items()
        }

    return encode_value(model, "model"), arrays


def decode_value(description: Description, contents: ArchiveContents) -> object:
    """Return the value that `description` represents, migrated to the current version."""
    if not isinstance(description, list | tuple):
        return description
    tag, payload = description
    if isinstance(payload, dict):
        fields = {name: decode_value(item, contents) for name, item in payload.items()}
        return _deserialize_object(tag, fields, contents.version)
    array = contents.read_array(payload)
    if tag == "jax array":
        with jax.enable_x64(True):
            return jax.device_put(array, may_alias=True)
    return array[()] if tag == "scalar" else array


def _get_array_tag(value: object) -> str | None:
    if isinstance(value, jax.core.Tracer):
        raise ValueError("A model cannot be saved under a JAX transform. Return it first.")
    if isinstance(value, jax.Array):
        return "jax array"
    if isinstance(value, np.generic):
        return "scalar"
    is_array = isinstance(value, np.ndarray) and _is_base_array(value)
    return "array" if is_array and np.asarray(value).dtype.kind not in "OT" else None


def _is_base_array(array: np.ndarray) -> bool:
    """Return False for subclasses of ndarray that add state or behavior."""
    return type(array) in (np.ndarray, np.memmap) or type(array).__module__.startswith("jax.")


def _serialize_object(value: Any, location: str) -> tuple[str, Fields]:
    # No sparse matrix or pandas object can exist unless its package has been imported.
    sparse, pandas = map(sys.modules.get, ("scipy.sparse", "pandas"))
    if type(value) in _SEQUENCE_TYPES.values():
        return type(value).__name__, {str(index): item for index, item in enumerate(value)}
    if isinstance(value, range):
        return "range", {"bounds": (value.start, value.stop, value.step)}
    if isinstance(value, dict):
        return "dict", _serialize_dict(value, location)
    if np.ma.isMaskedArray(value):
        mask = np.ma.getmaskarray(value)
        return "masked array", {"data": value.data, "mask": mask, "fill_value": value.fill_value}
    if isinstance(value, np.ndarray) and _is_base_array(value):
        fields: Fields = {"items": value.ravel().tolist(), "shape": value.shape}
        return "objects", fields | ({"dtype": value.dtype} if value.dtype.kind == "T" else {})
    if pandas and isinstance(value, pandas.Series | pandas.Index):
        from jaxkern.storage.pandas_objects import serialize_pandas

        return "pandas", serialize_pandas(value, location)
    if isinstance(value, np.dtype):
        name = "T" if value.kind == "T" else value.str
        if np.dtype(name) != value:
            raise ValueError(f"Cannot save {location}: dtype={value} is not supported.")
        return "dtype", {"name": name}
    if isinstance(value, np.random.RandomState):
        return "random state", {"state": value.get_state(legacy=False)}
    if sparse and sparse.issparse(value):
        csr, is_array = value.tocsr(), isinstance(value, sparse.sparray)
        fields = {"arrays": (csr.data, csr.indices, csr.indptr), "shape": csr.shape}
        return "sparse", fields | {"is_array": is_array, "format": value.format}
    if tag := registry.find_tag(value):
        return "function", {"name": tag}
    if tag := registry.find_tag(type(value)):
        fields = registry.get_fields(value)
        try:
            registry.validate_fields(tag, fields)
        except ValueError as error:
            raise ValueError(f"Cannot save {location}: {error}") from error
        return tag, fields
    name = getattr(value, "__qualname__", type(value).__qualname__)
    category = "function" if callable(value) else "object"
    raise ValueError(
        f"Cannot save {location}, which is the {category} {name}. "
        "A model file contains no code, and only jaxkern's own classes. Use pickle for this model."
    )


def _deserialize_object(tag: str, fields: Fields, version: int) -> object:
    match tag:
        case "list" | "tuple":
            return _SEQUENCE_TYPES[tag](fields.values())
        case "range":
            return range(*fields["bounds"])
        case "dict":
            return _deserialize_dict(fields)
        case "masked array":
            fill_value = fields.get("fill_value")
            return np.ma.MaskedArray(fields["data"], fields["mask"], fill_value=fill_value)
        case "objects":
            objects = np.fromiter(fields["items"], object).reshape(fields["shape"])
            return objects.astype(fields.get("dtype", object), copy=False)
        case "pandas":
            from jaxkern.storage.pandas_objects import deserialize_pandas

            return deserialize_pandas(fields)
        case "as is" if version == 1:
            return fields["value"]
        case "dtype":
            return np.dtype(fields["name"])
        case "random state":
            generator = np.random.RandomState(_BIT_GENERATORS[fields["state"]["bit_generator"]]())
            generator.set_state(fields["state"])
            return generator
        case "sparse":
            from scipy import sparse

            cls = sparse.csr_array if fields["is_array"] else sparse.csr_matrix
            return cls(fields["arrays"], fields["shape"]).asformat(fields.get("format", "csr"))
        case "function":
            return registry.resolve_tag(migration.migrate_tag(fields["name"], version))
    tag = migration.migrate_tag(tag, version)
    return registry.create_object(tag, migration.migrate_fields(tag, fields, version))


def _serialize_dict(value: dict[object, object], location: str) -> Fields:
    fields: Fields = {"keys": list(value), "values": list(value.values())}
    if type(value) is dict:
        return fields
    if type(value) is collections.defaultdict:
        factory = value.default_factory
        if factory is None or factory in _DEFAULT_FACTORIES.values():
            return fields | {"factory": factory and factory.__name__}
    if tag := registry.find_tag(type(value)):
        return fields | {"type": tag}
    raise ValueError(
        f"Cannot save {location}, a {type(value).__qualname__}, without loss. "
        "Convert it with dict(), or use pickle."
    )


def _deserialize_dict(fields: Fields) -> dict[object, object]:
    items = dict(zip(fields["keys"], fields["values"], strict=True))
    if "factory" in fields:
        factory = fields["factory"] and _DEFAULT_FACTORIES[fields["factory"]]
        return collections.defaultdict(factory, items)
    cls = registry.resolve_tag(fields["type"]) if "type" in fields else dict
    if not issubclass(cls, dict):
        raise ValueError(f"expected a dictionary type, got {cls}.")
    result: dict[object, object] = cls()
    result.update(items)
    return result
