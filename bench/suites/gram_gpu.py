"""Gram matrices and products on a GPU. The targets are for an H100."""

from functools import partial

from bench.baselines import gpu
from bench.cases import JAXKERN, Case, Target, create_speedup_target
from bench.workloads.gram import GramWorkload, prepare_jaxkern

_BASELINES = {
    "plain XLA": gpu.prepare_plain_xla,
    "torch.compile": gpu.prepare_torch_compile,
    "GPyTorch": gpu.prepare_gpytorch,
}
_JAXKERN_BACKENDS = {
    JAXKERN: prepare_jaxkern,
    f"{JAXKERN}, tiled": partial(prepare_jaxkern, backend="xla"),
}
_JITTED = f"{JAXKERN}, jit"
# By feature count.
_MIN_PAIRS_PER_SECOND = {3: 2e12, 64: 7e11}


def build_cases(quick: bool) -> list[Case]:
    """Return the cases of this suite."""
    n, dense_sizes = (20_000, [4096]) if quick else (500_000, [16384, 65536])
    product_cases = [_build_product_case(n, d) for d in (3, 16, 64, 128)]
    return product_cases + [_build_dense_case(size, d) for size in dense_sizes for d in (3, 64)]


def _build_product_case(n: int, d: int) -> Case:
    targets = [create_speedup_target("fastest baseline", 2, *_BASELINES)] if d >= 16 else []
    if min_rate := _MIN_PAIRS_PER_SECOND.get(d):
        targets.append(
            Target("pairs/s", lambda measurements: n * n / measurements[JAXKERN].warm, min_rate)
        )
    return Case(
        name=f"K @ v, RBF {n} x {n}, d={d}",
        device="gpu",
        create_inputs=partial(GramWorkload.generate_normal, n, n, d, vector_count=1),
        implementations=_JAXKERN_BACKENDS | _BASELINES,
        compute_error=GramWorkload.compute_error,
        tolerance=2e-5,
        targets=targets,
    )


def _build_dense_case(n: int, d: int) -> Case:
    jit_target = Target(
        "under jit",
        lambda measurements: measurements["copy"].warm / measurements[_JITTED].warm,
        0.7,
    )
    return Case(
        name=f"dense RBF {n} x {n}, d={d}",
        device="gpu",
        create_inputs=partial(GramWorkload.generate_normal, n, n, d),
        implementations={
            JAXKERN: prepare_jaxkern,
            _JITTED: partial(prepare_jaxkern, jit=True),
            "plain XLA": gpu.prepare_plain_xla,
        },
        compute_error=GramWorkload.compute_error,
        tolerance=2e-5,
        targets=[create_speedup_target("copy", 0.7), jit_target],
        calibrations={"copy": gpu.prepare_copy},
    )
