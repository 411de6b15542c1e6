"""Conversion of stored data from format version 1, in model files and pickles alike."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkern.storage.registry import Fields, read_table
from jaxkern.support.convergence import ConvergenceInfo, SolverStatus, select_status
from jaxkern.support.typing import Array

FORMAT_VERSION = 2
# In version 1, a KKT gap within this multiple of its rounding error meant that rounding limited it.
_ROUNDING_ERROR_MULTIPLE = 64


class Version1Entry(NamedTuple):
    """How version 1 stored one tag. `version_1.toml` explains the keys."""

    location: str
    renamed: dict[str, str] | None = None
    positions: Sequence[str] = ()
    removed: Sequence[str] = ()


@functools.cache
def get_version_1_table() -> dict[str, Version1Entry]:
    """Return the rename table, keyed by the current tag."""
    return {tag: Version1Entry(**entry) for tag, entry in read_table("version_1.toml").items()}


def check_version(version: int) -> None:
    """Raise ValueError if data of `version` was written by a later release."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the format version is {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade jaxkern."
        )


def migrate_tag(tag: str, version: int) -> str:
    """Return the current tag for one of `version`. Version 1 used the Python name."""
    return _index_tags_by_version_1_name().get(tag, tag) if version == 1 else tag


@functools.cache
def _index_tags_by_version_1_name() -> dict[str, str]:
    return {entry.location.split(":")[1]: tag for tag, entry in get_version_1_table().items()}


def migrate_fields(tag: str, fields: Fields, version: int) -> Fields:
    """Return the current form of `fields`, which were stored in `version`. `tag` is current."""
    check_version(version)
    entry = get_version_1_table().get(tag)
    if version > 1 or entry is None:
        return fields
    new_names = entry.renamed or {}
    fields = {new_names.get(name, name): value for name, value in fields.items()}
    fields |= _convert_convergence_flags(tag, fields)
    return {name: value for name, value in fields.items() if name not in entry.removed}


def _convert_convergence_flags(tag: str, fields: Fields) -> Fields:
    """Return the fields that change because a `SolverStatus` replaces the flags of version 1.

    A record had only `converged`. The object that contained it had the reason for a failure.
    """
    match tag:
        case "ConvergenceInfo":
            values = fields["status"], fields["iterations"], fields["residual"]
            return {"status": ConvergenceInfo.from_flags(*values).status}
        case "LinearSolution" | "RidgeModel" | "RobustRidgeModel":
            record = _set_failure(
                fields["record"], fields["is_indefinite"], SolverStatus.INDEFINITE
            )
            return {
                "record": _set_failure(record, fields["stagnated"], SolverStatus.ROUNDING_LIMITED)
            }
        case "QPSolution" | "SVMFitDiagnostics":
            record = fields["record"]
            error = np.asarray(fields["noise" if tag == "QPSolution" else "rounding_error"])
            is_limited = np.asarray(record.residual) <= _ROUNDING_ERROR_MULTIPLE * error
            return {"record": _set_failure(record, is_limited, SolverStatus.ROUNDING_LIMITED)}
    return {}


def _set_failure(
    record: ConvergenceInfo, condition: Array, failure: SolverStatus
) -> ConvergenceInfo:
    """Replace the default failure status, `MAX_ITER_REACHED`, where `condition` is true."""
    is_replaced = record.has_status(SolverStatus.MAX_ITER_REACHED) & np.asarray(condition)
    return dataclasses.replace(record, status=select_status(is_replaced, failure, record.status))
