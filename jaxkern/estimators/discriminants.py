"""The kernel Fisher discriminant and the target-class discriminant."""

import functools
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
import scipy.special
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_consistent_length

from jaxkern import models
from jaxkern.estimators.base import Classifier, KernelLike
from jaxkern.estimators.expansion_base import ExpansionEstimator, Model, compute_padded_size
from jaxkern.estimators.validation import FeatureMatrix, encode_labels
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.padding import pad_with_zeros
from jaxkern.support.typing import ArrayLike, RandomState
from jaxkern.support.validation import validate_positive_integer


class _BaseDiscriminant(
    ClassNamePrefixFeaturesOutMixin, Classifier, TransformerMixin, ExpansionEstimator
):
    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float = 1e-3,
        kernel: KernelLike = "rbf",
        gamma: float | str | None = "scale",
        degree: int = 3,
        coef0: float = 1,
        kernel_params: Mapping[str, object] | None = None,
        n_landmarks: int | None = None,
        sampling: str = "uniform",
        random_state: RandomState = None,
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def transform(self, X: ArrayLike) -> np.ndarray:
        """Project points onto the leading discriminant directions.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            Projections, in the dtype of X.
        """
        return self._evaluate_model(X)[:, : self._n_features_out]

    @gather_sharded_arguments
    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the class from `decision_function`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Elements of `classes_`.
        """
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def _validate_training_data(
        self, X: ArrayLike, y: ArrayLike
    ) -> tuple[FeatureMatrix, np.ndarray]:
        self._require_target(y)
        x = self._validate_points(X, reset=True)
        self.classes_, labels = encode_labels(y)
        check_consistent_length(x, labels)
        return x, labels

    def _fit_model(self, x: FeatureMatrix, labels: np.ndarray, fit: Callable[..., Model]) -> Model:
        options = self._select_landmarks(self.n_landmarks, len(labels))
        y = pad_with_zeros(labels, compute_padded_size(len(labels)))
        return self._fit_expansion(
            x, lambda kernel, x, **weights: fit(kernel, x, y, self.alpha, **options, **weights)
        )

    def _compute_scores(self, X: ArrayLike) -> np.ndarray:
        projections = self._evaluate_model(X).astype(np.float64)
        return self._model.compute_scores(projections)


class KernelDiscriminant(_BaseDiscriminant):
    """Fisher's discriminant in a kernel's feature space, as a transformer and a classifier.

    The directions maximize `w' S_B w / w' (S_W + alpha I) w`, for the between-class and
    within-class scatter matrices of the kernel values. The classifier models the projections as
    Gaussian classes with a common covariance.

    Parameters
    ----------
    n_components : int, default=None
        Number of directions that `transform` returns. None selects n_classes - 1.
    alpha : float, default=1e-3
        Regularization that is added to the diagonal of the within-class scatter matrix.
    kernel : str, Kernel or callable, default="rbf"
        The names are "rbf", "linear", "poly" (or "polynomial"), "sigmoid", "laplacian", "chi2",
        "cosine" and "precomputed". The fields of a `jaxkern.kernels.Kernel` are nested parameters,
        such as `kernel__gamma`.
        A callable `kernel(x, y, **kernel_params)` returns one number for two single points.
        The kernel need not be symmetric or positive definite.
    gamma : float, "scale" or "auto", default="scale"
        Coefficient of the "rbf", "poly", "sigmoid", "laplacian" and "chi2" kernels. "scale" is
        1 / (n_features * X.var()), and "auto" is 1 / n_features.
    degree : int, default=3
        Degree of the "poly" kernel.
    coef0 : float, default=1
        Constant term of the "poly" and "sigmoid" kernels.
    kernel_params : dict, default=None
        Keyword arguments of a callable kernel.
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
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    eigenvalues_ : ndarray of shape (n_components,)
        Ratio of between-class to within-class scatter along each direction.
    means_ : ndarray of shape (n_classes, n_components)
        Mean projection of each class.
    priors_ : ndarray of shape (n_classes,)
        Fraction of the training points in each class.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the model in the dtype of X, or in float64 if float32 cannot resolve it.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training points, or their Gram matrix if `kernel="precomputed"`.
        y : array-like of shape (n_samples,)
            Class labels.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._restore_state_on_error():
            x, labels = self._validate_training_data(X, y)
            model = self._fit_model(x, labels, models.fit_kernel_discriminant)
            count = len(model.eigenvalues)
            if self.n_components is not None:
                count = validate_positive_integer(self.n_components, "n_components", count)
            self._n_features_out, self.priors_ = count, model.priors
            self.eigenvalues_, self.means_ = model.eigenvalues[:count], model.means[:, :count]
        return self

    @gather_sharded_arguments
    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Compute the log-probability of each class, up to a constant for each point.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes) or (n_samples,)
            With two classes, the log-odds of the second class.
        """
        scores = self._compute_scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    @gather_sharded_arguments
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Compute the posterior probability of each class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow `classes_`.
        """
        return scipy.special.softmax(self._compute_scores(X), axis=1)


class TargetClassDiscriminant(_BaseDiscriminant):
    """A binary discriminant between one compact target class and all other points.

    This is the method of Kurita and Taguchi, in which each non-target point is a separate class.
    The target is the second element of `classes_`.

    Parameters
    ----------
    n_components : int, default=None
        Number of directions of both `transform` and `decision_function`. None selects all.
    alpha : float, default=1e-3
        Regularization that is added to the diagonal of the within-class scatter matrix.
    kernel : str, Kernel or callable, default="rbf"
        The names are "rbf", "linear", "poly" (or "polynomial"), "sigmoid", "laplacian", "chi2",
        "cosine" and "precomputed". The fields of a `jaxkern.kernels.Kernel` are nested parameters,
        such as `kernel__gamma`.
        A callable `kernel(x, y, **kernel_params)` returns one number for two single points.
        The kernel need not be symmetric or positive definite.
    gamma : float, "scale" or "auto", default="scale"
        Coefficient of the "rbf", "poly", "sigmoid", "laplacian" and "chi2" kernels. "scale" is
        1 / (n_features * X.var()), and "auto" is 1 / n_features.
    degree : int, default=3
        Degree of the "poly" kernel.
    coef0 : float, default=1
        Constant term of the "poly" and "sigmoid" kernels.
    kernel_params : dict, default=None
        Keyword arguments of a callable kernel.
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
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    eigenvalues_ : ndarray of shape (n_components,)
        Ratio of between-class to within-class scatter along each direction.
    threshold_ : float
        Largest distance from the mean of the target class at which a point is classified as a
        target. It maximizes the balanced accuracy on the training set.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the model in the dtype of X, or in float64 if float32 cannot resolve it.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training points, or their Gram matrix if `kernel="precomputed"`.
        y : array-like of shape (n_samples,)
            Labels of two classes, of which the larger marks the target.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._restore_state_on_error():
            x, labels = self._validate_training_data(X, y)
            if len(self.classes_) > 2:
                raise ValueError(
                    f"Only binary classification is supported, but y has {len(self.classes_)} "
                    "classes. Pass y == target."
                )
            if count := self.n_components:
                count = validate_positive_integer(count, "n_components")
                count = min(count, self.n_landmarks or count, len(labels))
            fit = functools.partial(models.fit_target_class_discriminant, components=count)
            model = self._fit_model(x, labels, fit)
            self._n_features_out = count or max(int((model.eigenvalues > 0).sum()), 1)
            self.eigenvalues_ = model.eigenvalues[: self._n_features_out]
            self.threshold_ = float(model.threshold)
        return self

    @gather_sharded_arguments
    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Compute `threshold_` minus the distance from the mean of the target class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Scores, which are positive for the target class.
        """
        return self._compute_scores(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
