"""Feature channels that describe an image's colors, gradients and contrast."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging import filters
from jaxkern.imaging.filters import apply_gaussian_filter
from jaxkern.imaging.intensity import compute_luma

ORIENTATION_COUNT = 8
_LEVELS_PER_UNIT = 1024
# For images in [0, 1]. Normalization does not amplify gradients and contrasts below these.
_GRADIENT_NOISE_FLOOR = 0.002
_CONTRAST_NOISE_FLOOR = 0.02
_VARIANCE_TOLERANCE = 2e-6
# In cells.
_SURROUND_SIGMA = 1.0


def compute_opponent_colors(image: jax.Array) -> jax.Array:
    """Return luma, red - green and yellow - blue, in shape (3, H, W). Grayscale has zero chroma."""
    luma = compute_luma(image)
    if image.ndim == 2:
        return jnp.stack([luma, 0 * luma, 0 * luma])
    red, green, blue = (image[..., channel] for channel in range(3))
    return jnp.stack([luma, red - green, (red + green) / 2 - blue])


def compute_gradient_channels(image: jax.Array, cell_size: int) -> jax.Array:
    """Return a histogram of oriented gradients for each cell of a grayscale image, channels first.

    The channels are the unsigned orientations and their sum, divided by the local mean of that sum.
    """
    shift = filters.create_shift_function(image, 1, mode="edge")
    dy, dx = shift(1, 0) - shift(-1, 0), shift(0, 1) - shift(0, -1)
    magnitudes = jnp.sqrt(dy**2 + dx**2)
    bins = filters.compute_orientation_bins(dy, dx, ORIENTATION_COUNT)
    magnitudes, bins = lax.optimization_barrier((magnitudes, bins))
    votes = jnp.where(bins == np.arange(ORIENTATION_COUNT)[:, None, None], magnitudes, 0)
    # Smoothing over position and orientation makes the channels robust to small displacements.
    votes = jax.vmap(lambda a: apply_gaussian_filter(a, 0.6))(compute_cell_means(votes, cell_size))
    votes = votes / 2 + (jnp.roll(votes, 1, 0) + jnp.roll(votes, -1, 0)) / 4
    votes = lax.optimization_barrier(votes)
    total = sum(votes[1:], votes[0])
    surround = apply_gaussian_filter(total, _SURROUND_SIGMA) + 2 * _GRADIENT_NOISE_FLOOR
    return jnp.concatenate([votes * 2, total[None] / 2]) / surround


def compute_contrast_channels(image: jax.Array, cell_size: int) -> jax.Array:
    """Return the center-surround contrast and the standard deviation of each grayscale cell."""
    means, mean_squares = compute_cell_means(jnp.stack([image, image**2]), cell_size)
    contrast = means - apply_gaussian_filter(means, 2 * _SURROUND_SIGMA)
    scale = apply_gaussian_filter(abs(contrast), 2 * _SURROUND_SIGMA) + _CONTRAST_NOISE_FLOOR
    # The square root would amplify a flat cell's rounding error enough for trees to split on it.
    variances = jnp.maximum((1 - _VARIANCE_TOLERANCE) * mean_squares - means**2, 0)
    return jnp.stack([contrast / scale, 4 * jnp.sqrt(variances)])


def compute_appearance_channels(image: jax.Array, cell_size: int) -> jax.Array:
    """Return each cell's mean opponent colors, gradient channels and contrast channels."""
    colors = compute_opponent_colors(image)
    means = compute_cell_means(colors, cell_size)
    gradients = compute_gradient_channels(colors[0], cell_size)
    return jnp.concatenate([means, gradients, compute_contrast_channels(colors[0], cell_size)])


def compute_cell_means(planes: jax.Array, cell_size: int) -> jax.Array:
    """Return the means over square cells of the last two axes. Incomplete cells are dropped."""
    for axis in (planes.ndim - 2, planes.ndim - 1):
        stop = planes.shape[axis] // cell_size * cell_size
        parts = [lax.slice_in_dim(planes, i, stop, cell_size, axis) for i in range(cell_size)]
        planes = lax.optimization_barrier(sum(parts[1:], parts[0]) / cell_size)
    return planes


def quantize_channels(planes: jax.Array) -> jax.Array:
    """Convert (channels, H, W) values of order 1 to an int16 map of shape (H, W, channels)."""
    limit = 8 * _LEVELS_PER_UNIT
    levels = jnp.clip(jnp.round(planes * _LEVELS_PER_UNIT), -limit, limit).astype(np.int16)
    return jnp.moveaxis(lax.optimization_barrier(levels), 0, -1)


def compute_orientation_histograms(
    image: jax.Array, grid: tuple[int, int], count: int
) -> jax.Array:
    """Return the (count, *grid) sums of gradient magnitudes, by unsigned orientation and cell."""
    dy, dx = filters.compute_sobel_gradients(image)
    bins = filters.compute_orientation_bins(dy, dx, count)
    votes = jnp.where(bins == np.arange(count)[:, None, None], jnp.hypot(dy, dx), 0)
    rows, columns = (
        np.eye(cell_count, dtype=image.dtype)[np.arange(size) * cell_count // size]
        for cell_count, size in zip(grid, image.shape, strict=True)
    )
    return jnp.einsum("oyx,yr,xc->orc", votes, rows, columns, precision="highest")
