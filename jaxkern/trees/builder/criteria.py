"""Split criteria: the histogram increments of a sample, and the gain of a split.

All sums are integers, so they do not depend on the order in which a device adds them. Gains are
computed in float64 and compared in float32, which hides the rounding differences between devices.
"""

import functools
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support.indexing import gather_in_bounds
from jaxkern.support.padding import round_up_to_bucket
from jaxkern.support.typing import Array
from jaxkern.trees.builder.bootstrap import WeightSampler

ClassificationCriterion = Literal["gini", "entropy", "log_loss"]
RegressionCriterion = Literal["squared_error", "friedman_mse"]

_MAX_UNROLLED_CHANNELS = 32
_WEIGHT_TOLERANCE = 1e-12
# Gains below these fractions of a node's weight are rounding errors.
_ENTROPY_TOLERANCE, _SQUARED_ERROR_TOLERANCE = 1e-13, 1e-22
_MIN_RESOLVED_GAP, _MAX_UNRESOLVED_FRACTION = 2.0**-30, 0.01


class TargetNormalization(NamedTuple):
    """Maps each node's targets into [-1, 1], so that other nodes do not limit their precision."""

    origin: jax.Array
    """(nodes, outputs)."""
    scale: jax.Array
    """(nodes,)."""


class NodeTotals(NamedTuple):
    """The sums over all samples of each node. Nodes are on the last axis."""

    sums: jax.Array
    """(channels, nodes)."""
    weight: jax.Array
    means: jax.Array
    """The float64 mean of each class indicator or target."""


class Criterion(eqx.Module):
    """An impurity measure, with the targets of the training samples.

    In classification, a histogram has one channel for the weight of each class. In regression, it
    has one for the weight and one for each weighted target. If `min_leaf_size` is set, a last
    channel counts the samples.
    """

    target_ids: Array
    """The class index of each row, or an integer that only rows with equal targets have."""
    targets: Array | None
    """(outputs, rows), in [-1, 1]. They are not centered, which could round them."""
    has_common_scale: np.bool_ | None
    """Whether one scale resolves the targets of all nodes, which saves a pass over each node."""
    min_leaf_size: np.integer | None
    """None for 1."""
    min_leaf_weight: np.integer
    sum_count: int = eqx.field(static=True)
    """The number of channels without the sample count."""
    is_entropy: bool = eqx.field(static=True)
    has_small_counts: bool = eqx.field(static=True)
    """Whether the weights are counts whose squared total fits in 32 bits."""

    @property
    def channel_count(self) -> int:
        """The number of histogram channels."""
        return self.sum_count + (self.min_leaf_size is not None)

    @property
    def increment_count(self) -> int:
        """The number of channels that one sample increments."""
        return self.channel_count - (self.sum_count - 1 if self.targets is None else 0)

    def get_targets(self, rows: jax.Array) -> jax.Array:
        """Return the targets of `rows`, with the outputs on a new first axis."""
        return jax.vmap(gather_in_bounds, (0, None))(self.targets, rows)

    def compute_increments(
        self, rows: jax.Array, weights: jax.Array, normalization: TargetNormalization | None
    ) -> jax.Array:
        """Return the samples' histogram increments on a new first axis. Padding has weight 0."""
        sums = [weights]
        if normalization is not None:
            values = (
                self.get_targets(rows) - normalization.origin.T[:, None]
            ) / normalization.scale
            sums += list(jnp.round(weights * values).astype(weights.dtype))
        counts = [(weights > 0).astype(weights.dtype)] * (self.channel_count - self.sum_count)
        return jnp.stack(sums + counts)

    def get_channel_indices(self, target_ids: jax.Array) -> jax.Array:
        """Return the channel of each result of `compute_increments`."""
        if self.targets is not None:
            channels = jnp.arange(self.channel_count, dtype=np.int32)
            return channels.reshape(-1, *[1] * target_ids.ndim)
        counts = [jnp.full_like(target_ids, self.sum_count)] * (self.channel_count - self.sum_count)
        return jnp.stack([target_ids, *counts])

    def compute_totals(self, sums: jax.Array) -> NodeTotals:
        """Return the weights and the means in `sums`, of shape (channels, nodes)."""
        weight, weighted = self._split_channels(sums)
        return NodeTotals(sums, weight, weighted.astype(np.float64) / weight.astype(np.float64))

    def compute_gain(self, left_sums: jax.Array, totals: NodeTotals) -> jax.Array:
        """Return the decrease in weighted impurity, or -1 where a child would be too small."""
        weight, left = self._split_channels(left_sums)
        is_valid = jnp.minimum(weight, totals.weight - weight) >= self.min_leaf_weight
        if self.min_leaf_size is not None:
            left_size = left_sums[-1]
            is_valid &= jnp.minimum(left_size, totals.sums[-1] - left_size) >= self.min_leaf_size
        parent, dtype = totals.sums[: self.sum_count], totals.means.dtype
        left_weight, right_weight = weight.astype(dtype), (totals.weight - weight).astype(dtype)
        if self.is_entropy:
            children = left.astype(dtype), (parent - left).astype(dtype)
            left_terms, right_terms = (
                jnp.where(counts > 0, counts * jnp.log2(counts / (total * totals.means)), 0)
                for counts, total in zip(children, (left_weight, right_weight), strict=True)
            )
            gain = _sum_channels(left_terms + right_terms)
        elif self.has_small_counts:
            # Sums of squares in 32-bit integers are exact, and faster than sums in float64.
            left_squares, right_squares, squares = (
                _sum_channels(counts.astype(np.uint32) ** 2).astype(dtype)
                for counts in (left, parent - left, parent)
            )
            numerator = left_squares * right_weight + right_squares * left_weight
            gain = numerator / (left_weight * right_weight) - squares / totals.weight.astype(dtype)
        else:
            # Gini impurity is the squared error of one-hot targets. This form does not cancel.
            deviation = _sum_channels((left.astype(dtype) - left_weight * totals.means) ** 2)
            gain = deviation * (left_weight + right_weight) / (left_weight * right_weight)
        tolerance = _ENTROPY_TOLERANCE if self.is_entropy else _SQUARED_ERROR_TOLERANCE
        gain = jnp.where(gain > tolerance * (left_weight + right_weight), gain, 0)
        # Gains that differ only by rounding are equal in float32, so the first candidate wins.
        return jnp.where(is_valid, gain.astype(np.float32), -1)

    def _split_channels(self, sums: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the weight, and the weighted sum of each class indicator or target."""
        if self.targets is None:
            return _sum_channels(sums[: self.sum_count]), sums[: self.sum_count]
        return sums[0], sums[1 : self.sum_count]


def build_criterion(
    name: str, y: np.ndarray, min_leaf_size: int, min_weight_fraction: float, sampler: WeightSampler
) -> tuple[Criterion, float]:
    """Return the criterion, padded to a size bucket, and the unit of its scaled targets.

    `y` holds class indices of shape (rows,), or regression targets of shape (rows, outputs).
    """
    target_ids, targets, unit, padding = y, None, 1.0, (0, round_up_to_bucket(len(y)) - len(y))
    if y.ndim == 2:
        _, target_ids = np.unique(y[:, 0] if y.shape[1] == 1 else y, axis=0, return_inverse=True)
        _, exponent = np.frexp(abs(y).max())
        targets = np.pad(np.ldexp(y.T, -exponent), ((0, 0), padding))
        unit = np.ldexp(y.shape[1] ** -0.5, exponent)
    min_weight = np.ceil(min_weight_fraction * sampler.total_weight * (1 - _WEIGHT_TOLERANCE))
    return Criterion(
        target_ids=np.pad(target_ids.ravel().astype(np.int32), padding),
        targets=targets,
        has_common_scale=None if targets is None else _has_common_scale(targets[:, : len(y)]),
        min_leaf_size=sampler.dtype.type(min_leaf_size) if min_leaf_size > 1 else None,
        min_leaf_weight=sampler.dtype.type(max(1, min_weight)),
        sum_count=int(y.max()) + 1 if targets is None else 1 + len(targets),
        is_entropy=name in ("entropy", "log_loss"),
        has_small_counts=bool(sampler.total_weight < 2**16),
    ), unit


def _has_common_scale(targets: np.ndarray) -> np.bool_:
    """Return whether one fixed-point scale resolves nearly all gaps between distinct targets."""
    gaps = np.diff(np.sort(targets))
    unresolved_counts = ((gaps > 0) & (gaps < _MIN_RESOLVED_GAP)).sum(1)
    return (unresolved_counts <= _MAX_UNRESOLVED_FRACTION * (gaps > 0).sum(1)).all()


def _sum_channels(terms: jax.Array) -> jax.Array:
    if len(terms) > _MAX_UNROLLED_CHANNELS:
        return terms.sum(0, terms.dtype)
    return functools.reduce(jnp.add, terms)
