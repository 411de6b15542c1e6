"""Random pixel tests on stacked patches of any dtype, which are quantized to integers first."""

import math
from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.imaging.batching import map_images
from jaxkern.imaging.channels import compute_orientation_histograms
from jaxkern.support.compilation import jit
from jaxkern.support.padding import ceil_divide
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Scalar
from jaxkern.trees.features import pixel_tests
from jaxkern.trees.features.pixel_tests import LEVEL_COUNT, PixelTests
from jaxkern.trees.features.windows import Samples

_GRID_SHAPE, _ORIENTATION_COUNT = (4, 4), 8
_MAX_SAMPLED_PIXELS = 2**20
# A pixel is an outlier if it lies `_OUTLIER_MARGIN` ranges beyond this quantile, at either end.
_OUTLIER_QUANTILE = 1e-3
_OUTLIER_MARGIN = 4


@register_pickling
class PatchTests(PixelTests):
    """Random pixel tests on the levels `round((pixel - low) / step)`."""

    low: Scalar
    step: Scalar
    has_histograms: bool = eqx.field(static=True)
    """Whether a flattened patch ends with its orientation histograms."""

    @classmethod
    def draw_random(
        cls, x: np.ndarray, types: str | Sequence[str], count: int, rng: np.random.Generator
    ) -> Self:
        """Draw `count` tests for the patches `x`. `types` is "all", one name or several names."""
        test_types = pixel_tests.cycle_test_types(types, count)
        if x.ndim not in (3, 4):
            raise ValueError(
                f"With patch_tests={types!r}, x must hold patches, with shape (n, H, W) or "
                f"(n, H, W, channels), got shape {x.shape}."
            )
        if not np.isfinite(x).all():
            raise ValueError(f"With patch_tests={types!r}, x must not contain NaN.")
        signs, operations = pixel_tests.get_test_terms(test_types)
        is_histogram, pixel_count = test_types == "orientations", math.prod(x.shape[1:])
        bin_count = math.prod(_GRID_SHAPE) * _ORIENTATION_COUNT
        indices = rng.integers(np.where(is_histogram, bin_count, pixel_count), size=signs.shape)
        low, span = _estimate_inlier_range(x)
        is_integral = span < LEVEL_COUNT and (x.dtype.kind != "f" or not (x % 1).any())
        return cls(
            shape=x.shape[1:],
            indices=(indices + pixel_count * is_histogram).astype(np.int32),
            signs=signs,
            output_operations=operations,
            low=np.float64(low),
            step=np.float64(1 if is_integral or not span else span / LEVEL_COUNT),
            has_histograms=bool(is_histogram.any()),
        )

    def flatten_samples(self, x: Samples) -> Samples:
        low, step = self.low, self.step
        if isinstance(x, np.ndarray) and x.dtype.itemsize > 4:
            # Subtract the offset before JAX rounds the pixels to float32.
            x, low, step = np.asarray((x - low) / step, np.float32), 0.0, 1.0
        return _quantize_patches(x, low, step, self.has_histograms)


def _estimate_inlier_range(x: np.ndarray) -> tuple[float, float]:
    """Return the minimum and the range of the pixel values, excluding extreme outliers."""
    subsample = x[:: ceil_divide(x.size, _MAX_SAMPLED_PIXELS)].astype(float)
    low, high = np.quantile(subsample, [_OUTLIER_QUANTILE, 1 - _OUTLIER_QUANTILE])
    margin = _OUTLIER_MARGIN * (high - low) or np.inf
    low, high = max(float(x.min()), low - margin), min(float(x.max()), high + margin)
    return low, high - low


@jit(static_argnames="has_histograms")
def _quantize_patches(x: jax.Array, low: Scalar, step: Scalar, has_histograms: bool) -> jax.Array:
    def quantize_patch(patch: jax.Array) -> jax.Array:
        levels = jnp.round((patch.astype(np.float32) - jnp.float32(low)) / jnp.float32(step))
        parts = [jnp.clip(levels, -2 * LEVEL_COUNT, 2 * LEVEL_COUNT - 1).ravel()]
        if has_histograms:
            gray = levels if levels.ndim == 2 else levels.mean(2)
            bins = compute_orientation_histograms(gray, _GRID_SHAPE, _ORIENTATION_COUNT).ravel()
            parts.append(jnp.round(bins / jnp.maximum(bins.max(), 1e-30) * LEVEL_COUNT))
        return jnp.concatenate(parts).astype(np.int16)

    return map_images(quantize_patch, x, x.ndim - 1)
