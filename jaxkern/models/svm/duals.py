"""The five dual problems (Chang and Lin, 2011), in the signed coefficients b of the points.

Each minimizes b' K b / 2 plus a linear term. The decision value at x is sum_i b_i k(x_i, x) plus
an intercept, which is the negative mean of the multipliers of the equality constraints. Below, t
holds the targets and w the sample weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkern.models.svm.one_vs_one import PairBatch
from jaxkern.solvers.qp.problem import QPProblem
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array, Scalar


class DualBatchData(NamedTuple):
    """The data of a batch of problems, of shape (problems, size) and zero in the padding."""

    batch: PairBatch
    weights: Array
    targets: Array
    """1 or -1 in classification, and the centered target in regression."""

    def build_problems(
        self, linear: list[Scalar], signed_bounds: list[Array], totals: list[Scalar]
    ) -> QPProblem:
        """Return problems whose variables lie between zero and their signed bound.

        `linear` and `signed_bounds` have an entry for each block of variables, and `totals` has
        one for each equality constraint.
        """
        xp, shape = get_array_namespace(self, linear, signed_bounds, totals), self.weights.shape

        def stack_blocks(blocks: Sequence[Scalar], shape: tuple[int, ...]) -> Array:
            zeros = xp.zeros(shape, self.weights.dtype)
            return xp.concatenate(
                [(zeros + block)[:, None] for block in blocks], 1, dtype=zeros.dtype
            )

        bounds = stack_blocks(signed_bounds, shape)
        return QPProblem(
            row_indices=self.batch.row_indices,
            row_count=self.batch.row_count,
            linear=stack_blocks(linear, shape),
            lower=xp.where(bounds < 0, bounds, 0),
            upper=xp.where(bounds > 0, bounds, 0),
            totals=stack_blocks(totals, shape[:1]),
        )

    def compute_costs(self, C: Scalar) -> Array:
        """Return C * weights, which is zero for a weight of zero even if C is infinite."""
        return get_array_namespace(self, C).where(self.weights > 0, C, 0) * self.weights

    def split_weights_by_sign(self) -> tuple[Array, Array]:
        """Return the weights of the positive points and the weights of the negative points."""
        return self.weights * (self.targets > 0), self.weights * (self.targets < 0)


def build_svc_dual(data: DualBatchData, C: Scalar) -> QPProblem:
    """Return the dual with the term -t . b, subject to 0 <= t_i b_i <= C w_i and sum(b) = 0."""
    return data.build_problems([-data.targets], [data.targets * data.compute_costs(C)], [0])


def build_nu_svc_dual(data: DualBatchData, nu: Scalar) -> QPProblem:
    """Return the dual subject to 0 <= t_i b_i <= w_i and sum(|b|) = nu sum(w) / 2 in each class.

    If the total weight of one class is less than that sum, it replaces the sum.
    """
    xp, (positive, negative) = get_array_namespace(data, nu), data.split_weights_by_sign()
    min_class_weight = xp.minimum(positive.sum(1), negative.sum(1))
    total = xp.minimum(nu * data.weights.sum(1) / 2, min_class_weight)
    return data.build_problems([0, 0], [positive, -negative], [total, -total])


def compute_max_nu(data: DualBatchData) -> Array:
    """Return the largest feasible nu of each problem, or 1 if one of its classes has no weight."""
    xp = get_array_namespace(data)
    positive, negative = (weights.sum(1) for weights in data.split_weights_by_sign())
    smaller = xp.minimum(positive, negative)
    return xp.where(smaller > 0, 2 * smaller / (positive + negative + (smaller == 0)), 1)


def compute_nu_intercept_shift(data: DualBatchData, nu: Scalar) -> Array:
    """Return the fraction of nu sum(w) / 2 that the smaller class lacks, with the larger's sign.

    All variables of such a class are on their bounds, so any wider margin on its side is optimal.
    """
    xp = get_array_namespace(data, nu)
    positive, negative = (weights.sum(1) for weights in data.split_weights_by_sign())
    smaller = xp.minimum(positive, negative)
    required = xp.where(smaller > 0, nu * (positive + negative) / 2, 1)
    shift = xp.sign(positive - negative) * xp.maximum(1 - smaller / required, 0)
    return xp.where(smaller > 0, shift, 0)


def build_svr_dual(data: DualBatchData, C: Scalar, epsilon: Scalar) -> QPProblem:
    """Return the dual with epsilon sum(|b|) - t . b, subject to |b_i| <= C w_i and sum(b) = 0."""
    costs, targets = data.compute_costs(C), data.targets
    return data.build_problems([epsilon - targets, -epsilon - targets], [costs, -costs], [0])


def build_nu_svr_dual(data: DualBatchData, C: Scalar, nu: Scalar) -> QPProblem:
    """Return the SVR dual without epsilon, in which each sign of b sums to C nu sum(w) / 2."""
    costs, targets = data.compute_costs(C), data.targets
    total = nu * costs.sum(1) / 2
    return data.build_problems([-targets, -targets], [costs, -costs], [total, -total])


def build_one_class_dual(data: DualBatchData, nu: Scalar) -> QPProblem:
    """Return the dual subject to 0 <= b_i <= w_i and sum(b) = nu sum(w)."""
    return data.build_problems([np.zeros(())], [data.weights], [nu * data.weights.sum(1)])
