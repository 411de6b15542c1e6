"""The package's exceptions, and formatting for error messages."""


class TooLargeError(MemoryError, ValueError):
    """The requested result cannot fit in memory.

    It is raised before any computation. The message gives the required size, the available memory
    and an alternative.
    """


def format_bytes(size: float) -> str:
    """Return `size` with a decimal unit, such as "1.5 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
