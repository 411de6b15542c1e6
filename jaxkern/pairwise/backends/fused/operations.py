"""The operations of the fused kernel, and the check of which problems they support."""

import abc
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.pairwise.backends.fused import gradients, launches, log_sums, products, top_k
from jaxkern.pairwise.backends.fused.launches import Target
from jaxkern.pairwise.backends.fused.profile_lowering import UnsupportedError, check_native_support
from jaxkern.pairwise.backends.xla.dense import apply_additive_terms
from jaxkern.pairwise.backends.xla.reductions import apply_additive_terms_to_product
from jaxkern.pairwise.numerics.direct_summation import TermSum
from jaxkern.pairwise.planning.evaluation_plan import (
    EvaluationPlan,
    build_plan,
    build_unchecked_plan,
)
from jaxkern.pairwise.planning.metrics import DirectSumMetric, UnrolledSumMetric
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support.batching import TiledAxis
from jaxkern.support.chunked_loop import ChunkedLoop, Step
from jaxkern.support.compilation import jit
from jaxkern.support.devices import GPU
from jaxkern.support.typing import PyTree

FUSED_PROFILE = dataclasses.replace(GPU, max_direct_features=6, norm_floor=2.0**-30)
# The weights' gradient also splits the squares of the points into float16 halves.
_FUSED_WITH_SQUARES = dataclasses.replace(FUSED_PROFILE, norm_floor=2.0**-15)

# Direct sums in the kernel are not compensated.
_MAX_FEATURES = 1024
_PAIRS_PER_STEP = 10**12
# A gradient computes each tile again for every 64 features and for every parameter, and multiplies
# the columns of v without tensor cores. Past these sizes the XLA backend does less work.
_MAX_GRADIENT_FEATURES = 256
_MAX_GRADIENT_PARAMETERS = 16
MAX_GRADIENT_COLUMNS = 64
MAX_K = top_k.MAX_K


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FusedSupport:
    """The reason that the fused kernel does not support a problem, if any, and its features."""

    unsupported_reason: str | None
    feature_count: int = 0


# The result holds no arrays: jit only caches it for each structure and shape of problem.
@jit(static_argnames="operation")
def check_fused_support(problem: GramProblem, operation: str = "values") -> FusedSupport:
    """Return whether the fused kernel supports `operation`, a key of `_CHECKS`, on the problem."""
    if problem.dtype != jnp.float32:
        return FusedSupport("it computes in float32 only")
    if problem.additive_terms and operation in ("log_sum", "top_k"):
        return FusedSupport("it cannot center the entries or add to their diagonal")
    plan = build_unchecked_plan(problem, FUSED_PROFILE)
    metric = plan.metrics[0]
    if len(plan.metrics) > 1 or not isinstance(metric, DirectSumMetric):
        return FusedSupport("the kernel must be a profile of one distance, dot product or sum")
    first = plan.rows[0].points[0]
    feature_count = len(first) if isinstance(metric, UnrolledSumMetric) else first.shape[1]
    if feature_count > _MAX_FEATURES:
        return FusedSupport(f"it takes at most {_MAX_FEATURES} features, got {feature_count}")
    try:
        _CHECKS[operation](plan, feature_count)
        if isinstance(feature_sum := metric.feature_sum, TermSum):
            check_native_support(lambda x: feature_sum.term(x, x, x))
    except UnsupportedError as error:
        return FusedSupport(str(error))
    return FusedSupport(None, feature_count)


def _check_gradient(plan: EvaluationPlan, feature_count: int) -> None:
    parameter_count = len(gradients.flatten_parameters(plan.formula)[0])
    if feature_count > _MAX_GRADIENT_FEATURES or parameter_count > _MAX_GRADIENT_PARAMETERS:
        raise UnsupportedError(f"{feature_count} features, {parameter_count} parameters: too many")
    gradients.lower_derivatives(plan)
    gradients.lower_term_derivative(plan)


_CHECKS = {
    "values": lambda plan, _: launches.lower_kernel(plan),
    "log_sum": lambda plan, _: log_sums.lower_log_scaled_kernel(plan),
    "top_k": lambda plan, _: top_k.lower_ranking_keys(plan),
    "gradient": _check_gradient,
}


class _FusedReduction(ChunkedLoop):
    """A reduction of each row, with one launch for each block of rows."""

    problem: GramProblem
    target: Target = eqx.field(static=True)

    @abc.abstractmethod
    def reduce_row_block(self, plan: EvaluationPlan) -> jax.Array:
        """Return the results for the rows of the plan."""

    @property
    def row_blocks(self) -> TiledAxis:
        """The blocks of rows, each a second or two of work."""
        (n, m), width = self.problem.shape, self._get_width()
        pass_count = (1 + check_fused_support(self.problem).feature_count // 64) * (1 + width // 16)
        return TiledAxis.create_balanced(n, _PAIRS_PER_STEP // (m * pass_count))

    @property
    def step_count(self) -> int:
        return self.row_blocks.tile_count

    @property
    def steps_per_chunk(self) -> int:
        return 1

    def make_step(self) -> Step:
        plan, row_blocks = self._build_plan(), self.row_blocks

        def reduce_step(result: jax.Array, index: jax.Array) -> jax.Array:
            part = self.reduce_row_block(plan._replace(rows=row_blocks.take_tile(plan.rows, index)))
            return lax.dynamic_update_slice_in_dim(result, part, row_blocks.get_start(index), 0)

        return reduce_step

    def compute_result(self, state: jax.Array) -> jax.Array:
        return state

    def _get_width(self) -> int:
        return 1

    def _build_plan(self) -> EvaluationPlan:
        return build_plan(self.problem, FUSED_PROFILE, relative=True)


class FusedProduct(_FusedReduction):
    """K @ v for a matrix v."""

    v: jax.Array

    def init_state(self) -> jax.Array:
        return jnp.zeros((self.problem.shape[0], self.v.shape[1]), self.v.dtype)

    def reduce_row_block(self, plan: EvaluationPlan) -> jax.Array:
        profile = launches.lower_kernel(plan)
        return products.compute_product(plan, profile, self.v, self.target)

    def compute_result(self, state: jax.Array) -> jax.Array:
        return apply_additive_terms_to_product(state, self.problem, self.v)

    def _get_width(self) -> int:
        return self.v.shape[1]

    def _build_plan(self) -> EvaluationPlan:
        return build_plan(self.problem, FUSED_PROFILE)


class FusedLogSum(_FusedReduction):
    """The logarithm of each row's weighted sum, for a problem with no additive terms."""

    log_weights: jax.Array | None

    def init_state(self) -> jax.Array:
        return jnp.zeros(self.problem.shape[0], jnp.float32)

    def reduce_row_block(self, plan: EvaluationPlan) -> jax.Array:
        zeros = jnp.zeros(self.problem.shape[1], jnp.float32)
        log_weights = zeros if self.log_weights is None else self.log_weights
        return log_sums.compute_log_sums(plan, log_weights, self.target)


class FusedTopK(_FusedReduction):
    """The columns of each row's k largest entries, for a problem with no additive terms."""

    k: int = eqx.field(static=True)

    def init_state(self) -> jax.Array:
        return jnp.zeros((self.problem.shape[0], self.k), jnp.int32)

    def reduce_row_block(self, plan: EvaluationPlan) -> jax.Array:
        return top_k.select_top_k(plan, self.k, self.target)

    def _get_width(self) -> int:
        return self.k


@jit(static_argnames="target")
def pull_back_product(
    u: jax.Array, problem: GramProblem, v: jax.Array, *, target: Target
) -> tuple[GramProblem, jax.Array]:
    """Return the gradient of sum(u * (K @ v)) in the problem and in v.

    Each part has a launch of its own, which the compiler removes if that part is not used.
    """

    def get_inputs(problem: GramProblem, v: jax.Array) -> PyTree:
        inputs = gradients.get_differentiable_inputs(build_unchecked_plan(problem, FUSED_PROFILE))
        return *inputs, v, apply_additive_terms_to_product(jnp.zeros_like(u), problem, v)

    (_, weights, _, y, *_), pull_back_inputs = jax.vjp(get_inputs, problem, v)
    plan = build_plan(problem, FUSED_PROFILE)
    transposed = build_plan(problem.transpose(), FUSED_PROFILE)
    derivative, parameter_derivatives = gradients.lower_derivatives(plan)
    in_parameters = [
        (u * products.compute_product(plan, profile, v, target)).sum()
        for profile in parameter_derivatives
    ]
    in_weights = None
    if weights is not None:
        squares_plan = build_plan(problem, _FUSED_WITH_SQUARES)
        in_weights = gradients.compute_weight_gradient(squares_plan, derivative, u, v, target)
    if problem.y is None:
        # Each point is a row and a column, and one launch serves both.
        both = jnp.hstack([u, v]), jnp.hstack([v, u])
        in_x = gradients.compute_point_gradient(plan, derivative, *both, target)
        in_y = jnp.zeros_like(y)
    else:
        in_x = gradients.compute_point_gradient(plan, derivative, u, v, target)
        in_y = gradients.compute_point_gradient(transposed, derivative, v, u, target)
    in_v = products.compute_product(transposed, launches.lower_kernel(plan), u, target)
    return pull_back_inputs((in_parameters, in_weights, in_x, in_y, in_v, u))


@jit(static_argnames="interpret")
def compute_dense(problem: GramProblem, interpret: bool = False) -> jax.Array:
    """Return the full matrix in one launch: any that fits in GPU memory takes under a second."""
    plan = build_plan(problem, FUSED_PROFILE)
    matrix = launches.compute_dense(plan, symmetric=problem.symmetric, interpret=interpret)
    return apply_additive_terms(matrix, problem)
