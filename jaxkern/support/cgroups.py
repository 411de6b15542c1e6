"""The limits of Linux control groups, as containers, systemd and Slurm set them."""

import functools
import math
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROCESS_DIRECTORY = Path("/proc/self")
# Version 1 reports a number near 2**63 for no limit.
_UNLIMITED_BYTES = 2**62


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    cache_keys: tuple[str, str]
    """The entries of memory.stat for file pages, which the kernel reclaims on demand."""


_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def read_free_bytes() -> list[int]:
    """Return the bytes left under each memory limit of this process's group and its ancestors."""
    free_bytes = []
    for directory in _find_directories(_PROCESS_DIRECTORY, "memory"):
        for files in _MEMORY_FILES:
            for limit in _read_integers(directory / files.limit):
                if limit < _UNLIMITED_BYTES:
                    free_bytes.append(max(limit - _read_used_bytes(directory, files), 0))
    return free_bytes


def read_cpu_quotas() -> list[int]:
    """Return the CPU quotas of this process's group and its ancestors, rounded up to cores."""
    quotas = []
    for directory in _find_directories(_PROCESS_DIRECTORY, "cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        # An unlimited quota is "max" or -1, which leaves only the period.
        match [value for name in names for value in _read_integers(directory / name)]:
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return quotas


@functools.cache
def _find_directories(process_directory: Path, controller: str) -> list[Path]:
    """Return the directories of the process's group and its ancestors, in both cgroup versions."""
    groups = {}
    for line in _read_text(process_directory / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    directories = []
    for line in _read_text(process_directory / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        (root, mount_point), (fs_type, *_, options) = mount.split()[3:5], filesystem.split()
        if fs_type in groups and (fs_type == "cgroup2" or controller in options.split(",")):
            # A container mounts only its own subtree.
            group_path = groups[fs_type]
            parts = group_path.relative_to(root).parts if group_path.is_relative_to(root) else ()
            directories += [Path(mount_point, *parts[:depth]) for depth in range(len(parts) + 1)]
    return directories


def _read_used_bytes(directory: Path, files: _MemoryFiles) -> int:
    entries = (line.split() for line in _read_text(directory / "memory.stat").splitlines())
    cache_bytes = sum(int(value) for key, value in entries if key in files.cache_keys)
    return max(sum(_read_integers(directory / files.usage)) - cache_bytes, 0)


def _read_integers(path: Path) -> list[int]:
    return [int(token) for token in _read_text(path).split() if token.isdigit()]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
