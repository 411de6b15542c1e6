"""Distance transforms on a GPU. The target is for an H100."""

from functools import partial

from bench.cases import Case, create_speedup_target
from bench.suites.chamfer import build_transform_case
from bench.workloads import distances

# The density of typical edge maps. jaxkern's time is independent of the pixel values, so random
# masks can replace a data set.
_DENSITY = 0.075


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    image_count = 250 if quick else 2000
    return [
        build_transform_case(
            f"{image_count} maps of 128 x 64",
            "gpu",
            partial(distances.generate_masks, image_count, (128, 64), _DENSITY),
            {"CuPy": distances.prepare_cupy},
            create_speedup_target("CuPy", 2),
        )
    ]
