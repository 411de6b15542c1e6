"""Kernel ridge regression."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils import check_consistent_length

from jaxkern import models
from jaxkern.estimators.base import KernelLike, Regressor
from jaxkern.estimators.expansion_base import ExpansionEstimator
from jaxkern.estimators.fitting import warn_convergence
from jaxkern.estimators.validation import validate_targets
from jaxkern.models.ridge.fit import RidgeModel, RidgeRoute
from jaxkern.models.ridge.leave_one_out import select_alpha
from jaxkern.models.ridge.robust import RobustRidgeModel
from jaxkern.models.training_set import KernelOrMatrix
from jaxkern.solvers.losses import Loss
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.convergence import SolverStatus
from jaxkern.support.padding import pad_with_zeros
from jaxkern.support.typing import Array, ArrayLike, RandomState
from jaxkern.support.validation import check_choice


class KernelRidge(MultiOutputMixin, Regressor, ExpansionEstimator):
    """Kernel ridge regression, which is exact unless `n_landmarks` is set.

    It minimizes `sum_i w_i (y_i - f(x_i))^2 + alpha |f|^2`, without an intercept.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default=1
        Regularization strength.
    kernel : str, Kernel or callable, default="linear"
        The names are "rbf", "linear", "poly" (or "polynomial"), "sigmoid", "laplacian", "chi2",
        "cosine" and "precomputed". The fields of a `jaxkern.kernels.Kernel` are nested parameters,
        such as `kernel__gamma`.
        A callable `kernel(x, y, **kernel_params)` returns one number for two single points.
    gamma : float, "scale", "auto" or None, default=None
        Coefficient of the "rbf", "poly", "sigmoid", "laplacian" and "chi2" kernels. "scale" is
        1 / (n_features * X.var()), "auto" is 1 / n_features, and None is scikit-learn's default.
    degree : int, default=3
        Degree of the "poly" kernel.
    coef0 : float, default=1
        Constant term of the "poly" and "sigmoid" kernels.
    kernel_params : dict, default=None
        Keyword arguments of a callable kernel.
    loss : str or callable, default="squared"
        "squared", or a loss that is robust to outlying targets: "huber", "log_cosh" or another
        loss of `jaxkern.solvers.irls`.
    alphas : array-like of shape (n_alphas,), default=None
        Candidates that replace `alpha`. The one with the lowest leave-one-out error is used. This
        requires `loss="squared"` and `n_landmarks=None`, and computes in float64.
    n_landmarks : int, default=None
        Number of training points that span the solution (the Nyström approximation). None uses
        all points, which is exact.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How landmarks are drawn. "pivoted" draws each one where the approximation error of the
        previous landmarks is large.
    solver : {"auto", "cholesky", "cg"}, default="auto"
        "cholesky" factors the Gram matrix, and "cg" runs preconditioned conjugate gradients
        without storing it. "auto" selects by size.
    tol : float, default=None
        Relative residual at which an iterative solver stops. The default is 1e-6 in float64. In
        float32 it is 1e-4, or 1e-3 with landmarks.
    max_iter : int, default=1000
        Iteration limit of an iterative solver.
    random_state : int, RandomState or None, default=None
        Seed of the landmarks.

    Attributes
    ----------
    dual_coef_ : ndarray of shape (n_basis,) or (n_basis, n_targets)
        Coefficient of each row of `X_fit_`.
    X_fit_ : ndarray or sparse matrix of shape (n_basis, n_features)
        The training points, or the landmarks.
    alpha_ : float or array-like
        The regularization strength that was used.
    loo_errors_ : ndarray of shape (n_alphas,)
        Weighted mean squared leave-one-out error of each candidate. Defined only with `alphas`.
    weights_ : ndarray of shape (n_samples,)
        Robustness weight of each point, from 0 to 1. Defined only for a robust loss.
    scale_ : float
        Estimated standard deviation of the noise. Defined only for a robust loss.
    n_iter_ : int
        Number of solver iterations, which is at least 1.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        alpha: ArrayLike = 1,
        *,
        kernel: KernelLike = "linear",
        gamma: float | str | None = None,
        degree: int = 3,
        coef0: float = 1,
        kernel_params: Mapping[str, object] | None = None,
        loss: Loss = "squared",
        alphas: ArrayLike | None = None,
        n_landmarks: int | None = None,
        sampling: str = "uniform",
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int = 1000,
        random_state: RandomState = None,
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model in the dtype of X, or in float64 if float32 cannot resolve it.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training points, or their Gram matrix if `kernel="precomputed"`.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. None gives each sample the weight 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._restore_state_on_error():
            check_choice("solver", self.solver, RidgeRoute)
            self._require_target(y)
            x = self._validate_points(X, reset=True)
            targets = validate_targets(y, multi_output=True)
            check_consistent_length(x, targets)
            # The smallest candidates are usually below the rounding error of float32.
            x, row_count = x if self.alphas is None else x.astype(np.float64), len(targets)
            if isinstance(sample_weight, numbers.Real):
                sample_weight = np.full(row_count, sample_weight)
            landmark_options = self._select_landmarks(self.n_landmarks, row_count)
            fit = functools.partial(self._fit_model, y=targets, **landmark_options)
            model = self._fit_expansion(x, fit, sample_weight)
            is_exact = not landmark_options or model.expansion.kernel is None
            basis_size = row_count if is_exact else min(self.n_landmarks, row_count)
            self.dual_coef_ = model.expansion.weights[:basis_size]
            self.X_fit_ = x.copy() if is_exact else model.expansion.points[:basis_size]
            self.n_iter_ = max(int(model.record.iterations), 1)
            if isinstance(model, RobustRidgeModel):
                self.weights_, self.scale_ = model.weights[:row_count], float(model.scale)
            self._check_convergence(model)
        return self

    @gather_sharded_arguments
    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            Predictions, in the dtype of X.
        """
        return self._evaluate_model(X)

    def _fit_model(
        self, kernel: KernelOrMatrix, x: Array, y: np.ndarray, **options: Any
    ) -> RidgeModel:
        y, self.alpha_ = pad_with_zeros(y, len(x)), self.alpha
        if self.alphas is not None:
            if self.n_landmarks is not None or self.loss != "squared":
                raise ValueError(
                    "alphas requires n_landmarks=None and loss='squared', got "
                    f"n_landmarks={self.n_landmarks} and loss={self.loss!r}."
                )
            self.alpha_, self.loo_errors_ = select_alpha(kernel, x, y, self.alphas, **options)
        options |= {"route": self.solver, "tol": self.tol, "max_iter": self.max_iter}
        if self.loss != "squared":
            return models.fit_robust_ridge(kernel, x, y, self.alpha_, loss=self.loss, **options)
        return models.fit_kernel_ridge(kernel, x, y, self.alpha_, **options)

    def _check_convergence(self, model: RidgeModel) -> None:
        status, remedy = model.record.get_worst_status(), f"Increase alpha={self.alpha_}"
        if status == SolverStatus.INDEFINITE:
            raise ValueError(
                f"K + alpha I is not positive definite, which solver={self.solver!r} requires. "
                f"{remedy}, or use solver='cholesky', n_landmarks or EmpiricalKernelMap."
            )
        if status == SolverStatus.ROUNDING_LIMITED:
            warn_convergence(self, model.record, f"K + alpha I is numerically singular. {remedy}.")
        elif status != SolverStatus.CONVERGED:
            warn_convergence(self, model.record, f"{remedy} or max_iter={self.max_iter}.")
        elif isinstance(model, RobustRidgeModel):
            remedy = f"The robustness weights did not converge. {remedy}, or use loss='huber'."
            warn_convergence(self, model.reweighting, remedy)
