"""The host stage of a fit: validation and preparation of the training data."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from jaxkern.kernels import Linear
from jaxkern.linalg import LinearOperator
from jaxkern.models.svm.duals import DualBatchData
from jaxkern.models.svm.model import SVMKind
from jaxkern.models.svm.one_vs_one import OneVsOneIndex
from jaxkern.models.training_set import KernelOrMatrix, TrainingSet, encode_labels
from jaxkern.pairwise import GramOperator
from jaxkern.solvers.qp import scaling
from jaxkern.solvers.qp.problem import QPProblem
from jaxkern.support import meshes
from jaxkern.support.padding import ceil_divide
from jaxkern.support.tracers import contains_tracer, get_array_namespace, is_eager
from jaxkern.support.typing import Array, ArrayLike, PyTree, Scalar
from jaxkern.support.validation import validate_sample_vector

_ORIGIN_SAMPLE_SIZE = 64
_MAX_ORIGIN_DEVIATIONS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class SVMTrainingProblem:
    """Validated training data, and its assignment to dual problems."""

    kind: SVMKind
    training: TrainingSet
    """The kernel, the original points, and the final sample weights."""
    matrix: LinearOperator
    """The Gram matrix of the points minus `origin`."""
    origin: np.ndarray | None
    index: OneVsOneIndex
    is_valid: Array | bool
    """Whether traced input satisfies the conditions that raise for concrete input."""
    classes: Array | None = None
    targets: Array | None = None
    """Regression targets minus `offset`."""
    offset: Scalar = 0.0
    """The median target. Subtracting it preserves the precision of the gradients."""
    unit: Scalar = 1.0
    """The scale of the gradient, of which the tolerance is a multiple."""

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the computation."""
        return self.matrix.dtype

    def gather_batch_data(self, weights: Array | None = None) -> list[DualBatchData]:
        """Return the data of each batch. `weights` replaces the training set's weights."""
        xp = get_array_namespace(self.training.weights, self.targets, self.index.labels)
        row_weights = xp.asarray(self.training.weights if weights is None else weights, self.dtype)
        # With two classes, a positive decision value means the second class, as in scikit-learn.
        sign, batch_data = -1 if self.index.class_count == 2 else 1, []
        for batch in self.index.batches:
            values = sign if self.targets is None else xp.asarray(self.targets)[batch.row_indices]
            targets = (values * batch.signs).astype(self.dtype)
            batch_weights = row_weights[batch.row_indices] * (batch.signs != 0)
            batch_data.append(DualBatchData(batch, batch_weights, targets))
        return batch_data

    def build_dual_problems(
        self, build_dual: Callable[..., QPProblem], *hyperparameters: Scalar
    ) -> list[QPProblem]:
        """Return `build_dual(data, *hyperparameters)` for the data of each batch."""
        return [build_dual(data, *hyperparameters) for data in self.gather_batch_data()]


def build_training_problem(
    kind: SVMKind,
    kernel: KernelOrMatrix,
    x: PyTree,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    classes: ArrayLike | None = None,
) -> SVMTrainingProblem:
    """Validate the arguments of a fit function. `y` is ignored if `kind` is "novelty"."""
    training = TrainingSet.from_inputs(kernel, x, sample_weight)
    matrix, is_used, origin = training.matrix, training.has_positive_weight, None
    if kind != "novelty":
        targets = validate_sample_vector(y, "y", training.size)
        if (origin := _find_distant_origin(training)) is not None:
            matrix = GramOperator(Linear(), (training.points - origin).astype(matrix.dtype))
    create_problem = functools.partial(
        SVMTrainingProblem, kind=kind, training=training, matrix=matrix, origin=origin
    )
    if kind == "classification":
        labels, classes, is_valid = encode_labels(targets, classes, is_used)
        labels = get_array_namespace(labels).where(is_used, labels, len(classes))
        index = OneVsOneIndex.from_labels(labels, len(classes))
        is_valid = is_valid & training.is_symmetric
        return create_problem(index=index, is_valid=is_valid, classes=classes)
    index = OneVsOneIndex.from_labels(np.where(is_used, 0, 1), 1)
    problem = create_problem(index=index, is_valid=training.is_symmetric)
    if kind == "novelty":
        return problem
    targets = targets if contains_tracer(targets) else targets.astype(np.float64)
    offset = scaling.compute_median(targets, is_used)
    targets = (targets - offset) * is_used
    unit = scaling.choose_unit(scaling.compute_typical_magnitude(targets), training.dtype)
    # Clipping does not change the solution: such a target's coefficient is on a bound anyway.
    limit = np.finfo(training.dtype).max ** 0.9
    targets = targets.clip(-limit, limit).astype(training.dtype)
    return dataclasses.replace(problem, targets=targets, offset=offset, unit=unit)


def _find_distant_origin(training: TrainingSet) -> np.ndarray | None:
    """Return the median point if its distance from zero would cost a linear kernel precision.

    The coefficients sum to zero, so the hyperplane does not depend on the origin. Traced and
    sharded points are not examined.
    """
    is_linear = type(training.kernel) is Linear
    if not is_linear or not is_eager(training) or meshes.is_multi_device(training.points):
        return None
    indices = np.flatnonzero(training.weights)
    indices = indices[:: ceil_divide(len(indices), _ORIGIN_SAMPLE_SIZE)]
    sample = np.asarray(training.points)[indices].astype(np.float64)
    origin = np.asarray(np.median(sample, 0))
    variance = ((sample - origin) ** 2).sum() / len(sample)
    return origin if (origin**2).sum() > _MAX_ORIGIN_DEVIATIONS**2 * variance else None
