"""The gradient of u' K v, as fused products with a differentiated profile.

With K[i, j] = f(s), s = sum_f w[f] term(x[i, f], y[j, f]) and W[i, j] = f'(s) u[i] . v[j], the
gradients in x and w are moments sum_j W[i, j] g(x[i, f], y[j, f]): g is the term's derivative for
x, and the term itself for w. A distance or a dot product expands g in powers of y, which makes the
moments a matrix product. That form cancels where the distance does, so a tile that is
recomputed for accuracy computes its moments by direct sums too.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.kernels import DistanceKernel
from jaxkern.pairwise.backends.fused import launches, products, tiles
from jaxkern.pairwise.backends.fused.launches import RowReduction, Target
from jaxkern.pairwise.backends.fused.operands import (
    FLOAT16_EXPONENT,
    compute_float16_scale,
    pad_points,
    stack_planes,
)
from jaxkern.pairwise.backends.fused.profile_lowering import LoweredProfile, lower_profile
from jaxkern.pairwise.backends.fused.tiles import TILE_COLUMNS, TILE_ROWS, Pieces, TileIterator
from jaxkern.pairwise.numerics.direct_summation import TermSum
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan, Formula
from jaxkern.pairwise.planning.metrics import DotProduct, MatmulMetric, SquaredDistance
from jaxkern.support import jaxprs, mosaic
from jaxkern.support.mosaic import Index, Ref
from jaxkern.support.padding import ceil_divide
from jaxkern.support.typing import PyTree

_MAX_GROUP_FEATURES = 64
_MAX_UNROLLED_COLUMNS = 2
_MIN_ROW_MAXIMUM = 1e-30


class _Moments(NamedTuple):
    moments: jax.Array
    row_sums: jax.Array
    """The row sums of W, over the tiles that were multiplied by the basis."""


def get_differentiable_inputs(
    plan: EvaluationPlan,
) -> tuple[list[jax.Array], jax.Array | None, jax.Array, jax.Array]:
    """Return the profile's parameters, the features' weights, and the points of both operands."""
    x, y = (stack_planes(operand).sum(0).T for (operand,) in (plan.rows, plan.columns))
    return flatten_parameters(plan.formula)[0], launches.get_metric(plan).weights, x, y


def flatten_parameters(formula: Formula) -> tuple[list[jax.Array], Callable[..., jax.Array]]:
    """Return the scalars that the formula reads, and the formula as a function of (those, s)."""
    leaves, structure = jax.tree.flatten(formula)

    def evaluate_leaves(leaves: list[jax.Array], metric: jax.Array) -> jax.Array:
        formula = jax.tree.unflatten(structure, leaves)
        return formula.wrap_log_domain(formula)(metric)

    is_used = jaxprs.find_used_inputs(evaluate_leaves, leaves, jnp.float32(0))
    used = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if is_used[index] and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }
    sizes = {index: jnp.size(leaf) for index, leaf in used.items()}
    parameters = [entry for leaf in used.values() for entry in jnp.ravel(leaf)]

    def evaluate_parameters(parameters: list[jax.Array], metric: jax.Array) -> jax.Array:
        entries, replaced = iter(parameters), list(leaves)
        for index, size in sizes.items():
            stacked = jnp.stack([next(entries) for _ in range(size)])
            replaced[index] = stacked.reshape(jnp.shape(leaves[index]))
        return evaluate_leaves(replaced, metric)

    return parameters, evaluate_parameters


def lower_derivatives(plan: EvaluationPlan) -> tuple[LoweredProfile, list[LoweredProfile]]:
    """Return the lowered derivatives of the profile in the metric, and in each parameter."""
    parameters, evaluate = flatten_parameters(plan.formula)

    def lower_derivative(index: int) -> LoweredProfile:
        def compute_derivative(metric: jax.Array) -> jax.Array:
            *before, varied = [metric, *parameters][: index + 1]

            def evaluate_at(value: jax.Array) -> jax.Array:
                arguments = [*before, value, *parameters[index:]]
                return evaluate(arguments[1:], arguments[0])

            return jax.jvp(evaluate_at, (varied,), (jnp.ones_like(varied),))[1]

        return lower_profile(compute_derivative)

    derivative, *others = map(lower_derivative, range(1 + len(parameters)))
    return derivative, others


def lower_term_derivative(plan: EvaluationPlan) -> LoweredProfile | None:
    """Return the lowered derivative of the term in x, or None for a distance or dot product."""
    feature_sum = launches.get_metric(plan).feature_sum
    if not isinstance(feature_sum, TermSum) or feature_sum.term is DistanceKernel.term:
        return None

    def compute_derivative(x: jax.Array, y: jax.Array, difference: jax.Array) -> jax.Array:
        one = jnp.ones_like(x)
        return jax.jvp(lambda x, d: feature_sum.term(x, y, d), (x, difference), (one, one))[1]

    return lower_profile(compute_derivative, 3)


def compute_point_gradient(
    plan: EvaluationPlan, derivative: LoweredProfile, u: jax.Array, v: jax.Array, target: Target
) -> jax.Array:
    """Return the (n, features) gradient in the points of the rows."""
    metric = launches.get_metric(plan)
    sum_moments = functools.partial(_sum_moments, plan, derivative, u, v, target)
    if isinstance(metric, DotProduct):
        gradient = sum_moments(basis=metric.compute_vectors(plan.columns[0].points)).moments
    elif term_derivative := lower_term_derivative(plan):
        gradient = sum_moments(term_derivative).moments
    else:
        difference = lower_profile(lambda x, y, difference: difference, 3)
        if isinstance(metric, SquaredDistance):
            x, y = _compute_vectors(plan, metric)
            moments, row_sums = sum_moments(difference, -y)
            gradient = 2 * (x * row_sums + moments)
        else:
            gradient = 2 * sum_moments(difference).moments
    return gradient if metric.weights is None else gradient * metric.weights


def compute_weight_gradient(
    plan: EvaluationPlan, derivative: LoweredProfile, u: jax.Array, v: jax.Array, target: Target
) -> jax.Array:
    """Return the gradient in the features' weights."""
    metric = launches.get_metric(plan)
    sum_moments = functools.partial(_sum_moments, plan, derivative, u, v, target)
    if isinstance(metric, DotProduct):
        x, y = _compute_vectors(plan, metric)
        return (x * sum_moments(basis=y).moments).sum(0)
    assert isinstance(metric.feature_sum, TermSum)
    term = lower_profile(metric.feature_sum.term, 3)
    if not isinstance(metric, SquaredDistance):
        return sum_moments(term).moments.sum(0)
    x, y = _compute_vectors(plan, metric)
    moments, row_sums = sum_moments(term, jnp.hstack([y * y, y]))
    second, first = jnp.split(moments, 2, 1)
    return (x * (x * row_sums - 2 * first) + second).sum(0)


def _compute_vectors(plan: EvaluationPlan, metric: MatmulMetric) -> list[jax.Array]:
    return [metric.compute_vectors(operand.points) for (operand,) in (plan.rows, plan.columns)]


def _sum_moments(
    plan: EvaluationPlan,
    derivative: LoweredProfile,
    u: jax.Array,
    v: jax.Array,
    target: Target,
    term: LoweredProfile | None = None,
    basis: jax.Array | None = None,
) -> _Moments:
    """Return the moments of W.

    A tile of direct sums adds sum_j W[i, j] term(x, y, x - y) to the first columns, one for each
    feature. Any other tile, and every tile if `term` is None, adds W @ basis.
    """
    feature_count = stack_planes(plan.rows[0]).shape[1]
    column_count = feature_count if basis is None else basis.shape[1]
    width = products.choose_group_width(column_count, _MAX_GROUP_FEATURES)
    shape = TILE_ROWS, width
    multiplier = products.TileMultiplier(target.matrix_unit, jnp.float16, tiles.CROSS_TERMS, width)
    scales, pieces, scratch = jnp.ones(column_count, jnp.float32), None, ()
    if basis is not None:
        scales = compute_float16_scale(jnp.abs(basis).max(0))
        pieces, scratch = multiplier.prepare_matrix(basis / scales)

    def sum_tiles(iterator: TileIterator, group: Index, refs: PyTree, scratch: PyTree) -> _Moments:
        u, v, scales, pieces, scalars = refs
        span = iterator.span
        stream = None if pieces is None else multiplier.open_stream(span, group, pieces, scratch)
        scalars = [] if scalars is None else tiles.load_scalars(scalars)
        start = group * width

        def add_direct_sums(step: jax.Array, tile: jax.Array, state: _Moments) -> _Moments:
            def add_feature(moments: jax.Array, feature: Index, x: Pieces, y: Pieces) -> jax.Array:
                assert term is not None
                difference = functools.reduce(operator.add, map(operator.sub, x, y))
                sums = (tile * term([x[0], y[0], difference], scalars)[0]).sum(1)
                is_target = mosaic.create_column_indices(shape) == feature - start
                return jnp.where(is_target, moments + mosaic.broadcast_rows(sums, shape), moments)

            stop = jnp.minimum(start + width, feature_count)
            moments = iterator.fold_features(step, add_feature, state.moments, start, stop)
            return state._replace(moments=moments)

        def add_product(block: Ref, tile: jax.Array, state: _Moments) -> _Moments:
            # Each row has its own scale, so that small rows keep their precision in float16.
            maxima = jnp.maximum(jnp.abs(tile).max(1), _MIN_ROW_MAXIMUM)
            row_scales = maxima * 2.0**-FLOAT16_EXPONENT
            row_sums = state.row_sums + tile.sum(1)
            scaled_tile = tile * tiles.broadcast_rows(1 / row_scales)
            sums = multiplier.multiply_tile(scaled_tile, block, scratch)
            column_scales = mosaic.load_columns(scales.at[mosaic.get_tile_slice(group, width)])
            sums *= mosaic.broadcast_columns(column_scales, shape)
            sums *= mosaic.broadcast_rows(row_scales, shape)
            return _Moments(state.moments + sums, row_sums)

        def add_tile(step: jax.Array, state: _Moments) -> _Moments:
            (derivatives,), is_direct = iterator.compute_tile(step)
            tile = derivatives * _multiply_outer(iterator, step, u, v)
            add_directly = functools.partial(add_direct_sums, step)
            if stream is None:
                return add_directly(tile, state)
            add_by_product = functools.partial(add_product, stream.wait_for_block(step))
            if term is None or is_direct is False:
                state = add_by_product(tile, state)
            else:
                state = lax.cond(is_direct, add_directly, add_by_product, tile, state)
            stream.release_slot(step)
            return state

        zeros = _Moments(mosaic.create_full(shape), mosaic.create_full((TILE_ROWS,)))
        return lax.fori_loop(0, span.tile_count, add_tile, zeros)

    vectors = pad_points(u, TILE_ROWS).T, pad_points(v, TILE_COLUMNS).T
    operands = *vectors, pad_points(scales, width), pieces, term and term.scalars
    output_types = tuple(jax.ShapeDtypeStruct(s, jnp.float32) for s in [(width,), ()])
    group_count = ceil_divide(column_count, width)
    reduction = RowReduction(sum_tiles, output_types, operands, scratch, group_count)
    moments, row_sums = launches.reduce_rows(plan, derivative, reduction, target)
    moments = jnp.hstack(list(moments.sum(0)))[:, :column_count]
    return _Moments(moments, row_sums[:, 0].sum(0)[:, None])


def _multiply_outer(iterator: TileIterator, step: jax.Array, u: Ref, v: Ref) -> jax.Array:
    """Return the tile of u[i] . v[j], for references with the points along the last axis."""

    def multiply_column(column: Index) -> jax.Array:
        rows = tiles.broadcast_rows(iterator.load_rows(u, column))
        return rows * tiles.broadcast_columns(iterator.load_columns(v, step, column))

    if u.shape[0] <= _MAX_UNROLLED_COLUMNS:
        return functools.reduce(operator.add, map(multiply_column, range(u.shape[0])))
    first = multiply_column(0)
    return lax.fori_loop(1, u.shape[0], lambda c, total: total + multiply_column(c), first)
