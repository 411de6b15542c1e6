"""Robust conic fits and Jacobian Gram matrices, in jaxkern and in other libraries."""

import functools
from collections.abc import Sequence
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from bench.cases import TimedCall
from bench.workloads import conics
from bench.workloads.conics import Trials

OUTLIER_FRACTIONS = 0, 0.1, 0.3, 0.5
_RANSAC_TRIALS = jk.solvers.trial_count(5)
# scikit-image receives a threshold from the true noise level, which jaxkern has to estimate.
_RANSAC_THRESHOLD = 2.576 * conics.ELLIPSE_NOISE
_CHECKED_ROWS = 8


def prepare_batched_fits(batches: Sequence[Trials], method: str, dtype: type) -> TimedCall:
    """Return a call that fits each batch under `vmap`, and returns the conics' coefficients."""
    fit_models = jax.jit(
        jax.vmap(
            lambda points, key: jk.models.fit_jacobian_kernel_pca(
                None, points, method=method, key=key
            )
        )
    )

    def fit_coefficients(trials: Trials) -> list[np.ndarray]:
        keys = jax.random.split(jax.random.key(0), len(trials.points))
        with jax.enable_x64(dtype is np.float64):
            models = jax.device_get(fit_models(dtype(trials.points), keys))
            leaves, treedef = jax.tree.flatten(models)
        return [treedef.unflatten(row).compute_polynomial()[0] for row in zip(*leaves, strict=True)]

    return lambda: [fit_coefficients(trials) for trials in batches]


def prepare_single_fit(batches: Sequence[Trials]) -> TimedCall:
    """Return a call that fits the estimator to the first point set."""
    model = jk.JacobianKernelPCA(random_state=0)
    return lambda: [[model.fit(batches[0].points[0]).coef_]]


def prepare_skimage_fits(
    batches: Sequence[Trials], fit_count: int, use_first_order_distance: bool
) -> TimedCall:
    """Return scikit-image's RANSAC on the first `fit_count` point sets, in one process per core."""
    import skimage  # noqa: F401  # A missing package must raise here, so that the case is skipped.
    from joblib import Parallel, delayed

    fit_conic = delayed(
        functools.partial(_fit_skimage, use_first_order_distance=use_first_order_distance)
    )
    return lambda: [Parallel(-1)(map(fit_conic, trials.points[:fit_count])) for trials in batches]


def compute_median_errors(
    batches: Sequence[Trials], coefficients: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the median geometric error of each batch."""
    pairs = zip(batches, coefficients, strict=True)
    return np.array([np.median(trials.compute_errors(rows)) for trials, rows in pairs])


def generate_point_sets(row_count: int, feature_count: int) -> np.ndarray:
    """Return standard normal x and y, stacked along the first axis."""
    return np.random.default_rng(0).standard_normal((2, row_count, feature_count), np.float32)


def prepare_jacobians(point_sets: np.ndarray, is_product: bool) -> TimedCall:
    """Return a call that computes the RBF Jacobian Gram matrix, or its product with a vector."""
    kernel, (x, y) = jk.kernels.RBF(), jnp.asarray(point_sets)
    v = y[:, 0]
    if is_product:
        return lambda: jk.JacobianOperator(kernel, x, y) @ v
    return lambda: jk.jacobian_gram(kernel, x, y)


def prepare_nested_jacobians(point_sets: np.ndarray, is_product: bool) -> TimedCall:
    """Return the computation of `prepare_jacobians` as a jitted, nested `vmap` of `grad`."""
    compute_gradient = jax.grad(lambda a, b: jnp.exp(-((a - b) ** 2).mean()))

    @jax.jit
    def compute_jacobians(x: jax.Array, y: jax.Array) -> jax.Array:
        jacobians = jax.vmap(jax.vmap(compute_gradient, (None, 0)), (0, None))(x, y)
        return jnp.einsum("ijd,j->id", jacobians, y[:, 0]) if is_product else jacobians

    return functools.partial(compute_jacobians, *jnp.asarray(point_sets))


def compute_jacobian_error(point_sets: np.ndarray, actual: jax.Array) -> float:
    """Return the maximum error in the first rows, relative to their largest entry."""
    x, y = np.float64(point_sets)
    differences = x[:_CHECKED_ROWS, None] - y
    expected = -2 / x.shape[1] * np.exp(-(differences**2).mean(2, keepdims=True)) * differences
    expected = expected if actual.ndim == 3 else y[:, 0] @ expected
    return float(abs(actual[:_CHECKED_ROWS] - expected).max() / abs(expected).max())


def _fit_skimage(points: np.ndarray, use_first_order_distance: bool) -> np.ndarray:
    from skimage.measure import EllipseModel, ransac

    class FirstOrderEllipse(EllipseModel):
        """An ellipse with vectorized first-order (Sampson) distances as residuals."""

        def residuals(self, data: np.ndarray) -> np.ndarray:
            z = ((data - self.center) @ [1, 1j]) * np.exp(-1j * self.theta)
            (a, b), u, v = self.axis_lengths, z.real, z.imag
            return abs((u / a) ** 2 + (v / b) ** 2 - 1) / (2 * np.hypot(u / a**2, v / b**2))

    model_class = FirstOrderEllipse if use_first_order_distance else EllipseModel
    eig, options = np.linalg.eig, {"max_trials": _RANSAC_TRIALS, "rng": 0}
    # scikit-image 0.26 expects real eigenvectors in a real dtype, which recent NumPy does not give.
    with mock.patch("numpy.linalg.eig", lambda matrix: tuple(map(np.real_if_close, eig(matrix)))):
        model, _ = ransac(points, model_class, 5, _RANSAC_THRESHOLD, **options)
    cosine, sine = np.cos(model.theta), np.sin(model.theta)
    axes = np.array([[cosine, sine], [-sine, cosine]]) / model.axis_lengths[:, None]
    form, center = axes.T @ axes, model.center
    return np.r_[center @ form @ center - 1, -2 * form @ center, form[0] * [1, 2], form[1, 1]]
