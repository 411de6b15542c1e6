"""Processing the leading axis of arrays in tiles of one size, so that one tile shape compiles."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support import threads
from jaxkern.support.devices import DeviceProfile, TuningTable, get_operand_profile
from jaxkern.support.indexing import concatenate_rows
from jaxkern.support.memory import allocate_uninitialized
from jaxkern.support.padding import ceil_divide, pad_with_zeros
from jaxkern.support.typing import PyTree, Tree

TILE_ROWS = TuningTable(cpu=(64, 512, 2048), default=(1024, 2**14, 2**18))
"""The tile sizes of `map_row_tiles`, in increasing order."""

_ALIGNMENT = 32


@dataclasses.dataclass(frozen=True)
class TiledAxis:
    """An axis divided into tiles of equal size.

    The last tile is shifted back to overlap its predecessor, so no array is padded.
    """

    length: int
    tile_size: int

    @classmethod
    def create_balanced(cls, length: int, max_tile_size: int) -> "TiledAxis":
        """Return the axis with the fewest tiles that `max_tile_size` allows, and little overlap."""
        size = _get_balanced_tile_size(length, max_tile_size)
        if size > _ALIGNMENT:
            # Rows whose stride is a large power of two compete for the same cache lines.
            size += -size % _ALIGNMENT or (size % 512 == 0 and size < 4096) * _ALIGNMENT
        return cls(length, min(length, size))

    @property
    def tile_count(self) -> int:
        """The number of tiles."""
        return ceil_divide(self.length, self.tile_size)

    def get_start(self, tile_index: jax.Array) -> jax.Array:
        """Return the first index of a tile."""
        return jnp.minimum(tile_index * self.tile_size, self.length - self.tile_size)

    def get_indices(self, tile_index: jax.Array) -> jax.Array:
        """Return all indices of a tile."""
        return self.get_start(tile_index) + jnp.arange(self.tile_size, dtype=jnp.int32)

    def get_non_overlap_mask(self, tile_index: jax.Array) -> jax.Array:
        """Return which indices of a tile belong to no earlier tile."""
        return self.get_indices(tile_index) >= tile_index * self.tile_size

    def take_tile(self, tree: Tree, tile_index: jax.Array) -> Tree:
        """Return one tile of each array in `tree`."""
        start = self.get_start(tile_index)
        return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, self.tile_size), tree)

    def put_tile(self, tree: Tree, tiles: Tree, tile_index: jax.Array) -> Tree:
        """Return `tree` with one tile of each array replaced by the matching leaf of `tiles`."""
        start = self.get_start(tile_index)
        return jax.tree.map(
            lambda array, tile: lax.dynamic_update_slice_in_dim(array, tile, start, 0), tree, tiles
        )

    def stack_tiles(self, tree: Tree) -> Tree:
        """Return each array of `tree` with shape `(tile_count, tile_size, ...)`."""

        def stack_array(array: jax.Array) -> jax.Array:
            head = array[: (self.tile_count - 1) * self.tile_size]
            tiles = jnp.concatenate([head, array[-self.tile_size :]])
            return tiles.reshape(self.tile_count, self.tile_size, *array.shape[1:])

        return jax.tree.map(stack_array, tree)

    def unstack_tiles(self, tree: Tree) -> Tree:
        """Invert `stack_tiles`, taking each row from the first tile that contains it."""

        def unstack_array(tiles: jax.Array) -> jax.Array:
            head_length = (self.tile_count - 1) * self.tile_size
            head = tiles[:-1].reshape(head_length, *tiles.shape[2:])
            return jnp.concatenate([head, tiles[-1, head_length - self.length :]])

        return jax.tree.map(unstack_array, tree)


def vmap_in_batches(
    function: Callable[[PyTree], Tree], points: PyTree, max_batch_size: int
) -> Tree:
    """Return `jax.vmap(function)(points)`. Unlike `lax.map`, this compiles `function` only once."""
    length = len(jax.tree.leaves(points)[0])
    if length <= max_batch_size:
        return jax.vmap(function)(points)
    axis = TiledAxis(length, _get_balanced_tile_size(length, max_batch_size))
    profile = get_operand_profile(points)
    point_type = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), points)
    buffers = jax.tree.map(
        lambda a: allocate_uninitialized((length, *a.shape), a.dtype, profile),
        jax.eval_shape(function, point_type),
    )

    def write_batch(results: Tree, tile_index: jax.Array) -> tuple[Tree, None]:
        batch = jax.checkpoint(jax.vmap(function))(axis.take_tile(points, tile_index))
        return axis.put_tile(results, batch, tile_index), None

    return lax.scan(write_batch, buffers, jnp.arange(axis.tile_count, dtype=jnp.int32))[0]


def map_row_tiles(
    function: Callable[..., PyTree], profile: DeviceProfile, *arrays: PyTree
) -> PyTree:
    """Return `function(*arrays)` in NumPy, for a compiled function that treats rows independently.

    The concrete `arrays` are split into tiles of a size in `TILE_ROWS`, so a new row count compiles
    nothing. The last tile is padded with zeros. Worker threads share the tiles.
    """
    arrays, sizes = jax.device_get(arrays), TILE_ROWS[profile]
    row_count, worker_count = len(jax.tree.leaves(arrays)[0]), threads.get_worker_count(profile)
    size = next((size for size in sizes if size * worker_count >= row_count), sizes[-1])

    def process_tile(start: int) -> PyTree:
        tile = jax.tree.map(lambda array: pad_with_zeros(array[start : start + size], size), arrays)
        return jax.tree.map(lambda array: np.asarray(array)[: row_count - start], function(*tile))

    starts = range(0, max(row_count, 1), size)
    return concatenate_rows(threads.map_in_threads(process_tile, starts, worker_count))


def _get_balanced_tile_size(length: int, max_tile_size: int) -> int:
    return ceil_divide(length, ceil_divide(length, max(max_tile_size, 1)))
