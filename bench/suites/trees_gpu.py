"""Random forests on a GPU, compared with scikit-learn on all cores. The target is for an H100."""

from bench.cases import Case, create_speedup_target
from bench.suites.trees import DEPTHS, build_forest_case
from bench.workloads.trees import SYNTHETIC


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    targets = [create_speedup_target("scikit-learn", 10)]
    return [
        build_forest_case("fit", dataset, depth, quick, targets, "gpu")
        for dataset in ("fashion_mnist", SYNTHETIC)
        for depth in DEPTHS
    ]
