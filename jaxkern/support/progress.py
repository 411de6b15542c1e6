"""Progress bars for long computations."""

import sys
import threading
from collections.abc import Callable, Sequence

from tqdm import tqdm

from jaxkern.support import threads
from jaxkern.support.devices import get_operand_profile
from jaxkern.support.threads import Item
from jaxkern.support.typing import Result

_DISPLAY_DELAY_SECONDS = 1.0


class _ProgressBar(tqdm):
    """A bar without tqdm's monitor thread or its default lock, which fixes the start method."""

    monitor_interval = 0


_ProgressBar.set_lock(threading.RLock())
# A disabled bar has no state, and constructing one takes as long as a short computation.
_DISABLED_BAR = _ProgressBar(disable=True)


def create_progress_bar(
    total: int, description: str, verbose: bool | None, initial: int = 0
) -> tqdm:
    """Return a bar on stderr. With `verbose=None` it appears only on a terminal, after a delay."""
    if not (_is_terminal(sys.stderr) if verbose is None else verbose):
        return _DISABLED_BAR
    return _ProgressBar(
        total=total,
        initial=initial,
        desc=description,
        disable=False,
        delay=0 if verbose else _DISPLAY_DELAY_SECONDS,
        # Only the monitor thread would lower an adaptive value once the updates slow down.
        miniters=0,
        leave=bool(verbose),
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
    )


def map_with_progress(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    description: str,
    verbose: bool | None,
) -> list[Result]:
    """Return `threads.map_in_threads` for the default device, with a progress bar."""

    def call_function(item: Item) -> Result:
        result = function(item)
        bar.update()
        return result

    worker_count = threads.get_worker_count(get_operand_profile())
    with create_progress_bar(len(items), description, verbose) as bar:
        return threads.map_in_threads(call_function, items, worker_count)


def _is_terminal(stream: object) -> bool:
    return hasattr(stream, "isatty") and stream.isatty()
