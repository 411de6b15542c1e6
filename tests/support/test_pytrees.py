"""The base class of internal pytrees, and the transfer of their arrays."""

import dataclasses

import equinox as eqx
import jax
import numpy as np
import pytest

from jaxkern.support.memory import allocate_aligned
from jaxkern.support.pytrees import PytreeDataclass
from jaxkern.support.sharding import transfer_to_device


class Power(PytreeDataclass):
    exponent: int = eqx.field(static=True)
    base: jax.Array

    def compute_value(self):
        return self.base**self.exponent


class NegativePower(Power):
    def compute_value(self):
        return -super().compute_value()


def test_pytree_dataclass_under_jit_distinguishes_classes_and_static_fields():
    compute_value = jax.jit(lambda node: node.compute_value())
    nodes = Power(2, 3.0), Power(3, 3.0), NegativePower(3, 3.0)
    assert [compute_value(node) for node in nodes] == [9, 27, -27]
    assert jax.grad(compute_value)(nodes[0]) == Power(2, 6.0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        nodes[0].base = 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.bool])
@pytest.mark.parametrize("is_committed", [False, True])
def test_transfer_to_device_matches_device_put(dtype, is_committed):
    devices, array = jax.devices("cpu"), allocate_aligned((5, 3), dtype)
    array[...] = np.arange(15).reshape(5, 3)
    device = devices[0] if is_committed else None
    for view in (array, array.T, array[:0], array[1, 1, ...]):
        with jax.default_device(devices[-1]):
            actual, expected = transfer_to_device(view, device), jax.device_put(view, device)
        for attribute in ("aval", "sharding", "committed"):
            assert getattr(actual, attribute) == getattr(expected, attribute)
        np.testing.assert_array_equal(actual, expected)
