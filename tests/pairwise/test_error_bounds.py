"""The recomputation intervals that the host backend computes in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern.pairwise.numerics import error_bounds

RELATIVE_ERROR = 6e-7
TOLERANCE = error_bounds.get_matmul_tolerance(np.dtype(np.float32))


def test_is_gaussian_accurate_agrees_with_maximum_over_distances():
    gamma, distances = 0.25, np.linspace(0, 100, 10_001)
    for norm in np.geomspace(1e-3, 1e4, 200, dtype=np.float32):
        errors = RELATIVE_ERROR * (norm + (np.sqrt(norm) + np.sqrt(distances)) ** 2)
        ratio = (errors * gamma * np.exp(-gamma * distances)).max() / TOLERANCE
        is_accurate = error_bounds.is_gaussian_accurate(gamma, norm, norm, RELATIVE_ERROR)
        assert ratio <= 1 if is_accurate else ratio > 0.8
    assert not error_bounds.is_gaussian_accurate(gamma, norm / 1e4, norm * np.inf, RELATIVE_ERROR)


@pytest.mark.parametrize(("max_norm", "is_empty"), [(1, True), (1e4, False)])
def test_distance_interval_in_numpy_matches_traced_one(max_norm, is_empty):
    def evaluate_curve(values):
        return jnp.exp(-values), -jnp.exp(-values), jnp.full_like(values, TOLERANCE)

    def compute_interval(norms, curve=evaluate_curve):
        return error_bounds.compute_distance_interval([curve], norms, norms, RELATIVE_ERROR)

    norms = np.float32([0, 1e-5, 0.3, 1]) * np.float32(max_norm)
    actual = compute_interval(norms, jax.jit(evaluate_curve))
    expected = jax.jit(compute_interval)(norms)
    assert np.asarray(expected.is_nonempty()).tolist() == [False] * 2 + [not is_empty] * 2
    if is_empty:
        assert actual is None
    else:
        np.testing.assert_allclose(actual[:2], expected[:2], rtol=1e-5)
