"""Blob detection in the scale space of an image, and extraction of the patches around blobs."""

import functools
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxkern.imaging import intensity, patches
from jaxkern.imaging.blobs import Blobs, detect_blobs
from jaxkern.imaging.resizing import pad_image
from jaxkern.imaging.scale_space import ScaleSpace, build_octaves
from jaxkern.support.batching import map_row_tiles
from jaxkern.support.compilation import jit
from jaxkern.support.devices import get_operand_profile
from jaxkern.support.indexing import take_rows

FRAME_CELL_SIZE = 12
"""On each level, a frame has at most one blob per square cell of this side length."""
CANDIDATE_CELL_SIZE = 6
"""The cell size for the model image, whose blobs are the candidate keypoints."""

Selection = np.ndarray | slice
"""Indices, a mask or a slice of blobs."""


class Scene(NamedTuple):
    """The scale space of an image on the device, its blobs on the host, and its (height, width)."""

    space: ScaleSpace
    blobs: Blobs
    shape: tuple[int, ...]

    @classmethod
    def from_image(cls, image: np.ndarray, cell_size: int = FRAME_CELL_SIZE) -> Self:
        """Detect the blobs of one validated image."""
        return cls.from_detections(image.shape[:2], *_detect_in_luma(pad_image(image), cell_size))

    @classmethod
    def from_detections(cls, shape: tuple[int, ...], space: ScaleSpace, blobs: Blobs) -> Self:
        """Return the scene without the empty entries of `blobs` and those in the image padding."""
        blobs = jax.device_get(blobs)
        is_valid = (blobs.strengths > 0) & (blobs.y < shape[0] - 1) & (blobs.x < shape[1] - 1)
        return cls(space, take_rows(blobs, is_valid), shape)

    def select_blobs(self, selection: Selection) -> Self:
        """Return the scene with only the selected blobs."""
        return self._replace(blobs=take_rows(self.blobs, selection))

    def extract_patches(self, warps: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return each blob's patch, and the 2 x 2 matrix from patch offsets to image offsets.

        `warps` are (n_blobs, 2, 2) matrices that deform the sampling grids.
        """
        if warps is None:
            warps = np.broadcast_to(np.eye(2, dtype=np.float32), (len(self.blobs.x), 2, 2))
        extract_tile = functools.partial(_extract_patches, self.space)
        return map_row_tiles(extract_tile, get_operand_profile(self.space), self.blobs, warps)


@jit(static_argnames="cell_size")
def detect_image_blobs(image: jax.Array, cell_size: int) -> tuple[ScaleSpace, Blobs]:
    """Return the scale space of a grayscale image, and its strongest blob in each cell."""
    pyramid = build_octaves(image)
    return ScaleSpace.from_octaves(pyramid), detect_blobs(pyramid, cell_size)


@jit(static_argnames="cell_size")
def _detect_in_luma(image: jax.Array, cell_size: int) -> tuple[ScaleSpace, Blobs]:
    return detect_image_blobs(intensity.compute_normalized_luma(image), cell_size)


@jit
def _extract_patches(space: ScaleSpace, blobs: Blobs, warps: jax.Array) -> tuple[jax.Array, ...]:
    frames = patches.compute_oriented_frames(space, blobs, warps)
    return patches.extract_uint8_patches(space, blobs, frames), frames
