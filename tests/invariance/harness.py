"""The data set, its perturbations, and the `Case` record of the invariance suite."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_GRID = 64


class Dataset(NamedTuple):
    """A small learning problem, and the change of units that has been applied to it."""

    x: Any
    x_test: Any
    targets: np.ndarray
    labels: np.ndarray
    """Three classes."""
    weights: np.ndarray
    offset: float = 0.0
    unit: float = 1.0
    """The factor on all columns. A case scales its lengths by it, as in gamma / unit**2."""
    column_units: Any = 1.0
    """A further factor on each column."""
    weight_unit: float = 1.0
    """The factor on the weights. A case scales C or alpha by it, where the objective needs that."""


def create_data():
    """Return float32 points on a grid, on which all perturbations except scaling are exact."""
    rng = np.random.default_rng(0)
    points = np.float32(np.round(rng.standard_normal((120, 3)) * _GRID) / _GRID)
    # No test point lies midway between two training points, where rounding would decide its side.
    x, x_test = points[:60].copy(), points[60:] + np.float32(1 / (4 * _GRID))
    targets = np.sin(2 * x[:, 0]) + x[:, 1] + np.float32(0.1 * rng.standard_normal(60))
    return Dataset(x, x_test, targets, np.digitize(targets, [-0.5, 0.5]), rng.uniform(0.5, 2, 60))


def _map_points(function, **units):
    return lambda data: data._replace(x=function(data.x), x_test=function(data.x_test), **units)


def _name_columns(x, order):
    return pd.DataFrame(x, columns=list("abc"))[list(order)]


def _mask_one_value(x):
    return np.ma.masked_equal(np.where(np.arange(x.size).reshape(x.shape) == 4, -9999, x), -9999)


_COLUMN_UNITS = np.float32([1, 1, 1e4])

# The text before a colon is the perturbation's category.
PERTURBATIONS = {
    "offset:1e4": _map_points(lambda x: x + np.float32(1e4), offset=1e4),
    "offset:1e9": _map_points(lambda x: np.float64(x) + 1e9, offset=1e9),
    "scale:1e-12": _map_points(lambda x: x * np.float32(1e-12), unit=1e-12),
    "scale:1e12": _map_points(lambda x: x * np.float32(1e12), unit=1e12),
    "wide_column": _map_points(lambda x: x * _COLUMN_UNITS, column_units=_COLUMN_UNITS),
    "extreme_target": lambda data: data._replace(targets=np.r_[np.float32(1e20), data.targets[1:]]),
    "weight_factor:1e-6": lambda data: data._replace(weights=data.weights * 1e-6, weight_unit=1e-6),
    "weight_factor:1e6": lambda data: data._replace(weights=data.weights * 1e6, weight_unit=1e6),
    "dtype:float16": _map_points(np.float16),
    "dtype:integer": _map_points(lambda x: np.int32(x * 4 * _GRID), unit=4.0 * _GRID),
    "dtype:float64": _map_points(np.float64),
    "reordered_columns": lambda data: data._replace(
        x=_name_columns(data.x, "abc"), x_test=_name_columns(data.x_test, "cab")
    ),
    "masked_values": lambda data: data._replace(x=_mask_one_value(data.x)),
    "overwritten_input": lambda data: data,
}


@dataclasses.dataclass(frozen=True)
class Case:
    """One public name, whose result must be the same after each of `PERTURBATIONS`.

    `evaluate(fit(data), data)` returns a pytree of arrays, converted back to the original units.
    Between the two calls, "overwritten_input" overwrites all data except `x_test`. Under
    "reordered_columns" a ValueError about columns is also valid. Under "masked_values" the result
    must be that for NaN in the masked entry, or both must raise ValueError.
    """

    fit: Callable[[Dataset], Any]
    evaluate: Callable[[Any, Dataset], Any] = lambda result, _data: result
    exempt: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The reason for skipping each category that alters the result or does not apply."""
    references: Mapping[str, Callable[[Dataset], Any]] = dataclasses.field(default_factory=dict)
    """For a category that alters the result, an independent computation of the expected one."""
    tolerance: float = 1e-4
    """Relative to the largest entry of each expected array."""
