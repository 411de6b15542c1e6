"""Distance transforms, chamfer distances and pedestrian classification on the CPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

import jaxkern as jk
from bench.cases import (
    JAXKERN,
    Case,
    Device,
    Implementation,
    Target,
    create_score_target,
    create_speedup_target,
)
from bench.datasets import Split
from bench.workloads import distances, pedestrians

_BASELINES = {
    "OpenCV": distances.prepare_opencv,
    "SciPy": distances.prepare_scipy,
    "edt": distances.prepare_edt,
}


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    divisor = 8 if quick else 1
    image_count, size = 2000 // divisor, 2048 // divisor
    return [
        build_transform_case(
            f"{image_count} edge maps of 128 x 64",
            "cpu",
            partial(distances.load_edge_maps, image_count),
            _BASELINES,
            create_speedup_target("fastest baseline", 2, *_BASELINES),
        ),
        *(
            build_transform_case(
                f"{size} x {size}, density {density:g}",
                "cpu",
                partial(distances.generate_masks, 1, (size, size), density),
                _BASELINES,
                create_speedup_target("SciPy", 2),
            )
            for density in (0.1, 1e-6)
        ),
        _build_all_pairs_case(3332 // divisor),
        _build_pedestrian_case("plain", min_auc=0.945, step=divisor),
        _build_pedestrian_case("oriented", min_auc=0.985, step=divisor),
    ]


def build_transform_case(
    label: str,
    device: Device,
    create_masks: Callable[[], np.ndarray],
    baselines: dict[str, Implementation],
    target: Target,
) -> Case:
    """Return a case of the exact Euclidean distance transform."""
    return Case(
        name=f"transform, {label}",
        device=device,
        create_inputs=create_masks,
        implementations={JAXKERN: distances.prepare_jaxkern} | baselines,
        compute_error=distances.compute_transform_error,
        tolerance=1e-6,
        targets=[target],
    )


def _build_all_pairs_case(image_count: int) -> Case:
    return Case(
        name=f"all pairs of {image_count} crops",
        device="cpu",
        create_inputs=partial(distances.load_edge_maps, image_count),
        implementations={JAXKERN: lambda masks: partial(jk.vision.chamfer_distance, masks)},
        compute_error=distances.compute_chamfer_error,
        tolerance=2e-5,
        targets=[create_speedup_target("NumPy matmul", 0.55)],
        calibrations={"NumPy matmul": distances.prepare_matmul},
    )


def _build_pedestrian_case(grid: str, min_auc: float, step: int) -> Case:
    return Case(
        name=f"pedestrians, {grid}",
        device="cpu",
        create_inputs=partial(pedestrians.load_pedestrians, step),
        implementations={JAXKERN: lambda data: partial(pedestrians.search_pipeline, grid, data)},
        compute_error=Split.compute_auc_error,
        tolerance=0.5,
        targets=[create_score_target("test ROC AUC", min_auc)],
    )
