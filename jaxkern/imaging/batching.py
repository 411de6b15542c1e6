"""Mapping a function of one image over any leading axes, in bounded memory."""

import math
from collections.abc import Callable

import jax

from jaxkern.support.batching import vmap_in_batches
from jaxkern.support.devices import TuningTable, get_operand_profile
from jaxkern.support.typing import PyTree

_PIXELS_PER_BATCH = TuningTable(cpu=2**20, default=2**26)


def map_images(
    function: Callable[..., PyTree], images: PyTree, image_ndim: int, batch_fraction: float = 1
) -> PyTree:
    """Apply `function` to each image, which is the last `image_ndim` axes of the arrays `images`.

    `batch_fraction` scales the batch size, for a function with large temporary arrays.
    """
    shape = jax.tree.leaves(images)[0].shape
    batch_shape, shape = shape[:-image_ndim], shape[-image_ndim:]
    if not batch_shape:
        return function(images)
    pixel_count = int(batch_fraction * _PIXELS_PER_BATCH[get_operand_profile(images)])
    stacked = jax.tree.map(lambda array: array.reshape(math.prod(batch_shape), *shape), images)
    results = vmap_in_batches(function, stacked, max(1, pixel_count // math.prod(shape)))
    return jax.tree.map(lambda array: array.reshape(*batch_shape, *array.shape[1:]), results)
