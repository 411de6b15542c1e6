"""Keypoints, parts, textons and codebooks on real images, with default parameters."""

from collections.abc import Iterator
from functools import partial

from bench.cases import JAXKERN, Case, Target, create_score_target, create_speedup_target
from bench.datasets import Split
from bench.workloads import detection, keypoints, msrc, pedestrians
from bench.workloads.keypoints import ImageSequence, fit_opencv_locator, prepare_localization

QUICK_OPTIONS = {"n_views": 40, "n_trees": 4}

# Every error is a rate in [0, 1], so this tolerance always holds and only the targets apply.
_build_case = partial(Case, device="cpu", tolerance=1)


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    return [
        *_build_keypoint_cases(QUICK_OPTIONS if quick else {}),
        *_build_forest_cases(step=5 if quick else 1),
    ]


def _build_keypoint_cases(options: dict[str, int]) -> Iterator[Case]:
    fit_locator = partial(keypoints.fit_jaxkern_locator, **options)
    locators = {
        JAXKERN: fit_locator,
        "SIFT": fit_opencv_locator,
        "ASIFT": partial(fit_opencv_locator, is_affine=True),
    }
    for name, score_target, min_speedups in [
        ("graf", create_score_target("fraction located", 1), {"SIFT": 2, "ASIFT": 20}),
        ("boat", create_score_target("fraction located", 0.8), {"SIFT": 2, "ASIFT": 20}),
        ("astronaut", create_score_target("fraction located", 1), {"SIFT": 2}),
        ("unrelated", create_score_target("fraction with no homography", 1), {}),
    ]:
        yield _build_case(
            name=f"keypoints, {name}",
            create_inputs=keypoints.generate_astronaut_sequence
            if name == "astronaut"
            else partial(keypoints.load_oxford_sequence, name),
            implementations={
                label: partial(prepare_localization, fit_locator=locators[label])
                for label in [JAXKERN, *min_speedups]
            },
            compute_error=ImageSequence.compute_failure_rate,
            targets=[
                score_target,
                *(create_speedup_target(*item) for item in min_speedups.items()),
            ],
        )
    load_graf = partial(keypoints.load_oxford_sequence, "graf")
    yield _build_case(
        name="keypoints, training",
        create_inputs=load_graf,
        implementations={JAXKERN: lambda sequence: partial(fit_locator, sequence.model)},
        compute_error=lambda sequence, locator: sequence.compute_failure_rate(
            list(map(locator, sequence.frames))
        ),
        targets=[Target("cold s", lambda measurements: measurements[JAXKERN].cold, 120, "<=")],
    )
    yield _build_case(
        name="keypoints, tilted",
        create_inputs=load_graf,
        implementations={
            label: partial(keypoints.prepare_recognition_rate, method=method, **options)
            for label, method in {JAXKERN: "two-stage", "trees": "trees", "ferns": "ferns"}.items()
        },
        compute_error=lambda _, rate: 1 - rate,
        targets=[
            create_score_target("rate", 0),
            _create_margin_target("trees", 0),
            _create_margin_target("ferns", 0),
        ],
    )


def _build_forest_cases(step: int) -> Iterator[Case]:
    yield _build_case(
        name="parts, people",
        create_inputs=partial(pedestrians.load_pedestrians, step),
        implementations={JAXKERN: detection.prepare_fit},
        compute_error=Split.compute_auc_error,
        targets=[create_score_target("ROC AUC", 0.99)],
    )
    yield _build_case(
        name="parts, occluded people",
        create_inputs=partial(detection.load_occluded_people, step),
        implementations={
            JAXKERN: detection.prepare_fit,
            "single part": partial(detection.prepare_fit, parts=(1, 1)),
        },
        compute_error=Split.compute_auc_error,
        targets=[create_score_target("ROC AUC", 0), _create_margin_target("single part", 0)],
    )
    yield _build_case(
        name="parts, cars",
        create_inputs=partial(detection.load_cars, step),
        implementations={JAXKERN: detection.prepare_detection},
        compute_error=detection.compute_miss_rate,
        targets=[create_score_target("recall at equal precision", 0.95)],
    )
    yield _build_case(
        name="textons",
        create_inputs=partial(msrc.load_msrc, step, by_pixel=True),
        implementations={JAXKERN: msrc.prepare_textons, "scikit-learn": msrc.prepare_filter_bank},
        compute_error=msrc.compute_pixel_error,
        targets=[
            create_score_target("pixel accuracy", 0),
            _create_margin_target("scikit-learn", 0.05),
        ],
    )
    yield _build_case(
        name="codebook",
        create_inputs=partial(msrc.load_msrc, step, by_pixel=False),
        implementations={JAXKERN: msrc.prepare_forest_words, "k-means": msrc.prepare_kmeans_words},
        compute_error=msrc.compute_category_error,
        targets=[
            create_score_target("accuracy", 0),
            _create_margin_target("k-means", 0),
            create_speedup_target("k-means", 5),
        ],
    )


def _create_margin_target(baseline: str, min_margin: float) -> Target:
    return Target(
        f"margin over {baseline}",
        lambda measurements: measurements[baseline].error - measurements[JAXKERN].error,
        min_margin,
    )
