"""Support vector machines on a GPU. The targets are for an H100."""

from collections.abc import Sequence
from functools import partial

from bench.cases import JAXKERN, Case, Target, create_speedup_target, create_time_target
from bench.suites.svm import QUICK_ROWS, build_svm_case
from bench.workloads.svm import SVMWorkload, prepare_fit

_JAXKERN_CPU = f"{JAXKERN}, CPU"


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    row_count = QUICK_ROWS if quick else None
    targets = [create_time_target(1.5), create_speedup_target(_JAXKERN_CPU, 10)]
    return [
        _build_fit_case("fashion_mnist", "float32", row_count, targets),
        _build_fit_case("fashion_mnist", "float64", row_count),
        *(
            _build_fit_case(dataset, "float32", row_count)
            for dataset in ("a9a", "ijcnn1", "letter", "california_housing")
        ),
        _build_fit_case("synthetic", "float32", row_count or 200_000),
    ]


def _build_fit_case(
    dataset: str, dtype: str, row_count: int | None, targets: Sequence[Target] = ()
) -> Case:
    return build_svm_case(
        f"fit, {dataset}, {dtype}",
        partial(SVMWorkload.from_dataset, dataset, dtype, row_count),
        {
            JAXKERN: partial(prepare_fit, module="jaxkern", platform="gpu"),
            _JAXKERN_CPU: partial(prepare_fit, module="jaxkern", platform="cpu"),
        },
        targets,
        device="gpu",
    )
