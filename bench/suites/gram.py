"""Gram matrices and products on the CPU."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

import jaxkern as jk
from bench import datasets
from bench.baselines import cpu
from bench.cases import (
    JAXKERN,
    Case,
    Implementation,
    Target,
    TimedCall,
    create_memory_target,
    create_speedup_target,
)
from bench.workloads.gram import KERNELS, GramWorkload, prepare_jaxkern

_FEATURE_COUNTS = (3, 32, 128, 784)
# These kernels are a single matrix product in every library, so the target is near parity.
_MATMUL_KERNELS, _MATMUL_SPEEDUP = ("linear", "cosine"), 0.9
_DENSE_BASELINES = {
    "scikit-learn": cpu.prepare_sklearn_dense,
    "scikit-learn, threads": partial(cpu.prepare_sklearn_dense, n_jobs=-1),
}
_PRODUCT_BASELINES = {
    "scikit-learn": cpu.prepare_sklearn_product,
    "scikit-learn, threads": partial(cpu.prepare_sklearn_product, threaded=True),
}


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    n, medium, large = (512, 256, 4000) if quick else (16384, 8192, 200_000)
    cases = [_build_dense_case(f"RBF {n} x {n}", 2.5, n, n, d) for d in _FEATURE_COUNTS]
    cases += [_build_dense_case(f"RBF {n}, y is x", 1, n, None, d) for d in (32, 784)]
    cases += [_build_product_case(n, d, count) for count in (1, 16) for d in _FEATURE_COUNTS]
    for name, gamma in [("letter", 4.0), ("california_housing", 0.3)]:
        create_inputs = partial(_load_workload, name, gamma, n if quick else None)
        targets = [create_speedup_target("scikit-learn", 3)]
        cases.append(_build_case(f"K @ v, {name}", create_inputs, _PRODUCT_BASELINES, targets))
    for kernel in [name for name in KERNELS if name != "rbf"]:
        label = f"{kernel} {medium} x {medium}"
        min_speedup = _MATMUL_SPEEDUP if kernel in _MATMUL_KERNELS else 1
        for d in [1] if kernel == "periodic" else [32, 784] if kernel in _MATMUL_KERNELS else [32]:
            cases.append(_build_dense_case(label, min_speedup, medium, medium, d, kernel))
    for d in (3, 32, 784):
        label = f"RBF float64 {medium} x {medium}"
        cases.append(_build_dense_case(label, 1, medium, medium, d, dtype=np.float64))
        cases.append(_build_dense_case("RBF 1000 x 1000", 1, 1000, 1000, d))
        cases.append(_build_dense_case(f"RBF 200 x {large}", 1, 200, large, d))
    for d in (3, 32):
        create_inputs = partial(GramWorkload.generate_normal, large, large, d, vector_count=1)
        targets = [create_memory_target(400)]
        product_case = _build_case(f"K @ v, n={large}, d={d}", create_inputs, {}, targets)
        gradient_case = dataclasses.replace(
            product_case,
            name=f"grad of {product_case.name}",
            implementations={JAXKERN: _prepare_gradient},
            compute_error=_compute_gradient_error,
        )
        cases += [product_case, gradient_case]
    return cases


def _build_case(
    name: str,
    create_inputs: Callable[[], GramWorkload],
    baselines: dict[str, Implementation],
    targets: Sequence[Target],
) -> Case:
    return Case(
        name=name,
        device="cpu",
        create_inputs=create_inputs,
        implementations={JAXKERN: prepare_jaxkern, **baselines},
        compute_error=GramWorkload.compute_error,
        tolerance=1e-11 if "float64" in name else 2e-5,
        targets=targets,
    )


def _build_dense_case(
    label: str,
    min_speedup: float,
    n: int,
    m: int | None,
    d: int,
    kernel: str = "rbf",
    dtype: type = np.float32,
) -> Case:
    name = f"dense {label}, d={d}"
    create_inputs = partial(GramWorkload.generate_normal, n, m, d, kernel=kernel, dtype=dtype)
    if kernel == "intersection":  # scikit-learn does not have this kernel.
        return _build_case(name, create_inputs, {}, [])
    targets = [create_speedup_target("scikit-learn", min_speedup)]
    return _build_case(name, create_inputs, _DENSE_BASELINES, targets)


def _build_product_case(n: int, d: int, vector_count: int) -> Case:
    case = _build_case(
        f"K @ {'V' if vector_count > 1 else 'v'}, RBF {n} x {n}, d={d}",
        partial(GramWorkload.generate_normal, n, n, d, vector_count),
        {**_PRODUCT_BASELINES, "KeOps": cpu.prepare_keops},
        [create_speedup_target("fastest baseline", 3, "scikit-learn", "KeOps")],
    )
    if d < max(_FEATURE_COUNTS):
        return case
    return dataclasses.replace(
        case,
        targets=[*case.targets, create_speedup_target("NumPy matmul", 0.8)],
        calibrations={"NumPy matmul": cpu.prepare_numpy_matmul},
    )


def _load_workload(name: str, gamma: float, row_count: int | None) -> GramWorkload:
    x = datasets.load_points(name)[:row_count]
    # y is a permutation of x, so that no implementation can exploit symmetry.
    return GramWorkload(x, np.random.default_rng(0).permutation(x), gamma).attach_vectors(1)


def _prepare_gradient(workload: GramWorkload) -> TimedCall:
    def sum_product(
        kernel: jk.kernels.Kernel, x: jax.Array, y: jax.Array, v: jax.Array
    ) -> jax.Array:
        return (jk.GramOperator(kernel, x, y) @ v).sum()

    jax.devices()  # Initializes the backend outside the timed call, as `prepare_jaxkern` does.
    kernel = jk.kernels.RBF(workload.gamma)
    return partial(jax.grad(sum_product, (0, 1, 2, 3)), kernel, workload.x, workload.y, workload.v)


def _compute_gradient_error(workload: GramWorkload, gradients: Sequence[jax.Array]) -> float:
    _, x_gradient, _, _ = gradients
    rows = workload.get_checked_rows()
    x = workload.x[rows].astype(np.float64)
    terms = workload.compute_reference(x, workload.y) * workload.v
    expected = 2 * workload.gamma * (terms @ workload.y - terms.sum(1)[:, None] * x)
    return np.abs(x_gradient[rows] - expected).max() / np.abs(workload.v).sum()
