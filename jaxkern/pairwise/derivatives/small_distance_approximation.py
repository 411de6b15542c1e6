"""Accurate derivatives of a distance kernel's profile at small distances.

For a profile written in r = sqrt(s), autodiff multiplies 1 / r by terms that cancel, so the
gradient in s loses all precision as r decreases, although it is a smooth function of r. Below a
cutoff, the profile is therefore replaced by a polynomial in r whose gradient interpolates the
gradients that autodiff computes at larger distances.
"""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxkern.kernels import DistanceKernel, hyperparameters, safe_sqrt
from jaxkern.support import jaxprs

AnyKernel = TypeVar("AnyKernel")

_SINGULAR_PRIMITIVES = {"sqrt", "rsqrt", "pow", "cbrt", "log"}
# Radii are multiples of the cutoff distance.
_NODES = np.arange(5.0)
_VALIDATION_RADIUS = 0.2
_RADII = np.r_[_NODES, len(_NODES), _VALIDATION_RADIUS]
_INTERPOLATION_MATRIX = np.linalg.inv(np.vander(_NODES, increasing=True))
_EXTRAPOLATION_WEIGHTS = np.linalg.inv(np.vander(_NODES + 1, increasing=True))[0]
_SQUARED_DISTANCES = 2.0 ** np.arange(-70, 70)
# This keeps the scaled grid within the range of float32.
_MAX_GRID_EXPONENT = 50
_ASYMPTOTE_GRID_OFFSET = 10
# At the cutoff, the profile has changed by this power of machine epsilon, which balances the
# interpolation error against the rounding error.
_CUTOFF_EPS_POWER = 0.4
_GRADIENT_RTOL = 1e-3
_ZERO_RADIUS_EPS_MULTIPLE = 1000


class _PiecewiseKernel(DistanceKernel):
    kernel: DistanceKernel
    cutoff_squared_distance: jax.Array
    gradient_coefficients: jax.Array
    """Coefficients of the gradient, for increasing powers of r divided by the cutoff distance."""

    def profile(self, squared_distance: jax.Array) -> jax.Array:
        cutoff, coefficients = self.cutoff_squared_distance, self.gradient_coefficients
        is_near = squared_distance < cutoff
        near = jnp.where(is_near, squared_distance, 0)
        # Below this ratio, the rounding error of a difference times the curvature is unbounded.
        min_ratio = (_ZERO_RADIUS_EPS_MULTIPLE * jnp.finfo(near.dtype).eps) ** 2
        r = safe_sqrt(jnp.where(near > min_ratio * cutoff, near / cutoff, 0))
        mean_gradient = jnp.zeros_like(r)
        for power in reversed(range(len(_NODES))):
            mean_gradient = mean_gradient * r + coefficients[power] / (1 + power / 2)
        outside = self.kernel.profile(jnp.where(is_near, cutoff, squared_distance))
        inside = self.kernel.profile(0 * cutoff) + near * jnp.where(is_near, mean_gradient, 0)
        return jnp.where(is_near, inside, outside)


def approximate_near_zero(
    kernel: AnyKernel, dtype: np.dtype, order: int
) -> AnyKernel | DistanceKernel:
    """Return the piecewise form of a distance kernel whose profile has a root or a logarithm.

    Any other kernel is returned unchanged. If the derivative of `order` does not exist at zero,
    the piecewise form gives NaN there.
    """
    if not isinstance(kernel, DistanceKernel) or not _has_singular_primitive(kernel, dtype):
        return kernel

    def evaluate_profile(squared_distance: jax.Array) -> jax.Array:
        return jnp.reshape(kernel.profile(squared_distance), ()).astype(dtype)

    grid = jnp.asarray(np.append(0, _SQUARED_DISTANCES), dtype) * _get_grid_scale(kernel, dtype)
    values = lax.stop_gradient(jax.vmap(evaluate_profile)(grid))
    changes = abs(values - values[0])
    # The threshold for a small change must not depend on an offset or on unbounded growth.
    is_bounded = changes[-1] <= 2 * changes[-_ASYMPTOTE_GRID_OFFSET]
    scale = jnp.where(is_bounded, jnp.nanmax(changes), abs(values[0]))
    threshold = jnp.finfo(dtype).eps ** _CUTOFF_EPS_POWER * scale
    cutoff = jnp.where(changes > threshold, grid, grid[-1]).min()
    nodes = cutoff * (_RADII**2).astype(dtype), grid[np.array([1, _ASYMPTOTE_GRID_OFFSET])]
    gradients = jax.vmap(jax.grad(evaluate_profile))(jnp.append(*nodes))
    at_zero, *at_nodes, at_validation_radius, innermost, inner = gradients
    outer = jnp.stack(at_nodes)
    limit = (_EXTRAPOLATION_WEIGHTS.astype(dtype) * outer).sum()
    # If the profile defines its own gradient at zero, that is more accurate than the limit.
    first = jnp.where(_is_close(at_zero, limit, limit), at_zero, limit)
    terms = _INTERPOLATION_MATRIX[:, 1:].astype(dtype) * (outer[:-1] - first)
    coefficients = terms.sum(1).at[0].set(first)
    interpolated = jnp.polyval(coefficients[::-1], _VALIDATION_RADIUS)
    is_smooth = _is_close(interpolated, at_validation_radius, abs(outer).max())
    # Other powers of r do not cancel, so autodiff is accurate down to the smallest distance.
    has_limit = _is_close(innermost, inner, outer[0]) & (innermost != 0)
    constant = jnp.where(has_limit, innermost, np.nan if order == 2 else 0)
    fallback = jnp.zeros_like(coefficients).at[0].set(constant)
    cutoff = jnp.where(is_smooth, cutoff, grid[1])
    return _PiecewiseKernel(kernel, cutoff, jnp.where(is_smooth, coefficients, fallback))


def _get_grid_scale(kernel: DistanceKernel, dtype: np.dtype) -> jax.Array:
    """Return a power of two near the squared length scale that the kernel declares, or 1."""
    scale = jnp.ones((), dtype)
    for _, value, spec in hyperparameters.get_hyperparameters(kernel):
        if spec.weight_power is not None:
            scale /= jnp.asarray(lax.stop_gradient(value), dtype) ** spec.weight_power
    exponent = jnp.clip(jnp.frexp(scale)[1] - 1, -_MAX_GRID_EXPONENT, _MAX_GRID_EXPONENT)
    return jnp.ldexp(jnp.ones_like(scale), exponent)


def _is_close(a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
    return abs(a - b) <= _GRADIENT_RTOL * abs(scale)


def _has_singular_primitive(kernel: DistanceKernel, dtype: np.dtype) -> bool:
    """Return whether the profile applies a root, a power or a logarithm to the distance."""
    primitive_names = set()

    def record_equation(equation: core.JaxprEqn, inputs: Sequence[object]) -> Sequence[bool]:
        depends_on_distance = any(value is True for value in inputs)
        primitive_names.update([equation.primitive.name] * depends_on_distance)
        return [depends_on_distance] * len(equation.outvars)

    jaxpr = jax.make_jaxpr(lambda s: kernel.profile(s))(jax.ShapeDtypeStruct((), dtype))
    jaxprs.interpret_jaxpr(jaxpr, [True], record_equation, ("jit", "custom_jvp_call"))
    return bool(primitive_names & _SINGULAR_PRIMITIVES)
