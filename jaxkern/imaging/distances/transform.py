"""The distance transform: each pixel's distance to the nearest feature pixel."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging.batching import map_images
from jaxkern.imaging.distances import chamfer_metric
from jaxkern.imaging.distances.euclidean import compute_lower_envelope, uses_brute_force
from jaxkern.imaging.distances.field import (
    DistanceField,
    get_infinity_sentinel,
    select_narrowest_dtype,
)
from jaxkern.imaging.validation import validate_mask
from jaxkern.support import devices, memory
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.memory import use_huge_pages
from jaxkern.support.typing import ArrayLike, PyTree
from jaxkern.support.validation import check_choice

Metric = Literal["euclidean", "cityblock", "chessboard", "3-4", "5-7-11"]

_MAX_PIXELS = 2**31 - 1
# Scales the batch size of the multilevel algorithm, whose temporary arrays are large.
_ROW_FRACTION = 1 / 8
_UINT32 = np.dtype(np.uint32)


@convert_explicit_axes
def distance_transform(
    features: ArrayLike,
    metric: Metric = "euclidean",
    *,
    cap: float | None = None,
    spacing: float | Sequence[float] = 1.0,
    ndim: int | None = None,
    return_indices: bool = False,
) -> Any:
    """Return each pixel's distance to the nearest True pixel, or infinity if its image has none.

    SciPy and OpenCV measure the distance to the nearest zero instead.

    Parameters
    ----------
    features : array of shape (..., H, W)
        A pixel is True if it is not zero.
    metric : {"euclidean", "cityblock", "chessboard", "3-4", "5-7-11"}, default="euclidean"
        "euclidean" is exact. The chamfer metrics "3-4" and "5-7-11" are divided by their first
        weight, so that they are in pixels. In a volume, "3-4" is the 3-4-5 metric.
    cap : float, optional
        Larger distances are replaced by this value. A small cap saves time.
    spacing : float or sequence of floats, default=1.0
        The size of a pixel, or its size along each axis. Only "euclidean" and "cityblock" support
        unequal sizes.
    ndim : int, optional
        The number of trailing axes that form one image: 1, 2 or 3. The default is the length of
        `spacing` if that is a sequence, and otherwise 2.
    return_indices : bool, default=False
        Whether to also return the coordinates of each nearest feature.

    Returns
    -------
    distances : jax.Array of shape (..., H, W)
        The distances, in the units of `spacing`.
    indices : jax.Array of shape (..., ndim, H, W)
        Only if `return_indices` is set. They are -1 where no feature lies within `cap`.

    Raises
    ------
    TooLargeError
        If the result does not fit in memory.
    """
    check_choice("metric", metric, Metric)
    sizes, max_ndim = np.asarray(spacing, float), 2 if metric == "5-7-11" else 3
    ndim = (sizes.size if sizes.ndim else 2) if ndim is None else ndim
    if not isinstance(ndim, numbers.Integral) or not 1 <= ndim <= max_ndim:
        raise ValueError(f"ndim must be in [1, {max_ndim}] for metric={metric!r}, got {ndim}.")
    if sizes.shape not in ((), (ndim,)) or not ((sizes > 0) & (sizes < np.inf)).all():
        raise ValueError(f"spacing must be 1 or ndim={ndim} positive numbers, got {spacing}.")
    if np.ptp(sizes) and metric not in ("euclidean", "cityblock"):
        raise ValueError(f"metric={metric!r} requires square pixels, got spacing={spacing}.")
    mask = validate_mask(features, "features", ndim)
    if math.prod(mask.shape[-ndim:]) > _MAX_PIXELS:
        raise ValueError(f"features has shape {mask.shape}, over {_MAX_PIXELS:,} pixels per image.")
    size, device = mask.size * 4 * (1 + ndim * return_indices), devices.get_device(mask)
    memory.check_available_memory(size, device, "The distance transform", "Pass fewer images.")
    config = _TransformConfig(
        metric=metric,
        max_distance=validate_cap(cap),
        min_spacing=float(sizes.min()),
        relative_spacing=tuple(np.broadcast_to(sizes / sizes.min(), ndim).tolist()),
        return_indices=bool(return_indices),
    )
    return _transform_masks(mask, config)


def validate_cap(cap: float | None) -> float:
    """Return the maximum distance as a float, which is infinite for None."""
    if cap is not None and not (isinstance(cap, numbers.Real) and cap > 0):
        raise ValueError(f"cap must be a positive number or None, got {cap!r}.")
    return math.inf if cap is None else float(cap)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _TransformConfig:
    metric: Metric
    max_distance: float
    min_spacing: float
    relative_spacing: tuple[float, ...]
    """The spacing of each axis, divided by `min_spacing`."""
    return_indices: bool

    @property
    def is_isotropic(self) -> bool:
        """Whether all axes have the same spacing, so that integer arithmetic is possible."""
        return set(self.relative_spacing) == {1}


@use_huge_pages
@jit
def _transform_masks(masks: jax.Array, config: _TransformConfig) -> PyTree:
    cap, is_euclidean = config.max_distance, config.metric == "euclidean"
    compute_field = _compute_euclidean_distances if is_euclidean else _compute_chamfer_distances

    def transform_mask(mask: jax.Array) -> PyTree:
        distances, indices = compute_field(mask, config)
        distances = distances * config.min_spacing if config.min_spacing != 1 else distances
        capped = jnp.minimum(distances, cap) if cap < math.inf else distances
        if indices is None:
            return capped
        has_feature = (distances <= cap) & (distances < np.inf)
        return capped, jnp.where(has_feature, jnp.stack(jnp.unravel_index(indices, mask.shape)), -1)

    return map_images(transform_mask, masks, len(config.relative_spacing))


def _compute_euclidean_distances(mask: jax.Array, config: _TransformConfig) -> DistanceField:
    """Count steps along axis 0, then take the lower envelope of parabolas along each other axis."""
    limit, float_dtype = config.max_distance / config.min_spacing, np.dtype(jnp.result_type(float))
    first, *others = config.relative_spacing
    step_dtype = select_narrowest_dtype(min(len(mask) - 1, limit / first + 1), _UINT32)
    field = _create_initial_field(mask, step_dtype, config)
    field = chamfer_metric.propagate_distances(field, (1, *[0] * len(others)), 1, limit / first)

    brute_force = list(map(uses_brute_force, mask.shape[1:], (limit / s for s in others)))
    max_square = sum(min(size, 2 * limit + 2) ** 2 for size in mask.shape)
    is_integer = config.is_isotropic and all(brute_force)
    dtype = select_narrowest_dtype(max_square, float_dtype) if is_integer else float_dtype

    def compute_squares(steps: jax.Array) -> jax.Array:
        # Distances beyond the cap become infinite, so that all other squares fit in `dtype`.
        lengths = steps.astype(dtype) * dtype.type(first)
        is_finite = steps < min(get_infinity_sentinel(step_dtype), limit / first + 1)
        return jnp.where(is_finite, lengths * lengths, get_infinity_sentinel(dtype))

    # Squares and roots are also computed per batch, so no wide temporary array has the full size.
    def transform_rows(axis: int, rows: DistanceField) -> DistanceField:
        squares = compute_squares(rows.values) if axis == 1 else rows.values
        rows = rows._replace(values=lax.optimization_barrier(squares))
        rows = compute_lower_envelope(rows, others[axis - 1], limit)
        return rows._replace(values=_compute_root(rows.values)) if axis == len(others) else rows

    for axis, is_batched in enumerate(brute_force, 1):
        swap = functools.partial(jnp.swapaxes, axis1=axis, axis2=-1)
        transform, rows = functools.partial(transform_rows, axis), field.map_arrays(swap)
        rows = transform(rows) if is_batched else map_images(transform, rows, 1, _ROW_FRACTION)
        field = rows.map_arrays(swap)
    return field if others else field._replace(values=_compute_root(compute_squares(field.values)))


def _compute_chamfer_distances(mask: jax.Array, config: _TransformConfig) -> DistanceField:
    axial_weight = chamfer_metric.STEP_WEIGHTS[config.metric][1,]
    limit = config.max_distance / config.min_spacing * axial_weight
    dtype = select_narrowest_dtype(min(axial_weight * sum(mask.shape), limit + 1), _UINT32)
    dtype = dtype if config.is_isotropic else np.dtype(jnp.result_type(float))
    field = _create_initial_field(mask, dtype, config)
    for step, weight in chamfer_metric.generate_steps(config.metric, mask.ndim):
        spacing = config.relative_spacing[np.flatnonzero(step)[0]]
        field = chamfer_metric.propagate_distances(field, step, weight * spacing, limit)
    return field._replace(values=_convert_to_float(field.values) / axial_weight)


def _create_initial_field(
    mask: jax.Array, dtype: np.dtype, config: _TransformConfig
) -> DistanceField:
    indices = lax.iota(np.int32, mask.size).reshape(mask.shape) if config.return_indices else None
    return DistanceField(jnp.where(mask, dtype.type(0), get_infinity_sentinel(dtype)), indices)


def refine_root(squares: jax.Array, roots: jax.Array) -> jax.Array:
    """Return float32 square roots after a Newton step whose residual has no rounding error."""
    high = lax.reduce_precision(roots, exponent_bits=8, mantissa_bits=11)
    low = roots - high
    residuals = squares - high * high - 2 * high * low - low * low
    return jnp.where((roots > 0) & (roots < np.inf), roots + residuals / (2 * roots), roots)


def _compute_root(squares: jax.Array) -> jax.Array:
    squares = _convert_to_float(squares)
    if squares.dtype != np.float32:
        return jnp.sqrt(squares)
    # A GPU's float32 square root is not correctly rounded.
    return lax.platform_dependent(
        squares, cpu=jnp.sqrt, default=lambda squares: refine_root(squares, jnp.sqrt(squares))
    )


def _convert_to_float(values: jax.Array) -> jax.Array:
    return jnp.where(values < get_infinity_sentinel(values.dtype), values.astype(float), np.inf)
