"""The first call of a new process, with an empty and a filled cache, and small problems.

The name of a case starts with its part: "digits", "10000 rows", "in turn", "other",
"grid search", "200 rows", "large" or "GPU". The targets are for two CPU cores, and for an H100.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import jax
import numpy as np

from bench import datasets, report
from bench.baselines.cpu import prepare_sklearn_dense
from bench.cases import (
    INTELEX,
    JAXKERN,
    SKLEARN,
    Case,
    Measurement,
    Procedure,
    Target,
    TimedCall,
    create_score_difference_target,
    create_speedup_target,
    create_time_target,
    format_target,
    get_fastest_seconds,
)
from bench.report import CaseResult
from bench.workloads import conics, estimators, gram, robust, svm
from bench.workloads.estimators import EstimatorWorkload
from bench.workloads.gram import GramWorkload

_IN_TURN_DATASETS = "dna", "spam", "vehicle", "concrete", "parkinsons", "pol", "elevators"
_IN_TURN_DATASETS += ("hiv_fingerprints",)
_OTHER_DATASETS = "heart_scale", "inria_person_crops", "cbcl_faces", "california_housing", "kin40k"
# LIBSVM takes from 17 s to minutes on these, and intelex less than half of that.
_SLOW_LIBSVM_DATASETS = "pol", "elevators", "hiv_fingerprints", "california_housing", "kin40k"
# The warm seconds of version 0.4.0 in float32, on two cores of an AMD EPYC.
_LARGE_DATASET_SECONDS = {
    "a9a": 1.0,
    "ijcnn1": 0.58,
    "letter": 0.7,
    "usps": 0.19,
    "shuttle": 0.41,
    "fashion_mnist": 8.44,
}
_MAIN_ESTIMATORS = "SVC", "KernelPCA", "KernelRidge"
_GRID = {"C": [1, 10, 100], "gamma": [0.02, 0.1, 0.5]}
_QUICK_ROWS = 500

_SHARED_PROCESS = Procedure(repeats=2, single_run_seconds=1)
_IN_TURN = _SHARED_PROCESS._replace(measures_cached_call=True)
_NEW_PROCESS = _IN_TURN._replace(isolates_jaxkern=True)


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    row_count, max_rows = (_QUICK_ROWS, _QUICK_ROWS) if quick else (10_000, None)
    generate = partial(EstimatorWorkload.generate_synthetic, row_count=row_count, dtype=np.float32)
    return [
        *(
            _build_first_call_case("digits", name, partial(EstimatorWorkload.load_digits, name))
            for name in estimators.ESTIMATORS
        ),
        *(
            _build_first_call_case(f"{row_count} rows", name, partial(generate, name))
            for name in _MAIN_ESTIMATORS
        ),
        _build_gram_case(row_count),
        _build_conic_case(row_count),
        *(_build_svm_case("in turn", name, max_rows, _IN_TURN) for name in _IN_TURN_DATASETS),
        *(_build_svm_case("other", name, max_rows, _NEW_PROCESS) for name in _OTHER_DATASETS),
        _build_search_case(),
        *map(_build_small_case, estimators.KERNEL_ESTIMATORS),
        *(_build_large_case(dataset, max_rows) for dataset in _LARGE_DATASET_SECONDS),
        *(_build_gpu_case(name, row_count, partial(generate, name)) for name in _MAIN_ESTIMATORS),
    ]


def summarize_results(results: Sequence[CaseResult]) -> Iterator[str]:
    """Yield the total time of the data sets that are fitted in turn, and the mean speedups."""
    in_turn = [result for result in results if result.case.procedure.group == "in turn"]
    if rows := report.get_comparable_measurements(in_turn, SKLEARN, INTELEX):
        total = sum(row[JAXKERN].cold for row in rows)
        # The best choice of a library for each set is a stricter bound than either library's total.
        bound = sum(get_fastest_seconds(row, (SKLEARN, INTELEX), "cold") for row in rows)
        label = f"in turn, {len(rows)} sets, total first s against the fastest baselines'"
        yield format_target(label, total, round(bound, 2), "<=")
    for part in ("in turn", "other"):
        if selected := [result for result in results if result.case.procedure.group == part]:
            yield from report.summarize_speedups(part, selected, 2, SKLEARN, INTELEX)


def _build_estimator_case(
    part: str,
    label: str,
    estimator_name: str,
    create_inputs: Callable[[], EstimatorWorkload],
    targets: Sequence[Target],
    procedure: Procedure,
    omitted: Sequence[str] = (),
) -> Case:
    """Return a case with every library that has the estimator, except the `omitted` ones."""
    available = estimators.build_implementations(estimator_name)
    implementations = {name: available[name] for name in available if name not in omitted}
    baselines = [name for name in implementations if name != JAXKERN]
    # The libraries draw different random trees, so their scores differ on a small test set.
    max_difference = 0.02 if estimator_name.endswith(("Classifier", "Regressor")) else 0.005
    score_targets = [create_score_difference_target(name, max_difference) for name in baselines[:1]]
    return Case(
        name=f"{part}, {label}",
        device="cpu",
        create_inputs=create_inputs,
        implementations=implementations,
        compute_error=EstimatorWorkload.compute_error,
        tolerance=estimators.get_tolerance(estimator_name),
        targets=[*targets, *score_targets],
        procedure=procedure._replace(group=part),
    )


def _build_first_call_case(
    part: str, name: str, create_inputs: Callable[[], EstimatorWorkload]
) -> Case:
    targets = _create_first_call_targets(1.5, 0.3)
    case = _build_estimator_case(part, name, name, create_inputs, targets, _NEW_PROCESS)
    return dataclasses.replace(case, create_similar_inputs=lambda: create_inputs().crop_data())


def _build_gram_case(row_count: int) -> Case:
    return Case(
        name=f"{row_count} rows, gram",
        device="cpu",
        create_inputs=partial(GramWorkload.generate_normal, row_count, None, 32),
        create_similar_inputs=partial(GramWorkload.generate_normal, row_count - 3, None, 31),
        implementations={
            JAXKERN: gram.prepare_jaxkern,
            SKLEARN: prepare_sklearn_dense,
            f"{SKLEARN}, threads": partial(prepare_sklearn_dense, n_jobs=-1),
        },
        compute_error=GramWorkload.compute_error,
        tolerance=2e-5,
        targets=_create_first_call_targets(1.5, 0.3),
        procedure=_NEW_PROCESS._replace(group=f"{row_count} rows"),
    )


def _build_conic_case(row_count: int) -> Case:
    return Case(
        name=f"{row_count} rows, JacobianKernelPCA",
        device="cpu",
        create_inputs=lambda: [conics.generate_half_ellipses(1, 0.5, row_count)],
        create_similar_inputs=lambda: [conics.generate_half_ellipses(1, 0.5, row_count - 3)],
        implementations={JAXKERN: robust.prepare_single_fit},
        compute_error=lambda batches, result: robust.compute_median_errors(batches, result)[0],
        tolerance=1,
        targets=_create_first_call_targets(1.5, 0.3),
        procedure=_NEW_PROCESS,
    )


def _build_svm_case(part: str, dataset: str, max_rows: int | None, procedure: Procedure) -> Case:
    dtype = "float32" if dataset == "hiv_fingerprints" else "float64"
    return _build_estimator_case(
        part,
        dataset,
        svm.get_estimator_name(dataset),
        partial(_load_svm_workload, dataset, dtype, max_rows),
        [create_speedup_target("fastest baseline", 1, SKLEARN, INTELEX)],
        procedure,
        omitted=[SKLEARN] if dataset in _SLOW_LIBSVM_DATASETS and not max_rows else [],
    )


def _build_search_case() -> Case:
    def create_target(label: str, *names: str) -> Target:
        def compute_speedup(measurements: Mapping[str, Measurement]) -> float | None:
            seconds = min(measurements[name].cold for name in names)
            cached = measurements[JAXKERN].cached
            return cached and seconds / cached

        return Target(f"cached speed / {label}", compute_speedup, 2)

    prepare = partial(estimators.prepare_grid_search, grid=_GRID)
    parallel_name = f"{SKLEARN}, processes"
    return Case(
        name="grid search, SVC on digits, 5 folds x 3 C x 3 gamma",
        device="cpu",
        create_inputs=partial(EstimatorWorkload.load_digits, "SVC"),
        implementations={
            **{name: partial(prepare, library=name) for name in (JAXKERN, SKLEARN, INTELEX)},
            parallel_name: partial(prepare, library=SKLEARN, n_jobs=-1),
        },
        compute_error=EstimatorWorkload.compute_error,
        tolerance=0.05,
        targets=[
            create_target(SKLEARN, SKLEARN),
            create_target(parallel_name, parallel_name),
            create_score_difference_target(SKLEARN, 0.005),
        ],
        procedure=_NEW_PROCESS._replace(repeats=1),
    )


def _build_small_case(name: str) -> Case:
    def compute_time_ratio(measurements: Mapping[str, Measurement]) -> float:
        return measurements[JAXKERN].warm / measurements[SKLEARN].warm

    has_baseline = SKLEARN in estimators.build_implementations(name)
    target = Target(f"time / {SKLEARN}", compute_time_ratio, 1.5, "<=")
    create_inputs = partial(EstimatorWorkload.generate_synthetic, name, 200, np.float64)
    targets = [target if has_baseline else create_time_target(0.02)]
    return _build_estimator_case("200 rows", name, name, create_inputs, targets, _SHARED_PROCESS)


def _build_large_case(dataset: str, max_rows: int | None) -> Case:
    return _build_estimator_case(
        "large",
        dataset,
        "SVC",
        partial(_load_svm_workload, dataset, "float32", max_rows),
        [create_time_target(_LARGE_DATASET_SECONDS[dataset])],
        _SHARED_PROCESS._replace(repeats=1),
        omitted=[SKLEARN, INTELEX],  # The svm suite compares with them.
    )


def _build_gpu_case(
    name: str, row_count: int, create_inputs: Callable[[], EstimatorWorkload]
) -> Case:
    def prepare_call(workload: EstimatorWorkload) -> TimedCall:
        # Creating the CUDA context is a cost of any GPU program, like the imports.
        jax.device_put(np.zeros(1)).block_until_ready()
        return estimators.prepare_fit_and_apply(workload)

    return dataclasses.replace(
        _build_first_call_case("GPU", name, create_inputs),
        name=f"GPU, {name}, {row_count} points",
        device="gpu",
        implementations={JAXKERN: prepare_call},
        targets=_create_first_call_targets(5, 1),
    )


def _create_first_call_targets(max_cold_seconds: float, max_cached_seconds: float) -> list[Target]:
    def subtract_warm(field: str, measurements: Mapping[str, Measurement]) -> float | None:
        seconds = getattr(measurements[JAXKERN], field)
        return seconds and seconds - measurements[JAXKERN].warm

    def count_programs(measurements: Mapping[str, Measurement]) -> int | None:
        return measurements[JAXKERN].similar_program_count

    return [
        Target("first - warm s", partial(subtract_warm, "cold"), max_cold_seconds, "<="),
        Target("cached - warm s", partial(subtract_warm, "cached"), max_cached_seconds, "<="),
        Target("programs for a similar shape", count_programs, 0, "<="),
    ]


def _load_svm_workload(dataset: str, dtype: str, max_rows: int | None) -> EstimatorWorkload:
    data = datasets.load_split(dataset).subsample_rows(max_rows).cast_points(dtype)
    return EstimatorWorkload(svm.get_estimator_name(dataset), svm.get_parameters(dataset), data)
