"""Selecting a solver for a batch of quadratic programs, and running it."""

import dataclasses
import importlib
import math

import jax
import numpy as np

from jaxkern.linalg import BlockAccessor, DenseOperator, HostMatrix, LinearOperator
from jaxkern.solvers.qp import base, kkt, smo, tuning
from jaxkern.solvers.qp.decomposition import DecompositionSolver
from jaxkern.solvers.qp.full_problem_solvers import ProjectedGradientSolver, SingleBlockSolver
from jaxkern.solvers.qp.host.batch import solve_on_host
from jaxkern.solvers.qp.problem import QPProblem, QPSolution, QPStart
from jaxkern.solvers.qp.settings import QPSettings
from jaxkern.support import devices, memory, threads
from jaxkern.support.padding import ceil_divide
from jaxkern.support.solver_batch import run_solver_batch
from jaxkern.support.tracers import contains_tracer, get_array_namespace

_MAX_VMAP_WORKERS = 64
_GPU_SATURATION_COST = 2**22
_DEFAULT_SMO_STEPS, _STEPS_PER_VARIABLE = 10**7, 100
_DEFAULT_GRADIENT_STEPS = 200_000
"""A gradient step is many times as slow as an SMO step."""
_MAX_UNMEASURED_ROWS = 1024
_MAX_STEPS = 2**31 - 2**16


def run_qp_solver(
    operator: LinearOperator, problem: QPProblem, start: QPStart, settings: QPSettings
) -> QPSolution:
    """Solve a batch of problems that share one matrix. The result has no derivative rule."""
    device, max_iter = devices.get_device(operator), _get_max_iter(settings, problem)
    if matrix := _create_host_matrix(operator, problem, settings):
        cache_bytes = _get_cache_bytes(settings, device, problem)
        options = dataclasses.replace(settings, max_iter=int(max_iter))
        with jax.default_device(device):
            final = solve_on_host(matrix, problem, start, options, cache_bytes)
    else:
        accessor = materialize_if_cheaper(operator, settings).create_block_accessor(symmetric=True)
        worker_count = _choose_worker_count(accessor, problem)
        final = run_solver_batch(
            select_qp_solver(accessor, problem, settings, worker_count, device),
            (problem, start),
            worker_count=worker_count,
            device=device,
            description=base.PROGRESS_DESCRIPTION,
            verbose=settings.verbose,
        )
    # The solution's status reports an overflow.
    with np.errstate(all="ignore"):
        return kkt.build_solution(problem, final, settings.tol, max_iter)


def _create_host_matrix(
    operator: LinearOperator, problem: QPProblem, settings: QPSettings
) -> HostMatrix | None:
    """Return the matrix for the host solver, or None if the solve needs a compiled one."""
    limits, count, size = tuning.HOST_TUNING, len(problem.row_count), operator.shape[0]
    max_rows = (
        limits.max_long_batch_rows if count > limits.max_batch_size else limits.max_batch_rows
    )
    if settings.method == "projected_gradient" or (count > 1 and size > max_rows):
        return None
    max_bytes = limits.max_stored_rows**2 * operator.dtype.itemsize
    max_bytes = min(max_bytes, int(settings.cache_size * 2**20))
    return operator.create_host_matrix(symmetric=True, max_stored_bytes=max_bytes)


def materialize_if_cheaper(operator: LinearOperator, settings: QPSettings) -> LinearOperator:
    """Store a small operator with compute-bound entries, whose symmetry then halves the cost."""
    size, limits = operator.shape[0], tuning.QP_TUNING[devices.get_operand_profile(operator)]
    fits_in_cache = size**2 * operator.dtype.itemsize <= settings.cache_size * 2**20
    should_store = size <= limits.max_dense_rows and fits_in_cache and operator.should_materialize()
    return DenseOperator(operator.to_array()) if should_store else operator


def select_qp_solver(
    accessor: BlockAccessor,
    problem: QPProblem,
    settings: QPSettings,
    worker_count: int,
    device: jax.Device,
) -> base.QPSolver:
    """Return the solver that suits the problem size, the cost of an entry and the device."""
    (_, part_count, size), dtype = problem.linear.shape, problem.linear.dtype
    variable_count, is_batched = part_count * size, worker_count > 1
    matvec = tuning.create_sparse_matvec(accessor, size, is_batched=is_batched)
    tol = get_array_namespace(settings.tol).asarray(settings.tol, dtype)
    max_iter = _get_max_iter(settings, problem)
    may_be_unbounded = contains_tracer(problem.bounds) or not problem.has_finite_bounds
    base_fields = matvec, tol, max_iter, may_be_unbounded

    max_entries = _get_cache_bytes(settings, device, problem) // (worker_count * dtype.itemsize)
    is_storable = variable_count**2 <= max_entries and accessor.is_within_memory(size, size)
    if settings.method == "projected_gradient":
        return ProjectedGradientSolver(*base_fields, stores_matrix=is_storable)

    profile = devices.get_device_profile(device)
    backend, limits = _select_smo_backend(accessor, profile), tuning.QP_TUNING[profile]
    working_set_size = tuning.choose_working_set_size(accessor, size, is_batched=is_batched)
    working_set_size = max(working_set_size, 4 * problem.equality_count)
    is_small = variable_count <= limits.max_single_block_variables
    is_small &= size**2 * accessor.cost_per_entry <= limits.max_single_block_cost
    # Page faults on the block would dominate a single problem, but a worker reuses that memory.
    if size <= working_set_size or (is_small and is_storable and is_batched):
        return SingleBlockSolver(*base_fields, stores_matrix=True, smo_backend=backend)

    # Under vmap, each step would copy the cache.
    uses_vmap = is_batched and profile.batches_with_vmap
    uses_cache = accessor.supports_caching and accessor.is_compute_bound and not uses_vmap
    # Each column is computed about once, but prefetching can repeat some.
    max_tiles = 2 * ceil_divide(size, matvec.height) * ceil_divide(size, matvec.width)
    tile_count = min(max_entries // (matvec.height * matvec.width), max_tiles) if uses_cache else 0
    shrinking = np.bool_(settings.shrinking)
    return DecompositionSolver(*base_fields, shrinking, backend, working_set_size, tile_count)


def _get_max_iter(settings: QPSettings, problem: QPProblem) -> np.ndarray:
    default = max(_DEFAULT_SMO_STEPS, _STEPS_PER_VARIABLE * math.prod(problem.linear.shape[1:]))
    default = _DEFAULT_GRADIENT_STEPS if settings.method == "projected_gradient" else default
    max_iter = default if settings.max_iter is None else settings.max_iter
    return np.array(min(max_iter, _MAX_STEPS), np.int32)


def _get_cache_bytes(settings: QPSettings, device: jax.Device, problem: QPProblem) -> int:
    """Limit `cache_size` to half of the free memory, as a power of two to avoid recompilation."""
    # Measuring is slow. Processes differ in their free memory, and must select the same solver.
    is_measured = problem.linear.shape[-1] > _MAX_UNMEASURED_ROWS and jax.process_count() == 1
    free_bytes = memory.get_available_bytes(device) if is_measured else 2**62
    return min(int(settings.cache_size * 2**20), 1 << (max(free_bytes // 2, 1).bit_length() - 1))


def _select_smo_backend(accessor: BlockAccessor, profile: devices.DeviceProfile) -> smo.SMOBackend:
    if profile.matrix_instruction == "wgmma" and not accessor.is_sharded:
        # Importing Pallas takes most of a second, so it is deferred until a GPU needs it.
        return importlib.import_module("jaxkern.solvers.qp.fused_smo").run_smo_fused
    return smo.run_smo_xla


def _choose_worker_count(accessor: BlockAccessor, problem: QPProblem) -> int:
    problem_count, size = problem.row_indices.shape
    problem_count = min(problem_count, accessor.max_batch_size or problem_count)
    if not accessor.device_profile.batches_with_vmap:
        return min(problem_count, threads.count_cores())
    # A vmapped batch iterates until its slowest problem converges, so it is used only where one
    # problem underutilizes the GPU.
    is_saturated = size * accessor.cost_per_entry >= _GPU_SATURATION_COST
    return 1 if is_saturated else min(problem_count, _MAX_VMAP_WORKERS)
