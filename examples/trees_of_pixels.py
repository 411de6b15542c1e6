"""Classify scikit-learn's digits with trees that compare pairs of pixels (Amit and Geman)."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxkern as jk

TRAIN_COUNT = 1200
DISPLAY_COUNT = 10


def draw_figure() -> Figure:
    """Draw test digits with their predictions, and the most important pixel comparisons."""
    digits = load_digits()
    x_train, x_test = np.split(digits.images, [TRAIN_COUNT])
    y_train, y_test = np.split(digits.target, [TRAIN_COUNT])
    model = jk.RandomForestClassifier(patch_tests="comparison", random_state=0)
    model.fit(x_train, y_train)
    print(f"Test accuracy {model.score(x_test, y_test):.3f}")

    figure = Figure(figsize=(11, 3), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[4, 1])
    left.imshow(np.hstack(x_test[:DISPLAY_COUNT]), cmap="gray_r")
    left.set_xticks(8 * np.arange(DISPLAY_COUNT) + 3.5, model.predict(x_test[:DISPLAY_COUNT]))
    left.set(title="Predictions", yticks=[])
    best_tests = np.argsort(model.feature_importances_)[-DISPLAY_COUNT:]
    pixel_indices = model.forest_.reader.indices[:, best_tests]
    rows, columns = np.unravel_index(pixel_indices, x_train.shape[1:])
    right.imshow(x_train.mean(0), cmap="gray_r")
    right.plot(columns, rows, "o-")
    right.set(title="Most important pairs", xticks=[], yticks=[])
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("trees_of_pixels.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
