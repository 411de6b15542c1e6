"""Iteratively reweighted least squares (IRLS), for any weighted fit."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.solvers import losses, numerics, robust_scale
from jaxkern.solvers.callbacks import ModelCallbacks, prepare_data
from jaxkern.support import callables, devices, validation
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import UNOPTIMIZED
from jaxkern.support.convergence import ConvergenceInfo, compute_progress_fraction
from jaxkern.support.custom_derivatives import reject_derivatives
from jaxkern.support.float64_fallback import add_float64_fallback
from jaxkern.support.iterative_solver import Solver, run_solver
from jaxkern.support.pickling import register_pickling
from jaxkern.support.sharding import replicate_array
from jaxkern.support.tracers import convert_concrete_to_numpy
from jaxkern.support.typing import Array, ArrayLike, PyTree, Scalar


@register_pickling
class IRLSResult(NamedTuple):
    """The result of `irls`.

    Attributes
    ----------
    model : pytree
        The fitted model, with the structure of `start`.
    weights : array of shape (n,)
        The robustness weight of each point, from 0 to 1. It does not include `sample_weight`.
    scale : scalar array
        The scale by which the residuals were divided.
    record : ConvergenceInfo
        Its residual is the weighted root mean square change of the residual norms in the last
        iteration, divided by `scale`.
    """

    model: PyTree
    weights: jax.Array
    scale: jax.Array
    record: ConvergenceInfo


@convert_explicit_axes
@reject_derivatives
@add_float64_fallback("data", "start")
def irls(
    fit: Callable[[PyTree, jax.Array, PyTree], PyTree],
    residuals: Callable[[PyTree, PyTree], jax.Array],
    data: PyTree,
    start: PyTree,
    *,
    loss: losses.Loss = "log_cosh",
    scale: Scalar | None = None,
    least_scale: Callable[[PyTree], jax.Array] | None = None,
    sample_weight: ArrayLike | None = None,
    noise: Scalar = 0.0,
    tol: Scalar | None = None,
    max_iter: int = 100,
    verbose: bool | None = None,
) -> IRLSResult:
    """Minimize ``sum_i w_i loss(|residual_i| / scale)`` by iteratively reweighted least squares.

    It works under `jit` and `vmap`, and is not differentiable.

    Parameters
    ----------
    fit : callable
        ``fit(data, weights, previous_model)`` returns the weighted least-squares model.
    residuals : callable
        ``residuals(data, model)`` returns an array of shape (n,) or (n, d).
    data : pytree of arrays
        The first argument of both functions.
    start : pytree of arrays
        The initial model.
    loss : {"log_cosh", "huber", "absolute", "squared"} or callable, default="log_cosh"
        A callable is a differentiable JAX function of one scalar.
    scale : float, optional
        The positive scale of the residuals. By default, each iteration estimates it from the median
        residual norm.
    least_scale : callable, optional
        ``least_scale(model)`` returns a lower bound for the estimated scale.
    sample_weight : array of shape (n,), optional
        The non-negative weights w.
    noise : float, default=0.0
        The rounding error of a residual. It is a lower bound for the estimated scale, and a smaller
        change of the residuals counts as convergence.
    tol : float, optional
        The change of the residuals, divided by the scale, to reach. The default is 1e-3 in float32
        and 1e-6 in float64.
    max_iter : int, default=100
        The maximum number of calls of `fit`.
    verbose : bool, optional
        Whether to show a progress bar. By default, a slow solve shows one on a terminal.

    Returns
    -------
    IRLSResult
        The `model`, the `weights`, the `scale` and the convergence `record`.
    """
    data, start = prepare_data(data), jax.tree.map(lambda leaf: jnp.asarray(leaf) * 1.0, start)
    callbacks = ModelCallbacks(callables.Function(fit), callables.Function(residuals))
    norms = jax.eval_shape(ModelCallbacks.compute_residual_norms, callbacks, data, start)
    dtype = np.dtype(norms.dtype)
    weights = validation.validate_sample_weight(sample_weight, len(norms), dtype)
    rule = ReweightingRule(
        sample_weight=weights,
        scale=None if scale is None else validation.validate_positive_scalar(scale, "scale", dtype),
        noise=validation.validate_non_negative_scalar(noise, "noise", dtype),
        tol=validation.validate_tolerance(tol, dtype, 1e-3, 1e-6),
        max_iter=np.int32(validation.validate_positive_integer(max_iter, "max_iter")),
        loss=losses.get_loss_function(loss),
        dimension=callbacks.get_residual_dimension(data, start),
    )
    callbacks = callbacks.attach_fingerprint(_refit_model, data, weights, start)
    solver = _IRLSSolver(rule, callbacks, data, least_scale)
    return run_solver(solver, start, devices.get_device(data), "Reweighting", verbose)


def _refit_model(
    callbacks: ModelCallbacks, data: PyTree, weights: Array, previous: PyTree
) -> tuple[PyTree, jax.Array]:
    """Return the weighted fit in the dtypes of `previous`, and its residual norms."""
    model = callbacks.fit_model(data, weights, previous)
    model = jax.tree.map(lambda new, old: new.astype(old.dtype), model, previous)
    return model, callbacks.compute_residual_norms(data, model)


class ReweightingRule(eqx.Module):
    """The validated arguments of `irls` that turn residuals into weights."""

    sample_weight: Array
    scale: Scalar | None
    noise: Scalar
    tol: Scalar
    max_iter: np.int32
    loss: losses.LossFunction = eqx.field(static=True)
    dimension: int = eqx.field(static=True)
    """The number of components of a residual."""


class Iterate(NamedTuple):
    """A model, the norms of its residuals, and a lower bound for their estimated scale."""

    model: PyTree
    residual_norms: jax.Array
    min_scale: jax.Array | None


class ReweightingState(NamedTuple):
    """The state of a `ReweightingSolver`."""

    iterate: Iterate
    weights: jax.Array
    scale: jax.Array
    record: ConvergenceInfo
    done: jax.Array
    progress: Array


class ReweightingSolver(Solver[PyTree, ReweightingState, IRLSResult]):
    """IRLS, for a subclass that defines the weighted fit."""

    rule: ReweightingRule
    first_chunk_steps = 1

    @abc.abstractmethod
    def create_initial_iterate(self, problem: PyTree) -> Iterate:
        """Return the iterate before the first fit."""

    @abc.abstractmethod
    def fit_iterate(self, weights: Array, previous: Iterate) -> Iterate:
        """Return the weighted least-squares fit. Concrete `weights` are a NumPy array."""

    def init(self, problem: PyTree) -> ReweightingState:
        iterate = self.create_initial_iterate(problem)
        return _update_state(self.rule, iterate, iterate, self.rule.sample_weight, np.int32(-1))

    def step(
        self, problem: PyTree, state: ReweightingState, _: None
    ) -> tuple[ReweightingState, None]:
        weights = convert_concrete_to_numpy(replicate_array(state.weights))
        weights = self.rule.sample_weight * weights
        iterate, iterations = self.fit_iterate(weights, state.iterate), state.record.iterations
        return _update_state(self.rule, iterate, state.iterate, weights, iterations), None

    def finish(self, problem: PyTree, state: ReweightingState) -> IRLSResult:
        return IRLSResult(state.iterate.model, state.weights, state.scale, state.record)


class _IRLSSolver(ReweightingSolver):
    """The problem is the initial model."""

    callbacks: ModelCallbacks
    data: PyTree
    get_min_scale: Callable[[PyTree], jax.Array] | None = eqx.field(static=True)

    def create_initial_iterate(self, problem: PyTree) -> Iterate:
        return self._create_iterate(
            problem, self.callbacks.compute_residual_norms(self.data, problem)
        )

    def fit_iterate(self, weights: Array, previous: Iterate) -> Iterate:
        return self._create_iterate(
            *_refit_model(self.callbacks, self.data, weights, previous.model)
        )

    def _create_iterate(self, model: PyTree, norms: jax.Array) -> Iterate:
        if self.get_min_scale is None:
            return Iterate(model, norms, None)
        return Iterate(model, norms, jnp.asarray(self.get_min_scale(model), norms.dtype))


@jit(compiler_options=UNOPTIMIZED)
def _update_state(
    rule: ReweightingRule, iterate: Iterate, previous: Iterate, weights: Array, iterations: Array
) -> ReweightingState:
    """Return the state after a fit with `weights`. `iterations=-1` gives the initial state."""
    norms, scale, iterations = (
        iterate.residual_norms,
        _estimate_scale(rule, iterate),
        iterations + 1,
    )
    changes = jnp.where(weights > 0, (norms - previous.residual_norms) / scale, 0)
    change = jnp.where(iterations > 0, jnp.sqrt((weights * changes**2).sum() / weights.sum()), 1)
    is_unchanged = jax.tree.leaves(jax.tree.map(_is_within_rounding, iterate.model, previous.model))
    converged = (change <= rule.tol + rule.noise / scale) | jnp.stack(is_unchanged).all()
    converged &= iterations > 0
    return ReweightingState(
        iterate=iterate,
        weights=losses.compute_irls_weights(rule.loss, norms / scale),
        scale=scale,
        record=ConvergenceInfo.from_flags(converged, iterations, change),
        done=converged | jnp.isnan(change) | (iterations >= rule.max_iter),
        progress=compute_progress_fraction(1, change, rule.tol),
    )


def _estimate_scale(rule: ReweightingRule, iterate: Iterate) -> jax.Array:
    if rule.scale is not None:
        return jnp.asarray(rule.scale)
    _, norms, min_scale = iterate
    scale = robust_scale.estimate_robust_scale(norms, rule.sample_weight, rule.dimension)
    scale = scale if min_scale is None else jnp.maximum(scale, min_scale)
    # If the median residual is zero, the nonzero residuals must still get distinct weights.
    min_norm = jnp.where((norms > 0) & (rule.sample_weight > 0), norms, np.inf).min()
    fallback = jnp.where(min_norm < np.inf, jnp.finfo(norms.dtype).eps * min_norm, 1)
    return jnp.maximum(jnp.where(scale + rule.noise > 0, scale, fallback), rule.noise)


def _is_within_rounding(new: jax.Array, old: jax.Array) -> jax.Array:
    return numerics.is_negligible(abs(new - old).max(), abs(new).max())
