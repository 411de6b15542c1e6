"""Kernel PCA and kernel ridge in jaxkern and in other libraries, with float64 error checks."""

import dataclasses
import importlib
import math
from typing import Self

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel

from bench import datasets
from bench.cases import TimedCall

_COMPONENT_COUNT = 50
_PCA_GAMMA = 0.01
_BLOCK_ROWS = 1024
_CHECKED_ROWS = 2000
_PRECONDITIONER_RANK = 2000


def load_images(image_count: int) -> np.ndarray:
    """Return the first `image_count` Fashion-MNIST images."""
    return datasets.load_points("fashion_mnist")[:image_count].copy()


def prepare_pca(x: np.ndarray, module: str, **parameters: object) -> TimedCall:
    """Return a call that fits `module.KernelPCA`, and returns the scores and the eigenvalues."""
    model = importlib.import_module(module).KernelPCA(
        _COMPONENT_COUNT, kernel="rbf", gamma=_PCA_GAMMA, random_state=0, **parameters
    )
    return lambda: (model.fit_transform(x), model.eigenvalues_)


def compute_pca_error(x: np.ndarray, result: tuple[np.ndarray, np.ndarray]) -> float:
    """Return the maximum relative eigenpair residual, estimated in float64 on a sample of rows.

    The residual bounds the relative error of an eigenvalue, which is typically near its square.
    """
    scores, eigenvalues = result
    vectors = np.float64(scores) / np.sqrt(eigenvalues)
    vectors -= vectors.mean(0)
    rows = np.arange(0, len(x), max(len(x) // _CHECKED_ROWS, 1))
    residuals = _compute_rbf_product(x[rows], x, vectors, _PCA_GAMMA) - eigenvalues * vectors[rows]
    return float((residuals.std(0) * len(x) ** 0.5 / eigenvalues).max())


@dataclasses.dataclass(frozen=True)
class RidgeWorkload:
    """The data and the hyperparameters of an RBF kernel ridge regression."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    alpha: float
    gamma: float

    @classmethod
    def load_housing(cls, row_count: int) -> Self:
        """Return California housing in float64, standardized and shuffled."""
        data = datasets.load_split("california_housing")
        order = np.random.default_rng(0).permutation(len(data.x))
        x, y = np.float64(data.x[order]), data.y[order]
        return cls(x[:row_count], y[:row_count], x[16_000:], alpha=0.1, gamma=0.3)

    @classmethod
    def generate_synthetic(cls, row_count: int) -> Self:
        """Return float32 normal points with 8 features, and targets with noise of deviation 0.1."""
        rng = np.random.default_rng(0)
        x, x_test = (rng.standard_normal((n, 8), np.float32) for n in (row_count, _CHECKED_ROWS))
        y = evaluate_target_function(x) + 0.1 * rng.standard_normal(row_count, np.float32)
        return cls(x, y, x_test, alpha=1.0, gamma=0.1)

    def compute_solver_error(self, predictions: np.ndarray) -> float:
        """Return the maximum difference from a float64 direct solve, over its largest value."""
        system = rbf_kernel(self.x, self.x.copy(), gamma=self.gamma)
        system[np.diag_indices_from(system)] += self.alpha
        coefficients = np.linalg.solve(system, self.y)
        expected = rbf_kernel(self.x_test, self.x, gamma=self.gamma) @ coefficients
        return float(abs(predictions - expected).max() / abs(expected).max())

    def compute_test_error(self, predictions: np.ndarray) -> float:
        """Return the root mean squared error against the noise-free synthetic targets."""
        errors = np.asarray(predictions) - evaluate_target_function(self.x_test)
        return float(np.sqrt((errors**2).mean()))


def evaluate_target_function(x: np.ndarray) -> np.ndarray:
    """Return the noise-free synthetic targets."""
    return np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2


def prepare_ridge(workload: RidgeWorkload, module: str, **parameters: object) -> TimedCall:
    """Return a call that fits `module.KernelRidge` and predicts the test points."""
    model = importlib.import_module(module).KernelRidge(
        workload.alpha, kernel="rbf", gamma=workload.gamma, **parameters
    )
    return lambda: model.fit(workload.x, workload.y).predict(workload.x_test)


def prepare_gpytorch_ridge(workload: RidgeWorkload) -> TimedCall:
    """Return the ridge fit and prediction with GPyTorch's matrix-free preconditioned CG."""
    import gpytorch
    import torch
    from linear_operator.utils import linear_cg

    alpha, kernel = workload.alpha, gpytorch.kernels.RBFKernel().cuda()
    kernel.lengthscale = (2 * workload.gamma) ** -0.5

    @torch.no_grad()
    def fit_and_predict() -> np.ndarray:
        arrays = workload.x, workload.y, workload.x_test
        x, y, x_test = (torch.as_tensor(array).cuda() for array in arrays)

        def compute_product(rows: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            return torch.cat([kernel(chunk, x).to_dense() @ v for chunk in rows.split(8192)])

        # GPyTorch's default preconditioner stores the matrix, so use a Nystroem preconditioner.
        landmarks = x[:_PRECONDITIONER_RANK]
        eigenvalues, vectors = torch.linalg.eigh(kernel(landmarks).to_dense().double())
        whitening = (vectors / eigenvalues.abs().sqrt())[:, eigenvalues > 1e-6 * eigenvalues[-1]]
        factor = kernel(x, landmarks).to_dense().double() @ whitening
        capacitance = factor.T @ factor + alpha * torch.eye(factor.shape[1], device="cuda")

        def apply_preconditioner(v: torch.Tensor) -> torch.Tensor:
            correction = factor @ torch.linalg.solve(capacitance, factor.T @ v.double())
            return (v - correction).float() / alpha

        coefficients = linear_cg(
            lambda v: compute_product(x, v) + alpha * v,
            y[:, None],
            tolerance=1e-4,
            max_iter=40,
            preconditioner=apply_preconditioner,
        )
        return compute_product(x_test, coefficients)[:, 0].cpu().numpy()

    return fit_and_predict


def _compute_rbf_product(x: np.ndarray, y: np.ndarray, v: np.ndarray, gamma: float) -> np.ndarray:
    blocks = np.array_split(np.arange(len(y)), math.ceil(len(y) / _BLOCK_ROWS))
    return sum(
        rbf_kernel(np.float64(x), np.float64(y[block]), gamma=gamma) @ v[block] for block in blocks
    )
