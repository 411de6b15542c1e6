"""The validated options of a quadratic program's solve."""

import dataclasses
import math
import numbers
from typing import Literal

import numpy as np

from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import Scalar
from jaxkern.support.validation import check_choice

MethodName = Literal["auto", "decomposition", "projected_gradient"]


@dataclasses.dataclass(frozen=True)
class QPSettings:
    """The solver options. `solve_qp` documents each of them. Only `tol` may be traced."""

    tol: Scalar = 1e-3
    max_iter: int | None = None
    method: MethodName = "auto"
    cache_size: float = 200
    shrinking: bool = True
    verbose: bool | None = None

    def __post_init__(self) -> None:
        if not contains_tracer(self.tol) and not (_is_finite_number(self.tol) and self.tol > 0):
            raise ValueError(f"tol must be a positive number, got {self.tol}.")
        max_iter = self.max_iter
        if max_iter is not None and (not isinstance(max_iter, numbers.Integral) or max_iter < 0):
            raise ValueError(f"max_iter must be a non-negative integer or unset, got {max_iter}.")
        check_choice("method", self.method, MethodName)
        if not (_is_finite_number(self.cache_size) and self.cache_size >= 0):
            raise ValueError(f"cache_size must be a number of megabytes, got {self.cache_size}.")


def _is_finite_number(value: object) -> bool:
    array = np.asarray(value)
    return array.shape == () and array.dtype.kind in "fiu" and math.isfinite(array)
