"""Support vector machines on the CPU, compared with scikit-learn and scikit-learn-intelex."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from bench.cases import (
    INTELEX,
    JAXKERN,
    SKLEARN,
    Case,
    Device,
    Implementation,
    Measurement,
    Procedure,
    Target,
    create_compile_target,
    create_speedup_target,
)
from bench.datasets import REGRESSION_DATASETS
from bench.report import CaseResult, summarize_speedups
from bench.workloads import svm
from bench.workloads.svm import SVMWorkload

QUICK_ROWS = 1500
_MODULES = {JAXKERN: "jaxkern", SKLEARN: "sklearn.svm", INTELEX: "sklearnex.svm"}
_LARGE_DATASETS = "a9a", "ijcnn1", "letter", "usps", "shuttle", "fashion_mnist"
_OTHER_DATASETS = "heart_scale", "vehicle", "dna", "spam", "hiv_fingerprints", *REGRESSION_DATASETS
# LIBSVM takes minutes per run on these.
_SLOW_LIBSVM_DATASETS = "fashion_mnist", "hiv_fingerprints", "kin40k"
_DTYPES = ["float32", "float64"]
# The memory of the compiler and the thread pools, which is independent of the problem size.
_OVERHEAD_MEGABYTES = 300


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    row_count = QUICK_ROWS if quick else None
    return [
        *(
            _build_fit_and_predict_case(dataset, dtype, row_count)
            for dtype in _DTYPES
            for dataset in (*_LARGE_DATASETS, *_OTHER_DATASETS)
        ),
        *(
            _build_fit_and_predict_case("synthetic", "float64", size)
            for size in (200, row_count or 20_000)
        ),
        *(_build_first_fit_case(dataset, row_count) for dataset in _LARGE_DATASETS),
        _build_search_case(row_count),
        _build_projected_gradient_case(row_count),
    ]


def summarize_results(results: Sequence[CaseResult]) -> Iterator[str]:
    """Yield the geometric mean speedups for each dtype, over all sets and the large ones."""
    selections = {"all sets": (*_LARGE_DATASETS, *_OTHER_DATASETS), "large sets": _LARGE_DATASETS}
    for dtype in _DTYPES:
        for label, datasets in selections.items():
            names = {_format_case_name(dataset, dtype) for dataset in datasets}
            if selected := [result for result in results if result.case.name in names]:
                yield from summarize_speedups(f"{dtype}, {label}", selected, 2, SKLEARN, INTELEX)


def build_svm_case(
    name: str,
    create_inputs: Callable[[], SVMWorkload],
    implementations: dict[str, Implementation],
    targets: Sequence[Target] = (),
    device: Device = "cpu",
) -> Case:
    """Return a case whose error is the KKT gap of the fitted model."""
    return Case(
        name=name,
        device=device,
        create_inputs=create_inputs,
        implementations=implementations,
        compute_error=SVMWorkload.compute_kkt_gap,
        tolerance=svm.KKT_TOLERANCE,
        targets=targets,
    )


def _format_case_name(dataset: str, dtype: str) -> str:
    return f"fit and predict, {dataset}, {dtype}"


def _build_fit_and_predict_case(dataset: str, dtype: str, row_count: int | None) -> Case:
    is_slow = dataset in _SLOW_LIBSVM_DATASETS and not row_count
    baselines = [INTELEX] if is_slow else [SKLEARN, INTELEX]
    min_speedup = 2 if dataset == "california_housing" else 1
    label = f"{row_count} {dataset} points" if dataset == "synthetic" else dataset
    case = build_svm_case(
        _format_case_name(label, dtype),
        partial(SVMWorkload.from_dataset, dataset, dtype, row_count),
        {
            name: partial(svm.prepare_fit_and_predict, module=_MODULES[name])
            for name in [JAXKERN, *baselines]
        },
        [create_speedup_target("fastest baseline", min_speedup, *baselines)],
    )
    procedure = Procedure(measures_cached_call=True, single_run_seconds=5)
    return dataclasses.replace(case, procedure=procedure)


def _build_first_fit_case(dataset: str, row_count: int | None) -> Case:
    create_inputs = partial(SVMWorkload.from_dataset, dataset, "float32", row_count, cache_size=200)

    def compute_memory_fraction(measurements: Mapping[str, Measurement]) -> float:
        max_bytes = (200 + _OVERHEAD_MEGABYTES) * 2**20 + 3 * create_inputs().x.nbytes
        return measurements[JAXKERN].peak_bytes / max_bytes

    memory_label = f"peak / (cache + {_OVERHEAD_MEGABYTES} MB + 3 x)"
    return build_svm_case(
        f"first fit, {dataset}, 200 MB cache",
        create_inputs,
        {JAXKERN: partial(svm.prepare_fit, module="jaxkern")},
        [create_compile_target(2), Target(memory_label, compute_memory_fraction, 1, "<=")],
    )


def _build_search_case(row_count: int | None) -> Case:
    prepare_intelex = partial(svm.prepare_search, module=_MODULES["intelex"])
    return build_svm_case(
        "search, a9a, 5 folds x 5 C x 3 gamma",
        partial(SVMWorkload.from_dataset, "a9a", "float32", row_count),
        {
            JAXKERN: partial(svm.prepare_search, module="jaxkern"),
            "intelex": prepare_intelex,
            "intelex, processes": partial(prepare_intelex, n_jobs=-1),
        },
        [create_speedup_target("intelex", 4)],
    )


def _build_projected_gradient_case(row_count: int | None) -> Case:
    return build_svm_case(
        "projected gradient, ijcnn1",
        partial(SVMWorkload.from_dataset, "ijcnn1", "float32", row_count),
        {JAXKERN: partial(svm.prepare_fit, module="jaxkern", method="projected_gradient")},
    )
