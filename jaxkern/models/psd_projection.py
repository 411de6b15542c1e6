"""The positive semi-definite part of an indefinite kernel, for models that require one."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import Kernel, Linear
from jaxkern.kernels.base import Point
from jaxkern.kernels.hyperparameters import cast_float_leaves
from jaxkern.models.whitening import compute_whitening
from jaxkern.pairwise import gram
from jaxkern.support.batching import vmap_in_batches
from jaxkern.support.compilation import jit
from jaxkern.support.indexing import take_rows
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import Array, PyTree

_MAX_LANDMARKS = 2048
_PREPARE_BATCH_SIZE = 128


class PSDProjection(Linear):
    """The inner product of a kernel's whitened empirical map, without negative eigenvalues."""

    kernel: Kernel
    landmarks: PyTree
    """The result of `kernel.prepare` for each landmark."""
    basis: jax.Array

    def __init__(self, kernel: Kernel, points: PyTree, weights: Array):
        """Sample the landmarks from the points with nonzero weight; from all if that is traced."""
        indices = np.arange(len(weights)) if contains_tracer(weights) else np.flatnonzero(weights)
        indices = np.sort(np.random.default_rng(0).permutation(indices)[:_MAX_LANDMARKS])
        landmarks = take_rows(points, indices)
        matrix = gram(kernel, landmarks)
        landmarks = jax.tree.map(lambda array: 1.0 * array, landmarks)
        self.kernel = kernel
        self.landmarks = _prepare_points(*cast_float_leaves((kernel, landmarks), matrix.dtype))
        self.basis = compute_whitening(matrix, np.ones(len(indices), bool)).basis

    def check_shape(self, x: Point) -> None:
        self.kernel.check_shape(x)

    def check_values(self, points: PyTree, name: str) -> None:
        self.kernel.check_values(points, name)

    def prepare(self, x: Point) -> Point:
        values = jax.vmap(self.kernel.pair, (None, 0))(self.kernel.prepare(x), self.landmarks)
        return jnp.dot(values, self.basis)


@jit
def _prepare_points(kernel: Kernel, points: PyTree) -> PyTree:
    with jax.default_matmul_precision("highest"):
        return vmap_in_batches(kernel.prepare, points, _PREPARE_BATCH_SIZE)


def check_positive_definite(kernel: Kernel, description: str) -> None:
    """Raise ValueError if the kernel declares itself indefinite."""
    if getattr(kernel, "indefinite", False):
        raise ValueError(
            f"{description} needs a positive definite kernel, but {kernel=} is indefinite. Apply a "
            "positive definite kernel to the features of EmpiricalKernelMap."
        )
