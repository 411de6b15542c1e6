"""Blocks of a Gram matrix on one device, computed on demand."""

import dataclasses

import jax

from jaxkern.linalg import BlockAccessor
from jaxkern.pairwise.planning.evaluation_plan import EvaluationPlan, MetricOperands, build_plan
from jaxkern.pairwise.planning.tiling import choose_tiling
from jaxkern.pairwise.problem import AdditiveTerms, GramProblem
from jaxkern.support.compilation import jit
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.indexing import gather_in_bounds


class GramBlockAccessor(BlockAccessor):
    """The entries of a Gram matrix. Norms and error bounds are computed once, in `plan`."""

    plan: EvaluationPlan
    additive_terms: AdditiveTerms | None

    def get_block(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        plan, terms = self._gather_operands(rows, columns)
        block = plan.compute_tile(plan.rows, plan.columns)
        return block if terms is None else block + terms.to_array()

    def get_diagonal(self, indices: jax.Array) -> jax.Array:
        plan, terms = self._gather_operands(indices, indices)
        entries = plan.compute_paired()
        return entries if terms is None else entries + terms.compute_paired()

    def _gather_operands(
        self, rows: jax.Array, columns: jax.Array
    ) -> tuple[EvaluationPlan, AdditiveTerms | None]:
        def gather_axis(operands: MetricOperands, indices: jax.Array) -> MetricOperands:
            return tuple(
                gather_in_bounds(operand, indices)._replace(source=(operand.points, indices))
                for operand in operands
            )

        plan, terms = self.plan, self.additive_terms
        plan = plan._replace(
            rows=gather_axis(plan.rows, rows), columns=gather_axis(plan.columns, columns)
        )
        return plan, terms and AdditiveTerms(*map(gather_in_bounds, terms, (rows, columns)))


def create_gram_accessor(problem: GramProblem, device_profile: DeviceProfile) -> GramBlockAccessor:
    """Return the accessor. It shares the problem's arrays instead of copying them."""
    arrays = jax.tree.leaves((problem.x, problem.y))
    return jax.tree.map(
        lambda leaf: arrays[leaf.index] if isinstance(leaf, _InputReference) else leaf,
        _build_accessor(problem, device_profile),
        is_leaf=lambda leaf: isinstance(leaf, _InputReference),
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _InputReference:
    """A placeholder for one of the problem's arrays, which `jax.jit` would return as a copy."""

    index: int


@jit(static_argnames="device_profile")
def _build_accessor(problem: GramProblem, device_profile: DeviceProfile) -> GramBlockAccessor:
    tiling = choose_tiling(problem, device_profile)
    accessor = GramBlockAccessor(
        build_plan(problem, device_profile),
        problem.additive_terms and problem.additive_terms.attach_indices(),
        device_profile=device_profile,
        shape=problem.shape,
        cost_per_entry=tiling.cost_per_entry,
        temporary_size=tiling.temporary_size,
    )
    arrays = jax.tree.leaves((problem.x, problem.y))
    references = {id(array): _InputReference(index) for index, array in enumerate(arrays)}
    return jax.tree.map(lambda leaf: references.get(id(leaf), leaf), accessor)
