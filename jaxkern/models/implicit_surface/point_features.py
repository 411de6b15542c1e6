"""The points of one fit. Their features are cached if small, and otherwise computed in chunks."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.models.implicit_surface.bases import Basis, FeatureEvaluation
from jaxkern.models.implicit_surface.distances import linearize_surface
from jaxkern.support.batching import TiledAxis
from jaxkern.support.typing import Tree

_CHUNK_ENTRIES = 2**17
_MAX_CACHED_ENTRIES = 2**22


def compute_stacked_factor(*blocks: jax.Array) -> jax.Array:
    """Return the square upper triangular R with R' R = A' A, where A stacks the blocks' rows."""
    rows = jnp.vstack(blocks)
    padding = max(0, rows.shape[1] - len(rows))
    return jnp.linalg.qr(jnp.pad(rows, ((0, padding), (0, 0))), mode="r")


class PointFeatures(eqx.Module):
    """Normalized points, with their weights, noise model and features."""

    basis: Basis
    z: jax.Array
    """The points in normalized coordinates, of shape (n_points, n_dimensions)."""
    covariance_roots: jax.Array | None
    weights: jax.Array
    is_central: jax.Array
    """False for the distant points that the normalization trims."""
    rounding_error: jax.Array
    """The rounding error of a distance."""
    quantization_step: jax.Array
    """The spacing of the grid that the points were rounded to, or zero."""
    gradient_factor: jax.Array
    """The R for which |R a|^2 is the mean squared gradient over the central points."""
    cached_features: FeatureEvaluation | None = None

    @classmethod
    def from_points(
        cls,
        basis: Basis,
        z: jax.Array,
        roots: jax.Array | None,
        weights: jax.Array,
        trimmed_weights: jax.Array,
        rounding_error: jax.Array,
        quantization_step: jax.Array,
    ) -> "PointFeatures":
        """Return the points with `gradient_factor` and `cached_features` computed."""
        feature_count = jax.eval_shape(basis.evaluate_features, z[:1]).values.shape[0]
        is_central, factor = trimmed_weights > 0, jnp.zeros((feature_count,) * 2, z.dtype)
        data = cls(basis, z, roots, weights, is_central, rounding_error, quantization_step, factor)
        data = data.take_points(None, weights)
        factor = data.compute_factor(get_gradients, trimmed_weights / trimmed_weights.sum())
        return dataclasses.replace(data, gradient_factor=factor)

    @property
    def feature_count(self) -> int:
        """The number of features, including the constant."""
        return len(self.gradient_factor)

    @property
    def min_scale(self) -> jax.Array:
        """The noise scale due to rounding alone, so that a row of pixels is no zero-error fit."""
        return jnp.maximum(self.rounding_error, self.quantization_step / 12**0.5)

    def take_points(self, indices: jax.Array | None, weights: jax.Array) -> "PointFeatures":
        """Return the points at `indices`, or all points for None, with new `weights`."""
        rows = {name: getattr(self, name) for name in ("z", "covariance_roots", "is_central")}
        rows = rows if indices is None else jax.tree.map(lambda array: array[indices], rows)
        data = dataclasses.replace(self, weights=weights, cached_features=None, **rows)
        if len(data.z) * self._entries_per_point > _MAX_CACHED_ENTRIES:
            return data
        return dataclasses.replace(data, cached_features=data.get_features())

    def get_features(self) -> FeatureEvaluation:
        """Return the features of all points, computing them if they are not cached."""
        return self.cached_features or self.basis.evaluate_whitened(self.z, self.covariance_roots)

    def map_points(self, function: Callable[[FeatureEvaluation], Tree]) -> Tree:
        """Apply a function that maps features to arrays with one entry per point."""
        if self.cached_features:
            return function(self.cached_features)
        indices = jnp.arange(self._chunks.tile_count)
        chunks = lax.map(lambda index: function(self._evaluate_chunk(index)), indices)
        return self._chunks.unstack_tiles(chunks)

    def compute_factor(
        self,
        get_rows: Callable[[FeatureEvaluation], jax.Array],
        weights: jax.Array,
        *extra_rows: jax.Array,
    ) -> jax.Array:
        """Return `compute_stacked_factor` of each point's weighted rows and of `extra_rows`."""

        def weight_rows(features: FeatureEvaluation, weights: jax.Array) -> jax.Array:
            # The features of a distant point with zero weight may have overflowed.
            rows = jnp.where(weights > 0, get_rows(features) * jnp.sqrt(weights), 0)
            return rows.reshape(len(rows), -1).T

        if self.cached_features:
            blocks = weight_rows(self.cached_features, weights), *extra_rows
            # On a GPU, jax 0.11 fuses the normalization of the weights with the concatenation of a
            # single row into a Triton kernel that fails to compile.
            blocks = lax.optimization_barrier(blocks) if extra_rows else blocks
            return compute_stacked_factor(*blocks)
        axis = self._chunks

        def add_chunk(factor: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
            masked = jnp.where(axis.get_non_overlap_mask(index), axis.take_tile(weights, index), 0)
            rows = weight_rows(self._evaluate_chunk(index), masked)
            return compute_stacked_factor(factor, compute_stacked_factor(rows)), None

        width = jax.eval_shape(lambda index: get_rows(self._evaluate_chunk(index)), 0).shape[0]
        initial = compute_stacked_factor(jnp.zeros((width, width), weights.dtype), *extra_rows)
        return lax.scan(add_chunk, initial, jnp.arange(axis.tile_count))[0]

    def normalize_coefficients(self, coefficients: jax.Array) -> jax.Array:
        """Scale each equation to a mean squared gradient of one. Zero columns stay zero."""
        norms = jnp.linalg.norm(self.gradient_factor @ coefficients, axis=0)
        min_norms = jnp.finfo(norms.dtype).eps * jnp.linalg.norm(coefficients, axis=0)
        return coefficients / jnp.where(min_norms > 0, jnp.maximum(norms, min_norms), 1)

    def compute_distances(self, coefficients: jax.Array, codimension: int = 1) -> jax.Array:
        """Return each point's first-order distance to the zero set of the equations."""
        return self.map_points(lambda f: linearize_surface(f, coefficients, codimension).distances)

    @property
    def _entries_per_point(self) -> int:
        return self.feature_count * (1 + self.z.shape[1])

    @property
    def _chunks(self) -> TiledAxis:
        max_points = max(_CHUNK_ENTRIES // self._entries_per_point, 8 * self.feature_count)
        return TiledAxis.create_balanced(len(self.z), max_points)

    def _evaluate_chunk(self, index: jax.Array) -> FeatureEvaluation:
        z, roots = self._chunks.take_tile((self.z, self.covariance_roots), index)
        return self.basis.evaluate_whitened(z, roots)


def get_values(features: FeatureEvaluation) -> jax.Array:
    """Return the feature values, as the `get_rows` argument of `compute_factor`."""
    return features.values


def get_gradients(features: FeatureEvaluation) -> jax.Array:
    """Return the feature gradients, as the `get_rows` argument of `compute_factor`."""
    return features.gradients
