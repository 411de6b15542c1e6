"""Every public pure function under `jit`, `vmap` and `grad`."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from tests.invariance.transform_table import EXCLUDED, TRANSFORM_CASES
from tests.marks import mark_slow_except

STEP = 1e-5
PARAMETERS = np.array([-STEP, 0, STEP])
TRACEABLE_NAMES = [name for name, case in TRANSFORM_CASES.items() if case.is_traceable]
DEFAULT_NAMES = [
    "gram",
    "HessianOperator",
    "models.mmd",
    "models.fit_kernel_ridge",
    "models.fit_random_fourier_features",
    "models.fit_one_class_svm",
    "solvers.generalized_eigh",
    "solvers.solve_qp",
    "solvers.chi_square_scale",
    "vision.chamfer_distance",
]


def create_objective(case):
    """Return a scalar function of t in which the result's entries have unequal weights."""

    def compute_objective(t):
        result = jnp.ravel(case.call(t))
        return (result * np.cos(np.arange(result.size))).sum()

    return compute_objective


def test_transform_table_covers_every_public_function():
    names = set()
    for module in (jk, jk.kernels, jk.models, jk.solvers, jk.trees, jk.vision):
        for name in module.__all__:
            member = getattr(module, name)
            is_function = callable(member) and not inspect.isclass(member)
            if is_function or (inspect.isclass(member) and hasattr(member, "__matmul__")):
                names.add(f"{module.__name__}.{name}".removeprefix("jaxkern."))
    assert {*TRANSFORM_CASES, *EXCLUDED} == names


def test_transform_table_equals_documented_table():
    page = (Path(__file__).parents[2] / "docs/transforms.md").read_text()
    documented = [
        (name, (jit, vmap, grad))
        for names, jit, vmap, grad in re.findall(
            r"(?m)^\| (`.*`) \| (\w+) \| (\w+) \| (\w+) \|$", page
        )
        for name in re.findall(r"`(.*?)`", names)
    ]
    expected = [
        (name, (*["yes" if case.is_traceable else "no"] * 2, case.grad))
        for name, case in TRANSFORM_CASES.items()
    ]
    assert sorted(documented) == sorted(expected)


@pytest.mark.parametrize("name", mark_slow_except(TRACEABLE_NAMES, DEFAULT_NAMES))
def test_function_under_supported_transforms_matches_eager_result(name, quick_module):
    case, objective = TRANSFORM_CASES[name], create_objective(TRANSFORM_CASES[name])
    with jax.enable_x64():
        expected = float(objective(np.float64(0)))
        # One executable covers all three transforms, and its batch gives the central difference.
        function = (
            jax.value_and_grad(objective) if case.grad == "yes" else lambda t: (objective(t), t)
        )
        values, gradients = jax.device_get(jax.jit(jax.vmap(function))(PARAMETERS))
    assert np.isfinite(expected)
    assert values[1] == pytest.approx(expected, rel=1e-6)
    if case.grad == "yes":
        difference = (values[2] - values[0]) / (2 * STEP)
        assert abs(difference) > 1e-6
        assert gradients[1] == pytest.approx(difference, rel=case.tolerance)


@pytest.mark.parametrize(
    "name", [name for name, case in TRANSFORM_CASES.items() if case.grad == "no"]
)
def test_function_under_unsupported_transform_raises(name):
    case = TRANSFORM_CASES[name]
    message = "is not differentiable" if case.is_traceable else "cannot be traced"
    with pytest.raises((TypeError, ValueError), match=message):
        jax.grad(create_objective(case))(0.0)
    for transform in () if case.is_traceable else (jax.jit, jax.vmap):
        with pytest.raises(ValueError, match=message):
            transform(case.call)(np.zeros(1, np.float32))
