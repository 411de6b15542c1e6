"""Evaluation of a kernel over many pairs of points. Higher layers import only `__all__`.

A call passes through these stages:

1. `operator` is the public interface.
2. `inputs` validates the kernel and the data, and prepares each point once. `problem` describes
   the resulting matrix.
3. `backends.dispatch` selects a `GramBackend`: XLA, host, fused or sharded.
4. `planning` splits the kernel into shared metrics and a formula, and chooses the tile shape.
5. `numerics` keeps each tile within the error bound of docs/precision.md.

`derivatives` differentiates the same tiles with respect to the points.
"""

from jaxkern.linalg import Precision
from jaxkern.pairwise.backends.base import BackendName
from jaxkern.pairwise.backends.host.backend import uses_host_tiles
from jaxkern.pairwise.derivatives.operators import (
    HessianOperator,
    JacobianOperator,
    hessian_gram,
    jacobian_gram,
)
from jaxkern.pairwise.inputs.kernel_validation import (
    compute_kernel_hash,
    iterate_modules,
    validate_kernel,
)
from jaxkern.pairwise.inputs.points import Points, as_array_tree, as_point_sets
from jaxkern.pairwise.median_heuristic import median_gamma
from jaxkern.pairwise.operator import GramOperator, gram

__all__ = [
    "BackendName",
    "GramOperator",
    "HessianOperator",
    "JacobianOperator",
    "Points",
    "Precision",
    "as_array_tree",
    "as_point_sets",
    "compute_kernel_hash",
    "gram",
    "hessian_gram",
    "iterate_modules",
    "jacobian_gram",
    "median_gamma",
    "uses_host_tiles",
    "validate_kernel",
]
