"""The memory layout of a plan's arrays for the fused kernel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.pairwise.planning import metrics
from jaxkern.pairwise.planning.metrics import DirectSumMetric, MetricOperand
from jaxkern.support.mosaic import MatrixUnit, Ref
from jaxkern.support.typing import DTypeLike, PyTree

CHUNK_DEPTH = 64
"""Features in one pass of the tensor cores. They round toward zero, which biases longer sums."""

FLOAT16_EXPONENT = 14
"""Values are scaled to below 2 to this power before they are split into float16 halves."""


class FusedOperand(NamedTuple):
    """The rows or the columns, padded to complete tiles with copies of the last point.

    The fields are arrays outside the GPU kernel, and references inside it. For direct sums, all
    fields but `planes` are None.
    """

    planes: Ref
    """(pieces, features, points): the exact data, for direct sums."""
    halves: Ref = None
    """(chunks, 2, points, depth) float16 before `arrange_operand`: the high and low halves of the
    vectors, divided by `scale`."""
    scale: Ref = None
    norms: Ref = None
    """The squared norms, if the metric is a distance."""
    recompute_interval: PyTree = None


def build_operand(
    metric: DirectSumMetric, operand: MetricOperand, tile_size: int, matrix_unit: MatrixUnit
) -> FusedOperand:
    """Return the rows or the columns in the layout for tiles of `tile_size` points."""
    operand = jax.tree.map(lambda array: pad_points(array, tile_size, "edge"), operand)
    planes = stack_planes(operand)
    if not isinstance(metric, metrics.MatmulMetric):
        return FusedOperand(planes)
    vectors = metric.compute_vectors(operand.points)
    if metric.weights is not None:
        # With the weights on one operand, the features' magnitudes could exceed float16's range.
        vectors = vectors * jnp.sqrt(metric.weights)
    scale = compute_float16_scale(jnp.abs(vectors).max())
    point_count, feature_count = vectors.shape
    depth = choose_depth(feature_count)
    padded = jnp.pad(vectors / scale, ((0, 0), (0, -feature_count % depth)))
    chunks = padded.reshape(point_count, -1, depth).swapaxes(0, 1)
    halves = matrix_unit.arrange_operand(jnp.stack(split_float32(chunks, jnp.float16, 2), 1))
    norms = operand.norms if isinstance(metric, metrics.SquaredDistance) else None
    return FusedOperand(planes, halves, scale, norms, operand.recompute_interval)


def choose_depth(feature_count: int) -> int:
    """Return the number of features in one chunk of `FusedOperand.halves`."""
    return next((depth for depth in (16, 32) if feature_count <= depth), CHUNK_DEPTH)


def stack_planes(operand: MetricOperand) -> jax.Array:
    """Return the operand's points with shape (pieces, features, points)."""
    return jnp.stack([jnp.stack(p) if isinstance(p, tuple) else p.T for p in operand.points])


def compute_float16_scale(magnitude: jax.Array) -> jax.Array:
    """Return the power of two that divides `magnitude` to near the top of float16's range."""
    exponent = jnp.maximum(jnp.frexp(magnitude)[1] - FLOAT16_EXPONENT, -126)
    return jnp.ldexp(jnp.float32(1), exponent)


def split_float32(array: jax.Array, dtype: DTypeLike, piece_count: int) -> list[jax.Array]:
    """Return `piece_count` arrays of a 16-bit dtype whose sum approximates the float32 array."""
    pieces = []
    for _ in range(piece_count):
        # XLA may eliminate a plain round trip through `dtype`.
        head = lax.reduce_precision(array, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)
        pieces.append(head.astype(dtype))
        array = array - head
    return pieces


def pad_points(array: jax.Array, multiple: int, mode: str = "constant") -> jax.Array:
    """Return the array with its first axis padded to a multiple of `multiple`."""
    return jnp.pad(array, [(0, -len(array) % multiple)] + [(0, 0)] * (array.ndim - 1), mode)
