"""Gradient-based learning of a kernel's hyperparameters and of a deep kernel's weights."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import Kernel, Linear
from jaxkern.kernels.hyperparameters import cast_float_leaves, get_hyperparameters
from jaxkern.models.psd_projection import check_positive_definite
from jaxkern.models.ridge.leave_one_out import compute_residuals
from jaxkern.models.statistics.dependence import compute_alignment
from jaxkern.models.training_set import TrainingSet
from jaxkern.pairwise import iterate_modules
from jaxkern.solvers.numerics import compute_column_norms
from jaxkern.support import float64_fallback, validation
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.chunked_loop import ChunkedLoop, run_loop
from jaxkern.support.custom_derivatives import reject_derivatives
from jaxkern.support.pickling import register_pickling
from jaxkern.support.sharding import fetch_to_host
from jaxkern.support.typing import Array, ArrayLike, PyTree

if TYPE_CHECKING:
    from optax import GradientTransformation

Objective = Literal["alignment", "leave_one_out"]

_LEARNING_RATE = 0.05
# The maximum relative rounding error of a loss, and of a column relative to its range.
_MAX_LOSS_ERROR, _MAX_CAST_ERROR = 2e-2, 1e-5


@register_pickling
class LearnedKernel(NamedTuple):
    """The result of `learn_kernel`.

    Attributes
    ----------
    kernel : Kernel
        The kernel at the step with the lowest loss.
    alpha : scalar array
        The ridge penalty at that step. Only the objective "leave_one_out" trains it.
    losses : array of shape (steps,)
        The loss before each step.
    """

    kernel: Kernel
    alpha: jax.Array
    losses: jax.Array


@convert_explicit_axes
@reject_derivatives
@float64_fallback.add_float64_fallback("x")
def learn_kernel(
    kernel: Kernel,
    x: PyTree,
    y: ArrayLike,
    objective: Objective = "alignment",
    *,
    alpha: float = 1.0,
    steps: int = 100,
    optimiser: "GradientTransformation | None" = None,
    verbose: bool | None = None,
) -> LearnedKernel:
    """Train all floating-point leaves of a kernel by gradient descent.

    Positive hyperparameters are trained in the log domain, so they stay positive. It works under
    `jit` and `vmap`, but not `grad`.

    Parameters
    ----------
    kernel : Kernel
        The initial kernel. Every hyperparameter must have a value.
    x : array of shape (n_samples, ...), or a pytree of such arrays
        The training points.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        Real targets. Encode more than two classes as one-hot rows.
    objective : {"alignment", "leave_one_out"}, default="alignment"
        "alignment" minimizes 1 minus the centered alignment with `y y'`, in linear memory.
        "leave_one_out" minimizes the mean squared leave-one-out residual of ridge regression, also
        trains `alpha`, and stores the Gram matrix.
    alpha : float, default=1.0
        The initial ridge penalty for "leave_one_out".
    steps : int, default=100
        The number of gradient steps.
    optimiser : optax.GradientTransformation, optional
        The default is Adam with a learning rate of 0.05.
    verbose : bool, optional
        Whether to show a progress bar. By default, a long run shows one on a terminal.

    Returns
    -------
    LearnedKernel
        The best kernel and penalty, and the loss history.
    """
    validation.check_choice("objective", objective, Objective)
    training = TrainingSet.from_inputs(kernel, x, None, symmetric=False)
    training.matrix.check_symmetry("The kernel's matrix")
    if objective != "alignment":
        check_positive_definite(kernel, f"{objective=}")
    penalty = validation.validate_positive_scalar(alpha, "alpha", training.dtype)
    targets, _ = training.validate_targets(y)
    if float64_fallback.is_float32_attempt():
        # The compiled loop receives its arrays in float32, without their cast residuals.
        arrays = jax.tree.leaves((training.points, validation.as_array(y, "y")))
        float64_fallback.check_resolved(all(map(_is_representable_in_float32, arrays)))
    loop = _GradientDescent(
        initial=cast_float_leaves((kernel, penalty), training.dtype),
        x=training.points,
        y=targets,
        is_positive=(*_get_positivity_flags(kernel), True),
        objective=objective,
        optimizer=_get_default_optimizer() if optimiser is None else optimiser,
        iteration_count=validation.validate_positive_integer(steps, "steps"),
    )
    learned, error = run_loop(loop, "Learning", verbose)
    float64_fallback.check_resolved(error <= _MAX_LOSS_ERROR)
    return learned


def _is_representable_in_float32(array: Array) -> bool:
    if array.dtype.itemsize <= 4 and jnp.issubdtype(array.dtype, jnp.floating):
        return True
    values = np.asarray(fetch_to_host(array), np.float64)
    ranges, errors = np.ptp(values, axis=0), abs(values - values.astype(np.float32))
    return bool(((ranges == 0) | (errors <= _MAX_CAST_ERROR * ranges)).all())


# The optimizer is a static field, so calls share an executable only if they share this object.
@functools.cache
def _get_default_optimizer() -> "GradientTransformation":
    import optax  # Slow to import, and needed only here.

    return optax.adam(_LEARNING_RATE)


def _get_positivity_flags(kernel: Kernel) -> list[bool]:
    """Return, for each of the kernel's leaves, whether it must not become negative."""
    positive_ids = set()
    for module in iterate_modules(kernel):
        for name, value, spec in get_hyperparameters(module):
            if value is None:
                raise ValueError(
                    f"{type(module).__name__}: {name} needs a value to train, got None."
                )
            positive_ids |= {id(value)} if spec.sign != "any" else set()
    return [id(leaf) in positive_ids for leaf in jax.tree.leaves(kernel)]


_Offsets = list[jax.Array | None]
"""For each floating-point leaf, the change in its value, or in its logarithm if it is positive."""


class _State(NamedTuple):
    offsets: _Offsets
    optimizer_state: PyTree
    best_offsets: _Offsets
    losses: jax.Array
    max_error: jax.Array
    """The largest relative rounding error of a loss so far."""


class _GradientDescent(ChunkedLoop):
    initial: tuple[Kernel, Array]
    x: PyTree
    y: jax.Array
    is_positive: tuple[bool, ...] = eqx.field(static=True)
    objective: Objective = eqx.field(static=True)
    optimizer: "GradientTransformation" = eqx.field(static=True)
    iteration_count: int = eqx.field(static=True)
    steps_per_chunk = 1

    @property
    def step_count(self) -> int:
        return self.iteration_count

    def init_state(self) -> _State:
        leaves = jax.tree.leaves(self.initial)
        zeros = [jnp.zeros_like(leaf) if eqx.is_inexact_array(leaf) else None for leaf in leaves]
        losses = jnp.full(self.step_count, np.inf, self.y.dtype)
        return _State(zeros, self.optimizer.init(zeros), zeros, losses, jnp.zeros_like(losses[0]))

    def make_step(self) -> Callable[[_State, jax.Array], _State]:
        def step(state: _State, index: jax.Array) -> _State:
            offsets = state.offsets
            (loss, error), gradient = jax.value_and_grad(self._compute_loss, has_aux=True)(offsets)
            arrays = jax.tree.leaves((loss, gradient))
            is_finite = jnp.array([jnp.isfinite(array).all() for array in arrays])
            select_best = functools.partial(jnp.where, loss < jnp.nanmin(state.losses))
            updates, optimizer_state = self.optimizer.update(
                gradient, state.optimizer_state, offsets
            )
            return _State(
                offsets=jax.tree.map(jnp.add, offsets, updates),
                optimizer_state=optimizer_state,
                best_offsets=jax.tree.map(select_best, offsets, state.best_offsets),
                losses=state.losses.at[index].set(loss),
                max_error=jnp.where(is_finite.all(), jnp.maximum(state.max_error, error), np.inf),
            )

        return step

    def compute_result(self, state: _State) -> tuple[LearnedKernel, jax.Array]:
        losses = state.losses * (1 if self.objective == "alignment" else self._target_scale**2)
        return LearnedKernel(*self._apply_offsets(state.best_offsets), losses), state.max_error

    def _apply_offsets(self, offsets: _Offsets) -> tuple[Kernel, jax.Array]:
        leaves, structure = jax.tree.flatten(self.initial)
        updated = (
            leaf if offset is None else leaf * jnp.exp(offset) if is_positive else leaf + offset
            for leaf, offset, is_positive in zip(leaves, offsets, self.is_positive, strict=True)
        )
        return jax.tree.unflatten(structure, updated)

    @property
    def _target_scale(self) -> jax.Array | float:
        """The divisor of y in the loss. Without it, Adam's epsilon would stall on small targets."""
        if self.objective != "alignment" and self.optimizer is not _get_default_optimizer():
            return 1.0
        scale = compute_column_norms(self.y.ravel()) / self.y.size**0.5
        return jnp.where(scale > 0, scale, 1)

    def _compute_loss(self, offsets: _Offsets) -> tuple[jax.Array, Array]:
        """Return the loss and its relative rounding error."""
        kernel, alpha = self._apply_offsets(offsets)
        if self.objective == "alignment":
            y = (self.y - self.y.mean(0)) / self._target_scale
            value, error = compute_alignment(kernel, self.x, Linear(), y)
            return float64_fallback.mask_unresolved(1 - value, error), error
        training = TrainingSet.from_inputs(kernel, self.x, None)
        residuals, error = compute_residuals(training, self.y / self._target_scale, alpha)
        return float64_fallback.mask_unresolved((residuals**2).mean(), error), error
