"""The fitted support vector machine, and one-vs-one voting."""

from typing import ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import Kernel, Linear
from jaxkern.linalg import LinearOperator, compute_grouped_product
from jaxkern.models.svm.one_vs_one import list_class_pairs
from jaxkern.models.training_set import build_prediction_matrix
from jaxkern.support.api_boundary import convert_explicit_axes, use_standard_promotion
from jaxkern.support.column_names import ColumnNames, check_column_names
from jaxkern.support.compilation import jit
from jaxkern.support.convergence import ConvergenceInfo, SolverStatus
from jaxkern.support.float64_fallback import add_float64_fallback, check_resolved
from jaxkern.support.indexing import decode_labels
from jaxkern.support.memory import wrap_host_array
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import convert_concrete_to_numpy, get_array_namespace
from jaxkern.support.typing import Array, PyTree
from jaxkern.support.validation import as_array

SVMKind = Literal["classification", "regression", "novelty"]


@register_pickling
class SVMFitDiagnostics(NamedTuple):
    """Diagnostics of the dual problems of an `SVM`. Every array has the shape (n_pairs,).

    Attributes
    ----------
    record : ConvergenceInfo
        Solver status, iteration count, and the KKT gap as the residual.
    objective : array
        Value of the dual objective, which is minimized.
    duality_gap : array
        Upper bound on the difference between `objective` and its minimum.
    rounding_error : array
        Estimated rounding error of the gradient. No smaller KKT gap can be verified.
    is_resolved : array of bool
        False if a classifier's decision values do not vary by much more than their error.
    is_nu_infeasible : array of bool
        Whether class weights made the `nu` of `fit_nu_svc` infeasible.
    """

    record: ConvergenceInfo
    objective: Array
    duality_gap: Array
    rounding_error: Array
    is_resolved: Array
    is_nu_infeasible: Array

    def requires_float64(self) -> Array:
        """Determine which problems were limited by the precision of their dtype.

        Returns
        -------
        array of bool of shape (n_pairs,)
            True if a problem is unconverged or unresolved, and did not reach `max_iter`.
        """
        is_solved = self.record.converged & self.is_resolved
        return ~is_solved & ~self.record.has_status(SolverStatus.MAX_ITER_REACHED)


@register_pickling
class SVM(eqx.Module):
    """A fitted support vector machine, as a pytree.

    The decision value is `sum_i coefficients[i] k(x, points[i]) + intercept`. With more than two
    classes, each of the n_pairs pairs (0, 1), (0, 2), ... has a binary classifier, whose decision
    value is positive for the pair's first class. With two classes, it is positive for the second
    class. Regression and novelty detection have n_pairs = 1 and one column of coefficients.

    Attributes
    ----------
    kind : {"classification", "regression", "novelty"}
        The type of model.
    kernel : Kernel or None
        The kernel, or None if it was precomputed.
    points : array, pytree of arrays or None
        All n_samples training points, or None if the kernel was precomputed.
    classes : array of shape (n_classes,) or None
        The sorted labels of a classifier.
    intercept : array of shape (n_pairs,)
        Constant term. A concrete regression stores it in float64, because it may be large.
    coefficients : array of shape (n_samples, n_classes - 1)
        Coefficient of each point against each other class, which is nonzero for support vectors.
    labels : array of shape (n_samples,)
        Index of each point in `classes`, or n_classes if the point had weight zero.
    report : SVMFitDiagnostics
        Diagnostics of the fit.
    origin : ndarray or None
        For a linear kernel on points far from zero, the float64 point that the fit subtracted.
    column_names : tuple of str or None
        Column names of the training data, if it was a data frame.
    """

    kind: SVMKind = eqx.field(static=True)
    kernel: Kernel | None
    points: PyTree
    classes: Array | None
    intercept: Array
    coefficients: Array
    labels: Array
    report: SVMFitDiagnostics
    origin: np.ndarray | None = None
    column_names: ColumnNames = eqx.field(static=True, default=None)
    keeps_float64: ClassVar[bool] = True

    @property
    def record(self) -> ConvergenceInfo:
        """The solver status, iteration count and KKT gap (the residual) of each dual problem."""
        return self.report.record

    @convert_explicit_axes
    @add_float64_fallback("x")
    def decision_function(
        self, x: PyTree, *, rows: int | None = None, verbose: bool | None = None
    ) -> jax.Array:
        """Compute the decision values.

        Parameters
        ----------
        x : array or pytree of arrays of shape (n_points, ...)
            Points, or their (n_points, n_samples) kernel values if the kernel was precomputed.
        rows : int, optional
            Number of leading points to evaluate. The others are padding, with undefined results.
        verbose : bool, optional
            Whether to show progress. By default, a slow computation shows it on a terminal.

        Returns
        -------
        jax.Array of shape (n_points,), or (n_points, n_pairs) with more than two classes
            Decision values.
        """
        check_column_names(self.column_names, x)
        check_resolved(self.coefficients.dtype != np.float64)
        matrix = build_prediction_matrix(self.kernel, x, self.points, len(self.labels))
        if self.origin is not None:
            decisions = self.compute_linear_decisions(convert_concrete_to_numpy(as_array(x, "x")))
            return jnp.asarray(decisions, matrix.dtype)
        arrays = self.coefficients, self.labels, self.intercept
        decisions = compute_decisions(matrix, *arrays, rows, verbose)
        if isinstance(decisions, np.ndarray):
            return wrap_host_array(decisions, matrix)
        return decisions

    @convert_explicit_axes
    def predict(self, x: PyTree) -> Array:
        """Predict labels or targets.

        Parameters
        ----------
        x : array or pytree of arrays of shape (n_points, ...)
            Points, or their (n_points, n_samples) kernel values if the kernel was precomputed.

        Returns
        -------
        array of shape (n_points,)
            Elements of `classes`, regression values, or 1 for inliers and -1 for outliers.
        """
        decisions = self.decision_function(x)
        if self.classes is not None:
            return decode_labels(self.classes, predict_class_indices(decisions, len(self.classes)))
        return decisions if self.kind == "regression" else jnp.where(decisions >= 0, 1, -1)

    @property
    def support(self) -> Array:
        """A mask of shape (n_samples,) that marks the support vectors."""
        return (self.coefficients != 0).any(1)

    @property
    @use_standard_promotion
    def weights(self) -> Array:
        """The (n_pairs, n_features) normal vectors of the hyperplanes of a linear kernel."""
        if type(self.kernel) is not Linear:
            raise AttributeError(f"A hyperplane requires a Linear kernel, got {self.kernel!r}.")
        groups, group_count = _get_groups(self.coefficients, self.labels)
        arrays = self.points, self.coefficients, groups, self.origin
        points, coefficients, groups, origin = convert_concrete_to_numpy(arrays)
        points = (points if origin is None else points - origin).reshape(len(points), -1)
        masks = ((groups == group)[:, None] for group in range(group_count))
        with jax.default_matmul_precision("highest"):
            sums = [points.T @ (coefficients * mask) for mask in masks]
        return _sum_by_pair(get_array_namespace(sums).stack(sums)).T

    @property
    def margin(self) -> Array:
        """The (n_pairs,) margins 2 / norm(weights) of a linear kernel."""
        with np.errstate(divide="ignore"):
            return 2 / (self.weights**2).sum(1) ** 0.5

    def compute_linear_decisions(self, x: Array) -> Array:
        """Compute the decision values of a linear kernel from `weights`.

        Parameters
        ----------
        x : array of shape (n_points, n_features)
            Points. NumPy input is evaluated in NumPy, which preserves float64.

        Returns
        -------
        array of shape (n_points,), or (n_points, n_pairs) with more than two classes
            Decision values.
        """
        weights, intercept = self.weights.T, convert_concrete_to_numpy(self.intercept)
        with jax.default_matmul_precision("highest"):
            decisions = x.reshape(len(x), len(weights)) @ weights + intercept
        return decisions[:, 0] if len(intercept) == 1 else decisions


def compute_decisions(
    matrix: LinearOperator,
    coefficients: Array,
    labels: Array,
    intercept: Array,
    row_count: int | None,
    verbose: bool | None,
) -> Array:
    """Return `SVM.decision_function` from the kernel's `matrix`, in NumPy if the host sums it."""
    weights, intercept = (_cast_array(a, matrix.dtype) for a in (coefficients, intercept))
    sums = compute_grouped_product(
        matrix, weights, *_get_groups(weights, labels), row_count, verbose
    )
    if isinstance(sums, np.ndarray):
        return _add_pair_sums(sums, np.asarray(intercept))
    return _add_pair_sums_on_device(sums, intercept)


def predict_class_indices(decisions: Array, class_count: int) -> Array:
    """Return the index of the class with the most votes. A tie selects the first such class."""
    decisions = convert_concrete_to_numpy(decisions)
    if class_count == 2:
        return (decisions >= 0).astype(int)
    return _count_votes(decisions, class_count).argmax(1)


def compute_one_vs_rest_scores(decisions: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's votes plus its summed decisions, mapped to (-1/3, 1/3) to break ties."""
    sums = _sum_by_class(decisions, class_count)
    tie_breakers = sums / (3 * (np.abs(sums) + 1))
    return np.asarray(_count_votes(decisions, class_count) + tie_breakers)


def _get_groups(coefficients: Array, labels: Array) -> tuple[Array, int]:
    """Return the class indices and their count, or one group if there is one decision function."""
    if (column_count := coefficients.shape[1]) > 1:
        return labels, column_count + 1
    return np.zeros(len(labels), np.int32), 1


def _count_votes(decisions: Array, class_count: int) -> Array:
    """Return the (points, classes) votes. Class c is the second class of c pairs."""
    return _sum_by_class((decisions > 0).astype(np.int32), class_count) + np.arange(class_count)


def _sum_by_class(values: Array, class_count: int) -> Array:
    """Sum (points, pairs) values by class: positively for a first class, negatively otherwise."""
    xp, values = get_array_namespace(values), values.T
    total, start = xp.zeros((class_count, values.shape[1]), values.dtype), 0
    for first in range(class_count - 1):
        pairs = values[start : (start := start + class_count - 1 - first)]
        own = total[first] + pairs.sum(0, values.dtype, keepdims=True)
        total = xp.concatenate([total[:first], own, total[first + 1 :] - pairs])
    return total.T


def _sum_by_pair(sums: Array) -> Array:
    """Return (rows, pairs) totals from the (classes, rows, columns) sums over each class."""
    if len(sums) == 1:
        return sums[0]
    first, second = list_class_pairs(len(sums))
    return (sums[first, :, second - 1] + sums[second, :, first]).T


def _add_pair_sums(sums: Array, intercept: Array) -> Array:
    decisions = _sum_by_pair(sums) + intercept
    return decisions[:, 0] if len(sums) == 1 else decisions


_add_pair_sums_on_device = jit(_add_pair_sums)


def _cast_array(array: Array, dtype: np.dtype) -> Array:
    return array if array.dtype == dtype else array.astype(dtype)
