"""Settings that work around defects of XLA and its libraries. Review each on a JAX upgrade.

An item without a version range is applied on every supported version. These workarounds need more
than a setting, and are defined next to their users:

- `callables.create_uncached_view`: JAX reuses a converted NumPy array across x64 settings.
- `memory.allocate_uninitialized`: XLA's CPU allocator does not request huge pages.
- `compilation.program`: an executable from JAX's persistent cache cannot be serialized again.
- `memory_maps`: XLA's CPU compiler crashes at Linux's limit on memory maps.
- `summation.sum_blockwise`: XLA merges a sum of sums into one long sum.
- Every `lax.optimization_barrier`: XLA fuses a producer into a consumer that then repeats it.
"""

import copyreg
import math
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jaxlib.lapack
import numpy as np
from jax import lax
from jax._src import layout as jax_layout
from jax.extend import core

from jaxkern.support import jaxprs
from jaxkern.support.devices import DeviceProfile, TuningTable

CompilerOptions: TypeAlias = Mapping[str, str | int | bool]

MAX_LIBRARY_SUM_LENGTH = 2**16 if jax.__version_info__ >= (0, 12, 2) else 0
"""From JAX 0.12.2, XLA's CPU library itself splits a sum of up to this length into blocks."""

MAX_LAPACK_CHOLESKY_ROWS = 12_288
"""OpenBLAS's `potrf` crashes at 16,384 rows on CPUs with AVX-512."""

NO_TREE_REDUCTIONS = (("xla_disable_hlo_passes", "tree_reduction_rewriter"),)
"""Compiler options for solvers with no long sums. XLA splits a maximum into three CPU kernels."""

SINGLE_THREADED = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
"""Compiler options for CPU executables that worker threads call, and XLA would split again."""

SINGLE_THREADED_SOLVER = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter"
}
"""Both `SINGLE_THREADED` and `NO_TREE_REDUCTIONS`."""

BARRIER_OPTIONS = TuningTable[CompilerOptions | None](
    cpu={
        # In JAX 0.10 the first pass removes optimization barriers too early. The second makes
        # concurrent calls from worker threads wait for each other.
        "xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner",
        "xla_cpu_prefer_vector_width": 512,
    },
    default=None,
)
"""Compiler options for a function that relies on barriers and runs in worker threads."""

# In multiply-adds. An H100 needs tens of microseconds for such a product, and seconds to tune it.
_MAX_UNTUNED_PRODUCT_COST = TuningTable[int | None](gpu=2**31, default=None)
# A smaller result leaves part of a GPU idle, unless tuning splits the contraction.
_MIN_SATURATING_RESULT_SIZE = 2**19


def has_slow_matvec(profile: DeviceProfile) -> bool:
    """Return whether a large product with one column is slower than a product with two.

    XLA's own CPU loop for one column is up to six times as slow as its library is for two.
    """
    return profile.sums_in_library


def get_compiler_options(jaxpr: core.ClosedJaxpr, profile: DeviceProfile) -> CompilerOptions:
    """Return the default options of an eager program: no GPU autotuning if no product is large."""
    max_cost = _MAX_UNTUNED_PRODUCT_COST[profile]
    if max_cost is None or "xla_gpu_autotune_level" in os.environ.get("XLA_FLAGS", ""):
        return {}
    costs = map(_estimate_product_cost, jaxprs.find_equations(jaxpr))
    return {} if max(costs, default=0) > max_cost else {"xla_gpu_autotune_level": 0}


def initialize_custom_calls(serialized_executable: bytes) -> None:
    """Initialize the LAPACK kernels if the executable calls any. Otherwise they would segfault.

    JAX does so only while it lowers such a call, which a process that loads it never does.
    """
    if b"lapack_" in serialized_executable:
        jaxlib.lapack.prepare_lapack_call("potrf_ffi", np.dtype(np.float32))


def pickle_auto_layout_by_name() -> None:
    """Make a loaded executable's results have the same types as those of a compiled one.

    From JAX 0.11, an array type holds the marker `AutoLayout`, which JAX compares by identity. With
    an unpickled copy of it, `lax.scan` would reject the array as its carry.
    """
    if layout_class := getattr(jax_layout, "AutoLayoutSingleton", None):
        copyreg.pickle(layout_class, lambda _: "AutoLayout")


def _estimate_product_cost(equation: core.JaxprEqn) -> float:
    """Return the multiply-adds of an untuned product, or 0 for an equation that is not one."""
    if equation.primitive is not lax.dot_general_p:
        return math.inf if equation.primitive is lax.conv_general_dilated_p else 0
    operand: Any = equation.invars[0].aval
    result: Any = equation.outvars[0].aval
    (contracted_axes, _), _ = equation.params["dimension_numbers"]
    length = math.prod(operand.shape[axis] for axis in contracted_axes)
    return length * max(result.size, _MIN_SATURATING_RESULT_SIZE)
