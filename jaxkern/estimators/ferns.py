"""Random ferns."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from sklearn.utils import check_consistent_length

from jaxkern import trees
from jaxkern.estimators.base import Classifier
from jaxkern.estimators.fitting import use_compute_dtype
from jaxkern.estimators.tree_base import TreeEstimator
from jaxkern.estimators.validation import draw_seed, encode_labels
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.typing import ArrayLike, RandomState


class RandomFernsClassifier(Classifier, TreeEstimator):
    """Groups of random binary tests, combined by naive Bayes.

    The outcomes of a fern's tests form the index of a cell, which counts the training samples of
    each class. Thresholds are random quantiles of the first training set.

    Parameters
    ----------
    n_ferns : int, default=100
        Number of ferns.
    depth : int, default=10
        Number of tests in a fern, which has 2^depth cells.
    prior : float, default=0.1
        Pseudocount of each cell and class, as a multiple of a typical sample weight.
    patch_tests : str or sequence of str, default=None
        If set, the samples are image patches and the features are random pixel tests of these
        types: "value", "sum", "difference", "absolute_difference", "comparison",
        "two_differences", "orientations" or "all".
    random_state : int, RandomState or None, default=None
        Seed of the tests.

    Attributes
    ----------
    ferns_ : jaxkern.trees.Ferns
        The fitted model, a pytree. Its classes are indices into `classes_`.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        n_ferns: int = 100,
        *,
        depth: int = 10,
        prior: float = 0.1,
        patch_tests: str | Sequence[str] | None = None,
        random_state: RandomState = None,
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Draw the tests, and count the samples.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            NaN marks a missing value. With `patch_tests`, the shape is
            (n_samples, height, width[, channels]).
        y : array-like of shape (n_samples,)
            Class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. None gives each sample the weight 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._restore_state_on_error():
            self.__dict__.pop("ferns_", None)
            return self._count_samples(X, y, None, sample_weight)

    @gather_sharded_arguments
    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add samples to the counts. The first call also draws the tests.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            NaN marks a missing value. With `patch_tests`, the shape is
            (n_samples, height, width[, channels]).
        y : array-like of shape (n_samples,)
            Class labels.
        classes : array-like of shape (n_classes,), default=None
            All possible labels. It is required in the first call, and cannot change.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. None gives each sample the weight 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        labels = None if classes is None else np.unique(classes)
        if not hasattr(self, "ferns_"):
            if labels is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
        elif labels is not None and not np.array_equal(labels, self.classes_):
            raise ValueError(f"classes must remain {self.classes_}, got {labels}.")
        with self._restore_state_on_error():
            return self._count_samples(X, y, labels, sample_weight)

    @gather_sharded_arguments
    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Compute the log-probability of each class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            NaN marks a missing value. With `patch_tests`, the shape is
            (n_samples, height, width[, channels]).

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow `classes_`.
        """
        x = self._validate_samples(X, reset=False)
        with use_compute_dtype(np.float64):
            return np.array(self.ferns_.predict_log_proba(x))

    @gather_sharded_arguments
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Compute the probability of each class. Naive Bayes makes it overconfident.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            NaN marks a missing value. With `patch_tests`, the shape is
            (n_samples, height, width[, channels]).

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow `classes_`.
        """
        return np.exp(self.predict_log_proba(X))

    @gather_sharded_arguments
    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            NaN marks a missing value. With `patch_tests`, the shape is
            (n_samples, height, width[, channels]).

        Returns
        -------
        ndarray of shape (n_samples,)
            Elements of `classes_`.
        """
        class_indices = self.predict_log_proba(X).argmax(1)
        return self.classes_[class_indices]

    def _count_samples(
        self, X: ArrayLike, y: ArrayLike, classes: np.ndarray | None, weights: ArrayLike | None
    ) -> Self:
        self._require_target(y)
        is_first_call = not hasattr(self, "ferns_")
        x, (present, labels) = self._validate_samples(X, reset=is_first_call), encode_labels(y)
        check_consistent_length(x, labels)
        if is_first_call:
            self.classes_ = present if classes is None else classes
        if not np.isin(present, self.classes_).all():
            raise ValueError(f"y has labels that are not among the classes {self.classes_}.")
        labels = np.searchsorted(self.classes_, present)[labels]
        if is_first_call:
            options = self.get_params() | {"classes": np.arange(len(self.classes_))}
            options["key"] = draw_seed(options.pop("random_state"))
            self.ferns_ = trees.fit_ferns(x, labels, sample_weight=weights, **options)
        else:
            self.ferns_ = self.ferns_.updated(x, labels, weights)
        return self
