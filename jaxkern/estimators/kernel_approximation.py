"""Transformers to explicit features whose inner products approximate a kernel."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_is_fitted

from jaxkern import models
from jaxkern.estimators import fitting
from jaxkern.estimators.base import FloatTransformerMixin, KernelEstimator, KernelLike
from jaxkern.estimators.expansion_base import ExpansionEstimator, compute_padded_size
from jaxkern.estimators.validation import densify_matrix, draw_seed
from jaxkern.kernels import Kernel
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.sharding import fetch_tree_to_host
from jaxkern.support.typing import ArrayLike, RandomState

_MAX_BATCH_ELEMENTS = 2**24
# Up to these sizes, all row counts share the executable of one batch size.
_MAX_SMALL_ROWS, _MAX_SMALL_COMPONENTS, _SMALL_BATCH_SIZE = 1024, 512, 256


class _BaseLandmarkMap(ClassNamePrefixFeaturesOutMixin, FloatTransformerMixin, ExpansionEstimator):
    @gather_sharded_arguments
    def transform(self, X: ArrayLike) -> np.ndarray:
        """Compute one feature for each landmark.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples, n_landmarks)
            Features, in the dtype of X.
        """
        return self._evaluate_model(X)[:, : self._n_features_out]

    def _fit_map(self, X: ArrayLike, count_name: str, **options: Any) -> None:
        """Fit the map. `count_name` is the parameter that holds the number of landmarks."""
        x, count = self._validate_points(X, reset=True), getattr(self, count_name)
        selection = self._select_landmarks(count, x.shape[0], count_name)
        count = min(count or x.shape[0], x.shape[0])
        fit = functools.partial(models.fit_empirical_kernel_map, **options)
        if self._has_callable_kernel and selection and self.sampling == "uniform":
            # The map depends only on the landmarks, and each call of a Python kernel is slow.
            self.component_indices_ = selection["landmarks"][:count]
            model = self._fit_expansion(x[self.component_indices_], fit)
        else:
            model = self._fit_expansion(x, functools.partial(fit, **selection))
            indices = np.asarray(model.indices) if selection else np.arange(count)
            self.component_indices_ = indices[:count]
        self._n_features_out, self.components_ = count, x[self.component_indices_]
        self.normalization_ = model.normalization[:count, :count]


class EmpiricalKernelMap(_BaseLandmarkMap):
    """Euclidean features from any similarity, which may be indefinite or asymmetric.

    The features are `K^(-1/2) k(x)`, where k(x) holds the similarities of x to the landmarks and K
    is the symmetrized Gram matrix of the landmarks.

    Parameters
    ----------
    kernel : str, Kernel or callable, default="rbf"
        The names are "rbf", "linear", "poly" (or "polynomial"), "sigmoid", "laplacian", "chi2",
        "cosine" and "precomputed". The fields of a `jaxkern.kernels.Kernel` are nested parameters,
        such as `kernel__gamma`.
        A callable `kernel(x, y, **kernel_params)` returns one number for two single points.
    gamma : float, "scale" or "auto", default="scale"
        Coefficient of the "rbf", "poly", "sigmoid", "laplacian" and "chi2" kernels. "scale" is
        1 / (n_features * X.var()), and "auto" is 1 / n_features.
    degree : int, default=3
        Degree of the "poly" kernel.
    coef0 : float, default=1
        Constant term of the "poly" and "sigmoid" kernels.
    kernel_params : dict, default=None
        Keyword arguments of a callable kernel.
    whiten : bool, default=True
        Whether to multiply by K^(-1/2). Otherwise the features are k(x).
    negatives : {"drop", "flip"}, default="drop"
        Whether negative eigenvalues of K are omitted or replaced by their absolute values.
    n_landmarks : int, default=None
        Number of training points that span the solution (the Nyström approximation). None uses
        all points, which is exact.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How landmarks are drawn. "pivoted" draws each one where the approximation error of the
        previous landmarks is large.
    random_state : int, RandomState or None, default=None
        Seed of the landmarks.

    Attributes
    ----------
    components_ : ndarray of shape (n_landmarks, n_features)
        The landmarks.
    component_indices_ : ndarray of shape (n_landmarks,)
        Row indices of the landmarks in the training data.
    normalization_ : ndarray of shape (n_landmarks, n_landmarks)
        The matrix that maps kernel values at the landmarks to features.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        kernel: KernelLike = "rbf",
        *,
        gamma: float | str | None = "scale",
        degree: int = 3,
        coef0: float = 1,
        kernel_params: Mapping[str, object] | None = None,
        whiten: bool = True,
        negatives: str = "drop",
        n_landmarks: int | None = None,
        sampling: str = "uniform",
        random_state: RandomState = None,
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Select the landmarks, and whiten their Gram matrix.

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
        with self._restore_state_on_error():
            self._fit_map(X, "n_landmarks", whiten=self.whiten, negatives=self.negatives)
        return self


class Nystroem(_BaseLandmarkMap):
    """Features whose inner products are exact on the span of `n_components` landmarks.

    The features are `K^(-1/2) k(x)`, where k(x) holds the kernel values of x at the landmarks and
    K is the Gram matrix of the landmarks.

    Parameters
    ----------
    kernel : str, Kernel or callable, default="rbf"
        The names are "rbf", "linear", "poly" (or "polynomial"), "sigmoid", "laplacian", "chi2",
        "cosine" and "precomputed". The fields of a `jaxkern.kernels.Kernel` are nested parameters,
        such as `kernel__gamma`.
        A callable `kernel(x, y, **kernel_params)` returns one number for two single points.
    gamma : float, "scale", "auto" or None, default=None
        Coefficient of the "rbf", "poly", "sigmoid", "laplacian" and "chi2" kernels. "scale" is
        1 / (n_features * X.var()), "auto" is 1 / n_features, and None is scikit-learn's default.
    coef0 : float, default=None
        Constant term of the "poly" and "sigmoid" kernels.
    degree : int, default=None
        Degree of the "poly" kernel.
    kernel_params : dict, default=None
        Keyword arguments of a callable kernel, or defaults for the parameters of a named kernel.
    n_components : int, default=100
        Number of landmarks, which is limited to the number of training points.
    random_state : int, RandomState or None, default=None
        Seed of the landmarks. With uniform sampling, scikit-learn draws the same landmarks.
    n_jobs : int, default=None
        Ignored, because all cores are used.
    sampling : {"uniform", "pivoted"}, default="uniform"
        How landmarks are drawn. "pivoted" draws each one where the approximation error of the
        previous landmarks is large.

    Attributes
    ----------
    components_ : ndarray of shape (n_landmarks, n_features)
        The landmarks.
    component_indices_ : ndarray of shape (n_landmarks,)
        Row indices of the landmarks in the training data.
    normalization_ : ndarray of shape (n_landmarks, n_landmarks)
        The matrix that maps kernel values at the landmarks to features.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        kernel: KernelLike = "rbf",
        *,
        gamma: float | str | None = None,
        coef0: float | None = None,
        degree: int | None = None,
        kernel_params: Mapping[str, object] | None = None,
        n_components: int = 100,
        random_state: RandomState = None,
        n_jobs: int | None = None,
        sampling: str = "uniform",
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Select the landmarks, and whiten their Gram matrix.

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
        with self._restore_state_on_error():
            self._fit_map(X, "n_components")
        if self._n_features_out < self.n_components:
            fitting.warn_user(
                f"n_components={self.n_components} exceeds n_samples={self._n_features_out}, so "
                "all samples are used as landmarks."
            )
        return self

    def _get_kernel_parameters(self) -> dict[str, Any]:
        # Nystroem is the only scikit-learn estimator that applies kernel_params to a named kernel.
        return (self.kernel_params or {}) | super()._get_kernel_parameters()


class RandomFourierFeatures(
    ClassNamePrefixFeaturesOutMixin, FloatTransformerMixin, KernelEstimator
):
    """Random features whose inner products are unbiased estimates of a stationary kernel.

    The features are `sqrt(2 / n_components) cos(x W + b)`, where the frequencies W are drawn from
    the spectral density of the kernel and the phases b are uniform (Rahimi and Recht, 2007).

    Parameters
    ----------
    kernel : {"rbf", "laplacian"} or Kernel, default="rbf"
        A `Kernel` must be an `RBF`, `Laplacian`, `Matern` or `RationalQuadratic`.
    gamma : float, "scale" or "auto", default="scale"
        Coefficient of a named kernel. "scale" is 1 / (n_features * X.var()), and "auto" is
        1 / n_features.
    n_components : int, default=100
        Number of features.
    random_state : int, RandomState or None, default=None
        Seed of the frequencies and phases.

    Attributes
    ----------
    random_weights_ : ndarray of shape (n_features, n_components)
        The frequencies W.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        kernel: str | Kernel = "rbf",
        *,
        gamma: float | str = "scale",
        n_components: int = 100,
        random_state: RandomState = None,
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Draw the frequencies and phases.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._restore_state_on_error():
            x = densify_matrix(self._validate_points(X, reset=True))
            if isinstance(kernel := self._resolve_kernel(x), str):
                raise ValueError(
                    f"kernel must be a named kernel or a jaxkern.kernels.Kernel, got "
                    f"{self.kernel!r}. Nystroem accepts any kernel."
                )
            key = draw_seed(self.random_state)
            with fitting.use_compute_dtype(x.dtype):
                model = models.fit_random_fourier_features(kernel, x, self.n_components, key=key)
            self._model, self._n_features_out = fetch_tree_to_host(model), self.n_components
            self.random_weights_ = self._model.frequencies
        return self

    @gather_sharded_arguments
    def transform(self, X: ArrayLike) -> np.ndarray:
        """Compute the random features.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            Features, in the dtype of X.
        """
        check_is_fitted(self)
        x = self._validate_points(X, reset=False)
        max_rows = _MAX_BATCH_ELEMENTS // (x.shape[1] + self.n_components) + 1
        is_small = x.shape[0] <= _MAX_SMALL_ROWS and self.n_components <= _MAX_SMALL_COMPONENTS
        batch_size = min(_SMALL_BATCH_SIZE if is_small else x.shape[0], max_rows)
        return fitting.predict_in_padded_batches(
            lambda batch, _: np.asarray(self._model.transform(batch), x.dtype),
            x,
            (compute_padded_size(batch_size),),
            self.random_weights_.dtype,
            # The model subtracts its origin on the host, before it rounds to its own dtype.
            pad=lambda batch, shape, _: fitting.pad_array(batch, shape, x.dtype),
        )
