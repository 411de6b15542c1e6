"""One forest that classifies all parts of an object (Mitsui et al.), and its window scores."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import trees
from jaxkern.imaging import channels
from jaxkern.support.pickling import register_pickling
from jaxkern.trees.features.windows import Windows, count_window_positions
from jaxkern.vision.feature_maps import compute_feature_maps, count_cells

_CELLS_PER_WINDOW = 256
# The side length of a part, relative to that in a partition of the window.
_PART_OVERLAP = 1.3
# Added to every probability, which bounds the penalty for an occluded part.
_PROBABILITY_FLOOR = 0.02


@register_pickling
class PartLayout(NamedTuple):
    """The parts of a window. The first two fields are in pixels, and the others in cells."""

    window_shape: tuple[int, int]
    cell_size: int
    part_shape: tuple[int, int]
    part_corners: tuple[tuple[int, int], ...]

    @classmethod
    def from_grid(cls, window_shape: tuple[int, int], grid: Sequence[int]) -> Self:
        """Return a layout with `grid` = (rows, columns) overlapping parts."""
        cell_size = max(1, round((math.prod(window_shape) / _CELLS_PER_WINDOW) ** 0.5))
        sizes, starts = [], []
        for cell_count, part_count in zip(count_cells(window_shape, cell_size), grid, strict=True):
            sizes.append(min(cell_count, math.ceil(_PART_OVERLAP * cell_count / part_count)))
            offsets = np.linspace(0, cell_count - sizes[-1], part_count)
            starts.append(offsets.round().astype(int).tolist())
        return cls(window_shape, cell_size, (sizes[0], sizes[1]), tuple(itertools.product(*starts)))

    def compute_feature_maps(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the gradient histograms and contrast of each cell of grayscale images."""
        return compute_feature_maps(_compute_cell_features, images, self.cell_size)

    def extract_parts(self, maps: Sequence[np.ndarray]) -> Windows:
        """Return the parts of the windows' feature maps, ordered by window and then by part."""
        corners = [np.transpose(self.part_corners)] * len(maps)
        return Windows.from_maps(maps, self.part_shape, corners)


@register_pickling
class PartModel(eqx.Module):
    """A forest in which class k is part k of the object, and the last class is the background."""

    forest: trees.Forest
    score_offset: np.float64
    """Subtracted from every score, so that the decision threshold is zero."""
    layout: PartLayout = eqx.field(static=True)

    def score_windows(self, maps: Sequence[np.ndarray]) -> np.ndarray:
        """Return the score of each window, from its feature map."""
        log_odds = self._compute_log_odds(self.layout.extract_parts(maps))
        return log_odds.reshape(len(maps), log_odds.shape[1], -1).diagonal(0, 1, 2).mean(1)

    def compute_score_map(self, scene: np.ndarray) -> np.ndarray:
        """Return the score of the window at each cell of a scene's feature map.

        Overlapping windows have parts in common, and each part is classified only once.
        """
        part_shape, corners = self.layout.part_shape, enumerate(self.layout.part_corners)
        window_cells = count_cells(self.layout.window_shape, self.layout.cell_size)
        rows, columns = count_window_positions(scene.shape, window_cells)
        odds = self._compute_log_odds(Windows.from_maps([scene], part_shape))
        odds = odds.reshape(*count_window_positions(scene.shape, part_shape), odds.shape[1])
        return np.mean([odds[y : y + rows, x : x + columns, part] for part, (y, x) in corners], 0)

    def _compute_log_odds(self, parts: Windows) -> np.ndarray:
        """Return the (n_samples, n_parts) log-odds of each part class against the background."""
        logs = np.log(np.asarray(self.forest.predict_proba(parts), np.float32) + _PROBABILITY_FLOOR)
        return logs[:, :-1] - logs[:, -1:] - np.float32(self.score_offset)


def _compute_cell_features(image: jax.Array, cell_size: int) -> jax.Array:
    gradients = channels.compute_gradient_channels(image, cell_size)
    contrast = channels.compute_contrast_channels(image, cell_size)
    return channels.quantize_channels(jnp.concatenate([gradients, contrast]))
