"""XLA options that shorten the compilation of a function's eager calls on a CPU."""

from jaxkern.support.devices import TuningTable

_Table = TuningTable[dict[str, int] | None]

UNOPTIMIZED = _Table(cpu={"xla_backend_optimization_level": 0}, default=None)
"""Halves the compilation time, and makes elementwise loops about three times as slow.

It suits a function whose loops are negligible next to a factorization or a matrix product.
"""

LIGHTLY_OPTIMIZED = _Table(cpu={"xla_backend_optimization_level": 1}, default=None)
"""Compiles random sampling four times as fast, at the same run time."""
