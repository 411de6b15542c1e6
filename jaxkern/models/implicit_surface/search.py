"""The search for an initial equation, which prevents a cluster of outliers from determining it.

A point's spacing is the distance to its neighbors. A point supports a fit if its distance to the
fit is far below its spacing. That holds along a curve, but for few points of a cluster of any size.
The search is repeated with the dense regions away from the first fit subsampled.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.models.implicit_surface.distances import sum_first_axis
from jaxkern.models.implicit_surface.point_features import PointFeatures
from jaxkern.solvers.ransac_solver import subsample_stratified
from jaxkern.solvers.robust_scale import estimate_robust_scale
from jaxkern.support.batching import TiledAxis
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import LIGHTLY_OPTIMIZED
from jaxkern.support.order_statistics import compute_weighted_median, compute_weighted_quantile
from jaxkern.support.typing import Array

# Neighbors come from a sample of reference points, so the cost is linear in the point count.
_SPACING_REFERENCES = 64
_COUNTING_REFERENCES = 256
_NEIGHBOR_RANK = 4
# Scattered outliers have large spacings, and would support any fit that passes near them.
_MAX_SPACING_RATIO, _SPACING_QUANTILE = 1.2, 0.6
_MAX_SUPPORT = 3.0
# A point's weight is unchanged up to these multiples of the expected neighbor count.
_MAX_DENSITY, _MAX_FINE_DENSITY = 0.8, 1.6
_FINE_RADIUS = 1 / 6
_CHUNK_POINTS = 4096
_MAX_ROUNDS = 2
# The fractions of the weight that clusters must lose for another round, and for a weighted refit.
_REPEAT_FRACTION, _REWEIGHT_FRACTION = 0.06, 0.12
# Data has no outliers if at most this fraction of the points is beyond this many noise scales.
_MAX_TAIL_FRACTION, _TAIL_SCALES = 0.03, 3
# The rest of a wide cluster inflates the median residual, but not that of the supporting points.
_MAX_SCALE_RATIO = 1.2

Proposer = Callable[[PointFeatures, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""Maps points, their spacings and a random key to an equation and its noise scale."""


def _compute_spacings(z: jax.Array, weights: jax.Array, key: jax.Array) -> jax.Array:
    """Return the radius around each point that contains about 6% of the points."""
    indices, reference_weights = subsample_stratified(weights, _SPACING_REFERENCES, key)
    squares = _compute_squared_distances(z[indices], reference_weights, z)
    # Distinct offsets make coincident reference points count separately.
    squares += np.finfo(z.dtype).eps ** 2 * np.arange(1, len(indices) + 1, dtype=z.dtype)[:, None]

    def find_next(_: int, previous: jax.Array) -> jax.Array:
        return jnp.where(squares > previous, squares, np.inf).min(0)

    radii = jnp.sqrt(lax.fori_loop(0, _NEIGHBOR_RANK, find_next, jnp.zeros_like(z[:, 0])))
    quantile = compute_weighted_quantile(radii, weights, _SPACING_QUANTILE * weights.sum())
    return jnp.nan_to_num(jnp.minimum(radii, _MAX_SPACING_RATIO * quantile), posinf=0)


def _compute_support(distances: jax.Array, spacings: jax.Array) -> jax.Array:
    """Return log(spacings / distances), clipped, for the points' distances to a fit."""
    support = jnp.minimum(jnp.log(spacings / distances), _MAX_SUPPORT)
    return jnp.where(distances < spacings, support, 0)


class SearchSetup(NamedTuple):
    """The values that all rounds of the search share."""

    spacings: jax.Array
    uniforms: jax.Array
    """A round retains the points whose factors exceed these."""
    reference_indices: jax.Array
    reference_weights: jax.Array
    proposal_key: jax.Array


@jit(compiler_options=LIGHTLY_OPTIMIZED)
def prepare_search(z: jax.Array, weights: jax.Array, key: jax.Array) -> SearchSetup:
    """Return the setup of `search_surface` for the normalized points `z`."""
    density_key, subsample_key, proposal_key = jax.random.split(key, 3)
    spacings = _compute_spacings(z, weights, density_key)
    uniforms = jax.random.uniform(subsample_key, weights.shape, np.float32)
    indices, reference_weights = subsample_stratified(weights, _COUNTING_REFERENCES, density_key)
    return SearchSetup(spacings, uniforms, indices, reference_weights, proposal_key)


class Density(NamedTuple):
    """Reference points, and the median spacing of the points that support a fit."""

    references: jax.Array
    weights: jax.Array
    is_supporting: jax.Array
    spacing: jax.Array

    @classmethod
    def from_fit(
        cls,
        data: PointFeatures,
        factors: jax.Array,
        distances: jax.Array,
        setup: SearchSetup,
    ) -> "Density":
        """Return the density, from the `distances` to a fit and the previous `compute_factors`."""
        spacings, indices = setup.spacings, setup.reference_indices
        support = data.weights * factors * _compute_support(distances, spacings) ** 2
        spacing = compute_weighted_median(spacings, support)
        # A fit through a cluster may have most of its support there.
        spacing = jnp.maximum(spacing, compute_weighted_median(spacings, data.weights) / 2)
        is_supporting = (distances <= spacings / 2)[indices]
        return cls(data.z[indices], setup.reference_weights, is_supporting, spacing)

    def compute_factors(self, z: jax.Array) -> jax.Array:
        """Return the factor on each point's weight: 1, or less in a cluster."""
        reference_count = (self.weights > 0).sum(dtype=z.dtype)
        expected_count = _NEIGHBOR_RANK * jnp.maximum(reference_count / _SPACING_REFERENCES, 1)
        limit = _MAX_DENSITY * expected_count
        fine_limit = _MAX_FINE_DENSITY * (1 + _FINE_RADIUS * expected_count)

        def compute_chunk(chunk: jax.Array) -> jax.Array:
            squares = _compute_squared_distances(self.references, self.weights, chunk)
            squares /= self.spacing**2
            # Supporting points are not counted, so a dense part of the curve retains its weight.
            counts = ((squares < 1) & ~self.is_supporting[:, None]).sum(0, dtype=z.dtype)
            # A cluster of few points has a large spacing, and so can appear to support the fit.
            fine_counts = (squares < _FINE_RADIUS**2).sum(0, dtype=z.dtype)
            return jnp.minimum(jnp.minimum(limit / counts, fine_limit / fine_counts), 1) ** 2

        axis = TiledAxis.create_balanced(len(z), _CHUNK_POINTS)
        return axis.unstack_tiles(lax.map(compute_chunk, axis.stack_tiles(z)))


def _compute_squared_distances(references: jax.Array, weights: Array, z: jax.Array) -> jax.Array:
    """Return (n_references, n_points) squares, which are infinite for a reference of weight 0."""
    squares = sum_first_axis((references.T[:, :, None] - z.T[:, None]) ** 2)
    return jnp.where(weights[:, None] > 0, squares, np.inf)


class SearchResult(NamedTuple):
    """An equation that the inliers satisfy, and the factors that reduce clusters' weights."""

    surface: jax.Array
    scale: jax.Array
    density: Density
    factors: jax.Array
    has_clusters: jax.Array
    """Whether the refit needs the factors."""


def search_surface(
    data: PointFeatures, propose: Proposer, always_repeat: bool, setup: SearchSetup
) -> SearchResult:
    """Return the proposal with the most support.

    The first proposal may pass through a cluster, but it gives the density along the true curve.
    Unless `always_repeat` is true, the second is made only if that density shows clusters.
    """
    spacings, uniforms, _, _, proposal_key = setup

    def compute_mean(values: jax.Array) -> jax.Array:
        return (data.weights * values).sum() / data.weights.sum()

    def needs_round(state: tuple[jax.Array, SearchResult]) -> jax.Array:
        index, previous = state
        is_clustered = compute_mean(1 - previous.factors) > _REPEAT_FRACTION
        return (index == 0) | ((always_repeat | is_clustered) & (index < _MAX_ROUNDS))

    def run_round(state: tuple[jax.Array, SearchResult]) -> tuple[jax.Array, SearchResult]:
        index, previous = state
        weights = data.weights * previous.factors
        sample = dataclasses.replace(data, weights=data.weights * (uniforms < previous.factors))
        surface, scale = propose(sample, spacings, jax.random.fold_in(proposal_key, index))
        distances = jax.vmap(data.compute_distances)(jnp.stack([surface, previous.surface]))
        scores = (weights * _compute_support(distances, spacings)).sum(1)
        is_worse = (index > 0) & ~(scores[0] >= scores[1])
        surface = jnp.where(is_worse, previous.surface, surface)
        scale = jnp.where(is_worse, jnp.fmin(previous.scale, scale), scale)
        distances = jnp.where(is_worse, distances[1], distances[0])
        density = Density.from_fit(data, previous.factors, distances, setup)
        factors = density.compute_factors(data.z)
        has_clusters = compute_mean(1 - factors) > _REWEIGHT_FRACTION
        has_clusters &= compute_mean(distances > _TAIL_SCALES * scale) > _MAX_TAIL_FRACTION
        support_scale = estimate_robust_scale(distances, weights * (distances < spacings), 1)
        reduced_scale = jnp.clip(_MAX_SCALE_RATIO * support_scale, data.min_scale, scale)
        scale = jnp.where(has_clusters, reduced_scale, scale)
        return index + 1, SearchResult(surface, scale, density, factors, has_clusters)

    ones = jnp.ones_like(data.weights)
    density_shapes = jax.eval_shape(Density.from_fit, data, ones, ones, setup)
    initial = SearchResult(
        surface=jnp.zeros((data.feature_count, 1), ones.dtype),
        scale=ones[0],
        density=jax.tree.map(jnp.zeros_like, density_shapes),
        factors=ones,
        has_clusters=jnp.bool(False),
    )
    return lax.while_loop(needs_round, run_round, (jnp.int32(0), initial))[1]
