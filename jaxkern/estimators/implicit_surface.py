"""Robust fitting of implicit curves and surfaces."""

import functools
from collections.abc import Callable
from typing import Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils.validation import check_is_fitted

from jaxkern import models
from jaxkern.estimators import fitting
from jaxkern.estimators.base import FloatTransformerMixin, KernelEstimator
from jaxkern.estimators.validation import densify_matrix, draw_seed
from jaxkern.kernels import Kernel
from jaxkern.models.implicit_surface.covariances import validate_covariances
from jaxkern.models.implicit_surface.model import ImplicitModel
from jaxkern.models.implicit_surface.polynomials import Ellipse
from jaxkern.solvers.losses import Loss
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.padding import round_up_to_bucket
from jaxkern.support.typing import Array, ArrayLike, RandomState


class JacobianKernelPCA(OneToOneFeatureMixin, FloatTransformerMixin, KernelEstimator):
    """A robust fit of an implicit curve or surface f(x) = 0 to points with outliers.

    It minimizes the first-order distances `R = |f(x)| / |grad f(x)|` of the inliers (Fujiki and
    Akaho). With the default kernel, the result is a conic or a quadric.

    Parameters
    ----------
    kernel : str or Kernel, default="poly"
        A differentiable kernel, such as "poly", "rbf" or "linear". It is applied to the
        normalized points.
    degree : int, default=2
        Degree of the "poly" kernel.
    gamma : float, default=1.0
        Coefficient of a named kernel.
    coef0 : float, default=1.0
        Constant term of the "poly" and "sigmoid" kernels.
    method : str, default="rs*"
        "rs*" refines the result of RANSAC, and weights each point by its inlier probability.
        "kpca", "euclideanization" and "taubin" are algebraic fits. "jacobian" and "exact" minimize
        R^2, by reweighting and by Levenberg-Marquardt. "m" and "mj" minimize `loss` of f and of R,
        and "lav" minimizes R. With the prefix "rs+", any of these runs on the inliers of RANSAC.
        "rs" is "rs+jacobian".
    start : {"kpca", "euclideanization", "taubin"}, default=None
        Initial fit of the iterative methods. None selects "kpca" for "m", and otherwise "taubin".
    loss : str or callable, default="log_cosh"
        Loss of the methods "m" and "mj". See `jaxkern.solvers.irls`.
    codimension : int, default=1
        Number of features minus the dimension of the surface.
    n_equations : int, default=None
        Number of equations if `codimension` exceeds 1. None selects it from a gap in their errors.
    n_landmarks : int, default=64
        Number of points that span the features of a kernel that is not a polynomial.
    alpha : float, default=None
        Regularization of the coefficients. None selects 0 for a polynomial, and otherwise 2e-3.
    normalize : bool, default=True
        Whether to center the points and scale them to a typical coordinate of 1.
    confidence : float, default=0.999
        Required probability that at least one minimal sample of RANSAC contains only inliers.
    outlier_share : float, default=0.5
        Largest expected fraction of outliers.
    max_trials : int, default=5000
        Maximum number of minimal samples.
    gate : float, default=0.99
        Quantile of the chi-square distribution of squared distances that bounds the inliers.
    tol : float, default=None
        Change of the distances, relative to their scale, at which an iteration stops. The default
        depends on `method` and on the dtype.
    max_iter : int, default=100
        Iteration limit.
    random_state : int, RandomState or None, default=None
        Seed of the minimal samples.

    Attributes
    ----------
    inlier_mask_ : ndarray of shape (n_samples,)
        Whether each training point is an inlier.
    scale_ : float
        Standard deviation of the inliers' noise.
    coef_ : ndarray of shape (n_monomials,) or (n_equations_, n_monomials)
        Coefficients of `f(x) = sum_k coef_[k] prod(x ** powers_[k])`, with a row for each equation
        if `codimension` exceeds 1. Defined only for a polynomial kernel.
    powers_ : ndarray of shape (n_monomials, n_features)
        Exponents of each monomial. Defined only for a polynomial kernel.
    ellipse_ : Ellipse
        The `centre`, the semi-axes `axes` and the `angle`. Defined only if the fit is an ellipse.
    n_equations_ : int
        Number of equations.
    n_trials_ : int
        Number of minimal samples.
    confidence_ : float
        Probability that at least one minimal sample contained only inliers.
    n_iter_ : int
        Number of iterations, which is at least 1.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    _accepts_raw_input = False

    def __init__(
        self,
        kernel: str | Kernel = "poly",
        *,
        degree: int = 2,
        gamma: float = 1.0,
        coef0: float = 1.0,
        method: str = "rs*",
        start: str | None = None,
        loss: Loss = "log_cosh",
        codimension: int = 1,
        n_equations: int | None = None,
        n_landmarks: int = 64,
        alpha: float | None = None,
        normalize: bool = True,
        confidence: float = 0.999,
        outlier_share: float = 0.5,
        max_trials: int = 5000,
        gate: float = 0.99,
        tol: float | None = None,
        max_iter: int = 100,
        random_state: RandomState = None,
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: None = None, covariances: ArrayLike | None = None) -> Self:
        """Fit the model in the dtype of X, or in float64 if float32 cannot resolve it.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points.
        y : None
            Ignored.
        covariances : array-like, default=None
            Covariance of the noise, of shape (n_features, n_features) or
            (n_samples, n_features, n_features). A common factor does not change the fit.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If the points do not determine a unique curve or surface.
        """
        with self._restore_state_on_error():
            if self._is_precomputed or self._has_callable_kernel or isinstance(self.gamma, str):
                raise ValueError(
                    "kernel must be a jaxkern.kernels.Kernel or a name with a numeric gamma, to be "
                    f"differentiated, got kernel={self.kernel!r} and gamma={self.gamma!r}."
                )
            x = densify_matrix(self._validate_points(X, reset=True))
            size, options = round_up_to_bucket(len(x)), self.get_params(deep=False)
            del options["degree"], options["gamma"], options["coef0"], options["random_state"]
            options |= {"kernel": self._resolve_kernel(x), "key": draw_seed(self.random_state)}
            options["landmarks"] = options.pop("n_landmarks")
            options["equations"] = options.pop("n_equations")
            options["covariances"] = _pad_covariances(covariances, x, x.dtype)
            fit = functools.partial(models.fit_jacobian_kernel_pca, mask=np.arange(size) < len(x))
            model = fitting.fit_with_float64_fallback(lambda x: fit(x=x, **options), x, (size,))
            self._set_fitted_attributes(model, len(x))
            remedy = f"Increase max_iter={self.max_iter}, or use method='rs*' if X has outliers."
            fitting.warn_convergence(self, model.record, remedy)
        return self

    @gather_sharded_arguments
    def distance(
        self, X: ArrayLike, covariances: ArrayLike | None = None, *, signed: bool = False
    ) -> np.ndarray:
        """Compute the first-order distance of each point from the surface.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points.
        covariances : array-like, default=None
            Covariance of the noise, as in `fit`.
        signed : bool, default=False
            Whether distances are negative on the side that contains the mean training point.

        Returns
        -------
        ndarray of shape (n_samples,)
            Distances in the units of X, or in standard deviations if `covariances` is passed.
        """
        check_is_fitted(self)
        compute_distances = functools.partial(self._model.distance, signed=signed)
        return self._evaluate_model(compute_distances, X, covariances)

    @gather_sharded_arguments
    def project(self, X: ArrayLike) -> np.ndarray:
        """Find the nearest point on the surface for each point.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            Points on the surface, in the dtype of X.
        """
        check_is_fitted(self)
        return self._evaluate_model(lambda x, _: self._model.project(x), X)

    @gather_sharded_arguments
    def transform(self, X: ArrayLike) -> np.ndarray:
        """Remove the noise normal to the surface. This is equivalent to `project`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            Points on the surface, in the dtype of X.
        """
        return self.project(X)

    @gather_sharded_arguments
    def score(self, X: ArrayLike, y: None = None) -> float:
        """Compute the negative median of `distance`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points.
        y : None
            Ignored.

        Returns
        -------
        float
            The score, which is higher for a better fit.
        """
        return -float(np.median(self.distance(X)))

    @property
    def powers_(self) -> np.ndarray:
        """The exponents of each monomial of a polynomial fit."""
        check_is_fitted(self)
        return self._model.powers

    @property
    def coef_(self) -> np.ndarray:
        """The coefficient of each monomial of a polynomial fit."""
        check_is_fitted(self)
        equations = np.asarray(self._model.compute_polynomial()[: self.n_equations_])
        return equations[0] if self._model.zero_set.codimension == 1 else equations

    @property
    def ellipse_(self) -> Ellipse:
        """The geometric parameters of a fit that is an ellipse."""
        check_is_fitted(self)
        if not (ellipse := self._model.compute_ellipse()).exists:
            raise AttributeError("The fitted conic is not an ellipse. Its equation is in coef_.")
        return ellipse

    def _set_fitted_attributes(self, model: ImplicitModel, row_count: int) -> None:
        coefficients = np.asarray(model.zero_set.coefficients)
        if not (np.isfinite(coefficients).all() and np.isfinite(float(model.scale))):
            raise ValueError(f"The features overflowed for method={self.method!r}. Use 'rs*'.")
        if not model.is_determined:
            raise ValueError(
                "Many such curves or surfaces pass through X, whose points may be equal or "
                f"collinear. Decrease degree, raise codimension={self.codimension} or add points."
            )
        self._model = model
        self.inlier_mask_, self.scale_ = model.inlier_mask[:row_count], float(model.scale)
        self.n_trials_, self.confidence_ = model.trial_count, float(model.confidence)
        self.n_equations_ = int(coefficients.any(0).sum())
        self.n_iter_ = max(int(model.record.iterations), 1)

    def _evaluate_model(
        self, method: Callable[..., Array], X: ArrayLike, covariances: ArrayLike | None = None
    ) -> np.ndarray:
        """Return `method(x, covariances)` in the dtype of X. The model limits its own memory."""
        x = densify_matrix(self._validate_points(X, reset=False))
        dtype = np.result_type(x.dtype, self._model.scale.dtype)
        padded, shape = _pad_covariances(covariances, x, dtype), (round_up_to_bucket(len(x)),)
        values = fitting.predict_in_padded_batches(lambda x, _: method(x, padded), x, shape, dtype)
        return values.astype(x.dtype, copy=False)


def _pad_covariances(covariances: ArrayLike | None, x: np.ndarray, dtype: np.dtype) -> Array | None:
    if covariances is None:
        return None
    with fitting.use_compute_dtype(dtype):
        array = np.asarray(validate_covariances(covariances, x.shape, dtype))
        shape = (round_up_to_bucket(len(x)),)
        return array if array.ndim == 2 else fitting.pad_to_device(array, shape, dtype)
