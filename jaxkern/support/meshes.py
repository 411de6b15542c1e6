"""Selecting the mesh of devices and processes that a computation runs on."""

import contextlib
import contextvars
import pickle
from collections.abc import Iterator
from typing import Any, TypeGuard, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxkern.support.typing import PyTree

Item = TypeVar("Item")
MeshType = TypeVar("MeshType", Mesh, AbstractMesh)

_ACTIVE_MESH: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)


@contextlib.contextmanager
def use_mesh(mesh: Mesh | None) -> Iterator[None]:
    """Run the Gram operators, models, estimators and forests of a `with` block on a mesh.

    An explicit `mesh` argument, or the mesh of a sharded input, takes precedence.

    Parameters
    ----------
    mesh : jax.sharding.Mesh or None
        The devices to use, with axes of any shape and type. None cancels an outer `use_mesh`.

    Raises
    ------
    TypeError
        If `mesh` is neither a mesh nor None.
    """
    token = _ACTIVE_MESH.set(resolve_mesh(None, mesh) if mesh is not None else None)
    try:
        yield
    finally:
        _ACTIVE_MESH.reset(token)


def resolve_mesh(
    tree: PyTree = None, requested_mesh: Mesh | AbstractMesh | None = None
) -> Mesh | None:
    """Return the first of `requested_mesh`, the mesh of an array in `tree` and the active mesh.

    The result has automatic axes, and is abstract if `requested_mesh` is. It is None for a single
    device, and inside `jax.shard_map`.
    """
    if requested_mesh is not None and not isinstance(requested_mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {requested_mesh!r}.")
    mesh: Any = requested_mesh
    for leaf in jax.tree.leaves(tree):
        if mesh is None and is_multi_device(leaf):
            mesh = getattr(leaf.sharding, "mesh", None)
    mesh = _ACTIVE_MESH.get() if mesh is None else mesh
    if mesh is None or mesh.size == 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    return convert_to_auto_axes(mesh)


def convert_to_auto_axes(mesh: MeshType) -> MeshType:
    """Return `mesh` with automatic axes, which keep shardings out of array types."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def has_named_sharding(array: object) -> bool:
    """Return whether `array` is a concrete JAX array on a mesh, which may have only one device."""
    return _is_concrete(array) and isinstance(array.sharding, jax.NamedSharding)


def is_multi_device(array: object) -> TypeGuard[jax.Array]:
    """Return whether `array` is a concrete JAX array on more than one device."""
    return _is_concrete(array) and array.sharding.num_devices > 1


def gather_from_processes(items: list[Item], mesh: Mesh) -> list[Item]:
    """Return the `items` of all processes, concatenated in process order. All must call this."""
    if not mesh.is_multi_process:
        return items
    payload = np.frombuffer(pickle.dumps(items), np.uint8)
    with jax.enable_x64(True):
        max_length = multihost_utils.process_allgather(np.int64(len(payload))).max()
    payloads = multihost_utils.process_allgather(np.pad(payload, (0, max_length - len(payload))))
    return [item for payload in payloads for item in pickle.loads(payload.tobytes())]


def _is_concrete(array: object) -> TypeGuard[jax.Array]:
    return isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
