"""Explicit features, computed from landmarks, whose inner products approximate a kernel."""

import equinox as eqx
import jax
import numpy as np

from jaxkern.linalg import multiply_matrix
from jaxkern.models.kernel_expansion import KernelExpansion
from jaxkern.models.landmarks import Landmarks, Negatives, Sampling
from jaxkern.models.training_set import KernelOrMatrix, TrainingSet
from jaxkern.models.whitening import Whitening
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.float64_fallback import add_float64_fallback
from jaxkern.support.host_computation import compute_on_host
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array, ArrayLike, PyTree


@register_pickling
class KernelMap(eqx.Module):
    """The feature map `phi(x) = k(x) @ normalization`, where k(x) has one value per landmark.

    Attributes
    ----------
    expansion : KernelExpansion
        The function phi.
    indices : int array of shape (n_landmarks,) or None
        The row indices of the landmarks in the training set, or None for all rows.
    normalization : array of shape (n_landmarks, n_landmarks)
        The inverse square root of the landmarks' Gram matrix, or the identity without whitening.
    is_resolved : bool scalar array
        False if float32 dropped directions of badly scaled data, which only a traced fit does.
    """

    expansion: KernelExpansion
    indices: Array | None
    normalization: jax.Array
    is_resolved: Array | bool = True

    def transform(self, x: PyTree) -> jax.Array:
        """Compute the features.

        Parameters
        ----------
        x : array of shape (n_samples, ...), or a pytree of such arrays
            The points. For a precomputed kernel, their kernel values at the training points.

        Returns
        -------
        array of shape (n_samples, n_landmarks)
            The features.
        """
        return self.expansion(x)


@convert_explicit_axes
@add_float64_fallback("x")
def fit_empirical_kernel_map(
    kernel: KernelOrMatrix,
    x: PyTree,
    *,
    whiten: bool = True,
    negatives: Negatives = "drop",
    landmarks: ArrayLike | None = None,
    sampling: Sampling = "uniform",
    sample_weight: ArrayLike | None = None,
    key: int | jax.Array = 0,
) -> KernelMap:
    """Fit a map from any similarity, even an indefinite or asymmetric one, to features.

    The map is `phi(x) = K^(-1/2) k(x)`, where `k(x)_j = k(x, landmark_j)` and K is the symmetric
    part of the landmarks' Gram matrix.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        Any kernel from `jaxkern.kernels`.
    x : array of shape (n_samples, ...), or a pytree of such arrays
        The training points. With "precomputed", their (n_samples, n_samples) Gram matrix.
    whiten : bool, default=True
        Whether to multiply by `K^(-1/2)`. If False, the features are the kernel values.
    negatives : {"drop", "flip"}, default="drop"
        Whether to drop the negative eigenvalues of K, or to use their magnitudes.
    landmarks : int or int array of shape (n_landmarks,), optional
        The number of landmarks, or their row indices in `x`, where -1 is padding. By default all
        points are used.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How to draw an integer number of `landmarks`: uniformly, or by randomly pivoted Cholesky.
    sample_weight : array of shape (n_samples,), optional
        Points with zero weight are never landmarks. Other weights have no effect.
    key : int or JAX key, default=0
        The source of randomness.

    Returns
    -------
    KernelMap
        The fitted map, a pytree.
    """
    training = TrainingSet.from_inputs(kernel, x, sample_weight, symmetric=False)
    selected = Landmarks.from_training_set(training, landmarks, sampling, key)
    if whiten:
        whitening, is_resolved = selected.compute_whitening(negatives)
        normalization = _compute_inverse_root(whitening)
    else:
        selected.check_memory()
        normalization = compute_on_host(_create_diagonal, selected.is_used.astype(training.dtype))
        is_resolved = np.asarray(True)
    expansion = selected.create_expansion(normalization)
    return KernelMap(expansion, selected.indices, normalization, is_resolved)


@jit
def _compute_inverse_root(whitening: Whitening) -> jax.Array:
    return multiply_matrix(whitening.basis, whitening.vectors.T)


def _create_diagonal(entries: Array) -> Array:
    return get_array_namespace(entries).diag(entries)


def fit_nystroem(
    kernel: KernelOrMatrix,
    x: PyTree,
    landmarks: ArrayLike | None = 100,
    *,
    whiten: bool = True,
    negatives: Negatives = "drop",
    sampling: Sampling = "uniform",
    sample_weight: ArrayLike | None = None,
    key: int | jax.Array = 0,
) -> KernelMap:
    """Fit the Nyström map, whose inner products equal the kernel on the span of the landmarks.

    This is `fit_empirical_kernel_map` with 100 landmarks by default.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        Any kernel from `jaxkern.kernels`.
    x : array of shape (n_samples, ...), or a pytree of such arrays
        The training points. With "precomputed", their (n_samples, n_samples) Gram matrix.
    landmarks : int or int array of shape (n_landmarks,), default=100
        The number of landmarks, or their row indices in `x`, where -1 is padding.
    whiten : bool, default=True
        Whether to multiply by `K^(-1/2)`. If False, the features are the kernel values.
    negatives : {"drop", "flip"}, default="drop"
        Whether to drop the negative eigenvalues of K, or to use their magnitudes.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How to draw an integer number of `landmarks`: uniformly, or by randomly pivoted Cholesky.
    sample_weight : array of shape (n_samples,), optional
        Points with zero weight are never landmarks. Other weights have no effect.
    key : int or JAX key, default=0
        The source of randomness.

    Returns
    -------
    KernelMap
        The fitted map, a pytree.
    """
    return fit_empirical_kernel_map(
        kernel,
        x,
        whiten=whiten,
        negatives=negatives,
        landmarks=landmarks,
        sampling=sampling,
        sample_weight=sample_weight,
        key=key,
    )
