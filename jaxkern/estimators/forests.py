"""Random forests and extremely randomized trees."""

from collections.abc import Callable, Sequence

from jaxkern.estimators.forest_base import ForestClassifier, ForestRegressor
from jaxkern.estimators.validation import ClassWeight
from jaxkern.support.typing import RandomState


class RandomForestClassifier(ForestClassifier):
    """A random forest of classification trees.

    Each node selects the best threshold from a histogram of each candidate feature
    (Breiman, 2001).

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        Impurity measure. "entropy" and "log_loss" are equivalent.
    max_depth : int, default=None
        Maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        Minimum number, or fraction, of samples in a node that is split.
    min_samples_leaf : int or float, default=1
        Minimum number, or fraction, of samples in a leaf.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of the total sample weight in a leaf.
    max_features : {"sqrt", "log2"}, int, float or None, default="sqrt"
        Number, or fraction, of features that are candidates at each node. None uses all.
    max_leaf_nodes : int, default=None
        Maximum number of leaves of a tree, selected best-first. None sets no limit.
    min_impurity_decrease : float, default=0.0
        Minimum weighted impurity decrease of a split.
    bootstrap : bool, default=True
        Whether each tree is fitted to a bootstrap sample, drawn in proportion to `sample_weight`.
    oob_score : bool or callable, default=False
        Whether to compute `oob_score_`, which requires `bootstrap=True`. A callable
        `metric(y_true, y_pred)` replaces the metric of `score`.
    n_jobs : int, default=None
        Number of CPU threads. None uses all cores. The result does not depend on it.
    random_state : int, RandomState or None, default=None
        Seed. The same seed gives the same forest on every device.
    verbose : int, default=0
        Nonzero always shows progress. Otherwise a slow fit shows it on a terminal.
    warm_start : bool, default=False
        Whether `fit` keeps the existing trees and adds new ones, up to `n_estimators`.
    class_weight : dict, "balanced" or "balanced_subsample", default=None
        A factor of `sample_weight` for each class. "balanced" gives all classes the same total
        weight, and "balanced_subsample" does so within each bootstrap sample.
    ccp_alpha : float, default=0.0
        Parameter of minimal cost-complexity pruning. 0 disables pruning.
    max_samples : int or float, default=None
        Size of each bootstrap sample, as a number or a fraction of the rows. None is n_samples.
    monotonic_cst : None, default=None
        Must be None. Monotonicity constraints are not supported.
    patch_tests : str or sequence of str, default=None
        If set, the samples are image patches and the features are random pixel tests of these
        types: "value", "sum", "difference", "absolute_difference", "comparison",
        "two_differences", "orientations" or "all".
    n_tests : int, default=4096
        Number of pixel tests to draw if `patch_tests` is set.

    Attributes
    ----------
    forest_ : jaxkern.trees.Forest
        The fitted model, a pytree. It replaces scikit-learn's `estimators_`.
    kernel_ : jaxkern.trees.LeafAgreement
        The kernel whose value is the fraction of trees in which two points reach the same leaf.
    feature_importances_ : ndarray of shape (n_features,)
        Normalized impurity decrease of each feature, or of each pixel test.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    n_classes_ : int
        Number of classes.
    n_outputs_ : int
        Always 1.
    oob_score_ : float
        Out-of-bag accuracy. Defined only if `oob_score` is set.
    oob_decision_function_ : ndarray of shape (n_samples, n_classes)
        Out-of-bag class probabilities, which are NaN for a sample that every tree drew. Defined
        only if `oob_score` is set.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    _splitter = "best"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: int = 0,
        warm_start: bool = False,
        class_weight: ClassWeight = None,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: None = None,
        patch_tests: str | Sequence[str] | None = None,
        n_tests: int = 4096,
    ):
        self._store_init_parameters(locals())


class RandomForestRegressor(ForestRegressor):
    """A random forest of regression trees.

    Each node selects the best threshold from a histogram of each candidate feature
    (Breiman, 2001).

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"squared_error", "friedman_mse"}, default="squared_error"
        Impurity measure.
    max_depth : int, default=None
        Maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        Minimum number, or fraction, of samples in a node that is split.
    min_samples_leaf : int or float, default=1
        Minimum number, or fraction, of samples in a leaf.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of the total sample weight in a leaf.
    max_features : {"sqrt", "log2"}, int, float or None, default=1.0
        Number, or fraction, of features that are candidates at each node. None uses all.
    max_leaf_nodes : int, default=None
        Maximum number of leaves of a tree, selected best-first. None sets no limit.
    min_impurity_decrease : float, default=0.0
        Minimum weighted impurity decrease of a split.
    bootstrap : bool, default=True
        Whether each tree is fitted to a bootstrap sample, drawn in proportion to `sample_weight`.
    oob_score : bool or callable, default=False
        Whether to compute `oob_score_`, which requires `bootstrap=True`. A callable
        `metric(y_true, y_pred)` replaces the metric of `score`.
    n_jobs : int, default=None
        Number of CPU threads. None uses all cores. The result does not depend on it.
    random_state : int, RandomState or None, default=None
        Seed. The same seed gives the same forest on every device.
    verbose : int, default=0
        Nonzero always shows progress. Otherwise a slow fit shows it on a terminal.
    warm_start : bool, default=False
        Whether `fit` keeps the existing trees and adds new ones, up to `n_estimators`.
    ccp_alpha : float, default=0.0
        Parameter of minimal cost-complexity pruning. 0 disables pruning.
    max_samples : int or float, default=None
        Size of each bootstrap sample, as a number or a fraction of the rows. None is n_samples.
    monotonic_cst : None, default=None
        Must be None. Monotonicity constraints are not supported.
    patch_tests : str or sequence of str, default=None
        If set, the samples are image patches and the features are random pixel tests of these
        types: "value", "sum", "difference", "absolute_difference", "comparison",
        "two_differences", "orientations" or "all".
    n_tests : int, default=4096
        Number of pixel tests to draw if `patch_tests` is set.

    Attributes
    ----------
    forest_ : jaxkern.trees.Forest
        The fitted model, a pytree. It replaces scikit-learn's `estimators_`.
    kernel_ : jaxkern.trees.LeafAgreement
        The kernel whose value is the fraction of trees in which two points reach the same leaf.
    feature_importances_ : ndarray of shape (n_features,)
        Normalized impurity decrease of each feature, or of each pixel test.
    n_outputs_ : int
        Number of targets.
    oob_score_ : float
        Out-of-bag coefficient of determination. Defined only if `oob_score` is set.
    oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        Out-of-bag predictions, which are NaN for a sample that every tree drew. Defined only if
        `oob_score` is set.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    _splitter = "best"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: int = 0,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: None = None,
        patch_tests: str | Sequence[str] | None = None,
        n_tests: int = 4096,
    ):
        self._store_init_parameters(locals())


class ExtraTreesClassifier(ForestClassifier):
    """An ensemble of extremely randomized classification trees.

    Each node draws one random threshold for each candidate feature, and selects the best of them
    (Geurts, Ernst and Wehenkel, 2006).

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        Impurity measure. "entropy" and "log_loss" are equivalent.
    max_depth : int, default=None
        Maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        Minimum number, or fraction, of samples in a node that is split.
    min_samples_leaf : int or float, default=1
        Minimum number, or fraction, of samples in a leaf.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of the total sample weight in a leaf.
    max_features : {"sqrt", "log2"}, int, float or None, default="sqrt"
        Number, or fraction, of features that are candidates at each node. None uses all.
    max_leaf_nodes : int, default=None
        Maximum number of leaves of a tree, selected best-first. None sets no limit.
    min_impurity_decrease : float, default=0.0
        Minimum weighted impurity decrease of a split.
    bootstrap : bool, default=False
        Whether each tree is fitted to a bootstrap sample, drawn in proportion to `sample_weight`.
    oob_score : bool or callable, default=False
        Whether to compute `oob_score_`, which requires `bootstrap=True`. A callable
        `metric(y_true, y_pred)` replaces the metric of `score`.
    n_jobs : int, default=None
        Number of CPU threads. None uses all cores. The result does not depend on it.
    random_state : int, RandomState or None, default=None
        Seed. The same seed gives the same forest on every device.
    verbose : int, default=0
        Nonzero always shows progress. Otherwise a slow fit shows it on a terminal.
    warm_start : bool, default=False
        Whether `fit` keeps the existing trees and adds new ones, up to `n_estimators`.
    class_weight : dict, "balanced" or "balanced_subsample", default=None
        A factor of `sample_weight` for each class. "balanced" gives all classes the same total
        weight, and "balanced_subsample" does so within each bootstrap sample.
    ccp_alpha : float, default=0.0
        Parameter of minimal cost-complexity pruning. 0 disables pruning.
    max_samples : int or float, default=None
        Size of each bootstrap sample, as a number or a fraction of the rows. None is n_samples.
    monotonic_cst : None, default=None
        Must be None. Monotonicity constraints are not supported.
    patch_tests : str or sequence of str, default=None
        If set, the samples are image patches and the features are random pixel tests of these
        types: "value", "sum", "difference", "absolute_difference", "comparison",
        "two_differences", "orientations" or "all".
    n_tests : int, default=4096
        Number of pixel tests to draw if `patch_tests` is set.

    Attributes
    ----------
    forest_ : jaxkern.trees.Forest
        The fitted model, a pytree. It replaces scikit-learn's `estimators_`.
    kernel_ : jaxkern.trees.LeafAgreement
        The kernel whose value is the fraction of trees in which two points reach the same leaf.
    feature_importances_ : ndarray of shape (n_features,)
        Normalized impurity decrease of each feature, or of each pixel test.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    n_classes_ : int
        Number of classes.
    n_outputs_ : int
        Always 1.
    oob_score_ : float
        Out-of-bag accuracy. Defined only if `oob_score` is set.
    oob_decision_function_ : ndarray of shape (n_samples, n_classes)
        Out-of-bag class probabilities, which are NaN for a sample that every tree drew. Defined
        only if `oob_score` is set.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    _splitter = "random"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = "sqrt",
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = False,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: int = 0,
        warm_start: bool = False,
        class_weight: ClassWeight = None,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: None = None,
        patch_tests: str | Sequence[str] | None = None,
        n_tests: int = 4096,
    ):
        self._store_init_parameters(locals())


class ExtraTreesRegressor(ForestRegressor):
    """An ensemble of extremely randomized regression trees.

    Each node draws one random threshold for each candidate feature, and selects the best of them
    (Geurts, Ernst and Wehenkel, 2006).

    Parameters
    ----------
    n_estimators : int, default=100
        Number of trees.
    criterion : {"squared_error", "friedman_mse"}, default="squared_error"
        Impurity measure.
    max_depth : int, default=None
        Maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        Minimum number, or fraction, of samples in a node that is split.
    min_samples_leaf : int or float, default=1
        Minimum number, or fraction, of samples in a leaf.
    min_weight_fraction_leaf : float, default=0.0
        Minimum fraction of the total sample weight in a leaf.
    max_features : {"sqrt", "log2"}, int, float or None, default=1.0
        Number, or fraction, of features that are candidates at each node. None uses all.
    max_leaf_nodes : int, default=None
        Maximum number of leaves of a tree, selected best-first. None sets no limit.
    min_impurity_decrease : float, default=0.0
        Minimum weighted impurity decrease of a split.
    bootstrap : bool, default=False
        Whether each tree is fitted to a bootstrap sample, drawn in proportion to `sample_weight`.
    oob_score : bool or callable, default=False
        Whether to compute `oob_score_`, which requires `bootstrap=True`. A callable
        `metric(y_true, y_pred)` replaces the metric of `score`.
    n_jobs : int, default=None
        Number of CPU threads. None uses all cores. The result does not depend on it.
    random_state : int, RandomState or None, default=None
        Seed. The same seed gives the same forest on every device.
    verbose : int, default=0
        Nonzero always shows progress. Otherwise a slow fit shows it on a terminal.
    warm_start : bool, default=False
        Whether `fit` keeps the existing trees and adds new ones, up to `n_estimators`.
    ccp_alpha : float, default=0.0
        Parameter of minimal cost-complexity pruning. 0 disables pruning.
    max_samples : int or float, default=None
        Size of each bootstrap sample, as a number or a fraction of the rows. None is n_samples.
    monotonic_cst : None, default=None
        Must be None. Monotonicity constraints are not supported.
    patch_tests : str or sequence of str, default=None
        If set, the samples are image patches and the features are random pixel tests of these
        types: "value", "sum", "difference", "absolute_difference", "comparison",
        "two_differences", "orientations" or "all".
    n_tests : int, default=4096
        Number of pixel tests to draw if `patch_tests` is set.

    Attributes
    ----------
    forest_ : jaxkern.trees.Forest
        The fitted model, a pytree. It replaces scikit-learn's `estimators_`.
    kernel_ : jaxkern.trees.LeafAgreement
        The kernel whose value is the fraction of trees in which two points reach the same leaf.
    feature_importances_ : ndarray of shape (n_features,)
        Normalized impurity decrease of each feature, or of each pixel test.
    n_outputs_ : int
        Number of targets.
    oob_score_ : float
        Out-of-bag coefficient of determination. Defined only if `oob_score` is set.
    oob_prediction_ : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        Out-of-bag predictions, which are NaN for a sample that every tree drew. Defined only if
        `oob_score` is set.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    _splitter = "random"

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: str | float | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = False,
        oob_score: bool | Callable[..., float] = False,
        n_jobs: int | None = None,
        random_state: RandomState = None,
        verbose: int = 0,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: float | None = None,
        monotonic_cst: None = None,
        patch_tests: str | Sequence[str] | None = None,
        n_tests: int = 4096,
    ):
        self._store_init_parameters(locals())
