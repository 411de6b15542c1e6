"""Plot the decision boundaries, margins and support vectors of six support vector machines."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import make_blobs, make_moons

import jaxkern as jk


def draw_figure() -> Figure:
    """Fit each model, and draw it in one panel."""
    corners = np.array([[1.0, 1], [-1, -1], [1, -1], [-1, 1]]), np.array([0, 0, 1, 1])
    points = np.random.default_rng(0).standard_normal((200, 2))
    moons = make_moons(200, noise=0.2, random_state=0)
    panels = {
        "Linear, hard margin": (
            jk.SVC(kernel="linear", C=np.inf),
            make_blobs(60, centers=[[0, 0], [5, 4]], random_state=0),
        ),
        "XOR, quadratic": (jk.SVC(kernel="poly", degree=2, coef0=1, C=np.inf), corners),
        "XOR, RBF": (jk.SVC(C=10), (points, points.prod(1) < 0)),
        "NuSVC, Matern": (jk.NuSVC(nu=0.2, kernel=jk.kernels.Matern(0.7)), moons),
        "Four classes": (jk.SVC(), make_blobs(200, centers=4, random_state=0)),
        "One class": (jk.OneClassSVM(nu=0.1, gamma=2), (moons[0], None)),
    }
    figure = Figure(figsize=(13, 8), layout="constrained")
    for axes, title in zip(figure.subplots(2, 3).flat, panels, strict=True):
        model, (x, y) = panels[title]
        jk.plot.decision_boundary(model.fit(x, y), x, y, axes=axes)
        axes.set_title(f"{title}: {len(model.support_)} support vectors")
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("boundaries.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
