"""Every kernel with a float64 NumPy formula that shares no code with the package."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

from jaxkern import kernels

TOLERANCE = {np.dtype("float32"): 2e-5, np.dtype("float64"): 1e-11}


class KernelCase(NamedTuple):
    kernel: kernels.Kernel
    formula: object

    def compute_expected(self, x, y=None):
        x = np.asarray(x, np.float64)
        return self.formula(x, x if y is None else np.asarray(y, np.float64))

    def compute_scale(self, *datasets):
        """Return the largest k(x, x)."""
        blocks = [data[i : i + 64] for data in datasets for i in range(0, len(data), 64)]
        return max(np.abs(np.diag(self.compute_expected(block))).max() for block in blocks)


class Cauchy(kernels.DistanceKernel):
    """A user-defined profile with heavy tails."""

    width: float = kernels.hyperparameter(1.0)

    def profile(self, squared_distance):
        return 1 / (1 + squared_distance / self.width)


def compute_squared_distances(x, y):
    return cdist(x, y, "sqeuclidean")


def create_rbf_case(gamma):
    return KernelCase(
        kernels.RBF(gamma), lambda x, y: np.exp(-gamma * compute_squared_distances(x, y))
    )


def create_matern_case(nu, length):
    def compute_matern(x, y):
        r = np.sqrt(2 * nu) * cdist(x, y) / length
        return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r * r / 3}[nu] * np.exp(-r)

    return KernelCase(kernels.Matern(nu=nu, length_scale=length), compute_matern)


def sum_terms(term, x, y):
    return np.array([term(row, y).sum(1) for row in x])


def _compute_chi2_term(a, b):
    return np.divide((a - b) ** 2, a + b, out=np.zeros_like(b), where=a + b > 0)


def _compute_cosine(x, y):
    x, y = (a / np.maximum(np.linalg.norm(a, axis=1, keepdims=True), 1e-300) for a in (x, y))
    return x @ y.T


def _compute_shifted_rbf(a, b):
    return jnp.exp(-jnp.mean((a - b - 0.25) ** 2))


def create_kernel_cases(d):
    """Return kernels scaled for standard normal points with d features, by name."""
    weights, length = np.linspace(0.3, 1.9, d) / d, np.sqrt(d)
    root = np.sqrt(weights)
    smooth, rough = create_rbf_case(1 / d), create_matern_case(0.5, length)

    def compute_weighted_rbf(x, y):
        return np.exp(-cdist(x, y, "sqeuclidean", w=weights))

    return {
        "rbf": smooth,
        "matern12": rough,
        "matern32": create_matern_case(1.5, length),
        "matern52": create_matern_case(2.5, length),
        "weighted": KernelCase(kernels.RBF(weights), compute_weighted_rbf),
        "rescaled": KernelCase(
            kernels.RBF(1.0).rescaled(root.astype(np.float32)), compute_weighted_rbf
        ),
        "quadratic": KernelCase(
            kernels.RationalQuadratic(length, 300.0),
            lambda x, y: np.exp(-300 * np.log1p(compute_squared_distances(x, y) / (600 * d))),
        ),
        "cauchy": KernelCase(Cauchy(d), lambda x, y: 1 / (1 + compute_squared_distances(x, y) / d)),
        "laplacian": KernelCase(
            kernels.Laplacian(), lambda x, y: np.exp(-cdist(x, y, "cityblock") / d)
        ),
        "linear": KernelCase(kernels.Linear(), lambda x, y: x @ y.T),
        "cosine": KernelCase(kernels.Cosine(), _compute_cosine),
        "polynomial": KernelCase(kernels.Polynomial(), lambda x, y: (x @ y.T / d + 1) ** 3),
        "sigmoid": KernelCase(kernels.Sigmoid(), lambda x, y: np.tanh(x @ y.T / d + 1)),
        "sum": KernelCase(
            smooth.kernel + 2.0 * rough.kernel,
            lambda x, y: smooth.formula(x, y) + 2 * rough.formula(x, y),
        ),
        "root": KernelCase(kernels.RBF(50 / d) ** 0.02, smooth.formula),
        "mixed": KernelCase(
            rough.kernel * (kernels.Linear() + 1.0),
            lambda x, y: rough.formula(x, y) * (x @ y.T + 1),
        ),
        "custom": KernelCase(
            kernels.Custom(_compute_shifted_rbf),
            lambda x, y: np.exp(-sum_terms(lambda a, b: (a - b - 0.25) ** 2, x, y) / d),
        ),
        "periodic": KernelCase(
            kernels.Periodic(length, 2.5),
            lambda x, y: np.exp(
                -2 / d * sum_terms(lambda a, b: np.sin(np.pi * (a - b) / 2.5) ** 2, x, y)
            ),
        ),
        "chi2": KernelCase(
            kernels.Chi2(1 / d), lambda x, y: np.exp(-sum_terms(_compute_chi2_term, x, y) / d)
        ),
        "intersection": KernelCase(
            kernels.Intersection(), lambda x, y: sum_terms(np.minimum, x, y)
        ),
    }


KERNEL_NAMES = list(create_kernel_cases(2))
NON_NEGATIVE = {"chi2", "intersection"}
NOT_FUSED = {"mixed", "custom"}


def create_ill_conditioned_data(rng, n, d):
    """Return data sets on which |x|^2 + |y|^2 - 2 x.y is inaccurate, by name."""
    normal = rng.standard_normal((n, d))
    signs = rng.choice([-1.0, 1.0], (n, 1))
    duplicates = normal[rng.integers(n // 4, size=n)]
    outliers = duplicates + 0.1 * normal
    outliers[::40] = 1e4 + normal[::40]
    sentinel = normal.copy()
    sentinel[::97] = 1e12
    return {
        "normal": normal,
        "offset": normal + 1e5,
        "two clusters": normal + 2e4 * signs,
        "close clusters": 0.1 * normal + 3 * signs,
        "wide": 300 * duplicates + normal,
        "duplicates": duplicates,
        "near duplicates": duplicates + normal * 10.0 ** rng.uniform(-6, -1, (n, 1)),
        "outliers": outliers,
        "sentinel": sentinel,
        "flat": np.repeat(2 * rng.standard_normal((n, 1)), d, 1),
        "binary": (normal > 0.8) * 3.3,
        "uneven": duplicates * np.logspace(-4, 2, d) + 0.01 * normal,
        "tiny": 1e-12 * normal,
        "constant": np.full((n, d), 0.7),
    }


def assert_entries(actual, expected, scale, label=""):
    """Assert the precision contract for entries."""
    error = np.abs(np.asarray(actual, np.float64) - expected).max()
    assert error <= TOLERANCE[actual.dtype] * scale, f"{label}: {error / scale:.2e} of the scale"


def assert_product(actual, matrix, v, scale, label=""):
    """Assert the precision contract for a product."""
    norms = np.abs(v).sum(0, dtype=np.float64)
    error = (np.abs(np.asarray(actual, np.float64) - matrix @ v) / norms).max()
    assert error <= TOLERANCE[actual.dtype] * scale, f"{label}: {error / scale:.2e} of the scale"
