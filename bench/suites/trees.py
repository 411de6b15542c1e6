"""Random forests on the CPU, at unlimited depth and at depth 12."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

from bench.cases import (
    JAXKERN,
    Case,
    Device,
    Target,
    create_compile_target,
    create_score_difference_target,
    create_speedup_target,
)
from bench.datasets import REGRESSION_DATASETS
from bench.report import CaseResult, summarize_speedups
from bench.workloads import trees

DEPTHS = None, 12
_MODULES = {JAXKERN: "jaxkern", "scikit-learn": "sklearn.ensemble", "intelex": "sklearnex.ensemble"}
_SMALL_DATASETS = "vehicle", "dna", "spam", "usps", "letter", "a9a", "hiv_fingerprints"
_SMALL_DATASETS += REGRESSION_DATASETS
_LARGE_DATASETS = "ijcnn1", "shuttle", "fashion_mnist", trees.SYNTHETIC
_SCORE_TARGET = create_score_difference_target("scikit-learn", 0.005)


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    parity_target = create_speedup_target("scikit-learn", 1)
    fit_cases, predict_cases = [], []
    for dataset in (*_SMALL_DATASETS, *_LARGE_DATASETS):
        targets = [_SCORE_TARGET, create_compile_target(3)]
        targets += [parity_target] if dataset in _SMALL_DATASETS else []
        fit_cases += [build_forest_case("fit", dataset, depth, quick, targets) for depth in DEPTHS]
        # scikit-learn would take many minutes to fit the synthetic data set again.
        if dataset != trees.SYNTHETIC:
            predict_cases += [
                build_forest_case("predict", dataset, depth, quick, [parity_target])
                for depth in DEPTHS
            ]
    return fit_cases + predict_cases


def summarize_results(results: Sequence[CaseResult]) -> Iterator[str]:
    """Yield the geometric mean speedups over each baseline, for all fits and the large ones."""
    large_prefixes = tuple(f"fit, {dataset}" for dataset in _LARGE_DATASETS)
    for label, prefixes in [("all fits", "fit"), ("large fits", large_prefixes)]:
        selected = [result for result in results if result.case.name.startswith(prefixes)]
        for baseline, min_speedup in [("scikit-learn", 3), ("intelex", 1)]:
            yield from summarize_speedups(label, selected, min_speedup, baseline)


def build_forest_case(
    operation: Literal["fit", "predict"],
    dataset: str,
    depth: int | None,
    quick: bool,
    targets: list[Target],
    device: Device = "cpu",
) -> Case:
    """Return a case with 100 trees, or with 10 trees and a tenth of the rows if `quick`."""
    prepare_call = trees.prepare_fit if operation == "fit" else trees.prepare_predict
    parameters = {"n_estimators": 10 if quick else 100, "max_depth": depth}
    return Case(
        name=f"{operation}, {dataset}, depth {depth or 'full'}",
        device=device,
        create_inputs=partial(trees.load_dataset, dataset, 10 if quick else 1),
        implementations={
            name: partial(prepare_call, module=module, **parameters)
            for name, module in _MODULES.items()
        },
        compute_error=trees.compute_test_error,
        # Trees fit the smooth function of kin40k poorly.
        tolerance=0.7 if dataset == "kin40k" else 0.5,
        targets=targets,
    )
