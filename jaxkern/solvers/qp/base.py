"""The base class of the compiled QP solvers, and the rules that they share with the host solver.

The functions compute in JAX inside a compiled loop, and in NumPy on the host.
"""

from typing import NamedTuple, Self

import equinox as eqx
import numpy as np

from jaxkern.solvers.qp.kkt import ROUNDING_MARGIN
from jaxkern.solvers.qp.problem import QPIterate, QPProblem, QPStart
from jaxkern.solvers.qp.sparse_matvec import SparseMatvec
from jaxkern.support.iterative_solver import Solver, State
from jaxkern.support.tracers import get_array_namespace
from jaxkern.support.typing import Array

PROGRESS_DESCRIPTION = "Quadratic programs"
RECOMPUTE_GAP_FRACTION = 0.01
"""Shrinking can be wrong, so the gradient is recomputed whenever the gap falls by this factor."""
STEPS_PER_VARIABLE = 16
"""The step limit of a working set, for each of its variables."""
MAX_SMO_STEPS = 2**15
"""The step limit of a working set that contains all variables."""
MAX_UNCHECKED_STEPS = 2**16
"""A gap near the rounding error may never fall, so it is checked after this many steps."""
DIAGONAL_SAMPLE_SIZE = 16

_MAX_L1_NORM_RATIO = 2
"""A recomputation extends the checkpoint while that keeps the 1-norm of all summed terms, which
bounds their rounding error, within this multiple of that of a product from zero."""
_MAX_STAGNANT_CHECKS = 6
"""The limit on consecutive checks that do not improve a gap near the rounding error."""
_INNER_TOLERANCE_FRACTION = 0.9
"""Subproblems are solved to this fraction of the tolerance, so that the next check passes."""
_MIN_RAY_SCALE, _MAX_RAY_SCALE = 2, 1024

QPInput = tuple[QPProblem, QPStart]


class ConvergenceMonitor(NamedTuple):
    """The history of the KKT gaps that were computed from recomputed gradients."""

    max_gap: Array
    min_gap: Array
    stagnant_check_count: Array

    @classmethod
    def create_initial(cls, dtype: np.dtype) -> Self:
        """Return the history before the first check."""
        return cls(np.zeros((), dtype), np.full((), np.inf, dtype), np.zeros((), np.int32))

    def record_check(self, gap: Array, noise: Array) -> Self:
        """Return the history after one more check. `noise` is the gradient's rounding error."""
        xp = get_array_namespace(self, gap, noise)
        is_stagnant = (gap >= self.min_gap) & (gap < ROUNDING_MARGIN * noise)
        count = xp.where(is_stagnant, self.stagnant_check_count + 1, 0)
        return type(self)(xp.maximum(self.max_gap, gap), xp.minimum(self.min_gap, gap), count)

    def should_terminate(self, gap: Array, noise: Array, tol: Array) -> Array:
        """Return whether `gap` is within `tol`, or as small as rounding errors allow."""
        has_stagnated = self.stagnant_check_count >= _MAX_STAGNANT_CHECKS
        return ~((gap > tol) & (gap > noise)) | has_stagnated


class GradientCheckpoint(NamedTuple):
    """The last recomputation: a vector, its product with K, and the 1-norm of the summed terms."""

    vector: Array
    product: Array
    accumulated_l1_norm: Array

    @classmethod
    def from_start(cls, start: QPStart) -> Self:
        """Return the checkpoint before the first recomputation."""
        vector = start.checkpoint_vector
        return cls(vector, start.checkpoint_product, get_array_namespace(vector).abs(vector).sum())

    def advance_to(self, vector: Array) -> tuple[Self, Array]:
        """Return the checkpoint at `vector`, and the terms that its product still lacks K times."""
        xp = get_array_namespace(self, vector)
        difference, norm = vector - self.vector, xp.abs(vector).sum()
        extended_norm = self.accumulated_l1_norm + xp.abs(difference).sum()
        extends = extended_norm <= _MAX_L1_NORM_RATIO * norm
        product, norm = xp.where(extends, self.product, 0), xp.where(extends, extended_norm, norm)
        return type(self)(vector, product, norm), xp.where(extends, difference, vector)


class QPSolver(Solver[QPInput, State, QPIterate]):
    """A solver of quadratic programs in standard form."""

    matvec: SparseMatvec
    tol: Array
    max_iter: Array
    may_be_unbounded: bool = eqx.field(static=True)


def compute_inner_tolerance(tol: Array, noise: Array) -> Array:
    """Return the KKT gap to reach before the final check."""
    return _INNER_TOLERANCE_FRACTION * get_array_namespace(tol, noise).maximum(tol, noise)


def compute_ray_scale(problem: QPProblem, values: Array, product: Array) -> Array:
    """Return the optimal multiple of `values` if it is large and no bound limits it, or else 1.

    Small steps follow a ray too slowly to distinguish a distant minimum from an unbounded problem.
    With this scaling, `values` grows geometrically until it reaches a minimum, or until its
    rounding error terminates the solve.
    """
    xp = get_array_namespace(problem, values, product)
    next_bound = xp.where(values > 0, problem.upper, problem.lower)
    is_unbounded = (values > problem.lower) & (values < problem.upper) & xp.isinf(next_bound)
    is_feasible_ray = ((values == 0) | is_unbounded).all() & (problem.totals == 0).all()
    descent, curvature = -(values * problem.linear).sum(), (values * product).sum()
    is_distant = is_feasible_ray & (descent > 0) & (descent > _MIN_RAY_SCALE * curvature)
    return xp.where(is_distant, descent / xp.maximum(curvature, descent / _MAX_RAY_SCALE), 1)
