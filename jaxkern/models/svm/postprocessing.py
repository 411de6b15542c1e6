"""Conversion of the dual solutions to a model."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxkern.models.svm.dual_solver import compute_decision_range, compute_nu_margin
from jaxkern.models.svm.model import SVM, SVMFitDiagnostics
from jaxkern.models.svm.training_problem import SVMTrainingProblem
from jaxkern.solvers.qp.problem import QPProblem, QPSolution
from jaxkern.support.devices import get_device
from jaxkern.support.float64_fallback import check_resolved
from jaxkern.support.sharding import transfer_to_device
from jaxkern.support.tracers import contains_tracer, convert_concrete_to_numpy, get_array_namespace
from jaxkern.support.typing import Array

# A classifier is resolved if its decision values vary by this multiple of their rounding error.
_MIN_RANGE_TO_ERROR_RATIO = 100
# A smaller intercept shift is attributed to rounding.
_INTERCEPT_SHIFT_THRESHOLD = 1e-5


def build_model(
    problem: SVMTrainingProblem,
    duals: Sequence[QPProblem],
    solutions: Sequence[QPSolution],
    nu_intercept_shift: Array | None = None,
) -> SVM:
    """Return the model. With `nu_intercept_shift`, it is scaled to a functional margin of 1."""
    xp = get_array_namespace(duals, solutions, problem.is_valid, nu_intercept_shift)
    index = problem.index
    statistics = [
        (s.multiplier, s.objective, s.duality_gap, s.noise, compute_decision_range(d, s), s.record)
        for d, s in zip(duals, solutions, strict=True)
    ]
    multipliers, objective, duality_gap, error, decision_range, record = jax.tree.map(
        index.concatenate_by_pair, *statistics
    )
    coefficients = index.gather_coefficients([solution.x.sum(1) for solution in solutions])
    intercept, is_nu_infeasible = problem.offset - multipliers.mean(1), np.zeros(len(error), bool)
    is_resolved = decision_range >= _MIN_RANGE_TO_ERROR_RATIO * error
    is_resolved |= problem.kind != "classification"
    if nu_intercept_shift is not None:
        margin = compute_nu_margin(multipliers)
        is_resolved &= (margin > xp.maximum(error, record.residual)) | (decision_range == np.inf)
        scale = (1 - xp.abs(nu_intercept_shift)) / xp.where(margin > error, margin, 1)
        coefficients = coefficients * xp.asarray(scale, problem.dtype)[index.pair_indices]
        intercept = intercept * scale + nu_intercept_shift
        is_nu_infeasible = xp.abs(nu_intercept_shift) > _INTERCEPT_SHIFT_THRESHOLD

    record = record.require_condition(problem.is_valid)
    report = SVMFitDiagnostics(record, objective, duality_gap, error, is_resolved, is_nu_infeasible)
    check_resolved(~report.requires_float64())
    labels = index.labels.astype(np.int32)
    if not contains_tracer((coefficients, labels, report)):
        # Only the arrays that predictions read go to the device.
        coefficients, labels, report = convert_concrete_to_numpy((coefficients, labels, report))
        with jax.default_device(get_device(problem.matrix)):
            coefficients, labels = transfer_to_device(coefficients), transfer_to_device(labels)
    model = SVM(
        kind=problem.kind,
        kernel=problem.training.kernel,
        points=problem.training.points,
        classes=problem.classes,
        intercept=xp.where(problem.is_valid, intercept, np.nan),
        coefficients=coefficients,
        labels=labels,
        report=report,
        origin=problem.origin,
        column_names=problem.training.column_names,
    )
    if problem.origin is None:
        return model
    intercept = model.intercept - model.weights @ problem.origin.ravel()
    return dataclasses.replace(model, intercept=intercept)
