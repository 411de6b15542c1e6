import math

import jax
import numpy as np
import pytest

from jaxkern.support.padding import ceil_divide, round_up_to_bucket


@pytest.mark.parametrize(
    ("size", "expected"), [(0, 64), (64, 64), (65, 128), (300, 512), (513, 640), (4097, 5120)]
)
def test_round_up_to_bucket_by_default_uses_powers_of_two_then_quarter_steps(size, expected):
    assert round_up_to_bucket(size) == expected


@pytest.mark.parametrize(("size", "expected"), [(1, 32), (65, 96), (256, 256), (257, 320)])
def test_round_up_to_bucket_without_powers_of_two_uses_min_step(size, expected):
    assert round_up_to_bucket(size, min_step=32, max_power_of_two=0) == expected


def test_ceil_divide_on_host_and_under_jit_rounds_up():
    numerators = np.arange(9, dtype=np.int32)
    expected = [math.ceil(numerator / 4) for numerator in range(9)]
    assert [ceil_divide(numerator, 4) for numerator in range(9)] == expected
    assert ceil_divide(numerators, 4).tolist() == expected
    assert jax.jit(ceil_divide, static_argnums=1)(numerators, 4).tolist() == expected
