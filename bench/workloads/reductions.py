"""RBF reductions other than the plain product, with float64 references, in jaxkern and KeOps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import jaxkern as jk
from bench.workloads.gram import GramWorkload
from jaxkern.pairwise import BackendName
from jaxkern.support.typing import Array

NEIGHBOR_COUNT = 10
OPERATIONS = "product", "log-sum-exp", "top-10", "gradient in x", "gradient in scales"
"""v holds the log-weights. A gradient is that of u' K v, where u is `create_row_weights`."""


def create_row_weights(workload: GramWorkload) -> np.ndarray:
    """Return u. Only the checked rows count, so that the reference needs no others."""
    u = np.zeros(len(workload.x), workload.x.dtype)
    u[workload.get_checked_rows()] = 1
    return u


def compute_error(workload: GramWorkload, result: Any, operation: str) -> float:
    """Return the worst error on the checked rows, relative to the largest exact value."""
    if operation == "product":
        return workload.compute_error(result)
    rows = workload.get_checked_rows()
    result = np.asarray(result.cpu() if hasattr(result, "cpu") else result)
    x, y = np.float64(workload.x[rows]), np.float64(workload.y)
    logs = -workload.gamma * cdist(x, y, "sqeuclidean")
    terms = np.exp(logs) * workload.v
    if operation == "log-sum-exp":
        actual, expected = result[rows], logsumexp(logs + workload.v, 1)
    elif operation == "top-10":
        actual = np.exp(np.take_along_axis(logs, result[rows], 1))
        expected = np.exp(-np.sort(-logs)[:, :NEIGHBOR_COUNT])
    elif operation == "gradient in x":
        actual = result[rows]
        expected = 2 * workload.gamma * (terms @ y - x * terms.sum(1)[:, None])
    else:
        actual = result
        expected = -sum(row @ (point - y) ** 2 for row, point in zip(terms, x, strict=True))
    return np.abs(actual - expected).max() / np.abs(expected).max()


def prepare_jaxkern(
    workload: GramWorkload, operation: str, backend: BackendName = "auto"
) -> Callable[[], jax.Array]:
    """Return the jitted call."""
    jax.config.update("jax_enable_x64", workload.x.dtype == np.float64)

    def compute_reduction(gamma: Array, x: Array, y: Array, u: Array, v: Array) -> jax.Array:
        def build_operator(gamma: Array, x: Array) -> jk.GramOperator:
            return jk.GramOperator(jk.kernels.RBF(gamma), x, y, backend=backend)

        gradient = functools.partial(jax.grad, lambda *a: (u * (build_operator(*a) @ v)).sum())
        return {
            "product": lambda: build_operator(gamma, x) @ v,
            "log-sum-exp": lambda: build_operator(gamma, x).log_sum(1, v),
            "top-10": lambda: build_operator(gamma, x).topk(NEIGHBOR_COUNT)[1],
            "gradient in x": lambda: gradient(1)(gamma, x),
            "gradient in scales": lambda: gradient(0)(jnp.full(x.shape[1], gamma), x),
        }[operation]()

    arrays = jax.tree.map(
        jnp.asarray, (workload.x, workload.y, create_row_weights(workload), workload.v)
    )
    return functools.partial(
        jax.jit(compute_reduction), workload.gamma, *jax.block_until_ready(arrays)
    )


def prepare_keops(workload: GramWorkload, operation: str) -> Callable[[], Any]:
    """Return the call in KeOps. A gradient's forward product is computed once, outside it."""
    import torch
    from pykeops.torch import LazyTensor

    arrays = workload.x, workload.y, create_row_weights(workload)[:, None], workload.v[:, None]
    x, y, u, v = (torch.as_tensor(array).cuda() for array in arrays)
    is_scaled = operation == "gradient in scales"
    gamma = torch.full((x.shape[1] if is_scaled else 1,), workload.gamma).to(x)
    variable = (gamma if is_scaled else x).requires_grad_(operation.startswith("gradient"))
    rows, columns, factor = LazyTensor(x[:, None]), LazyTensor(y[None]), LazyTensor(gamma)
    distances = rows.sqdist(columns)
    logs = -(factor | (rows - columns) ** 2) if is_scaled else -factor * distances
    product = logs.exp() @ v if variable.requires_grad else None

    def compute_gradient() -> Any:
        return torch.autograd.grad(product, variable, u, retain_graph=True)[0]

    compute_reduction = {
        "product": lambda: (logs.exp() @ v).ravel(),
        "log-sum-exp": lambda: (logs + LazyTensor(v[None])).logsumexp(1).ravel(),
        "top-10": lambda: distances.argKmin(NEIGHBOR_COUNT, 1),
    }.get(operation, compute_gradient)

    def call_keops() -> Any:
        result = compute_reduction()
        torch.cuda.synchronize()
        return result

    return call_keops
