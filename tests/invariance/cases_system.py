"""Invariance cases for model files and device comparison, and the excluded result types."""

import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxkern as jk
from tests.invariance.harness import Case

_UNSUPERVISED = dict.fromkeys(
    ["extreme_target", "weight_factor"], "It takes no targets or weights."
)


def create_kernel(data):
    return jk.kernels.RBF(0.5 / data.unit**2).rescaled(1 / (data.column_units * np.ones(3)))


def save_and_load(value):
    with tempfile.TemporaryDirectory() as output_directory:
        jk.save(value, Path(output_directory) / "model.npz")
        return jk.load(Path(output_directory) / "model.npz")


def fit_ridge(data):
    return jk.models.fit_kernel_ridge(create_kernel(data), data.x, data.labels)


def compare_gram(data):
    operands = create_kernel(data), data.x, data.x_test
    return jk.compare_devices(jk.gram, *operands, devices=jax.devices("cpu")[:1], repeats=1).result


CASES = {
    "save": Case(
        lambda data: save_and_load(fit_ridge(data)),
        lambda model, data: model.predict(data.x_test),
        _UNSUPERVISED,
    ),
    "compare_devices": Case(
        compare_gram,
        exempt=_UNSUPERVISED
        | {"masked_values": "Both results contain NaN, as test_timing checks."},
    ),
}
RESULT_TYPES = [
    "Comparison",
    "DeviceTiming",
    "models.DiscriminantModel",
    "models.Ellipse",
    "models.FourierMap",
    "models.ImplicitModel",
    "models.KernelExpansion",
    "models.KernelMap",
    "models.LearnedKernel",
    "models.PCAModel",
    "models.RidgeModel",
    "models.RobustRidgeModel",
    "models.SVMFitDiagnostics",
    "models.TargetClassModel",
    "models.TwoSampleTest",
    "solvers.ConvergenceInfo",
    "solvers.Eigenpairs",
    "solvers.IRLSResult",
    "solvers.LinearSolution",
    "solvers.LowRankApproximation",
    "solvers.QPSolution",
    "solvers.RANSACResult",
    "solvers.SolverStatus",
    "solvers.TraceEstimate",
]
EXCLUDED = {
    **dict.fromkeys(RESULT_TYPES, "It is a result type. The function that returns it has a case."),
    "load": "It takes a path. The case of `save` checks what it returns.",
    "use_mesh": "It takes a mesh.",
    "TooLargeError": "It is an exception.",
}
