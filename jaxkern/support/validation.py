"""Converting and validating arguments.

`as_*` and `validate_*` functions return the converted value, and `check_*` functions test one. All
raise ValueError for invalid concrete values, and skip the tests that a tracer cannot answer.
"""

import copy
import functools
import numbers
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support.compilation import jit
from jaxkern.support.devices import get_operand_profile
from jaxkern.support.memory import copy_aligned
from jaxkern.support.meshes import is_multi_device
from jaxkern.support.sharding import replicate_array, transfer_to_device
from jaxkern.support.tracers import contains_tracer, convert_concrete_to_numpy
from jaxkern.support.typing import Array, ArrayLike, DTypeLike, Flag, PyTree

Condition = TypeVar("Condition", bound=Flag)
Message = str | Callable[[], str]
Predicate = Callable[[np.ndarray], Flag]

_FINITE_CHECK_BLOCK_SIZE = 2**18


def check_condition(condition: Condition, message: Message) -> Condition:
    """Raise ValueError if a concrete `condition` has a false entry, and otherwise return it.

    A traced `condition` cannot raise, so the caller uses the returned flag to report the failure in
    its status or as NaN. A callable `message` is evaluated only for the error.
    """
    if not contains_tracer(condition) and not np.asarray(condition).all():
        raise ValueError(message() if callable(message) else message)
    return condition


def check_values(array: ArrayLike, predicate: Predicate, message: Message) -> None:
    """Apply `check_condition` to `predicate(array)` in NumPy. A traced `array` is not checked."""
    if not contains_tracer(array):
        check_condition(predicate(np.asarray(array)), message)


def check_choice(name: str, value: object, choices: object) -> None:
    """Raise ValueError unless `value` is a member of the `Literal` type `choices`."""
    if value not in typing.get_args(choices):
        raise ValueError(f"{name} must be one of {typing.get_args(choices)}, got {value!r}.")


def validate_positive_integer(value: object, name: str, maximum: float = np.inf) -> int:
    """Return `value` as an int from 1 to `maximum`."""
    if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= maximum:
        expected = "a positive integer" if maximum == np.inf else f"an integer from 1 to {maximum}"
        raise ValueError(f"{name} must be {expected}, got {value!r}.")
    return int(value)


def validate_scalar(
    value: ArrayLike, name: str, expected: str, predicate: Predicate, dtype: DTypeLike
) -> Array:
    """Return `value` as a scalar array of `dtype`. `expected` describes `predicate` in errors."""
    array = convert_concrete_to_numpy(as_array(value, name))
    if array.shape or not (contains_tracer(array) or predicate(array)):
        raise ValueError(f"{name} must be {expected}, got {value!s}.")
    return array.astype(dtype)


def validate_positive_scalar(value: ArrayLike, name: str, dtype: DTypeLike) -> Array:
    """Return `value` as a finite, positive scalar array of `dtype`."""
    return validate_scalar(
        value, name, "a finite, positive number", lambda a: 0 < a < np.inf, dtype
    )


def validate_non_negative_scalar(value: ArrayLike, name: str, dtype: DTypeLike) -> Array:
    """Return `value` as a finite, non-negative scalar array of `dtype`."""
    expected = "a finite, non-negative number"
    return validate_scalar(value, name, expected, lambda a: 0 <= a < np.inf, dtype)


def validate_tolerance(
    tol: ArrayLike | None, dtype: np.dtype, float32_default: float, float64_default: float
) -> Array:
    """Return `tol` as a scalar of `dtype` between 0 and 1, or the default for `dtype` if None."""
    if tol is None:
        return dtype.type(float32_default if dtype == np.float32 else float64_default)
    if contains_tracer(tol):
        return jnp.asarray(tol).astype(dtype)
    if not 0 < np.asarray(tol) < 1:
        raise ValueError(f"tol must be between 0 and 1, got {tol}.")
    return dtype.type(tol)


def validate_sample_vector(values: ArrayLike, name: str, sample_count: int) -> Array:
    """Return `values` as a finite array of shape `(sample_count,)`, in NumPy unless traced."""
    array = convert_concrete_to_numpy(replicate_array(as_array(values, name)))
    if array.shape != (sample_count,):
        raise ValueError(f"x has {sample_count} points, but {name} has shape {array.shape}.")
    check_values(array, np.isfinite, lambda: _describe_non_finite(name, array, array.dtype))
    return array


def validate_sample_weight(values: ArrayLike | None, sample_count: int, dtype: DTypeLike) -> Array:
    """Return non-negative weights of shape `(sample_count,)`, or ones if `values` is None."""
    if values is None:
        return np.ones(sample_count, dtype)
    weights = validate_sample_vector(values, "sample_weight", sample_count).astype(dtype)
    if not contains_tracer(weights) and (weights.min() < 0 or not weights.any()):
        raise ValueError(
            "sample_weight must have no negative entries and must not be all zero, got values from "
            f"{weights.min():g} to {weights.max():g}."
        )
    return weights


def as_key(key: int | np.integer | Array) -> jax.Array:
    """Return a JAX random key from a key or an integer seed."""
    if not isinstance(key, numbers.Integral):
        return typing.cast(jax.Array, key)
    seed = int(key)
    if jax.config.jax_default_prng_impl == "threefry2x32" and 0 <= seed < 2**31:
        # `jax.random.key` compiles two programs to compute these two words.
        return jax.random.wrap_key_data(transfer_to_device(np.array([0, seed], np.uint32)))
    return jax.random.key(seed)


def as_array(data: ArrayLike, name: str) -> Array:
    """Return real-valued array-like `data` as a NumPy or JAX array, copying only if necessary."""
    if isinstance(data, jax.Array):
        array: Array = data
    elif isinstance(data, list | tuple) and contains_tracer(data):
        array = jnp.asarray(data)
    else:
        try:
            array = _convert_to_numpy(data)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not _is_real(array.dtype):
        raise ValueError(f"{name} must contain real numbers, got dtype={array.dtype}.")
    return array


def get_working_dtype(arrays: Sequence[Array]) -> np.dtype:
    """Return float32 if it is the widest floating-point dtype, and otherwise JAX's default one."""
    sizes = [a.dtype.itemsize for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float32 if sizes and max(sizes) <= 4 else np.float64)


def as_finite_arrays(dtype: np.dtype, **trees: PyTree) -> list[PyTree]:
    """Return each named pytree of arrays on the device in `dtype`. NaN and infinity raise."""
    inputs, structure = jax.tree.flatten(list(trees.values()))
    results = [_cast_array(array, dtype) for array in inputs]
    # Under jit, a cast is traced even if its input is concrete.
    checked = [a if contains_tracer(b) else b for a, b in zip(inputs, results, strict=True)]
    if not _is_all_finite(checked):
        names = [name for name, tree in trees.items() for _ in jax.tree.leaves(tree)]
        for name, original, result in zip(names, inputs, checked, strict=True):
            if not _is_all_finite([result]):
                raise ValueError(_describe_non_finite(name, original, dtype))
    return jax.tree.unflatten(structure, map(_put_on_device, results))


def has_finite_values(array: np.ndarray) -> bool:
    """Return whether a real array has no NaN or infinity, without allocating a mask of its size."""
    if array.dtype.kind in "biu":
        return True
    values, size = array.ravel("K"), _FINITE_CHECK_BLOCK_SIZE
    return all(np.isfinite(values[i : i + size]).all() for i in range(0, len(values), size))


def fill_masked(data: Any) -> Any:
    """Return a masked array, or a sequence of them, with NaN for each masked value.

    Any other argument is returned unchanged.
    """
    if type(data) in (list, tuple) and any(
        issubclass(item_type, np.ma.MaskedArray) for item_type in set(map(type, data))
    ):
        return type(data)(map(fill_masked, data))
    if not np.ma.isMaskedArray(data):
        return data
    if not np.ma.is_masked(data):
        return data.data
    if data.dtype.kind not in "biufO":
        raise ValueError(f"An array of dtype={data.dtype} must have no masked values.")
    return (data if data.dtype.kind in "fO" else data.astype(np.float64)).filled(np.nan)


def copy_data(data: Any) -> Any:
    """Return a copy of the arrays, data frames and built-in containers in `data`.

    Other objects are shared, since a kernel function may depend on their identity.
    """
    if isinstance(data, np.ndarray) and data.dtype == object:
        return np.frompyfunc(copy_data, 1, 1)(data)
    if type(data) in (list, tuple):
        return type(data)(map(copy_data, data))
    if type(data) is dict:
        return {key: copy_data(value) for key, value in data.items()}
    if hasattr(data, "detach"):  # torch
        return data.detach().clone()
    is_container = hasattr(data, "shape") or isinstance(data, list | tuple | dict | set)
    return copy.deepcopy(data) if is_container and not isinstance(data, jax.Array) else data


@functools.cache
def _is_real(dtype: np.dtype) -> bool:
    return any(jnp.issubdtype(dtype, base) for base in (jnp.floating, jnp.integer, bool))


def _convert_to_numpy(data: object) -> np.ndarray:
    if hasattr(data, "detach"):  # torch, which has 16-bit floats that NumPy lacks
        tensor = data.detach().cpu()
        data = tensor.float() if tensor.element_size() <= 2 else tensor
    elif hasattr(data, "toarray"):  # SciPy's sparse matrices
        data = data.toarray()
    array = np.asarray(fill_masked(data))
    # pandas returns dtype=object for columns of mixed types.
    return array.astype(np.float64) if array.dtype == object else array


def _cast_array(array: Array, dtype: np.dtype) -> Array:
    if isinstance(array, np.ndarray):
        return copy_aligned(array, dtype)
    return array if array.dtype == dtype else array.astype(dtype)


def _put_on_device(array: Array) -> jax.Array:
    return transfer_to_device(array) if isinstance(array, np.ndarray) else array


def _describe_non_finite(name: str, array: Array, dtype: np.dtype) -> str:
    if is_multi_device(array):
        return f"{name} contains NaN or infinity, or values too large for {dtype}."
    indices = np.argwhere(~np.isfinite(np.atleast_1d(array)))
    if len(indices) == 0:
        return f"{name} contains values too large for {dtype}. Rescale it."
    return f"{name} contains NaN or infinity, first in row {indices[0][0]}."


def _is_all_finite(arrays: Sequence[Array]) -> bool:
    """Return whether the concrete `arrays` are finite, with at most one device synchronization."""
    device_arrays = []
    for array in arrays:
        if isinstance(array, jax.core.Tracer):
            continue
        if is_multi_device(array) or (
            isinstance(array, jax.Array) and not get_operand_profile(array).uses_host_memory
        ):
            device_arrays.append(array)
        elif not has_finite_values(np.asarray(array)):
            return False
    if not device_arrays:
        return True
    with jax.ensure_compile_time_eval():
        return bool(np.asarray(_is_all_finite_on_device(device_arrays)))


@jit
def _is_all_finite_on_device(arrays: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays]).all()
