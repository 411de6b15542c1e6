"""The validated hyperparameters of a forest."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Literal

import jax

from jaxkern.support import threads, validation
from jaxkern.support.validation import check_choice
from jaxkern.trees.features.pixel_tests import PixelTests


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForestSettings:
    """The keyword parameters of `fit_forest_classifier`, where they are documented."""

    n_estimators: int
    criterion: str
    splitter: str
    max_features: float | str | None
    max_depth: int | None
    min_samples_split: float
    min_samples_leaf: float
    min_weight_fraction_leaf: float
    max_leaf_nodes: int | None
    min_impurity_decrease: float
    ccp_alpha: float
    bootstrap: bool
    max_samples: float | None
    balances_each_tree: bool = False
    patch_tests: str | Sequence[str] | PixelTests | None
    n_tests: int
    n_jobs: int | None
    verbose: bool | None
    key: int | jax.Array

    def __post_init__(self) -> None:
        for name in ("n_estimators", "n_tests", "max_depth", "max_leaf_nodes"):
            if getattr(self, name) is not None or name.startswith("n_"):
                validation.validate_positive_integer(getattr(self, name), name)
        for name in ("min_impurity_decrease", "ccp_alpha"):
            validation.validate_non_negative_scalar(getattr(self, name), name, float)
        name, value = "min_weight_fraction_leaf", self.min_weight_fraction_leaf
        validation.validate_scalar(value, name, "in [0, 0.5]", lambda a: 0 <= a <= 0.5, float)
        check_choice("splitter", self.splitter, Literal["best", "random"])

    def count_candidates(self, feature_count: int) -> int:
        """Return the number of features that a node draws."""
        count = feature_count
        named: dict = {"sqrt": math.isqrt(count), "log2": int(math.log2(count)), None: count}
        if self.max_features in named:
            return max(1, named[self.max_features])
        return min(count, max(1, self._resolve_count("max_features", count, math.floor)))

    def compute_min_sizes(self, row_count: int) -> tuple[int, int]:
        """Return the minimum numbers of samples in a leaf and in a node that is split."""
        leaf_size = self._resolve_count("min_samples_leaf", row_count, math.ceil)
        split_size = self._resolve_count("min_samples_split", row_count, math.ceil)
        return leaf_size, max(2 * leaf_size, split_size)

    @property
    def thread_count(self) -> int:
        """The number of threads. As in joblib, `n_jobs=-2` uses all cores but one."""
        requested, core_count = self.n_jobs or -1, threads.count_cores()
        return min(requested, core_count) if requested > 0 else max(1, core_count + 1 + requested)

    def _resolve_count(self, name: str, total: int, round_count: Callable[[float], int]) -> int:
        """Return the parameter `name`, which is an integer or a fraction of `total`, as a count."""
        value = getattr(self, name)
        if isinstance(value, numbers.Integral):
            return validation.validate_positive_integer(value, name)
        if not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
            raise ValueError(f"{name} must be an integer or a fraction in (0, 1], got {value!r}.")
        return round_count(getattr(self, name) * total)
