"""Log-sum-exp, top-k, gradients, float64 and the mma form on a GPU. The targets are for an H100."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from bench.cases import JAXKERN, Case, Target, create_speedup_target
from bench.workloads.gram import GramWorkload
from bench.workloads.reductions import OPERATIONS, compute_error, prepare_jaxkern, prepare_keops
from jaxkern.support.devices import override_device_profiles

_FEATURE_COUNTS = 3, 16, 64
_TILED, _PRODUCT = f"{JAXKERN}, tiled", "product"


def build_cases(quick: bool) -> list[Case]:
    """Return the suite's cases."""
    n = 20_000 if quick else 200_000
    return [
        *(_build_reduction_case(op, n, d) for op in OPERATIONS[1:] for d in _FEATURE_COUNTS),
        *(_build_float64_case(n, d) for d in _FEATURE_COUNTS),
        *(_build_mma_case(n, d) for d in _FEATURE_COUNTS[1:]),
    ]


def _build_reduction_case(operation: str, n: int, d: int) -> Case:
    targets, references = [create_speedup_target("KeOps", 2 if d == 3 else 5)], {}
    if operation.startswith("gradient"):
        references = {_PRODUCT: partial(prepare_jaxkern, operation="product")}
        targets.append(
            Target("time / product", lambda r: r[JAXKERN].warm / r[_PRODUCT].warm, 4, "<=")
        )
    if (operation, d) == ("log-sum-exp", 64):
        targets.append(Target("pairs/s", lambda results: n * n / results[JAXKERN].warm, 1e12))
    implementations = {
        JAXKERN: partial(prepare_jaxkern, operation=operation, backend="fused"),
        "KeOps": partial(prepare_keops, operation=operation),
    }
    inputs = partial(GramWorkload.generate_normal, n, n, d, 1)
    error = partial(compute_error, operation=operation)
    name = f"{operation}, RBF {n} x {n}, d={d}"
    return Case(name, "gpu", inputs, implementations, error, 2e-5, targets, references)


def _build_float64_case(n: int, d: int) -> Case:
    implementations = {
        JAXKERN: partial(prepare_jaxkern, operation="product"),
        "KeOps": partial(prepare_keops, operation="product"),
    }
    inputs = partial(GramWorkload.generate_normal, n, n, d, 1, dtype=np.float64)
    name, targets = f"K @ v in float64, RBF {n} x {n}, d={d}", [create_speedup_target("KeOps", 2)]
    return Case(name, "gpu", inputs, implementations, GramWorkload.compute_error, 1e-11, targets)


def _build_mma_case(n: int, d: int) -> Case:
    def prepare_mma(workload: GramWorkload) -> Callable[[], jax.Array]:
        # The first call traces, and so reads the profile.
        use_mma = override_device_profiles(matrix_instruction="mma")
        return use_mma(prepare_jaxkern(workload, "product", "fused"))

    tiled = partial(prepare_jaxkern, operation="product", backend="xla")
    implementations = {JAXKERN: prepare_mma, _TILED: tiled}
    inputs = partial(GramWorkload.generate_normal, n, n, d, 1)
    name, targets = f"K @ v by mma, RBF {n} x {n}, d={d}", [create_speedup_target(_TILED, 3)]
    return Case(name, "gpu", inputs, implementations, GramWorkload.compute_error, 2e-5, targets)
