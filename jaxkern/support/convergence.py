"""The termination status that every iterative solver reports."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Iterator
from typing import Self

import jax
import numpy as np

from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import contains_tracer, convert_concrete_to_numpy, get_array_namespace
from jaxkern.support.typing import Array, Scalar


class SolverStatus(enum.IntEnum):
    """The reason for which a solver terminated.

    The codes increase with severity, so the maximum of two statuses is that of the combined solve.
    Model files store the codes.
    """

    CONVERGED = 0
    """The residual is within the tolerance."""
    MAX_ITER_REACHED = 1
    """The iteration limit was reached."""
    ROUNDING_LIMITED = 2
    """Rounding errors keep the residual above the tolerance."""
    INDEFINITE = 3
    """The matrix is not positive definite."""
    NON_FINITE = 4
    """The residual is NaN or infinite."""
    INVALID_INPUT = 5
    """A traced argument failed a check that raises `ValueError` for a concrete argument."""

    @property
    def description(self) -> str:
        """A clause that states the cause, for use in a warning."""
        description, _ = _MESSAGES[self]
        return description

    @property
    def remedy(self) -> str:
        """A sentence that recommends an action. It is empty for `CONVERGED`."""
        _, remedy = _MESSAGES[self]
        return remedy


_MESSAGES = {
    SolverStatus.CONVERGED: ("the residual is within tol", ""),
    SolverStatus.MAX_ITER_REACHED: ("max_iter was reached", "Increase max_iter or tol."),
    SolverStatus.ROUNDING_LIMITED: ("rounding errors exceed tol", "Use float64 or increase tol."),
    SolverStatus.INDEFINITE: ("the matrix is not positive definite", "Increase its diagonal."),
    SolverStatus.NON_FINITE: ("the residual is NaN or infinite", "Rescale the input."),
    SolverStatus.INVALID_INPUT: ("a traced input is invalid", "Call without jit to see the error."),
}


@register_pickling
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConvergenceInfo:
    """The convergence record of one solve, or of a batch of solves.

    It is a pytree of arrays of one shape. It unpacks as ``converged, iterations, residual``.

    Attributes
    ----------
    status : int32 array
        The `SolverStatus` code of each solve.
    iterations : int32 array
        The number of iterations.
    residual : float array
        The final value of the quantity that the solver compares with `tol`.
    """

    status: Array
    iterations: Array
    residual: Array

    @classmethod
    def from_flags(
        cls,
        converged: Array,
        iterations: Array,
        residual: Array,
        failure: SolverStatus | Array = SolverStatus.MAX_ITER_REACHED,
    ) -> Self:
        """Create a record from the result of a convergence test.

        Parameters
        ----------
        converged : bool array
            Whether each solve met its tolerance.
        iterations, residual : array
            The attributes of the same names.
        failure : SolverStatus or int32 array, default=SolverStatus.MAX_ITER_REACHED
            The status where `converged` is false. A non-finite `residual` gives `NON_FINITE`.

        Returns
        -------
        ConvergenceInfo
        """
        is_finite = get_array_namespace(residual).isfinite(residual)
        failure = select_status(is_finite, failure, SolverStatus.NON_FINITE)
        return cls(select_status(converged, SolverStatus.CONVERGED, failure), iterations, residual)

    @property
    def converged(self) -> Array:
        """Whether each solve met its tolerance."""
        return self.has_status(SolverStatus.CONVERGED)

    def has_status(self, *statuses: SolverStatus) -> Array:
        """Test the status of each solve.

        Parameters
        ----------
        *statuses : SolverStatus
            The statuses to accept.

        Returns
        -------
        bool array
            True where `status` is one of `statuses`. It is a NumPy value unless it is traced.
        """
        status = convert_concrete_to_numpy(self.status)
        return functools.reduce(operator.or_, [status == int(s) for s in statuses])

    def get_worst_status(self) -> SolverStatus:
        """Return the most severe status in the batch. The record must not be traced.

        Returns
        -------
        SolverStatus
        """
        return SolverStatus(int(np.asarray(self.status).max()))

    def require_condition(
        self, condition: Array | bool, failure: SolverStatus = SolverStatus.INVALID_INPUT
    ) -> Self:
        """Mark the solves that violate a condition as failed.

        Parameters
        ----------
        condition : bool or bool array
            It must broadcast to the shape of `status`.
        failure : SolverStatus, default=SolverStatus.INVALID_INPUT
            The status that replaces the current one where `condition` is false.

        Returns
        -------
        ConvergenceInfo
        """
        if not contains_tracer(condition) and np.asarray(condition).all():
            return self
        return dataclasses.replace(self, status=select_status(condition, self.status, failure))

    def __iter__(self) -> Iterator[Array]:
        return iter((self.converged, self.iterations, self.residual))


def select_status(
    condition: Array | bool, if_true: SolverStatus | Array, if_false: SolverStatus | Array
) -> Array:
    """Return int32 status codes selected elementwise, in NumPy unless an argument is traced."""
    xp = get_array_namespace(condition, if_true, if_false)
    return xp.where(condition, xp.asarray(if_true, np.int32), xp.asarray(if_false, np.int32))


def classify_failure(reached_max_iter: Array) -> Array:
    """Return the `failure` status of a solver that stops at `max_iter` or when it stagnates."""
    statuses = SolverStatus.MAX_ITER_REACHED, SolverStatus.ROUNDING_LIMITED
    return select_status(reached_max_iter, *statuses)


def compute_progress_fraction(initial: Scalar, current: Array, tol: Scalar) -> Array:
    """Return log(initial / current) / log(initial / tol) of a residual, clipped to [0, 1]."""
    xp = get_array_namespace(initial, current, tol)
    fraction = xp.log(initial / current) / xp.log(initial / tol)
    return xp.where(fraction > 0, xp.minimum(fraction, 1), 0)
