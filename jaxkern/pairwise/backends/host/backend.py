"""The `GramBackend` for short eager operations on a CPU, where compiling would dominate."""

import dataclasses

import jax
import numpy as np

from jaxkern.kernels import Cosine, Kernel, Linear
from jaxkern.pairwise.backends.base import Operation, check_dense_memory
from jaxkern.pairwise.backends.host.matrix import HostGramMatrix
from jaxkern.pairwise.backends.host.preparation import create_host_matrix
from jaxkern.pairwise.backends.xla.backend import XLABackend
from jaxkern.pairwise.inputs.preprocessing import has_profile, iterate_leaves
from jaxkern.pairwise.planning.cost_model import PROFILE_COST
from jaxkern.pairwise.problem import GramProblem
from jaxkern.support import devices, memory, meshes
from jaxkern.support.tracers import is_top_level

# Wider points make even one tile of padding expensive.
_MAX_FEATURES = 2**13
_MAX_COPIED_ELEMENTS = 2**25
_MAX_ENTRIES, _MAX_DENSE_LENGTH = 2**27, 2**15
# These compile quickly as one operation, and copying a panel would take as long as computing it.
_MAX_CHEAP_DENSE_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True)
class HostBackend(XLABackend):
    """Computes dense matrices and products from panels. It inherits the other operations."""

    def get_unsupported_reason(self, problem: GramProblem, operation: Operation) -> str | None:
        if not self.device_profile.is_host_driven or not is_top_level():
            return "it needs a call on a CPU, outside every JAX transform"
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs or jax.config.jax_disable_jit:
            return "a debugging mode would read the uninitialized part of a panel"
        if not _has_single_metric(problem.kernel) or problem.additive_terms:
            return "it needs a kernel with a single metric, and no additive terms"
        (points,) = problem.x.values()
        if (feature_count := points.values.size // points.size) > _MAX_FEATURES:
            return f"it supports up to {_MAX_FEATURES} features, got {feature_count}"
        if operation == "block_access":
            # A solver calls the matrix many times, and shows its own progress.
            return None
        return self._check_size(problem, operation, feature_count)

    def _check_size(
        self, problem: GramProblem, operation: Operation, feature_count: int
    ) -> str | None:
        (n, m), profile = problem.shape, self.device_profile
        if self.verbose or n * m * (PROFILE_COST + feature_count) > profile.work_per_chunk:
            return "it has no progress bar"
        if max(n, m) * feature_count > _MAX_COPIED_ELEMENTS:
            return f"its panels would copy {max(n, m)} x {feature_count} values"
        is_faster = n * m <= _MAX_ENTRIES
        if operation == "dense":
            is_cheap = type(problem.kernel) in (Linear, Cosine)
            is_cheap |= feature_count <= profile.max_direct_features
            is_faster &= max(n, m) <= _MAX_DENSE_LENGTH
            is_faster &= n * m <= _MAX_CHEAP_DENSE_ENTRIES or not is_cheap
        return None if is_faster else f"a compiled loop is faster for {n} x {m} entries"

    def compute_dense(self, problem: GramProblem) -> jax.Array:
        check_dense_memory(problem)
        entries = memory.allocate_aligned(problem.shape, problem.dtype)
        with jax.default_device(devices.get_device(problem)):
            matrix = create_host_matrix(problem, self.device_profile)
            matrix.write_entries(entries)
            if problem.y is None:
                np.fill_diagonal(entries, matrix.compute_self_pairs())
        return memory.wrap_host_array(entries, problem)

    def compute_product(self, problem: GramProblem, v: jax.Array) -> jax.Array:
        with jax.default_device(devices.get_device((problem, v))):
            product = create_host_matrix(problem, self.device_profile) @ np.asarray(v)
        return memory.wrap_host_array(product, (problem, v))

    def create_host_matrix(self, problem: GramProblem) -> HostGramMatrix:
        """Return the matrix, whose methods must be called with its device as the default one."""
        with jax.default_device(devices.get_device(problem)):
            return create_host_matrix(problem, self.device_profile)


def uses_host_tiles(kernel: Kernel | None) -> bool:
    """Return whether a short eager product with `kernel` compiles nothing for a new row count."""
    if kernel is None or not devices.get_operand_profile().is_host_driven or meshes.resolve_mesh():
        return False
    return _has_single_metric(kernel) and not next(iterate_leaves(kernel)).preparations


def _has_single_metric(kernel: Kernel) -> bool:
    """Return whether all leaves of `kernel` are profiles of the same sum over features."""
    leaves = list(iterate_leaves(kernel))
    profiles = [leaf.kernel for leaf in leaves if has_profile(leaf.kernel)]
    if len(leaves) == 1 or len(profiles) < len(leaves):
        return len(profiles) == len(leaves)
    has_weights = any(leaf.scalings for leaf in leaves) or any(
        map(np.ndim, jax.tree.leaves(profiles))
    )
    sums = {(profile.term, leaf.source) for profile, leaf in zip(profiles, leaves, strict=True)}
    return len(sums) == 1 and not has_weights
