"""Invariance cases of the robust fits and solvers."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxkern as jk
from tests.invariance.harness import Case

NO_TARGETS = dict.fromkeys(["extreme_target", "weight_factor"], "It takes no targets or weights.")
NO_NAMES = {"reordered_columns": "It takes arrays, without column names."}
ISOTROPIC = {"wide_column": "Distances weight all columns equally."}


def fit_plane(fit, data):
    """Fits 15 outliers and 45 points near a plane, in the container and dtype of `data.x`."""
    points = data.x.copy()
    values = np.asarray(data.x)
    noise = np.sign(values[15:, 2] - data.offset) * data.unit / 64
    getattr(points, "iloc", points)[15:, 2] = (values[15:, 1] + noise).astype(values.dtype)
    return fit(points), points


def evaluate_plane(fitted, data):
    model, points = fitted
    if np.all(data.x == 1):
        points[...] = 1
    scale = model.scale_ if hasattr(model, "scale_") else model.scale
    return np.asarray(model.distance(data.x_test), float) / data.unit, float(scale) / data.unit


def fit_robust_ridge(data):
    kernel = jk.kernels.RBF(0.5 / np.float64(data.unit * data.column_units * np.ones(3)) ** 2)
    return jk.models.fit_robust_ridge(
        kernel, data.x, data.targets, data.weight_unit, sample_weight=data.weights
    )


def predict_with_moderate_outlier(data):
    """Huber's loss has a constant slope, so the magnitude of a distant outlier has no effect."""
    moderate = data._replace(targets=np.r_[np.float32(100), data.targets[1:]])
    return fit_robust_ridge(moderate).predict(data.x_test)


def compute_residuals(x, location):
    return x - location


def compute_weighted_mean(x, weights, _previous):
    return jnp.where(weights[:, None] > 0, weights[:, None] * x, 0).sum(0) / weights.sum()


def get_first_row(sample):
    return sample[0] * 1.0


def run_irls(data):
    start = np.full(3, data.offset, np.float64)
    result = jk.solvers.irls(
        compute_weighted_mean, compute_residuals, data.x, start, sample_weight=data.weights
    )
    return result.weights, result.scale / data.unit


def run_ransac(data):
    result = jk.solvers.ransac(
        get_first_row, compute_residuals, data.x, 1, gate=0.6, sample_weight=data.weights
    )
    return result.inliers, result.scale / data.unit


def create_loss_case(loss, reference):
    """Returns a case in which the reference gives the loss of the changed values."""

    def compute_ratios(data):
        expected = reference(np.array(data.x, np.float64))
        # The constant distinguishes 0 / 0 from the NaN of a masked value.
        return np.nan_to_num((np.float64(loss(data.x)) + 1e-30) / (expected + 1e-30), nan=-1)

    return Case(compute_ratios, exempt=NO_TARGETS | NO_NAMES)


def compute_log_cosh(z):
    small = np.log1p(2 * np.sinh(np.minimum(abs(z), 2) / 2) ** 2)
    return np.where(abs(z) < 1, small, np.logaddexp(z, -z) - np.log(2))


def create_scale_case(estimate, factor, power):
    def compute_reference(data):
        values = abs(np.float64(data.x)).ravel()
        weights = data.weights.repeat(3)
        median = np.quantile(values, 0.5, weights=weights, method="inverted_cdf")
        return (median * factor / data.unit) ** power

    return Case(
        lambda data: estimate(data.x, sample_weight=data.weights.repeat(3)) / data.unit**power,
        exempt={"extreme_target": "It takes no targets."} | NO_NAMES,
        references=dict.fromkeys(["offset", "wide_column"], compute_reference),
    )


LOCATION = {"extreme_target": "It takes no targets."} | NO_NAMES | ISOTROPIC

CASES = {
    "JacobianKernelPCA": Case(
        lambda data: fit_plane(jk.JacobianKernelPCA("linear", random_state=0).fit, data),
        evaluate_plane,
        NO_TARGETS | ISOTROPIC,
        tolerance=2e-3,
    ),
    "models.fit_jacobian_kernel_pca": Case(
        partial(fit_plane, partial(jk.models.fit_jacobian_kernel_pca, jk.kernels.Linear())),
        evaluate_plane,
        NO_TARGETS | ISOTROPIC,
        tolerance=2e-3,
    ),
    "models.fit_robust_ridge": Case(
        fit_robust_ridge,
        lambda model, data: model.predict(data.x_test),
        references={"extreme_target": predict_with_moderate_outlier},
        tolerance=5e-3,
    ),
    "solvers.irls": Case(run_irls, exempt=LOCATION, tolerance=1e-3),
    "solvers.ransac": Case(run_ransac, exempt=LOCATION),
    "solvers.huber": create_loss_case(jk.solvers.huber, lambda z: special.huber(1.345, z)),
    "solvers.log_cosh": create_loss_case(jk.solvers.log_cosh, compute_log_cosh),
    "solvers.smoothed_absolute": create_loss_case(
        jk.solvers.smoothed_absolute, lambda z: np.sqrt(z * z + 1e-3)
    ),
    "solvers.mad_scale": create_scale_case(jk.solvers.mad_scale, 1 / stats.norm.ppf(0.75), 1),
    "solvers.chi_square_scale": create_scale_case(
        jk.solvers.chi_square_scale, 1 / stats.chi2.median(1), 0.5
    ),
}
EXCLUDED = {"solvers.trial_count": "It takes a sample size and two probabilities, but no data."}
