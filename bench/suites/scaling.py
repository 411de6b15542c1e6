"""Workloads of increasing size on the CPU and on a GPU, compared with the hardware's roofline."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from bench.baselines import roofline
from bench.cases import JAXKERN, ROOFLINE, Case, Device, TimedCall
from bench.workloads import distances, gram
from bench.workloads.estimators import EstimatorWorkload, get_tolerance, prepare_fit_and_apply
from bench.workloads.gram import GramWorkload

_PRODUCT_FEATURES = 256
_ESTIMATOR_SIZES = [500, 2000, 8000, 32000]


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    series = {
        "dense RBF, d=3": (_build_dense_case, [256, 1024, 4096, 16384]),
        f"K @ v, d={_PRODUCT_FEATURES}": (_build_product_case, [512, 2048, 8192, 32768]),
        "SVC": (partial(_build_estimator_case, "SVC"), _ESTIMATOR_SIZES),
        "KernelRidge": (partial(_build_estimator_case, "KernelRidge"), _ESTIMATOR_SIZES),
        "KernelPCA": (partial(_build_estimator_case, "KernelPCA"), _ESTIMATOR_SIZES),
        "random forest": (
            partial(_build_estimator_case, "RandomForestClassifier"),
            [500, 8000, 128000],
        ),
        "distance transforms of 128 x 64": (_build_transform_case, [16, 256, 4096]),
    }
    return [
        dataclasses.replace(build_case(f"{label}, n={n}, {device}", device, n), series=(label, n))
        for label, (build_case, sizes) in series.items()
        for n in (sizes[:2] if quick else sizes)
        for device in ("cpu", "gpu")
    ]


def _build_dense_case(name: str, device: Device, n: int) -> Case:
    create_inputs = partial(GramWorkload.generate_normal, n, n, 3)
    return _build_gram_case(name, device, create_inputs, partial(roofline.prepare_write, n * n))


def _build_product_case(name: str, device: Device, n: int) -> Case:
    create_inputs = partial(GramWorkload.generate_normal, n, n, _PRODUCT_FEATURES, vector_count=1)
    prepare_roofline = partial(roofline.prepare_matmul, n * n * _PRODUCT_FEATURES)
    return _build_gram_case(name, device, create_inputs, prepare_roofline)


def _build_gram_case(
    name: str,
    device: Device,
    create_inputs: Callable[[], GramWorkload],
    prepare_roofline: Callable[[], TimedCall],
) -> Case:
    return Case(
        name=name,
        device=device,
        create_inputs=create_inputs,
        implementations={JAXKERN: gram.prepare_jaxkern},
        compute_error=GramWorkload.compute_error,
        tolerance=2e-5,
        calibrations={ROOFLINE: lambda _: prepare_roofline()},
    )


def _build_estimator_case(estimator_name: str, name: str, device: Device, n: int) -> Case:
    return Case(
        name=name,
        device=device,
        create_inputs=partial(EstimatorWorkload.generate_synthetic, estimator_name, n, np.float32),
        implementations={JAXKERN: prepare_fit_and_apply},
        compute_error=EstimatorWorkload.compute_error,
        tolerance=get_tolerance(estimator_name),
    )


def _build_transform_case(name: str, device: Device, n: int) -> Case:
    return Case(
        name=name,
        device=device,
        create_inputs=partial(distances.generate_masks, n, (128, 64), 0.075),
        implementations={JAXKERN: distances.prepare_jaxkern},
        compute_error=distances.compute_transform_error,
        tolerance=1e-6,
    )
