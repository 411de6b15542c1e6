"""A kernel from a plain function."""

from collections.abc import Callable

import equinox as eqx
import jax

from jaxkern.kernels.base import Kernel, Point
from jaxkern.support.callables import Function


class Custom(Kernel):
    """Kernel defined by a JAX function of two single points, `k(x, y) = function(x, y)`.

    Parameters
    ----------
    function : callable
        Returns a scalar. If it is a pytree, such as a `jax.tree_util.Partial` or an
        `equinox.Module`, its arrays are trainable leaves.
    symmetric : bool, default=False
        Whether `function(x, y) = function(y, x)`, which halves the cost of the Gram matrix of one
        data set.
    positive_definite : bool, default=False
        Whether every Gram matrix is positive semi-definite. It implies `symmetric`.
    """

    function: Function
    symmetric: bool = eqx.field(static=True, default=False)
    positive_definite: bool = eqx.field(static=True, default=False)

    def __init__(
        self,
        function: Callable[[Point, Point], jax.Array],
        *,
        symmetric: bool = False,
        positive_definite: bool = False,
    ):
        self.function = Function(function)
        self.symmetric = symmetric or positive_definite
        self.positive_definite = positive_definite

    def pair(self, x: Point, y: Point) -> jax.Array:
        return self.function(x, y)
