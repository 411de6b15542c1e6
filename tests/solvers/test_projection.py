"""The projection onto QP constraints, and strided top-k selection."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxkern.solvers.qp.projected_gradient import project_onto_constraints
from jaxkern.solvers.qp.working_set import select_strided_maxima

SIZE = 12
numbers = st.floats(-100, 100, allow_subnormal=False) | st.sampled_from([0.0, 1.0])
widths = st.floats(0, 10, allow_subnormal=False) | st.sampled_from([0.0, 1.0, np.inf])
compiled_project = jax.jit(project_onto_constraints)


def project_by_bisection(z, lower, upper, total):
    low, high = -1e4, 1e4
    for _ in range(200):
        midpoint = (low + high) / 2
        low, high = (
            (midpoint, high)
            if np.clip(z - midpoint, lower, upper).sum() > total
            else (low, midpoint)
        )
    return np.clip(z - low, lower, upper)


@given(*(arrays(float, SIZE, elements=strategy) for strategy in (numbers, numbers, widths, widths)))
def test_projection_random_constraints_returns_nearest_feasible_point(z, feasible, below, above):
    lower, upper, total = feasible - below, feasible + above, feasible.sum()
    with jax.enable_x64():
        x = np.asarray(compiled_project(z, lower, upper, total))
        reprojected = np.asarray(compiled_project(x, lower, upper, total))
    assert ((lower <= x) & (x <= upper)).all()
    assert abs(x.sum() - total) < 1e-10
    assert (z - x) @ (feasible - x) < 1e-8
    np.testing.assert_allclose(x, project_by_bisection(z, lower, upper, total), atol=1e-9)
    np.testing.assert_allclose(reprojected, x, atol=1e-10)


def test_projection_float32_under_vmap_matches_bisection(rng):
    z = rng.normal(size=(20, 5000)).astype(np.float32) * np.logspace(-3, 2, 20, dtype="f")[:, None]
    x = jax.vmap(lambda z: project_onto_constraints(z, 0.0, 1.0, 700.0))(z)
    expected = [project_by_bisection(row.astype(float), 0, 1, 700) for row in z]
    np.testing.assert_allclose(x, expected, atol=3e-5)


@given(
    arrays(
        np.float32,
        37,
        elements=st.floats(-(2.0**20), 2.0**20, width=32, allow_subnormal=False) | st.just(-np.inf),
    )
)
def test_select_strided_maxima_random_scores_returns_maximum_of_each_slice(scores):
    indices = np.asarray(select_strided_maxima(scores, 8))
    expected = [scores[start::8].max() for start in range(8)]
    np.testing.assert_allclose(np.append(scores, np.float32(-np.inf))[indices], expected, rtol=1e-5)
    assert all(index == 37 or index % 8 == start for start, index in enumerate(indices))
