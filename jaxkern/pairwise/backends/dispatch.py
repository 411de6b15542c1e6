"""Selection of the backend that runs an operation."""

import jax

from jaxkern.pairwise.backends.base import EvaluationOptions, GramBackend, Operation
from jaxkern.pairwise.backends.fused.backend import FusedBackend
from jaxkern.pairwise.backends.host.backend import HostBackend
from jaxkern.pairwise.backends.sharded.backend import ShardedBackend
from jaxkern.pairwise.backends.xla.backend import XLABackend
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support.compilation import jit
from jaxkern.support.devices import get_operand_profile


def select_backend(
    problem: GramProblem,
    options: EvaluationOptions,
    operation: Operation,
    operand: jax.Array | None = None,
) -> GramBackend:
    """Return the backend for `operation` on `problem` and its array `operand`, if it has one.

    A problem on a mesh gets the sharded backend, which calls this function again for each local
    block. Otherwise the host backend is preferred on a CPU and the fused one on a GPU. The XLA
    backend is the fallback, and the only one that receives empty problems.

    Raises
    ------
    ValueError
        If `options.backend` is "fused", and it cannot compute a requested matrix or product.
    """
    problem.check_dtype()
    is_empty = 0 in problem.shape
    if problem.mesh and not is_empty:
        return ShardedBackend(problem.mesh, options, select_backend)
    xla = XLABackend(get_operand_profile((problem, operand)), options.verbose)
    if options.backend == "xla" or is_empty or (operand is not None and not operand.size):
        return xla
    host = HostBackend(xla.device_profile, options.verbose)
    if options.backend == "auto" and not host.get_unsupported_reason(problem, operation):
        return host
    fused = FusedBackend(fallback=xla, is_requested=options.backend == "fused")
    reason = fused.get_unsupported_reason(problem, operation)
    if reason and fused.is_requested and operation in ("dense", "product"):
        raise ValueError(f"backend='fused' is not supported here: {reason}. Use backend='auto'.")
    return xla if reason else fused


# The call is so cheap that selecting the backend outside jit would add a third to its time.
@jit
def compute_diagonal(problem: GramProblem) -> jax.Array:
    """Return the entries K[i, i], which no option affects."""
    options = EvaluationOptions("auto", verbose=False)
    return select_backend(problem, options, "diagonal").compute_diagonal(problem)
