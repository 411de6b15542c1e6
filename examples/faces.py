"""Classify the CBCL faces with an SVM and two kernel discriminants, and plot their ROC curves.

Reads cbcl_faces.npz from the directory JAXKERN_DATA. docs/benchmarks.md lists the source.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import rankdata
from sklearn.metrics import RocCurveDisplay
from sklearn.model_selection import GridSearchCV, StratifiedKFold

import jaxkern as jk


def get_data_path() -> Path:
    """Return the path of the data set, or exit if it does not exist."""
    path = Path(os.environ.get("JAXKERN_DATA", "data"), "cbcl_faces.npz")
    if not path.exists():
        sys.exit(f"{path} does not exist. Set JAXKERN_DATA to the directory that contains it.")
    return path


def equalize_histograms(images: np.ndarray) -> np.ndarray:
    """Return the flattened images, with each pixel replaced by its rank within its image."""
    x = images.reshape(len(images), -1)
    return np.float32(rankdata(x, "max", axis=1) / x.shape[1])


def draw_figure() -> Figure:
    """Select each model's regularization on the training set, and draw its test ROC curve."""
    with np.load(get_data_path()) as data:
        x_train, y_train = equalize_histograms(data["x_train"]), data["y_train"]
        x_test, y_test = equalize_histograms(data["x_test"]), data["y_test"]
    # Consecutive images are near-duplicates. Unshuffled folds keep them in the same fold.
    options = {"scoring": "roc_auc", "cv": StratifiedKFold(3)}
    searches = {"SVC": jk.SVMSearchCV(jk.SVC(), {"C": [1, 10, 100]}, **options)}
    for model_class in (jk.KernelDiscriminant, jk.TargetClassDiscriminant):
        model = model_class(n_landmarks=2000, random_state=0)
        searches[model_class.__name__] = GridSearchCV(
            model, {"alpha": [1e-3, 1e-4, 1e-5]}, **options
        )

    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.subplots()
    for name, search in searches.items():
        scores = search.fit(x_train, y_train).decision_function(x_test)
        curve = RocCurveDisplay.from_predictions(y_test, scores, name=name, ax=axes)
        print(f"{name} with {search.best_params_}: ROC AUC {curve.roc_auc:.3f}")
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("faces.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
