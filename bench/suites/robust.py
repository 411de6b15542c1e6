"""Robust curve fitting and derivative kernels on the CPU."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from bench.cases import (
    JAXKERN,
    Case,
    Measurement,
    Target,
    create_memory_target,
    create_speedup_target,
)
from bench.report import CaseResult, summarize_growth
from bench.workloads import conics, robust
from bench.workloads.conics import Trials
from bench.workloads.robust import OUTLIER_FRACTIONS

# Median errors of a float64 reference implementation at each of `OUTLIER_FRACTIONS`: on parabolas,
# then on half ellipses.
_EXPECTED_ERRORS = {
    "rs+kpca": [0.023, 0.027, 0.043, 0.209],
    "rs": [0.018, 0.021, 0.030, 0.080, 0.46, 0.44, 0.61, 1.38],
    "rs+m": [0.018, 0.020, 0.026, 0.091, 0.47, 0.45, 0.57, 1.24],
    "rs+mj": [0.017, 0.019, 0.022, 0.049, 0.47, 0.42, 0.54, 1.20],
    "rs+lav": [0.017, 0.018, 0.021, 0.036],
    "rs*": [0.016, 0.018, 0.022, 0.032, 0.27, 0.34, 0.54, 1.15],
}
_LARGE_CASE_PREFIX = "one conic"
_FIRST_ORDER_BASELINE = "scikit-image, first-order distances"


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    divisor = 10 if quick else 1
    return [
        *(
            _build_accuracy_case(method, dtype, 200 // divisor)
            for method in _EXPECTED_ERRORS
            for dtype in (np.float32, np.float64)
        ),
        _build_batch_case(1000 // divisor),
        *(_build_large_case(point_count // divisor) for point_count in (250_000, 1_000_000)),
        *(_build_jacobian_case(4000 // divisor, is_product) for is_product in (False, True)),
    ]


def summarize_results(results: Sequence[CaseResult]) -> Iterator[str]:
    """Yield whether the fit time is linear in the point count."""
    return summarize_growth(results, _LARGE_CASE_PREFIX)


def _build_accuracy_case(method: str, dtype: type, trial_count: int) -> Case:
    expected = _EXPECTED_ERRORS[method]
    curve_count = len(expected) // len(OUTLIER_FRACTIONS)
    generators = [conics.generate_parabolas, conics.generate_half_ellipses][:curve_count]

    def generate_batches() -> list[Trials]:
        return [
            generator(trial_count, outlier_fraction)
            for generator in generators
            for outlier_fraction in OUTLIER_FRACTIONS
        ]

    def compute_error_ratio(batches: Sequence[Trials], coefficients: Sequence[np.ndarray]) -> float:
        return (robust.compute_median_errors(batches, coefficients) / expected).max()

    return Case(
        name=f"{method}, {dtype.__name__}, {trial_count} trials of each shape and outlier fraction",
        device="cpu",
        create_inputs=generate_batches,
        implementations={JAXKERN: partial(robust.prepare_batched_fits, method=method, dtype=dtype)},
        compute_error=compute_error_ratio,
        tolerance=3,
        targets=[_create_error_target("max of median / expected", 1.5)],
    )


def _build_batch_case(trial_count: int) -> Case:
    # The baselines fit one point set at a time and would take minutes, so they fit a subset.
    fit_counts = {
        "scikit-image": max(trial_count // 125, 2),
        _FIRST_ORDER_BASELINE: trial_count // 5,
    }

    def compute_speedup(name: str, measurements: Mapping[str, Measurement]) -> float:
        seconds_per_fit = measurements[JAXKERN].warm / trial_count
        return measurements[name].warm / fit_counts[name] / seconds_per_fit

    implementations = {
        JAXKERN: partial(robust.prepare_batched_fits, method="rs*", dtype=np.float32)
    }
    targets = [_create_error_target("median px", 0.6)]
    for name, fit_count in fit_counts.items():
        implementations[name] = partial(
            robust.prepare_skimage_fits,
            fit_count=fit_count,
            use_first_order_distance=name == _FIRST_ORDER_BASELINE,
        )
        label = f"fits per second / {name} on {fit_count}"
        targets.append(Target(label, partial(compute_speedup, name), 20))
    return Case(
        name=f"{trial_count} half ellipses with 50% outliers",
        device="cpu",
        create_inputs=partial(_generate_ellipses, trial_count),
        implementations=implementations,
        compute_error=_compute_median_error,
        tolerance=3,
        targets=targets,
    )


def _build_large_case(point_count: int) -> Case:
    return Case(
        name=f"{_LARGE_CASE_PREFIX}, {point_count} points, float64",
        device="cpu",
        create_inputs=partial(_generate_ellipses, 1, point_count),
        implementations={JAXKERN: robust.prepare_single_fit},
        compute_error=_compute_median_error,
        tolerance=0.3,
        targets=[create_memory_target(1000)],
    )


def _build_jacobian_case(row_count: int, is_product: bool) -> Case:
    return Case(
        name=f"Jacobian {'product' if is_product else 'Gram'}, {row_count} x {row_count} x 32",
        device="cpu",
        create_inputs=partial(robust.generate_point_sets, row_count, 32),
        implementations={
            JAXKERN: partial(robust.prepare_jacobians, is_product=is_product),
            "nested vmap": partial(robust.prepare_nested_jacobians, is_product=is_product),
        },
        compute_error=robust.compute_jacobian_error,
        tolerance=2e-5,
        targets=[create_speedup_target("nested vmap", 5 if is_product else 1)],
    )


def _create_error_target(label: str, max_error: float) -> Target:
    return Target(label, lambda measurements: measurements[JAXKERN].error, max_error, "<=")


def _generate_ellipses(trial_count: int, point_count: int = conics.POINT_COUNT) -> list[Trials]:
    return [conics.generate_half_ellipses(trial_count, 0.5, point_count)]


def _compute_median_error(batches: Sequence[Trials], coefficients: Sequence[np.ndarray]) -> float:
    return robust.compute_median_errors(batches, coefficients)[0]
