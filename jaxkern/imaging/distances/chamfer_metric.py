"""Chamfer distance transforms, by propagation along each direction in steps of doubling length.

A shortest path consists of steps along two adjacent directions of the chamfer mask, in any order.
One propagation along each direction therefore equals the usual two raster scans.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging.distances.field import DistanceField, select_minimum
from jaxkern.support.indexing import IN_BOUNDS

STEP_WEIGHTS: dict[str, dict[tuple[int, ...], int]] = {
    "cityblock": {(1,): 1},
    "chessboard": {(1,): 1, (1, 1): 1, (1, 1, 1): 1},
    "3-4": {(1,): 3, (1, 1): 4, (1, 1, 1): 5},
    "5-7-11": {(1,): 5, (1, 1): 7, (1, 2): 11},
}
"""For each metric, the weight of a step by the sorted magnitudes of its non-zero components."""


def generate_steps(metric: str, ndim: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield one step of each opposite pair in the mask of `metric`, with its weight."""
    for step in itertools.product(range(-2, 3), repeat=ndim):
        magnitudes = tuple(sorted(abs(component) for component in step if component))
        if magnitudes in STEP_WEIGHTS[metric] and step > (0,) * ndim:
            yield step, STEP_WEIGHTS[metric][magnitudes]


def propagate_distances(
    field: DistanceField, step: Sequence[int], weight: float, limit: float
) -> DistanceField:
    """Return min over k of `field[p + k * step] + |k| * weight`, exact where that is <= `limit`."""
    shape, dtype = field.values.shape, field.values.dtype
    max_steps = min((size - 1) // abs(a) for size, a in zip(shape, step, strict=True) if a)
    pass_count = int(min(max_steps, limit / weight + 1e-6)).bit_length()

    def shift_array(count: jax.Array, array: jax.Array) -> jax.Array:
        for axis in np.flatnonzero(step).tolist():
            # A step that the border clips overestimates the distance, which a minimum ignores.
            indices = lax.iota(np.int32, shape[axis]) + count * step[axis]
            indices = jnp.clip(indices, 0, shape[axis] - 1)
            array = array.at[(slice(None),) * axis + (indices,)].get(**IN_BOUNDS)
        return array

    def run_pass(index: jax.Array, field: DistanceField) -> DistanceField:
        count = jnp.left_shift(1, index).astype(np.int32)
        cost = count.astype(dtype) * dtype.type(weight)
        shifted = (field.map_arrays(functools.partial(shift_array, k)) for k in (count, -count))
        return select_minimum(field, *(candidate.add_cost(cost) for candidate in shifted))

    return lax.fori_loop(0, pass_count, run_pass, field)
