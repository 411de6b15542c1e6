import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxkern as jk
from jaxkern.trees.features.pixel_tests import PixelTests
from jaxkern.trees.features.windows import Windows


def test_forest_on_windows_matches_traversal_of_copied_patches(rng, platform):
    maps = [rng.integers(0, 9, shape, np.int16) for shape in [(9, 14, 2), (12, 7, 2)]]
    table = np.concatenate([sliding_window_view(a, (3, 4, 2)).reshape(-1, 24) for a in maps])
    windows, y = Windows.from_maps(maps, (3, 4)), table[:, 5] > table[:, 20]
    tests = PixelTests.from_pixels(windows.window_shape)
    forest = jk.trees.fit_forest_classifier(windows, y, patch_tests=tests, n_estimators=3)
    nodes = np.tile(forest.roots[:-1], (len(y), 1))
    for _ in range(30):
        values = np.take_along_axis(table, forest.test[nodes] // 2, 1)
        nodes = forest.child[nodes] + (values > forest.threshold[nodes])
    np.testing.assert_array_equal(forest.apply(windows) + forest.roots[:-1], nodes)
    assert (forest.predict(windows) == y).mean() > 0.9


def test_rectangle_feature_on_integral_image_equals_pixel_sum(rng):
    image = rng.integers(0, 9, (8, 9, 2))
    integral = np.int32(np.pad(image.cumsum(0).cumsum(1), [(1, 0), (1, 0), (0, 0)]))
    windows = Windows.from_maps([integral], (6, 6), [(np.array([2]), np.array([3]))])
    tests = PixelTests.from_rectangles(windows.window_shape, [[1], [0]], [[4], [5]], [1])
    assert tests.read_features(windows, np.int32(0), np.int32(0)) == image[3:6, 3:8, 1].sum()
