"""Application of a fitted forest or fern model to new samples, one tile of rows at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.batching import TILE_ROWS, TiledAxis, map_row_tiles
from jaxkern.support.devices import get_operand_profile
from jaxkern.support.padding import pad_columns
from jaxkern.support.tracers import is_eager
from jaxkern.support.typing import Array, ArrayLike, PyTree
from jaxkern.trees.features.tabular import TableReader, round_up_table_width
from jaxkern.trees.features.windows import Samples, Windows
from jaxkern.trees.validation import validate_samples

Module = TypeVar("Module", bound=eqx.Module)
TileFunction = Callable[..., jax.Array]
"""A jitted function of a model with a `reader`, flattened samples, and arrays with one row each."""


def drop_fields(module: Module, *names: str) -> Module:
    """Return `module` with None in the fields `names`, so that they are not passed to `jit`."""
    changes: dict[str, Any] = dict.fromkeys(names)
    return dataclasses.replace(module, **changes)


@convert_explicit_axes
def map_samples(
    function: TileFunction, model: PyTree, dtype: np.dtype, x: ArrayLike | Windows, *extras: PyTree
) -> jax.Array:
    """Validate `x`, and return `function(model, flattened samples, *extras)`.

    `dtype` is that of the model's thresholds. Concrete samples are compared in it, whether or not
    `jax_enable_x64` is set.
    """
    samples = x if isinstance(x, Windows) else validate_samples(x, model.reader.shape)
    if is_eager((model, samples, extras)) or not len(samples):
        return jax.device_put(map_concrete_samples(function, model, dtype, samples, *extras))
    max_rows = TILE_ROWS[get_operand_profile((model, samples))][-1]
    axis = TiledAxis.create_balanced(len(samples), max_rows)
    tiles = axis.stack_tiles((jnp.asarray(model.reader.flatten_samples(samples)), *extras))
    return axis.unstack_tiles(lax.map(lambda tile: function(model, *tile), tiles))


def map_concrete_samples(
    function: TileFunction, model: PyTree, dtype: np.dtype, x: Samples, *extras: PyTree
) -> np.ndarray:
    """Return `map_samples` as a NumPy array, for validated and concrete `x`. It uses all cores."""
    profile, padded_width = get_operand_profile((model, x)), None
    if isinstance(model.reader, TableReader):
        width = round_up_table_width(*model.reader.shape)
        if (width,) != model.reader.shape:
            model, padded_width = dataclasses.replace(model, reader=TableReader((width,))), width

    def map_tile(rows: Array | tuple[Array, Array], *extras: PyTree) -> jax.Array:
        matrix = model.reader.flatten_samples(rows) if maps is None else maps.select_windows(*rows)
        if isinstance(matrix, np.ndarray) and padded_width:
            matrix = pad_columns(matrix, padded_width, dtype)
        elif isinstance(matrix, np.ndarray):
            matrix = matrix.astype(dtype, copy=False)
        return function(device_model, matrix, *extras)

    with jax.enable_x64(jax.config.jax_enable_x64 or dtype == np.float64):
        device_model, maps = jax.device_put(model, may_alias=True), None
        if isinstance(x, Windows):
            # The feature maps go to the device once, and only the window positions are tiled.
            maps = jax.device_put(drop_fields(x, "origins", "row_gaps"), may_alias=True)
        rows = (x.origins, x.row_gaps) if isinstance(x, Windows) else x
        return map_row_tiles(map_tile, profile, rows, *extras)
