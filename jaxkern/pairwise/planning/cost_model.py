"""Estimates of the cost and memory use of a function of two points, from its jaxpr."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.extend import core

from jaxkern.support.jaxprs import interpret_jaxpr
from jaxkern.support.mixed_precision import float64_call
from jaxkern.support.typing import PyTree

ELEMENTWISE_COST = 8
"""The cost per element of an elementwise operation, in multiply-adds of a matrix product."""
PROFILE_COST = 64
"""The typical cost of a kernel's profile."""


class PairCost(NamedTuple):
    """The resources that one pair of points needs."""

    pair_size: int
    """The size of the largest temporary array that depends on both points."""
    pair_cost: int
    """The cost of all operations that depend on both, in multiply-adds of a matrix product."""
    point_size: int = 0
    """The size of the largest temporary array that depends on only one point."""


def estimate_cost(function: Callable[..., object], x: PyTree, y: PyTree, *both: PyTree) -> PairCost:
    """Return the cost of `function(x, y, *both)`, where `both` already depend on both points."""
    # Array sizes, keyed by the number of points that the array depends on.
    sizes: dict[int, list[int]] = {0: [], 1: [0], 2: [1]}
    matmul_costs = []

    def record_equation(equation: core.JaxprEqn, inputs: list[object]) -> Sequence[set[str]]:
        points = set().union(*(value for value in inputs if isinstance(value, set)))
        has_body = any(True for _ in core.jaxprs_in_params(equation.params))
        variables = [*equation.outvars, *(equation.invars if has_body and len(points) == 2 else ())]
        sizes[len(points)].extend(getattr(variable.aval, "size", 1) for variable in variables)
        if len(points) == 2 and equation.primitive.name == "dot_general":
            shape = getattr(equation.invars[0].aval, "shape", ())
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            matmul_costs.append(sizes[2][-1] * math.prod(shape[axis] for axis in contracted_axes))
        return [points] * len(equation.outvars)

    arguments = [(x, {"x"}), (y, {"y"}), (both, {"x", "y"})]
    dependencies = [points for tree, points in arguments for _ in jax.tree.leaves(tree)]
    jaxpr = jax.make_jaxpr(lambda *arguments: function(*arguments))(x, y, *both)
    interpret_jaxpr(jaxpr, dependencies, record_equation, ("jit", float64_call.name))
    pair_cost = sum(sizes[2]) * ELEMENTWISE_COST + sum(matmul_costs)
    return PairCost(pair_size=max(sizes[2]), pair_cost=pair_cost, point_size=max(sizes[1]))
