"""Compile the fused kernels on a machine with no GPU.

The arguments are a compute capability, and a feature count or smo.
"""

import sys
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils

import jaxkern as jk
from jaxkern.pairwise.backends.fused import operations
from jaxkern.solvers.qp import fused_smo, smo
from jaxkern.solvers.qp.problem import Subproblem
from jaxkern.support.chunked_loop import run_traced

N = 32768
# An H100's figures serve for every architecture.
DEVICE = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { CAPABILITY }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
"""


def build_gram_calls(d, instruction):
    x, v = np.zeros((N, d), np.float32), np.zeros((N, 1), np.float32)
    kernel, target = jk.kernels.RBF(np.ones(d)), operations.Target(instruction)
    rectangular, symmetric = (jk.GramOperator(kernel, x, y).problem for y in (x + 1, None))
    pull_back = jax.jit(lambda arguments: operations.pull_back_product(*arguments, target=target))
    has_gradient = not operations.check_fused_support(rectangular, "gradient").unsupported_reason
    dense_calls = [(operations.compute_dense, problem) for problem in (rectangular, symmetric)]
    return [
        (run_traced, operations.FusedProduct(rectangular, target, v)),
        (run_traced, operations.FusedProduct(rectangular, target, np.zeros((N, 40), np.float32))),
        (run_traced, operations.FusedLogSum(rectangular, target, v[:, 0])),
        (run_traced, operations.FusedTopK(rectangular, target, 10)),
        *[(pull_back, (v, rectangular, v))] * has_gradient,
        *dense_calls * (instruction == "wgmma"),
    ]


def build_smo_calls():
    def minimize_subproblem(arguments):
        tol = arguments[1].dtype.type(1e-3)
        return smo.minimize_subproblem(*arguments, tol, 0, np.int32(99), fused_smo.run_smo_fused)

    def create_arguments(group_count, size, dtype):
        vectors = np.zeros((3, 3, group_count, size // group_count), dtype)
        return Subproblem(*vectors), np.zeros((3, size, size), dtype)

    jax.config.update("jax_enable_x64", True)
    cases = [(1, 60, np.float32), (2, 2048, np.float64)]
    return [(jax.jit(jax.vmap(minimize_subproblem)), create_arguments(*case)) for case in cases]


def compile_calls(calls, major, minor):
    extension = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    config = DEVICE.replace("CAPABILITY", f"major: {major} minor: {minor} {extension}")
    topology = topologies.get_topology_desc("", "cuda", topology="1x1x1", target_config=config)
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices, "gpu"), jax.P())
    for function, argument in calls:
        shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), argument
        )
        compiled = function.trace(shapes).lower().compile()
        assert "mosaic_gpu" in compiled.as_text()
        assert compiled.memory_analysis().temp_size_in_bytes < N * N, "tiles reach device memory"
        print("compiled")


def main(capability, workload):
    major, minor = map(int, capability.split("."))
    instruction = "wgmma" if major == 9 else "mma"
    calls = build_smo_calls() if workload == "smo" else build_gram_calls(int(workload), instruction)
    # With no GPU, Mosaic assumes Hopper.
    with mock.patch.object(utils, "_infer_arch", return_value=(major, minor)):
        compile_calls(calls, major, minor)


if __name__ == "__main__":
    main(*sys.argv[1:])
