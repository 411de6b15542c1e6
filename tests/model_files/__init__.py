"""Reference files: one small model of each type, with an input and its output when it was saved.

Every later release must open these files, so none is ever changed. For a new type, add it to
`create_recipes` and run `python -m tests.model_files`, which writes only the missing files.
The files in `pickles/` were written by jaxkern 0.4.0, from `create_pickle_recipes` and from the
model files. `version_2/` has the smaller models, converted to format version 2.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage, sparse
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from jaxkern import kernels, models, solvers, vision
from tests.model_files import user_defined

REFERENCE_DIRECTORY = Path(__file__).parent
_OUTPUT_METHODS = "decision_function", "predict_proba", "transform", "predict", "distance"


def compute_output(model, x):
    """Return the most informative numerical output of `model` for `x`."""
    if isinstance(model, list):
        return np.concatenate([compute_output(item, x).ravel() for item in model])
    if isinstance(model, tuple):
        return compute_output(model.kernel, x) * model.alpha + model.losses[-1]
    if isinstance(model, kernels.Kernel):
        return np.asarray(jk.gram(model, x))
    if isinstance(model, vision.KeypointRecognizer):
        return model.locate(x).homography
    return np.asarray(
        next(getattr(model, name) for name in _OUTPUT_METHODS if hasattr(model, name))(x)
    )


def create_recipes():
    """Return a function that creates the model, and an input, for each file name."""
    rng = np.random.default_rng(0)
    x = rng.random((24, 2))
    x32, y, names = np.float32(x), np.sin(5 * x[:, 0]), np.array(["ash", "elm", "yew"] * 8)
    labels, rbf, parity = np.arange(24) % 3, kernels.RBF(2.0), np.arange(24) % 2
    circle = np.c_[np.cos(9 * y), np.sin(9 * y)] + x / 100
    images = rng.integers(0, 256, (24, 8, 8), np.uint8)
    image = np.uint8(255 * (ndimage.gaussian_filter(rng.normal(size=(96, 96)), 2) > 0))
    forest_options = {"n_estimators": 2, "random_state": np.random.RandomState(0)}
    tabular_estimators = {
        jk.SVC(kernel=rbf): names.astype(object),
        jk.NuSVC(nu=0.2, class_weight={"ash": 1.1}): names,
        jk.SVR(): y,
        jk.NuSVR(): y,
        jk.OneClassSVM(): None,
        jk.SVMSearchCV(jk.SVC(), {"C": [1, 9]}, cv=KFold(2)): names,
        jk.KernelRidge(kernel="rbf"): y,
        jk.KernelPCA(2, kernel="rbf", fit_inverse_transform=True): None,
        jk.Nystroem(n_components=4): None,
        jk.EmpiricalKernelMap(): None,
        jk.RandomFourierFeatures(n_components=4): None,
        jk.KernelDiscriminant(): names,
        jk.TargetClassDiscriminant(): parity,
        jk.RandomForestClassifier(**forest_options): names,
        jk.RandomForestRegressor(**forest_options): y,
        jk.ExtraTreesRegressor(**forest_options): x,
        jk.RandomFernsClassifier(2, depth=3): names,
        make_pipeline(StandardScaler(), jk.SVC()): names,
    }
    image_estimators = {
        jk.ExtraTreesClassifier(patch_tests="all", n_tests=9, **forest_options): names,
        vision.EdgeDetector(): None,
        vision.PartDetector(n_trees=1): parity,
        vision.TextonForest(n_trees=1, n_context_trees=1, n_pixels=50): 1 + images // 128,
        vision.ForestCodebook(4, n_trees=1, cell=2): names,
    }
    pure_fits = {
        "svm": (models.fit_svc, labels),
        "ridge": (models.fit_kernel_ridge, y),
        "robust_ridge": (models.fit_robust_ridge, y),
        "pca": (models.fit_kernel_pca, 2),
        "discriminant": (models.fit_kernel_discriminant, labels),
        "target_class": (models.fit_target_class_discriminant, parity > 0),
        "kernel_map": (models.fit_nystroem, 4),
        "fourier_map": (models.fit_random_fourier_features, 4),
    }
    combined_kernel = (
        (rbf.rescaled([1, 2]) + 2 * kernels.Matern(1.5)) * kernels.Periodic() ** 2
        + (kernels.RationalQuadratic() + kernels.Laplacian() + kernels.Cosine() + 1).on(jnp.ravel)
        + kernels.Linear() * kernels.Polynomial() * kernels.Sigmoid()
        + kernels.Chi2() * kernels.Intersection()
    )
    forest = functools.partial(jk.trees.fit_forest_classifier, x32, names, n_estimators=2)
    losses = solvers.huber, solvers.log_cosh, solvers.smoothed_absolute
    recognizer = vision.KeypointRecognizer(n_keypoints=80, n_views=60, n_trees=4, random_state=0)
    estimator_fits = {
        type(model).__name__: (functools.partial(model.fit, data, targets), data)
        for group, data in [(tabular_estimators, x), (image_estimators, images)]
        for model, targets in group.items()
    }
    return estimator_fits | {
        **{
            name: (functools.partial(fit, rbf, x32, argument), x32)
            for name, (fit, argument) in pure_fits.items()
        },
        "JacobianKernelPCA": (lambda: jk.JacobianKernelPCA().fit(circle), x),
        "KeypointRecognizer": (lambda: recognizer.fit(image), image),
        "implicit": (lambda: models.fit_jacobian_kernel_pca(rbf, circle, method="taubin"), x32),
        "sparse_svc": (lambda: jk.SVC().fit(sparse.csr_array(x32), parity), x32),
        "chamfer_svc": (
            lambda: jk.SVC(kernel=vision.Chamfer()).fit(images > 200, parity),
            images > 180,
        ),
        "forest": (forest, x32),
        "ferns": (lambda: jk.trees.fit_ferns(x32, names, 2, 3), x32),
        "forest_kernel": (lambda: jk.trees.LeafAgreement(forest()), x32),
        "kernels": (lambda: combined_kernel, x32),
        "learned_kernel": (lambda: models.learn_kernel(rbf, x32, y, steps=2), x32),
        "robust_losses": (
            lambda: [jk.KernelRidge(kernel="rbf", loss=loss).fit(x, y) for loss in losses],
            x,
        ),
    }


def create_pickle_recipes():
    """Return a function that creates each model with user-defined code, and the common input."""
    x = np.random.default_rng(0).random((12, 2), np.float32)
    labels = np.arange(12) % 3
    params = {"weights": jnp.asarray(x[:3])}
    custom = kernels.Custom(user_defined.compute_cauchy, positive_definite=True)
    subclassed = user_defined.WeightedKernel(jnp.asarray(x[0]), 2 * kernels.RBF(3.0))
    mapped = kernels.RBF().on(jax.tree_util.Partial(user_defined.apply_layer, params))
    return {
        "custom_svc": lambda: jk.SVC(kernel=custom).fit(x, labels),
        "custom_ridge": lambda: models.fit_kernel_ridge(custom + mapped, x, x[:, 0]),
        "subclassed_kernel": lambda: jk.KernelPCA(2, kernel=subclassed).fit(x),
        "subclassed_estimator": lambda: user_defined.SubclassedSVC().fit(x, labels),
        "callable_kernel": lambda: jk.SVC(kernel=user_defined.compute_linear_gram).fit(x, labels),
        "neural_tangent": lambda: kernels.NeuralTangent(user_defined.apply_layer, params),
    }, x
