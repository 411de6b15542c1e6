"""The container format: a zip archive of .npy files, one of which holds the JSON manifest."""

import contextlib
import functools
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxkern.storage.migration import FORMAT_VERSION, check_version
from jaxkern.support import atomic_write, memory

Description: TypeAlias = (
    "bool | int | float | str | tuple[str, int | dict[str, Description]] | None"
)
"""A JSON primitive, or a tag with either an array index or the descriptions of named fields."""

_FORMAT_NAME = "jaxkern"
# An upper bound for Deflate, used to reject a corrupt size before memory is allocated.
_MAX_COMPRESSION_RATIO = 1040
_MAX_MANIFEST_BYTES = 2**26
_READ_CHUNK_BYTES = 2**24
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_DECODING_ERRORS = LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, OSError


class ArchiveContents(NamedTuple):
    """The manifest of an open model file, and a cached reader of its arrays by index."""

    version: int
    description: Description
    read_array: Callable[[int], np.ndarray]


def write_archive(path: Path, description: Description, arrays: list[np.ndarray]) -> None:
    """Write the manifest, and each of `arrays` under its index."""
    manifest = {"format": _FORMAT_NAME, "version": FORMAT_VERSION, "model": description}
    text = json.dumps(manifest).encode()
    if len(text) > _MAX_MANIFEST_BYTES:
        raise ValueError(
            f"The model's manifest has {len(text):,} bytes, above the limit of "
            f"{_MAX_MANIFEST_BYTES:,}. Convert long lists of Python objects to arrays."
        )
    members = {"manifest": np.frombuffer(text, np.uint8)} | dict(enumerate(arrays))
    with (
        atomic_write.write_atomically(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name, array in members.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(2, 0), allow_pickle=False)


def has_zip_signature(path: Path) -> bool:
    """Return whether the file starts like a zip archive, which no pickle does."""
    with path.open("rb") as file:
        return file.read(2) == b"PK"


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[ArchiveContents]:
    """Open a model file. Errors while it is read or decoded are raised as ValueError."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield _read_contents(archive, path.stat().st_size)
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {error}") from error
        except (*_DECODING_ERRORS, *_ZIP_ERRORS) as error:
            hint = (
                "" if has_zip_signature(path) else " For a trusted pickle, set allow_pickle=True."
            )
            raise ValueError(
                f"Cannot load {path}: it is corrupt or not a jaxkern model file ({error!r}).{hint}"
            ) from error


def _read_contents(archive: zipfile.ZipFile, file_size: int) -> ArchiveContents:
    if "manifest.npy" not in archive.namelist():
        raise ValueError("it has no manifest, so it was not written by jaxkern.save.")
    total_size = sum(member.file_size for member in archive.infolist())
    is_manifest_too_large = archive.getinfo("manifest.npy").file_size > 2 * _MAX_MANIFEST_BYTES
    if total_size > _MAX_COMPRESSION_RATIO * file_size or is_manifest_too_large:
        raise ValueError(f"it declares {total_size:,} uncompressed bytes but has {file_size:,}.")
    memory.check_available_memory(total_size, None, "The model", "")
    manifest = json.loads(_read_array(archive, "manifest").tobytes())
    if manifest["format"] != _FORMAT_NAME:
        raise ValueError(f"expected format={_FORMAT_NAME!r}, got {manifest['format']!r}.")
    check_version(manifest["version"])
    read_array = functools.cache(functools.partial(_read_array, archive))
    return ArchiveContents(manifest["version"], manifest["model"], read_array)


def _read_array(archive: zipfile.ZipFile, name: int | str) -> np.ndarray:
    """Read into aligned memory, which JAX can alias. NumPy's reader trusts the header's size."""
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as member:
        shape, is_fortran, dtype = _HEADER_READERS[np.lib.format.read_magic(member)](member)
        if dtype.hasobject:
            raise ValueError(f"array {name!r} has the unsupported dtype={dtype}.")
        expected_bytes = math.prod(shape) * dtype.itemsize
        actual_bytes = entry.file_size - member.tell()
        if expected_bytes != actual_bytes:
            raise ValueError(
                f"array {name!r} has shape={shape} and dtype={dtype}: expected {expected_bytes} "
                f"bytes, got {actual_bytes}."
            )
        buffer = memory.allocate_aligned((expected_bytes,), np.uint8)
        for start in range(0, expected_bytes, _READ_CHUNK_BYTES):
            buffer[start : start + _READ_CHUNK_BYTES].data[:] = member.read(_READ_CHUNK_BYTES)
    return buffer.view(dtype).reshape(shape, order="F" if is_fortran else "C")
