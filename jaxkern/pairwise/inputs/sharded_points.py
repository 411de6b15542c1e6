"""Sharding of a data set by rows, so that no device or process has to hold all of it."""

import functools
import itertools

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkern.pairwise.inputs.points import Points, cast_to_points
from jaxkern.support import meshes, sharding
from jaxkern.support.compilation import jit
from jaxkern.support.padding import ceil_divide
from jaxkern.support.sharding import REPLICATED, ROW_SHARDED
from jaxkern.support.tracers import is_eager
from jaxkern.support.typing import Array, PyTree


def shard_points(tree: PyTree, name: str, dtype: np.dtype, mesh: Mesh) -> Points:
    """Return `cast_to_points` in equal shards. The last row is repeated as padding."""
    if not is_eager(tree) or all(map(meshes.is_multi_device, jax.tree.leaves(tree))):
        on_mesh = jax.tree.map(functools.partial(_move_to_mesh, mesh=mesh), tree)
        (points,) = cast_to_points(dtype, **{name: on_mesh})
        is_ready = points.size % mesh.size == 0 and is_eager(points)
        return points if is_ready else _pad_to_mesh(points, mesh)
    tree, shards, errors = jax.device_get(tree), [], []
    size = ceil_divide(len(jax.tree.leaves(tree)[0]), mesh.size)
    try:
        for start, device in zip(itertools.count(0, size), mesh.devices.flat):
            if device in mesh.local_devices:
                shards.append(_create_shard(tree, name, dtype, range(start, start + size), device))
    except ValueError as error:
        errors.append(str(error))
    # All processes must raise together, and must keep the same number of components.
    component_counts = [len(shard.components) for shard in shards]
    reports = meshes.gather_from_processes([*errors, *component_counts], mesh)
    if errors := [report for report in reports if isinstance(report, str)]:
        raise ValueError(errors[0])

    def assemble_array(*arrays: jax.Array) -> jax.Array:
        shape = size * mesh.size, *arrays[0].shape[1:]
        layout = sharding.create_sharding(mesh, ROW_SHARDED)
        return jax.make_array_from_single_device_arrays(shape, layout, list(arrays))

    count = max(report for report in reports if isinstance(report, int))
    return jax.tree.map(assemble_array, *(shard.pad_components(count) for shard in shards))


@jit(static_argnames="mesh")
def take_sharded_rows(tree: PyTree, indices: jax.Array, mesh: Mesh) -> PyTree:
    """Return the rows at `indices` of sharded arrays, padded to equal shards again."""
    if not len(indices):
        return jax.tree.map(lambda array: array[:0], tree)
    layouts = ROW_SHARDED, REPLICATED
    gather = sharding.map_shards(sharding.gather_sharded_rows, mesh, layouts, REPLICATED)
    rows = gather(tree, sharding.pad_to_equal_shards(indices, mesh))
    return sharding.constrain_sharding(rows, mesh, ROW_SHARDED)


def _create_shard(
    tree: PyTree, name: str, dtype: np.dtype, rows: range, device: jax.Device
) -> Points:
    def slice_rows(array: np.ndarray) -> np.ndarray:
        is_in_bounds = rows.stop <= len(array)
        return array[rows.start : rows.stop] if is_in_bounds else array.take(rows, 0, mode="clip")

    shard = {f"{name}[{rows.start}:]": jax.tree.map(slice_rows, tree)}
    with jax.default_device(device):
        return jax.device_put(cast_to_points(dtype, **shard)[0], device)


def _move_to_mesh(array: Array, mesh: Mesh) -> Array:
    """Return a multi-device array on `mesh`. No data moves if it is already sharded by rows."""
    if not meshes.is_multi_device(array):
        return array
    layout = REPLICATED if len(array) % mesh.size else ROW_SHARDED
    return jax.device_put(array, sharding.create_sharding(mesh, layout))


@jit(static_argnames="mesh")
def _pad_to_mesh(points: Points, mesh: Mesh) -> Points:
    padded = sharding.pad_to_equal_shards(points, mesh)
    return sharding.constrain_sharding(padded, mesh, ROW_SHARDED)
