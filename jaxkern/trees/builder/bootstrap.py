"""The integer weight of each sample in each tree."""

import dataclasses
import functools
import numbers
from typing import Self

import numpy as np

from jaxkern.trees.builder.settings import ForestSettings
from jaxkern.trees.validation import convert_key_to_seed

_FIXED_POINT_TOTAL = 2.0**60
_MAX_DRAWS = 2**29


@dataclasses.dataclass(frozen=True)
class WeightSampler:
    """Draws each tree's weights. As in scikit-learn, a bootstrap samples in proportion to them."""

    weights: np.ndarray
    draw_count: int | None
    """None without a bootstrap."""
    balanced_labels: np.ndarray | None
    """The class of each sample, if each tree gives equal weights to the classes that it draws."""
    is_fixed_point: bool
    """Whether a tree's weights are 64-bit fixed-point fractions instead of 32-bit counts."""
    seed: int

    @classmethod
    def from_settings(
        cls, settings: ForestSettings, weights: np.ndarray, labels: np.ndarray | None
    ) -> Self:
        """Validate `settings.max_samples` and return the sampler. Regression has no `labels`."""
        draw_count, requested = len(weights) if settings.bootstrap else None, settings.max_samples
        if requested is not None:
            if not draw_count:
                raise ValueError(f"max_samples={requested!r} requires bootstrap=True.")
            if not isinstance(requested, numbers.Real) or not 0 < float(requested) < np.inf:
                raise ValueError(f"max_samples must be positive and finite, got {requested!r}.")
            is_count = isinstance(requested, numbers.Integral)
            draw_count = max(int(float(requested) * (1 if is_count else len(weights))), 1)
        if (draw_count or 0) > _MAX_DRAWS:
            raise ValueError(f"max_samples={requested!r} exceeds {_MAX_DRAWS:,} draws.")
        balanced_labels = labels if settings.balances_each_tree else None
        # Integer weights remain counts, so they give exactly the same tree as repeated rows.
        are_integers = not (weights % 1).any() and weights.sum() <= _MAX_DRAWS
        are_counts = labels is not None and balanced_labels is None and (draw_count or are_integers)
        seed = convert_key_to_seed(settings.key)
        return cls(weights, draw_count, balanced_labels, is_fixed_point=not are_counts, seed=seed)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of a tree's weights."""
        return np.dtype(np.int64 if self.is_fixed_point else np.int32)

    @property
    def total_weight(self) -> float:
        """The sum of a tree's weights."""
        return _FIXED_POINT_TOTAL if self.is_fixed_point else self.draw_count or self.weights.sum()

    def draw_weights(self, tree_index: int) -> tuple[np.ndarray, int]:
        """Return a tree's weights and root key, which depend only on `seed` and `tree_index`."""
        rng, size = np.random.default_rng([self.seed, tree_index]), len(self.weights)
        key, weights = int(rng.integers(2**31)), self.weights
        if self.draw_count is not None and self._is_uniform:
            weights = np.bincount(rng.integers(size, size=self.draw_count), minlength=size)
        elif self.draw_count is not None:
            weights = rng.multinomial(self.draw_count, weights / weights.sum()) * (weights > 0)
        if self.balanced_labels is not None:
            class_totals = np.bincount(self.balanced_labels, weights)
            weights = weights / np.where(class_totals > 0, class_totals, 1)[self.balanced_labels]
        if self.is_fixed_point:
            weights = np.ceil(weights / weights.sum() * _FIXED_POINT_TOTAL)
        return weights.astype(self.dtype), key

    @functools.cached_property
    def _is_uniform(self) -> bool:
        return bool(np.ptp(self.weights) == 0)
