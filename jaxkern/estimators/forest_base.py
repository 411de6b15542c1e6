"""Base classes of the four forest estimators."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import Classifier, Regressor
from jaxkern.estimators.fitting import use_compute_dtype, warn_user
from jaxkern.estimators.tree_base import TreeEstimator
from jaxkern.estimators.validation import compute_class_weights, draw_seed, encode_labels
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.typing import ArrayLike
from jaxkern.support.validation import validate_sample_weight
from jaxkern.trees import LeafAgreement
from jaxkern.trees.builder.settings import ForestSettings
from jaxkern.trees.fit import ForestTrainingProblem


class BaseForest(TreeEstimator, abc.ABC):
    """Adapter between scikit-learn's forest interface and `jaxkern.trees`."""

    _splitter: ClassVar[str]

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Grow the trees.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            NaN marks a missing value. With `patch_tests`, the shape is
            (n_samples, height, width[, channels]).
        y : array-like of shape (n_samples,)
            Class labels or targets. A regressor also accepts the shape (n_samples, n_outputs).
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights. None gives each sample the weight 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._restore_state_on_error():
            if self.monotonic_cst is not None:
                raise ValueError(f"monotonic_cst is not supported, got {self.monotonic_cst!r}.")
            if self.oob_score and not self.bootstrap:
                raise ValueError(f"oob_score={self.oob_score!r} requires bootstrap=True.")
            self._require_target(y)
            previous_forest = getattr(self, "forest_", None) if self.warm_start else None
            x = self._validate_samples(X, reset=previous_forest is None)
            check_consistent_length(x, y)
            if previous_forest is None:
                self._seed = draw_seed(self.random_state)
            weights = validate_sample_weight(sample_weight, len(x), np.dtype(float))
            problem = self._build_problem(x, y, np.asarray(weights))
            self.forest_ = problem.fit_forest(previous_forest)
            self.feature_importances_ = self.forest_.importances
            if self.oob_score:
                self._score_out_of_bag(problem)
        return self

    @gather_sharded_arguments
    def apply(self, X: ArrayLike) -> np.ndarray:
        """Find the leaf that each sample reaches in each tree.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            NaN marks a missing value. With `patch_tests`, the shape is
            (n_samples, height, width[, channels]).

        Returns
        -------
        ndarray of shape (n_samples, n_estimators)
            Index of each leaf within its tree.
        """
        x = self._validate_samples(X, reset=False)
        return np.array(self.forest_.apply(x), np.intp)

    @property
    def kernel_(self) -> LeafAgreement:
        """The fraction of trees in which two points reach the same leaf, as a kernel."""
        check_is_fitted(self)
        return LeafAgreement(self.forest_)

    @abc.abstractmethod
    def _build_problem(
        self, x: np.ndarray, y: ArrayLike, weights: np.ndarray
    ) -> ForestTrainingProblem:
        """Validate y, set the attributes that describe it, and return the training problem."""

    @abc.abstractmethod
    def _set_oob_attributes(self, means: np.ndarray, y: np.ndarray, is_scored: np.ndarray) -> None:
        """Set the out-of-bag attributes from each sample's mean leaf value."""

    def _get_fit_options(self) -> dict[str, Any]:
        names = {field.name for field in dataclasses.fields(ForestSettings)}
        options = {name: value for name, value in self.get_params().items() if name in names}
        verbose = bool(self.verbose) or None
        return options | {"splitter": self._splitter, "verbose": verbose, "key": self._seed}

    def _average_leaves(self, X: ArrayLike) -> np.ndarray:
        x = self._validate_samples(X, reset=False)
        with use_compute_dtype(np.float64):
            return np.array(self.forest_.means(x))

    def _score_out_of_bag(self, problem: ForestTrainingProblem) -> None:
        with use_compute_dtype(np.float64):
            means = problem.predict_out_of_bag(self.forest_)
        is_scored, remedy = ~np.isnan(means[:, 0]), f"Increase n_estimators={self.n_estimators}."
        if not is_scored.any():
            raise ValueError(f"Every tree drew every sample, so none is out of bag. {remedy}")
        if not is_scored.all():
            warn_user(
                f"{(~is_scored).sum()} samples were drawn by every tree. Their out-of-bag values "
                f"are NaN, and oob_score_ excludes them. {remedy}"
            )
        self._set_oob_attributes(means, problem.y, is_scored)


class ForestClassifier(Classifier, BaseForest):
    """A forest whose leaves store class distributions."""

    @gather_sharded_arguments
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Compute class probabilities, as the mean of the leaves' class distributions.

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
        return self._average_leaves(X)

    @gather_sharded_arguments
    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Compute the logarithm of `predict_proba`.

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
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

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
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]

    def _build_problem(
        self, x: np.ndarray, y: ArrayLike, weights: np.ndarray
    ) -> ForestTrainingProblem:
        classes, labels = encode_labels(y)
        if self.warm_start and not np.array_equal(classes, getattr(self, "classes_", classes)):
            raise ValueError(f"warm_start requires the same classes as before, got {classes}.")
        self.classes_, self.n_classes_, self.n_outputs_ = classes, len(classes), 1
        options, class_weight = self._get_fit_options(), self.class_weight
        if isinstance(class_weight, str) and class_weight == "balanced_subsample":
            options["balances_each_tree"] = True
        else:
            class_weights = compute_class_weights(class_weight, classes, labels, weights)
            weights = weights * class_weights[labels]
        return ForestTrainingProblem.from_labels(x, labels, weights, **options)

    def _set_oob_attributes(self, means: np.ndarray, y: np.ndarray, is_scored: np.ndarray) -> None:
        metric = self.oob_score if callable(self.oob_score) else accuracy_score
        self.oob_decision_function_ = means
        self.oob_score_ = metric(y[is_scored], means[is_scored].argmax(1))


class ForestRegressor(MultiOutputMixin, Regressor, BaseForest):
    """A forest whose leaves store mean targets."""

    @gather_sharded_arguments
    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the targets, as the mean of the leaves' values.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            NaN marks a missing value. With `patch_tests`, the shape is
            (n_samples, height, width[, channels]).

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            Predictions in float64.
        """
        return _squeeze_single_output(self._average_leaves(X))

    def _build_problem(
        self, x: np.ndarray, y: ArrayLike, weights: np.ndarray
    ) -> ForestTrainingProblem:
        targets = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        self.n_outputs_, targets = targets[0].size, _squeeze_single_output(targets)
        return ForestTrainingProblem.from_targets(x, targets, weights, **self._get_fit_options())

    def _set_oob_attributes(self, means: np.ndarray, y: np.ndarray, is_scored: np.ndarray) -> None:
        metric = self.oob_score if callable(self.oob_score) else r2_score
        self.oob_prediction_, y = _squeeze_single_output(means), _squeeze_single_output(y)
        self.oob_score_ = metric(y[is_scored], self.oob_prediction_[is_scored])


def _squeeze_single_output(targets: np.ndarray) -> np.ndarray:
    return targets[:, 0] if targets.shape[1:] == (1,) else targets
