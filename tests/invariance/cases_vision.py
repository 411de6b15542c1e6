"""Invariance cases of `jk.vision`, on images whose intensities are the entries of `Data.x`."""

import functools

import numpy as np

import jaxkern as jk
from tests.invariance.harness import Case, create_data

NOT_TABULAR = dict.fromkeys(
    ["wide_column", "extreme_target", "weight_factor", "reordered_columns"],
    "Images have no features, targets, weights or column names.",
)
BINARY = NOT_TABULAR | {"offset": "In an edge map, 0 means no edge."}
LABELS = np.arange(8) % 2


def create_images(x, count=8, blocks=6, block_side=4):
    """Return images of uniform square blocks, in the dtype and with the mask of x."""
    indices = np.random.default_rng(0).permutation(count * blocks**2) % x.size
    indices = indices.reshape(count, blocks, blocks).repeat(block_side, 1).repeat(block_side, 2)
    return x.ravel()[indices]


def create_edge_maps(data):
    # The sum keeps the dtype, the mask and NaN.
    levels = 0 * data.x + ((np.asarray(data.x) > data.unit) * data.unit).astype(data.x.dtype)
    return levels.reshape(3, 6, 10)


def create_estimator_case(fit, evaluate):
    """Return a case that fits on images, which are overwritten whenever `data.x` is."""

    def fit_images(data):
        images = create_images(data.x)
        return fit(images), images

    def evaluate_images(fitted, data):
        estimator, images = fitted
        if np.all(data.x == 1):
            images[...] = 1
        return evaluate(estimator, create_images(data.x_test))

    return Case(fit_images, evaluate_images, NOT_TABULAR)


def create_texture(x):
    return create_images(x, 1, 20, 6)[0]


@functools.cache
def train_recognizer():
    options = {"n_keypoints": 100, "n_views": 20, "n_trees": 3, "random_state": 0}
    return jk.vision.KeypointRecognizer("trees", **options).fit(create_texture(create_data().x))


def locate_texture(data):
    return train_recognizer().locate(np.rot90(create_texture(data.x))).homography


def match_template(data):
    maps = create_edge_maps(data)
    matches = jk.vision.chamfer_match(maps[0, :4, :6], maps[1], max_matches=2)
    return matches.boxes, matches.scores


def score_template(data):
    maps = create_edge_maps(data)
    return jk.vision.chamfer_scores(maps[0, :4, :6], maps[1])


def fit_textons(images):
    options = {"n_trees": 2, "max_depth": 3, "patch_size": 3, "random_state": 0}
    label_maps = np.broadcast_to(1 + LABELS[:, None, None], images.shape)
    return jk.vision.TextonForest(n_context_trees=0, **options).fit(images, label_maps)


def create_edge_case(function):
    return Case(lambda data: function(create_edge_maps(data)), exempt=BINARY)


CASES = {
    "vision.edges": Case(lambda data: jk.vision.edges(create_images(data.x)), exempt=NOT_TABULAR),
    "vision.EdgeDetector": Case(
        lambda data: jk.vision.EdgeDetector().fit_transform(create_images(data.x)),
        exempt=NOT_TABULAR,
    ),
    "vision.distance_transform": create_edge_case(jk.vision.distance_transform),
    "vision.chamfer_distance": create_edge_case(jk.vision.chamfer_distance),
    "vision.Chamfer": create_edge_case(lambda maps: jk.gram(jk.vision.Chamfer(), maps)),
    "vision.chamfer_match": Case(match_template, exempt=BINARY),
    "vision.chamfer_scores": Case(score_template, exempt=BINARY),
    "vision.KeypointRecognizer": Case(locate_texture, exempt=NOT_TABULAR),
    "vision.PartDetector": create_estimator_case(
        lambda images: jk.vision.PartDetector(n_trees=2, random_state=0).fit(images, LABELS),
        lambda detector, images: detector.decision_function(images),
    ),
    "vision.ForestCodebook": create_estimator_case(
        lambda images: jk.vision.ForestCodebook(8, n_trees=2, random_state=0).fit(images, LABELS),
        lambda codebook, images: codebook.transform(images),
    ),
    "vision.TextonForest": create_estimator_case(
        fit_textons, lambda forest, images: forest.predict_proba(images[0])
    ),
}
EXCLUDED = dict.fromkeys(
    ["vision.Detections", "vision.Location", "vision.Matches"],
    "A result type, which the case of the function that returns it covers.",
)
