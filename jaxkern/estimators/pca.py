"""Kernel principal component analysis."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from jaxkern import models
from jaxkern.estimators.base import FloatTransformerMixin, KernelLike
from jaxkern.estimators.expansion_base import ExpansionEstimator, compute_padded_size
from jaxkern.estimators.fitting import warn_convergence
from jaxkern.estimators.ridge import KernelRidge
from jaxkern.estimators.validation import FeatureMatrix, densify_matrix, draw_seed
from jaxkern.models.pca import PCAModel
from jaxkern.models.standardization import is_affine
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.typing import ArrayLike, RandomState
from jaxkern.support.validation import check_choice, validate_positive_integer

EigenSolver = Literal["auto", "dense", "matrix_free", "arpack", "randomized"]


class KernelPCA(ClassNamePrefixFeaturesOutMixin, FloatTransformerMixin, ExpansionEstimator):
    """Principal component analysis in a kernel's feature space.

    The components are the leading eigenvectors of the centered Gram matrix. They are exact unless
    `n_landmarks` is set.

    Parameters
    ----------
    n_components : int, default=None
        Number of components. None keeps all components with a positive eigenvalue.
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
    alpha : float, default=1.0
        Regularization strength of the ridge regression for `inverse_transform`.
    fit_inverse_transform : bool, default=False
        Whether to fit `inverse_transform`. It is not available for a precomputed kernel.
    eigen_solver : {"auto", "dense", "matrix_free", "arpack", "randomized"}, default="auto"
        "dense" stores the Gram matrix, and "matrix_free" stores only vectors. "auto" selects by
        size. scikit-learn's "arpack" and "randomized" are equivalent to "auto".
    tol : float, default=0
        Relative residual of the eigenpairs. 0 selects 1e-3 in float32 and 1e-8 in float64.
    max_iter : int, default=None
        Iteration limit of the eigensolver. None selects 300.
    iterated_power : int or "auto", default="auto"
        Ignored, because the eigensolver iterates until it reaches `tol`.
    remove_zero_eig : bool, default=False
        Whether to drop components whose eigenvalue is zero.
    random_state : int, RandomState or None, default=None
        Seed of the landmarks and of the eigensolver's initial vectors.
    copy_X : bool, default=True
        Ignored, because X is always copied.
    n_jobs : int, default=None
        Ignored, because all cores are used.
    n_landmarks : int, default=None
        Number of training points that span the solution (the Nyström approximation). None uses
        all points, which is exact.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How landmarks are drawn. "pivoted" draws each one where the approximation error of the
        previous landmarks is large.

    Attributes
    ----------
    eigenvalues_ : ndarray of shape (n_components,)
        Eigenvalues of the centered Gram matrix, in decreasing order. Negative and negligible
        eigenvalues are set to zero.
    eigenvectors_ : ndarray of shape (n_samples, n_components)
        The corresponding eigenvectors.
    X_fit_ : ndarray or sparse matrix of shape (n_samples, n_features)
        The training points.
    gamma_ : float or str
        `gamma`, or 1 / n_features if that is None.
    dual_coef_ : ndarray of shape (n_samples, n_features)
        Coefficients of the inverse transform. Defined only with `fit_inverse_transform`.
    X_transformed_fit_ : ndarray of shape (n_samples, n_components)
        Components of the training points. Defined only with `fit_inverse_transform`.
    n_iter_ : int
        Number of solver iterations, which is at least 1.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: KernelLike = "linear",
        gamma: float | str | None = None,
        degree: int = 3,
        coef0: float = 1,
        kernel_params: Mapping[str, object] | None = None,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: EigenSolver = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        iterated_power: int | str = "auto",
        remove_zero_eig: bool = False,
        random_state: RandomState = None,
        copy_X: bool = True,
        n_jobs: int | None = None,
        n_landmarks: int | None = None,
        sampling: str = "uniform",
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Fit the model in the dtype of X, or in float64 if float32 cannot resolve it.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training points, or their Gram matrix if `kernel="precomputed"`.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit_scores(X)
        return self

    @gather_sharded_arguments
    def fit_transform(self, X: ArrayLike, y: None = None) -> np.ndarray:
        """Fit the model, and return the components of the training points.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training points, or their Gram matrix if `kernel="precomputed"`.
        y : None
            Ignored.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            Components, in the dtype of X.
        """
        return self._fit_scores(X)

    @gather_sharded_arguments
    def transform(self, X: ArrayLike) -> np.ndarray:
        """Project points onto the principal components.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            Components, in the dtype of X.
        """
        return self._evaluate_model(X)[:, : self._n_features_out]

    @gather_sharded_arguments
    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """Map components back to the input space, by kernel ridge regression.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_components)
            Components.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            Approximate pre-images.

        Raises
        ------
        NotFittedError
            If the model was fitted with `fit_inverse_transform=False`.
        """
        check_is_fitted(self)
        if self._inverse_model is None:
            raise NotFittedError("inverse_transform requires fit_inverse_transform=True.")
        return self._inverse_model.predict(X)

    def _fit_scores(self, X: ArrayLike) -> np.ndarray:
        with self._restore_state_on_error():
            check_choice("eigen_solver", self.eigen_solver, EigenSolver)
            if self.fit_inverse_transform and self._is_precomputed:
                raise ValueError("fit_inverse_transform=True excludes kernel='precomputed'.")
            x = self._validate_points(X, reset=True)
            options = self._get_fit_options(x.shape[0])
            model = self._fit_expansion(x, functools.partial(models.fit_kernel_pca, **options))
            self._n_features_out = options["components"]
            if self.remove_zero_eig or self.n_components is None:
                self._n_features_out = int((model.eigenvalues > 0).sum())
            scores = np.array(model.scores[: x.shape[0], : self._n_features_out], x.dtype)
            self._set_fitted_attributes(model, x, scores)
            remedy = "Increase max_iter or tol, or use eigen_solver='dense'."
            warn_convergence(self, model.record, remedy)
            self._inverse_model: KernelRidge | None = None
            if self.fit_inverse_transform:
                self._fit_inverse_model(scores, x)
        return scores

    def _get_fit_options(self, row_count: int) -> dict[str, Any]:
        """Return the keywords of `fit_kernel_pca`."""
        route = "auto" if self.eigen_solver in ("arpack", "randomized") else self.eigen_solver
        seed = draw_seed(self.random_state or 0)
        options = {"route": route, "tol": self.tol or None, "key": seed}
        options |= self._select_landmarks(self.n_landmarks, row_count)
        if self.max_iter is not None:
            options["max_iter"] = self.max_iter
        max_count = min(self.n_landmarks or row_count, row_count)
        if self.n_components is not None:
            count = min(validate_positive_integer(self.n_components, "n_components"), max_count)
        else:
            # Including the components of the padding lets similar sizes share an executable.
            count = max_count if self.n_landmarks else compute_padded_size(row_count)
        return options | {"components": count}

    def _get_kernel_parameters(self) -> dict[str, Any]:
        default = {"gamma": 1 / self.n_features_in_} if isinstance(self.kernel, str) else {}
        return default | super()._get_kernel_parameters()

    def _set_fitted_attributes(self, model: PCAModel, x: FeatureMatrix, scores: np.ndarray) -> None:
        self.eigenvalues_ = model.eigenvalues[: scores.shape[1]].astype(x.dtype)
        self.eigenvectors_ = scores / np.sqrt(np.where(self.eigenvalues_ > 0, self.eigenvalues_, 1))
        # The model's copy of the points is reused, unless a linear kernel may have centered it.
        kernel, points = model.expansion.kernel, model.expansion.points
        is_reusable = points is not None and not self.n_landmarks and not is_affine(kernel)
        self.X_fit_ = points[: len(scores)] if is_reusable else x.copy()
        self.gamma_ = 1 / x.shape[1] if self.gamma is None else self.gamma
        self.n_iter_ = max(int(model.record.iterations), 1)

    def _fit_inverse_model(self, scores: np.ndarray, x: FeatureMatrix) -> None:
        names = "kernel", "degree", "coef0", "kernel_params", "n_landmarks", "sampling"
        gamma = self.gamma_ if isinstance(self.kernel, str) else self.gamma
        options = {name: getattr(self, name) for name in names}
        ridge = KernelRidge(self.alpha, gamma=gamma, random_state=self.random_state, **options)
        self._inverse_model = ridge.fit(scores, densify_matrix(x))
        self.dual_coef_, self.X_transformed_fit_ = ridge.dual_coef_, ridge.X_fit_
