"""Refining a homography by aligning the patches around keypoints, which also verifies it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging.patches import create_offset_grid, standardize_rows
from jaxkern.imaging.scale_space import FINEST_SIGMA, ScaleSpace, compute_level_sigma
from jaxkern.support.typing import Array, Scalar
from jaxkern.vision.keypoints.homographies import (
    apply_gauss_newton_step,
    compute_local_scales,
    project_points,
)

_PATCH_SIZE = 10
# The distance between the samples of a patch, in multiples of the blur's sigma.
_SAMPLE_SPACING = 1.25
# The blur of each iteration, relative to the minimum that both images support. Coarse patches
# converge from a larger displacement, and fine patches are more accurate.
_BLUR_SCHEDULE = (4.0, 4.0, 2.8, 2.8, 2.0, 2.0, 1.4, 1.4, 1.4)
_CHANCE_CORRELATION = 0.5


class Template(NamedTuple):
    """The scale space of the model image, and points on it in unit coordinates."""

    space: ScaleSpace
    center: Array
    radius: Scalar
    """The unit point p is at the pixel `center + radius * p`."""
    points: Array


class Alignment(NamedTuple):
    """A refined homography, with each point's terms in the last Gauss-Newton step."""

    homography: Array
    correlations: Array
    """The normalized cross-correlation of each patch pair. NaN for a point outside the frame."""
    hessians: Array
    negative_gradients: Array


def align_homography(
    template: Template, frame: ScaleSpace, frame_size: Array, homography: jax.Array
) -> Alignment:
    """Refine `homography` from coarse to fine. `frame_size` is (width, height)."""

    def run_iteration(homography: jax.Array, blur: jax.Array) -> tuple[jax.Array, Alignment]:
        expected, observed, spacing = _sample_patch_pairs(template, frame, homography, blur)
        x, y = project_points(homography, *template.points.T)
        is_inside = (x > 0) & (x < frame_size[0]) & (y > 0) & (y < frame_size[1])
        is_inside &= jnp.isfinite(spacing)
        correlations = jnp.where(is_inside, (expected * observed).mean((1, 2)), np.nan)
        # Squaring suppresses the occluded patches that correlate by chance.
        is_similar = correlations > _CHANCE_CORRELATION
        weights = jnp.where(is_similar, correlations - _CHANCE_CORRELATION, 0) ** 2
        # Central differences of the mean patch converge faster than those of either patch.
        half_mean = (expected + observed) / 4
        dx = half_mean[:, 1:-1, 2:] - half_mean[:, 1:-1, :-2]
        dy = half_mean[:, 2:, 1:-1] - half_mean[:, :-2, 1:-1]
        scales = jnp.where(is_inside, weights / spacing, 0)[:, None, None]
        jacobians = jnp.stack([dx, dy], 1).reshape(len(x), 2, -1) * scales
        errors = (expected - observed)[:, 1:-1, 1:-1].reshape(len(x), 1, -1)
        errors *= weights[:, None, None]
        hessians = (jacobians[:, :, None] * jacobians[:, None]).sum(3)
        terms = hessians, (jacobians * errors).sum(2)
        homography = apply_gauss_newton_step(homography, template.points, *terms)
        return homography, Alignment(homography, correlations, *terms)

    homography, history = lax.scan(run_iteration, homography, jnp.float32(_BLUR_SCHEDULE))
    return Alignment(*(values[-1] for values in history))._replace(homography=homography)


def _sample_patch_pairs(
    template: Template, frame: ScaleSpace, homography: jax.Array, blur: jax.Array
) -> tuple[jax.Array, ...]:
    """Return the standardized model and frame patches, and their sample spacing in the model."""
    scales = compute_local_scales(homography, template.points)[:, None] / template.radius
    levels = template.space.find_nearest_level(blur * FINEST_SIGMA * jnp.maximum(1 / scales, 1))
    spacing = _SAMPLE_SPACING * compute_level_sigma(levels) / template.radius
    grid = create_offset_grid(_PATCH_SIZE)
    x, y = (template.points[:, axis, None] + spacing * grid[axis] for axis in (0, 1))
    pixels = (template.center[axis] + template.radius * unit for axis, unit in enumerate((x, y)))
    expected = template.space.interpolate_levels(levels, *pixels)
    frame_levels = frame.find_nearest_level(compute_level_sigma(levels) * scales)
    observed = frame.interpolate_levels(frame_levels, *project_points(homography, x, y))
    shape = -1, _PATCH_SIZE, _PATCH_SIZE
    patches = (standardize_rows(values).reshape(shape) for values in (expected, observed))
    return *patches, jnp.where(jnp.isfinite(scales), spacing, np.nan)[:, 0]
