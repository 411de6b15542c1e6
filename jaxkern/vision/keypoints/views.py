"""Random affine views of the model image, with the true keypoint of each detected blob.

The detector runs on every view, so the classifiers learn its actual errors in position, scale and
orientation. A view is downscaled by at most half an octave, because the coarser pyramid levels
cover all smaller scales.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging.blobs import Blobs
from jaxkern.imaging.resizing import pad_image
from jaxkern.imaging.scale_space import compute_level_sigma, interpolate_bilinear
from jaxkern.support.compilation import jit
from jaxkern.support.padding import pad_with_zeros, round_up_to_bucket
from jaxkern.support.typing import Array
from jaxkern.vision.keypoints.detection import FRAME_CELL_SIZE, Scene, detect_image_blobs

_VIEW_SIZE = 384
_MAX_STRETCH = 4.0
# The model is repeated with this period, relative to its size, so that a small one fills a view.
_TILING_PERIOD = 1.25
_MAX_NOISE = 0.03
_MAX_LOG_GAMMA = 0.4
# The maximum distance between a blob and its keypoint: in the blob's sigmas, and in levels.
_DISTANCE_TOLERANCE, _LEVEL_TOLERANCE = 1.5, 0.8


class View(NamedTuple):
    """A rendered view of the model image."""

    scene: Scene
    to_model: np.ndarray
    """The 2 x 2 matrix from offsets in the view to offsets in the model."""
    model_positions: np.ndarray
    """The (2, n_blobs) x and y of the blobs in the model. Infinite for background blobs."""

    def label_blobs(self, keypoints: Blobs) -> np.ndarray:
        """Return the index of each blob's keypoint, or -1 if it has none."""
        levels = np.asarray(self.scene.blobs.levels)
        size = round_up_to_bucket(len(levels))
        blobs = [pad_with_zeros(array, size) for array in (*self.model_positions, levels)]
        labels = _label_blobs(*blobs, np.linalg.inv(self.to_model), keypoints)
        return np.asarray(labels)[: len(levels)]


def render_random_view(model: np.ndarray, seed: int | list[int], tilt: float | None = None) -> View:
    """Render a grayscale model with values in [0, 1]. `tilt` is in degrees, or random if None."""
    rng = np.random.default_rng(seed)
    stretch = _MAX_STRETCH ** rng.random() if tilt is None else 1 / np.cos(np.radians(tilt))
    tilt_axes, rotation = map(_build_rotation, rng.uniform(0, 2 * np.pi, 2))
    to_model = tilt_axes @ np.diag([stretch, 1]) @ rotation * 2 ** rng.uniform(0, 0.5)
    size = np.array(model.shape[::-1], np.float32)
    origin, background_origin = rng.random((2, 2), np.float32) * size * _TILING_PERIOD
    camera = _Camera(
        to_model=to_model.astype(np.float32),
        origin=origin,
        background_origin=background_origin,
        antialiasing_step=(tilt_axes[:, 0] * 0.4 * np.sqrt(stretch**2 - 1)).astype(np.float32),
        gamma=np.float32(np.exp(rng.uniform(-1, 1) * _MAX_LOG_GAMMA)),
        noise_level=np.float32(rng.random() * _MAX_NOISE),
    )
    noise = rng.random((_VIEW_SIZE, _VIEW_SIZE), np.float32)
    image = _render_view(pad_image(model), size, camera, noise)
    scene = Scene.from_detections(image.shape, *detect_image_blobs(image, FRAME_CELL_SIZE))
    *positions, is_inside = camera.map_to_model(size, scene.blobs.x, scene.blobs.y)
    return View(scene, camera.to_model, np.where(is_inside, positions, np.float32(np.inf)))


class _Camera(NamedTuple):
    to_model: np.ndarray
    origin: np.ndarray
    background_origin: np.ndarray
    antialiasing_step: np.ndarray
    """The offset between the 3 samples that a pixel averages, along the foreshortened axis."""
    gamma: np.float32
    noise_level: np.float32

    def map_to_model(self, size: Array, x: Array, y: Array) -> tuple[Array, Array, Array]:
        """Return the model coordinates of view coordinates, and whether they are in the model."""
        u, v = (
            (self.to_model[axis, 0] * x + self.to_model[axis, 1] * y + self.origin[axis])
            % (_TILING_PERIOD * size[axis])
            for axis in (0, 1)
        )
        return u, v, (u <= size[0] - 1) & (v <= size[1] - 1)


def _build_rotation(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


@jit
def _render_view(model: jax.Array, size: jax.Array, camera: _Camera, noise: jax.Array) -> jax.Array:
    y, x = (lax.broadcasted_iota(np.float32, noise.shape, axis) for axis in (0, 1))
    u, v, is_inside = camera.map_to_model(size, x, y)
    # The background is the mirrored model, which has the same texture and no matching keypoints.
    u = jnp.where(is_inside, u, (camera.background_origin[0] - u) % size[0])
    v = jnp.where(is_inside, v, (camera.background_origin[1] + v) % size[1])
    (u, v), (du, dv) = lax.optimization_barrier((u, v)), camera.antialiasing_step
    samples = [
        interpolate_bilinear(model.ravel(), model.shape, u + k * du, v + k * dv) for k in (-1, 0, 1)
    ]
    # Uniform noise on [0, 1] has a variance of 1 / 12.
    return jnp.maximum(sum(samples) / 3, 0) ** camera.gamma + camera.noise_level * 12**0.5 * noise


@jit
def _label_blobs(
    x: jax.Array, y: jax.Array, levels: jax.Array, to_view: jax.Array, keypoints: Blobs
) -> jax.Array:
    dx, dy = x[:, None] - keypoints.x, y[:, None] - keypoints.y
    squares = sum((row[0] * dx + row[1] * dy) ** 2 for row in to_view)
    determinant = to_view[0, 0] * to_view[1, 1] - to_view[0, 1] * to_view[1, 0]
    is_match = abs(levels[:, None] - keypoints.levels - jnp.log2(determinant)) < _LEVEL_TOLERANCE
    is_match &= squares < (_DISTANCE_TOLERANCE * compute_level_sigma(levels)[:, None]) ** 2
    return jnp.where(is_match.any(1), jnp.where(is_match, squares, np.inf).argmin(1), -1)
