"""A cross-validated grid search whose fits share their kernel evaluations."""

import inspect
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import scipy.stats
from sklearn import get_config
from sklearn.base import clone, is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import BaseCrossValidator, GridSearchCV, ParameterGrid, check_cv
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import _check_method_params, check_is_fitted

from jaxkern.estimators.fitting import warn_user
from jaxkern.estimators.svm import SVC, SVR
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.pickling import register_pickling
from jaxkern.support.progress import create_progress_bar
from jaxkern.support.typing import ArrayLike

Scorer: TypeAlias = Callable[..., float]
Parameters: TypeAlias = dict[str, Any]


@register_pickling
class SVMSearchCV(GridSearchCV):
    """`GridSearchCV` for an `SVC` or `SVR`, with kernel evaluations shared between the fits.

    The folds are solved as one batch, starting from one fit to all points. Each C starts from the
    solution and the gradient of the next smaller C. Every fit reaches `tol` on its own fold, so
    the held-out points do not influence it.

    Parameters
    ----------
    estimator : SVC or SVR
        The `jaxkern` estimator to tune.
    param_grid : dict or list of dict
        Candidate values by parameter name, such as `C`, `gamma` or `kernel__gamma`.
    scoring : str or callable, default=None
        A single scorer. None uses the estimator's `score`.
    cv : int, cross-validation splitter or iterable, default=None
        The folds, as in `GridSearchCV`. None selects 5 folds, which are stratified for an `SVC`.
    refit : bool, default=True
        Whether to fit `best_estimator_` to all points. Prediction requires it.
    verbose : bool, default=False
        Whether to always show progress. Otherwise a slow search shows it on a terminal.

    Attributes
    ----------
    cv_results_ : dict of ndarray
        Parameters and test scores of each candidate, as in `GridSearchCV` but without times.
    best_params_ : dict
        The candidate with the highest mean test score.
    best_index_ : int
        Index of that candidate in `cv_results_`.
    best_score_ : float
        Mean test score of that candidate.
    best_estimator_ : SVC or SVR
        That candidate, fitted to all points. Defined only with `refit`.
    refit_time_ : float
        Duration of that fit, in seconds. Defined only with `refit`.
    n_splits_ : int
        Number of folds.
    scorer_ : callable
        The scorer.
    multimetric_ : bool
        Always False.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        estimator: SVC | SVR,
        param_grid: Mapping[str, Iterable] | Sequence[Mapping[str, Iterable]],
        *,
        scoring: str | Scorer | None = None,
        cv: int | BaseCrossValidator | Iterable | None = None,
        refit: bool = True,
        verbose: bool = False,
    ):
        self.estimator, self.param_grid, self.scoring = estimator, param_grid, scoring
        self.cv, self.refit, self.verbose = cv, refit, verbose

    @property
    def scorer_(self) -> Scorer:
        """The scorer. It is created on access, so that a model file need not store it."""
        check_is_fitted(self)
        return check_scoring(self.estimator, self.scoring)

    @gather_sharded_arguments
    def fit(self, X: ArrayLike, y: ArrayLike, **params: ArrayLike) -> Self:
        """Score every candidate on every fold.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training points, or their Gram matrix if `kernel="precomputed"`.
        y : array-like of shape (n_samples,)
            Class labels or targets.
        **params : array-like of shape (n_samples,)
            `sample_weight` for the fits and the scores, and `groups` for the splitter. With
            scikit-learn's metadata routing enabled, each parameter goes where it is requested.

        Returns
        -------
        self
            The fitted estimator.
        """
        if not isinstance(self.estimator, SVC | SVR):
            raise TypeError(
                f"estimator must be a jaxkern.SVC or SVR, got {self.estimator!r}. "
                "Use GridSearchCV for other estimators and for pipelines."
            )
        if isinstance(self.scoring, list | tuple | set | dict) or not isinstance(self.refit, bool):
            raise ValueError(
                "scoring must be a single scorer and refit must be a bool, got "
                f"scoring={self.scoring!r} and refit={self.refit!r}."
            )
        scorer = check_scoring(self.estimator, self.scoring)
        weights, split_params, score_params = self._route_params(params, scorer)
        X, y, weights = indexable(X, y, weights)
        splitter = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        rows = np.arange(np.shape(y)[0])
        splits = [(rows[train], rows[test]) for train, test in splitter.split(X, y, **split_params)]
        train_indices, test_indices = zip(*splits, strict=True)
        candidates = list(ParameterGrid(self.param_grid))
        scores = np.empty((len(candidates), len(splits)))

        def score_fold(fitted: SVC | SVR, fold_index: int) -> float:
            test = test_indices[fold_index]
            options = _check_method_params(X, score_params, test)
            progress_bar.update()
            return scorer(fitted, _safe_indexing(X, test), _safe_indexing(y, test), **options)

        with create_progress_bar(scores.size, "Search", self.verbose or None) as progress_bar:
            for group in _group_candidates(candidates):
                estimator = self._create_candidate(candidates[group[0]])
                Cs = [candidates[index].get("C", self.estimator.C) for index in group]
                scores[group] = estimator.score_path(X, y, Cs, train_indices, score_fold, weights)

        self.multimetric_, self.n_splits_ = False, len(splits)
        self.cv_results_ = _build_cv_results(candidates, scores)
        self.best_index_ = int(self.cv_results_["rank_test_score"].argmin())
        self.best_params_ = candidates[self.best_index_]
        self.best_score_ = self.cv_results_["mean_test_score"][self.best_index_]
        if self.refit:
            start_time = time.perf_counter()
            self.best_estimator_ = self._create_candidate(self.best_params_).fit(X, y, weights)
            self.refit_time_ = time.perf_counter() - start_time
            if hasattr(self.best_estimator_, "feature_names_in_"):
                self.feature_names_in_ = self.best_estimator_.feature_names_in_
        return self

    def _route_params(
        self, params: Parameters, scorer: Scorer
    ) -> tuple[ArrayLike | None, Parameters, Parameters]:
        """Return the sample weights of the fits, and the keywords of the splitter and scorer."""
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **params)
            weights = routed.estimator.fit.get("sample_weight")
            return weights, routed.splitter.split, routed.scorer.score
        if unknown := sorted(params.keys() - {"sample_weight", "groups"}):
            raise TypeError(f"fit accepts only sample_weight and groups, got {unknown}.")
        weights, split_params = params.get("sample_weight"), {"groups": params.get("groups")}
        if weights is None:
            return None, split_params, {}
        if not _supports_sample_weight(scorer):
            warn_user(f"scoring={scorer} does not support sample_weight, so it is unweighted.")
            return weights, split_params, {}
        return weights, split_params, {"sample_weight": weights}

    def _create_candidate(self, params: Parameters) -> SVC | SVR:
        return clone(self.estimator).set_params(**clone(params, safe=False))


def _group_candidates(candidates: list[Parameters]) -> list[list[int]]:
    """Return the indices of each group of candidates that differ only in C."""
    groups: dict[tuple[tuple[str, int], ...], list[int]] = {}
    for index, params in enumerate(candidates):
        # ParameterGrid reuses the value objects, and a kernel has no useful hash.
        key = tuple((name, id(value)) for name, value in params.items() if name != "C")
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _supports_sample_weight(scorer: Scorer) -> bool:
    parameters = inspect.signature(getattr(scorer, "_score_func", scorer)).parameters.values()
    return any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters)


def _build_cv_results(candidates: list[Parameters], scores: np.ndarray) -> Parameters:
    """Return `GridSearchCV.cv_results_`, without times, from (candidates, folds) `scores`."""
    results: Parameters = {}
    for index, params in enumerate(candidates):
        for name, value in params.items():
            column = results.setdefault(f"param_{name}", np.ma.masked_all(len(candidates), object))
            column[index] = value
    means = scores.mean(1)
    ranks = scipy.stats.rankdata(-np.nan_to_num(means, nan=-np.inf), method="min")
    return results | {
        "params": candidates,
        **{f"split{fold}_test_score": column for fold, column in enumerate(scores.T)},
        "mean_test_score": means,
        "std_test_score": scores.std(1),
        "rank_test_score": ranks.astype(np.int32),
    }
