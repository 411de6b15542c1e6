"""Denoise scikit-learn's digits with kernel PCA, and compare with linear PCA."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import jaxkern as jk

NOISE = 0.3
DISPLAY_COUNT = 12


def draw_figure() -> Figure:
    """Fit on clean digits, and reconstruct noisy test digits from their components."""
    train, test = np.split(load_digits().data / 16, [1500])
    noisy = test + np.random.default_rng(0).normal(0, NOISE, test.shape)
    models = {
        "Linear PCA": PCA(20),
        "Kernel PCA": jk.KernelPCA(
            100, kernel="rbf", gamma=0.02, alpha=0.01, fit_inverse_transform=True
        ),
    }
    rows = {"Clean": test, "Noisy": noisy}
    for name, model in models.items():
        rows[name] = model.fit(train).inverse_transform(model.transform(noisy))

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    for axes, (name, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        title = f"{name}: mean squared error {((images - test) ** 2).mean():.4f}"
        montage = np.hstack(images[:DISPLAY_COUNT].reshape(-1, 8, 8))
        axes.imshow(montage, cmap="gray_r", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
        print(title)
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("denoising.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
