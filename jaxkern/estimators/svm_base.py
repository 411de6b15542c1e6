"""Base classes of the five support vector estimators.

`fit` validates the input into `SVMTrainingData`, calls a fit function of `jaxkern.models` on the
padded data, and stores the support vectors in scikit-learn's attributes. Prediction reads those
attributes.
"""

import abc
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import numpy as np
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_consistent_length, gen_batches
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators import fitting
from jaxkern.estimators.base import KernelEstimator
from jaxkern.estimators.validation import FeatureMatrix, densify_matrix
from jaxkern.kernels import Kernel, Linear
from jaxkern.models.svm.model import SVM, SVMFitDiagnostics, SVMKind, compute_decisions
from jaxkern.models.svm.regularization_path import fit_regularization_path
from jaxkern.models.training_set import KernelOrMatrix, build_prediction_matrix
from jaxkern.pairwise import uses_host_tiles
from jaxkern.solvers.qp import tuning
from jaxkern.solvers.qp.settings import QPSettings
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.convergence import SolverStatus
from jaxkern.support.float64_fallback import add_float64_fallback
from jaxkern.support.padding import pad_with_zeros, round_up_to_bucket
from jaxkern.support.pytrees import replace_fields
from jaxkern.support.sharding import fetch_tree_to_host
from jaxkern.support.typing import Array, ArrayLike, DTypeLike
from jaxkern.support.validation import copy_data, validate_sample_weight

# Support vectors are padded to the size of the training set, up to this many elements, so that a
# new C or gamma compiles nothing.
_MAX_PADDED_SUPPORT_ELEMENTS = 2**20
_LINEAR_KERNEL = Linear()
_MAX_BATCH_DECISIONS = 2**23
_MAX_BATCH_FEATURES = 2**25
_SCALING_ADVICE = "Scale the features, for example with StandardScaler"


class SVMTrainingData(NamedTuple):
    """Validated training data. `x` is dense, and is the Gram matrix for a precomputed kernel."""

    kernel: KernelOrMatrix
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    raw_input: FeatureMatrix
    """X before it was densified or passed to a callable kernel."""
    padded_size: int

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The padded size of each axis of `x` that indexes points."""
        return (self.padded_size,) * (2 if isinstance(self.kernel, str) else 1)

    def pad_targets_and_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `y` and `weights` at `padded_size`. The added points have weight zero."""
        y = self.y.take(np.arange(self.padded_size), mode="clip")
        return y, pad_with_zeros(self.weights, self.padded_size)


class _Support(NamedTuple):
    """The fields of an `SVM` that describe its support vectors."""

    points: Array | None
    coefficients: np.ndarray
    labels: np.ndarray


class BaseSVM(KernelEstimator, abc.ABC):
    """Adapter between scikit-learn's SVM interface and a fit function of `jaxkern.models`."""

    _kind: ClassVar[SVMKind]
    _origin: np.ndarray | None = None

    @gather_sharded_arguments
    def fit(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model in the dtype of X, or in float64 if float32 cannot reach `tol`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training points, or their Gram matrix if `kernel="precomputed"`.
        y : array-like of shape (n_samples,)
            Class labels or targets. `OneClassSVM` ignores it.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. None gives each sample the weight 1.

        Returns
        -------
        self
            The fitted estimator.

        Warns
        -----
        ConvergenceWarning
            If the solver does not converge. The message gives the cause and a remedy.
        """
        with self._restore_state_on_error():
            data = self._apply_class_weights(self._validate_training_data(X, y, sample_weight))
            start = self._get_warm_start(data) if self.warm_start else None
            self._set_fitted_attributes(self._fit_padded_data(data, start), data)
        return self

    @property
    def coef_(self) -> FeatureMatrix:
        """The normal vector of each hyperplane of a linear kernel."""
        weights, is_sparse = self._build_linear_model().weights, scipy.sparse.issparse
        return scipy.sparse.csr_array(weights) if is_sparse(self.dual_coef_) else weights

    @property
    def margin_(self) -> np.ndarray:
        """The margin `2 / norm(coef_)` of each hyperplane of a linear kernel."""
        return np.asarray(self._build_linear_model().margin)

    @abc.abstractmethod
    def _fit_model(self, kernel: KernelOrMatrix, x: Array, y: np.ndarray, **options: Any) -> SVM:
        """Call the fit function of `jaxkern.models` with the estimator's hyperparameters."""

    @abc.abstractmethod
    def _validate_targets(self, y: ArrayLike | None, row_count: int) -> np.ndarray:
        """Return the validated y, in the form that `_fit_model` takes."""

    def _apply_class_weights(
        self, data: SVMTrainingData, rows: np.ndarray | slice = slice(None)
    ) -> SVMTrainingData:
        """Return `data` with the final sample weights for a fit to `rows`."""
        return data

    @property
    def _class_count(self) -> int:
        return len(getattr(self, "classes_", [None]))

    def _get_solver_options(self) -> dict[str, Any]:
        names = "tol", "method", "cache_size", "shrinking"
        return {name: getattr(self, name) for name in names} | {
            "max_iter": None if self.max_iter == -1 else self.max_iter,
            "verbose": True if self.verbose else None,
        }

    def _validate_training_data(
        self, X: ArrayLike, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> SVMTrainingData:
        if self._kind != "novelty":
            self._require_target(y)
        X = self._validate_points(X, reset=True)
        check_consistent_length(X, None if self._kind == "novelty" else y)
        x = self._evaluate_callable_kernel(X, X) if self._has_callable_kernel else densify_matrix(X)
        kernel = self._resolve_kernel(x)
        weights = np.asarray(validate_sample_weight(sample_weight, len(x), np.dtype(np.float64)))
        is_compiled = self.method == "projected_gradient" or _needs_padding(kernel)
        is_compiled |= len(x) > tuning.HOST_TUNING.max_long_batch_rows
        size = round_up_to_bucket(len(x)) if is_compiled else len(x)
        return SVMTrainingData(kernel, x, self._validate_targets(y, len(x)), weights, X, size)

    def _get_warm_start(self, data: SVMTrainingData) -> np.ndarray | None:
        """Return the padded coefficients of the previous fit, if their shape is compatible."""
        column_count = max(self._class_count - 1, 1)
        has_all_rows = hasattr(self, "support_") and len(data.x) >= self.shape_fit_[0]
        if not has_all_rows or self.dual_coef_.shape[0] != column_count:
            return None
        coefficients = np.zeros((data.padded_size, column_count))
        coefficients[self.support_] = densify_matrix(self.dual_coef_).T
        return coefficients

    def _fit_padded_data(self, data: SVMTrainingData, start: np.ndarray | None) -> SVM:
        y, weights = data.pad_targets_and_weights()
        options = {"sample_weight": weights, "start": start, **self._get_solver_options()}
        return fitting.fit_with_float64_fallback(
            lambda x: _drop_points(self._fit_model(data.kernel, x, y, **options)),
            data.x,
            data.padded_shape,
        )

    def _set_fitted_attributes(self, model: SVM, data: SVMTrainingData) -> None:
        """Set the attributes from a model of NumPy arrays, and warn if it did not converge."""
        coefficients, labels, report = model.coefficients, model.labels, model.report
        support = np.flatnonzero(coefficients.any(1))
        support = support[np.argsort(labels[support], stable=True)]
        self._kernel, self._dtype, self._origin = model.kernel, coefficients.dtype, model.origin
        self._X_fit_raw = copy_data(data.raw_input) if self._has_callable_kernel else None
        self.shape_fit_, self.support_ = data.x.shape, support.astype(np.int32)
        has_points = model.kernel is not None
        self.support_vectors_ = data.raw_input[support] if has_points else np.empty((0, 0))
        self.n_support_ = np.bincount(labels[support], minlength=self._class_count).astype(np.int32)
        self.dual_coef_: FeatureMatrix = coefficients[support].T.astype(np.float64)
        if scipy.sparse.issparse(self.support_vectors_):
            self.dual_coef_ = scipy.sparse.csr_array(self.dual_coef_)
        self.intercept_, self.kkt_gap_, self.duality_gap_, self.objective_ = np.array(
            [model.intercept, model.record.residual, report.duality_gap, report.objective], float
        )
        iterations = np.array(model.record.iterations)
        self.n_iter_ = iterations if self._kind == "classification" else int(iterations[0])
        self.fit_status_ = int(not self._check_convergence(report))

    def _check_convergence(self, report: SVMFitDiagnostics) -> bool:
        """Return whether the fit is reliable, and warn if not. Raise ValueError on overflow."""
        status, name = report.record.get_worst_status(), type(self).__name__
        if status == SolverStatus.NON_FINITE:
            raise ValueError(f"The values of kernel={self.kernel!r} overflowed. {_SCALING_ADVICE}.")
        if status != SolverStatus.CONVERGED:
            limit = f"tol above the rounding error {report.rounding_error.max():.3g}"
            if status == SolverStatus.MAX_ITER_REACHED:
                limit = f"max_iter (currently {self.max_iter})"
            cost = getattr(self, "C", None)
            advice = _SCALING_ADVICE + (f", decrease C (currently {cost})" if cost else "")
            remedy = f"The residual is the KKT gap. {advice}, or increase {limit}."
            if cost == np.inf:
                remedy += " A hard margin has no solution if the classes overlap."
            fitting.warn_convergence(self, report.record, remedy)
        elif not report.is_resolved.all():
            message = (
                f"{name} converged, but its decision values do not exceed their numerical error. "
                f"{_SCALING_ADVICE}, use another kernel, or for NuSVC increase nu."
            )
            fitting.warn_user(message, ConvergenceWarning)
        elif report.is_nu_infeasible.any():
            message = (
                f"{name}: nu={self.nu} is infeasible for class_weight={self.class_weight!r}, so a "
                "class will rarely be predicted. Decrease nu or the ratio between class weights."
            )
            fitting.warn_user(message, ConvergenceWarning)
        else:
            return True
        return False

    def _predict_decisions(
        self, X: ArrayLike, convert: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> np.ndarray:
        """Return `convert` of the float64 decision values, applied batch by batch."""
        check_is_fitted(self)
        x = self._validate_points(X, reset=False)
        x = self._evaluate_callable_kernel(x, self._X_fit_raw) if self._has_callable_kernel else x
        if self._kernel is None and x.shape[1] != self.shape_fit_[0]:
            raise ValueError(f"X must have {self.shape_fit_[0]} columns, got {x.shape[1]}.")
        dtype, row_size = np.result_type(self._dtype, x.dtype), math.prod(x.shape[1:])
        limits = _MAX_BATCH_DECISIONS // len(self.intercept_), _MAX_BATCH_FEATURES // row_size
        is_padded, batch_size = _needs_padding(self._kernel), max(min(x.shape[0], *limits), 1)
        batch_size = round_up_to_bucket(batch_size) if is_padded else batch_size
        if self._origin is not None:
            model = self._build_linear_model()
            batches = (densify_matrix(x[rows]) for rows in gen_batches(x.shape[0], batch_size))
            decisions = (np.asarray(model.compute_linear_decisions(batch)) for batch in batches)
            return np.concatenate(list(map(convert, decisions)))
        support_size = max(len(self.support_), 1)
        if is_padded:
            min_size = min(self.shape_fit_[0], _MAX_PADDED_SUPPORT_ELEMENTS // row_size)
            support_size = round_up_to_bucket(max(support_size, min_size))
        support, verbose = self._pad_support(support_size, dtype), True if self.verbose else None

        def predict_batch(batch: Array, row_count: int) -> np.ndarray:
            sums = np.asarray(_sum_support(self._kernel, batch, support, row_count, verbose))
            return convert(sums[:row_count] + self.intercept_)

        def pad_support_columns(gram: np.ndarray, shape: tuple[int, ...], _: DTypeLike) -> Array:
            return fitting.pad_to_device(gram[:, self.support_], (*shape, support_size), dtype)

        pad = pad_support_columns if self._kernel is None else fitting.pad_to_device
        return fitting.predict_in_padded_batches(predict_batch, x, (batch_size,), dtype, pad)

    def _pad_support(self, size: int, dtype: DTypeLike) -> _Support:
        """Return the support vectors in `dtype`, padded to `size` with zero coefficients."""
        vectors, has_points = densify_matrix(self.support_vectors_), self._kernel is not None
        vectors = vectors if len(vectors) else pad_with_zeros(vectors, 1)
        labels = np.arange(self._class_count, dtype=np.int32).repeat(self.n_support_)
        with fitting.use_compute_dtype(dtype):
            points = fitting.pad_to_device(vectors, (size,), dtype) if has_points else None
        coefficients = pad_with_zeros(densify_matrix(self.dual_coef_).T.astype(dtype), size)
        return _Support(points, coefficients, pad_with_zeros(labels, size))

    def _build_linear_model(self) -> SVM:
        check_is_fitted(self)
        return SVM(
            kind=self._kind,
            kernel=self._kernel,
            classes=None,
            intercept=self.intercept_,
            report=None,  # type: ignore[arg-type]  # Prediction does not read it.
            origin=self._origin,
            **self._pad_support(max(len(self.support_), 1), np.float64)._asdict(),
        )


class RegularizationPathSVM(BaseSVM):
    """An SVM whose fits for several values of C and several folds can share their work."""

    @gather_sharded_arguments
    def score_path(
        self,
        X: ArrayLike,
        y: ArrayLike,
        Cs: Sequence[float],
        train_indices: Sequence[np.ndarray],
        score: Callable[[Self, int], float],
        sample_weight: ArrayLike | None = None,
    ) -> np.ndarray:
        """Fit and score a copy of the estimator for each value of C and each fold.

        This is the inner loop of `SVMSearchCV`. The estimator itself is not modified.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training points, or their Gram matrix if `kernel="precomputed"`.
        y : array-like of shape (n_samples,)
            Class labels or targets.
        Cs : sequence of float
            Values of C, in any order.
        train_indices : sequence of ndarray
            Indices of the training rows of each fold.
        score : callable
            `score(estimator, fold_index)` returns the score of one fitted copy.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. None gives each sample the weight 1.

        Returns
        -------
        ndarray of shape (len(Cs), len(train_indices))
            The scores.
        """
        template = copy.copy(self)
        data = template._validate_training_data(X, y, sample_weight)
        # With gamma="scale", each fold has its own kernel, so the folds cannot be batched.
        is_named = isinstance(self.kernel, str) and hasattr(data.kernel, "gamma")
        has_fold_kernels = is_named and self.gamma == "scale"
        estimators, folds = [copy.copy(template) for _ in train_indices], []
        for estimator, rows in zip(estimators, train_indices, strict=True):
            weights = data.weights * np.bincount(rows, minlength=len(data.x))
            kernel = self._resolve_kernel(data.x[rows]) if has_fold_kernels else data.kernel
            fold = data._replace(kernel=kernel, weights=weights)
            folds.append(estimator._apply_class_weights(fold, rows))
        order, scores = np.argsort(Cs, stable=True).tolist(), np.empty((len(Cs), len(folds)))
        for batch in gen_batches(len(folds), 1 if has_fold_kernels else len(folds)):
            path = self._fit_path(folds[batch], [Cs[index] for index in order])
            for cost_index, fold_models in zip(order, path, strict=True):
                for fold_index, model in enumerate(fold_models, batch.start):
                    fitted, fold = copy.copy(estimators[fold_index]), folds[fold_index]
                    fitted.C = Cs[cost_index]
                    fitted._set_fitted_attributes(fitted._refine_in_float64(model, fold), fold)
                    scores[cost_index, fold_index] = score(fitted, fold_index)
        return scores

    def _fit_path(self, folds: list[SVMTrainingData], costs: list[float]) -> list[list[SVM]]:
        """Return a model for each cost and each fold. The folds differ only in their weights."""
        data, settings = folds[0], QPSettings(**self._get_solver_options())
        targets, weights = zip(*(fold.pad_targets_and_weights() for fold in folds), strict=True)
        with fitting.use_compute_dtype(data.x.dtype):
            x = fitting.pad_to_device(data.x, data.padded_shape, data.x.dtype)
            epsilon = self.epsilon if self._kind == "regression" else 0.0
            path = fit_regularization_path(
                self._kind, data.kernel, x, targets[0], costs, np.stack(weights), epsilon, settings
            )
            return [fetch_tree_to_host(list(map(_drop_points, models))) for models in path]

    def _refine_in_float64(self, model: SVM, data: SVMTrainingData) -> SVM:
        """Return the model, solved further in float64 if the rounding of float32 limited it."""
        is_final = data.x.dtype == np.float64 or 0 <= self.max_iter <= model.record.iterations.max()
        if is_final or not model.report.requires_float64().any():
            return model
        start = np.nan_to_num(model.coefficients, posinf=0, neginf=0)
        refined = self._fit_padded_data(data._replace(x=data.x.astype(np.float64)), start)
        iterations = model.record.iterations + refined.record.iterations
        return eqx.tree_at(lambda model: model.record.iterations, refined, iterations)


def _needs_padding(kernel: KernelOrMatrix | None) -> bool:
    """Return whether executables depend on the row count. None stands for "precomputed"."""
    # A stored matrix is read by the host wherever a named kernel is.
    return not uses_host_tiles(kernel if isinstance(kernel, Kernel) else _LINEAR_KERNEL)


@add_float64_fallback("x")
def _sum_support(
    kernel: Kernel | None, x: Array, support: _Support, row_count: int, verbose: bool | None
) -> Array:
    """Return the decision values without the intercept, which may need float64."""
    points, coefficients, labels = support
    matrix = build_prediction_matrix(kernel, x, points, len(labels))
    return compute_decisions(matrix, coefficients, labels, np.zeros(()), row_count, verbose)


def _drop_points(model: SVM) -> SVM:
    """Return the model without its training points, which need no transfer back to the host."""
    return replace_fields(model, points=None)
