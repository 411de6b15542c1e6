"""Running compiled calls concurrently in threads, so that small computations use all cores."""

import collections
import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from jaxkern.support import cgroups
from jaxkern.support.devices import DeviceProfile
from jaxkern.support.thread_settings import bind_settings
from jaxkern.support.typing import Result

Item = TypeVar("Item")

# Threads start on demand and are reused, since starting one takes as long as a small task.
_POOL = ThreadPoolExecutor(1024, "jaxkern")
_busy_threads: set[int] = set()


def count_cores() -> int:
    """Return how many cores this process may use under its affinity, quotas and thread limit."""
    affinity = frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    count = _count_permitted_cores(affinity, os.environ.get("LOKY_MAX_CPU_COUNT"))
    # joblib sets this variable in its workers, so that they do not oversubscribe the cores.
    thread_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(count, int(thread_limit) or count) if thread_limit.isdecimal() else count


@functools.cache
def _count_permitted_cores(*_cache_key: object) -> int:
    """Return the core count from the control groups, whose files are slow to read at each call."""
    import joblib

    # joblib reads only the root control group.
    return min([joblib.cpu_count(), *cgroups.read_cpu_quotas()])


def get_worker_count(profile: DeviceProfile) -> int:
    """Return how many threads should submit work to a device. One saturates a GPU."""
    return 1 if profile.batches_with_vmap else count_cores()


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    cancellation: threading.Event | None = None,
) -> list[Result]:
    """Return `list(map(function, items))`. After an error or Ctrl-C, no further item starts.

    The calling thread takes part. A call from within `function` adds threads only for idle cores.
    The first error sets `cancellation`, which a long `function` should poll, and is then raised.
    """
    queue = collections.deque(enumerate(items))
    is_nested = threading.get_ident() in _busy_threads
    helper_count = min(thread_count - (len(_busy_threads) if is_nested else 1), len(queue) - 1)
    if helper_count <= 0:
        return [function(item) for _, item in queue]
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def cancel_items(error: BaseException) -> None:
        errors.append(error)
        queue.clear()
        if cancellation:
            cancellation.set()

    def process_queue() -> None:
        _busy_threads.add(threading.get_ident())
        try:
            while entry := _pop_entry(queue):
                results[entry[0]] = function(entry[1])
        except BaseException as error:
            cancel_items(error)
        finally:
            if not (is_nested and threading.get_ident() == caller):
                _busy_threads.discard(threading.get_ident())

    caller, run_helper = threading.get_ident(), bind_settings(process_queue)
    helpers = [_POOL.submit(run_helper) for _ in range(helper_count)]
    try:
        process_queue()
        for helper in helpers:
            if not (helper.cancel() or errors):
                helper.result()
    except BaseException as error:
        cancel_items(error)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(results))]


def _pop_entry(queue: collections.deque[Item]) -> Item | None:
    try:
        return queue.popleft()
    except IndexError:
        return None
