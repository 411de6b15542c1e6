"""Detection of the entries for which a matrix product is not accurate enough.

A matrix product estimates a squared distance or a dot product with an error that grows with the
norms of the points. Its effect on the kernel's value depends on the slope of the profile there.
Sampling the profile on a grid gives each row an interval of estimates that must be recomputed. On
most data the intervals are empty, and nothing is recomputed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support.tracers import convert_concrete_to_numpy, get_array_namespace
from jaxkern.support.typing import Array, Scalar

# Both grids are geometric with ratio sqrt(2), relative to the largest value that the data allows.
_VALUE_GRID = 2.0 ** (-np.arange(191, -1, -1) / 2)
_VALUE_GRID_FROM_ZERO = np.append(0, _VALUE_GRID)
_NORM_GRID = 2.0 ** (-np.arange(96) / 2)
_GRADIENT_ROUNDOFF_MULTIPLE = 8

ErrorCurve = Callable[[jax.Array], tuple[jax.Array, jax.Array]]
"""A map from values of a metric to the kernel's values there, and their absolute tolerances."""
SampledCurve = Callable[[Array], tuple[Array, Array, Array]]
"""An `ErrorCurve` that returns the kernel's values, their derivatives and their tolerances."""


class RecomputeInterval(NamedTuple):
    """For each row, the magnitudes at which an estimate is inaccurate. Empty if low > high."""

    low: jax.Array
    high: jax.Array
    has_gradient_cancellation: jax.Array | None = None
    """The rows whose recomputed entries also need direct derivatives. None means all rows."""

    def is_nonempty(self) -> jax.Array:
        """Return whether each row has any inaccurate magnitudes."""
        return ~(self.low > self.high)

    def is_outside(self, estimates: jax.Array) -> jax.Array:
        """Return which `estimates` are accurate. NaN never is. The bounds broadcast."""
        magnitudes = jnp.abs(estimates)
        return (magnitudes < self.low) | (magnitudes > self.high)


def get_matmul_tolerance(dtype: np.dtype) -> float:
    """Return the part of the error bound, 2e-5 or 1e-11, that is allotted to matrix products."""
    return 1.5e-5 if dtype == np.float32 else 7.5e-12


def get_unit_roundoff(dtype: np.dtype) -> float:
    """Return the largest relative error of one rounding."""
    return float(jnp.finfo(dtype).eps) / 2


def differentiate_curve(curve: ErrorCurve) -> SampledCurve:
    """Return a function that evaluates `curve` and its derivative."""
    return lambda values: jax.jvp(curve, (values,), (jnp.ones_like(values),), has_aux=True)


def compute_distance_interval(
    curves: Sequence[SampledCurve], x_norms: Array, y_norms: Array, relative_error: Scalar
) -> RecomputeInterval | None:
    """Return the interval for squared distances with error `relative_error` * (|x|^2 + |y|^2).

    `x_norms` and `y_norms` are squared norms.
    """

    def bound_error(norm: Array, distance: Array) -> Array:
        xp = get_array_namespace(norm, distance)
        # The triangle inequality bounds the norm of a point at this distance from x.
        return relative_error * (norm + (xp.sqrt(norm) + xp.sqrt(distance)) ** 2)

    max_distance = 2 * (x_norms.max() + y_norms.max())
    return _compute_interval(curves, x_norms, max_distance, bound_error, signs=(1,))


def is_gaussian_accurate(
    gamma: Scalar, x_norms: np.ndarray, y_norms: np.ndarray, relative_error: float
) -> bool:
    """Return whether exp(-gamma |x - y|^2) is within the tolerance for every estimated distance.

    With s = gamma |x|^2 and t = gamma |x - y|^2, its error is at most `relative_error` times
    (2 s + 2 sqrt(s t) + t) exp(-t), as in `compute_distance_interval`. The maximum of each term
    over t bounds that.
    """
    s, max_distance = float(gamma) * float(x_norms.max()), 2 * (x_norms.max() + y_norms.max())
    error = relative_error * (2 * s + math.sqrt(2 * s / math.e) + 1 / math.e)
    return math.isfinite(max_distance) and error <= get_matmul_tolerance(x_norms.dtype)


def compute_dot_product_interval(
    curves: Sequence[SampledCurve], bounds: Array, relative_error: Scalar
) -> RecomputeInterval | None:
    """Return the interval for |x . y| <= `bounds`, with error `relative_error` * `bounds`."""

    def bound_error(bound: Array, dot: Array) -> Array:
        return get_array_namespace(bound, dot).where(dot <= bound, relative_error * bound, 0)

    return _compute_interval(curves, bounds, bounds.max(), bound_error, signs=(1, -1))


def detect_gradient_cancellation(
    slope: Callable[[jax.Array], jax.Array], x_norms: jax.Array, y_norms: jax.Array
) -> jax.Array:
    """Return the rows for which slope(|x - y|^2) (x - y) needs x - y to be computed directly."""
    dtype = x_norms.dtype
    distances = 2 * (x_norms.max() + y_norms.max()) * jnp.asarray(_VALUE_GRID, dtype)
    slopes = abs(slope(distances))
    roundoff = _GRADIENT_ROUNDOFF_MULTIPLE * get_unit_roundoff(dtype)
    error = roundoff * slopes.max() * jnp.sqrt(x_norms)
    return ~(error <= get_matmul_tolerance(dtype) * (slopes * jnp.sqrt(distances)).max())


@np.errstate(all="ignore")
def _compute_interval(
    curves: Sequence[SampledCurve],
    row_norms: Array,
    max_value: Array,
    bound_error: Callable[[Array, Array], Array],
    signs: Sequence[int],
) -> RecomputeInterval | None:
    """Compute the interval for each grid norm. A row gets that of the next grid norm >= its own.

    Concrete arrays are processed in NumPy, and give None if every interval is empty.
    """
    dtype, max_norm = row_norms.dtype, row_norms.max()
    values = max_value * _VALUE_GRID_FROM_ZERO.astype(dtype)
    starts, ends = values[:-1], values[1:]
    slopes = [_compute_normalized_slope(curve, sign * values) for curve in curves for sign in signs]
    xp = get_array_namespace(row_norms, slopes)
    slope, has_overflow = functools.reduce(xp.maximum, slopes), ~xp.isfinite(max_value)

    def exceeds_tolerance(error: Array) -> Array:
        return (error > 0) & ~(error * slope <= 1)

    # The error grows with the norm, so the largest one has the widest interval.
    if xp is np and not (has_overflow or exceeds_tolerance(bound_error(max_norm, starts)).any()):
        return None
    error = bound_error(max_norm * _NORM_GRID.astype(dtype)[:, None], starts)
    is_inaccurate = exceeds_tolerance(error)
    low = xp.where(is_inaccurate, starts - error, np.inf).min(1)
    high = xp.where(is_inaccurate, ends + error, -np.inf).max(1)

    indices = xp.nan_to_num(xp.floor(2 * xp.log2(max_norm / row_norms)))
    indices = xp.clip(indices, 0, len(_NORM_GRID) - 1).astype(np.int32)
    return RecomputeInterval(
        xp.where(has_overflow, 0, low[indices]), xp.where(has_overflow, np.inf, high[indices])
    )


def _compute_normalized_slope(curve: SampledCurve, values: Array) -> Array:
    """Return the curve's slope between adjacent `values`, divided by its tolerance there."""
    outputs, slopes, tolerances = samples = convert_concrete_to_numpy(curve(values))
    xp = get_array_namespace(values, samples)
    # The derivative at zero may be NaN.
    slopes = xp.where(np.arange(len(values)) == 0, 0, abs(slopes))
    tolerances = xp.minimum(tolerances[:-1], tolerances[1:])
    # Secants detect discontinuities. Small changes are ignored, since they may be rounding errors.
    changes = abs(outputs[1:] - outputs[:-1])
    secants = xp.where(changes <= tolerances / 4, 0, changes / abs(values[1:] - values[:-1]))
    slopes = xp.maximum(xp.maximum(slopes[:-1], slopes[1:]), secants)
    return xp.where(slopes == 0, 0, slopes / tolerances)
