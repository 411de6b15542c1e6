"""RBF Gram matrices and products in other GPU libraries, at float32 accuracy."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from bench.cases import TimedCall
from bench.workloads.gram import GramWorkload

if TYPE_CHECKING:
    from torch import Tensor

Matrix = TypeVar("Matrix", jax.Array, "Tensor")

_CHUNK_ENTRIES = 10**9
# Up to this feature count, distances are summed directly and not expanded into a matrix product.
_DIRECT_FEATURES = 4


def prepare_plain_xla(workload: GramWorkload) -> TimedCall:
    """Return the workload in plain JAX, with the fastest matrix product of float32 accuracy."""
    chunk_count = _count_chunks(workload)

    def multiply_matrices(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.dot(a, b, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X6)

    @jax.jit
    def evaluate_workload(x: jax.Array, y: jax.Array, v: jax.Array | None) -> jax.Array:
        def compute_block(rows: jax.Array) -> jax.Array:
            return _compute_rbf(rows, y, workload.gamma, jnp, multiply_matrices)

        if v is None:
            return compute_block(x)
        chunks = x.reshape(chunk_count, -1, x.shape[1])
        return lax.map(lambda rows: (compute_block(rows) * v).sum(1), chunks).ravel()

    arrays = jax.tree.map(jnp.asarray, (workload.x, workload.y, workload.v))
    return lambda: evaluate_workload(*arrays)


def prepare_torch_compile(workload: GramWorkload) -> TimedCall:
    """Return the workload in PyTorch, under `torch.compile`."""
    import torch

    @torch.compile(dynamic=False)
    def evaluate_chunk(x: torch.Tensor, y: torch.Tensor, v: torch.Tensor | None) -> torch.Tensor:
        matrix = _compute_rbf(x, y, workload.gamma, torch, torch.matmul)
        return matrix if v is None else (matrix * v).sum(1)

    return _prepare_torch(workload, evaluate_chunk)


def prepare_gpytorch(workload: GramWorkload) -> TimedCall:
    """Return the workload with GPyTorch's RBF kernel."""
    import gpytorch

    kernel = gpytorch.kernels.RBFKernel().cuda()
    kernel.lengthscale = (2 * workload.gamma) ** -0.5
    return _prepare_torch(
        workload, lambda x, y, v: kernel(x, y).to_dense() if v is None else kernel(x, y) @ v
    )


def prepare_copy(workload: GramWorkload) -> TimedCall:
    """Return a device copy whose reads and writes together equal the dense matrix in bytes."""
    import torch

    source = torch.randn(len(workload.x) * len(workload.y) // 2, device="cuda")
    destination = torch.empty_like(source)

    def copy_array() -> None:
        destination.copy_(source)
        torch.cuda.synchronize()

    return copy_array


def _prepare_torch(workload: GramWorkload, evaluate_chunk: Callable[..., "Tensor"]) -> TimedCall:
    import torch

    arrays = workload.x, workload.y, workload.v
    x, y, v = jax.tree.map(lambda array: torch.as_tensor(array).cuda(), arrays)
    chunks = x.chunk(_count_chunks(workload))

    @torch.no_grad()
    def evaluate_workload() -> torch.Tensor:
        if v is None:
            result = evaluate_chunk(x, y, v)
        else:
            result = torch.cat([evaluate_chunk(rows, y, v) for rows in chunks])
        torch.cuda.synchronize()
        return result

    return evaluate_workload


def _compute_rbf(
    x: Matrix, y: Matrix, gamma: float, xp: ModuleType, matmul: Callable[[Matrix, Matrix], Matrix]
) -> Matrix:
    if x.shape[1] <= _DIRECT_FEATURES:
        squared_distances = sum((x[:, k, None] - y[None, :, k]) ** 2 for k in range(x.shape[1]))
    else:
        squared_distances = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * matmul(x, y.T)
    return xp.exp(-gamma * squared_distances)


def _count_chunks(workload: GramWorkload) -> int:
    """Return the smallest number of equal row chunks with at most `_CHUNK_ENTRIES` entries each."""
    row_count = len(workload.x)
    min_count = math.ceil(row_count * len(workload.y) / _CHUNK_ENTRIES)
    return next(count for count in range(min_count, row_count + 1) if row_count % count == 0)
