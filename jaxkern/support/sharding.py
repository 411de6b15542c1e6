"""The two array layouts on a mesh, and transfers between them. JAX performs all communication."""

import enum
import functools
from collections.abc import Callable, Hashable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.interpreters import pxla
from jax.sharding import AbstractMesh, Mesh

from jaxkern.support.devices import get_device, get_device_profile
from jaxkern.support.meshes import is_multi_device, resolve_mesh
from jaxkern.support.tracers import is_top_level
from jaxkern.support.typing import Array, ArrayLike, Tree

# The function is private, so it is called only in the versions that it has been tested with.
_HAS_BATCHED_DEVICE_PUT = jax.__version_info__ < (0, 13)


class Layout(enum.Enum):
    """The placement of an array on a mesh."""

    ROW_SHARDED = enum.auto()
    """The first axis is split equally over all axes of the mesh."""
    REPLICATED = enum.auto()
    """Each device has a full copy."""


ROW_SHARDED, REPLICATED = Layout.ROW_SHARDED, Layout.REPLICATED


def create_sharding(mesh: Mesh | AbstractMesh, layout: Layout) -> jax.NamedSharding:
    """Return the JAX sharding for `layout` on `mesh`."""
    return jax.NamedSharding(mesh, jax.P(mesh.axis_names) if layout is ROW_SHARDED else jax.P())


def get_mesh_axis_names() -> tuple[Hashable, ...]:
    """Return the axis names that collectives take inside `map_shards`."""
    return jax.sharding.get_abstract_mesh().axis_names


def replicate_array(array: Tree) -> Tree:
    """Return a multi-device array replicated, so any process can read it. Others are unchanged."""
    mesh = resolve_mesh(array) if is_multi_device(array) else None
    return array if mesh is None else jax.device_put(array, create_sharding(mesh, REPLICATED))


def transfer_to_device(array: np.ndarray, device: jax.Device | None = None) -> jax.Array:
    """Return `jax.device_put(array, device, may_alias=True)`. Do not modify `array` afterwards.

    For a CPU this skips JAX's dispatch, which takes eight times as long as the transfer.
    """
    target = device or get_device(None)
    if (
        _HAS_BATCHED_DEVICE_PUT
        and get_device_profile(target).uses_host_memory
        and is_top_level()
        and jax.sharding.get_abstract_mesh().empty
        and array.dtype == jax.dtypes.canonicalize_dtype(array.dtype)
    ):
        aval, sharding = jax.core.ShapedArray(array.shape, array.dtype), _get_sharding(target)
        return pxla.batched_device_put(aval, sharding, [array], [target], device is not None)
    return jax.device_put(array, device, may_alias=True)


def fetch_to_host(array: ArrayLike) -> np.ndarray:
    """Return `array` in NumPy. If other processes have shards of it, all must call this."""
    is_addressable = getattr(array, "is_fully_addressable", True)
    return np.asarray(array if is_addressable else replicate_array(array))


def fetch_tree_to_host(tree: Tree) -> Tree:
    """Return `jax.device_get(tree)`, at a fraction of its overhead for each leaf."""
    leaves, structure = jax.tree.flatten(tree)
    for leaf in leaves:
        if isinstance(leaf, jax.Array):
            leaf.copy_to_host_async()
    return jax.tree.unflatten(
        structure, [np.asarray(a) if hasattr(a, "__array__") else a for a in leaves]
    )


def map_shards(
    function: Callable[..., Tree], mesh: Mesh, in_layouts: tuple[Layout, ...], out_layout: Layout
) -> Callable[..., Tree]:
    """Return `function` under `jax.shard_map`, with one layout for each argument and the result."""
    in_specs = tuple(create_sharding(mesh, layout).spec for layout in in_layouts)
    out_specs = create_sharding(mesh, out_layout).spec
    # The fused GPU kernel does not support the varying-axis check.
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return lambda *args: mapped(*map(constrain_sharding, args, [mesh] * len(args), in_layouts))


def constrain_sharding(tree: Tree, mesh: Mesh | AbstractMesh, layout: Layout) -> Tree:
    """Return the traced arrays of `tree` in `layout`."""
    constrain = jax.sharding.reshard if mesh.explicit_axes else lax.with_sharding_constraint
    return jax.tree.map(lambda array: constrain(array, create_sharding(mesh, layout)), tree)


def pad_to_equal_shards(tree: Tree, mesh: Mesh, mode: Literal["edge", "constant"] = "edge") -> Tree:
    """Pad the first axis of each array in `tree` to a multiple of the device count."""

    def pad_array(array: jax.Array) -> jax.Array:
        extra = -len(array) % mesh.size
        return jnp.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1), mode) if extra else array

    return jax.tree.map(pad_array, tree)


def gather_sharded_rows(shards: Tree, indices: jax.Array) -> Tree:
    """Return the rows at the global `indices`, replicated. Call this inside `map_shards`."""

    def gather_rows(shard: jax.Array) -> jax.Array:
        local_indices = indices - lax.axis_index(get_mesh_axis_names()) * len(shard)
        rows = shard.at[local_indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return lax.psum(rows, get_mesh_axis_names())

    return jax.tree.map(gather_rows, shards)


def take_sharded_rows(array: jax.Array, indices: Array | slice) -> jax.Array:
    """Return a few rows of a concrete multi-device array, replicated on its mesh."""
    mesh = resolve_mesh(array)
    assert mesh is not None
    array = jax.device_put(array, create_sharding(mesh, ROW_SHARDED))
    gather = map_shards(gather_sharded_rows, mesh, (ROW_SHARDED, REPLICATED), REPLICATED)
    return jax.jit(gather)(array, indices)


@functools.cache
def _get_sharding(device: jax.Device) -> jax.sharding.Sharding:
    return jax.device_put(np.zeros(0, np.float32), device).sharding
