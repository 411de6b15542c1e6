import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxkern.support import devices, xla_workarounds

UNTUNED = {"xla_gpu_autotune_level": 0}


def multiply_in_loop(left, right):
    return lax.fori_loop(0, 3, lambda _, total: total + jax.jit(jnp.matmul)(left, right).sum(), 0.0)


def get_options(function, *shapes, profile=devices.TENSOR_CORES):
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))
    return xla_workarounds.get_compiler_options(jaxpr, profile)


@pytest.mark.parametrize(
    ("rows", "length", "columns", "expected"),
    [(2048, 64, 2048, UNTUNED), (8192, 784, 8192, {}), (10, 10**6, 10, {})],
)
def test_autotuning_is_off_only_without_large_products(rows, length, columns, expected):
    assert get_options(multiply_in_loop, (rows, length), (length, columns)) == expected


def test_autotuning_is_unchanged_for_convolutions_on_cpus_and_by_request(monkeypatch):
    assert get_options(jnp.sin, (8,)) == UNTUNED
    assert get_options(jnp.convolve, (8,), (3,)) == {}
    assert get_options(jnp.sin, (8,), profile=devices.CPU) == {}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=4")
    assert get_options(jnp.sin, (8,)) == {}
