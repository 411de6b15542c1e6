"""Face classification on the CBCL data set. Hyperparameters are selected on the training set."""

import numpy as np
import scipy.stats
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV, StratifiedKFold

import jaxkern as jk
from bench import datasets

MODELS = ["SVC", "KernelDiscriminant", "TargetClassDiscriminant"]
_LANDMARK_COUNT = 2000


def load_faces(step: int = 1) -> datasets.Split:
    """Return every `step`-th image, after histogram equalization."""
    x, y, x_test, y_test = (array[::step] for array in datasets.load_split("cbcl_faces"))
    return datasets.Split(_equalize_histograms(x), y, _equalize_histograms(x_test), y_test)


def search_model(name: str, data: datasets.Split) -> BaseEstimator:
    """Return a fitted search over the regularization of `name`, by 3-fold ROC AUC."""
    # Consecutive images are near-duplicates. Unshuffled folds keep them in the same fold.
    options = {"scoring": "roc_auc", "cv": StratifiedKFold(3)}
    if name == "SVC":
        search = jk.SVMSearchCV(jk.SVC(), {"C": [1, 10, 100]}, **options)
    else:
        model = getattr(jk, name)(n_landmarks=_LANDMARK_COUNT, random_state=0)
        search = GridSearchCV(model, {"alpha": [1e-3, 1e-4, 1e-5]}, **options)
    return search.fit(data.x, data.y)


def _equalize_histograms(x: np.ndarray) -> np.ndarray:
    return np.float32(scipy.stats.rankdata(x, "max", axis=1) / x.shape[1])
