"""Sums over features, evaluated pair by pair to avoid the cancellation of a matrix product."""

import abc
import functools
import operator
from collections.abc import Callable, Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.pairwise.numerics.compensated import accumulate_term, multiply_with_error
from jaxkern.support.padding import ceil_divide
from jaxkern.support.pytrees import PytreeDataclass
from jaxkern.support.summation import sum_blockwise

Components = Sequence[jax.Array]
"""A value, followed by its cast residuals. See `Points.components`."""
Totals = tuple[jax.Array, ...]
"""Running sums that add up to the result: one, or two for a compensated sum."""
_Chunk = tuple[Components, Components, jax.Array | None]

_MAX_UNCOMPENSATED_FEATURES = 1024


class FeatureSum(PytreeDataclass):
    """A weighted sum over the features of two points. A subclass defines the elementwise `add`."""

    unrolled_features: ClassVar[int]
    total_count: ClassVar[int]

    @abc.abstractmethod
    def add_feature(
        self, totals: Totals, x: Components, y: Components, weight: jax.Array | None
    ) -> Totals:
        """Return `totals` plus the term of one feature."""

    def __call__(self, x: Components, y: Components, weights: jax.Array | None) -> jax.Array:
        """Return the sums over the first axis of the components. Their other axes broadcast.

        A component is an array, or a tuple with one array per feature, which is fully unrolled.
        """
        is_short = len(x[0]) <= _MAX_UNCOMPENSATED_FEATURES
        shape = jnp.broadcast_shapes(x[0][0].shape, y[0][0].shape)
        zeros = (jnp.zeros(shape, x[0][0].dtype),) * self.total_count
        if isinstance(x[0], tuple):
            return _sum_terms(self._add_features(zeros, (x, y, weights)))
        chunks = jax.tree.map(
            lambda array: _split_into_chunks(array, self.unrolled_features), (x, y, weights)
        )

        def add_chunk(totals: Totals, chunk: _Chunk) -> tuple[Totals, None]:
            if is_short or self.total_count > 1:
                return self._add_features(totals, chunk), None
            return accumulate_term(totals, self._add_features(zeros, chunk)[0]), None

        initial = zeros if is_short else (zeros[0], zeros[0])
        totals, _ = lax.scan(jax.checkpoint(add_chunk, prevent_cse=False), initial, chunks)
        return _sum_terms(totals)

    def sum_vectors(self, x: Components, y: Components, weights: jax.Array | None) -> jax.Array:
        """Return the sum for two single points, vectorized over the features."""
        zeros = (jnp.zeros_like(x[0]),) * self.total_count
        return sum_blockwise(_sum_terms(self.add_feature(zeros, x, y, weights)))

    def _add_features(self, totals: Totals, chunk: _Chunk) -> Totals:
        x, y, weights = chunk
        for feature in range(len(x[0])):
            weight = None if weights is None else weights[feature]
            totals = self.add_feature(
                totals, [a[feature] for a in x], [b[feature] for b in y], weight
            )
        return totals


class TermSum(FeatureSum):
    """The weighted sum of a `ProfileKernel.term`."""

    term: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] = eqx.field(static=True)
    unrolled_features = 16
    total_count = 1

    def add_feature(
        self, totals: Totals, x: Components, y: Components, weight: jax.Array | None
    ) -> Totals:
        term = self.term(x[0], y[0], _sum_terms([a - b for a, b in zip(x, y, strict=True)]))
        return (totals[0] + (term if weight is None else weight * term),)


class SequentialTermSum(TermSum):
    """`TermSum` without unrolling. A backward pass stores one tile for each unrolled feature."""

    unrolled_features = 1


class CompensatedDot(FeatureSum):
    """The weighted dot product in twice the working precision, for terms that cancel."""

    unrolled_features = 1
    total_count = 2

    def sum_vectors(self, x: Components, y: Components, weights: jax.Array | None) -> jax.Array:
        # Only the derivatives of this result are used, and they do not cancel.
        return (x[0] * y[0] * (1 if weights is None else weights)).sum()

    def add_feature(
        self, totals: Totals, x: Components, y: Components, weight: jax.Array | None
    ) -> Totals:
        high, low = multiply_with_error(x[0], y[0])
        for x_residual, y_residual in zip(x[1:], y[1:], strict=True):
            low += x[0] * y_residual + x_residual * y[0]
        if weight is not None:
            high, error = multiply_with_error(high, weight)
            low = low * weight + error
        return accumulate_term((totals[0], totals[1] + low), high)


def _sum_terms(terms: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _split_into_chunks(array: jax.Array, max_size: int) -> jax.Array:
    """Return the features in zero-padded chunks, in the shapes that XLA vectorizes.

    With fewer than two chunks, XLA never makes the feature axis major. With more than two, it needs
    full chunks of 16 to keep the slicing out of its inner loop.
    """
    count = max(2, ceil_divide(len(array), max_size))
    size = max_size if count > 2 else ceil_divide(len(array), 2)
    padding = [(0, count * size - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding).reshape(count, size, *array.shape[1:])
