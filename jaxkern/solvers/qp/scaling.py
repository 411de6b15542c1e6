"""Rescaling a quadratic program, so that `tol` has the same meaning at any scale of the data."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.linalg import LinearOperator
from jaxkern.solvers.qp.problem import QPProblem, QPSolution, QPStart
from jaxkern.solvers.qp.settings import QPSettings
from jaxkern.support.custom_derivatives import stop_gradients
from jaxkern.support.tracers import contains_tracer, get_array_namespace
from jaxkern.support.typing import Array, PyTree, Scalar

MIN_ABSOLUTE_SCALE, _MAX_ABSOLUTE_SCALE = 2.0**-2, 2.0**20
"""For gradient scales in this range, `tol` is absolute, as in LIBSVM."""
_MIN_RELATIVE_TOL = 1e-9
"""A smaller `tol` is assumed to be in the units of the data already."""
_VARIANCE_SAMPLE_SIZE = 32


def has_absolute_tolerance(scale: Array) -> Array:
    """Return whether `tol` is absolute for a gradient of this scale."""
    return (scale >= MIN_ABSOLUTE_SCALE) & (scale <= _MAX_ABSOLUTE_SCALE)


def choose_unit(scale: Scalar, dtype: np.dtype) -> Array:
    """Return the power of two by which to divide a problem whose gradient has this scale."""
    xp, limits, scale = get_array_namespace(scale), np.finfo(dtype), stop_gradients(scale)
    is_small = (scale > 0) & (scale < MIN_ABSOLUTE_SCALE)
    is_large = (scale > _MAX_ABSOLUTE_SCALE) & (scale < np.inf)
    unit = xp.where(is_small, scale, xp.where(is_large, scale / _MAX_ABSOLUTE_SCALE, 1))
    exponent = xp.clip(xp.frexp(unit)[1] - 1, limits.minexp + 2, limits.maxexp - 3)
    return xp.ldexp(xp.ones((), dtype), exponent)


def compute_median(values: Array, is_included: Array) -> Array:
    """Return the median of the included values, or 0 if there are none. It has no derivative."""
    if contains_tracer((values, is_included)):
        included = jnp.where(is_included, jax.lax.stop_gradient(values), np.nan)
        return jnp.nan_to_num(jnp.nanmedian(included))
    return np.asarray(np.median(values[is_included]) if is_included.any() else 0, values.dtype)


def compute_typical_magnitude(values: Array) -> Array:
    """Return the median of the nonzero absolute values, which is robust to outliers."""
    return compute_median(get_array_namespace(values).abs(values), values != 0)


def estimate_feature_variance(operator: LinearOperator, indices: np.ndarray) -> Array:
    """Estimate the feature-space variance at `indices`, bounded below by its rounding error."""
    sample = np.linspace(0, len(indices) - 1, _VARIANCE_SAMPLE_SIZE).astype(int)
    block = operator.sample_block(indices[sample])
    xp, diagonal = get_array_namespace(block), block.diagonal()
    with np.errstate(all="ignore"):
        variance = xp.abs(diagonal[:, None] - block).mean()
        return xp.maximum(variance, np.finfo(block.dtype).eps * xp.abs(diagonal).mean())


def solve_rescaled(
    solve: Callable[[LinearOperator, QPProblem, QPStart, QPSettings], QPSolution],
    operator: LinearOperator,
    problem: QPProblem,
    start: QPStart,
    settings: QPSettings,
    unit: Scalar,
) -> QPSolution:
    """Call `solve` in the variables z / `unit`, which makes `tol` a multiple of `unit`."""
    if not contains_tracer(unit) and unit == 1:
        return solve(operator, problem, start, settings)
    xp = get_array_namespace(unit, settings.tol)
    # An overflow is visible in the solution.
    with np.errstate(over="ignore"):
        min_tol = xp.minimum(settings.tol / unit, _MIN_RELATIVE_TOL)
        settings = dataclasses.replace(settings, tol=xp.maximum(settings.tol, min_tol))
        problem, start = _map_float_leaves(lambda array: array / unit, (problem, start))
        solution = solve(operator, problem, start, settings)
        solution = _map_float_leaves(lambda array: array * unit, solution)
        # These two fields are quadratic in the variables.
        objective, duality_gap = solution.objective * unit, solution.duality_gap * unit
        return solution._replace(objective=objective, duality_gap=duality_gap)


def _map_float_leaves(function: Callable[[Array], Array], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: function(leaf) if leaf.dtype.kind == "f" else leaf, tree)
