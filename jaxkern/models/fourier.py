"""Random Fourier features (Rahimi and Recht, 2007), in pairs of a cosine and a sine."""

import math
import typing
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.kernels import RBF, Kernel, Laplacian, Matern, RationalQuadratic
from jaxkern.kernels.hyperparameters import cast_float_leaves
from jaxkern.linalg import multiply_matrix
from jaxkern.pairwise import validate_kernel
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.column_names import ColumnNames, check_column_names, get_column_names
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import LIGHTLY_OPTIMIZED
from jaxkern.support.float64_fallback import (
    add_float64_fallback,
    check_resolved,
    is_float32_attempt,
    is_float64_retry,
    mask_unresolved,
)
from jaxkern.support.host_computation import compute_on_host, is_in_host_memory
from jaxkern.support.padding import ceil_divide, pad_columns, pad_with_zeros, round_up_to_bucket
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import contains_tracer, convert_concrete_to_numpy
from jaxkern.support.typing import Array, ArrayLike, Scalar
from jaxkern.support.validation import (
    as_array,
    as_finite_arrays,
    as_key,
    get_working_dtype,
    validate_positive_integer,
)

_StationaryKernel = RBF | Laplacian | Matern | RationalQuadratic
_SUPPORTED_KERNELS = typing.get_args(_StationaryKernel)
_MAX_PHASE_ERROR = 1e-4
# Above this size, copying the frequencies would slow down the transform of a few rows.
_MAX_PADDED_ENTRIES = 2**18


@register_pickling
class FourierMap(eqx.Module):
    """The feature map `phi(x) = sqrt(2 / n_components) cos((x - origin) @ frequencies + phases)`.

    Attributes
    ----------
    origin : array of shape (n_features,)
        The first training point. Subtracting it preserves the precision of data with an offset.
    frequencies : array of shape (n_features, n_components)
        Samples from the kernel's spectral density.
    phases : array of shape (n_components,)
        The phases, in radians.
    column_names : tuple of str or None
        The column names of the training data, if it was a data frame.
    """

    origin: Array
    frequencies: jax.Array
    phases: jax.Array
    column_names: ColumnNames = eqx.field(static=True, default=None)

    @convert_explicit_axes
    @add_float64_fallback("x")
    def transform(self, x: ArrayLike) -> jax.Array:
        """Compute features whose inner products are unbiased estimates of the kernel.

        Parameters
        ----------
        x : array of shape (n_samples, n_features)
            The points.

        Returns
        -------
        array of shape (n_samples, n_components)
            The features. A traced call returns NaN if rounding leaves the phases no correct digit.
        """
        check_column_names(self.column_names, x)
        points = _validate_vectors(x)
        if points.shape[1] != len(self.origin):
            raise ValueError(f"x must have {len(self.origin)} features, got {points.shape[1]}.")
        dtype = np.dtype(np.float64) if is_float64_retry() else self.phases.dtype
        is_on_host = is_in_host_memory((points, self))
        if is_on_host or self.origin.dtype.itemsize > dtype.itemsize:
            points = convert_concrete_to_numpy(points)  # JAX would round the origin first.
        centered = points - convert_concrete_to_numpy(self.origin)
        frequencies: Array = self.frequencies
        if is_on_host and frequencies.size <= _MAX_PADDED_ENTRIES:
            feature_count = _round_up_feature_count(len(frequencies))
            frequencies = pad_with_zeros(np.asarray(frequencies), feature_count)
            centered = pad_columns(centered, feature_count, centered.dtype)
        (centered,) = as_finite_arrays(dtype, x=centered)
        features, error = _compute_features(centered, frequencies, self.phases)
        check_resolved(convert_concrete_to_numpy(error) <= _MAX_PHASE_ERROR)
        return mask_unresolved(features, error) if contains_tracer(error) else features


@convert_explicit_axes
@add_float64_fallback("x")
def fit_random_fourier_features(
    kernel: Kernel, x: ArrayLike, components: int = 100, *, key: int | jax.Array = 0
) -> FourierMap:
    """Sample the random Fourier features of a stationary kernel.

    The map is differentiable in the kernel's hyperparameters.

    Parameters
    ----------
    kernel : RBF, Laplacian, Matern or RationalQuadratic
        The kernel to approximate.
    x : array of shape (n_samples, n_features)
        The training points. Only the first is used, as the origin.
    components : int, default=100
        The number of features.
    key : int or JAX key, default=0
        The source of randomness.

    Returns
    -------
    FourierMap
        The feature map, a pytree.
    """
    validate_kernel(kernel)
    if type(kernel) not in _SUPPORTED_KERNELS:
        names = ", ".join(kernel_class.__name__ for kernel_class in _SUPPORTED_KERNELS)
        raise ValueError(f"kernel must be one of {names}, got {kernel!r}. Nystroem takes any.")
    points, components = _validate_vectors(x), validate_positive_integer(components, "components")
    dtype = get_working_dtype([points])
    kernel.check_shape(jax.ShapeDtypeStruct(points.shape[1:], dtype))
    origin = convert_concrete_to_numpy(points if is_in_host_memory(points) else points[:1])[0]
    as_finite_arrays(dtype, x=origin[None])
    origin = origin.astype(dtype) if points.dtype.itemsize < 4 else origin * 1.0
    kernel, weights = typing.cast(_StationaryKernel, kernel).split_weights(len(origin))
    padded_count = _round_up_feature_count(len(origin))
    samples, phases = _sample_frequencies(kernel, as_key(key), padded_count, components, dtype)
    scales = np.ones(len(origin)) if weights is None else weights
    scales = scales if isinstance(kernel, Laplacian) else scales**0.5
    frequencies = compute_on_host(_scale_leading_rows, samples, scales)
    if is_float32_attempt():
        check_resolved(0 < abs(convert_concrete_to_numpy(frequencies)).max() < np.inf)
    return FourierMap(origin, frequencies, phases, get_column_names(x))


def _validate_vectors(x: ArrayLike) -> Array:
    array = as_array(x, "x")
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"x must have shape (n_samples, n_features), got {array.shape}.")
    return array if array.ndim == 2 else array[:, None]


def _round_up_feature_count(count: int) -> int:
    return round_up_to_bucket(count, min_step=16, max_power_of_two=64)


def _scale_leading_rows(matrix: Array, scales: Array) -> Array:
    return (scales[:, None] * matrix[: len(scales)]).astype(matrix.dtype)


@jit(static_argnames=("feature_count", "components", "dtype"), compiler_options=LIGHTLY_OPTIMIZED)
def _sample_frequencies(
    kernel: _StationaryKernel,
    key: jax.Array,
    feature_count: int,
    components: int,
    dtype: np.dtype,
) -> tuple[jax.Array, jax.Array]:
    """Return the frequencies and the phases of a kernel without per-feature weights."""
    direction_key, length_key, phase_key = jax.random.split(key, 3)
    kernel, pair_count = cast_float_leaves(kernel, dtype), ceil_divide(components, 2)
    shape = feature_count, pair_count

    def draw_samples(sampler: Callable[..., jax.Array], *arguments: object) -> jax.Array:
        # Sampling in float32 gives a seed the same map in both dtypes.
        return sampler(*arguments, np.float32).astype(dtype)

    def draw_gamma(alpha: Scalar) -> jax.Array:
        return draw_samples(jax.random.gamma, length_key, alpha, (pair_count,)) / alpha

    if isinstance(kernel, Laplacian):
        frequencies = kernel.gamma * draw_samples(jax.random.cauchy, direction_key, shape)
    else:
        # The other kernels are scale mixtures of Gaussians, with different mixing distributions.
        if isinstance(kernel, RBF):
            precision = 2 * kernel.gamma
        elif isinstance(kernel, RationalQuadratic):
            precision = draw_gamma(kernel.alpha) / kernel.length_scale**2
        else:
            mixing = 1 if kernel.nu == math.inf else draw_gamma(kernel.nu)
            precision = 1 / kernel.length_scale**2 / mixing
        normals = draw_samples(jax.random.normal, direction_key, shape)
        frequencies = jnp.sqrt(precision) * normals
    phases = 2 * math.pi * draw_samples(jax.random.uniform, phase_key, (pair_count,))
    phases = jnp.append(phases, phases - math.pi / 2)
    return jnp.tile(frequencies, 2)[:, :components], phases[:components]


@jit
def _compute_features(
    x: jax.Array, frequencies: Array, phases: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the features, and the mean rounding error of their phases at the farthest point."""
    features = math.sqrt(2 / len(phases)) * jnp.cos(multiply_matrix(x, frequencies) + phases)
    errors = jnp.finfo(x.dtype).eps * multiply_matrix(abs(x).max(0), jnp.abs(frequencies))
    # Clipping prevents the few large frequencies of a heavy-tailed spectrum from dominating.
    return features, lax.stop_gradient(jnp.minimum(errors, 1).mean())
