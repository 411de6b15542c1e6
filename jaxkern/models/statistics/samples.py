"""A data set with its Gram matrix, and the rounding error of a statistic of it."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.kernels import Kernel
from jaxkern.models.standardization import standardize_points
from jaxkern.pairwise import GramOperator
from jaxkern.support import float64_fallback
from jaxkern.support.meshes import is_multi_device
from jaxkern.support.tracers import contains_tracer, convert_concrete_to_numpy
from jaxkern.support.typing import Array, PyTree

# The maximum rounding error of an entry, relative to the points' variance in feature space.
MAX_RELATIVE_ERROR = 1e-5


class Sample(NamedTuple):
    """A data set, centered if that changes no statistic, and its Gram matrix."""

    kernel: Kernel
    points: PyTree
    matrix: GramOperator
    diagonal: jax.Array
    is_constant: Array


def create_sample(kernel: Kernel, x: PyTree, matrix: GramOperator, name: str) -> Sample:
    """Return the sample of `x`, whose uncentered Gram matrix is `matrix`. Asymmetry raises."""
    matrix.check_symmetry(f"The kernel's matrix on {name}")
    centered, standardization = standardize_points(kernel, x)
    if standardization.origin is not None:
        matrix = GramOperator(kernel, centered)
    arrays = [a if is_multi_device(a) else convert_concrete_to_numpy(a) for a in jax.tree.leaves(x)]
    is_constant = functools.reduce(operator.and_, ((array == array[0]).all() for array in arrays))
    return Sample(kernel, centered, matrix, matrix.diagonal(), is_constant)


def check_result(value: jax.Array, error: Array) -> jax.Array:
    """Return a statistic that the dtype resolves. Otherwise retry in float64, raise or give NaN."""
    if contains_tracer(error):
        return float64_fallback.mask_unresolved(value, error)
    error = np.asarray(error)
    float64_fallback.check_resolved(error <= MAX_RELATIVE_ERROR)
    if not float64_fallback.has_correct_digits(error):
        raise ValueError(
            f"The kernel's values overflow {value.dtype} or differ only by its rounding error. "
            "Center and scale the features, as StandardScaler does, or use a shorter length scale."
        )
    return value


def estimate_error(diagonal: jax.Array, row_means: jax.Array, is_constant: Array) -> jax.Array:
    """Return the rounding error of an entry, relative to the points' variance in feature space."""
    limits, magnitude = jnp.finfo(diagonal.dtype), abs(diagonal).mean()
    variance = abs(diagonal.mean() - row_means.mean())
    # The statistics multiply two entries and then sum many products.
    is_in_range = variance > limits.tiny**0.5 / limits.eps**0.5
    is_in_range &= magnitude < limits.max**0.5 * limits.eps**0.5
    error = jnp.where(is_in_range, limits.eps * magnitude / variance, np.inf)
    return lax.stop_gradient(jnp.where(is_constant, 0, error))
