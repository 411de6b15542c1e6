"""The user-supplied functions of IRLS and RANSAC, and the data that those functions receive."""

import dataclasses
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.solvers.numerics import compute_column_norms
from jaxkern.support import callables, meshes, padding, tracers, validation
from jaxkern.support.float64_fallback import check_resolved, is_float32_attempt
from jaxkern.support.typing import PyTree

_SAMPLE_ROWS = 256
_MAX_OFFSET_RATIO = 1000
"""Float32 resolves a column to 1e-4 of its interquartile range up to this relative offset."""


class ModelCallbacks(eqx.Module):
    """A model family, defined by a function that fits it and one that computes its residuals."""

    fit_function: callables.Function
    residual_function: callables.Function
    jaxpr_hash: str = eqx.field(static=True, default="")
    """Part of the `jit` cache key, so that a changed closure variable causes a recompilation."""

    def fit_model(self, *arguments: PyTree) -> PyTree:
        """Return the model that `fit_function` computes, as JAX arrays."""
        with jax.default_matmul_precision("highest"):
            return jax.tree.map(jnp.asarray, self.fit_function(*arguments))

    def compute_residual_norms(self, data: PyTree, model: PyTree) -> jax.Array:
        """Return the norm of each point's residual, with NaN replaced by infinity."""
        with jax.default_matmul_precision("highest"):
            residuals = jnp.asarray(self.residual_function(data, model))
        if residuals.ndim not in (1, 2):
            raise ValueError(f"residuals must return shape (n,) or (n, d), got {residuals.shape}.")
        return compute_row_norms(residuals)

    def get_residual_dimension(self, data: PyTree, model: PyTree) -> int:
        """Return the number of components of each point's residual."""
        return (*jax.eval_shape(self.residual_function, data, model).shape, 1)[1]

    def attach_fingerprint(self, function: Callable[..., PyTree], *arguments: PyTree) -> Self:
        """Return a copy whose `jaxpr_hash` is that of ``function(self, *arguments)``."""
        if not tracers.is_eager(arguments):
            return self
        jaxpr_hash = callables.compute_jaxpr_hash(function, self, *arguments)
        return dataclasses.replace(self, jaxpr_hash=jaxpr_hash)


def compute_row_norms(residuals: jax.Array) -> jax.Array:
    """Return the norm of each row of a vector or matrix, with NaN replaced by infinity."""
    norms = abs(residuals) if residuals.ndim == 1 else compute_column_norms(residuals.T)
    return jnp.where(jnp.isnan(norms), np.inf, norms)


def prepare_data(data: PyTree) -> PyTree:
    """Return `data` with NaN for masked values. A large offset triggers the float64 retry."""
    data = jax.tree.map(_prepare_leaf, data)
    if is_float32_attempt():
        check_resolved(not any(map(_has_large_offset, jax.tree.leaves(data))))
    return data


def _prepare_leaf(leaf: PyTree) -> PyTree:
    leaf = callables.create_uncached_view(validation.fill_masked(leaf))
    is_half_precision = eqx.is_inexact_array(leaf) and leaf.dtype.itemsize < 4
    return leaf.astype(np.float32) if is_half_precision else leaf


def _has_large_offset(leaf: object) -> bool:
    if not isinstance(leaf, np.ndarray | jax.Array) or tracers.contains_tracer(leaf):
        return False
    is_real = getattr(leaf.dtype, "kind", "") in ("f", "i", "u")
    if not is_real or not leaf.ndim or not leaf.size or meshes.is_multi_device(leaf):
        return False
    sample = np.asarray(leaf)[:: padding.ceil_divide(len(leaf), _SAMPLE_ROWS)].astype(np.float64)
    # Quartiles ignore outliers, and NaN sorts last.
    lower, upper = np.sort(sample, 0)[[len(sample) // 4, 3 * len(sample) // 4]]
    with np.errstate(invalid="ignore"):
        return bool(((upper > lower) & (abs(lower) > _MAX_OFFSET_RATIO * (upper - lower))).any())
