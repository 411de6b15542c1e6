"""Numerical solvers for arrays and linear operators, and robust estimation."""

from jaxkern.solvers.cg import LinearSolution, conjugate_gradient
from jaxkern.solvers.eigen import Eigenpairs, top_eigenpairs
from jaxkern.solvers.generalized_eigen import generalized_eigh
from jaxkern.solvers.irls_solver import IRLSResult, irls
from jaxkern.solvers.losses import huber, log_cosh, smoothed_absolute
from jaxkern.solvers.low_rank_cholesky import LowRankApproximation, pivoted_cholesky
from jaxkern.solvers.qp.api import solve_qp
from jaxkern.solvers.qp.problem import QPSolution
from jaxkern.solvers.ransac_solver import RANSACResult, ransac, trial_count
from jaxkern.solvers.robust_scale import chi_square_scale, mad_scale
from jaxkern.solvers.trace_estimation import (
    TraceEstimate,
    effective_dimension,
    log_determinant,
    trace,
)
from jaxkern.support.convergence import ConvergenceInfo, SolverStatus

__all__ = [
    "ConvergenceInfo",
    "Eigenpairs",
    "IRLSResult",
    "LinearSolution",
    "LowRankApproximation",
    "QPSolution",
    "RANSACResult",
    "SolverStatus",
    "TraceEstimate",
    "chi_square_scale",
    "conjugate_gradient",
    "effective_dimension",
    "generalized_eigh",
    "huber",
    "irls",
    "log_cosh",
    "log_determinant",
    "mad_scale",
    "pivoted_cholesky",
    "ransac",
    "smoothed_absolute",
    "solve_qp",
    "top_eigenpairs",
    "trace",
    "trial_count",
]
