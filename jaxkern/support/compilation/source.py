"""The hash of jaxkern's source files, and whether it still describes the code that runs."""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from jax.extend.backend import register_backend_cache

from jaxkern.support import devices

PACKAGE = __name__.partition(".")[0]


class SourceSnapshot:
    """The Python files below `root`, and the definitions in memory, as they were on import."""

    def __init__(self, root: Path):
        digest = hashlib.sha256()
        self._was_modified = False
        self._file_states: dict[str, tuple[int, int] | None] = {}
        self._definitions: list[tuple[Mapping[str, object], dict[str, object]]] = []
        try:
            for path in sorted(map(str, root.rglob("*.py"))):
                self._file_states[path] = _read_file_state(path)
                with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                    contents = file.read()
                digest.update(repr((path.removeprefix(str(root)), len(contents))).encode())
                digest.update(contents)
        except OSError:
            self._file_states = {}
        # A frozen or zipped application has no source files.
        self._hash = digest.hexdigest() if self._file_states else None

    def record_definitions(self) -> None:
        """Record the functions and constants of the package's modules, once they are imported."""
        self._definitions = list(_find_definitions())

    def get_hash(self) -> str | None:
        """Return the hash of the files, or None if the code has been modified since the import.

        A modification counts even after it is undone, because JAX's caches keep its traces.
        """
        if self._was_modified or self._has_edited_file() or self._has_patched_definition():
            self._was_modified = True
            return None
        return self._hash

    def cache_clear(self) -> None:
        """Forget the modifications that have been undone. `jax.clear_caches` calls this."""
        self._was_modified = False

    def _has_edited_file(self) -> bool:
        return any(_read_file_state(path) != state for path, state in self._file_states.items())

    def _has_patched_definition(self) -> bool:
        if devices.apply_overrides(devices.CPU) is not devices.CPU:
            return True
        try:
            # This tests identity before equality, and is several times as fast as a loop.
            return not all(copy.items() <= current.items() for current, copy in self._definitions)
        except (TypeError, ValueError):
            # An array has been replaced.
            return True


def _read_file_state(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _find_definitions() -> Iterator[tuple[Mapping[str, object], dict[str, object]]]:
    """Yield the namespace of each module, class and tuning table, and a copy of what it defines."""
    for module_name, module in sys.modules.copy().items():
        if module_name.partition(".")[0] != PACKAGE or module_name.startswith(__package__):
            continue
        # Other module variables, such as flags, change in normal use.
        values = {k: v for k, v in vars(module).items() if k.isupper() or callable(v)}
        yield vars(module), values
        for value in values.values():
            if isinstance(value, type) and value.__module__ == module_name:
                yield vars(value), dict(vars(value))
            elif isinstance(value, devices.TuningTable):
                yield value.values, dict(value.values)


snapshot = SourceSnapshot(Path(__file__).parents[2])
register_backend_cache(snapshot, "jaxkern source modifications")
