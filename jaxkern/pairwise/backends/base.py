"""The interface that every implementation of Gram matrix operations provides."""

from typing import Literal, NamedTuple, Protocol

import jax

from jaxkern.linalg import BlockAccessor
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support.devices import get_device
from jaxkern.support.memory import check_available_memory

BackendName = Literal["auto", "xla", "fused"]
Operation = Literal["dense", "product", "log_sum", "top_k", "diagonal", "block_access"]


class EvaluationOptions(NamedTuple):
    """The arguments of `GramOperator` that affect how it is evaluated, but not its values."""

    backend: BackendName
    verbose: bool | None


class GramBackend(Protocol):
    """The operations on a `GramProblem` of shape (n, m). `select_backend` returns one.

    Arguments are already validated, and arrays have the problem's dtype. Results include the
    problem's additive terms. Every method must work under `jax.jit`, `jax.vmap` and `jax.grad`.
    """

    def get_unsupported_reason(self, problem: GramProblem, operation: Operation) -> str | None:
        """Return why the backend cannot run `operation` on `problem`, or None if it can."""

    def compute_dense(self, problem: GramProblem) -> jax.Array:
        """Return the (n, m) matrix, or raise TooLargeError."""

    def compute_product(self, problem: GramProblem, v: jax.Array) -> jax.Array:
        """Return K @ v, for `v` of shape (m, n_columns)."""

    def compute_log_row_sums(
        self, problem: GramProblem, log_weights: jax.Array | None
    ) -> jax.Array:
        """Return log sum_j exp(log_weights[j]) K[i, j], of shape (n,)."""

    def compute_top_k(self, problem: GramProblem, k: int) -> tuple[jax.Array, jax.Array]:
        """Return the `k` largest entries of each row in descending order, and their columns."""

    def compute_diagonal(self, problem: GramProblem) -> jax.Array:
        """Return the min(n, m) entries K[i, i]."""

    def create_block_accessor(self, problem: GramProblem) -> BlockAccessor:
        """Return an accessor that computes blocks inside a solver's compiled loop."""


def check_dense_memory(problem: GramProblem) -> None:
    """Raise TooLargeError if the matrix does not fit on the problem's device."""
    n, m = problem.shape
    check_available_memory(
        n * m * problem.dtype.itemsize,
        get_device(problem),
        f"A dense {n:,} x {m:,} Gram matrix",
        "jaxkern.GramOperator computes its products, sums and blocks without storing it, "
        "and can save it to disk.",
        operands=problem,
    )


def check_top_k_memory(problem: GramProblem, k: int) -> None:
    """Raise TooLargeError if two copies of `k` values and int32 indices per row do not fit."""
    n = problem.shape[0]
    byte_count = 2 * n * k * (problem.dtype.itemsize + 4)
    description = f"The top {k:,} of {n:,} rows"
    check_available_memory(byte_count, get_device(problem), description, "Decrease k.", problem)
