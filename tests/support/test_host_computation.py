"""Array operations that run in NumPy where that avoids a compilation."""

import jax
import numpy as np

from jaxkern.support.host_computation import compute_on_host, resize_array

MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3)


def scale_leading_rows(matrix, scale, *, count):
    return scale * matrix[:count]


def test_compute_on_host_with_uncommitted_array_compiles_nothing(compilations):
    actual = compute_on_host(scale_leading_rows, jax.device_put(MATRIX), 2.0, count=3)
    assert isinstance(actual, jax.Array)
    assert compilations == []
    np.testing.assert_array_equal(actual, 2 * MATRIX[:3], strict=True)


def test_compute_on_host_with_committed_or_traced_array_matches_numpy(device):
    actual = compute_on_host(scale_leading_rows, jax.device_put(MATRIX, device), 2.0, count=3)
    assert actual.committed
    np.testing.assert_array_equal(actual, 2 * MATRIX[:3])
    gradient = jax.grad(lambda s: compute_on_host(scale_leading_rows, MATRIX, s, count=2).sum())
    assert gradient(2.0) == MATRIX[:2].sum()


def test_resize_array_truncates_and_pads_each_axis():
    actual = resize_array(jax.device_put(MATRIX), (2, 4))
    np.testing.assert_array_equal(actual, [[0, 1, 2, 0], [3, 4, 5, 0]])
