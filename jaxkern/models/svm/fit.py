"""The five support vector machines as pure functions.

Every fit has the same steps:

1. `build_training_problem` validates the data and assigns the points to pairs of classes.
2. `build_dual_problems` builds one quadratic program for each pair, from a function in `duals`.
3. `solve_dual_problems` solves them in batches with `jaxkern.solvers.qp`.
4. `build_model` converts the solutions to coefficients and intercepts.

The functions work under `jit` and `vmap`. Their models are differentiable in C, nu, epsilon, the
weights, the targets, the points and the kernel's hyperparameters.
"""

import dataclasses

import numpy as np

from jaxkern.models.svm import dual_solver, duals
from jaxkern.models.svm.model import SVM
from jaxkern.models.svm.postprocessing import build_model
from jaxkern.models.svm.training_problem import SVMTrainingProblem, build_training_problem
from jaxkern.models.training_set import KernelOrMatrix
from jaxkern.solvers.qp.settings import MethodName, QPSettings
from jaxkern.support import validation
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.float64_fallback import add_float64_fallback
from jaxkern.support.tracers import convert_concrete_to_numpy, get_array_namespace
from jaxkern.support.typing import Array, ArrayLike, PyTree, Scalar


@convert_explicit_axes
@add_float64_fallback("x")
def fit_svc(
    kernel: KernelOrMatrix,
    x: PyTree,
    y: ArrayLike,
    C: Scalar = 1.0,
    *,
    sample_weight: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    start: ArrayLike | None = None,
    tol: Scalar = 1e-3,
    max_iter: int | None = None,
    method: MethodName = "auto",
    cache_size: float = 200,
    shrinking: bool = True,
    verbose: bool | None = None,
) -> SVM:
    """Fit a C-support vector classifier.

    For each pair of classes, it minimizes `|f|^2 / 2 + C sum_i w_i max(0, 1 - t_i f(x_i))`, where
    t_i is 1 or -1. It works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        A symmetric kernel.
    x : array or pytree of arrays of shape (n_samples, ...)
        Training points, or their (n_samples, n_samples) Gram matrix if it is precomputed.
    y : array of shape (n_samples,)
        Numeric class labels.
    C : float, default=1.0
        Cost of a margin violation. Infinity gives a hard margin.
    sample_weight : array of shape (n_samples,), optional
        The non-negative weights w. A point of weight zero is excluded.
    classes : array of shape (n_classes,), optional
        All possible labels. Required only if `y` is traced and has more than two classes.
    start : array of shape (n_samples, n_classes - 1), optional
        The `coefficients` of a model fitted to the same points, as a warm start.
    tol : float, default=1e-3
        KKT gap at which the solver stops.
    max_iter : int, optional
        Iteration limit of each dual problem. The default depends on the problem size.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        Solver of the dual problems. See `jaxkern.solvers.solve_qp`.
    cache_size : float, default=200
        Memory for cached kernel values, in megabytes.
    shrinking : bool, default=True
        Whether the decomposition solver skips variables that remain on a bound.
    verbose : bool, optional
        Whether to show progress. By default, a slow fit shows it on a terminal.

    Returns
    -------
    SVM
        The fitted model. No warning is issued: `record.status` reports convergence.

    Raises
    ------
    ValueError
        If a concrete argument is invalid. Traced invalid data gives a NaN intercept instead.
    """
    settings = QPSettings(tol, max_iter, method, cache_size, shrinking, verbose)
    problem = build_training_problem("classification", kernel, x, y, sample_weight, classes)
    batches = problem.build_dual_problems(duals.build_svc_dual, validate_cost(C, problem.dtype))
    solutions = dual_solver.solve_dual_problems(problem, batches, start, settings)
    return build_model(problem, batches, solutions)


@convert_explicit_axes
@add_float64_fallback("x")
def fit_nu_svc(
    kernel: KernelOrMatrix,
    x: PyTree,
    y: ArrayLike,
    nu: Scalar = 0.5,
    *,
    sample_weight: ArrayLike | None = None,
    class_weight: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    start: ArrayLike | None = None,
    tol: Scalar = 1e-3,
    max_iter: int | None = None,
    method: MethodName = "auto",
    cache_size: float = 200,
    shrinking: bool = True,
    verbose: bool | None = None,
) -> SVM:
    """Fit a nu-support vector classifier, in which `nu` replaces the `C` of `fit_svc`.

    The decision values are scaled to a margin of 1. If the unscaled margin is small and
    `max_iter` is None, the tolerance is reduced by a factor of up to 1000 to compensate. It works
    under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        A symmetric kernel.
    x : array or pytree of arrays of shape (n_samples, ...)
        Training points, or their (n_samples, n_samples) Gram matrix if it is precomputed.
    y : array of shape (n_samples,)
        Numeric class labels.
    nu : float, default=0.5
        Upper bound on the fraction of margin errors and lower bound on the fraction of support
        vectors. It cannot exceed twice the weight fraction of the smaller class of any pair.
    sample_weight : array of shape (n_samples,), optional
        The non-negative weights w. A point of weight zero is excluded.
    class_weight : array of shape (n_classes,), optional
        Positive factors of `sample_weight`. If they make `nu` infeasible, all points of the
        smaller class become margin errors, and the boundary moves toward them.
    classes : array of shape (n_classes,), optional
        All possible labels. Required only if `y` is traced and has more than two classes.
    start : array of shape (n_samples, n_classes - 1), optional
        The `coefficients` of a model fitted to the same points, as a warm start.
    tol : float, default=1e-3
        KKT gap at which the solver stops. It is relative if the weights times the variance in
        feature space are below 1/4 or above 1e6.
    max_iter : int, optional
        Iteration limit of each dual problem. The default depends on the problem size.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        Solver of the dual problems. See `jaxkern.solvers.solve_qp`.
    cache_size : float, default=200
        Memory for cached kernel values, in megabytes.
    shrinking : bool, default=True
        Whether the decomposition solver skips variables that remain on a bound.
    verbose : bool, optional
        Whether to show progress. By default, a slow fit shows it on a terminal.

    Returns
    -------
    SVM
        The fitted model. No warning is issued: `record.status` reports convergence.

    Raises
    ------
    ValueError
        If a concrete argument is invalid. Traced invalid data gives a NaN intercept instead.
    """
    settings = QPSettings(tol, max_iter, method, cache_size, shrinking, verbose)
    problem = build_training_problem("classification", kernel, x, y, sample_weight, classes)
    nu = _validate_nu(nu, problem.dtype)
    is_valid = problem.is_valid & _check_nu_feasible(nu, problem)
    weights = problem.training.weights * _expand_class_weights(class_weight, problem)
    training = problem.training._replace(weights=weights)
    problem = dataclasses.replace(problem, training=training, is_valid=is_valid)
    batches = problem.build_dual_problems(duals.build_nu_svc_dual, nu)
    problem, solutions = dual_solver.solve_homogeneous_duals(problem, batches, nu, start, settings)
    solutions = dual_solver.refine_nu_solutions(problem, batches, solutions, settings)
    shifts = [duals.compute_nu_intercept_shift(data, nu) for data in problem.gather_batch_data()]
    return build_model(problem, batches, solutions, problem.index.concatenate_by_pair(*shifts))


@convert_explicit_axes
@add_float64_fallback("x")
def fit_svr(
    kernel: KernelOrMatrix,
    x: PyTree,
    y: ArrayLike,
    C: Scalar = 1.0,
    epsilon: Scalar = 0.1,
    *,
    sample_weight: ArrayLike | None = None,
    start: ArrayLike | None = None,
    tol: Scalar = 1e-3,
    max_iter: int | None = None,
    method: MethodName = "auto",
    cache_size: float = 200,
    shrinking: bool = True,
    verbose: bool | None = None,
) -> SVM:
    """Fit an epsilon-support vector regression.

    It minimizes `|f|^2 / 2 + C sum_i w_i max(0, |y_i - f(x_i)| - epsilon)`, and works under `jit`,
    `vmap` and `grad`.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        A symmetric kernel.
    x : array or pytree of arrays of shape (n_samples, ...)
        Training points, or their (n_samples, n_samples) Gram matrix if it is precomputed.
    y : array of shape (n_samples,)
        Targets.
    C : float, default=1.0
        Cost of an error beyond `epsilon`.
    epsilon : float, default=0.1
        Largest error that has no cost.
    sample_weight : array of shape (n_samples,), optional
        The non-negative weights w. A point of weight zero is excluded.
    start : array of shape (n_samples, 1), optional
        The `coefficients` of a model fitted to the same points, as a warm start.
    tol : float, default=1e-3
        KKT gap at which the solver stops. It is relative if the median absolute deviation of y
        is below 1/4 or above 1e6.
    max_iter : int, optional
        Iteration limit of each dual problem. The default depends on the problem size.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        Solver of the dual problems. See `jaxkern.solvers.solve_qp`.
    cache_size : float, default=200
        Memory for cached kernel values, in megabytes.
    shrinking : bool, default=True
        Whether the decomposition solver skips variables that remain on a bound.
    verbose : bool, optional
        Whether to show progress. By default, a slow fit shows it on a terminal.

    Returns
    -------
    SVM
        The fitted model. No warning is issued: `record.status` reports convergence.

    Raises
    ------
    ValueError
        If a concrete argument is invalid. Traced invalid data gives a NaN intercept instead.
    """
    settings = QPSettings(tol, max_iter, method, cache_size, shrinking, verbose)
    problem = build_training_problem("regression", kernel, x, y, sample_weight)
    C = validate_cost(C, problem.dtype)
    epsilon = validation.validate_non_negative_scalar(epsilon, "epsilon", problem.dtype)
    batches = problem.build_dual_problems(duals.build_svr_dual, C, epsilon)
    solutions = dual_solver.solve_dual_problems(problem, batches, start, settings)
    return build_model(problem, batches, solutions)


@convert_explicit_axes
@add_float64_fallback("x")
def fit_nu_svr(
    kernel: KernelOrMatrix,
    x: PyTree,
    y: ArrayLike,
    C: Scalar = 1.0,
    nu: Scalar = 0.5,
    *,
    sample_weight: ArrayLike | None = None,
    start: ArrayLike | None = None,
    tol: Scalar = 1e-3,
    max_iter: int | None = None,
    method: MethodName = "auto",
    cache_size: float = 200,
    shrinking: bool = True,
    verbose: bool | None = None,
) -> SVM:
    """Fit a nu-support vector regression, in which `nu` replaces the `epsilon` of `fit_svr`.

    It works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        A symmetric kernel.
    x : array or pytree of arrays of shape (n_samples, ...)
        Training points, or their (n_samples, n_samples) Gram matrix if it is precomputed.
    y : array of shape (n_samples,)
        Targets.
    C : float, default=1.0
        Cost of an error beyond the tube. It must be finite.
    nu : float, default=0.5
        Upper bound on the fraction of points outside the epsilon-tube and lower bound on the
        fraction of support vectors, in (0, 1].
    sample_weight : array of shape (n_samples,), optional
        The non-negative weights w. A point of weight zero is excluded.
    start : array of shape (n_samples, 1), optional
        The `coefficients` of a model fitted to the same points, as a warm start.
    tol : float, default=1e-3
        KKT gap at which the solver stops. It is relative if the median absolute deviation of y
        is below 1/4 or above 1e6.
    max_iter : int, optional
        Iteration limit of each dual problem. The default depends on the problem size.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        Solver of the dual problems. See `jaxkern.solvers.solve_qp`.
    cache_size : float, default=200
        Memory for cached kernel values, in megabytes.
    shrinking : bool, default=True
        Whether the decomposition solver skips variables that remain on a bound.
    verbose : bool, optional
        Whether to show progress. By default, a slow fit shows it on a terminal.

    Returns
    -------
    SVM
        The fitted model. No warning is issued: `record.status` reports convergence.

    Raises
    ------
    ValueError
        If a concrete argument is invalid. Traced invalid data gives a NaN intercept instead.
    """
    settings = QPSettings(tol, max_iter, method, cache_size, shrinking, verbose)
    problem = build_training_problem("regression", kernel, x, y, sample_weight)
    C = validation.validate_positive_scalar(C, "C", problem.dtype)
    nu = _validate_nu(nu, problem.dtype)
    batches = problem.build_dual_problems(duals.build_nu_svr_dual, C, nu)
    solutions = dual_solver.solve_dual_problems(problem, batches, start, settings)
    return build_model(problem, batches, solutions)


@convert_explicit_axes
@add_float64_fallback("x")
def fit_one_class_svm(
    kernel: KernelOrMatrix,
    x: PyTree,
    nu: Scalar = 0.5,
    *,
    sample_weight: ArrayLike | None = None,
    start: ArrayLike | None = None,
    tol: Scalar = 1e-3,
    max_iter: int | None = None,
    method: MethodName = "auto",
    cache_size: float = 200,
    shrinking: bool = True,
    verbose: bool | None = None,
) -> SVM:
    """Fit a function that is positive on all but a fraction `nu` of the points (Schölkopf, 2001).

    It works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        A symmetric kernel.
    x : array or pytree of arrays of shape (n_samples, ...)
        Training points, or their (n_samples, n_samples) Gram matrix if it is precomputed.
    nu : float, default=0.5
        Upper bound on the fraction of points with a negative decision value and lower bound on
        the fraction of support vectors, in (0, 1].
    sample_weight : array of shape (n_samples,), optional
        The non-negative weights w. A point of weight zero is excluded.
    start : array of shape (n_samples, 1), optional
        The `coefficients` of a model fitted to the same points, as a warm start.
    tol : float, default=1e-3
        KKT gap at which the solver stops. It is relative if the weights times the variance in
        feature space are below 1/4 or above 1e6.
    max_iter : int, optional
        Iteration limit of each dual problem. The default depends on the problem size.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        Solver of the dual problems. See `jaxkern.solvers.solve_qp`.
    cache_size : float, default=200
        Memory for cached kernel values, in megabytes.
    shrinking : bool, default=True
        Whether the decomposition solver skips variables that remain on a bound.
    verbose : bool, optional
        Whether to show progress. By default, a slow fit shows it on a terminal.

    Returns
    -------
    SVM
        The fitted model. No warning is issued: `record.status` reports convergence.

    Raises
    ------
    ValueError
        If a concrete argument is invalid. Traced invalid data gives a NaN intercept instead.
    """
    settings = QPSettings(tol, max_iter, method, cache_size, shrinking, verbose)
    problem = build_training_problem("novelty", kernel, x, (), sample_weight)
    nu = _validate_nu(nu, problem.dtype)
    batches = problem.build_dual_problems(duals.build_one_class_dual, nu)
    problem, solutions = dual_solver.solve_homogeneous_duals(problem, batches, nu, start, settings)
    return build_model(problem, batches, solutions)


def validate_cost(C: Scalar, dtype: np.dtype) -> Array:
    """Return C, which may be infinite, in `dtype`, or raise ValueError."""
    return validation.validate_scalar(C, "C", "a positive number", lambda C: C > 0, dtype)


def _validate_nu(nu: Scalar, dtype: np.dtype) -> Array:
    return validation.validate_scalar(nu, "nu", "in (0, 1]", lambda nu: 0 < nu <= 1, dtype)


def _check_nu_feasible(nu: Array, problem: SVMTrainingProblem) -> Array | bool:
    limits = [duals.compute_max_nu(data) for data in problem.gather_batch_data()]
    max_nu = get_array_namespace(limits).concatenate(limits).min()
    return validation.check_condition(
        nu <= max_nu * (1 + 4 * np.finfo(problem.dtype).eps),
        lambda: (
            f"The specified nu is infeasible: nu={nu:g} exceeds {max_nu:.4g}, which is twice "
            "the weight fraction of the smaller class of a pair."
        ),
    )


def _expand_class_weights(class_weight: ArrayLike | None, problem: SVMTrainingProblem) -> Array:
    """Validate `class_weight`, and return the weight of each point's class."""
    count, labels = problem.index.class_count, problem.index.labels
    raw_weights = np.ones(count) if class_weight is None else class_weight
    weights = convert_concrete_to_numpy(validation.as_array(raw_weights, "class_weight"))
    validation.check_condition(
        weights.shape == (count,) and ((weights > 0) & (weights < np.inf)).all(),
        lambda: f"class_weight must have {count} finite, positive entries, got {weights}.",
    )
    xp = get_array_namespace(weights, labels)
    return xp.asarray(weights, problem.dtype)[xp.minimum(labels, count - 1)]
