"""Keeping a process under Linux's limit on memory maps, at which XLA's CPU compiler segfaults.

Each compiled kernel uses a few maps, and JAX caches every executable. Near the limit those caches
are cleared, and the executables that are still in use are loaded or compiled again.
"""

import gc
import threading
from pathlib import Path

import jax

COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"
LOAD_EVENT = "/jaxkern/executable_load_duration"
"""The `jax.monitoring` event of an executable that is loaded from the disk cache."""

_MAPS_PATH = Path("/proc/self/maps")
_LIMIT_PATH = Path("/proc/sys/vm/max_map_count")
_USABLE_FRACTION = 0.75
# Counting takes up to 30 ms, so it waits until executables this large could have reached the limit.
_MAX_MAPS_PER_EXECUTABLE = 2048


class MapMonitor:
    """A compilation listener that releases executables before the map count reaches `limit`."""

    def __init__(self, limit: int):
        self.limit = limit
        self._retained_count = 0
        self._compilations_until_check = 0
        self._lock = threading.Lock()

    def __call__(self, event: str, duration_secs: float, **_details: object) -> None:
        if event not in (COMPILATION_EVENT, LOAD_EVENT):
            return
        with self._lock:
            self._compilations_until_check -= 1
            if self._compilations_until_check <= 0:
                self._compilations_until_check = self._reclaim_maps() // _MAX_MAPS_PER_EXECUTABLE

    def _reclaim_maps(self) -> int:
        """Release the executables if few maps are free, and return the number of free maps."""
        count = count_maps()
        # Maps that survive a release are not JAX's, and must not trigger another at every check.
        self._retained_count = min(self._retained_count, count)
        if count - self._retained_count > _USABLE_FRACTION * (self.limit - self._retained_count):
            jax.clear_caches()
            gc.collect()
            count = self._retained_count = count_maps()
        return self.limit - count


def count_maps() -> int:
    """Return the number of this process's memory maps, or 0 if the system does not list them."""
    try:
        return _MAPS_PATH.read_bytes().count(b"\n")
    except OSError:
        return 0


def register_monitor() -> None:
    """Monitor all later compilations and loads, on a system that limits memory maps."""
    try:
        limit = int(_LIMIT_PATH.read_text())
    except OSError:
        return
    jax.monitoring.register_event_duration_secs_listener(MapMonitor(limit))
