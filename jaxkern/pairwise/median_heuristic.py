"""The median heuristic for the bandwidth of an RBF kernel."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import DistanceKernel
from jaxkern.pairwise.operator import GramOperator
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.tracers import contains_tracer, convert_concrete_to_numpy
from jaxkern.support.typing import ArrayLike
from jaxkern.support.validation import as_array


class _SquaredDistance(DistanceKernel):
    def profile(self, squared_distance: jax.Array) -> jax.Array:
        return squared_distance


@convert_explicit_axes
def median_gamma(x: ArrayLike, *, samples: int = 1000, seed: int = 0) -> jax.Array:
    """Return `1 / median(|x_i - x_j|^2)` over distinct points, a good default gamma for RBF.

    Parameters
    ----------
    x : array-like of shape (n_samples, ...)
        The points. Each one is flattened to a vector.
    samples : int, default=1000
        The maximum number of points to use, at least 2. A larger data set is subsampled.
    seed : int, default=0
        The seed of the subsample.

    Returns
    -------
    jax.Array of shape ()
        It is 1 if all sampled points are equal, since every gamma then gives the same matrix.

    Raises
    ------
    ValueError
        If the squared distances overflow or underflow the dtype.
    """
    if samples < 2:
        raise ValueError(f"samples must be at least 2, got {samples}.")
    operator = GramOperator(_SquaredDistance().on(jnp.ravel), x)
    n, dtype = operator.shape[0], operator.dtype
    indices = np.random.default_rng(seed).choice(n, min(n, samples), replace=False)
    if n < 2:
        return jnp.ones((), dtype)
    block = convert_concrete_to_numpy(operator.block(indices, indices))
    squared = block[np.triu_indices(len(indices), 1)]
    if contains_tracer(squared):
        return jnp.nan_to_num(1 / jnp.nanmedian(jnp.where(squared > 0, squared, jnp.nan)), nan=1.0)
    # NumPy finds the median by selection, where XLA would sort.
    positive = squared[squared > 0]
    if not len(positive) and not np.diff(np.asarray(as_array(x, "x"))[indices], axis=0).any():
        return jnp.ones((), dtype)
    if not len(positive) or not np.median(positive) < 1 / np.finfo(dtype).tiny:
        raise ValueError(f"The squared distances in x are beyond the range of {dtype}. Rescale x.")
    return jnp.asarray(1 / np.median(positive), dtype)
