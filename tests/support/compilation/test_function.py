"""The dispatch of calls. Each new `jit(function)` has no programs, as in a new process."""

import dataclasses
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback

import jaxkern as jk
from jaxkern.support import memory, memory_maps, xla_workarounds
from jaxkern.support.compilation import jit, program
from jaxkern.support.devices import GPU, TuningTable

X = np.float32([1, 2, 3])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Length:
    value: int


class Scaled(eqx.Module):
    values: jax.Array
    scale: int = eqx.field(static=True)


def double_value(x):
    return 2 * x


def apply_function(function, x):
    return function(x)


def scale_values(x, scale=5):
    return {"scaled": Scaled(scale * x, scale), "length": Length(len(x))}


def measure_length(x):
    return Length(len(x))


def add_arrays(x, y):
    return x + y


def draw_bits(key):
    return jax.random.split(key), jax.random.bits(key)


def double_on_host(x):
    return jax.pure_callback(lambda x: 2 * np.asarray(x), jax.typeof(x), x)


def read_address(x):
    def write_address(_context, result, x):
        np.asarray(result)[:] = np.uint64([np.asarray(x).ctypes.data]).view(np.uint32)

    return buffer_callback(write_address, jax.ShapeDtypeStruct((2,), np.uint32))(x)


def test_call_compiles_once_then_loads_without_tracing(events):
    for function in (jit(scale_values, static_argnames="scale") for _ in range(2)):
        with jax.no_tracing(bool(events)):
            results = [function(X, 3), function(jax.device_put(X), 3)]
        expected = {"scaled": Scaled(3 * X, 3), "length": Length(3)}
        for result in results:
            assert jax.tree.structure(result) == jax.tree.structure(expected)
            np.testing.assert_array_equal(result["scaled"].values, 3 * X)
    assert events == ["compile", "load"]


def test_static_argument_may_be_positional_keyword_or_default():
    function = jit(scale_values, static_argnames="scale")
    results = function(X, 2), function(X, scale=3), function(scale=4, x=X), function(X)
    assert [float(result["scaled"].values[0]) for result in results] == [2, 3, 4, 5]


def test_static_result_and_eval_shape_never_compile_and_trace_once(events):
    for is_stored in (False, True):
        with jax.no_tracing(is_stored):
            assert jit(measure_length)(X) == Length(3)
            assert jit(double_value).eval_shape(2.0) == jax.ShapeDtypeStruct(
                (), "f4", weak_type=True
            )
    assert events == []


def test_loaded_program_keeps_weak_type_commitment_and_donation(device, events):
    for _ in range(2):
        function = jit(add_arrays, donate_argnames="y")
        x, y = jax.device_put(X), jax.device_put(X.copy() + 1).copy()
        assert not function(x, y).committed
        assert y.is_deleted()
        assert not x.is_deleted()
        assert jit(double_value)(jax.device_put(X, device)).committed
        assert jit(double_value)(2.0).weak_type
        assert not jit(double_value)(np.float32(2)).weak_type
    assert events[-4:] == ["load"] * 4


def test_loaded_program_takes_and_returns_typed_keys(events):
    key = jax.random.key(3)
    expected_keys, expected_bits = draw_bits(key)
    for _ in range(2):
        keys, bits = jit(draw_bits)(key)
        assert keys.dtype == key.dtype
        np.testing.assert_array_equal(*map(jax.random.key_data, (keys, expected_keys)))
        assert bits == expected_bits
    assert "load" in events


def test_aligned_numpy_argument_is_not_copied():
    x = memory.allocate_aligned((2**16,), np.float32)
    assert np.asarray(jit(read_address)(x)).view(np.uint64) == x.ctypes.data


def test_transforms_and_debug_modes_use_plain_jit(cache_directory):
    function = jit(double_value, compiler_options=dict(xla_workarounds.NO_TREE_REDUCTIONS))
    assert jax.grad(function)(1.0) == 2
    np.testing.assert_array_equal(jax.vmap(function)(X), 2 * X)
    assert "mul" in str(jax.make_jaxpr(lambda: function(X))())
    with jax.disable_jit():
        assert isinstance(function(X), np.ndarray)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jit(add_arrays)(*jax.device_put((np.inf * X, -np.inf * X)))
    assert not cache_directory.exists()


def test_compiler_options_table_is_indexed_by_device():
    invalid = {"no_such_option": 1}
    assert jit(double_value, compiler_options=TuningTable(None, **{GPU.name: invalid}))(1) == 2
    for function in (double_value, lambda x: x):
        with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
            jit(function, compiler_options=TuningTable(None, cpu=invalid))(X)


def test_invalid_arguments_raise_as_under_plain_jit():
    with pytest.raises(TypeError, match="str"):
        jit(double_value)("text")
    with pytest.raises(ValueError, match="hashable"):
        jit(scale_values, static_argnames="scale")(X, [2])
    with pytest.raises(OverflowError):
        jit(double_value)(2**40)


def test_user_code_is_never_stored(cache_directory):
    class UserKernel(jk.kernels.RBF):
        pass

    namespace = {"__name__": "user_module"}
    exec("def double_value(x): return 3 * x", namespace)
    function = jit(apply_function, static_argnames="function")
    for scale in (2, 3):
        assert function(lambda x, scale=scale: scale * x, 1) == scale
        assert jit(lambda x, scale=scale: scale * x)(1) == scale
    assert function(namespace["double_value"], 1) == jit(namespace["double_value"])(1) == 3
    assert jit(measure_length)([UserKernel()]) == Length(1)
    assert jax.grad(lambda scale: function(lambda x: scale * x, 5.0))(1.0) == 5
    assert not cache_directory.exists()


def test_host_callback_runs_and_is_never_stored(cache_directory):
    np.testing.assert_array_equal(jit(double_on_host)(X), 2 * X)
    assert list(cache_directory.iterdir()) == []


def test_threads_compile_each_key_once_and_different_keys_concurrently(events, monkeypatch):
    barrier, compile_executable = threading.Barrier(2, timeout=60), program._compile_executable

    def compile_concurrently(request):
        barrier.wait()
        return compile_executable(request)

    monkeypatch.setattr(program, "_compile_executable", compile_concurrently)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(jit(double_value), [X, X[:2]] * 3))
    assert [result.tolist() for result in results] == [[2, 4, 6], [2, 4]] * 3
    assert events == ["compile"] * 2


def test_prefetch_compiles_in_background_with_the_callers_settings(events, monkeypatch):
    started, released = threading.Event(), threading.Event()
    compile_executable = program._compile_executable

    def compile_when_released(request):
        started.set()
        assert released.wait(60)
        return compile_executable(request)

    monkeypatch.setattr(program, "_compile_executable", compile_when_released)
    function = jit(double_value)
    with jax.enable_x64(True):
        function.prefetch_program(jax.ShapeDtypeStruct((1,), np.float64))
        assert started.wait(60)
        released.set()
        assert function(np.array([1 + 1e-12])).item() == 2 + 2e-12
    assert events == ["compile"]


def test_prefetch_leaves_its_error_to_the_call():
    function = jit(add_arrays)
    function.prefetch_program(X, X[:2])
    with pytest.raises(TypeError, match="shapes"):
        function(X, X[:2])


@pytest.mark.slow
def test_map_monitor_sees_loads_and_releases_their_executables(monkeypatch):
    jit(double_value)(X)
    function = jit(double_value)
    function(X)
    reference = weakref.ref(function._find_program((X,), {})[0])
    monkeypatch.setattr(memory_maps, "count_maps", lambda: 100)
    monitor = memory_maps.MapMonitor(limit=100)
    jax.monitoring.register_event_duration_secs_listener(monitor)
    try:
        np.testing.assert_array_equal(jit(double_value)(X), 2 * X)
    finally:
        jax.monitoring.unregister_event_duration_listener(monitor)
    gc.collect()
    assert reference() is None


def test_dumping_programs_bypasses_the_cache(stated_precision, events):
    for _ in range(2):
        jit(double_value)(X)
    assert events == ["compile"] * 2


@pytest.mark.slow
def test_gram_matrix_in_huge_pages_loads_its_loop(compilations, events):
    x, kernel = np.ones((3001, 1), np.float32), jk.kernels.Linear()
    for _ in range(2):
        jax.clear_caches()
        del compilations[:], events[:]
        assert jk.gram(kernel, x, backend="xla")[-1, 0] == 1
    assert dict(zip(compilations, events, strict=True))["jit(_run_chunk)"] == "load"


def test_static_function_of_the_package_is_stored(cache_directory):
    function = jit(apply_function, static_argnames="function")
    assert function(jk.kernels.safe_sqrt, 4.0) == 2
    assert len(list(cache_directory.iterdir())) == 1


def test_result_of_loaded_executable_has_the_type_of_a_compiled_one(cache_directory, events):
    functions = (jit(apply_function, static_argnames="function") for _ in range(2))
    compiled, loaded = (function(jk.kernels.safe_sqrt, X) for function in functions)
    assert events == ["compile", "load"]
    assert jax.typeof(loaded) == jax.typeof(compiled)
    np.testing.assert_array_equal(jax.lax.fori_loop(0, 1, lambda *_: compiled, loaded), loaded)
