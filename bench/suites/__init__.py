"""The suites. Each defines `build_cases(quick)`, and optionally `summarize_results(results)`."""

import importlib
from collections.abc import Sequence

from bench.cases import Case
from bench.report import CaseResult

# For each suite, a regular expression that selects a few cases that require no data set.
SMOKE_TEST_PATTERNS = {
    "gram": "laplacian",
    "gram_gpu": "K @ v.*d=64|dense.*d=3",
    "reductions_gpu": "gradient in x.*d=16",
    "svm": "1500 synthetic",
    "svm_gpu": "synthetic",
    "spectral": "ridge, 25000",
    "spectral_gpu": "ridge",
    "robust": "one conic, 25000",
    "chamfer": "density 0.1",
    "chamfer_gpu": "",
    "trees": "fit, synthetic, depth 12",
    "trees_gpu": "synthetic, depth 12",
    "vision": "astronaut",
    "vision_gpu": "",
    "first_call": "^200 rows, (SVC|KernelPCA)|^GPU, KernelRidge",
    "scaling": "^(dense|K @ v)",
}
NAMES = tuple(SMOKE_TEST_PATTERNS)


def build_cases(suite: str, quick: bool) -> list[Case]:
    """Return the cases of `suite`, at small sizes if `quick`."""
    return importlib.import_module(f"bench.suites.{suite}").build_cases(quick)


def summarize_results(suite: str, results: Sequence[CaseResult]) -> list[str]:
    """Return one line for each target of `suite` that depends on several cases."""
    module = importlib.import_module(f"bench.suites.{suite}")
    return list(module.summarize_results(results)) if hasattr(module, "summarize_results") else []
