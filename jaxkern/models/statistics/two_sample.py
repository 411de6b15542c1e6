"""The maximum mean discrepancy, and its permutation test."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.kernels import Kernel
from jaxkern.models.psd_projection import check_positive_definite
from jaxkern.models.statistics.samples import Sample, check_result, create_sample, estimate_error
from jaxkern.pairwise import GramOperator, as_array_tree
from jaxkern.support import float64_fallback
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.column_names import check_column_order
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import LIGHTLY_OPTIMIZED, UNOPTIMIZED
from jaxkern.support.memory import reshape_array
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array, PyTree
from jaxkern.support.validation import as_key, validate_positive_integer

_PERMUTATION_BATCH_SIZE = 256
_TIE_EPS_MULTIPLE = 256


@register_pickling
class TwoSampleTest(NamedTuple):
    """The result of `mmd_test`.

    Attributes
    ----------
    statistic : scalar array
        The value of `mmd` for the two samples.
    p_value : scalar array
        The fraction of permutations, including the identity, with at least that statistic.
    null : array of shape (permutations,)
        The statistic under each permutation.
    """

    statistic: jax.Array
    p_value: jax.Array
    null: jax.Array


@convert_explicit_axes
@float64_fallback.add_float64_fallback("x", "y")
def mmd(kernel: Kernel, x: PyTree, y: PyTree) -> jax.Array:
    """Compute the unbiased estimate of the squared maximum mean discrepancy.

    That is `mean k(x_i, x_j) + mean k(y_i, y_j) - 2 mean k(x_i, y_j)`, with i != j in the first two
    terms.

    Parameters
    ----------
    kernel : Kernel
        A symmetric, positive definite kernel.
    x : array of shape (n_samples_x, ...), or a pytree of such arrays
        The first sample, with at least 2 points.
    y : array of shape (n_samples_y, ...), or a pytree of such arrays
        The second sample, with at least 2 points.

    Returns
    -------
    scalar array
        The estimate, which can be negative.

    Raises
    ------
    ValueError
        If rounding error leaves no correct digit, even in float64. A traced call is not repeated in
        float64, and returns NaN instead of raising.
    """
    pooled, x_count = _create_pooled_sample(kernel, x, y)
    is_x = np.arange(pooled.matrix.shape[0])[:, None] < x_count
    return reshape_array(check_result(*_compute_mmd_statistics(pooled, is_x, x_count)), ())


@convert_explicit_axes
@float64_fallback.add_float64_fallback("x", "y")
def mmd_test(
    kernel: Kernel, x: PyTree, y: PyTree, *, permutations: int = 199, key: int | jax.Array = 0
) -> TwoSampleTest:
    """Test whether two samples come from the same distribution (Gretton et al., 2012).

    This is a permutation test of `mmd`. Each pass over the Gram matrix serves 256 permutations.

    Parameters
    ----------
    kernel : Kernel
        A symmetric, positive definite kernel.
    x : array of shape (n_samples_x, ...), or a pytree of such arrays
        The first sample, with at least 2 points.
    y : array of shape (n_samples_y, ...), or a pytree of such arrays
        The second sample, with at least 2 points.
    permutations : int, default=199
        The number of random permutations.
    key : int or JAX key, default=0
        The source of randomness.

    Returns
    -------
    TwoSampleTest
        The statistic, the p-value and the null distribution.

    Raises
    ------
    ValueError
        If rounding error leaves no correct digit, even in float64. A traced call is not repeated in
        float64, and returns NaN instead of raising.
    """
    pooled, x_count = _create_pooled_sample(kernel, x, y)
    is_x, key = np.arange(pooled.matrix.shape[0]) < x_count, as_key(key)
    split_count = validate_positive_integer(permutations, "permutations") + 1

    def compute_batch(start: int) -> jax.Array:
        size = min(_PERMUTATION_BATCH_SIZE, split_count - start)
        splits = _draw_splits(key, is_x, np.int32(start), size, split_count)
        return check_result(*_compute_mmd_statistics(pooled, splits, x_count))

    batches = list(map(compute_batch, range(0, split_count, _PERMUTATION_BATCH_SIZE)))
    return _summarize_permutations(batches, pooled.diagonal, x_count)


@jit(static_argnames=("size", "split_count"), compiler_options=LIGHTLY_OPTIMIZED)
def _draw_splits(
    key: jax.Array, is_x: Array, start: Array, size: int, split_count: int
) -> jax.Array:
    """Return `size` of the permutations of `is_x` as columns. Number 0 is the identity."""
    keys = lax.dynamic_slice_in_dim(jax.random.split(key, split_count), start, size)
    splits = jax.vmap(lambda key: jax.random.permutation(key, is_x), out_axes=1)(keys)
    return jnp.where(start + jnp.arange(size) == 0, is_x[:, None], splits)


@jit(compiler_options=UNOPTIMIZED)
def _summarize_permutations(
    batches: list[jax.Array], diagonal: jax.Array, x_count: int
) -> TwoSampleTest:
    values = jnp.concatenate(batches)
    # Discrete data gives many equal statistics, which rounding must not make smaller.
    magnitude = abs(diagonal).mean() / x_count + abs(values).max()
    tie_tolerance = _TIE_EPS_MULTIPLE * (jnp.finfo(values.dtype).eps * magnitude)
    p_value = (values >= values[0] - tie_tolerance).mean(dtype=values.dtype)
    return TwoSampleTest(values[0], jnp.where(jnp.isnan(values[0]), np.nan, p_value), values[1:])


def _create_pooled_sample(kernel: Kernel, x: PyTree, y: PyTree) -> tuple[Sample, int]:
    """Return the concatenation of `x` and `y`, and the number of points in `x`."""
    check_column_order(x=x, y=y)
    x, y = as_array_tree(x, "x"), as_array_tree(y, "y")
    check_positive_definite(kernel, "MMD")
    x_count, y_count = GramOperator(kernel, x, y).shape
    if min(x_count, y_count) < 2:
        raise ValueError(f"x and y must have at least 2 points each, got {x_count} and {y_count}.")
    pooled = jax.tree.map(lambda a, b: get_array_namespace(a, b).concatenate([a, b]), x, y)
    return create_sample(kernel, pooled, GramOperator(kernel, pooled), "x and y"), x_count


def _compute_mmd_statistics(pooled: Sample, is_x: Array, n: int) -> tuple[jax.Array, jax.Array]:
    """Return the statistic for each column of `is_x`, and their relative rounding error.

    Each column assigns `n` of the pooled points to x, and the other `m` to y.
    """
    weights = _create_mmd_weights(is_x, n, pooled.matrix.dtype)
    product = pooled.matrix @ weights
    return _reduce_mmd_product(product, weights, pooled.diagonal, pooled.is_constant, n)


@jit(static_argnames=("n", "dtype"))
def _create_mmd_weights(is_x: Array, n: int, dtype: np.dtype) -> jax.Array:
    """Return a column of signed weights for each column of `is_x`, and one for the mean."""
    size = len(is_x)
    signed_weights = jnp.where(is_x, 1 / n, -1 / (size - n)).astype(dtype)
    return jnp.hstack([signed_weights, jnp.full((size, 1), 1 / size, dtype)])


@jit(static_argnames="n")
def _reduce_mmd_product(
    product: jax.Array, weights: jax.Array, diagonal: jax.Array, is_constant: Array, n: int
) -> tuple[jax.Array, jax.Array]:
    signed_weights, diagonal, dtype = weights[:, :-1], diagonal[:, None], product.dtype
    is_x, m = signed_weights > 0, len(product) - n
    witness, means = product[:, :-1], product[:, -1:]
    # Each point's mean kernel value within its own sample follows from those two products.
    within_means = means + jnp.where(is_x, m, -n) / np.asarray(n + m, dtype) * witness
    bias_weights = jnp.where(is_x, 1 / (n * (n - 1)), 1 / (m * (m - 1))).astype(dtype)
    values = (signed_weights * witness).sum(0) + (bias_weights * (within_means - diagonal)).sum(0)
    return values, estimate_error(diagonal, means, is_constant)
