"""The base class of all kernels."""

import abc
import numbers
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import hyperparameters
from jaxkern.support.api_boundary import use_standard_promotion
from jaxkern.support.callables import create_uncached_view
from jaxkern.support.mixed_precision import call_in_float64, is_lossy_cast
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import ArrayLike, PyTree
from jaxkern.support.validation import as_array

_MAX_PRINTED_ARRAY_SIZE = 8

Point: TypeAlias = PyTree
"""One point: an array of any shape, or a pytree of arrays."""


@register_pickling
class Kernel(eqx.Module):
    """Base class for a function `k(x, y)` of two single points.

    A point is an array of any shape, or a pytree of arrays. A kernel is an immutable pytree whose
    leaves are its real hyperparameters, so `jax.grad` differentiates with respect to all of them.

    A subclass declares its fields, usually with `hyperparameter`, and implements `pair`. It may
    also override `prepare`, `check_shape` and `check_values`, and set `symmetric`,
    `positive_definite`, `indefinite` or `differentiable`. For a function of the distance or the dot
    product, subclass `DistanceKernel` or `DotProductKernel`, which are much faster.

    `kernel(x, y)` evaluates one pair of points, and `jaxkern.gram` all pairs of two data sets.
    `k1 + k2`, `k1 * k2`, `c * k`, `k + c` and `k ** p` are kernels too, for `c >= 0` and `p > 0`.
    """

    # Makes `numpy_scalar * kernel` dispatch to `__rmul__`.
    __array_ufunc__ = None

    shift_invariant: ClassVar[bool] = False
    """Whether one offset may be subtracted from all points before `prepare`, to center them."""

    @abc.abstractmethod
    def pair(self, x: Point, y: Point) -> jax.Array:
        """Evaluate the kernel on two prepared points.

        Parameters
        ----------
        x, y : array or pytree
            Results of `prepare`.

        Returns
        -------
        jax.Array of shape ()
            The value `k(x, y)`.
        """

    def prepare(self, x: Point) -> Point:
        """Convert one point to the form that `pair` takes. It runs once per point, not per pair.

        Parameters
        ----------
        x : array or pytree
            One point.

        Returns
        -------
        array or pytree
            The prepared point. The default is `x` itself.
        """
        return x

    def prepare_pieces(self, x: Point, *remainders: Point) -> Point:
        """Prepare a point that has more precision than its dtype, such as a float64 timestamp.

        Parameters
        ----------
        x : array or pytree
            The point, rounded to the working dtype.
        *remainders : array or pytree
            The low-order parts that the cast removed. The exact point is the sum of all arguments.

        Returns
        -------
        array or pytree
            The prepared point. The default is `prepare(x)`.
        """
        return self.prepare(x)

    def check_shape(self, x: Point) -> None:
        """Raise ValueError if the kernel does not support points with the shape of `x`.

        Parameters
        ----------
        x : array or pytree
            One point. Its leaves may have only `shape` and `dtype`, and no values.
        """

    def check_values(self, points: PyTree, name: str) -> None:
        """Raise ValueError if the kernel does not support the values of a data set.

        Parameters
        ----------
        points : array of shape (n, ...) or pytree
            Concrete points, before `prepare`. Traced points are not checked.
        name : str
            The name of the argument, for the error message.
        """

    @property
    def symmetric(self) -> bool:
        """Whether `k(x, y) = k(y, x)` is guaranteed, so that half of a Gram matrix is skipped."""
        return False

    @property
    def positive_definite(self) -> bool:
        """Whether every Gram matrix is guaranteed to be positive semi-definite."""
        return False

    @property
    def indefinite(self) -> bool:
        """Whether Gram matrices are known to have negative eigenvalues that models must drop."""
        return False

    @property
    def differentiable(self) -> bool | None:
        """Whether `pair` has mixed second derivatives, including at `x = y`. None is unknown."""
        return None

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            # Equinox's version, which makes methods pytrees, is slow for all other attributes.
            value = object.__getattribute__(self, name)
            return super().__getattribute__(name) if type(value) is types.MethodType else value

    def __check_init__(self) -> None:
        hyperparameters.check_hyperparameters(self)

    @use_standard_promotion
    def __call__(self, x: Point, y: Point) -> jax.Array:
        """Evaluate the kernel on two single points. For data sets, use `jaxkern.gram`.

        Parameters
        ----------
        x, y : array-like or pytree
            Two points of the same shape.

        Returns
        -------
        jax.Array of shape ()
            The value `k(x, y)`, in the dtype that JAX's promotion rules give for `x` and `y`.
        """
        points = _as_point(x, "x"), _as_point(y, "y")
        x_shape, y_shape = (jax.tree.map(jnp.shape, point) for point in points)
        if x_shape != y_shape:
            raise ValueError(f"x and y must have the same shape, got {x_shape} and {y_shape}.")

        def evaluate_pair(dtype: np.dtype) -> jax.Array:
            x, y = jax.tree.map(lambda leaf: jnp.asarray(create_uncached_view(leaf), dtype), points)
            kernel = hyperparameters.cast_float_leaves(self, dtype)
            kernel.check_shape(x)
            return kernel.pair(kernel.prepare(x), kernel.prepare(y))

        arrays = jax.tree.leaves(points)
        # Python numbers are weakly typed, so they do not widen the result.
        pairs = zip(jax.tree.leaves((x, y), is_leaf=_is_list), arrays, strict=True)
        dtype = jnp.result_type(float, *(a for raw, a in pairs if type(raw) not in (int, float)))
        if dtype.itemsize < 4:
            return jnp.asarray(evaluate_pair(np.dtype(np.float32)), dtype)
        if not jax.config.jax_enable_x64 and any(is_lossy_cast(a.dtype, dtype) for a in arrays):
            return call_in_float64(evaluate_pair)
        return evaluate_pair(dtype)

    def __repr__(self) -> str:
        def convert_leaf(leaf: PyTree) -> object:
            is_short = eqx.is_array(leaf) and leaf.size <= _MAX_PRINTED_ARRAY_SIZE
            return leaf.tolist() if is_short and not isinstance(leaf, jax.core.Tracer) else leaf

        return eqx.tree_pformat(jax.tree.map(convert_leaf, self))

    def on(self, feature_map: Callable[[Point], Point]) -> "Kernel":
        """Return the kernel `k(f(x), f(y))`, which is a deep kernel if `f` is a neural network.

        Parameters
        ----------
        feature_map : callable
            The JAX function `f` of one point. If it is a pytree, such as an Equinox module, its
            arrays become trainable leaves.

        Returns
        -------
        Kernel
            The composition. Its `feature_map` attribute is `f` with the current weights.
        """
        return mapped.Mapped(self, feature_map)

    def rescaled(self, scales: ArrayLike) -> "Kernel":
        """Return the kernel `k(scales * x, scales * y)`.

        Parameters
        ----------
        scales : float or array-like of shape (n_features,)
            Finite, trainable factors for the last axis of a point.

        Returns
        -------
        Kernel
            The kernel on scaled points.
        """
        return mapped.Mapped(self, mapped.FeatureScales(scales))

    def __add__(self, other: "Kernel | ArrayLike") -> "Kernel":
        if isinstance(other, Kernel):
            return algebra.Sum((self, other))
        # The built-in sum() starts from the integer 0.
        return self if isinstance(other, int) and other == 0 else algebra.Offset((self,), other)

    def __mul__(self, other: "Kernel | ArrayLike") -> "Kernel":
        if isinstance(other, Kernel):
            return algebra.Product((self, other))
        return algebra.Scaled((self,), other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __pow__(self, exponent: float) -> "Kernel":
        if not isinstance(exponent, numbers.Real) or not 0 < exponent < float("inf"):
            raise ValueError(f"A kernel's exponent must be a positive number, got {exponent}.")
        return algebra.Power((self,), float(exponent))


def _as_point(point: Point, name: str) -> Point:
    return jax.tree.map(lambda leaf: as_array(leaf, name), point, is_leaf=_is_list)


def _is_list(node: object) -> bool:
    return isinstance(node, list)


# These modules subclass Kernel, so they can be imported only after its definition.
from jaxkern.kernels import algebra, mapped  # noqa: E402
