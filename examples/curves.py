"""Fit a parabola with 30% outliers by every method of Jacobian kernel PCA (Fujiki and Akaho)."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import jaxkern as jk

METHODS = "kpca euclideanization taubin jacobian exact m mj lav rs+kpca rs rs+m rs+mj rs+lav rs*"
POINT_COUNT, OUTLIER_COUNT = 200, 60


def generate_points() -> np.ndarray:
    """Return samples of y = x^2 with Laplace noise, of which some are uniform outliers."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, POINT_COUNT)
    points = np.c_[x, x**2] + rng.laplace(0, 0.1, (POINT_COUNT, 2))
    points[:OUTLIER_COUNT] = rng.uniform([-4, -1], [4, 10], (OUTLIER_COUNT, 2))
    return rng.permutation(points)


def draw_figure(methods: Sequence[str] = tuple(METHODS.split())) -> Figure:
    """Draw each fitted curve. The error is the mean distance from the true curve to the fit."""
    points, grid = generate_points(), np.linspace(-3, 3, 101)
    true_curve = np.c_[grid, grid**2]
    figure = Figure(figsize=(14, 6), layout="constrained")
    panels = figure.subplots(2, math.ceil(len(methods) / 2)).flat
    for axes, method in zip(panels, methods, strict=False):
        model = jk.JacobianKernelPCA(method=method, max_iter=300, random_state=0).fit(points)
        error = np.linalg.norm(model.project(true_curve) - true_curve, axis=1).mean()
        title = f"{method}: error {error:.3f}"
        jk.plot.implicit_curve(model, points, axes=axes)
        axes.plot(*true_curve.T, "k:", linewidth=1)
        axes.set(title=title, xticks=[], yticks=[])
        print(title)
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("curves.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
