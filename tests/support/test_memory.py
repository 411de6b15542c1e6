import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.experimental import serialize_executable

import jaxkern as jk
from jaxkern.support import devices, memory
from jaxkern.support.errors import TooLargeError

MB = 10**6


def set_host_memory(monkeypatch, size):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=size))


def create_cgroup_files(version, directory, limit, usage, cache):
    names = ["max", "current"] if version == 2 else ["limit_in_bytes", "usage_in_bytes"]
    prefix = "" if version == 2 else "total_"
    stat = f"anon 5\n{prefix}active_file {cache // 4}\n{prefix}inactive_file {3 * cache // 4}"
    values = zip([*names, "stat"], [limit, usage, stat], strict=True)
    return {f"{directory}/memory.{name}": value for name, value in values}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("directory", "mount_root"), [(".", "/"), ("job", "/"), ("job/step", "/"), ("step", "/job")]
)
def test_check_available_memory_applies_cgroup_limit_at_any_level(
    version, directory, mount_root, mock_cgroups, device
):
    unlimited = create_cgroup_files(version, ".", "max" if version == 2 else 2**63 - 4096, MB, 0)
    limited = create_cgroup_files(version, directory, 100 * MB, 90 * MB, cache=80 * MB)
    mock_cgroups(version, unlimited | limited, mount_root)
    memory.check_available_memory(90 * MB, device, "This", "Try that.")
    with pytest.raises(TooLargeError, match=r"This needs 91 MB.* has 90 MB free. Try that"):
        memory.check_available_memory(91 * MB, device, "This", "Try that.")


def test_available_bytes_over_cgroup_limit_is_zero(mock_cgroups):
    mock_cgroups(2, create_cgroup_files(2, "job", 100 * MB, 101 * MB, cache=0))
    assert memory.get_available_bytes(None) == 0


def test_available_bytes_without_cgroup_limit_is_host_memory(mock_cgroups, monkeypatch):
    mock_cgroups(
        2, create_cgroup_files(2, "job", "max", MB, 0) | create_cgroup_files(2, "other", 1, 0, 0)
    )
    set_host_memory(monkeypatch, 123 * MB)
    assert memory.get_available_bytes(None) == 123 * MB


@pytest.mark.parametrize(
    ("stats", "attributes"),
    [
        ({"bytes_limit": 900 * MB, "bytes_in_use": 100 * MB}, {}),
        (None, {"device_memory_bytes_limit": 800 * MB}),
    ],
)
def test_check_available_memory_on_gpu_uses_device_memory(stats, attributes):
    gpu = types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats, **attributes)
    with pytest.raises(TooLargeError, match="the GPU has 800 MB free"):
        memory.check_available_memory(801 * MB, gpu, "This", "")


@pytest.mark.parametrize("host_bytes", [MB, 10**12])
def test_available_bytes_on_gpu_without_statistics_ignores_host_memory(host_bytes, monkeypatch):
    set_host_memory(monkeypatch, host_bytes)
    gpu = types.SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    assert memory.get_available_bytes(gpu) == 2**32
    memory.check_available_memory(10**10, gpu, "This", "")


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, lambda f: jax.grad(lambda x: f(x).sum()), jax.vmap]
)
def test_check_available_memory_under_vmap_multiplies_size(transform, monkeypatch):
    def copy_points(x):
        memory.check_available_memory(10 * MB, None, "This", "", x)
        return x

    set_host_memory(monkeypatch, 100 * MB)
    jax.vmap(transform(copy_points))(np.ones((10, 1)))
    with pytest.raises(TooLargeError, match="vmap of 11 needs 110 MB"):
        jax.vmap(transform(copy_points))(np.ones((11, 1)))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)], ids=["gamma", "x"])
def test_gram_under_vmap_exceeding_memory_raises(in_axes, monkeypatch):
    set_host_memory(monkeypatch, 100 * MB)
    operands = [
        jax.ShapeDtypeStruct(shape if axis is None else (30, *shape), np.float32)
        for shape, axis in zip([(), (1000, 2)], in_axes, strict=True)
    ]
    compute_grams = jax.vmap(lambda gamma, x: jk.gram(jk.kernels.RBF(gamma), x), in_axes)
    with pytest.raises(TooLargeError, match="vmap of 30 needs 120 MB"):
        jax.eval_shape(compute_grams, *operands)


def test_allocate_aligned_is_aliased_by_jax():
    array = memory.allocate_aligned((333, 7), np.float32)
    assert jax.device_put(array, may_alias=True).unsafe_buffer_pointer() == array.ctypes.data


def test_allocate_uninitialized_under_transforms_can_be_filled():
    def fill_array(value):
        return (
            memory.allocate_uninitialized((3000, 3000), np.float32, devices.CPU)
            .at[:]
            .set(value)[-1, -1]
        )

    fill_all = memory.use_huge_pages(jax.jit(jax.vmap(jax.value_and_grad(fill_array))))
    np.testing.assert_array_equal(fill_all(np.float32([2, 3])), [[2, 3], [1, 1]])


@pytest.mark.parametrize("feature_count", [1, 8])
def test_gram_uses_huge_page_callback_only_when_eager(feature_count, monkeypatch, quick_compiler):
    sizes = []
    monkeypatch.setattr(memory, "_request_huge_pages", lambda _, out: sizes.append(out.shape))
    x = np.ones((3000, feature_count), np.float32)
    compute_gram = functools.partial(jk.gram, jk.kernels.Linear(), backend="xla")
    assert compute_gram(x)[-1, 0] == feature_count
    assert sizes == [(3000, 3000)]

    traced = jax.jit(compute_gram).trace(x)
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert jax.export.export(jax.jit(compute_gram))(x).out_avals[0].shape == (3000, 3000)
    serialized = serialize_executable.serialize(traced.lower().compile())
    loaded = serialize_executable.deserialize_and_load(*serialized)
    assert loaded(jnp.asarray(x))[-1, 0] == feature_count
