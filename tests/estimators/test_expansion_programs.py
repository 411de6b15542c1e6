"""The number of executables that ridge, PCA, the discriminants and the feature maps compile."""

import inspect
import sys

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.models.ridge import fit as ridge_fit
from jaxkern.support.compilation import CompiledFunction
from tests.marks import mark_slow_except

pytestmark = pytest.mark.usefixtures("quick_module")

# The estimator, its parameters, and its number of executables other than those of the Gram matrix.
CASES = {
    "ridge": ("KernelRidge", {}, 1),
    "ridge_cg": ("KernelRidge", {}, 4),
    "ridge_landmarks": ("KernelRidge", {"n_landmarks": 64, "random_state": 0}, 7),
    "ridge_alphas": ("KernelRidge", {"alphas": [0.1, 1]}, 2),
    "ridge_huber": ("KernelRidge", {"loss": "huber"}, 5),
    "pca": ("KernelPCA", {"n_components": 3}, 10),
    "pca_all_components": ("KernelPCA", {}, 3),
    "pca_landmarks": ("KernelPCA", {"n_components": 3, "n_landmarks": 64}, 6),
    "fisher": ("KernelDiscriminant", {}, 5),
    "target_class": ("TargetClassDiscriminant", {}, 7),
    "kernel_map": ("EmpiricalKernelMap", {}, 2),
    "nystroem": ("Nystroem", {}, 2),
    "fourier": ("RandomFourierFeatures", {}, 2),
}


def fit_and_apply(case, row_count, feature_count, output_count, kernel="rbf"):
    name, options, _ = CASES[case]
    x = np.random.default_rng(0).normal(size=(700, feature_count))
    y = np.sin(x[:, 0])
    if case in ("ridge", "ridge_cg", "ridge_landmarks"):
        y = np.sin(x[:, :output_count])
    elif name.endswith("Discriminant"):
        y = np.arange(700) % (output_count if case == "fisher" else 2)
    model = getattr(jk, name)(kernel=kernel, **options).fit(x[:row_count], y[:row_count])
    predict = getattr(model, "predict", None) or model.transform
    predict(x[:100])
    return lambda count: predict(x[:count])


def is_compiled_function(value):
    inner = getattr(value, "__wrapped__", None) if inspect.isfunction(value) else value
    return isinstance(inner, CompiledFunction)


def get_defining_modules(compilations):
    """Return the module of each executable's function, or None for an eager JAX operation."""
    modules = {
        f"jit({function.__name__})": function.__module__
        for name, module in list(sys.modules.items())
        if name.startswith("jaxkern.")
        for function in vars(module).values()
        if is_compiled_function(function)
    }
    return [(name, modules.get(name)) for name in compilations]


def get_solver_programs(compilations):
    pairs = get_defining_modules(compilations)
    return [name for name, module in pairs if not (module or "").startswith("jaxkern.pairwise")]


@pytest.mark.parametrize("case", mark_slow_except(CASES, ["ridge", "pca", "fisher", "fourier"]))
def test_estimator_compiles_few_programs_once_per_bucket(case, compilations, monkeypatch):
    if case == "ridge_cg":
        monkeypatch.setitem(ridge_fit._MAX_CHOLESKY_ROWS.values, "cpu", 0)
    jax.clear_caches()
    fit_and_apply(case, 300, 10, 3)
    assert [name for name, module in get_defining_modules(compilations) if module is None] == []
    assert 0 < len(get_solver_programs(compilations)) <= CASES[case][2]

    compilations.clear()
    predict = fit_and_apply(case, 317, 13, 4)
    predict(1)
    predict(700)
    assert compilations == []


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case not in ("ridge_cg", "fourier")])
def test_estimator_with_other_kernel_and_features_reuses_solver_programs(case, compilations):
    fit_and_apply(case, 300, 10, 3)
    compilations.clear()
    fit_and_apply(case, 300, 40, 3, kernel=jk.kernels.Matern(6.0))
    assert get_solver_programs(compilations) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "compute",
    [
        lambda matrix, x: jk.solvers.log_determinant(matrix, 0.1),
        lambda matrix, x: jk.solvers.effective_dimension(matrix, 0.1),
        lambda matrix, x: jk.solvers.conjugate_gradient(matrix, x[:, 0]),
        lambda matrix, x: jk.solvers.top_eigenpairs(matrix, 2),
        lambda matrix, x: jk.solvers.pivoted_cholesky(matrix, 12),
        lambda matrix, x: jk.models.mmd_test(jk.kernels.RBF(0.1), x[:90], x[90:]),
        lambda matrix, x: jk.models.mmd(jk.kernels.RBF(0.1), x[:90], x[90:]),
        lambda matrix, x: jk.models.alignment(jk.kernels.RBF(0.1), x, jk.kernels.RBF(0.2), x),
    ],
)
def test_pure_function_runs_no_eager_jax_operation(compute, compilations, rng):
    x = rng.normal(size=(203, 10)).astype(np.float32)
    jax.clear_caches()
    compute(np.float32(x @ x.T + np.eye(203)), x)
    assert [name for name, module in get_defining_modules(compilations) if module is None] == []
