"""The pairwise scalars that kernels are functions of, each with its fastest accurate tile method.

======================  ========================================================================
`PairFunctionMetric`    A kernel's own `pair` method, mapped over the tile.
`DirectSumMetric`       A sum over features, computed pair by pair.
`UnrolledSumMetric`     The same sum for very few features, as one fused loop.
`MatmulMetric`          A matrix product, whose inaccurate entries are recomputed by direct sums:
                        `SquaredDistance`, `DotProduct` and `DotFromDistance`.
======================  ========================================================================
"""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.kernels import Kernel
from jaxkern.kernels.hyperparameters import cast_float_leaves
from jaxkern.linalg.matmul import Precision, multiply_blockwise
from jaxkern.pairwise.inputs.points import Points, get_point_shape, sum_components
from jaxkern.pairwise.numerics import error_bounds
from jaxkern.pairwise.numerics.direct_summation import Components, FeatureSum
from jaxkern.pairwise.numerics.error_bounds import (
    RecomputeInterval,
    SampledCurve,
    get_unit_roundoff,
)
from jaxkern.pairwise.numerics.log_domain import trace_log_scaled
from jaxkern.pairwise.numerics.recomputation import DirectTile, recompute_inaccurate_entries
from jaxkern.pairwise.planning.cost_model import PairCost, estimate_cost
from jaxkern.support.batching import vmap_in_batches
from jaxkern.support.callables import call_with_copied_constants
from jaxkern.support.custom_derivatives import attach_tangent
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.mixed_precision import call_in_float64
from jaxkern.support.pytrees import PytreeDataclass
from jaxkern.support.summation import sum_blockwise
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array, PyTree, Scalar

_Tiles = Sequence[jax.Array]


class MetricOperand(NamedTuple):
    """A metric's data for the rows or for the columns. Every array has the points first."""

    points: PyTree
    norms: Any = None
    """The squared norms, as an array for a `MatmulMetric`, and None for any other metric."""
    recompute_interval: RecomputeInterval | None = None
    """Set only for the rows, by `attach_recompute_intervals`."""
    source: tuple[PyTree, jax.Array] | None = None
    """For gathered points, the full data set and the indices. Recomputation reads these, so that
    the gather can fuse into the matrix product and is not stored a second time."""


class PairwiseMetric(PytreeDataclass):
    """A scalar for each pair of points. It need not be a metric in the mathematical sense."""

    def create_operand(self, points: PyTree) -> MetricOperand:
        """Return the data that tiles need of a data set."""
        return MetricOperand(points)

    @abc.abstractmethod
    def compute_tile(
        self, rows: MetricOperand, columns: MetricOperand, earlier: _Tiles
    ) -> jax.Array:
        """Return the value for every row and column. `earlier` has the preceding metrics' tiles."""

    @abc.abstractmethod
    def compute_paired(self, x: PyTree, y: PyTree) -> jax.Array:
        """Return the value for x[i] and y[i], for each i."""

    @abc.abstractmethod
    def compute_pair(self, x: PyTree, y: PyTree) -> jax.Array:
        """Return the value for two single points, in a form that is cheap to differentiate."""

    def compute_self_pairs(self, operand: MetricOperand) -> jax.Array:
        """Return the value for each point and itself."""
        return self.compute_paired(operand.points, operand.points)


class PairFunctionMetric(PairwiseMetric):
    """The value of a kernel that has no profile. Points are `Points`, or only their values."""

    kernel: Kernel
    dtype: np.dtype = eqx.field(static=True)
    swaps_arguments: bool = eqx.field(static=True)
    device_profile: DeviceProfile = eqx.field(static=True)

    def compute_tile(
        self, rows: MetricOperand, columns: MetricOperand, earlier: _Tiles
    ) -> jax.Array:
        def compute_row(x: PyTree) -> jax.Array:
            return vmap_in_batches(lambda y: self.compute_pair(x, y), columns.points, batch_size)

        batch_size = self._choose_batch_size(rows.points)
        return vmap_in_batches(compute_row, rows.points, batch_size)

    def compute_paired(self, x: PyTree, y: PyTree) -> jax.Array:
        batch_size = self._choose_batch_size(x)
        return vmap_in_batches(lambda pair: self.compute_pair(*pair), (x, y), batch_size)

    def compute_pair(self, x: PyTree, y: PyTree) -> jax.Array:
        points = [point if isinstance(point, Points) else Points(point) for point in (x, y)]

        def evaluate_kernel(dtype: np.dtype) -> jax.Array:
            kernel = cast_float_leaves(self.kernel, dtype)
            x, y = (sum_components(point.components, dtype) for point in points)
            with jax.default_matmul_precision("highest"):
                value = kernel.pair(y, x) if self.swaps_arguments else kernel.pair(x, y)
            return as_kernel_value(kernel, value, dtype)

        if self.dtype == np.float32 and any(point.cast_residuals for point in points):
            # The exponential stays outside the float64 call, where `log_sum` and `topk` find it.
            return call_in_float64(
                lambda dtype: trace_log_scaled(lambda: evaluate_kernel(dtype))()
            ).to_array()
        return call_with_copied_constants(lambda: evaluate_kernel(self.dtype))

    def estimate_pair_cost(self, points: PyTree) -> PairCost:
        """Return the cost of one pair of such points."""
        point = get_point_shape(points)
        return estimate_cost(self.compute_pair, point, point)

    def _choose_batch_size(self, points: PyTree) -> int:
        return self.device_profile.get_point_batch_size(self.estimate_pair_cost(points).point_size)


class DirectSumMetric(PairwiseMetric):
    """A weighted sum over features. Points are `Components` of shape (n_points, n_features)."""

    feature_sum: FeatureSum
    weights: jax.Array | None

    def arrange_points(self, points: Components) -> PyTree:
        """Return the points in the layout that `compute_tile` reads."""
        return points

    def create_operand(self, points: Components) -> MetricOperand:
        return MetricOperand(self.arrange_points(points))

    def compute_tile(
        self, rows: MetricOperand, columns: MetricOperand, earlier: _Tiles
    ) -> jax.Array:
        tile = DirectTile(self.feature_sum, rows.points, columns.points, self.weights)
        return tile.compute_entries()

    def compute_paired(self, x: Components, y: Components) -> jax.Array:
        x, y = jax.tree.map(jnp.transpose, (x, y))
        return self.feature_sum(x, y, self.weights)

    def compute_pair(self, x: Components, y: Components) -> jax.Array:
        x, y = ([jnp.asarray(component) for component in point] for point in (x, y))
        return self.feature_sum.sum_vectors(x, y, self.weights)


class UnrolledSumMetric(DirectSumMetric):
    """A sum over so few features that each is a separate array, and a tile is one fused loop."""

    def arrange_points(self, points: Components) -> PyTree:
        return [tuple(component.T) for component in points]

    def compute_tile(
        self, rows: MetricOperand, columns: MetricOperand, earlier: _Tiles
    ) -> jax.Array:
        x = jax.tree.map(lambda feature: feature[:, None], rows.points)
        return self.feature_sum(x, columns.points, self.weights)


class MatmulMetric(DirectSumMetric):
    """A sum over features that a matrix product estimates, and direct sums correct."""

    device_profile: DeviceProfile = eqx.field(static=True)
    precision: Precision = eqx.field(static=True)

    @abc.abstractmethod
    def compute_vectors(self, points: Components) -> jax.Array:
        """Return the operand of the matrix product, of shape (n_points, n_features)."""

    @abc.abstractmethod
    def estimate_tile(
        self, rows: MetricOperand, columns: MetricOperand, earlier: _Tiles
    ) -> jax.Array:
        """Return the tile without error control."""

    @abc.abstractmethod
    def estimate_relative_error(self, operand: MetricOperand) -> float:
        """Return the rounding error of an estimate, relative to the squared norms."""

    @abc.abstractmethod
    def compute_recompute_interval(
        self,
        curves: Sequence[SampledCurve],
        rows: MetricOperand,
        columns: MetricOperand,
        error: Scalar,
    ) -> RecomputeInterval | None:
        """Return each row's estimates whose error may exceed the tolerance of one of `curves`.

        `error` is the result of `estimate_relative_error`. Only the operands' norms are read. If
        they are concrete, the result is None where every interval would be empty.
        """

    def create_operand(self, points: Components) -> MetricOperand:
        return MetricOperand(points, self.compute_norms(points))

    def compute_norms(self, points: Components) -> Array:
        """Return the weighted squared norm of each point's vector."""
        vectors = self.compute_vectors(points)
        squares = self._apply_weights(vectors) * vectors
        # NumPy's own sum is pairwise.
        return squares.sum(1) if isinstance(squares, np.ndarray) else sum_blockwise(squares, 1)

    def compute_tile(
        self, rows: MetricOperand, columns: MetricOperand, earlier: _Tiles
    ) -> jax.Array:
        estimates, interval = self.estimate_tile(rows, columns, earlier), rows.recompute_interval
        if interval is None:
            return estimates
        direct = DirectTile(self.feature_sum, rows.points, columns.points, self.weights)
        if rows.source and columns.source:
            (x, row_indices), (y, column_indices) = rows.source, columns.source
            direct = direct._replace(x=x, y=y, indices=(row_indices, column_indices))
        batch_size = self.device_profile.recompute_batch_size
        return recompute_inaccurate_entries(estimates, interval, direct, batch_size)

    def _compute_inner_products(self, x: jax.Array, y: jax.Array) -> jax.Array:
        padding = (0, 0), (0, -x.shape[1] % self.device_profile.contraction_size_multiple)
        x, y = jnp.pad(x, padding), jnp.pad(y, padding)
        return multiply_blockwise(self.device_profile, x, y, self.precision, "ik,jk")

    def _apply_weights(self, vectors: jax.Array) -> jax.Array:
        return vectors if self.weights is None else vectors * self.weights


class SquaredDistance(MatmulMetric):
    """|x - y|^2, as |x|^2 + |y|^2 - 2 x . y of the points relative to `center`."""

    center: jax.Array

    def compute_vectors(self, points: Components) -> jax.Array:
        return sum(points[1:], points[0] - self.center)

    def estimate_tile(
        self, rows: MetricOperand, columns: MetricOperand, earlier: _Tiles
    ) -> jax.Array:
        # The norms enter the product as two extra features, which saves a pass over the tile.
        x_norms, y_norms = rows.norms[:, None], columns.norms[:, None]
        x_vectors = -2 * self._apply_weights(self.compute_vectors(rows.points))
        x = [x_vectors, x_norms, jnp.ones_like(x_norms)]
        y = [self.compute_vectors(columns.points), jnp.ones_like(y_norms), y_norms]
        return self._compute_inner_products(jnp.hstack(x), jnp.hstack(y))

    def compute_tile(
        self, rows: MetricOperand, columns: MetricOperand, earlier: _Tiles
    ) -> jax.Array:
        return _clip_negative(super().compute_tile(rows, columns, earlier))

    def compute_self_pairs(self, operand: MetricOperand) -> jax.Array:
        return jnp.zeros_like(operand.norms)

    def estimate_relative_error(self, operand: MetricOperand) -> float:
        x = operand.points[0]
        return self.device_profile.estimate_distance_error(x.shape[1]) * get_unit_roundoff(x.dtype)

    def compute_recompute_interval(
        self,
        curves: Sequence[SampledCurve],
        rows: MetricOperand,
        columns: MetricOperand,
        error: Scalar,
    ) -> RecomputeInterval | None:
        return error_bounds.compute_distance_interval(curves, rows.norms, columns.norms, error)


class DotProduct(MatmulMetric):
    """x . y, by a matrix product. `feature_sum` is a `CompensatedDot`."""

    def compute_vectors(self, points: Components) -> jax.Array:
        return points[0]

    def estimate_tile(
        self, rows: MetricOperand, columns: MetricOperand, earlier: _Tiles
    ) -> jax.Array:
        return self._compute_inner_products(self._apply_weights(rows.points[0]), columns.points[0])

    def compute_paired(self, x: Components, y: Components) -> jax.Array:
        differentiable = (self._apply_weights(x[0]) * y[0]).sum(1)
        accurate = DirectSumMetric.compute_paired(*lax.stop_gradient((self, x, y)))
        return attach_tangent(accurate, differentiable)

    def compute_self_pairs(self, operand: MetricOperand) -> jax.Array:
        return operand.norms

    def estimate_relative_error(self, operand: MetricOperand) -> float:
        x = operand.points[0]
        return self.device_profile.estimate_dot_error(x.shape[1]) * get_unit_roundoff(x.dtype)

    def compute_recompute_interval(
        self,
        curves: Sequence[SampledCurve],
        rows: MetricOperand,
        columns: MetricOperand,
        error: Scalar,
    ) -> RecomputeInterval | None:
        xp = get_array_namespace(rows.norms, columns.norms)
        bounds = xp.sqrt(rows.norms) * xp.sqrt(columns.norms.max())
        return error_bounds.compute_dot_product_interval(curves, bounds, error)


class DotFromDistance(DotProduct):
    """x . y, as (|x|^2 + |y|^2 - |x - y|^2) / 2 from a distance that is computed anyway."""

    distance_index: int = eqx.field(static=True)

    def estimate_tile(
        self, rows: MetricOperand, columns: MetricOperand, earlier: _Tiles
    ) -> jax.Array:
        return (rows.norms[:, None] + columns.norms - earlier[self.distance_index]) / 2

    def estimate_relative_error(self, operand: MetricOperand) -> float:
        # The center lies among the points, so it at most quadruples the largest squared norm.
        x = operand.points[0]
        roundoff = get_unit_roundoff(x.dtype)
        return 4 * self.device_profile.estimate_distance_error(x.shape[1]) * roundoff

    def compute_recompute_interval(
        self,
        curves: Sequence[SampledCurve],
        rows: MetricOperand,
        columns: MetricOperand,
        error: Scalar,
    ) -> RecomputeInterval | None:
        bounds = jnp.full_like(rows.norms, jnp.maximum(rows.norms.max(), columns.norms.max()))
        return error_bounds.compute_dot_product_interval(curves, bounds, error)


def as_kernel_value(kernel: Kernel, value: jax.typing.ArrayLike, dtype: np.dtype) -> jax.Array:
    """Return a kernel's output for one pair as a scalar of `dtype`, or raise ValueError."""
    array = jnp.asarray(value)
    if array.size != 1 or jnp.iscomplexobj(array):
        raise ValueError(
            f"{type(kernel).__name__} must return one real number for two single points, "
            f"got dtype={array.dtype} and shape={array.shape}."
        )
    return (array.reshape(()) if array.ndim else array).astype(dtype)


@jax.custom_jvp
def _clip_negative(squared_distances: jax.Array) -> jax.Array:
    return jnp.maximum(squared_distances, 0)


# Clipping only removes rounding errors, so tangents pass through unchanged.
_clip_negative.defjvp(lambda primals, tangents: (_clip_negative(*primals), tangents[0]))
