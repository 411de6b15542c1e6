"""Measures of the dependence between paired samples: HSIC and kernel alignment."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern.kernels import Kernel, safe_sqrt
from jaxkern.kernels.algebra import Combination
from jaxkern.models.psd_projection import check_positive_definite
from jaxkern.models.statistics.samples import (
    MAX_RELATIVE_ERROR,
    Sample,
    check_result,
    create_sample,
    estimate_error,
)
from jaxkern.pairwise import GramOperator, as_array_tree
from jaxkern.support import float64_fallback
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.tracers import convert_concrete_to_numpy
from jaxkern.support.typing import Array, PyTree


@convert_explicit_axes
@float64_fallback.add_float64_fallback("x", "y")
def hsic(kernel_x: Kernel, x: PyTree, kernel_y: Kernel, y: PyTree) -> jax.Array:
    """Compute the Hilbert-Schmidt independence criterion of paired samples.

    That is `tr(K H L H) / n^2`, where K and L are the two Gram matrices and H subtracts the mean.

    Parameters
    ----------
    kernel_x : Kernel
        A symmetric, positive definite kernel for `x`.
    x : array of shape (n_samples, ...), or a pytree of such arrays
        The first variable.
    kernel_y : Kernel
        A symmetric, positive definite kernel for `y`.
    y : array of shape (n_samples, ...), or a pytree of such arrays
        The second variable, paired with `x` by row.

    Returns
    -------
    scalar array
        The biased estimate of the criterion.

    Raises
    ------
    ValueError
        If rounding error leaves no correct digit, even in float64. A traced call is not repeated in
        float64, and returns NaN instead of raising.
    """
    first, second, error = _create_paired_samples(kernel_x, x, kernel_y, y)
    return check_result(_compute_hsic(first, second), error)


@convert_explicit_axes
@float64_fallback.add_float64_fallback("x", "y")
def alignment(kernel_x: Kernel, x: PyTree, kernel_y: Kernel, y: PyTree) -> jax.Array:
    """Compute the centered kernel alignment of paired samples.

    That is `hsic(x, y) / sqrt(hsic(x, x) hsic(y, y))`, the cosine between the two centered Gram
    matrices.

    Parameters
    ----------
    kernel_x : Kernel
        A symmetric, positive definite kernel for `x`.
    x : array of shape (n_samples, ...), or a pytree of such arrays
        The first variable.
    kernel_y : Kernel
        A symmetric, positive definite kernel for `y`.
    y : array of shape (n_samples, ...), or a pytree of such arrays
        The second variable, paired with `x` by row.

    Returns
    -------
    scalar array
        The alignment, or 0 if either Gram matrix is constant.

    Raises
    ------
    ValueError
        If rounding error leaves no correct digit, even in float64. A traced call is not repeated in
        float64, and returns NaN instead of raising.
    """
    return check_result(*compute_alignment(kernel_x, x, kernel_y, y))


def compute_alignment(
    kernel_x: Kernel, x: PyTree, kernel_y: Kernel, y: PyTree
) -> tuple[jax.Array, Array]:
    """Return `alignment` and its relative rounding error."""
    first, second, error = _create_paired_samples(kernel_x, x, kernel_y, y)
    pairs = (first, second), (first, first), (second, second)
    return _compute_cosine(*(_compute_hsic(*pair) for pair in pairs)), error


@jit(compiler_options=UNOPTIMIZED)
def _compute_cosine(
    product: jax.Array, first_square: jax.Array, second_square: jax.Array
) -> jax.Array:
    norms = safe_sqrt(first_square) * safe_sqrt(second_square)
    return jnp.where(norms > 0, product, 0) / jnp.where(norms > 0, norms, 1)


class _PairedSample(NamedTuple):
    kernel: Kernel
    points: PyTree
    mean: jax.Array
    """The mean of the Gram matrix."""
    centered_row_means: jax.Array


def _create_paired_samples(
    kernel_x: Kernel, x: PyTree, kernel_y: Kernel, y: PyTree
) -> tuple[_PairedSample, _PairedSample, Array]:
    """Return both samples, and the sum of their relative rounding errors."""
    x, y = as_array_tree(x, "x"), as_array_tree(y, "y")
    check_positive_definite(kernel_x, "HSIC")
    check_positive_definite(kernel_y, "HSIC")
    matrix_x, matrix_y = GramOperator(kernel_x, x), GramOperator(kernel_y, y)
    count, y_count = matrix_x.shape[0], matrix_y.shape[0]
    if count != y_count or not count:
        raise ValueError(f"x and y must be paired and not empty, got {count} and {y_count} points.")

    def summarize_sample(sample: Sample) -> tuple[_PairedSample, Array]:
        row_sums = sample.matrix.sum(1)
        mean, row_means, error = _center_row_means(row_sums, sample.diagonal, sample.is_constant)
        return _PairedSample(sample.kernel, sample.points, mean, row_means), error

    samples = create_sample(kernel_x, x, matrix_x, "x"), create_sample(kernel_y, y, matrix_y, "y")
    (first, x_error), (second, y_error) = map(summarize_sample, samples)
    error = convert_concrete_to_numpy(x_error) + convert_concrete_to_numpy(y_error)
    float64_fallback.check_resolved(error <= MAX_RELATIVE_ERROR)
    return first, second, error


@jit(compiler_options=UNOPTIMIZED)
def _center_row_means(
    row_sums: jax.Array, diagonal: jax.Array, is_constant: Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the mean of a matrix, its row means minus that, and `estimate_error`."""
    row_means = row_sums / len(row_sums)
    mean = row_means.mean()
    return mean, row_means - mean, estimate_error(diagonal, row_means, is_constant)


def _compute_hsic(first: _PairedSample, second: _PairedSample) -> jax.Array:
    # Subtracting each kernel's mean does not change the result, and reduces cancellation.
    first_kernel = _KernelMinusConstant((first.kernel,), first.mean).on(_get_first_point)
    second_kernel = _KernelMinusConstant((second.kernel,), second.mean).on(_get_second_point)
    product = GramOperator(first_kernel * second_kernel, (first.points, second.points))
    return _combine_hsic_terms(product.sum(1), first.centered_row_means, second.centered_row_means)


@jit(compiler_options=UNOPTIMIZED)
def _combine_hsic_terms(
    row_sums: jax.Array, first_means: jax.Array, second_means: jax.Array
) -> jax.Array:
    return row_sums.mean() / len(row_sums) - 2 * (first_means * second_means).mean()


def _get_first_point(pair: tuple[PyTree, PyTree]) -> PyTree:
    return pair[0]


def _get_second_point(pair: tuple[PyTree, PyTree]) -> PyTree:
    return pair[1]


class _KernelMinusConstant(Combination):
    constant: jax.Array
    positive_definite = False

    def combine_values(self, *values: jax.Array) -> jax.Array:
        return values[0] - self.constant
