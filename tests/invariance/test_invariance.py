"""Every public function and estimator, under changes of units, types and containers."""

import functools
import importlib
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxkern as jk
from tests.invariance.harness import PERTURBATIONS, create_data

# Each table has CASES, by public name with an optional ":variant", and the reasons in EXCLUDED.
TABLES = [
    importlib.import_module(f"tests.invariance.{path.stem}")
    for path in sorted(Path(__file__).parent.glob("cases_*.py"))
]
CASES = {name: case for table in TABLES for name, case in table.CASES.items()}
# Compiling dominates the time, so the default run takes every perturbation of a few names.
DEFAULT_NAMES = {"gram", "SVC", "KernelRidge", "models.hsic", "RandomForestRegressor"}


def get_base_name(name):
    return name.partition(":")[0]


def run_case(case, data, overwrites=False):
    fitted = case.fit(data)
    for array in (data.x, data.targets, data.labels, data.weights) if overwrites else ():
        array[...] = 1
    return jax.tree.map(np.asarray, case.evaluate(fitted, data))


@functools.cache
def run_unperturbed(name):
    return run_case(CASES[name], create_data())


def run_or_get_error(case, data):
    try:
        return run_case(case, data)
    except ValueError as error:
        return error


def assert_same_result(actual, expected, tolerance):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(np.float64(a), b, 0, tolerance * np.abs(np.float64(b)).max())


def test_invariance_tables_cover_every_public_name():
    modules = [jk.kernels, jk.models, jk.solvers, jk.trees, jk.vision]
    public = {f"{m.__name__.removeprefix('jaxkern.')}.{n}" for m in modules for n in m.__all__}
    public |= {name for name in jk.__all__ if callable(getattr(jk, name))}
    assert {*map(get_base_name, CASES), *(name for t in TABLES for name in t.EXCLUDED)} == public


@pytest.mark.parametrize(
    ("name", "perturbation"),
    [
        pytest.param(name, perturbation, marks=() if name in DEFAULT_NAMES else pytest.mark.slow)
        for name, case in CASES.items()
        for perturbation in PERTURBATIONS
        if get_base_name(perturbation) not in case.exempt
    ],
)
def test_public_name_under_perturbation_gives_same_result(name, perturbation, quick_module):
    case, data = CASES[name], PERTURBATIONS[perturbation](create_data())
    if perturbation == "masked_values":
        with_nan = data._replace(x=data.x.filled(np.nan))
        actual, expected = run_or_get_error(case, data), run_or_get_error(case, with_nan)
        assert isinstance(actual, ValueError) == isinstance(expected, ValueError)
        if isinstance(actual, ValueError):
            return
    elif perturbation == "reordered_columns":
        actual, expected = run_or_get_error(case, data), run_unperturbed(name)
        if isinstance(actual, ValueError):
            assert "column" in str(actual) or "feature names" in str(actual)
            return
    elif perturbation == "overwritten_input":
        # This run has the unperturbed data, so it also checks JAX's strict setting at little cost.
        with jax.numpy_rank_promotion("raise"):
            actual = run_case(case, data, overwrites=True)
        expected = run_unperturbed(name)
    else:
        reference = case.references.get(get_base_name(perturbation))
        expected = reference(data) if reference else run_unperturbed(name)
        actual = run_case(case, data)
    assert_same_result(actual, expected, case.tolerance)
