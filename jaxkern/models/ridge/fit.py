"""Kernel ridge regression, and the selection of its solver."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxkern.linalg import (
    DenseOperator,
    LinearOperator,
)
from jaxkern.models.kernel_expansion import KernelExpansion
from jaxkern.models.landmarks import Landmarks, Sampling
from jaxkern.models.ridge.exact import (
    Solve,
    SolverOptions,
    prepare_cholesky,
    prepare_conjugate_gradient,
)
from jaxkern.models.ridge.nystroem import prepare_nystroem
from jaxkern.models.training_set import KernelOrMatrix, TrainingSet
from jaxkern.solvers import LinearSolution
from jaxkern.support import validation
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.convergence import ConvergenceInfo, SolverStatus
from jaxkern.support.devices import TuningTable, get_device, get_operand_profile
from jaxkern.support.float64_fallback import add_float64_fallback, check_resolved
from jaxkern.support.host_computation import (
    compute_on_host,
    resize_array,
    round_up_column_count,
)
from jaxkern.support.memory import get_available_bytes, reshape_array
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import contains_tracer, get_array_namespace
from jaxkern.support.typing import Array, ArrayLike, PyTree

RidgeRoute = Literal["auto", "cholesky", "cg"]

_MAX_CHOLESKY_ROWS = TuningTable(cpu=4096, default=16384)
_CHOLESKY_MATRIX_COUNT = 6
# Up to this size, storing a matrix takes less time than compiling matrix-free solvers.
_MAX_SMALL_MATRIX_BYTES = 2**30


@register_pickling
class RidgeModel(eqx.Module):
    """A kernel ridge regression, as returned by `fit_kernel_ridge`.

    Attributes
    ----------
    expansion : KernelExpansion
        The fitted function. Its `weights` are the dual coefficients.
    record : ConvergenceInfo
        The outcome of the linear solve, with the largest relative residual among the targets.
    """

    expansion: KernelExpansion
    record: ConvergenceInfo

    @property
    def stagnated(self) -> Array:
        """Whether rounding error or overflow left the residual above `tol`."""
        return self.record.has_status(SolverStatus.ROUNDING_LIMITED, SolverStatus.NON_FINITE)

    @property
    def is_indefinite(self) -> Array:
        """Whether conjugate gradients detected that `K + alpha I` is not positive definite."""
        return self.record.has_status(SolverStatus.INDEFINITE)

    def predict(self, x: PyTree) -> jax.Array:
        """Predict the targets.

        Parameters
        ----------
        x : array of shape (n_samples, ...), or a pytree of such arrays
            The points. For a precomputed kernel, their kernel values at the training points.

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_targets)
            The predictions.
        """
        return self.expansion(x)


@convert_explicit_axes
@add_float64_fallback("x")
def fit_kernel_ridge(
    kernel: KernelOrMatrix,
    x: PyTree,
    y: ArrayLike,
    alpha: ArrayLike = 1.0,
    *,
    route: RidgeRoute = "auto",
    landmarks: ArrayLike | None = None,
    sampling: Sampling = "uniform",
    sample_weight: ArrayLike | None = None,
    key: int | jax.Array = 0,
    tol: float | None = None,
    max_iter: int = 1000,
    verbose: bool | None = None,
) -> RidgeModel:
    """Fit a kernel ridge regression, with no intercept.

    It minimizes `sum_i w_i |y_i - f(x_i)|^2 + alpha |f|^2`. The solution is exact unless
    `landmarks` restricts f to the span of the landmarks.

    Parameters
    ----------
    kernel : Kernel or "precomputed"
        Any kernel from `jaxkern.kernels`.
    x : array of shape (n_samples, ...), or a pytree of such arrays
        The training points. With "precomputed", their (n_samples, n_samples) Gram matrix.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        The targets.
    alpha : float or array of shape (n_targets,), default=1.0
        The non-negative penalty. With one value per target, each target takes a separate solve.
    route : {"auto", "cholesky", "cg"}, default="auto"
        The solver of an exact fit. "cholesky" factors the Gram matrix, and returns the
        least-squares solution if that fails. "cg" runs conjugate gradients, and stores only a
        low-rank preconditioner. "auto" uses "cholesky" up to 4096 points, or 16,384 on a GPU.
    landmarks : int or int array of shape (n_landmarks,), optional
        The number of landmarks, or their row indices in `x`, where -1 is padding. By default all
        points are used.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How to draw an integer number of `landmarks`: uniformly, or by randomly pivoted Cholesky.
    sample_weight : array of shape (n_samples,), optional
        Non-negative weights. An integer weight is equivalent to repeating the point.
    key : int or JAX key, default=0
        The source of randomness.
    tol : float, optional
        The relative residual of the linear solve. The default is 1e-6 in float64. In float32 it is
        1e-4, or 1e-3 with `landmarks`.
    max_iter : int, default=1000
        The maximum number of iterations in each conjugate gradient solve.
    verbose : bool, optional
        Whether to show a progress bar. By default, a long run shows one on a terminal.

    Returns
    -------
    RidgeModel
        The fitted model, a pytree. Check `record.converged`.

    Raises
    ------
    TooLargeError
        If the matrices of `route` or `landmarks` do not fit in memory.

    Notes
    -----
    Three decisions depend on computed values, and so need an eager call:

    - If float32 cannot reach `tol`, the fit is repeated in float64. Under a JAX transform,
      `stagnated` is true instead.
    - If conjugate gradients fail, `route="auto"` uses Cholesky, provided that the matrix fits in
      memory. Under a transform, `record.status` reports the failure instead.
    - A fit on landmarks stops refining at `tol`. Under a transform it takes all four refinement
      steps, so its result can differ within `tol`.
    """
    training = TrainingSet.from_inputs(kernel, x, sample_weight)
    targets, shape = training.validate_targets(y)
    alphas = validate_alphas(alpha, targets.shape[1], training.dtype)
    options = validate_options(training.dtype, landmarks, key, tol, max_iter, verbose)
    selected = Landmarks.from_training_set(training, landmarks, sampling, key)
    solver = RidgeSolver.from_landmarks(selected, alphas, route, options)
    coefficients, record = solver.prepare_solve(training.weights)(targets)
    coefficients = reshape_array(coefficients, (len(coefficients), *shape[1:]))
    expansion = selected.create_expansion(coefficients)
    return RidgeModel(expansion, record.require_condition(training.is_symmetric))


def validate_options(
    dtype: np.dtype,
    landmarks: ArrayLike | None,
    key: int | jax.Array,
    tol: float | None,
    max_iter: int,
    verbose: bool | None,
) -> SolverOptions:
    """Return these arguments of `fit_kernel_ridge`, with the default `tol` resolved."""
    float32_tol = 1e-4 if landmarks is None else 1e-3
    tolerance = validation.validate_tolerance(tol, dtype, float32_tol, 1e-6)
    return SolverOptions(key, tolerance, max_iter, verbose)


def validate_alphas(alpha: ArrayLike, target_count: int, dtype: np.dtype) -> list[Array]:
    """Return one non-negative penalty, or one per target, or raise ValueError."""
    values = validation.as_array(alpha, "alpha").ravel()
    if len(values) not in (1, target_count):
        raise ValueError(f"y has {target_count} targets, but alpha has {len(values)} values.")
    return [validation.validate_non_negative_scalar(value, "alpha", dtype) for value in values]


class RidgeSolver(NamedTuple):
    """The part of a fit that depends on neither the weights nor the targets."""

    features: LinearOperator
    """The matrix that maps coefficients to predictions at the training points."""
    alphas: list[Array]
    options: SolverOptions
    prepare: Callable[[LinearOperator, SolverOptions, Array, Array], Solve]
    """Takes `features`, `options`, the weights and one penalty."""

    @classmethod
    def from_landmarks(
        cls, landmarks: Landmarks, alphas: list[Array], route: RidgeRoute, options: SolverOptions
    ) -> "RidgeSolver":
        """Select a method on the host, and store the matrix if that method should."""
        validation.check_choice("route", route, RidgeRoute)
        training, matrix = landmarks.training, landmarks.training.matrix
        if landmarks.indices is not None:
            prepare = functools.partial(prepare_nystroem, landmarks, *landmarks.compute_whitening())
            return cls(landmarks.build_feature_matrix(), alphas, options, prepare)
        if route == "cg":
            return cls(matrix, alphas, options, prepare_conjugate_gradient)
        if route == "auto" and training.size > _MAX_CHOLESKY_ROWS[get_operand_profile(matrix)]:
            is_small = training.size**2 * training.dtype.itemsize <= _MAX_SMALL_MATRIX_BYTES
            if training.fits_in_memory and (is_small or matrix.should_materialize()):
                matrix = DenseOperator(matrix.to_array())
            return cls(matrix, alphas, options, functools.partial(_prepare_with_fallback, training))
        training.check_memory(
            _CHOLESKY_MATRIX_COUNT * training.size**2,
            f"A Cholesky solve of {training.size:,} points",
            "Use route='cg', or set landmarks.",
        )
        return cls(DenseOperator(matrix.to_array()), alphas, options, prepare_cholesky)

    def prepare_solve(self, weights: Array) -> Solve:
        """Return the solve for these weights. With one penalty, its calls share the setup."""
        prepare = functools.partial(self.prepare, self.features, self.options, weights)
        shared_solve = prepare(self.alphas[0]) if len(self.alphas) == 1 else None

        def solve_targets(y: jax.Array) -> LinearSolution:
            if shared_solve is None:
                pairs = zip(self.alphas, compute_on_host(_split_columns, y), strict=True)
                solutions = [prepare(alpha)(column) for alpha, column in pairs]
                solution = compute_on_host(_concatenate_solutions, solutions)
            else:
                width = round_up_column_count(y.shape[1], (self.features, weights, y))
                x, record = shared_solve(resize_array(y, (len(y), width)))
                solution = LinearSolution(resize_array(x, (len(x), y.shape[1])), record)
            statuses = SolverStatus.ROUNDING_LIMITED, SolverStatus.NON_FINITE
            check_resolved(~solution.record.has_status(*statuses))
            return solution

        return solve_targets


def _prepare_with_fallback(
    training: TrainingSet,
    matrix: LinearOperator,
    options: SolverOptions,
    weights: Array,
    alpha: Array,
) -> Solve:
    """Prepare conjugate gradients, which an eager solve replaces by Cholesky if they fail."""
    solve = prepare_conjugate_gradient(matrix, options, weights, alpha)

    def solve_targets(y: jax.Array) -> LinearSolution:
        solution = solve(y)
        if _should_fall_back_to_cholesky(solution, training):
            return prepare_cholesky(matrix, options, weights, alpha)(y)
        return solution

    return solve_targets


def _should_fall_back_to_cholesky(solution: LinearSolution, training: TrainingSet) -> bool:
    """Return whether an eager solve failed, other than by rounding, and the dense matrices fit."""
    if contains_tracer(solution) or training.matrix.mesh:
        return False
    if solution.record.has_status(SolverStatus.CONVERGED, SolverStatus.ROUNDING_LIMITED):
        return False
    required_bytes = _CHOLESKY_MATRIX_COUNT * training.size**2 * training.dtype.itemsize
    return required_bytes <= get_available_bytes(get_device(training.matrix))


def _split_columns(y: Array) -> list[Array]:
    return get_array_namespace(y).split(y, y.shape[1], 1)


def _concatenate_solutions(solutions: list[LinearSolution]) -> LinearSolution:
    xp, (columns, records) = get_array_namespace(solutions), zip(*solutions, strict=True)
    # Statuses are ordered by severity, so the maximum of each field is the worst case.
    record = jax.tree.map(lambda *values: xp.stack(values).max(), *records)
    return LinearSolution(xp.hstack(columns), record)
