"""The fused weighted log-sum-exp of each row, which keeps a running maximum of the exponents."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.pairwise.backends.fused import launches, tiles
from jaxkern.pairwise.backends.fused.launches import RowReduction, Target
from jaxkern.pairwise.backends.fused.profile_lowering import LoweredProfile, lower_profile
from jaxkern.pairwise.backends.fused.tiles import TILE_COLUMNS, TILE_ROWS, TileIterator
from jaxkern.pairwise.numerics import compensated
from jaxkern.pairwise.numerics.log_domain import LogScaledArray, trace_log_scaled
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan
from jaxkern.support import mosaic
from jaxkern.support.mosaic import Index, Ref
from jaxkern.support.typing import PyTree

_LOG2_E = math.log2(math.e)
_LOWEST = float(np.finfo(np.float32).min)


def lower_log_scaled_kernel(plan: EvaluationPlan) -> LoweredProfile:
    """Return the lowered profile of the kernel's mantissa and its exponent in base 2."""

    def evaluate_factors(metric: jax.Array) -> tuple[jax.Array, jax.Array]:
        mantissa, exponent = trace_log_scaled(plan.formula)(metric)
        return mantissa, exponent * _LOG2_E

    return lower_profile(evaluate_factors)


def compute_log_sums(plan: EvaluationPlan, log_weights: jax.Array, target: Target) -> jax.Array:
    """Return log sum_j exp(log_weights[j]) K[i, j] for each row i."""
    padding = 0, -len(log_weights) % TILE_COLUMNS
    biases = jnp.pad(log_weights * _LOG2_E, padding, constant_values=-jnp.inf)
    reduction = RowReduction(_sum_tiles, (jax.ShapeDtypeStruct((), jnp.float32),) * 2, biases)
    sums, maxima = launches.reduce_rows(plan, lower_log_scaled_kernel(plan), reduction, target)
    maximum = maxima.max((0, 1))
    total = (sums * jnp.exp2(maxima - maximum)).sum((0, 1))
    return LogScaledArray(total, maximum / _LOG2_E).log()


class _LogSumState(NamedTuple):
    totals: tuple[jax.Array, ...]
    """The compensated sum of the terms, divided by 2 ** maximum."""
    maximum: jax.Array


def _sum_tiles(iterator: TileIterator, _group: Index, biases: Ref, _: PyTree) -> list[jax.Array]:
    def add_tile(step: jax.Array, state: _LogSumState) -> _LogSumState:
        bias = iterator.load_columns(biases, step)
        mantissa, exponent = iterator.compute_tile(step).results
        exponent += tiles.broadcast_columns(bias)
        if not iterator.config.profile.is_constant(0):
            # A zero must not set the maximum, or the other terms would underflow.
            exponent = jnp.where(mantissa == 0, -jnp.inf, exponent)
        # An integer maximum rescales the totals by a power of two, which does not round.
        maximum = jnp.maximum(state.maximum, jnp.round(exponent.max(1)))
        terms = mantissa * lax.exp2(exponent - tiles.broadcast_rows(maximum))
        scale = lax.exp2(state.maximum - maximum)
        totals = tuple(total * scale for total in state.totals)
        return _LogSumState(compensated.accumulate_term(totals, terms.sum(1)), maximum)

    zeros = (mosaic.create_full((TILE_ROWS,)),) * 2
    state = _LogSumState(zeros, mosaic.create_full((TILE_ROWS,), _LOWEST))
    (total, compensation), maximum = lax.fori_loop(0, iterator.span.tile_count, add_tile, state)
    return [total + compensation, maximum]
