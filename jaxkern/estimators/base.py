"""Base classes of the estimators."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import _num_samples, check_array, validate_data

from jaxkern.estimators import kernel_parameters
from jaxkern.estimators.validation import (
    FLOAT_DTYPES,
    FeatureMatrix,
    densify_matrix,
    is_valid_array,
)
from jaxkern.kernels import Kernel
from jaxkern.models.training_set import KernelOrMatrix
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.column_names import check_column_names, get_column_names
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import ArrayLike
from jaxkern.support.validation import fill_masked

KernelLike: TypeAlias = str | Kernel | Callable[..., ArrayLike]
"""The `kernel` parameter of an estimator."""

_get_signature: Callable[[type], inspect.Signature] = functools.cache(inspect.signature)


@register_pickling
class Estimator(BaseEstimator):
    """Base class of all estimators.

    A subclass decorates each public method that takes data with `gather_sharded_arguments`, so
    that it accepts sharded and masked arrays.
    """

    def _store_init_parameters(self, arguments: dict[str, object]) -> None:
        """Store the `locals()` of a constructor unchanged, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    @contextlib.contextmanager
    def _restore_state_on_error(self) -> Iterator[None]:
        """Restore the attributes of the previous fit if the block raises or is interrupted."""
        previous_state = self.__dict__.copy()
        try:
            yield
        except BaseException:
            self.__dict__ = previous_state
            raise

    def _validate_input(self, X: ArrayLike, *, reset: bool, **options: Any) -> FeatureMatrix:
        """Call scikit-learn's `validate_data`, and also check column labels that are not str."""
        if (
            is_valid_array(X, options.get("dtype", ()), ndim=2)
            and not hasattr(self, "feature_names_in_")
            and (reset or X.shape[1] == getattr(self, "n_features_in_", None))
        ):
            validated, self.n_features_in_ = X, X.shape[1]
        else:
            validated = validate_data(self, X, reset=reset, **options)
        if not reset:
            check_column_names(getattr(self, "_column_names", None), X, "X")
        elif names := get_column_names(X):
            self._column_names = names
        else:
            self.__dict__.pop("_column_names", None)
        return validated

    def _require_target(self, y: object) -> None:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")


class Classifier(ClassifierMixin):
    """scikit-learn's `ClassifierMixin`, with a `score` that accepts sharded arrays."""

    score = gather_sharded_arguments(ClassifierMixin.score)


class Regressor(RegressorMixin):
    """scikit-learn's `RegressorMixin`, with a `score` that accepts sharded arrays."""

    score = gather_sharded_arguments(RegressorMixin.score)


class KernelEstimator(Estimator):
    """Base class of estimators whose `kernel` is a name, a `Kernel` or a callable."""

    _accepts_raw_input: ClassVar[bool] = True
    """Whether a callable kernel receives X unconverted, so that X may hold texts or graphs."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters of the estimator.

        Parameters
        ----------
        deep : bool, default=True
            Whether to include the fields of a `Kernel`, with names such as `kernel__gamma`.

        Returns
        -------
        dict
            Parameter values by name.
        """
        fields = kernel_parameters.iterate_parameters(self.kernel) if deep else ()
        return super().get_params(deep) | {f"kernel__{name}": value for name, value in fields}

    def set_params(self, **params: object) -> Self:
        """Set parameters of the estimator.

        Parameters
        ----------
        **params
            Values by the names of `get_params`. A `Kernel` is immutable, so a nested name such
            as `kernel__gamma` replaces `kernel` by a modified copy.

        Returns
        -------
        self
            The estimator.
        """
        kernel = params.get("kernel", self.kernel)
        if isinstance(kernel, Kernel):
            for name in sorted(name for name in params if name.startswith("kernel__")):
                path, value = name.removeprefix("kernel__"), params.pop(name)
                params["kernel"] = kernel = kernel_parameters.replace_parameter(kernel, path, value)
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_precomputed
        tags.input_tags.sparse = not self._is_precomputed
        return tags

    @property
    def _is_precomputed(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "precomputed"

    @property
    def _has_callable_kernel(self) -> bool:
        return callable(self.kernel) and not isinstance(self.kernel, Kernel)

    def _validate_points(self, X: ArrayLike, *, reset: bool) -> FeatureMatrix:
        """Return X in float32 or float64, or unchanged if a callable kernel takes raw input."""
        if self._has_callable_kernel and self._accepts_raw_input:
            # The items of a list may differ in length, so only a data frame has features to check.
            if reset or get_column_names(X):
                self._validate_input(X, reset=reset, skip_check_array=True, ensure_2d=False)
            return X
        sparse, allow_nd = not self._is_precomputed and "csr", isinstance(self.kernel, Kernel)
        return self._validate_input(
            X, reset=reset, dtype=FLOAT_DTYPES, accept_sparse=sparse, allow_nd=allow_nd
        )

    def _evaluate_callable_kernel(self, X: FeatureMatrix, X_fit: FeatureMatrix) -> np.ndarray:
        """Return the validated Gram matrix between X and the training data."""
        gram, expected_shape = self.kernel(X, X_fit), (_num_samples(X), _num_samples(X_fit))
        if np.shape(gram) != expected_shape:
            raise ValueError(
                f"kernel(X, Y) must return a matrix of shape {expected_shape}, with a row for each "
                f"point of X and a column for each training point, got {np.shape(gram)}."
            )
        options = {"accept_sparse": True, "dtype": FLOAT_DTYPES, "input_name": "kernel(X, Y)"}
        return densify_matrix(check_array(fill_masked(gram), **options))

    def _get_kernel_parameters(self) -> dict[str, Any]:
        """Return the parameters that apply to a named kernel."""
        names = "degree", "gamma", "coef0"
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def _resolve_kernel(self, x: np.ndarray) -> KernelOrMatrix:
        """Return the kernel for the training data `x`. A callable is treated as precomputed."""
        if self._is_precomputed or self._has_callable_kernel:
            if x.shape[0] != x.shape[1]:
                raise ValueError(f"A precomputed X must be a square matrix, got shape {x.shape}.")
            return "precomputed"
        parameters = self._get_kernel_parameters()
        if not isinstance(self.kernel, Kernel):
            return kernel_parameters.create_named_kernel(self.kernel, parameters, x)
        defaults = _get_signature(type(self)).parameters
        for name, value in parameters.items():
            if name not in defaults or not np.array_equal(value, defaults[name].default):
                raise ValueError(
                    f"{name}={value!r} applies only to a named kernel, got kernel={self.kernel!r}. "
                    f"Set it on the kernel, or as kernel__{name}."
                )
        return self.kernel


class FloatTransformerMixin(TransformerMixin):
    """scikit-learn's `TransformerMixin`, for a transformer that preserves float32 and float64."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
