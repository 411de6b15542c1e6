"""Kernel PCA, kernel ridge and the discriminants on the CPU."""

from collections.abc import Iterator, Sequence
from functools import partial

from bench.cases import (
    JAXKERN,
    Case,
    Device,
    Implementation,
    Target,
    create_memory_target,
    create_score_target,
    create_speedup_target,
)
from bench.datasets import Split
from bench.report import CaseResult, summarize_growth
from bench.workloads import faces, spectral
from bench.workloads.spectral import RidgeWorkload, prepare_pca, prepare_ridge

_MEMORY_TARGET = create_memory_target(2000)
_LANDMARK_CASE_PREFIX = "landmark ridge"
# The relative error of an eigenvalue is about the square of this residual.
_PCA_TOLERANCE = 0.03


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    divisor = 10 if quick else 1
    baselines = {
        f"scikit-learn, {solver}": partial(
            prepare_pca, module="sklearn.decomposition", eigen_solver=solver
        )
        for solver in ("arpack", "randomized")
    }
    speedup_target = create_speedup_target("scikit-learn", 3)
    return [
        build_pca_case(15_000 // divisor, "cpu", baselines, speedup_target),
        # Some builds of OpenBLAS crash in scikit-learn's solve at the larger size.
        *(_build_exact_ridge_case(row_count // divisor) for row_count in (14_000, 16_000)),
        *(_build_landmark_ridge_case(row_count // divisor) for row_count in (250_000, 1_000_000)),
        *(_build_face_case(name, divisor) for name in faces.MODELS),
        build_pca_case(60_000 // divisor, "cpu", {}, _MEMORY_TARGET),
    ]


def summarize_results(results: Sequence[CaseResult]) -> Iterator[str]:
    """Yield whether the time of the landmark fit is linear in the row count."""
    return summarize_growth(results, _LANDMARK_CASE_PREFIX)


def build_pca_case(
    image_count: int, device: Device, baselines: dict[str, Implementation], target: Target
) -> Case:
    """Return a case of exact kernel PCA on Fashion-MNIST."""
    return Case(
        name=f"KernelPCA, {image_count} Fashion-MNIST images",
        device=device,
        create_inputs=partial(spectral.load_images, image_count),
        implementations={JAXKERN: partial(prepare_pca, module="jaxkern")} | baselines,
        compute_error=spectral.compute_pca_error,
        tolerance=_PCA_TOLERANCE,
        targets=[target],
    )


def _build_exact_ridge_case(row_count: int) -> Case:
    return Case(
        name=f"KernelRidge, {row_count} houses, float64",
        device="cpu",
        create_inputs=partial(RidgeWorkload.load_housing, row_count),
        implementations={
            JAXKERN: partial(prepare_ridge, module="jaxkern"),
            "scikit-learn": partial(prepare_ridge, module="sklearn.kernel_ridge"),
        },
        compute_error=RidgeWorkload.compute_solver_error,
        tolerance=1e-4,
        targets=[create_speedup_target("scikit-learn", 3)],
    )


def _build_landmark_ridge_case(row_count: int) -> Case:
    return Case(
        name=f"{_LANDMARK_CASE_PREFIX}, {row_count} rows, 2000 landmarks",
        device="cpu",
        create_inputs=partial(RidgeWorkload.generate_synthetic, row_count),
        implementations={
            JAXKERN: partial(prepare_ridge, module="jaxkern", n_landmarks=2000, random_state=0)
        },
        compute_error=RidgeWorkload.compute_test_error,
        tolerance=0.1,
        targets=[_MEMORY_TARGET],
    )


def _build_face_case(model_name: str, step: int) -> Case:
    return Case(
        name=f"CBCL faces, {model_name}",
        device="cpu",
        create_inputs=partial(faces.load_faces, step),
        implementations={JAXKERN: lambda data: partial(faces.search_model, model_name, data)},
        compute_error=Split.compute_auc_error,
        tolerance=0.5,
        targets=[create_score_target("test ROC AUC", 0.905)],
    )
