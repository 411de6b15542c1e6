"""Gram matrices and products in other CPU libraries, each in its fastest configuration."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench.cases import TimedCall
from bench.workloads.gram import GramWorkload, get_sklearn_kernel

_CHUNK_ROWS = 512


def prepare_sklearn_dense(workload: GramWorkload, n_jobs: int | None = None) -> TimedCall:
    """Return a call to `pairwise_kernels`, or to a Gaussian process kernel."""
    kernel = get_sklearn_kernel(workload.kernel, workload.gamma, n_jobs)
    return lambda: kernel(workload.x, workload.y)


def prepare_sklearn_product(workload: GramWorkload, threaded: bool = False) -> TimedCall:
    """Return a product in row chunks, parallel across chunks if `threaded` and else inside BLAS."""
    from threadpoolctl import threadpool_limits

    kernel = get_sklearn_kernel(workload.kernel, workload.gamma)
    chunks = np.array_split(workload.x, math.ceil(len(workload.x) / _CHUNK_ROWS))

    def compute_product() -> np.ndarray:
        worker_count, blas_threads = (os.cpu_count(), 1) if threaded else (1, None)
        with threadpool_limits(blas_threads), ThreadPoolExecutor(worker_count) as pool:
            products = pool.map(lambda chunk: kernel(chunk, workload.y) @ workload.v, chunks)
            return np.concatenate(list(products))

    return compute_product


def prepare_keops(workload: GramWorkload) -> TimedCall:
    """Return the RBF product in KeOps, which compiles C++ with OpenMP."""
    from pykeops.numpy import LazyTensor

    x, y, v = workload.x, workload.y, workload.v

    def compute_product() -> np.ndarray:
        squared_distances = LazyTensor(x[:, None, :]).sqdist(LazyTensor(y[None, :, :]))
        gamma = LazyTensor(np.array([workload.gamma], x.dtype))
        product = (-gamma * squared_distances).exp() @ v.reshape(len(v), -1)
        return product.reshape(-1, *v.shape[1:])

    return compute_product


def prepare_numpy_matmul(workload: GramWorkload) -> TimedCall:
    """Return a call that computes only x @ y.T, into a preallocated array."""
    out = np.ones((len(workload.x), len(workload.y)), workload.x.dtype)
    return lambda: np.matmul(workload.x, workload.y.T, out=out)
