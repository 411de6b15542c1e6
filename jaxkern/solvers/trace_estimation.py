"""Traces of matrix functions, by stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017).

As in Hutch++ (Meyer and others, 2021), the dominant subspace is summed exactly over a basis,
because it would contribute most of the variance.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import linalg
from jaxkern.linalg import LinearOperator, multiply_matrix
from jaxkern.solvers.numerics import compute_column_norms
from jaxkern.support import chunked_loop, padding, tracers, validation
from jaxkern.support.api_boundary import convert_explicit_axes, use_standard_promotion
from jaxkern.support.compilation import jit
from jaxkern.support.compiler_options import LIGHTLY_OPTIMIZED, UNOPTIMIZED
from jaxkern.support.custom_derivatives import reject_tangents, stop_gradients
from jaxkern.support.float64_fallback import add_float64_fallback, check_resolved
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import ArrayLike, PyTree, Scalar

_BREAKDOWN_EPS_MULTIPLE = 64
"""A probe has spanned an invariant subspace if its next vector is within this multiple of eps."""
_RELATIVE_TOLERANCE = 1e-3
"""The rounding bias may exceed the standard error by this fraction of the value."""

_SpectralFunction = Callable[[jax.Array], jax.Array]


@register_pickling
class TraceEstimate(NamedTuple):
    """The result of `trace`, `log_determinant` and `effective_dimension`.

    Attributes
    ----------
    value : scalar array
        The estimate.
    error : scalar array
        The standard error over the probes, plus the bias that rounding errors may cause.
    truncation : scalar array
        The change of `value` over the second half of the steps. Increase `steps` unless it is well
        below `error`.
    """

    value: jax.Array
    error: jax.Array
    truncation: jax.Array


@convert_explicit_axes
@add_float64_fallback("matrix")
def trace(
    matrix: LinearOperator | ArrayLike,
    function: Callable[[jax.Array], jax.Array] | None = None,
    *,
    probes: int = 32,
    steps: int = 64,
    key: int | jax.Array = 0,
    verbose: bool | None = None,
) -> TraceEstimate:
    """Estimate tr f(A), the sum of f over the eigenvalues of a symmetric matrix A.

    It takes `steps` products with blocks of ``2 * probes`` columns, and stores a few such blocks.
    It works under `jit` and `vmap`. `value` has a first derivative, which the same probes estimate.

    Parameters
    ----------
    matrix : LinearOperator or array of shape (n, n)
        A. Only its products are used, so any pytree with `shape`, `dtype` and `@` is accepted.
    function : callable, optional
        f, an elementwise JAX function. The default is the identity, which needs only one step.
    probes : int, default=32
        The number of random probe vectors.
    steps : int, default=64
        The number of Lanczos steps for each probe.
    key : int or JAX key, default=0
        The seed of the probes.
    verbose : bool, optional
        Whether to show a progress bar. By default, a slow call shows one on a terminal.

    Returns
    -------
    TraceEstimate
        The `value`, its `error` and its `truncation`.
    """
    operator = linalg.as_symmetric_operator(matrix, "matrix", matrix_free=True)
    probes = validation.validate_positive_integer(probes, "probes")
    steps = 1 if function is None else validation.validate_positive_integer(steps, "steps")
    constant, evaluate = stop_gradients(operator), function or _get_nodes
    start, weights = _draw_probes(constant, validation.as_key(key), probes)
    loop = _LanczosLoop(constant, start, None, steps)
    diagonals, off_diagonals, _ = chunked_loop.run_loop(loop, "Lanczos steps", verbose)
    rules, node_error = _compute_quadrature_rules(diagonals, off_diagonals)
    main_rule, *other_rules = (rule._replace(nodes=evaluate(rule.nodes)) for rule in rules)
    (value, error, truncation), is_resolved = _summarize_probes(
        main_rule, *stop_gradients(other_rules), weights, node_error, probes
    )
    check_resolved(is_resolved)
    if tracers.contains_tracer(operator):
        value += _create_derivative_term(operator, start, weights, evaluate, steps)
    return TraceEstimate(value, error, truncation)


@convert_explicit_axes
def log_determinant(
    matrix: LinearOperator | ArrayLike,
    shift: Scalar = 0.0,
    *,
    probes: int = 32,
    steps: int = 64,
    key: int | jax.Array = 0,
    verbose: bool | None = None,
) -> TraceEstimate:
    """Estimate log det(K + shift I), where the sum is positive definite.

    It works under `jit`, `vmap` and `grad`. See `trace` for the method.

    Parameters
    ----------
    matrix : LinearOperator or array of shape (n, n)
        The symmetric matrix K. Only its products are used.
    shift : float, default=0.0
        The term on the diagonal.
    probes : int, default=32
        The number of random probe vectors.
    steps : int, default=64
        The number of Lanczos steps for each probe.
    key : int or JAX key, default=0
        The seed of the probes.
    verbose : bool, optional
        Whether to show a progress bar. By default, a slow call shows one on a terminal.

    Returns
    -------
    TraceEstimate
        The `value`, its `error` and its `truncation`.
    """
    function = functools.partial(_compute_shifted_log, shift)
    return trace(matrix, function, probes=probes, steps=steps, key=key, verbose=verbose)


@convert_explicit_axes
def effective_dimension(
    matrix: LinearOperator | ArrayLike,
    alpha: Scalar,
    *,
    probes: int = 32,
    steps: int = 64,
    key: int | jax.Array = 0,
    verbose: bool | None = None,
) -> TraceEstimate:
    """Estimate tr(K (K + alpha I)^-1), the degrees of freedom of a ridge regression.

    It works under `jit`, `vmap` and `grad`. See `trace` for the method.

    Parameters
    ----------
    matrix : LinearOperator or array of shape (n, n)
        The positive semi-definite matrix K. Only its products are used.
    alpha : float
        The positive ridge penalty.
    probes : int, default=32
        The number of random probe vectors.
    steps : int, default=64
        The number of Lanczos steps for each probe.
    key : int or JAX key, default=0
        The seed of the probes.
    verbose : bool, optional
        Whether to show a progress bar. By default, a slow call shows one on a terminal.

    Returns
    -------
    TraceEstimate
        The `value`, its `error` and its `truncation`.
    """
    function = functools.partial(_compute_shrinkage, alpha)
    return trace(matrix, function, probes=probes, steps=steps, key=key, verbose=verbose)


def _get_nodes(nodes: jax.Array) -> jax.Array:
    return nodes


@jit
def _compute_shifted_log(shift: Scalar, nodes: jax.Array) -> jax.Array:
    return jnp.log(nodes + shift)


@jit
def _compute_shrinkage(alpha: Scalar, nodes: jax.Array) -> jax.Array:
    return 1 - jnp.divide(alpha, jnp.maximum(nodes, 0) + alpha)


def _draw_probes(operator: LinearOperator, key: jax.Array, count: int) -> tuple[jax.Array, ...]:
    """Return unit columns z and weights w, for which sum(w z' B z) estimates the trace of any B."""
    sketch, signs = _draw_signs(key, (operator.shape[0], count), operator.dtype)
    return _deflate_probes(operator @ sketch, signs)


@jit(static_argnames=("shape", "dtype"), compiler_options=LIGHTLY_OPTIMIZED)
def _draw_signs(key: jax.Array, shape: tuple[int, int], dtype: np.dtype) -> tuple[jax.Array, ...]:
    # A float32 probability gives the same signs with and without x64.
    return tuple(2 * jax.random.bernoulli(key, np.float32(0.5), (2, *shape)).astype(dtype) - 1)


@jit(compiler_options=UNOPTIMIZED)
def _deflate_probes(sketch: jax.Array, signs: jax.Array) -> tuple[jax.Array, jax.Array]:
    (size, count), basis = signs.shape, jnp.linalg.qr(sketch).Q
    deflated = signs - multiply_matrix(basis, multiply_matrix(basis.T, signs))
    norms = jnp.linalg.norm(deflated, axis=0)
    start = jnp.hstack([basis, jnp.where(norms > 0, deflated / norms, signs / size**0.5)])
    # Weights that sum to `size` make tr(I) exact, so scaling A only shifts its log-determinant.
    probe_weights = jnp.full_like(norms, (size - basis.shape[1]) / count)
    return start, jnp.append(jnp.ones_like(basis[0]), probe_weights)


class _QuadratureRule(NamedTuple):
    """One row for each column of the Lanczos recurrence."""

    nodes: jax.Array
    weights: jax.Array


@jit(compiler_options=UNOPTIMIZED)
def _compute_quadrature_rules(
    diagonals: jax.Array, off_diagonals: jax.Array
) -> tuple[list[_QuadratureRule], jax.Array]:
    """Return the rules after all steps, after half of them and with perturbed nodes.

    The second result is the rounding error of a node, which is the size of that perturbation.
    """
    rules = []
    for steps in (len(diagonals), padding.ceil_divide(len(diagonals), 2)):
        nodes, vectors = _decompose_tridiagonal(diagonals[:steps], off_diagonals[:steps])
        rules.append(_QuadratureRule(nodes, vectors[:, 0] ** 2))
    nodes, weights = rules[0]
    # Rounding errors move the nodes in both directions, so their bias is a second difference.
    error = jnp.finfo(nodes.dtype).eps * abs(nodes).max()
    perturbed = _QuadratureRule(
        jnp.hstack([nodes - error, nodes + error]), jnp.tile(weights / 2, 2)
    )
    return [*rules, perturbed], error


@jit(static_argnames="probes", compiler_options=UNOPTIMIZED)
def _summarize_probes(
    rule: _QuadratureRule,
    coarse_rule: _QuadratureRule,
    perturbed_rule: _QuadratureRule,
    weights: jax.Array,
    node_error: jax.Array,
    probes: int,
) -> tuple[TraceEstimate, jax.Array]:
    """Return the estimate and whether it is resolved, from rules that hold f(nodes) as nodes."""

    def compute_samples(rule: _QuadratureRule) -> jax.Array:
        quadratic_forms = weights * (rule.weights * rule.nodes).sum(1)
        return quadratic_forms[:-probes].sum() + probes * quadratic_forms[-probes:]

    samples = compute_samples(rule)
    value = samples.mean()
    error = (
        compute_column_norms(lax.stop_gradient(samples - value)) / (probes * (probes - 1)) ** 0.5
    )
    truncation = lax.stop_gradient(abs(compute_samples(coarse_rule).mean() - value))
    bias = lax.stop_gradient(abs(compute_samples(perturbed_rule).mean() - value))
    is_resolved = (bias <= error + _RELATIVE_TOLERANCE * abs(value)) & (node_error > 0)
    return TraceEstimate(value, error + bias, truncation), is_resolved


def _create_derivative_term(
    operator: LinearOperator,
    start: jax.Array,
    weights: jax.Array,
    function: _SpectralFunction,
    steps: int,
) -> jax.Array:
    """Return a zero whose derivative is the estimate of tr(f'(A) dA) from the weighted probes.

    Differentiating the Lanczos recurrence itself is unstable once its vectors lose orthogonality.
    """
    # A derivative rule must not close over tracers, so those in `function` become arguments.
    nodes = jax.ShapeDtypeStruct((start.shape[1], steps), start.dtype)
    closed = jax.make_jaxpr(lambda nodes: function(nodes))(nodes)
    jaxpr = closed.jaxpr

    @jax.custom_jvp
    def get_zero(_operator: object, start: jax.Array, *_others: object) -> jax.Array:
        return jnp.zeros((), start.dtype)

    @get_zero.defjvp
    @use_standard_promotion
    def differentiate_trace(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
        message = "trace, log_determinant and effective_dimension are not differentiable twice."
        operator, start, weights, constants = reject_tangents(primals, message)
        derivative = jax.grad(lambda nodes: jax.core.eval_jaxpr(jaxpr, constants, nodes)[0].sum())
        left = _apply_matrix_function(operator, start, derivative, steps)
        right = linalg.differentiate_product(operator, tangents[0], start)
        return get_zero(*primals), (weights * left * right).sum()

    return get_zero(operator, start, weights, closed.consts)


def _apply_matrix_function(
    operator: LinearOperator, start: jax.Array, function: _SpectralFunction, steps: int
) -> jax.Array:
    """Return f(A) @ start, in two passes so that the Lanczos vectors are never stored."""

    def run_pass(coefficients: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        loop = _LanczosLoop(operator, start, coefficients, steps)
        diagonals, off_diagonals, combination = chunked_loop.run_traced(loop)
        nodes, vectors = _decompose_tridiagonal(diagonals, off_diagonals)
        return (vectors * (function(nodes) * vectors[:, 0])[:, None]).sum(2).T, combination

    # With one loop body, both passes have the same rounding errors and thus the same vectors.
    _, combinations = lax.scan(run_pass, jnp.zeros((steps, start.shape[1]), start.dtype), length=2)
    return combinations[-1]


class _State(NamedTuple):
    vectors: jax.Array
    previous: jax.Array
    """The preceding Lanczos vectors, times the last off-diagonal entries."""
    diagonals: jax.Array
    off_diagonals: jax.Array
    combination: jax.Array | None


class _LanczosLoop(chunked_loop.ChunkedLoop):
    """One recurrence per column. Loss of orthogonality repeats nodes but preserves their weight."""

    operator: LinearOperator
    start: jax.Array
    coefficients: jax.Array | None
    """The weight of each step's vectors in the state's `combination`, if one is requested."""
    steps: int = eqx.field(static=True)
    steps_per_chunk = 1

    @property
    def step_count(self) -> int:
        return self.steps

    def init_state(self) -> _State:
        zeros = jnp.zeros((self.steps, self.start.shape[1]), self.start.dtype)
        combination = None if self.coefficients is None else 0 * self.start
        return _State(self.start, 0 * self.start, zeros, zeros, combination)

    def make_step(self) -> chunked_loop.Step:
        def step(state: _State, index: jax.Array) -> _State:
            product = self.operator @ state.vectors
            alpha = (product * state.vectors).sum(0)
            residual = product - state.previous - alpha * state.vectors
            norms = compute_column_norms(residual)
            # The norms of the three orthogonal components of `product` bound its own norm.
            bound = norms + abs(alpha) + jnp.where(index > 0, state.off_diagonals[index - 1], 0)
            is_active = norms > _BREAKDOWN_EPS_MULTIPLE * jnp.finfo(norms.dtype).eps * bound
            beta, combination = jnp.where(is_active, norms, 0), state.combination
            if combination is not None and self.coefficients is not None:
                combination += self.coefficients[index] * state.vectors
            return _State(
                vectors=jnp.where(is_active, residual / norms, 0),
                previous=beta * state.vectors,
                diagonals=lax.dynamic_update_index_in_dim(state.diagonals, alpha, index, 0),
                off_diagonals=lax.dynamic_update_index_in_dim(state.off_diagonals, beta, index, 0),
                combination=combination,
            )

        return step

    def compute_result(self, state: _State) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        return state.diagonals, state.off_diagonals, state.combination


def _decompose_tridiagonal(diagonals: jax.Array, off_diagonals: jax.Array) -> tuple[jax.Array, ...]:
    def decompose_matrix(bands: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        alpha, beta = bands
        nodes, vectors = jnp.linalg.eigh(jnp.diag(alpha) + jnp.diag(beta, 1) + jnp.diag(beta, -1))
        # Steps after a breakdown give nodes of zero weight, at which f may be infinite.
        return jnp.where(abs(vectors[0]) > jnp.finfo(nodes.dtype).eps, nodes, alpha[0]), vectors

    # A batched eigh can deadlock on a mesh with more CPU devices than cores.
    return lax.map(decompose_matrix, (diagonals.T, off_diagonals[:-1].T))
