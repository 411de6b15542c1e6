"""Products with a Gram matrix's derivatives, in the memory of one tile of the Gram matrix.

Autodiff is applied to each tile's computation, so the derivative of a matrix product is another
matrix product.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkern.linalg.matmul import sum_along_axis
from jaxkern.pairwise.backends.xla.reductions import RowReduction, TileOperands
from jaxkern.pairwise.derivatives.problem import (
    DerivativeProblem,
    get_differentiable_arrays,
    replace_differentiable_arrays,
)
from jaxkern.pairwise.inputs.points import Points
from jaxkern.pairwise.numerics.compensated import accumulate_term
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan
from jaxkern.support.typing import PyTree


class DerivativeProduct(RowReduction):
    """The product with `v` of shape (m, columns, ...). The result has the shape (n, columns, ...).

    Tiles operate on prepared points. `v` is pushed forward through the preparation, and the row
    sums are pulled back through it. The accumulator is a (sums, compensations) pair.
    """

    derivative: DerivativeProblem
    v: jax.Array

    def create_accumulator(self, *shape: int) -> PyTree:
        x, dtype = self.derivative.x, self.v.dtype
        template = jax.ShapeDtypeStruct((1,), dtype)
        if self.derivative.orders[0]:
            template = jax.eval_shape(self._prepare_arrays, x, x.values)
        shape = (*shape, self.v.shape[1])
        zeros = jax.tree.map(lambda leaf: jnp.zeros(shape + leaf.shape[1:], dtype), template)
        return zeros, zeros

    def accumulate_tile(
        self,
        state: PyTree,
        plan: EvaluationPlan,
        rows: TileOperands,
        columns: TileOperands,
        j: jax.Array,
    ) -> PyTree:
        row_order, column_order = self.derivative.orders
        row_operands, column_operands = rows.metric_operands, columns.metric_operands

        def compute_terms(row_arrays: PyTree, v: PyTree) -> jax.Array:
            def compute_tile(column_arrays: PyTree) -> jax.Array:
                return plan.compute_tile(
                    replace_differentiable_arrays(row_operands, row_arrays),
                    replace_differentiable_arrays(column_operands, column_arrays),
                )

            arrays = get_differentiable_arrays(column_operands)
            if column_order:
                return jax.jvp(compute_tile, [arrays], [v])[1]
            return compute_tile(arrays) * v

        def sum_rows(v: PyTree) -> PyTree:
            arrays = get_differentiable_arrays(row_operands)
            if row_order:
                return jax.grad(lambda arrays: compute_terms(arrays, v).sum())(arrays)
            return sum_along_axis(self.tiling.device_profile, compute_terms(arrays, v), 1)

        mask = self.tiling.columns.get_non_overlap_mask(j)
        v = jax.tree.map(lambda array: jnp.where(mask, array.T, 0).T, columns.column_data)
        terms = _map_columns(sum_rows, v)
        pairs = jax.tree.map(lambda term, *pair: accumulate_term(pair, term), terms, *state)
        return jax.tree.transpose(jax.tree.structure(terms), None, pairs)

    def finalize_accumulator(self, state: PyTree) -> jax.Array:
        sums, x = jax.tree.map(jnp.add, *state), self.derivative.x
        if not self.derivative.orders[0]:
            return sums
        _, pull_back = jax.vjp(functools.partial(self._prepare_arrays, x), x.values)
        return _map_columns(pull_back, sums)[0] / self.derivative.compute_tangent_scale()

    def _build_plan(self) -> EvaluationPlan:
        return self.derivative.build_plan(self.tiling.device_profile)

    def _get_column_data(self) -> PyTree:
        y = self.derivative.y
        if not self.derivative.orders[1]:
            return self.v
        _, push_forward = jax.linearize(functools.partial(self._prepare_arrays, y), y.values)
        return _map_columns(push_forward, self.v * self.derivative.compute_tangent_scale())

    def _prepare_arrays(self, points: Points, values: jax.Array) -> PyTree:
        """Return the differentiable arrays of the metric operands, as a function of `values`."""
        points, profile = points._replace(values=values), self.tiling.device_profile
        return get_differentiable_arrays(self.derivative.prepare_operands(points, profile))


def _map_columns(function: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    if jax.tree.leaves(tree)[0].shape[1] > 1:
        return jax.vmap(function, 1, 1)(tree)
    # XLA's CPU backend fuses far fewer operations around an axis of length one.
    result = function(jax.tree.map(lambda array: array[:, 0], tree))
    return jax.tree.map(lambda array: array[:, None], result)
