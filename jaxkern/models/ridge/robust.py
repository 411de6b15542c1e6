"""Robust kernel regression, by iteratively reweighted ridge regression."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.models.landmarks import Landmarks, Sampling
from jaxkern.models.ridge.fit import (
    RidgeModel,
    RidgeRoute,
    RidgeSolver,
    fit_kernel_ridge,
    validate_alphas,
    validate_options,
)
from jaxkern.models.training_set import KernelOrMatrix, TrainingSet
from jaxkern.solvers.callbacks import compute_row_norms
from jaxkern.solvers.irls_solver import Iterate, ReweightingRule, ReweightingSolver
from jaxkern.solvers.losses import Loss, LossFunction, compute_irls_weights, get_loss_function
from jaxkern.solvers.numerics import RANK_EPS_MULTIPLE
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.convergence import ConvergenceInfo
from jaxkern.support.custom_derivatives import reject_derivatives
from jaxkern.support.float64_fallback import add_float64_fallback
from jaxkern.support.iterative_solver import run_solver_stepwise
from jaxkern.support.order_statistics import compute_weighted_median, compute_weighted_quantile
from jaxkern.support.sharding import replicate_array
from jaxkern.support.tracers import convert_concrete_to_numpy
from jaxkern.support.typing import Array, ArrayLike, PyTree
from jaxkern.support.validation import validate_positive_integer, validate_tolerance

_TOLERANCES = 1e-2, 1e-4
# The median of |z| for a standard normal z.
_NORMAL_MEDIAN_RESIDUAL = 0.6745
# The initial scale is at most this multiple of this quantile of the absolute deviations.
_MAX_QUANTILE_RATIO, _TRIM_QUANTILE = 1e4, 0.75


class RobustRidgeModel(RidgeModel):
    """A robust kernel regression, as returned by `fit_robust_ridge`.

    Attributes
    ----------
    expansion : KernelExpansion
        The fitted function.
    record : ConvergenceInfo
        The outcome of the last linear solve.
    weights : array of shape (n_samples,)
        The robustness weights, from 0 for a gross outlier to 1, without `sample_weight`.
    scale : scalar array
        The estimated standard deviation of the noise.
    reweighting : ConvergenceInfo
        The outcome of the reweighting iteration.
    """

    weights: jax.Array
    scale: jax.Array
    reweighting: ConvergenceInfo


@convert_explicit_axes
@reject_derivatives
@add_float64_fallback("x")
def fit_robust_ridge(
    kernel: KernelOrMatrix,
    x: PyTree,
    y: ArrayLike,
    alpha: ArrayLike = 1.0,
    *,
    loss: Loss = "huber",
    sample_weight: ArrayLike | None = None,
    rounds: int = 100,
    route: RidgeRoute = "auto",
    landmarks: ArrayLike | None = None,
    sampling: Sampling = "uniform",
    key: int | jax.Array = 0,
    tol: float | None = None,
    max_iter: int = 1000,
    verbose: bool | None = None,
) -> RobustRidgeModel:
    """Fit a kernel ridge regression with a loss that is quadratic only for small residuals.

    It repeats `fit_kernel_ridge` with weights derived from `loss(residual / scale)`. The scale is
    estimated from the median residual. It stays above the shrinkage due to `alpha`, which would
    otherwise classify inliers as outliers. All targets share one weight per point. It works under
    `jit` and `vmap`, but not `grad`.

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
    loss : str or callable, default="huber"
        The loss, as in `jaxkern.solvers.irls`.
    sample_weight : array of shape (n_samples,), optional
        Non-negative weights. An integer weight is equivalent to repeating the point.
    rounds : int, default=100
        The maximum number of reweighting iterations.
    route : {"auto", "cholesky", "cg"}, default="auto"
        The solver of an exact fit. "cholesky" factors the Gram matrix, and returns the
        least-squares solution if that fails. "cg" runs conjugate gradients, and stores only a
        low-rank preconditioner. "auto" uses "cholesky" up to 4096 points, or 16,384 on a GPU.
    landmarks : int or int array of shape (n_landmarks,), optional
        The number of landmarks, or their row indices in `x`, where -1 is padding. By default all
        points are used.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How to draw an integer number of `landmarks`: uniformly, or by randomly pivoted Cholesky.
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
    RobustRidgeModel
        The fitted model, a pytree. Check `record.converged` and `reweighting.converged`.

    Notes
    -----
    The notes of `fit_kernel_ridge` on eager and traced calls apply to each weighted fit.
    """
    training = TrainingSet.from_inputs(kernel, x, sample_weight)
    targets, _ = training.validate_targets(y)
    alphas = validate_alphas(alpha, targets.shape[1], training.dtype)
    options = validate_options(training.dtype, landmarks, key, tol, max_iter, verbose)
    loss, max_rounds = get_loss_function(loss), validate_positive_integer(rounds, "rounds")
    selected = Landmarks.from_training_set(training, landmarks, sampling, key)
    start, noise, median_weight = _summarize_targets(targets, training.weights, loss)
    median_weight = convert_concrete_to_numpy(median_weight)
    rule = ReweightingRule(
        sample_weight=training.weights,
        scale=None,
        noise=noise,
        tol=validate_tolerance(None, training.dtype, *_TOLERANCES),
        max_iter=np.int32(max_rounds),
        loss=loss,
        dimension=targets.shape[1],
    )
    ridge = RidgeSolver.from_landmarks(selected, alphas, route, options)
    solver = _RobustRidgeSolver(rule, ridge, targets, median_weight)
    result = run_solver_stepwise(solver, start, "Reweighting", None)
    weights = training.weights * (convert_concrete_to_numpy(result.weights) / median_weight)
    # The final fit stores its own matrix, whose landmarks exclude the points of zero weight.
    del ridge, solver
    model = fit_kernel_ridge(
        kernel,
        x,
        y,
        alpha,
        route=route,
        landmarks=landmarks,
        sampling=sampling,
        sample_weight=weights,
        key=key,
        tol=tol,
        max_iter=max_iter,
        verbose=verbose,
    )
    return RobustRidgeModel(
        model.expansion, model.record, result.weights, result.scale, result.record
    )


class _RobustRidgeSolver(ReweightingSolver):
    """The problem is the initial iterate. A model is its predictions and its `min_scale`."""

    ridge: RidgeSolver
    targets: jax.Array
    median_weight: Array
    """The loss's weight at the median residual. Dividing by it preserves the meaning of alpha."""

    def create_initial_iterate(self, problem: Iterate) -> Iterate:
        return problem

    def fit_iterate(self, weights: Array, previous: Iterate) -> Iterate:
        solve, features = (
            self.ridge.prepare_solve(weights / self.median_weight),
            self.ridge.features,
        )
        predictions = features @ solve(self.targets).x
        smoothed = features @ solve(replicate_array(predictions)).x
        return _create_next_iterate(
            self.targets, predictions, smoothed, weights, previous.min_scale
        )


@jit(static_argnames="loss", compiler_options=UNOPTIMIZED)
def _summarize_targets(
    targets: jax.Array, weights: Array, loss: LossFunction
) -> tuple[Iterate, jax.Array, jax.Array]:
    """Return the initial iterate, a residual's rounding error and the weight of a median one."""
    columns = jnp.hstack([targets, abs(targets).max(1, keepdims=True)])
    all_medians = jax.vmap(compute_weighted_median, (1, None))(columns, weights)
    medians, magnitude = all_medians[:-1], all_medians[-1]
    deviations = jnp.where(weights > 0, abs(targets - medians).max(1), 0)
    # If an extreme target set the initial scale, the iteration would end before it had decayed.
    quantile = compute_weighted_quantile(deviations, weights, _TRIM_QUANTILE * weights.sum())
    limit = jnp.where(quantile > 0, _MAX_QUANTILE_RATIO * quantile, np.inf)
    predictions = jnp.broadcast_to(medians, targets.shape)
    return (
        _create_iterate(targets, predictions, jnp.minimum(deviations.max(), limit)),
        RANK_EPS_MULTIPLE * jnp.finfo(targets.dtype).eps * magnitude,
        compute_irls_weights(loss, jnp.full(1, _NORMAL_MEDIAN_RESIDUAL, targets.dtype)),
    )


@jit(compiler_options=UNOPTIMIZED)
def _create_next_iterate(
    targets: jax.Array,
    predictions: jax.Array,
    smoothed_predictions: jax.Array,
    weights: Array,
    last_min_scale: jax.Array,
) -> Iterate:
    shrinkage = jnp.where(weights[:, None] > 0, abs(predictions - smoothed_predictions), 0).max()
    # The geometric mean with the last value prevents the scale and the weights from oscillating.
    return _create_iterate(targets, predictions, jnp.sqrt(shrinkage) * jnp.sqrt(last_min_scale))


def _create_iterate(targets: jax.Array, predictions: jax.Array, min_scale: jax.Array) -> Iterate:
    residuals = targets - predictions
    # The norm of a vector overflows where an absolute value does not.
    norms = compute_row_norms(residuals[:, 0] if residuals.shape[1] == 1 else residuals)
    return Iterate((predictions, min_scale), norms, min_scale)
