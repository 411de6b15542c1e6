"""Distance transforms, compared with SciPy, brute force and shortest paths."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, sparse

from jaxkern.imaging import batching
from jaxkern.imaging.distances.transform import refine_root
from jaxkern.vision import distance_transform

DENSITIES = [0, 1e-4, 0.003, 0.05, 0.5, 1]


def create_masks(shape, seed=0):
    """Return one mask for each density. All except the first contain a feature."""
    rng = np.random.default_rng(seed)
    stack = np.array([rng.random(shape) < density for density in DENSITIES])
    stack[(slice(1, None), *rng.integers(shape))] = True
    return stack


def compute_scipy_distances(stack, spacing=None):
    return np.array(
        [ndimage.distance_transform_edt(~m, spacing) if m.any() else m + np.inf for m in stack]
    )


def compute_shortest_paths(mask, weights):
    """Run Dijkstra's algorithm on the pixel grid, with a weight for each type of step."""
    offsets = np.sort(
        abs((cells := np.indices(mask.shape).reshape(mask.ndim, -1).T)[:, None] - cells)
    )
    graph = sum(weight * (offsets == step).all(2) for step, weight in weights.items())
    distances = sparse.csgraph.dijkstra(graph * 1.0, indices=np.flatnonzero(mask), min_only=True)
    return distances.reshape(mask.shape) / min(weights.values())


@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(1, 300), st.booleans(), st.integers(0, 99))
def test_distance_transform_at_any_shape_and_density_equals_scipy(short, long, is_tall, seed):
    stack = create_masks((long, short) if is_tall else (short, long), seed)
    np.testing.assert_array_equal(
        distance_transform(stack), np.float32(compute_scipy_distances(stack))
    )


@pytest.mark.parametrize("shape", [(127, 127), (128, 128), (130, 257), (3, 4200), (5, 140, 9)])
def test_distance_transform_at_dtype_and_algorithm_boundaries_is_exact(shape, platform):
    stack = create_masks(shape)
    stack[1] = False
    stack[1].flat[-1] = True
    actual = distance_transform(stack, ndim=len(shape))
    np.testing.assert_allclose(
        actual, np.float32(compute_scipy_distances(stack)), rtol=1e-7 * (max(shape) > 4096)
    )


@pytest.mark.parametrize("direction", [0, np.inf])
def test_refine_root_with_one_ulp_error_is_correctly_rounded(direction):
    squares = np.arange(1, 2**20, dtype=np.float32)
    inexact = np.nextafter(np.sqrt(squares), np.float32(direction))
    np.testing.assert_array_equal(jax.jit(refine_root)(squares, inexact), np.sqrt(squares))


@pytest.mark.parametrize(
    ("shape", "spacing", "cap"),
    [
        ((20, 30), (1, 1), None),
        ((9, 150), (0.7, 0.3), None),
        ((150, 150), (2, 2), 9),
        ((6, 7, 8), (3, 1, 2), 5.5),
    ],
)
def test_distance_transform_with_spacing_and_cap_returns_nearest_indices(
    shape, spacing, cap, platform
):
    stack = create_masks(shape)
    distances, indices = distance_transform(stack, spacing=spacing, cap=cap, return_indices=True)
    exact = compute_scipy_distances(stack, spacing)
    np.testing.assert_allclose(distances, np.minimum(exact, cap or np.inf), rtol=1e-6)
    for mask, nearest, expected in zip(stack, np.asarray(indices), exact, strict=True):
        has_feature = expected <= (cap or 1e9)
        assert (nearest[:, ~has_feature] == -1).all()
        assert mask[tuple(nearest[:, has_feature])].all()
        offsets = (nearest - np.indices(shape))[:, has_feature].T * spacing
        np.testing.assert_allclose(
            np.linalg.norm(offsets, axis=1), expected[has_feature], rtol=1e-6
        )


@pytest.mark.parametrize(
    ("metric", "shape", "weights"),
    [
        ("cityblock", (13, 40), {(0, 1): 1}),
        ("chessboard", (13, 40), {(0, 1): 1, (1, 1): 1}),
        ("3-4", (13, 40), {(0, 1): 3, (1, 1): 4}),
        ("5-7-11", (13, 40), {(0, 1): 5, (1, 1): 7, (1, 2): 11}),
        ("3-4", (5, 9, 6), {(0, 0, 1): 3, (0, 1, 1): 4, (1, 1, 1): 5}),
    ],
)
def test_distance_transform_with_chamfer_metric_equals_shortest_paths(
    metric, shape, weights, platform
):
    stack = create_masks(shape)
    expected = [stack[0] + np.inf, *(compute_shortest_paths(mask, weights) for mask in stack[1:])]
    for cap in (None, 4.5):
        actual = distance_transform(stack, metric, cap=cap, ndim=len(shape))
        np.testing.assert_allclose(actual, np.minimum(expected, cap or np.inf), rtol=1e-6)


def test_distance_transform_with_cap_near_uint8_limit_does_not_overflow():
    mask = np.zeros((2, 270), bool)
    mask[0, 0] = True
    for metric, cap in itertools.product(["euclidean", "cityblock"], [63.5, 125, 127]):
        actual = distance_transform(mask.T, metric, cap=cap)[:, 0]
        np.testing.assert_array_equal(actual, np.minimum(np.arange(270), cap))


def test_distance_transform_in_batches_under_jit_is_exact_in_float64(monkeypatch):
    monkeypatch.setitem(batching._PIXELS_PER_BATCH.values, "cpu", 800)
    stack = create_masks((11, 17))
    with jax.enable_x64():
        actual = np.asarray(jax.jit(distance_transform)(7 * stack.reshape(2, 3, 11, 17)))
    np.testing.assert_array_equal(actual.reshape(stack.shape), compute_scipy_distances(stack))
    assert distance_transform(np.zeros((0, 4, 5))).shape == (0, 4, 5)


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ([1, 0], {}, "2 axes"),
        ([[np.nan]], {}, "NaN"),
        ([[1]], {"metric": "l2"}, "metric"),
        ([[1]], {"cap": 0}, "cap"),
        ([[1]], {"spacing": (1, -1)}, "spacing"),
        ([[1]], {"spacing": (1, 2), "metric": "3-4"}, "square pixels"),
    ],
)
def test_distance_transform_with_invalid_argument_raises_naming_it(features, options, message):
    with pytest.raises(ValueError, match=message):
        distance_transform(features, **options)
