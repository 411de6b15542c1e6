"""Base class of the forests and ferns."""

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxkern.estimators.base import Estimator
from jaxkern.estimators.validation import densify_matrix
from jaxkern.support.typing import ArrayLike

# These dtypes are preserved, and all others become float64.
_DTYPES = [np.float64, np.float32, np.uint8, np.uint16]


class TreeEstimator(Estimator):
    """An estimator for tables with missing values, or for image patches if `patch_tests` is set."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = self.patch_tests is None
        return tags

    def _validate_samples(self, X: ArrayLike, *, reset: bool) -> np.ndarray:
        if not reset:
            check_is_fitted(self)
        is_table = self.patch_tests is None
        options = {"ensure_all_finite": "allow-nan" if is_table else True, "allow_nd": not is_table}
        return densify_matrix(
            self._validate_input(X, reset=reset, dtype=_DTYPES, accept_sparse="csr", **options)
        )
