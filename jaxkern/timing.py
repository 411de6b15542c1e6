"""Timing a function, and comparing it across devices."""

import contextlib
import dataclasses
import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxkern.support.forking import check_not_forked
from jaxkern.support.typing import PyTree, Result
from jaxkern.support.validation import fill_masked

_MAX_REPEATS = 100
_MIN_TOTAL_SECONDS = 0.5
_MAX_TOTAL_SECONDS = 5.0
# The maximum rounding error of a cast to 32 bits, relative to the range of the column.
_MAX_CAST_ERROR = 2e-5


class Timing(NamedTuple):
    """The duration of the first call and the median of later calls in seconds, and the result."""

    cold: float
    warm: float
    result: PyTree


def time_call(
    function: Callable[[], PyTree], repeats: int = 5, max_cold_seconds: float = math.inf
) -> Timing:
    """Time `function`, blocking on the JAX arrays that each call returns.

    After the first call it runs `repeats` times: more if the calls take under 0.5 s in total, and
    fewer if they exceed 5 s. A first call longer than `max_cold_seconds` is not repeated, and its
    duration is also the warm time.
    """
    cold, result = _time_once(function)
    times = [cold] if cold > max_cold_seconds else []
    while not times or _should_repeat(times, repeats):
        del result  # Two large results might not fit together.
        seconds, result = _time_once(function)
        times.append(seconds)
    return Timing(cold, statistics.median(times), result)


@dataclasses.dataclass(frozen=True)
class DeviceTiming:
    """The measurements of `compare_devices` on one device.

    Attributes
    ----------
    device : jax.Device
        The device.
    compile : float
        The compilation time in seconds.
    transfer : float
        The time in seconds to transfer the arguments to the device and the result back.
    run : float
        The median execution time in seconds.
    difference : float
        The maximum absolute difference from the first device's result, relative to the largest
        magnitude in that result.
    """

    device: jax.Device
    compile: float
    transfer: float
    run: float
    difference: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare_devices`, which prints as a table.

    Attributes
    ----------
    timings : tuple of DeviceTiming
        The measurements on each device.
    agree : bool
        Whether every `DeviceTiming.difference` is within the tolerance.
    result : pytree
        The first device's result, as NumPy arrays.
    """

    timings: tuple[DeviceTiming, ...]
    agree: bool
    result: PyTree = dataclasses.field(repr=False)

    def __str__(self) -> str:
        lines = [f"{'device':<28}{'compile':>10}{'transfer':>10}{'run':>10}{'difference':>12}"]
        for t in self.timings:
            seconds = "".join(f"{value:>9.4f}s" for value in (t.compile, t.transfer, t.run))
            lines.append(f"{t.device.device_kind:<28}{seconds}{t.difference:>12.1e}")
        summary = "The results agree." if self.agree else "The results DISAGREE."
        return "\n".join([*lines, summary if len(self.timings) > 1 else "There is one device."])


def compare_devices(
    function: Callable[..., PyTree],
    *args: PyTree,
    devices: Sequence[jax.Device] | None = None,
    repeats: int = 5,
    tolerance: float = 1e-4,
) -> Comparison:
    """Time `function(*args)` on each device, and warn if the results differ.

    The function is compiled with `jax.jit`. A function that cannot be traced is called directly,
    and its compile time is the extra duration of its first call.

    Parameters
    ----------
    function : callable
        Returns an array or a pytree of arrays.
    *args : pytree
        The arrays are cast and transferred as for any jitted function, and other leaves are
        constants. If 32 bits cannot resolve an array, everything runs under `jax.enable_x64`.
    devices : sequence of jax.Device, optional
        The default is the CPU, unless `JAX_PLATFORMS` omits it, and one accelerator of each model.
    repeats : int, default=5
        The number of timed calls after the first. There are more if they take under 0.5 s in
        total, and fewer if they exceed 5 s.
    tolerance : float, default=1e-4
        The largest `DeviceTiming.difference` at which results agree.

    Returns
    -------
    Comparison
        The timings, and the first device's result.

    Warns
    -----
    RuntimeWarning
        If the results disagree.
    """
    check_not_forked()
    arrays, constants = eqx.partition(args, eqx.is_array)
    arrays = jax.device_get(jax.tree.map(fill_masked, arrays))
    is_x64 = jax.config.jax_enable_x64 or any(map(_needs_64_bits, jax.tree.leaves(arrays)))
    timings: list[DeviceTiming] = []
    expected = None
    for device in devices or _select_default_devices():
        with jax.default_device(device), jax.enable_x64(is_x64):
            timing, result = _time_on_device(device, function, arrays, constants, repeats)
        expected = expected if timings else result
        difference = _compute_relative_difference(expected, result)
        timings.append(dataclasses.replace(timing, difference=difference))
    agree = all(timing.difference <= tolerance for timing in timings)
    comparison = Comparison(tuple(timings), agree, expected)
    if not agree:
        warnings.warn(f"The devices returned different results:\n{comparison}", RuntimeWarning, 2)
    return comparison


def _needs_64_bits(array: np.ndarray) -> bool:
    if array.dtype not in (np.float64, np.int64, np.uint64) or array.size == 0:
        return False
    with np.errstate(all="ignore"):
        cast = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if array.dtype.kind != "f":
            return not np.array_equal(cast, array)
        errors, columns = np.atleast_1d(np.abs(cast - array), array)
        ranges = np.fmax.reduce(columns) - np.fmin.reduce(columns)
        # A constant column has a range of zero, but it can still overflow or underflow.
        scales = np.where(ranges > 0, ranges, np.abs(columns))
        return bool((errors > _MAX_CAST_ERROR * scales).any())


def _time_once(function: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def _should_repeat(times: list[float], repeats: int) -> bool:
    if len(times) < repeats:
        return sum(times) < _MAX_TOTAL_SECONDS
    return sum(times) < _MIN_TOTAL_SECONDS and len(times) < _MAX_REPEATS


def _select_default_devices() -> list[jax.Device]:
    devices_by_kind: dict[str, jax.Device] = {}
    devices = jax.local_devices()
    # JAX_PLATFORMS=cuda leaves no CPU backend.
    with contextlib.suppress(RuntimeError):
        devices = [*jax.local_devices(backend="cpu"), *devices]
    for device in devices:
        devices_by_kind.setdefault(device.device_kind, device)
    return list(devices_by_kind.values())


def _time_on_device(
    device: jax.Device,
    function: Callable[..., PyTree],
    arrays: PyTree,
    constants: PyTree,
    repeats: int,
) -> tuple[DeviceTiming, PyTree]:
    def call_function(arrays: PyTree) -> PyTree:
        return function(*eqx.combine(arrays, constants))

    # The first transfer to a device also initializes it.
    jax.device_put(np.zeros(1), device).block_until_ready()
    upload_seconds, device_arrays = _time_once(lambda: jax.device_put(arrays, device))
    try:
        compile_seconds, compiled = _time_once(
            lambda: jax.jit(call_function).lower(device_arrays).compile()
        )
        timing = time_call(lambda: compiled(device_arrays), repeats)
    except (TypeError, jax.errors.JAXIndexError):
        timing = time_call(lambda: call_function(device_arrays), repeats)
        compile_seconds = max(timing.cold - timing.warm, 0.0)
    download_seconds, result = _time_once(lambda: jax.device_get(timing.result))
    transfer_seconds = upload_seconds + download_seconds
    return DeviceTiming(device, compile_seconds, transfer_seconds, timing.warm, 0.0), result


def _compute_relative_difference(expected: PyTree, actual: PyTree) -> float:
    def compare_arrays(a: np.ndarray, b: np.ndarray) -> float:
        if a.shape != b.shape:
            return np.inf
        if a.dtype.kind not in "fc" and not jax.dtypes.issubdtype(a.dtype, np.floating):
            return 0.0 if np.array_equal(a, b) else np.inf
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        if not differs.any():
            return 0.0
        scale = np.abs(a).max(where=np.isfinite(a), initial=0)
        error = np.abs(a[differs] - b[differs]).max()
        return float(error / scale) if scale and np.isfinite(error) else np.inf

    pairs = zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True)
    return max((compare_arrays(np.asarray(a), np.asarray(b)) for a, b in pairs), default=0.0)
