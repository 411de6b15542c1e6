"""The cache directory, which holds one file for each key.

Loading an entry executes its code, so only files that no other user can have written are read.
No failure of the file system is an error: the caller compiles instead.
"""

import contextlib
import hashlib
import logging
import os
import re
import stat
import sys
import tempfile
from pathlib import Path

MAX_BYTES = 2**30
"""The limit on the total size of the entries."""

# Each first digit of a key has an equal share of the limit, so a write examines few entries.
_SHARD_COUNT = 16
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.jaxkern(\.\w+)?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_logger = logging.getLogger(__name__)


def open_directory() -> Path | None:
    """Create the cache directory and return it, or return None if the cache is off or refused."""
    name = os.environ.get("JAXKERN_CACHE_DIR")
    if name == "":
        return None
    try:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxkern")
        directory = Path(name or default).expanduser()
        directory.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        directory = directory.resolve()
        _check_private(directory, directory.stat())
    except (OSError, RuntimeError) as error:
        _logger.info("The cache directory is not used: %s", error)
        return None
    return directory


def read_entry(directory: Path, key: str) -> bytes | None:
    """Return the payload stored for `key`, or None if it is missing, damaged or not private."""
    path = _get_path(directory, key)
    try:
        with open(path, "rb", opener=_open_directly) as file:
            # The owner of a parent can replace the directory, so the open file is checked too.
            _check_private(path, os.fstat(file.fileno()))
            contents = file.read(MAX_BYTES // _SHARD_COUNT) or b""
    except OSError as error:
        _logger.debug("The entry is not read: %s", error)
        return None
    checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(key, payload):
        _logger.info("The entry %s has a wrong checksum.", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return payload


def write_entry(directory: Path, key: str, payload: bytes) -> None:
    """Store `payload` atomically, and delete the least recently used entries beyond the limit."""
    if _CHECKSUM_BYTES + len(payload) > MAX_BYTES // _SHARD_COUNT:
        return
    path = _get_path(directory, key)
    # Unlike a model file, an entry needs no lock and no fsync: all writers of a key write
    # equivalent contents, and the checksum detects a write that a power failure has truncated.
    try:
        descriptor, partial_name = tempfile.mkstemp(prefix=f"{path.name}.", dir=directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([_compute_checksum(key, payload), payload])
            Path(partial_name).replace(path)
        finally:
            Path(partial_name).unlink(missing_ok=True)
        _evict_entries(directory, key[0])
    except OSError as error:
        _logger.info("The entry is not written: %s", error)


def _get_path(directory: Path, key: str) -> Path:
    return directory / f"{key}.jaxkern"


def _open_directly(name: str, flags: int) -> int:
    """Open a file without following a symbolic link, and without blocking on a named pipe."""
    return os.open(name, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))


def _compute_checksum(key: str, payload: bytes) -> bytes:
    """Return a hash that also covers `key`, so that a renamed entry is invalid."""
    return hashlib.sha256(key.encode() + payload).digest()


def _check_private(path: Path, status: os.stat_result) -> None:
    """Raise PermissionError unless only the current user can modify `path`."""
    if sys.platform == "win32":
        # `stat` does not show access control lists, but those of the home directory are private.
        private_root = Path.home().resolve()
        if not path.is_relative_to(private_root):
            raise PermissionError(f"{path} is outside {private_root}.")
    elif status.st_uid != os.geteuid():
        raise PermissionError(f"{path} is owned by user {status.st_uid}, not {os.geteuid()}.")
    elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"{path} has mode {stat.filemode(status.st_mode)}: others can write.")


def _evict_entries(directory: Path, shard: str) -> None:
    """Enforce the limit on the entries, and abandoned partial files, that start with `shard`."""
    statuses = {}
    with os.scandir(directory) as files:
        for file in files:
            if file.name.startswith(shard) and _ENTRY_NAME.fullmatch(file.name):
                # Another process may be evicting too.
                with contextlib.suppress(FileNotFoundError):
                    statuses[file.path] = file.stat(follow_symlinks=False)
    total_bytes = 0
    for name, status in sorted(statuses.items(), key=lambda item: -item[1].st_mtime_ns):
        total_bytes += status.st_size
        if total_bytes > MAX_BYTES // _SHARD_COUNT:
            Path(name).unlink(missing_ok=True)
