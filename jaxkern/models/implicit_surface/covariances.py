"""The covariance of each point's noise."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import ArrayLike
from jaxkern.support.validation import as_array, as_finite_arrays


def validate_covariances(
    covariances: ArrayLike | None, shape: tuple[int, ...], dtype: np.dtype
) -> jax.Array | None:
    """Return one matrix per point, or one for all, on the device. `shape` is that of the points."""
    if covariances is None:
        return None
    array, (point_count, size) = as_array(covariances, "covariances"), shape
    if array.shape not in ((point_count, size, size), (size, size)):
        raise ValueError(
            f"covariances must have shape {(point_count, size, size)} or {(size, size)}, "
            f"got {array.shape}."
        )
    (result,) = as_finite_arrays(dtype, covariances=array)
    if not contains_tracer(array):
        stack = np.asarray(array, float).reshape(-1, size, size)
        is_asymmetric = abs(stack - stack.mT).max((1, 2)) > 1e-4 * abs(stack).max((1, 2))
        if (is_invalid := is_asymmetric | (np.linalg.eigvalsh(stack)[:, 0] <= 0)).any():
            raise ValueError(
                "covariances must be symmetric and positive definite, got "
                f"{stack[is_invalid.argmax()].tolist()} at index {is_invalid.argmax()}."
            )
    return result


def compute_covariance_roots(
    covariances: jax.Array | None, weights: jax.Array
) -> tuple[jax.Array | None, jax.Array | int]:
    """Return the square roots of covariances / s^2, and s, their geometric mean deviation."""
    if covariances is None:
        return None, 1
    covariances = jnp.broadcast_to(covariances, (len(weights), *covariances.shape[-2:]))
    log_variances = jnp.log(jnp.diagonal(covariances, axis1=1, axis2=2).mean(1))
    variance = jnp.exp((weights * log_variances).sum() / weights.sum())
    # A numerically singular covariance has no Cholesky factor, but it has this root.
    values, vectors = jnp.linalg.eigh(covariances / variance)
    return vectors * jnp.sqrt(jnp.maximum(values, 0))[:, None], jnp.sqrt(variance)
