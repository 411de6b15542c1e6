"""Keypoint recognition on a GPU, compared with OpenCV on the CPU."""

from functools import partial

from bench.cases import JAXKERN, Case, create_speedup_target
from bench.suites.vision import QUICK_OPTIONS
from bench.workloads import keypoints


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    locators = {
        JAXKERN: partial(keypoints.fit_jaxkern_locator, **QUICK_OPTIONS if quick else {}),
        "SIFT": keypoints.fit_opencv_locator,
    }
    return [
        Case(
            name="keypoints, astronaut",
            device="gpu",
            create_inputs=keypoints.generate_astronaut_sequence,
            implementations={
                name: partial(keypoints.prepare_localization, fit_locator=fit_locator)
                for name, fit_locator in locators.items()
            },
            compute_error=keypoints.ImageSequence.compute_failure_rate,
            tolerance=0.5,
            targets=[create_speedup_target("SIFT", 2)],
        )
    ]
