"""What the disk key covers."""

import contextlib
import functools
import os
import pickle
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.linalg import block_access
from jaxkern.solvers.qp import tuning
from jaxkern.support import devices, memory, xla_workarounds
from jaxkern.support.compilation import jit, keys, source

X = np.float32([1, 2, 3])


class Labeled(eqx.Module):
    values: jax.Array
    label: object = eqx.field(static=True)


def return_first(x, option=None):
    return x


def return_second(x, option=None):
    return option


def count_new_entries(directory, call):
    """Return how many entries `call` adds to those of a plain call."""
    jit(return_first, static_argnames="option").eval_shape(Labeled(X, 1), 1)
    call(jit(return_first, static_argnames="option").eval_shape)
    return len(list(directory.iterdir())) - 1


def test_key_is_equal_for_equal_calls(cache_directory):
    def call_function(function):
        with jax.default_device(None), jax.log_compiles(False):
            function(Labeled(jax.device_put(X + 1), 1), 1)

    assert count_new_entries(cache_directory, call_function) == 0


@pytest.mark.parametrize(
    "create_arguments",
    [
        pytest.param(lambda: (Labeled(X[:2], 1), 1), id="shape"),
        pytest.param(lambda: (Labeled(np.int32(X), 1), 1), id="dtype"),
        pytest.param(lambda: (Labeled(jnp.full(3, 1.0), 1), 1), id="weak-type"),
        pytest.param(
            lambda: (Labeled(jax.device_put(X, jax.devices("cpu")[0]), 1), 1), id="committed"
        ),
        pytest.param(lambda: (Labeled([X], 1), 1), id="structure"),
        pytest.param(lambda: (Labeled(X, 2), 1), id="static-field"),
        pytest.param(lambda: (Labeled(X, True), 1), id="static-field-type"),
        pytest.param(lambda: (Labeled(X, 1), 2), id="static-argument"),
        pytest.param(lambda: (Labeled(X, 1), 1.0), id="static-argument-type"),
    ],
)
def test_key_covers_arguments(create_arguments, cache_directory):
    assert count_new_entries(cache_directory, lambda function: function(*create_arguments())) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"function": return_second},
        {"keep_unused": True},
        {"donate_argnames": "x"},
        {"compiler_options": {"xla_cpu_enable_fast_math": True}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_key_covers_function_and_its_options(options, cache_directory):
    options = dict(options)
    function = jit(options.pop("function", return_first), static_argnames="option", **options)
    assert count_new_entries(cache_directory, lambda _: function.eval_shape(Labeled(X, 1), 1)) == 1


@contextlib.contextmanager
def set_global_option(name, value):
    previous = jax.config.values[name]
    jax.config.update(name, value)
    yield
    jax.config.update(name, previous)


@pytest.mark.parametrize(
    "create_context",
    [
        pytest.param(lambda: jax.enable_x64(True), id="x64"),
        pytest.param(lambda: jax.default_matmul_precision("bfloat16"), id="precision"),
        pytest.param(lambda: jax.default_prng_impl("rbg"), id="prng"),
        pytest.param(lambda: memory._huge_pages_enabled(True), id="user-context"),
        pytest.param(lambda: set_global_option("jax_disable_most_optimizations", True), id="flag"),
    ],
)
def test_key_covers_jax_settings(create_context, cache_directory):
    def call_function(function):
        with create_context():
            function(Labeled(X, 1), 1)

    assert count_new_entries(cache_directory, call_function) == 1


@pytest.mark.parametrize(
    "change",
    [
        *(
            pytest.param(lambda patch, m=m: patch.setattr(m, "__version__", "99"), id=m.__name__)
            for m in (jax, jaxlib, np, eqx)
        ),
        pytest.param(lambda patch: patch.setenv("XLA_FLAGS", "--other"), id="XLA_FLAGS"),
        pytest.param(lambda patch: patch.setattr(keys, "_describe_cpu", list), id="cpu"),
        pytest.param(
            lambda patch: patch.setattr(os, "sched_getaffinity", lambda _: range(999), False),
            id="core-count",
        ),
    ],
)
def test_key_covers_environment(change, device, monkeypatch):
    key = keys.compute_key(b"", device)
    change(monkeypatch)
    assert keys.compute_key(b"", device) not in (key, None)


@pytest.mark.parametrize("name", ["device_kind", "id", "compute_capability", "platform_version"])
def test_key_covers_device(name):
    class MockDevice:
        platform, device_kind, id, compute_capability = "gpu", "H100", 0, "9.0"
        platform_version = "cuda 13000"
        client = property(lambda self: self)

    other = MockDevice()
    setattr(other, name, "other")
    assert keys.compute_key(b"", MockDevice()) != keys.compute_key(b"", other)


@pytest.mark.skipif(os.uname()[::4] != ("Linux", "x86_64"), reason="needs Linux on x86")
def test_cpu_description_has_features_and_no_clock_rate():
    description = "".join(keys._describe_cpu())
    assert " sse2 " in description
    assert "MHz" not in description


def test_source_hash_covers_contents_but_not_location(source_file):
    original = source.SourceSnapshot(source_file.parent).get_hash()
    moved = source_file.parent.rename(source_file.parent.with_name("moved"))
    assert source.SourceSnapshot(moved).get_hash() == original
    (moved / source_file.name).write_text("SCALE = 2")
    assert source.SourceSnapshot(moved).get_hash() not in (original, None)


def test_key_covers_source(source_file, device, monkeypatch):
    key = keys.compute_key(b"", device)
    source_file.write_text("SCALE = 2")
    monkeypatch.setattr(source, "snapshot", source.SourceSnapshot(source_file.parent))
    assert keys.compute_key(b"", device) not in (key, None)


def test_package_without_source_files_has_no_hash(tmp_path):
    assert source.SourceSnapshot(tmp_path / "missing").get_hash() is None


def test_file_edited_after_import_turns_the_cache_off(source_file, events):
    jit(return_first)(X)
    source_file.write_text("SCALE = 10")
    jit(return_first)(X)
    assert events == ["compile"] * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(xla_workarounds, "MAX_LAPACK_CHOLESKY_ROWS", 8),
        lambda patch: patch.setattr(memory, "allocate_aligned", np.empty),
        lambda patch: patch.setattr(block_access.BlockAccessor, "is_compute_bound", True),
        lambda patch: patch.setitem(tuning.QP_TUNING.values, "cpu", None),
        lambda patch: patch.setattr(devices, "_overrides", {"tile_entries": 4}),
    ],
    ids=["constant", "function", "class-attribute", "tuning-table", "profile-override"],
)
def test_patched_definition_turns_the_cache_off_until_traces_are_cleared(change, device):
    source.snapshot.record_definitions()
    assert keys.compute_key(b"", device) is not None
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        assert keys.compute_key(b"", device) is None
    assert keys.compute_key(b"", device) is None
    source.snapshot.cache_clear()
    assert keys.compute_key(b"", device) is not None


@pytest.mark.parametrize(
    "value",
    [
        pytest.param(object(), id="identity"),
        pytest.param(lambda: 0, id="lambda"),
        pytest.param(os.path.join, id="function"),
        pytest.param(os.getpid, id="builtin-function"),
        pytest.param(types.SimpleNamespace(), id="instance"),
        pytest.param(functools.partial(os.path.join, "a"), id="partial"),
        pytest.param(functools.wraps(jnp.sum)(lambda x: 0), id="borrowed-name"),
        pytest.param(jax.jit(os.path.join), id="jitted"),
        pytest.param(jax.tree.structure(jk.kernels.Custom(os.path.join)), id="static-field"),
    ],
)
def test_pickle_strictly_refuses_unversioned_objects(value):
    with pytest.raises(pickle.PicklingError):
        keys.pickle_strictly((1, value))


def test_pickle_strictly_ignores_sharing():
    first, second = (1.5, "text"), (1.5, "".join(["te", "xt"]))
    assert keys.pickle_strictly([first, first]) == keys.pickle_strictly([first, second])
