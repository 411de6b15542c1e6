"""Centering and scaling of the points of a linear kernel, whose entries would otherwise cancel."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import Kernel, Linear, Polynomial
from jaxkern.kernels.algebra import Offset, Scaled, Sum
from jaxkern.kernels.mapped import FeatureScales, Mapped
from jaxkern.models.kernel_expansion import KernelExpansion
from jaxkern.models.training_set import TrainingSet
from jaxkern.pairwise import GramOperator
from jaxkern.support.float64_fallback import check_resolved
from jaxkern.support.host_computation import compute_on_host
from jaxkern.support.meshes import is_multi_device
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import Array, PyTree

# The largest offsets, in standard deviations, that need no centering and that float32 supports.
_MAX_UNCENTERED_OFFSET, _MAX_FLOAT32_OFFSET = 4, 128
# A column that varies by less than this fraction of its mean is constant up to float64 rounding.
_MIN_RELATIVE_DEVIATION = 1e-14


def is_affine(kernel: Kernel | None) -> bool:
    """Return whether k(x, y) is a weighted dot product plus a constant."""
    # A subclass may override the formula, so the types must match exactly.
    if type(kernel) is Sum or type(kernel) is Scaled or type(kernel) is Offset:
        return all(map(is_affine, kernel.parts))
    if type(kernel) is Mapped:
        return isinstance(kernel.feature_map, FeatureScales) and is_affine(kernel.kernel)
    return type(kernel) is Linear or (type(kernel) is Polynomial and kernel.degree == 1)


class Standardization(NamedTuple):
    """The map x -> (x - origin) / scales. `origin=None` is the identity."""

    origin: Array | None = None
    scales: Array | int = 1
    is_resolved: Array | bool = True
    """Whether the working dtype can evaluate a model at points near `origin`."""

    def restore_units(self, expansion: KernelExpansion) -> KernelExpansion:
        """Convert a function of the standardized points to a function of the original points."""
        if self.origin is None:
            return expansion
        kernel, weights, origin = expansion.kernel, expansion.weights, self.origin[None]
        points = (expansion.points / self.scales).astype(origin.dtype)
        values = expansion(0 * origin), KernelExpansion(kernel, points, weights)(origin)
        offset = compute_on_host(_subtract_first_rows, *values)
        return KernelExpansion(kernel, points, weights, offset, expansion.column_names)


def _subtract_first_rows(left: Array, right: Array) -> Array:
    return left[0] - right[0]


def standardize_points(
    kernel: Kernel | None, x: PyTree, weights: Array | None = None, *, rescale: bool = False
) -> tuple[PyTree, Standardization]:
    """Return validated points, centered if the kernel is affine, and the map that was applied.

    Concrete points on one device are processed in NumPy float64, and a small offset is retained.
    """
    if not is_affine(kernel) or not eqx.is_array(x):
        return x, Standardization()
    is_on_host = not contains_tracer((x, weights)) and not is_multi_device(x)
    xp = np if is_on_host else jnp
    is_float32 = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4
    dtype = np.float32 if is_float32 else np.float64 if is_on_host else jnp.result_type(float)
    values = np.asarray(x, np.float64) if is_on_host else jnp.asarray(x, dtype)
    weights = xp.ones(len(x), values.dtype) if weights is None else weights.astype(values.dtype)
    fractions = (weights / weights.sum()).reshape(-1, *[1] * (x.ndim - 1))
    # Subtracting one point first makes a constant column exactly zero.
    reference = values[weights.argmax()]
    centered = values - reference
    mean = (fractions * centered).sum(0)
    centered, origin = centered - mean, reference + mean
    variances = (fractions * centered**2).sum(0)
    may_skip = is_on_host and not rescale
    if may_skip and (origin**2).sum() <= _MAX_UNCENTERED_OFFSET**2 * variances.sum():
        return x, Standardization()
    varies = variances > (_MIN_RELATIVE_DEVIATION * origin) ** 2
    deviations = xp.where(varies, xp.where(varies, variances, 1) ** 0.5, xp.maximum(abs(origin), 1))
    scales = deviations if rescale else 1
    is_resolved = (abs(origin) <= _MAX_FLOAT32_OFFSET * deviations).all()
    is_resolved |= jax.dtypes.canonicalize_dtype(dtype) == np.float64
    standardization = Standardization(xp.asarray(origin, dtype), scales, is_resolved)
    return (centered / scales).astype(dtype), standardization


def standardize_training_set(
    training: TrainingSet, *, rescale: bool = False
) -> tuple[TrainingSet, Standardization]:
    """Return the training set after `standardize_points`, and the map that was applied."""
    kernel, weights = training.kernel, training.weights
    x, standardization = standardize_points(kernel, training.points, weights, rescale=rescale)
    check_resolved(standardization.is_resolved)
    if kernel is not None and standardization.origin is not None:
        training = training._replace(points=x, matrix=GramOperator(kernel, x))
    return training, standardization
