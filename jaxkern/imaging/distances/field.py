"""The intermediate result of a distance transform."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support.typing import Array

_MAX_FUSED_CANDIDATES = 3


class DistanceField(NamedTuple):
    """A non-negative distance at each pixel, and optionally the flat index of its feature."""

    values: jax.Array
    nearest_indices: jax.Array | None

    def map_arrays(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        """Apply the same shift, slice or reshape to both arrays."""
        return jax.tree.map(function, self)

    def add_cost(self, cost: Array) -> Self:
        """Add `cost` to the values, with broadcasting."""
        return self._replace(values=self.values + cost)


def select_minimum(*fields: DistanceField) -> DistanceField:
    """Return the minimum at each pixel. Ties select the largest nearest index."""
    values = functools.reduce(_compute_minimum, (field.values for field in fields))
    # XLA does not vectorize a loop with more candidates if it is fused with its consumers.
    values = lax.optimization_barrier(values) if len(fields) > _MAX_FUSED_CANDIDATES else values
    if fields[0].nearest_indices is None:
        return DistanceField(values, None)
    bound = values
    if values.dtype.kind == "f" and len(fields) > 2:
        # The second loop may round its sums differently from the first.
        bound = values * (1 + 2 * jnp.finfo(values.dtype).eps)
    ties = (jnp.where(a <= bound, indices, -1) for a, indices in fields if indices is not None)
    return DistanceField(values, lax.optimization_barrier(functools.reduce(jnp.maximum, ties)))


def _compute_minimum(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return the minimum of non-negative values. Comparing floats as integers skips NaN checks."""
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return jnp.minimum(a, b)
    bits = (lax.bitcast_convert_type(array, f"int{8 * a.dtype.itemsize}") for array in (a, b))
    return lax.bitcast_convert_type(jnp.minimum(*bits), a.dtype)


def get_infinity_sentinel(dtype: np.dtype) -> Any:
    """Return the value that represents infinity. For integers, twice this value still fits."""
    return dtype.type(np.inf if dtype.kind == "f" else np.iinfo(dtype).max // 2)


def select_narrowest_dtype(max_value: float, fallback: np.dtype) -> np.dtype:
    """Return uint8 or uint16 if `max_value` is below its infinity sentinel, or else `fallback`."""
    dtypes = [np.dtype(dtype) for dtype in (np.uint8, np.uint16)]
    return next((dtype for dtype in dtypes if max_value < get_infinity_sentinel(dtype)), fallback)
