"""Creating pytrees in eager calls, without the overhead of Equinox's constructors."""

import abc
import copy
import dataclasses
from typing import Any, dataclass_transform

import equinox as eqx
import jax

from jaxkern.support.typing import Tree


def replace_fields(module: Tree, **fields: object) -> Tree:
    """Return `dataclasses.replace(module, **fields)`, without converting or validating them."""
    duplicate = copy.copy(module)
    vars(duplicate).update(fields)
    return duplicate


@dataclass_transform(frozen_default=True, field_specifiers=(eqx.field,))
class PytreeDataclass(abc.ABC):  # noqa: B024
    """Each subclass is a frozen dataclass and a pytree, with `equinox.field(static=True)` fields.

    An `equinox.Module` takes about 50 microseconds to construct, and as long again to look up each
    method. This takes about one, but validates nothing, and its bound methods are not pytrees.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        static_names = [field.name for field in fields if field.metadata.get("static")]
        child_names = [field.name for field in fields if field.name not in static_names]
        names = child_names + static_names

        def flatten_node(node: object) -> tuple[list[Any], tuple[Any, ...]]:
            get_value = vars(node).__getitem__
            return list(map(get_value, child_names)), tuple(map(get_value, static_names))

        def unflatten_node(static_values: tuple[Any, ...], children: list[Any]) -> Any:
            node = object.__new__(cls)
            vars(node).update(zip(names, (*children, *static_values), strict=True))
            return node

        # With `register_dataclass`, classes with equal fields can share an entry of jit's cache.
        jax.tree_util.register_pytree_node(cls, flatten_node, unflatten_node)
