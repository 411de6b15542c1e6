"""Atomic file writes: a reader sees either the previous contents or the complete new contents."""

import contextlib
import errno
import glob
import hashlib
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxkern.support.errors import format_bytes

if sys.platform != "win32":
    import fcntl

_TAG_LENGTH = 16
# With a tag and a suffix, this stays below the 255 bytes that file systems allow for a name.
_MAX_STEM_BYTES = 200
_OWNER_ACCESS = stat.S_IRUSR | stat.S_IWUSR


@contextlib.contextmanager
def write_atomically(
    path: Path, size: int = 0, fingerprint: str | None = None
) -> Iterator[BinaryIO]:
    """Open a partial file that replaces `path` when the block ends without an exception.

    A symbolic link is written through, and an existing file's mode and owner are kept.

    With a hexadecimal `fingerprint` of the contents, the write is resumable: the partial file
    survives an exception, and a write with the same `fingerprint` continues at its end. Such a
    write is long, so it raises if `path` has another writer. Any other write waits for the lock.

    Raises
    ------
    OSError
        Before anything is written or deleted, if the disk cannot hold `size` bytes or `path` is
        not a regular file.
    """
    path = Path(os.path.realpath(path))
    _check_regular_file(path)
    stem, tag = _shorten_name(path.name), (fingerprint or uuid.uuid4().hex)[:_TAG_LENGTH]
    partial = path.with_name(f"{stem}.{tag}.partial")
    with _exclude_writers(path, path.with_name(f".{stem}.writing"), wait=fingerprint is None):
        pattern = f"{glob.escape(stem)}.{'[0-9a-f]' * _TAG_LENGTH}.partial"
        partial_files = list(path.parent.glob(pattern))
        _check_disk_space(path, size, partial_files)
        for other in partial_files:
            if other != partial:
                other.unlink()
        try:
            # The contents of a private file must be private from the first byte.
            partial.touch(_OWNER_ACCESS if path.exists() else 0o666)
            with partial.open("r+b") as file:
                file.seek(0, os.SEEK_END)
                yield file
                sync_to_disk(file)
            _copy_permissions(path, partial)
            partial.replace(path)
        finally:
            if fingerprint is None:
                partial.unlink(missing_ok=True)


def sync_to_disk(file: BinaryIO) -> None:
    """Flush `file`, and block until its contents are on the disk."""
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def _exclude_writers(path: Path, lock_path: Path, wait: bool) -> Iterator[None]:
    """Hold the lock on `path`, which the system releases if the process dies."""
    if sys.platform == "win32":
        # Windows refuses to delete another writer's open partial file, which excludes this one.
        yield
        return
    while True:
        with lock_path.open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                message = "Another process or thread is writing this file"
                raise BlockingIOError(errno.EAGAIN, message, str(path)) from None
            except OSError as error:
                # Some network file systems are mounted without locks.
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            # The previous holder deletes its lock file, and a lock on that file has no effect.
            if _is_linked(lock, lock_path):
                try:
                    yield
                finally:
                    lock_path.unlink(missing_ok=True)
                    # Closing would not release the lock if a forked child shares it.
                    with contextlib.suppress(OSError):
                        fcntl.flock(lock, fcntl.LOCK_UN)
                return


def _is_linked(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _shorten_name(name: str) -> str:
    """Return a name of at most `_MAX_STEM_BYTES` that is unique to `name`."""
    encoded = os.fsencode(name)
    if len(encoded) <= _MAX_STEM_BYTES:
        return name
    # A character takes up to four bytes.
    prefix = name[: (_MAX_STEM_BYTES - _TAG_LENGTH) // 4]
    return prefix + hashlib.sha256(encoded).hexdigest()[:_TAG_LENGTH]


def _copy_permissions(source: Path, destination: Path) -> None:
    if not source.exists():
        return
    if sys.platform != "win32":
        status = source.stat()
        # Any group member may set the group, but only root may set another owner.
        for owner in (-1, status.st_uid):
            with contextlib.suppress(OSError):
                os.chown(destination, owner, status.st_gid)
    shutil.copymode(source, destination)


def _check_disk_space(path: Path, size: int, partial_files: list[Path]) -> None:
    free = shutil.disk_usage(path.parent).free + sum(file.stat().st_size for file in partial_files)
    if size > free:
        message = f"The file needs {format_bytes(size)}, but the disk has {format_bytes(free)}"
        raise OSError(errno.ENOSPC, f"{message} of free space", str(path))


def _check_regular_file(path: Path) -> None:
    """Raise OSError unless `path` is a regular file, or can be created as one."""
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Cannot overwrite a directory", str(path))
    if path.exists() and not path.is_file():
        raise FileExistsError(errno.EEXIST, "Cannot overwrite a device or a pipe", str(path))
