"""Feature maps of images of any size. Padding to size buckets limits recompilation."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import numpy as np

from jaxkern.imaging.resizing import pad_image, round_up_image_side
from jaxkern.support import threads
from jaxkern.support.compilation import jit
from jaxkern.support.devices import TuningTable, get_operand_profile
from jaxkern.support.padding import ceil_divide

FeatureFunction = Callable[[jax.Array, int], jax.Array]
"""Takes an image and a cell size, and returns (rows, columns, n_channels) features of its cells."""

_BATCH_PIXELS = TuningTable(cpu=2**17, default=2**22)


def compute_feature_maps(
    function: FeatureFunction, images: Sequence[np.ndarray], cell_size: int
) -> list[np.ndarray]:
    """Return each image's feature map. Cells that extend past the image see its repeated border."""
    profile, buckets, batches = get_operand_profile(), collections.defaultdict(list), []
    for index, image in enumerate(images):
        # One extra cell of padding makes the feature map independent of the padded size.
        height, width = (round_up_image_side(size + cell_size) for size in image.shape[:2])
        buckets[height, width, image.shape[2:]].append(index)
    for (height, width, _), indices in buckets.items():
        size = _BATCH_PIXELS[profile] // (height * width)
        size = size if 1 < size <= len(indices) else 1
        for start in range(0, len(indices), size):
            batches.append(((height, width), size, indices[start : start + size]))

    def compute_batch(batch: tuple[Sequence[int], int, list[int]]) -> list[tuple[int, np.ndarray]]:
        shape, size, indices = batch
        padded = [pad_image(images[index], shape) for index in indices]
        stack = np.stack(padded + padded[:1] * (size - len(padded)))
        return list(zip(indices, np.asarray(_map_batch(function, stack, cell_size)), strict=False))

    results = threads.map_in_threads(compute_batch, batches, threads.get_worker_count(profile))
    maps, grids = dict(itertools.chain(*results)), (count_cells(a.shape, cell_size) for a in images)
    return [maps[index][:rows, :columns] for index, (rows, columns) in enumerate(grids)]


def count_cells(shape: Sequence[int], cell_size: int) -> tuple[int, int]:
    """Return the numbers of rows and columns of cells that cover an image."""
    return ceil_divide(shape[0], cell_size), ceil_divide(shape[1], cell_size)


def pad_border(
    array: np.ndarray, margins: int | np.ndarray, mode: Literal["edge", "symmetric"] = "edge"
) -> np.ndarray:
    """Pad both ends of the first two axes. `margins` is one width, or one for each axis."""
    widths = [(margin, margin) for margin in np.broadcast_to(margins, 2)]
    return np.pad(array, widths + [(0, 0)] * (array.ndim - 2), mode)


@jit(static_argnames=("function", "cell_size"))
def _map_batch(function: FeatureFunction, images: jax.Array, cell_size: int) -> jax.Array:
    return jax.vmap(lambda image: function(image, cell_size))(images)
