"""The fused `GramBackend`.

Its methods import the GPU kernels on use: Pallas takes most of a second to import, which CPU users
should not pay.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
from jax import lax

from jaxkern.linalg import BlockAccessor
from jaxkern.pairwise.backends.base import Operation, check_dense_memory, check_top_k_memory
from jaxkern.pairwise.backends.xla.backend import XLABackend
from jaxkern.pairwise.backends.xla.dense import compute_paired_entries
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support import devices
from jaxkern.support.chunked_loop import run_loop
from jaxkern.support.compilation import jit
from jaxkern.support.custom_derivatives import attach_derivatives, attach_pullback
from jaxkern.support.memory import get_available_bytes
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import PyTree

if TYPE_CHECKING:
    from jaxkern.pairwise.backends.fused.launches import Target

AUTOMATIC_OPERATIONS = {("wgmma", "values")}
"""The matrix instructions and GPU kernels that have passed the `gpu` tests on hardware."""

_GPU_KERNELS = {"dense": "values", "product": "values", "log_sum": "log_sum", "top_k": "top_k"}


@dataclasses.dataclass(frozen=True)
class FusedBackend:
    """GPU kernels that evaluate and reduce each tile in registers."""

    fallback: XLABackend
    """The backend for sizes that a GPU kernel rejects. It holds the device's profile."""
    is_requested: bool
    """Whether the user passed backend="fused", which bypasses `AUTOMATIC_OPERATIONS`."""

    def get_unsupported_reason(self, problem: GramProblem, operation: Operation) -> str | None:
        if operation not in _GPU_KERNELS:
            return f"it has no GPU kernel for {operation}"
        return self.check_gpu_kernel(problem, _GPU_KERNELS[operation])

    def check_gpu_kernel(self, problem: GramProblem, name: str) -> str | None:
        """Return why the GPU kernel `name` cannot run on `problem`, or None if it can."""
        if not (instruction := self.fallback.device_profile.matrix_instruction):
            return "it needs an NVIDIA GPU of compute capability 8.0 or more, and jax>=0.11.2"
        if not self.is_requested and (instruction, name) not in AUTOMATIC_OPERATIONS:
            return f"its {name} kernel for {instruction} is not selected automatically"
        from jaxkern.pairwise.backends.fused import operations

        return operations.check_fused_support(problem, name).unsupported_reason

    def compute_dense(self, problem: GramProblem) -> jax.Array:
        from jaxkern.pairwise.backends.fused import operations

        n, m = problem.shape
        # The GPU kernel needs Hopper's asynchronous stores. It pads both axes to multiples of 8,
        # and removing the padding makes a copy.
        if self._target.instruction != "wgmma" or not (
            n % 8 == m % 8 == 0
            or 2 * n * m * problem.dtype.itemsize < get_available_bytes(devices.get_device(problem))
        ):
            return self.fallback.compute_dense(problem)
        check_dense_memory(problem)
        return self._call_fused(operations.compute_dense, XLABackend.compute_dense, problem)

    def compute_product(self, problem: GramProblem, v: jax.Array) -> jax.Array:
        from jaxkern.pairwise.backends.fused import operations

        target, compute_tiled = self._target, XLABackend.compute_product

        def compute_fused(problem: GramProblem, v: jax.Array) -> jax.Array:
            loop = operations.FusedProduct(problem, target, v)
            return run_loop(loop, "Gram product", self.fallback.verbose)

        def pull_back_tiled(backend: XLABackend, u: jax.Array, *operands: PyTree) -> PyTree:
            return jax.vjp(backend.compute_product, *operands)[1](u)

        if (
            not contains_tracer((problem, v))
            or v.shape[1] > operations.MAX_GRADIENT_COLUMNS
            or self.check_gpu_kernel(problem, "gradient")
        ):
            return self._call_fused(compute_fused, compute_tiled, problem, v)
        pull_back_fused = functools.partial(operations.pull_back_product, target=target)
        return attach_pullback(
            functools.partial(compute_tiled, self._derivative_backend),
            self._select_by_platform(compute_fused, compute_tiled),
            self._select_by_platform(pull_back_fused, pull_back_tiled),
        )(problem, v)

    def compute_log_row_sums(
        self, problem: GramProblem, log_weights: jax.Array | None
    ) -> jax.Array:
        from jaxkern.pairwise.backends.fused import operations

        def compute_fused(problem: GramProblem, log_weights: jax.Array | None) -> jax.Array:
            loop = operations.FusedLogSum(problem, self._target, log_weights)
            return run_loop(loop, "Gram log-sum", self.fallback.verbose)

        compute_tiled = XLABackend.compute_log_row_sums
        return self._call_fused(compute_fused, compute_tiled, problem, log_weights)

    def compute_top_k(self, problem: GramProblem, k: int) -> tuple[jax.Array, jax.Array]:
        from jaxkern.pairwise.backends.fused import operations

        def select_fused(problem: GramProblem) -> jax.Array:
            loop = operations.FusedTopK(problem, self._target, k)
            return run_loop(loop, "Gram top-k", self.fallback.verbose)

        def select_tiled(backend: XLABackend, problem: GramProblem) -> jax.Array:
            return backend.compute_top_k(problem, k)[1]

        if k > operations.MAX_K:
            return self.fallback.compute_top_k(problem, k)
        check_top_k_memory(problem, k)
        if not contains_tracer(problem):
            return _evaluate_selected(problem, select_fused(problem))
        select_columns = self._select_by_platform(select_fused, select_tiled)
        return _evaluate_selected(problem, select_columns(lax.stop_gradient(problem)))

    def compute_diagonal(self, problem: GramProblem) -> jax.Array:
        return self.fallback.compute_diagonal(problem)

    def create_block_accessor(self, problem: GramProblem) -> BlockAccessor:
        return self.fallback.create_block_accessor(problem)

    @property
    def _target(self) -> "Target":
        from jaxkern.pairwise.backends.fused.launches import Target

        instruction = self.fallback.device_profile.matrix_instruction
        assert instruction, "check_gpu_kernel rejects a device that has none"
        return Target(instruction)

    @property
    def _derivative_backend(self) -> XLABackend:
        return XLABackend(devices.apply_overrides(devices.TENSOR_CORES), self.fallback.verbose)

    def _select_by_platform(
        self, fused: Callable[..., PyTree], tiled: Callable[..., PyTree]
    ) -> Callable[..., PyTree]:
        """Return `fused` on CUDA and `tiled` elsewhere: a traced call may be compiled for a CPU."""
        cpu_backend = XLABackend(devices.apply_overrides(devices.CPU), self.fallback.verbose)
        on_cpu = functools.partial(tiled, cpu_backend)
        return lambda *operands: lax.platform_dependent(*operands, cuda=fused, default=on_cpu)

    def _call_fused(
        self, fused: Callable[..., jax.Array], tiled: Callable[..., jax.Array], *operands: PyTree
    ) -> jax.Array:
        """Return `fused(*operands)`, with the derivatives of `tiled`, a method of `XLABackend`."""
        if not contains_tracer(operands):
            return fused(*operands)
        reference = functools.partial(tiled, self._derivative_backend)
        return attach_derivatives(reference, self._select_by_platform(fused, tiled))(*operands)


@jit
def _evaluate_selected(problem: GramProblem, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the entries at each row's `indices` in descending order, and the sorted indices."""

    @jax.checkpoint
    def evaluate_column(column: jax.Array) -> jax.Array:
        return compute_paired_entries(problem.take_submatrix(None, column), devices.CPU)

    # The sort is stable, so entries that underflow keep the order of `indices`.
    negated, indices = lax.sort((-lax.map(evaluate_column, indices.T).T, indices))
    return -negated, indices
