"""Gram matrices and products: the workload, its float64 reference, and the jaxkern call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

import jaxkern as jk
from bench.cases import TimedCall
from jaxkern import kernels

_CHECKED_ROWS = 32

KERNELS: dict[str, Callable[[float], kernels.Kernel]] = {
    "rbf": kernels.RBF,
    "laplacian": kernels.Laplacian,
    "chi2": kernels.Chi2,
    "polynomial": lambda gamma: kernels.Polynomial(gamma=gamma),
    "sigmoid": kernels.Sigmoid,
    "linear": lambda _: kernels.Linear(),
    "cosine": lambda _: kernels.Cosine(),
    "intersection": lambda _: kernels.Intersection(),
    "matern 1/2": lambda gamma: kernels.Matern(gamma**-0.5, nu=0.5),
    "matern 3/2": lambda gamma: kernels.Matern(gamma**-0.5, nu=1.5),
    "rational quadratic": lambda gamma: kernels.RationalQuadratic(gamma**-0.5),
    "periodic": lambda _: kernels.Periodic(),
}
"""For each kernel name, a function of gamma that creates the kernel."""


@dataclasses.dataclass(frozen=True)
class GramWorkload:
    """The matrix K(x, y) if `v` is None, and else K(x, y) @ v. If y is x, symmetry may be used."""

    x: np.ndarray
    y: np.ndarray
    gamma: float
    v: np.ndarray | None = None
    kernel: str = "rbf"

    @classmethod
    def generate_normal(
        cls,
        n: int,
        m: int | None,
        d: int,
        vector_count: int = 0,
        kernel: str = "rbf",
        dtype: type = np.float32,
    ) -> Self:
        """Return standard normal x (n, d) and y (m, d), with gamma = 1 / d. m=None sets y to x."""
        rng = np.random.default_rng(0)
        x, y = (rng.standard_normal((size or 0, d), dtype) for size in (n, m))
        if kernel in ("chi2", "intersection"):
            x, y = np.abs(x), np.abs(y)
        return cls(x, y if m else x, 1 / d, kernel=kernel).attach_vectors(vector_count)

    def attach_vectors(self, vector_count: int) -> Self:
        """Return a copy with a standard normal `v`: None for 0, a vector for 1, else a matrix."""
        shape = (len(self.y), vector_count) if vector_count > 1 else len(self.y)
        v = np.random.default_rng(1).standard_normal(shape, self.x.dtype) if vector_count else None
        return dataclasses.replace(self, v=v)

    def get_checked_rows(self) -> np.ndarray:
        """Return the evenly spaced row indices on which errors are computed."""
        return np.linspace(0, len(self.x) - 1, _CHECKED_ROWS).astype(int)

    def compute_reference(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return K(x, y) in float64."""
        x, y = x.astype(np.float64), y.astype(np.float64)
        if self.kernel == "rbf":
            return np.exp(-self.gamma * cdist(x, y, "sqeuclidean"))
        if self.kernel == "intersection":
            return np.array([np.minimum(row, y).sum(1) for row in x])
        return get_sklearn_kernel(self.kernel, self.gamma)(x, y)

    def compute_error(self, result: np.ndarray | jax.Array) -> float:
        """Return the maximum error on the checked rows, normalized as in docs/precision.md."""
        rows = self.get_checked_rows()
        x, actual = self.x[rows], result[rows]
        # `cpu` copies a PyTorch tensor to the host.
        actual = np.asarray(actual.cpu() if hasattr(actual, "cpu") else actual)
        expected = self.compute_reference(x, self.y)
        scale = np.diag(self.compute_reference(x, x)).max()
        if self.v is None:
            return np.abs(actual - expected).max() / scale
        return (np.abs(actual - expected @ self.v) / np.abs(self.v).sum(0)).max() / scale


def get_sklearn_kernel(
    name: str, gamma: float, n_jobs: int | None = None
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Return scikit-learn's function of (x, y) for a key of `KERNELS`."""
    from sklearn.gaussian_process import kernels as gp
    from sklearn.metrics.pairwise import pairwise_kernels

    gp_kernels = {
        "matern 1/2": gp.Matern(gamma**-0.5, nu=0.5),
        "matern 3/2": gp.Matern(gamma**-0.5, nu=1.5),
        "rational quadratic": gp.RationalQuadratic(gamma**-0.5),
        "periodic": gp.ExpSineSquared(),  # Equals `Periodic` only for one feature.
    }
    options = {"metric": name, "filter_params": True, "gamma": gamma, "n_jobs": n_jobs}
    return gp_kernels.get(name) or functools.partial(pairwise_kernels, **options)


def prepare_jaxkern(
    workload: GramWorkload, *, jit: bool = False, backend: str = "auto"
) -> TimedCall:
    """Return the public API call, which includes input validation.

    On the CPU the inputs are NumPy arrays. On a GPU they are on the device, as for the baselines.
    """
    if workload.x.dtype == np.float64:
        jax.config.update("jax_enable_x64", True)
    kernel = KERNELS[workload.kernel](workload.gamma)
    arrays = workload.x, None if workload.y is workload.x else workload.y, workload.v
    if jax.default_backend() == "gpu":
        arrays = jax.block_until_ready(jax.tree.map(jnp.asarray, arrays))

    def evaluate_workload(
        kernel: kernels.Kernel, x: jax.Array, y: jax.Array | None, v: jax.Array | None
    ) -> jax.Array:
        if v is None:
            return jk.gram(kernel, x, y, backend=backend)
        return jk.GramOperator(kernel, x, y, backend=backend) @ v

    function = jax.jit(evaluate_workload) if jit else evaluate_workload
    return functools.partial(function, kernel, *arrays)
