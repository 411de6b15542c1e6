"""The function that kernel PCA, ridge regression, discriminants and kernel maps all fit."""

from typing import ClassVar

import equinox as eqx
import jax
import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.models.training_set import build_prediction_matrix
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.column_names import ColumnNames, check_column_names
from jaxkern.support.float64_fallback import (
    add_float64_fallback,
    check_resolved,
    convert_to_float64,
)
from jaxkern.support.host_computation import add_arrays
from jaxkern.support.mixed_precision import call_in_float64
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import PyTree


@register_pickling
class KernelExpansion(eqx.Module):
    """The function `f(x) = sum_i k(x, points[i]) weights[i] + offset`.

    Calling it on points `x` returns an array of shape (n_samples,) or (n_samples, n_outputs).

    Attributes
    ----------
    kernel : Kernel or None
        None for a precomputed kernel. `x` is then a matrix with one column per training point.
    points : array of shape (n_points, ...), pytree of such arrays, or None
        The training points or landmarks. None for a precomputed kernel.
    weights : array of shape (n_points,) or (n_points, n_outputs)
        The coefficients. They are float64 if the fit was repeated in float64.
    offset : float or array of shape (n_outputs,)
        The constant term.
    column_names : tuple of str or None
        The column names of the training data, if it was a data frame.
    """

    kernel: Kernel | None
    points: PyTree
    weights: jax.Array
    offset: jax.Array | float = 0.0
    column_names: ColumnNames = eqx.field(static=True, default=None)
    # A fit that float32 could not resolve has large weights, whose terms cancel.
    keeps_float64: ClassVar[bool] = True

    @convert_explicit_axes
    @add_float64_fallback("x")
    def __call__(self, x: PyTree) -> jax.Array:
        check_column_names(self.column_names, x)
        # With x64 enabled, a model of float64 JAX arrays promotes float32 points by JAX's rules.
        is_promoted = isinstance(self.weights, jax.Array) and jax.config.jax_enable_x64
        check_resolved(self.weights.dtype != np.float64 or is_promoted)
        if self.weights.dtype == np.float64 and not jax.config.jax_enable_x64:
            # A traced call cannot restart, so a float64 region is embedded in its float32 jaxpr.
            return call_in_float64(lambda _: _compute_values(self, convert_to_float64(x)))
        return _compute_values(self, x)


def _compute_values(expansion: KernelExpansion, x: PyTree) -> jax.Array:
    weights, offset = expansion.weights, expansion.offset
    matrix = build_prediction_matrix(expansion.kernel, x, expansion.points, len(weights))
    products = matrix @ (weights if weights.dtype == matrix.dtype else weights.astype(matrix.dtype))
    has_offset = not isinstance(offset, float) or offset != 0
    return add_arrays(products, offset) if has_offset else products
