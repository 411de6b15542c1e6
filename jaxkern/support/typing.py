"""Type aliases that all layers share."""

from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np
import numpy.typing as npt

Array: TypeAlias = jax.Array | np.ndarray
"""An array on a device or on the host. Tracers count as `jax.Array`."""

ArrayLike: TypeAlias = jax.Array | npt.ArrayLike
"""Input that has not been converted yet: an array, a nested sequence, a data frame or a number."""

DTypeLike: TypeAlias = jax.typing.DTypeLike

Scalar: TypeAlias = float | np.floating | Array
"""A real number, which may be a traced or zero-dimensional array."""

Flag: TypeAlias = bool | np.bool_ | Array
"""A boolean, which may be an array or traced."""

PyTree: TypeAlias = Any
"""Arrays in nested containers of any structure, which static typing cannot express."""

RandomState: TypeAlias = int | np.random.RandomState | np.random.Generator | None
"""The `random_state` parameter of an estimator."""

Tree = TypeVar("Tree")
"""A pytree whose structure a function preserves."""

# The signature of a decorated function.
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
