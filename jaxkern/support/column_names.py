"""Checking that data frames agree on the names and the order of their columns."""

import jax
import numpy as np

from jaxkern.support.typing import PyTree

ColumnNames = tuple[str, ...] | None
"""None for data without column names, whose columns are matched by index."""


def get_column_names(data: PyTree) -> ColumnNames:
    """Return the column labels, as strings, of a data frame or of a pytree of data frames."""
    if isinstance(data, np.ndarray | jax.Array):
        return None
    leaves = jax.tree.leaves_with_path(data, is_leaf=lambda node: isinstance(node, list))
    names = [
        f"{jax.tree_util.keystr(path)}{label}"
        for path, leaf in leaves
        # The `columns` of an Arrow table are its arrays.
        for label in getattr(leaf, "column_names", getattr(leaf, "columns", ()))
    ]
    return tuple(names) or None


def check_column_order(**data: PyTree) -> None:
    """Raise ValueError if the named data sets have their common columns in different orders."""
    first, *others = (get_column_names(data_set) for data_set in data.values())
    if any(_is_reordered(first, other) for other in others):
        raise ValueError(f"{' and '.join(data)} have their columns in different orders.")


def check_column_names(expected: ColumnNames, data: PyTree, name: str = "x") -> None:
    """Raise ValueError if `data` has column names other than those of a model's training data."""
    actual = expected and get_column_names(data)
    if not expected or not actual or actual == expected:
        return
    if _is_reordered(expected, actual) or not (_is_default(expected) or _is_default(actual)):
        raise ValueError(
            f"{name} must have the columns of the training data in the same order, "
            f"{_abbreviate_names(expected)}, but has {_abbreviate_names(actual)}."
        )


def _is_reordered(first: ColumnNames, second: ColumnNames) -> bool:
    common = set(first or ()) & set(second or ())
    orders = [[name for name in names or () if name in common] for names in (first, second)]
    return orders[0] != orders[1]


def _is_default(names: tuple[str, ...]) -> bool:
    """Return whether the names are the indices that pandas gives to unnamed columns."""
    return all(name == str(index) for index, name in enumerate(names))


def _abbreviate_names(names: tuple[str, ...], limit: int = 10) -> str:
    return f"[{', '.join(names[:limit])}{', ...' if len(names) > limit else ''}]"
