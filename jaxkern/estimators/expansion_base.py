"""Base class of the estimators whose model contains a `KernelExpansion`."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import KernelEstimator
from jaxkern.estimators.fitting import (
    fit_with_float64_fallback,
    pad_to_device,
    predict_in_padded_batches,
)
from jaxkern.estimators.validation import FeatureMatrix, densify_matrix, resolve_random_state
from jaxkern.kernels import Kernel
from jaxkern.models.kernel_expansion import KernelExpansion
from jaxkern.pairwise import uses_host_tiles
from jaxkern.support import padding, validation
from jaxkern.support.typing import Array, ArrayLike

# Above this size, the cubic work on a bucket's padding would cost more than a compilation.
_MIN_SIZE, _MAX_BUCKETED_SIZE = 64, 4096
_LARGE_SIZE_MULTIPLE = 256
_MIN_LANDMARK_COUNT = 64
_MAX_BATCH_ELEMENTS = 2**25
# A larger product may run as a compiled loop, whose executable depends on the row count.
_MAX_UNPADDED_ENTRIES = 2**26


class _ExpansionModel(Protocol):
    @property
    def expansion(self) -> KernelExpansion: ...


Model = TypeVar("Model", bound=_ExpansionModel)


def compute_padded_size(size: int) -> int:
    """Return the padded row count for a model whose cost may be cubic in `size`."""
    if size <= _MAX_BUCKETED_SIZE:
        return padding.round_up_to_bucket(max(size, _MIN_SIZE), min_step=32, max_power_of_two=128)
    return padding.round_up_to_multiple(size, _LARGE_SIZE_MULTIPLE)


class ExpansionEstimator(KernelEstimator):
    """Base class of ridge regression, PCA, the discriminants and the landmark maps.

    As in scikit-learn's `KernelRidge`, a callable kernel takes two single points.
    """

    _accepts_raw_input = False

    def _fit_expansion(
        self, X: FeatureMatrix, fit: Callable[..., Model], sample_weight: ArrayLike | None = None
    ) -> Model:
        """Store and return `fit(kernel, x, sample_weight=...)` for the validated and padded X."""
        x = self._evaluate_callable_kernel(X, X) if self._has_callable_kernel else densify_matrix(X)
        kernel, size = self._resolve_kernel(x), compute_padded_size(len(x))
        weights = validation.validate_sample_weight(sample_weight, len(x), np.dtype(np.float64))
        weights = padding.pad_with_zeros(np.asarray(weights), size)
        fit = functools.partial(fit, kernel, sample_weight=weights)
        shape = (size, size) if isinstance(kernel, str) else (size,)
        model = fit_with_float64_fallback(fit, x, shape)
        if not np.isfinite(np.asarray(model.expansion.weights)).all():
            raise ValueError(f"The values of kernel={self.kernel!r} overflowed. Scale X.")
        self._X_fit_raw = X.copy() if self._has_callable_kernel else None
        self._model: Any = model
        return model

    def _evaluate_model(self, X: ArrayLike) -> np.ndarray:
        """Validate X, and return the values of the kernel expansion in the dtype of X."""
        check_is_fitted(self)
        x = self._validate_points(X, reset=False)
        output_dtype, expansion = x.dtype, self._model.expansion
        x = self._evaluate_callable_kernel(x, self._X_fit_raw) if self._has_callable_kernel else x
        element_count = x.shape[0] * (math.prod(x.shape[1:]) + expansion.weights[0].size)
        batch_count = padding.ceil_divide(element_count, _MAX_BATCH_ELEMENTS)
        size = padding.ceil_divide(x.shape[0], batch_count)
        is_short = size * len(expansion.weights) <= _MAX_UNPADDED_ENTRIES
        needs_padding = not (is_short and uses_host_tiles(expansion.kernel))
        size = compute_padded_size(size) if needs_padding else size
        shape = (size, len(expansion.weights)) if expansion.kernel is None else (size,)

        def evaluate_batch(batch: Array, row_count: int) -> np.ndarray:
            return np.asarray(expansion(batch))[:row_count].astype(output_dtype, copy=False)

        dtype = np.result_type(expansion.weights.dtype, x.dtype)
        pad = pad_to_device if needs_padding else lambda batch, *_: batch.astype(dtype, copy=False)
        return predict_in_padded_batches(evaluate_batch, x, shape, dtype, pad)

    def _select_landmarks(
        self, count: int | None, row_count: int, name: str = "n_landmarks"
    ) -> dict[str, Any]:
        """Return the keywords of a pure function that select `count` landmarks, or all for None."""
        if count is None:
            return {}
        count = min(validation.validate_positive_integer(count, name), row_count)
        generator = resolve_random_state(self.random_state)
        if self.sampling != "uniform":
            return {"landmarks": count, "sampling": self.sampling, "key": generator.randint(2**31)}
        # scikit-learn's Nystroem draws the same indices. The index -1 marks padding.
        indices, width = generator.permutation(row_count)[:count], _MIN_LANDMARK_COUNT - count
        return {"landmarks": np.pad(indices, (0, max(width, 0)), constant_values=-1)}

    def _evaluate_callable_kernel(self, X: FeatureMatrix, X_fit: FeatureMatrix) -> np.ndarray:
        keywords = self.kernel_params or {}

        def evaluate_pair(x: np.ndarray, y: np.ndarray) -> float:
            value = np.asarray(validation.fill_masked(self.kernel(x, y, **keywords)))
            if value.size != 1 or value.dtype.kind not in "biuf" or not math.isfinite(value.item()):
                raise ValueError(f"kernel must return one finite number per pair, got {value}.")
            return value.item()

        # float64 prevents rounding in the callable's own arithmetic. The copies are needed too:
        # for one object passed twice, scikit-learn mirrors half of an asymmetric matrix.
        return pairwise_kernels(X.astype(np.float64), X_fit.astype(np.float64), evaluate_pair)

    def _get_kernel_parameters(self) -> dict[str, Any]:
        if isinstance(self.kernel, Kernel) and self.kernel_params:
            raise ValueError(
                f"kernel_params={self.kernel_params!r} applies only to a callable kernel, got "
                f"kernel={self.kernel!r}. Set these parameters on the kernel."
            )
        parameters = super()._get_kernel_parameters()
        return {name: value for name, value in parameters.items() if value is not None}
