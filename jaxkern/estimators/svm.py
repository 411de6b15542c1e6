"""The five support vector estimators."""

from typing import Any, Literal

import numpy as np
from sklearn.base import OutlierMixin

from jaxkern import models
from jaxkern.estimators.base import Classifier, KernelLike, Regressor
from jaxkern.estimators.svm_base import BaseSVM, RegularizationPathSVM, SVMTrainingData
from jaxkern.estimators.validation import (
    ClassWeight,
    compute_class_weights,
    encode_labels,
    validate_targets,
)
from jaxkern.models.svm.model import SVM, compute_one_vs_rest_scores, predict_class_indices
from jaxkern.models.training_set import KernelOrMatrix
from jaxkern.solvers.qp.settings import MethodName
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.typing import Array, ArrayLike, RandomState
from jaxkern.support.validation import check_choice

DecisionShape = Literal["ovr", "ovo"]


class _SVMClassifier(Classifier, BaseSVM):
    _kind = "classification"

    @gather_sharded_arguments
    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Compute the decision values.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_pairs)
            With two classes, one value that is positive for the second class. Otherwise the
            columns follow `decision_function_shape`.
        """
        if self.decision_function_shape != "ovr" or self._class_count <= 2:
            return self._predict_decisions(X)
        return self._predict_decisions(X, self._compute_class_scores)

    @gather_sharded_arguments
    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the class that receives the most one-vs-one votes.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Elements of `classes_`.
        """
        self._validate_options()

        def predict_labels(decisions: np.ndarray) -> np.ndarray:
            if self.break_ties and decisions.ndim == 2:
                return self.classes_[self._compute_class_scores(decisions).argmax(1)]
            return self.classes_[predict_class_indices(decisions, self._class_count)]

        return self._predict_decisions(X, predict_labels)

    def _compute_class_scores(self, decisions: np.ndarray) -> np.ndarray:
        return compute_one_vs_rest_scores(decisions, self._class_count)

    def _validate_targets(self, y: ArrayLike | None, row_count: int) -> np.ndarray:
        self._validate_options()
        self.classes_, labels = encode_labels(y)
        return labels

    def _apply_class_weights(
        self, data: SVMTrainingData, rows: np.ndarray | slice = slice(None)
    ) -> SVMTrainingData:
        self.class_weight_ = compute_class_weights(self.class_weight, self.classes_, data.y[rows])
        return data._replace(weights=data.weights * self.class_weight_[data.y])

    def _validate_options(self) -> None:
        if self.probability:
            raise ValueError(
                "probability=True is not supported. "
                f"Use CalibratedClassifierCV({type(self).__name__}(), ensemble=False)."
            )
        check_choice("decision_function_shape", self.decision_function_shape, DecisionShape)
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")


class _SVMRegressor(Regressor, BaseSVM):
    _kind = "regression"

    @gather_sharded_arguments
    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Predictions in float64.
        """
        return self._predict_decisions(X)

    def _validate_targets(self, y: ArrayLike | None, row_count: int) -> np.ndarray:
        return validate_targets(y, multi_output=False)


class SVC(_SVMClassifier, RegularizationPathSVM):
    """C-support vector classification.

    For each pair of classes, it minimizes `|f|^2 / 2 + C sum_i w_i max(0, 1 - t_i f(x_i))`, where
    t_i is 1 or -1. `jaxkern.models.fit_svc` is the corresponding pure function.

    Parameters
    ----------
    C : float, default=1.0
        Cost of a margin violation. `numpy.inf` gives a hard margin.
    kernel : str, Kernel or callable, default="rbf"
        The names are "rbf", "linear", "poly" (or "polynomial"), "sigmoid", "laplacian", "chi2",
        "cosine" and "precomputed". The fields of a `jaxkern.kernels.Kernel` are nested parameters,
        such as `kernel__gamma`.
        A callable `kernel(X, Y)` returns the Gram matrix of two data sets, which may have any type.
    degree : int, default=3
        Degree of the "poly" kernel.
    gamma : float, "scale" or "auto", default="scale"
        Coefficient of the "rbf", "poly", "sigmoid", "laplacian" and "chi2" kernels. "scale" is
        1 / (n_features * X.var()), and "auto" is 1 / n_features.
    coef0 : float, default=0.0
        Constant term of the "poly" and "sigmoid" kernels.
    shrinking : bool, default=True
        Whether the decomposition solver skips variables that remain on a bound.
    probability : bool, default=False
        Must be False. Use `sklearn.calibration.CalibratedClassifierCV` for probabilities.
    tol : float, default=1e-3
        KKT gap at which the solver stops.
    cache_size : float, default=200
        Memory for cached kernel values, in megabytes.
    class_weight : dict or "balanced", default=None
        A factor of `sample_weight` for each class. "balanced" is inversely proportional to the
        class frequencies.
    verbose : bool, default=False
        Whether to always show progress. Otherwise a slow fit shows it on a terminal.
    max_iter : int, default=-1
        Iteration limit of each dual problem. -1 selects a limit from the problem size.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether `decision_function` has a column for each class or for each pair of classes.
    break_ties : bool, default=False
        Whether `predict` breaks tied votes by decision value, instead of by class order.
    random_state : int, RandomState or None, default=None
        Ignored, because the fit is deterministic.
    warm_start : bool, default=False
        Whether `fit` starts from the previous solution. This saves iterations if X has the same
        rows, or the same rows followed by new ones.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        Solver of the dual problems. See `jaxkern.solvers.solve_qp`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    class_weight_ : ndarray of shape (n_classes,)
        Weight of each class.
    n_support_ : ndarray of shape (n_classes,)
        Number of support vectors of each class.
    dual_coef_ : ndarray of shape (n_classes - 1, n_support)
        Signed coefficient of each support vector against each other class, in LIBSVM's layout.
    n_iter_ : ndarray of shape (n_pairs,)
        Iterations for each of the n_pairs = n_classes * (n_classes - 1) / 2 binary classifiers.
    support_ : ndarray of shape (n_support,)
        Row indices of the support vectors.
    support_vectors_ : ndarray of shape (n_support, n_features)
        The support vectors. Empty if the kernel is precomputed or a callable.
    intercept_ : ndarray of shape (n_pairs,)
        Constant term of the decision function.
    coef_ : ndarray of shape (n_pairs, n_features)
        Normal vector of the hyperplane. Defined only for a linear kernel.
    margin_ : ndarray of shape (n_pairs,)
        `2 / norm(coef_)`. Defined only for a linear kernel.
    kkt_gap_ : ndarray of shape (n_pairs,)
        Largest violation of the optimality conditions.
    objective_ : ndarray of shape (n_pairs,)
        Value of the dual objective, which is minimized.
    duality_gap_ : ndarray of shape (n_pairs,)
        Upper bound on the difference between `objective_` and its minimum.
    fit_status_ : int
        1 if `fit` issued a `ConvergenceWarning`, and otherwise 0.
    shape_fit_ : tuple of int
        Shape of the training data.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: KernelLike = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: ClassWeight = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: DecisionShape = "ovr",
        break_ties: bool = False,
        random_state: RandomState = None,
        warm_start: bool = False,
        method: MethodName = "auto",
    ):
        self._store_init_parameters(locals())

    def _fit_model(self, kernel: KernelOrMatrix, x: Array, y: np.ndarray, **options: Any) -> SVM:
        return models.fit_svc(kernel, x, y, self.C, **options)


class NuSVC(_SVMClassifier):
    """Nu-support vector classification, in which `nu` replaces the `C` of `SVC`.

    `class_weight` multiplies the sample weights, whereas scikit-learn's `NuSVC` ignores it.
    `jaxkern.models.fit_nu_svc` is the corresponding pure function.

    Parameters
    ----------
    nu : float, default=0.5
        Upper bound on the fraction of margin errors and lower bound on the fraction of support
        vectors, in (0, 1]. It cannot exceed twice the fraction of the smaller class of any pair.
    kernel : str, Kernel or callable, default="rbf"
        The names are "rbf", "linear", "poly" (or "polynomial"), "sigmoid", "laplacian", "chi2",
        "cosine" and "precomputed". The fields of a `jaxkern.kernels.Kernel` are nested parameters,
        such as `kernel__gamma`.
        A callable `kernel(X, Y)` returns the Gram matrix of two data sets, which may have any type.
    degree : int, default=3
        Degree of the "poly" kernel.
    gamma : float, "scale" or "auto", default="scale"
        Coefficient of the "rbf", "poly", "sigmoid", "laplacian" and "chi2" kernels. "scale" is
        1 / (n_features * X.var()), and "auto" is 1 / n_features.
    coef0 : float, default=0.0
        Constant term of the "poly" and "sigmoid" kernels.
    shrinking : bool, default=True
        Whether the decomposition solver skips variables that remain on a bound.
    probability : bool, default=False
        Must be False. Use `sklearn.calibration.CalibratedClassifierCV` for probabilities.
    tol : float, default=1e-3
        KKT gap at which the solver stops. It is relative if the weights times the variance in
        feature space are below 1/4 or above 1e6.
    cache_size : float, default=200
        Memory for cached kernel values, in megabytes.
    class_weight : dict or "balanced", default=None
        A factor of `sample_weight` for each class. "balanced" is inversely proportional to the
        class frequencies.
    verbose : bool, default=False
        Whether to always show progress. Otherwise a slow fit shows it on a terminal.
    max_iter : int, default=-1
        Iteration limit of each dual problem. -1 selects a limit from the problem size.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether `decision_function` has a column for each class or for each pair of classes.
    break_ties : bool, default=False
        Whether `predict` breaks tied votes by decision value, instead of by class order.
    random_state : int, RandomState or None, default=None
        Ignored, because the fit is deterministic.
    warm_start : bool, default=False
        Whether `fit` starts from the previous solution. This saves iterations if X has the same
        rows, or the same rows followed by new ones.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        Solver of the dual problems. See `jaxkern.solvers.solve_qp`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    class_weight_ : ndarray of shape (n_classes,)
        Weight of each class.
    n_support_ : ndarray of shape (n_classes,)
        Number of support vectors of each class.
    dual_coef_ : ndarray of shape (n_classes - 1, n_support)
        Signed coefficient of each support vector against each other class, in LIBSVM's layout.
    n_iter_ : ndarray of shape (n_pairs,)
        Iterations for each of the n_pairs = n_classes * (n_classes - 1) / 2 binary classifiers.
    support_ : ndarray of shape (n_support,)
        Row indices of the support vectors.
    support_vectors_ : ndarray of shape (n_support, n_features)
        The support vectors. Empty if the kernel is precomputed or a callable.
    intercept_ : ndarray of shape (n_pairs,)
        Constant term of the decision function.
    coef_ : ndarray of shape (n_pairs, n_features)
        Normal vector of the hyperplane. Defined only for a linear kernel.
    margin_ : ndarray of shape (n_pairs,)
        `2 / norm(coef_)`. Defined only for a linear kernel.
    kkt_gap_ : ndarray of shape (n_pairs,)
        Largest violation of the optimality conditions.
    objective_ : ndarray of shape (n_pairs,)
        Value of the dual objective, which is minimized.
    duality_gap_ : ndarray of shape (n_pairs,)
        Upper bound on the difference between `objective_` and its minimum.
    fit_status_ : int
        1 if `fit` issued a `ConvergenceWarning`, and otherwise 0.
    shape_fit_ : tuple of int
        Shape of the training data.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: KernelLike = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: ClassWeight = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: DecisionShape = "ovr",
        break_ties: bool = False,
        random_state: RandomState = None,
        warm_start: bool = False,
        method: MethodName = "auto",
    ):
        self._store_init_parameters(locals())

    def _fit_model(self, kernel: KernelOrMatrix, x: Array, y: np.ndarray, **options: Any) -> SVM:
        return models.fit_nu_svc(kernel, x, y, self.nu, class_weight=self.class_weight_, **options)

    def _apply_class_weights(
        self, data: SVMTrainingData, rows: np.ndarray | slice = slice(None)
    ) -> SVMTrainingData:
        # fit_nu_svc applies class_weight_ itself, after it has checked that nu is feasible.
        super()._apply_class_weights(data, rows)
        return data


class SVR(_SVMRegressor, RegularizationPathSVM):
    """Epsilon-support vector regression.

    It minimizes `|f|^2 / 2 + C sum_i w_i max(0, |y_i - f(x_i)| - epsilon)`.
    `jaxkern.models.fit_svr` is the corresponding pure function.

    Parameters
    ----------
    kernel : str, Kernel or callable, default="rbf"
        The names are "rbf", "linear", "poly" (or "polynomial"), "sigmoid", "laplacian", "chi2",
        "cosine" and "precomputed". The fields of a `jaxkern.kernels.Kernel` are nested parameters,
        such as `kernel__gamma`.
        A callable `kernel(X, Y)` returns the Gram matrix of two data sets, which may have any type.
    degree : int, default=3
        Degree of the "poly" kernel.
    gamma : float, "scale" or "auto", default="scale"
        Coefficient of the "rbf", "poly", "sigmoid", "laplacian" and "chi2" kernels. "scale" is
        1 / (n_features * X.var()), and "auto" is 1 / n_features.
    coef0 : float, default=0.0
        Constant term of the "poly" and "sigmoid" kernels.
    tol : float, default=1e-3
        KKT gap at which the solver stops. It is relative if the median absolute deviation of y
        is below 1/4 or above 1e6.
    C : float, default=1.0
        Cost of an error beyond `epsilon`.
    epsilon : float, default=0.1
        Largest error that has no cost.
    shrinking : bool, default=True
        Whether the decomposition solver skips variables that remain on a bound.
    cache_size : float, default=200
        Memory for cached kernel values, in megabytes.
    verbose : bool, default=False
        Whether to always show progress. Otherwise a slow fit shows it on a terminal.
    max_iter : int, default=-1
        Iteration limit of each dual problem. -1 selects a limit from the problem size.
    warm_start : bool, default=False
        Whether `fit` starts from the previous solution. This saves iterations if X has the same
        rows, or the same rows followed by new ones.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        Solver of the dual problems. See `jaxkern.solvers.solve_qp`.

    Attributes
    ----------
    n_support_ : ndarray of shape (1,)
        Number of support vectors.
    dual_coef_ : ndarray of shape (1, n_support)
        Signed coefficient of each support vector.
    n_iter_ : int
        Number of solver iterations.
    support_ : ndarray of shape (n_support,)
        Row indices of the support vectors.
    support_vectors_ : ndarray of shape (n_support, n_features)
        The support vectors. Empty if the kernel is precomputed or a callable.
    intercept_ : ndarray of shape (1,)
        Constant term of the decision function.
    coef_ : ndarray of shape (1, n_features)
        Normal vector of the hyperplane. Defined only for a linear kernel.
    margin_ : ndarray of shape (1,)
        `2 / norm(coef_)`. Defined only for a linear kernel.
    kkt_gap_ : ndarray of shape (1,)
        Largest violation of the optimality conditions.
    objective_ : ndarray of shape (1,)
        Value of the dual objective, which is minimized.
    duality_gap_ : ndarray of shape (1,)
        Upper bound on the difference between `objective_` and its minimum.
    fit_status_ : int
        1 if `fit` issued a `ConvergenceWarning`, and otherwise 0.
    shape_fit_ : tuple of int
        Shape of the training data.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        *,
        kernel: KernelLike = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        warm_start: bool = False,
        method: MethodName = "auto",
    ):
        self._store_init_parameters(locals())

    def _fit_model(self, kernel: KernelOrMatrix, x: Array, y: np.ndarray, **options: Any) -> SVM:
        return models.fit_svr(kernel, x, y, self.C, self.epsilon, **options)


class NuSVR(_SVMRegressor):
    """Nu-support vector regression, in which `nu` replaces the `epsilon` of `SVR`.

    `jaxkern.models.fit_nu_svr` is the corresponding pure function.

    Parameters
    ----------
    nu : float, default=0.5
        Upper bound on the fraction of points outside the epsilon-tube and lower bound on the
        fraction of support vectors, in (0, 1].
    C : float, default=1.0
        Cost of an error beyond the tube. It must be finite.
    kernel : str, Kernel or callable, default="rbf"
        The names are "rbf", "linear", "poly" (or "polynomial"), "sigmoid", "laplacian", "chi2",
        "cosine" and "precomputed". The fields of a `jaxkern.kernels.Kernel` are nested parameters,
        such as `kernel__gamma`.
        A callable `kernel(X, Y)` returns the Gram matrix of two data sets, which may have any type.
    degree : int, default=3
        Degree of the "poly" kernel.
    gamma : float, "scale" or "auto", default="scale"
        Coefficient of the "rbf", "poly", "sigmoid", "laplacian" and "chi2" kernels. "scale" is
        1 / (n_features * X.var()), and "auto" is 1 / n_features.
    coef0 : float, default=0.0
        Constant term of the "poly" and "sigmoid" kernels.
    shrinking : bool, default=True
        Whether the decomposition solver skips variables that remain on a bound.
    tol : float, default=1e-3
        KKT gap at which the solver stops. It is relative if the median absolute deviation of y
        is below 1/4 or above 1e6.
    cache_size : float, default=200
        Memory for cached kernel values, in megabytes.
    verbose : bool, default=False
        Whether to always show progress. Otherwise a slow fit shows it on a terminal.
    max_iter : int, default=-1
        Iteration limit of each dual problem. -1 selects a limit from the problem size.
    warm_start : bool, default=False
        Whether `fit` starts from the previous solution. This saves iterations if X has the same
        rows, or the same rows followed by new ones.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        Solver of the dual problems. See `jaxkern.solvers.solve_qp`.

    Attributes
    ----------
    n_support_ : ndarray of shape (1,)
        Number of support vectors.
    dual_coef_ : ndarray of shape (1, n_support)
        Signed coefficient of each support vector.
    n_iter_ : int
        Number of solver iterations.
    support_ : ndarray of shape (n_support,)
        Row indices of the support vectors.
    support_vectors_ : ndarray of shape (n_support, n_features)
        The support vectors. Empty if the kernel is precomputed or a callable.
    intercept_ : ndarray of shape (1,)
        Constant term of the decision function.
    coef_ : ndarray of shape (1, n_features)
        Normal vector of the hyperplane. Defined only for a linear kernel.
    margin_ : ndarray of shape (1,)
        `2 / norm(coef_)`. Defined only for a linear kernel.
    kkt_gap_ : ndarray of shape (1,)
        Largest violation of the optimality conditions.
    objective_ : ndarray of shape (1,)
        Value of the dual objective, which is minimized.
    duality_gap_ : ndarray of shape (1,)
        Upper bound on the difference between `objective_` and its minimum.
    fit_status_ : int
        1 if `fit` issued a `ConvergenceWarning`, and otherwise 0.
    shape_fit_ : tuple of int
        Shape of the training data.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: KernelLike = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        warm_start: bool = False,
        method: MethodName = "auto",
    ):
        self._store_init_parameters(locals())

    def _fit_model(self, kernel: KernelOrMatrix, x: Array, y: np.ndarray, **options: Any) -> SVM:
        return models.fit_nu_svr(kernel, x, y, self.C, self.nu, **options)


class OneClassSVM(OutlierMixin, BaseSVM):
    """Novelty detection by a region that contains all but a fraction `nu` of the training points.

    `jaxkern.models.fit_one_class_svm` is the corresponding pure function.

    Parameters
    ----------
    kernel : str, Kernel or callable, default="rbf"
        The names are "rbf", "linear", "poly" (or "polynomial"), "sigmoid", "laplacian", "chi2",
        "cosine" and "precomputed". The fields of a `jaxkern.kernels.Kernel` are nested parameters,
        such as `kernel__gamma`.
        A callable `kernel(X, Y)` returns the Gram matrix of two data sets, which may have any type.
    degree : int, default=3
        Degree of the "poly" kernel.
    gamma : float, "scale" or "auto", default="scale"
        Coefficient of the "rbf", "poly", "sigmoid", "laplacian" and "chi2" kernels. "scale" is
        1 / (n_features * X.var()), and "auto" is 1 / n_features.
    coef0 : float, default=0.0
        Constant term of the "poly" and "sigmoid" kernels.
    tol : float, default=1e-3
        KKT gap at which the solver stops. It is relative if the weights times the variance in
        feature space are below 1/4 or above 1e6.
    nu : float, default=0.5
        Upper bound on the fraction of training points outside the region and lower bound on the
        fraction of support vectors, in (0, 1].
    shrinking : bool, default=True
        Whether the decomposition solver skips variables that remain on a bound.
    cache_size : float, default=200
        Memory for cached kernel values, in megabytes.
    verbose : bool, default=False
        Whether to always show progress. Otherwise a slow fit shows it on a terminal.
    max_iter : int, default=-1
        Iteration limit of each dual problem. -1 selects a limit from the problem size.
    warm_start : bool, default=False
        Whether `fit` starts from the previous solution. This saves iterations if X has the same
        rows, or the same rows followed by new ones.
    method : {"auto", "decomposition", "projected_gradient"}, default="auto"
        Solver of the dual problems. See `jaxkern.solvers.solve_qp`.

    Attributes
    ----------
    n_support_ : ndarray of shape (1,)
        Number of support vectors.
    dual_coef_ : ndarray of shape (1, n_support)
        Signed coefficient of each support vector.
    n_iter_ : int
        Number of solver iterations.
    support_ : ndarray of shape (n_support,)
        Row indices of the support vectors.
    support_vectors_ : ndarray of shape (n_support, n_features)
        The support vectors. Empty if the kernel is precomputed or a callable.
    intercept_ : ndarray of shape (1,)
        Constant term of the decision function.
    coef_ : ndarray of shape (1, n_features)
        Normal vector of the hyperplane. Defined only for a linear kernel.
    margin_ : ndarray of shape (1,)
        `2 / norm(coef_)`. Defined only for a linear kernel.
    kkt_gap_ : ndarray of shape (1,)
        Largest violation of the optimality conditions.
    objective_ : ndarray of shape (1,)
        Value of the dual objective, which is minimized.
    duality_gap_ : ndarray of shape (1,)
        Upper bound on the difference between `objective_` and its minimum.
    fit_status_ : int
        1 if `fit` issued a `ConvergenceWarning`, and otherwise 0.
    shape_fit_ : tuple of int
        Shape of the training data.
    n_features_in_ : int
        Number of features of the training data.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Column names of the training data. Defined only if they are all strings.
    offset_ : ndarray of shape (1,)
        `score_samples` minus `decision_function`, which is `-intercept_`.
    """

    _kind = "novelty"

    def __init__(
        self,
        *,
        kernel: KernelLike = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        warm_start: bool = False,
        method: MethodName = "auto",
    ):
        self._store_init_parameters(locals())

    @property
    def offset_(self) -> np.ndarray:
        """The difference between `score_samples` and `decision_function`."""
        return -self.intercept_

    @gather_sharded_arguments
    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Compute the decision values.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples,)
            Positive inside the region, and negative outside.
        """
        return self._predict_decisions(X)

    @gather_sharded_arguments
    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Compute the decision values without the intercept.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples,)
            `decision_function` plus `offset_`.
        """
        return self.decision_function(X) + self.offset_

    @gather_sharded_arguments
    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict whether each point is an inlier.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Points, or their kernel values at the training points if `kernel="precomputed"`.

        Returns
        -------
        ndarray of shape (n_samples,)
            1 inside the region, and -1 outside.
        """
        return np.where(self.decision_function(X) >= 0, 1, -1)

    def _validate_targets(self, y: ArrayLike | None, row_count: int) -> np.ndarray:
        return np.zeros(row_count)

    def _fit_model(self, kernel: KernelOrMatrix, x: Array, y: np.ndarray, **options: Any) -> SVM:
        return models.fit_one_class_svm(kernel, x, self.nu, **options)
