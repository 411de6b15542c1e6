"""Kernel PCA and kernel ridge on a GPU. The targets are for an H100."""

from functools import partial

from bench.cases import JAXKERN, Case, create_speedup_target, create_time_target
from bench.suites.spectral import build_pca_case
from bench.workloads.spectral import RidgeWorkload, prepare_gpytorch_ridge, prepare_ridge


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    divisor = 10 if quick else 1
    row_count = 200_000 // divisor
    return [
        build_pca_case(60_000 // divisor, "gpu", {}, create_time_target(2)),
        Case(
            name=f"exact ridge, {row_count} rows",
            device="gpu",
            create_inputs=partial(RidgeWorkload.generate_synthetic, row_count),
            implementations={
                JAXKERN: partial(prepare_ridge, module="jaxkern"),
                "GPyTorch": prepare_gpytorch_ridge,
            },
            compute_error=RidgeWorkload.compute_test_error,
            tolerance=0.1,
            targets=[create_speedup_target("GPyTorch", 1)],
        ),
    ]
