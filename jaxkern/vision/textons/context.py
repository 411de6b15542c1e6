"""The second stage: a forest on sums of the first stage's outputs over rectangles near a pixel."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import trees
from jaxkern.imaging import channels
from jaxkern.imaging.resizing import resize_image
from jaxkern.support.pickling import register_pickling
from jaxkern.trees.features.pixel_tests import PixelTests
from jaxkern.trees.features.windows import Windows
from jaxkern.vision.feature_maps import compute_feature_maps, count_cells, pad_border
from jaxkern.vision.textons.forest import StageTask, TextonStage

CONTEXT_RADIUS_CELLS = 20
"""The maximum offset of a rectangle's corners from its pixel, in cells."""
_TEST_COUNT = 2**14
_QUANTIZATION_LEVELS = 255


class FirstStageOutput(NamedTuple):
    """The output of the texton stage for one image."""

    probabilities: np.ndarray
    """Shape (height, width, n_classes)."""
    integral_image: np.ndarray
    """Over cells. The channels are class probabilities, path codes, area, colors and gradients."""

    @classmethod
    def from_image(
        cls, stage: TextonStage, image: np.ndarray, colors: np.ndarray, cell_size: int
    ) -> Self:
        """Apply `stage` to a normalized image, whose color map is `colors`."""
        probabilities, area = stage.predict_proba(colors), np.ones(image.shape[:2], np.float32)
        fractions = np.dstack([probabilities, stage.encode_path_codes(colors), area])
        (means,) = compute_feature_maps(_quantize_cell_means, [fractions], cell_size)
        (appearance,) = compute_feature_maps(_compute_appearance_features, [image], cell_size)
        sums = np.dstack([means, appearance]).cumsum(0, np.int32).cumsum(1, np.int32)
        return cls(probabilities, np.pad(sums, [(1, 0), (1, 0), (0, 0)]))


@register_pickling
class ContextStage(eqx.Module):
    """A forest that classifies square cells with a side length of `cell_size` pixels."""

    forest: trees.Forest
    cell_size: int = eqx.field(static=True)

    @classmethod
    def fit(cls, integral_images: Sequence[np.ndarray], task: StageTask, cell_size: int) -> Self:
        """Fit the stage to the sampled pixels of each image's `FirstStageOutput.integral_image`."""
        windows = _extract_windows(integral_images, [pixels // cell_size for pixels in task.pixels])
        rng = np.random.default_rng(task.seed)
        radii = CONTEXT_RADIUS_CELLS * rng.random(_TEST_COUNT) ** 0.75
        offsets: np.ndarray = np.round(radii * rng.uniform(-1, 1, (2, 2, _TEST_COUNT)))
        corners = (CONTEXT_RADIUS_CELLS + offsets).astype(np.int32)
        starts, stops = corners.min(0), corners.max(0) + 1
        channel_indices = rng.integers(windows.window_shape[2], size=_TEST_COUNT)
        tests = PixelTests.from_rectangles(windows.window_shape, starts, stops, channel_indices)
        forest = task.fit_forest(windows, patch_tests=tests, splitter="random", max_features=16)
        return cls(forest, cell_size)

    def predict_proba(self, first_stage: FirstStageOutput) -> np.ndarray:
        """Return (height, width, n_classes) probabilities, interpolated between the cells."""
        height, width, _ = first_stage.probabilities.shape
        windows = _extract_windows([first_stage.integral_image], None)
        probabilities = np.asarray(self.forest.predict_proba(windows), np.float32)
        grid = probabilities.reshape(*count_cells((height, width), self.cell_size), -1)
        return resize_image(grid, self.cell_size)[:height, :width]


def _extract_windows(images: Sequence[np.ndarray], cells: list[np.ndarray] | None) -> Windows:
    # Repeating the border of an integral image makes every sum outside the image zero.
    padded = [pad_border(image, CONTEXT_RADIUS_CELLS) for image in images]
    return Windows.from_maps(padded, (2 * CONTEXT_RADIUS_CELLS + 2,) * 2, cells)


def _quantize_cell_means(fractions: jax.Array, cell_size: int) -> jax.Array:
    means = channels.compute_cell_means(jnp.moveaxis(fractions, -1, 0), cell_size)
    return jnp.moveaxis(jnp.round(means * _QUANTIZATION_LEVELS).astype(np.int16), 0, -1)


def _compute_appearance_features(image: jax.Array, cell_size: int) -> jax.Array:
    return channels.quantize_channels(channels.compute_appearance_channels(image, cell_size) / 4)
