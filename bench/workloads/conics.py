"""Point sets on conics with noise and outliers, and the geometric error of a fitted conic."""

from typing import NamedTuple

import numpy as np

POINT_COUNT = 200
ELLIPSE_NOISE = 2.0
_CURVE_POINT_COUNT = 101
_DIRECTION_COUNT = 180


class Trials(NamedTuple):
    """Independent point sets that are sampled from one curve."""

    points: np.ndarray
    """Shape (n_trials, n_points, 2)."""
    curve: np.ndarray
    """Noise-free points of the curve."""

    def compute_errors(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the mean distance from `curve` to the fitted conic of each trial.

        Each row of `coefficients` multiplies 1, x, y, x^2, xy and y^2.
        """
        conics = np.float64(coefficients)
        return np.array([compute_distances(conic, self.curve).mean() for conic in conics])


def generate_parabolas(
    trial_count: int, outlier_fraction: float, point_count: int = POINT_COUNT, seed: int = 0
) -> Trials:
    """Return samples of y = x^2 on [-3, 3], with Laplace noise."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, (trial_count, point_count))
    points = np.stack([x, x**2], -1) + rng.laplace(0, 0.1, (trial_count, point_count, 2))
    grid = np.linspace(-3, 3, _CURVE_POINT_COUNT)
    curve = np.c_[grid, grid**2]
    return Trials(_add_outliers(points, outlier_fraction, [-4, -1], [4, 10], rng), curve)


def generate_half_ellipses(
    trial_count: int, outlier_fraction: float, point_count: int = POINT_COUNT, seed: int = 0
) -> Trials:
    """Return samples of half an ellipse far from the origin, with Gaussian noise."""
    rng = np.random.default_rng(seed)
    points = _evaluate_ellipse(rng.uniform(0, np.pi, (trial_count, point_count)))
    points += rng.normal(0, ELLIPSE_NOISE, points.shape)
    curve = _evaluate_ellipse(np.linspace(0, np.pi, _CURVE_POINT_COUNT))
    return Trials(_add_outliers(points, outlier_fraction, [850, 650], [1150, 950], rng), curve)


def compute_distances(coefficients: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the distance from each point to the conic, minimized over a grid of directions."""
    constant, cx, cy, xx, xy, yy = coefficients
    x, y = points.T[:, :, None]
    angles = np.arange(_DIRECTION_COUNT) * np.pi / _DIRECTION_COUNT
    u, v = np.cos(angles), np.sin(angles)
    # The conic equals a t^2 + b t + c on the line (x, y) + t (u, v).
    a = xx * u * u + xy * u * v + yy * v * v
    b = (cx + 2 * xx * x + xy * y) * u + (cy + xy * x + 2 * yy * y) * v
    c = constant + cx * x + cy * y + xx * x * x + xy * x * y + yy * y * y
    with np.errstate(invalid="ignore", divide="ignore"):
        smaller_roots = abs(2 * c) / (abs(b) + np.sqrt(b * b - 4 * a * c))
    return np.nan_to_num(smaller_roots, nan=np.inf).min(1)


def _evaluate_ellipse(angles: np.ndarray) -> np.ndarray:
    z = (120 * np.cos(angles) + 60j * np.sin(angles)) * np.exp(0.5j) + (1000 + 800j)
    return np.stack([z.real, z.imag], -1)


def _add_outliers(
    points: np.ndarray, fraction: float, low: list[int], high: list[int], rng: np.random.Generator
) -> np.ndarray:
    """Replace `fraction` of each point set by uniform samples, and shuffle it."""
    outlier_count = round(fraction * points.shape[1])
    points[:, :outlier_count] = rng.uniform(low, high, (len(points), outlier_count, 2))
    # The complex view keeps the two coordinates of a point together.
    return rng.permuted(points.view(complex), axis=1).view(float)
