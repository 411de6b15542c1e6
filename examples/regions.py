"""Plot the decision regions of forests and ferns on three spirals, for several ensemble sizes."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import jaxkern as jk

ESTIMATOR_COUNTS = 1, 5, 100


def generate_spirals(point_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy points, and the index of the spiral that each belongs to."""
    labels, radii = np.arange(point_count) % 3, rng.uniform(0.1, 1, point_count)
    angles = 5 * radii + 2 * np.pi * labels / 3 + rng.normal(0, 0.4, point_count)
    return np.float32(radii[:, None] * np.c_[np.cos(angles), np.sin(angles)]), labels


def draw_figure() -> Figure:
    """Draw one row of panels for each model class."""
    rng = np.random.default_rng(0)
    train, test = generate_spirals(450, rng), generate_spirals(3000, rng)
    model_classes = jk.RandomForestClassifier, jk.ExtraTreesClassifier, jk.RandomFernsClassifier
    figure = Figure(figsize=(11, 11), layout="constrained")
    panels = figure.subplots(len(model_classes), len(ESTIMATOR_COUNTS))
    for row, model_class in zip(panels, model_classes, strict=True):
        for axes, count in zip(row, ESTIMATOR_COUNTS, strict=True):
            model = model_class(count, random_state=0).fit(*train)
            title = f"{model_class.__name__}({count}): accuracy {model.score(*test):.3f}"
            jk.plot.decision_boundary(model, *train, axes=axes)
            axes.set(title=title.replace("Classifier", ""), xticks=[], yticks=[])
            print(title)
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("regions.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
