"""The first stage of two-stage recognition: estimating the tilt of a patch, and rectifying it.

A tilt is a complex number. Its modulus is the logarithm of the foreshortening factor, and its
argument is twice the angle of the foreshortened axis. In this form, tilts can be averaged, and are
rotated by a multiplication.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.imaging.filters import apply_gaussian_filter
from jaxkern.imaging.resizing import round_up_image_side
from jaxkern.support.compilation import jit
from jaxkern.support.padding import pad_with_zeros, round_up_to_bucket
from jaxkern.support.pickling import register_pickling
from jaxkern.trees import Forest
from jaxkern.vision.keypoints.detection import FRAME_CELL_SIZE, Scene, Selection

# In detection cells.
_POOLING_SIGMA = 3.0
_CLUSTERING_STEPS = 20


@register_pickling
class ViewpointClassifier(eqx.Module):
    """A forest that predicts the viewpoint class of a patch."""

    forest: Forest
    class_tilts: np.ndarray
    """The tilt of each class, in the axes of the patch."""
    gain: np.float64
    """Corrects the shrinkage toward zero of a tilt that is averaged over uncertain classes."""

    def estimate_tilts(self, scene: Scene) -> np.ndarray:
        """Return the tilt at each blob, in the axes of the image.

        The estimate from one patch is noisy, so it is averaged over the neighboring blobs of the
        same octave, which are mostly coplanar.
        """
        patches, frames = scene.extract_patches()
        probabilities = np.asarray(self.forest.predict_proba(patches))
        rotations = np.exp(2j * np.arctan2(frames[:, 1, 0], frames[:, 0, 0]))
        tilts = (probabilities * self.class_tilts[self.forest.classes]).sum(1) * rotations
        blobs, octaves = scene.blobs, scene.blobs.levels // 2
        cells = [(a / FRAME_CELL_SIZE / 2.0**octaves).astype(np.int32) for a in (blobs.y, blobs.x)]
        sides = [round_up_image_side(side) for side in scene.shape]
        grid_shape = min(sides).bit_length(), *(side // FRAME_CELL_SIZE + 1 for side in sides)
        values = np.array([tilts.real, tilts.imag, np.ones(len(tilts))], np.float32).T
        size = round_up_to_bucket(len(tilts))
        arrays = (pad_with_zeros(np.asarray(array), size) for array in (octaves, *cells, values))
        real, imaginary, weights = np.asarray(_pool_neighbors(grid_shape, *arrays))[: len(tilts)].T
        return self.gain * (real + 1j * imaginary) / weights

    def extract_rectified_patches(
        self, scene: Scene, selection: Selection
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the selected blobs' patches warped to a frontal view, and their classes."""
        warps = _build_tilt_matrices(self.estimate_tilts(scene)[selection])
        patches, frames = scene.select_blobs(selection).extract_patches(warps)
        return patches, find_nearest_tilts(self.class_tilts, -compute_tilts(frames))


def compute_tilts(matrices: np.ndarray) -> np.ndarray:
    """Return the tilts that (..., 2, 2) matrices invert, in the axes of their domain."""
    (a, b), (c, d) = np.moveaxis(matrices, (-2, -1), (0, 1))
    skew = ((a * a + c * c - b * b - d * d) / 2 + 1j * (a * b + c * d)) / (a * d - b * c)
    return np.arcsinh(abs(skew)) * np.exp(1j * np.angle(skew))


def cluster_tilts(tilts: np.ndarray, count: int) -> np.ndarray:
    """Return `count` k-means centers, initialized at zero and on a circle around it."""
    centers = np.r_[0, np.exp(2j * np.pi * np.arange(count - 1) / (count - 1))] * abs(tilts).mean()
    for _ in range(_CLUSTERING_STEPS):
        is_member = find_nearest_tilts(centers, tilts) == np.arange(count)[:, None]
        centers = (is_member * tilts).sum(1) / np.maximum(is_member.sum(1), 1)
    return centers


def find_nearest_tilts(centers: np.ndarray, tilts: np.ndarray) -> np.ndarray:
    """Return the index of the nearest center for each tilt."""
    return abs(tilts[:, None] - centers).argmin(1)


def _build_tilt_matrices(tilts: np.ndarray) -> np.ndarray:
    """Return the (n, 2, 2) symmetric matrices with determinant 1 that apply the tilts."""
    mean, skew = np.cosh(abs(tilts) / 2), np.sinh(abs(tilts) / 2) * np.exp(1j * np.angle(tilts))
    return np.array([[mean - skew.real, -skew.imag], [-skew.imag, mean + skew.real]], np.float32).T


@jit(static_argnames="shape")
def _pool_neighbors(
    shape: tuple[int, ...], octaves: jax.Array, y: jax.Array, x: jax.Array, values: jax.Array
) -> jax.Array:
    """Return Gaussian-weighted sums of `values` over the neighbors on each octave's cell grid."""
    sums = jnp.zeros((values.shape[1], *shape), values.dtype).at[:, octaves, y, x].add(values.T)
    smoothed = jax.vmap(jax.vmap(lambda grid: apply_gaussian_filter(grid, _POOLING_SIGMA)))(sums)
    return smoothed[:, octaves, y, x].T
