"""The estimators that are built on forests: part detection, textons and visual words."""

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

import jaxkern as jk
from jaxkern.vision.textons.labels import LabelMaps


def draw_ring(radius, size):
    distances = np.hypot(*(np.indices((size, size)) - (size - 1) / 2))
    return 150 * np.exp(-((distances - radius) ** 2) / (radius / 5) ** 2)


def test_part_detector_on_scene_with_two_scales_finds_both_objects(rng, platform):
    labels = np.array(["static", "ring"])[np.arange(40) % 2]
    windows = np.uint8(
        rng.uniform(0, 60, (40, 24, 24)) + draw_ring(8, 24) * (labels == "ring")[:, None, None]
    )
    detector = jk.vision.PartDetector(pos_label="ring", n_trees=16, random_state=0).fit(
        windows, labels
    )
    np.testing.assert_array_equal(detector.predict(windows[:, ::-1] / 255), labels)

    scene = rng.uniform(0, 60, (80, 90))
    scene[5:29, 60:84] += draw_ring(8, 24)
    scene[30:78, 4:52] += draw_ring(16, 48)
    boxes, scores = detector.detect(
        np.uint8(scene)[..., None].repeat(3, 2), [1, 2], max_detections=2
    )
    np.testing.assert_allclose(sorted(boxes.tolist()), [[5, 60, 29, 84], [30, 4, 78, 52]], atol=3)
    assert scores[0] >= scores[1]
    assert detector.detect(np.zeros((5, 5), np.uint8)).boxes.shape == (0, 4)

    # The score map reuses parts across windows, and must equal the score of a single window.
    (cells,) = detector.model_.layout.compute_feature_maps([np.float32(scene / 255)])
    window_score = detector.model_.score_windows([cells[3:15, 7:19]])
    np.testing.assert_allclose(
        detector.model_.compute_score_map(cells)[3, 7], window_score, atol=1e-5
    )

    for call, message in [
        (lambda: detector.decision_function(windows[:, 1:]), "must have the size"),
        (lambda: detector.fit(windows, np.zeros(40)), "2 classes"),
        (lambda: jk.vision.PartDetector().fit(windows, labels), "pos_label"),
        (lambda: detector.detect(scene, [0]), "scales"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert detector.score(windows, labels) == 1


def generate_square_scene(rng, shape):
    """Return a gray square: class 3 on a red background (class 1), or class 4 on a blue one (2)."""
    background = rng.integers(1, 3)
    labels = np.full(shape, background)
    top, left = rng.integers(2, 8, 2)
    labels[top : top + 14, left : left + 14] += 2
    colors = np.array([[0, 0, 0], [200, 30, 30], [30, 30, 200], [99, 99, 99], [99, 99, 99]])
    image = np.uint8(colors[labels] + rng.integers(0, 40, (*shape, 3)))
    return image, np.where(rng.random(shape) < 0.3, 0, labels)


def test_texton_forest_with_context_stage_separates_identical_textures(rng, platform):
    images, labels = zip(
        *(generate_square_scene(rng, (24 + k % 2 * 5, 28)) for k in range(16)), strict=True
    )
    options = {"n_trees": 3, "patch_size": 3, "random_state": 0}
    single_stage, two_stage = (
        jk.vision.TextonForest(n_context_trees=count, **options).fit(images[:10], labels[:10])
        for count in (0, 6)
    )
    assert single_stage.score(images[10:], labels[10:]) < 0.95
    assert two_stage.score(images[10:], labels[10:]) > 0.98
    np.testing.assert_array_equal(two_stage.classes_, [1, 2, 3, 4])
    np.testing.assert_allclose(two_stage.predict_proba(images[0]).sum(2), 1, rtol=1e-5)
    np.testing.assert_array_equal(
        two_stage.predict(images[1] / 255), two_stage.predict(list(images[:2]))[1]
    )

    forest, mask = two_stage.model_.texton_stage.forest, labels[0] > 2
    histogram, leaves = two_stage.histogram(images[0], mask), two_stage.textons(images[0])[mask]
    nodes = np.arange(len(histogram))
    child = forest.child[nodes]
    leaf_fractions = np.bincount(leaves.ravel(), minlength=len(nodes)) / mask.sum()
    expected = np.where(
        child == nodes, leaf_fractions, histogram[child] + np.pad(histogram, (0, 1))[child + 1]
    )
    np.testing.assert_allclose(histogram, expected, atol=1e-6)
    assert two_stage.transform(images[0]).shape == (1, len(nodes))
    assert two_stage.transform(images[:2]).shape == (2, len(nodes))

    with pytest.raises(ValueError, match=r"label_maps\[0\] must have the height and width"):
        two_stage.fit(images[:2], labels[1:3])
    with pytest.raises(ValueError, match="void=None"):
        two_stage.fit(images[0], mask)


def test_codebook_on_images_of_any_size_returns_word_frequencies(rng, platform):
    y = np.arange(12) % 2
    stripes = [np.sin(np.indices((24 + k, 26))[y[k]]) + rng.random((24 + k, 26)) for k in range(12)]
    codebook = jk.vision.ForestCodebook(12, n_trees=3, random_state=0)
    with pytest.raises(NotFittedError):
        codebook.transform(stripes)
    histograms = codebook.fit(stripes[:8], y[:8]).transform([*stripes, stripes[0][:3, :3]])
    words = codebook.words(stripes[9])
    np.testing.assert_allclose(
        histograms[9], np.bincount(words.ravel(), minlength=codebook.n_words_) / words.size
    )
    np.testing.assert_allclose(histograms.sum(1), 1, rtol=1e-6)
    similarities = np.minimum(histograms[8:12, None], histograms[:8]).sum(2)
    np.testing.assert_array_equal(y[similarities.argmax(1)], y[8:])


@pytest.mark.parametrize(
    ("labels", "void"), [(["", "a", "b"], 0), ([np.nan, 1, 2], np.nan), ([None, "a", "b"], None)]
)
def test_label_maps_with_string_nan_or_none_void_mark_void_pixels(labels, void):
    maps = LabelMaps.from_labels([[labels]], [np.zeros((1, 3))], void)
    assert (maps.classes.tolist(), maps.indices[0].tolist()) == (labels[1:], [[-1, 0, 1]])
