"""The fit of an implicit surface: validation on the host, and then compiled stages."""

import dataclasses
import math
import typing
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxkern.kernels import Kernel, Polynomial
from jaxkern.models.implicit_surface import bases, fit_methods
from jaxkern.models.implicit_surface.algebraic import Taubin
from jaxkern.models.implicit_surface.covariances import (
    compute_covariance_roots,
    validate_covariances,
)
from jaxkern.models.implicit_surface.distances import combine_features, sum_first_axis
from jaxkern.models.implicit_surface.model import ImplicitModel, ZeroSet
from jaxkern.models.implicit_surface.normalization import Normalization, validate_point_matrix
from jaxkern.models.implicit_surface.point_features import PointFeatures, get_values
from jaxkern.pairwise import Points, compute_kernel_hash, validate_kernel
from jaxkern.solvers import trial_count
from jaxkern.solvers.losses import Loss, get_loss_function
from jaxkern.solvers.ransac_solver import MAX_TRIALS, compute_confidence, subsample_stratified
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.column_names import get_column_names
from jaxkern.support.compilation import jit
from jaxkern.support.compilation.stages import StageRunner, run_stages
from jaxkern.support.compiler_options import LIGHTLY_OPTIMIZED, UNOPTIMIZED
from jaxkern.support.custom_derivatives import reject_derivatives
from jaxkern.support.float64_fallback import add_float64_fallback, check_resolved
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import Array, ArrayLike
from jaxkern.support.validation import (
    as_key,
    check_choice,
    validate_non_negative_scalar,
    validate_positive_integer,
    validate_sample_vector,
    validate_tolerance,
)

_MAX_FEATURES = 1000
# A larger minimal sample almost always contains an outlier, and its cost is cubic in its size.
_MAX_SAMPLE_SIZE = 64
_LANDMARK_ALPHA = 2e-3
_ANCHOR_COUNT = 32
_SENTINEL_PROBE_COUNT = 24
_MIN_SENTINEL_FRACTION = 0.1
_MIN_PIXEL_EXTENT = 8
# Landmarks and anchors are selected from a subsample of this size.
_SUBSAMPLE_SIZE = 4096
_MIN_CONDITION_LIMIT = 1e4


@convert_explicit_axes
@reject_derivatives
@add_float64_fallback("x")
def fit_jacobian_kernel_pca(
    kernel: Kernel | None,
    x: ArrayLike,
    *,
    method: str = "rs*",
    start: fit_methods.Start | None = None,
    loss: Loss = "log_cosh",
    covariances: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    codimension: int = 1,
    equations: int | None = None,
    landmarks: int = 64,
    alpha: ArrayLike | None = None,
    normalize: bool = True,
    confidence: float = 0.999,
    outlier_share: float = 0.5,
    max_trials: int = 5000,
    gate: float = 0.99,
    tol: float | None = None,
    max_iter: int = 100,
    key: int | jax.Array = 0,
) -> ImplicitModel:
    """Fit the implicit curve or surface f(x) = 0 that is nearest the points, ignoring outliers.

    The default method minimizes the squared first-order distances `f(x)^2 / |grad f(x)|^2`,
    weighted by inlier probabilities. It works under `jit` and `vmap`, but not `grad`.

    Parameters
    ----------
    kernel : Kernel or None
        A differentiable kernel, applied to the normalized points. None means `(x . y + 1)^2`.
    x : array of shape (n_samples, n_dimensions)
        The points.
    method : str, default="rs*"
        `"rs*"`, or a refit: "kpca", "euclideanization", "taubin", "jacobian", "exact", "m", "mj" or
        "lav". With the prefix "rs+", RANSAC first removes the outliers. "rs" is "rs+jacobian".
    start : {"kpca", "euclideanization", "taubin"}, optional
        The initial fit of an iterative refit. The default is "kpca" for "m", and else "taubin".
    loss : str or callable, default="log_cosh"
        The loss of the refits "m" and "mj", as in `jaxkern.solvers.irls`.
    covariances : array of shape ([n_samples,] n_dimensions, n_dimensions), optional
        The noise covariance of each point or of all. A common factor does not change the fit.
    mask : array of shape (n_samples,), optional
        Nonzero for the points to use, so that sets of different sizes can share a batch.
    codimension : int, default=1
        `n_dimensions` minus the dimension of the fitted set: 2 for a curve in space.
    equations : int, optional
        The number of equations if `codimension > 1`. By default it is selected from the largest
        gap in their errors.
    landmarks : int, default=64
        For a non-polynomial kernel, the number of points that span its features.
    alpha : float, optional
        The penalty on the coefficients. The default is 0 for a polynomial kernel, and else 2e-3.
    normalize : bool, default=True
        Whether to center the points and scale them to unit variance first.
    confidence : float, default=0.999
        The requested probability that at least one minimal sample has no outlier.
    outlier_share : float, default=0.5
        The assumed maximum fraction of outliers.
    max_trials : int, default=5000
        The maximum number of minimal samples. If `confidence` requires more, an M-estimate is
        compared with the best sample.
    gate : float, default=0.99
        The fraction of normally distributed noise that counts as inlying.
    tol : float, optional
        The change in the distances, relative to their scale, at which an iteration stops. The
        default is 3e-3 for `"rs*"`, and otherwise 1e-3 in float32 and 1e-5 in float64.
    max_iter : int, default=100
        The maximum number of iterations of the refit.
    key : int or JAX key, default=0
        The source of randomness.

    Returns
    -------
    ImplicitModel
        The fitted set, a pytree. Check `is_determined` and `record.converged`.

    Raises
    ------
    ValueError
        If there are too few points or more than 1000 features, or if `method` does not support the
        kernel, `alpha` or `codimension`.
    """
    # JAX caches a NumPy leaf's dtype by identity, so calls must not share a default kernel.
    kernel = Polynomial(degree=2, gamma=1.0) if kernel is None else kernel
    points = validate_point_matrix(x)
    (point_count, dimensions), dtype = points.values.shape, points.values.dtype
    modules = validate_kernel(kernel)
    kernel.check_shape(points.get_point_shape())
    weights: Array = np.ones(point_count, dtype)
    if mask is not None:
        weights = (validate_sample_vector(mask, "mask", point_count) != 0).astype(dtype)
    codimension = validate_positive_integer(codimension, "codimension", dimensions)
    degree = bases.get_polynomial_degree(kernel)
    if degree is None:
        feature_count = validate_positive_integer(landmarks, "landmarks") + 1
    else:
        feature_count = math.comb(dimensions + degree, degree)
    is_unpenalized = degree is not None and alpha is None
    min_points = feature_count - codimension if is_unpenalized else 2
    _check_problem_size(feature_count, min_points, weights)

    is_single_polynomial = is_unpenalized and codimension == 1
    refit, start, uses_search = _validate_method(method, start, is_single_polynomial)
    if equations is None and (codimension == 1 or degree == 1):
        equations = codimension
    if equations is not None:
        _check_equation_count(equations, codimension, feature_count)
    required_trials = trial_count(feature_count - 1, confidence, outlier_share)
    trials = min(required_trials, validate_positive_integer(max_trials, "max_trials", MAX_TRIALS))
    trials = trials if degree and feature_count - 1 <= min(_MAX_SAMPLE_SIZE, point_count) else 0
    alpha = (0 if degree else _LANDMARK_ALPHA) if alpha is None else alpha
    fit_method = fit_methods.FitMethod(
        taubin=Taubin(validate_non_negative_scalar(alpha, "alpha", dtype), codimension, equations),
        tol=validate_tolerance(tol, dtype, *((3e-3, 3e-3) if refit is None else (1e-3, 1e-5))),
        max_iter=validate_positive_integer(max_iter, "max_iter"),
        refit=refit,
        start=start,
        loss=get_loss_function(loss),
        is_single_polynomial=is_single_polynomial,
        trial_count=trials if uses_search else None,
        uses_m_estimator=trials < required_trials,
        confidence=float(confidence),
        inlier_quantile=float(gate),
        outlier_fraction=float(outlier_share),
    )
    jaxpr_hash = compute_kernel_hash(kernel, modules, points.get_point_shape())
    config = _FeatureConfig(degree, feature_count, bool(normalize), jaxpr_hash)
    covariances = validate_covariances(covariances, points.values.shape, dtype)
    with jax.default_matmul_precision("highest"):
        arguments = kernel, points, covariances, weights, fit_method, as_key(key), config
        model = run_stages(_fit_model, *arguments)
    check_resolved(model.is_determined)
    return dataclasses.replace(model, column_names=get_column_names(x))


def _validate_method(
    method: str, start: fit_methods.Start | None, is_single_polynomial: bool
) -> tuple[fit_methods.Refit | None, fit_methods.Start, bool]:
    """Return the refit (None for RS*), the start, and whether to search for inliers first."""
    name, refits = str(method).lower(), typing.get_args(fit_methods.Refit)
    refit_name = "jacobian" if name == "rs" else name.removeprefix("rs+")
    refit = next((candidate for candidate in refits if candidate == refit_name), None)
    if refit is None and name != "rs*":
        raise ValueError(
            f"method must be 'rs*', 'rs', or one of {refits} with an optional prefix 'rs+', "
            f"got {method!r}."
        )
    is_general = refit in (None, *fit_methods.GENERAL_REFITS) and start in (None, "taubin")
    if not is_single_polynomial and not is_general:
        raise ValueError(
            "With alpha, codimension > 1 or a non-polynomial kernel, start must be 'taubin' and "
            f"method must be 'rs*' or end in one of {fit_methods.GENERAL_REFITS}, got "
            f"{start=} and {method=}. The other methods would fit spurious branches."
        )
    start = start or ("kpca" if refit == "m" else "taubin")
    check_choice("start", start, fit_methods.Start)
    return refit, start, name.startswith("rs")


def _check_equation_count(equations: int, codimension: int, feature_count: int) -> None:
    max_equations = feature_count - 1 if codimension > 1 else 1
    if not codimension <= validate_positive_integer(equations, "equations") <= max_equations:
        raise ValueError(
            f"equations must be in [{codimension}, {max_equations}] for {codimension=}, "
            f"got {equations}."
        )


def _check_problem_size(feature_count: int, min_points: int, weights: Array) -> None:
    if feature_count > _MAX_FEATURES:
        raise ValueError(
            f"The fit supports at most {_MAX_FEATURES:,} features, got {feature_count:,}. Decrease "
            "degree, landmarks or the number of dimensions."
        )
    count = len(weights) if contains_tracer(weights) else np.count_nonzero(weights)
    if count < min_points:
        raise ValueError(f"x must have at least {min_points} points, got n_samples={count}.")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _FeatureConfig:
    degree: int | None
    """None for a non-polynomial kernel."""
    feature_count: int
    normalize: bool
    jaxpr_hash: str


class _Frame(NamedTuple):
    """The relation of the normalized problem to the input."""

    normalization: Normalization
    mean: jax.Array
    """The mean point, in normalized coordinates."""
    deviation: jax.Array
    """The common factor that was removed from the roots of the covariances."""


def _fit_model(
    run_stage: StageRunner,
    kernel: Kernel,
    x: Points,
    covariances: jax.Array | None,
    weights: jax.Array,
    method: fit_methods.FitMethod,
    key: jax.Array,
    config: _FeatureConfig,
) -> ImplicitModel:
    """Run the numerical stages on validated arguments."""
    data, frame = run_stage(_prepare_points, kernel, x, covariances, weights, key, config)
    result = method.fit_surface(run_stage, data, key)
    return run_stage(_build_model, method, data, frame, result, weights, key)


@jit(compiler_options=LIGHTLY_OPTIMIZED)
def _prepare_points(
    kernel: Kernel,
    x: Points,
    covariances: jax.Array | None,
    weights: jax.Array,
    key: jax.Array,
    config: _FeatureConfig,
) -> tuple[PointFeatures, _Frame]:
    weights = _mask_repeated_sentinels(jnp.hstack(x.components), weights)
    normalization, trimmed = Normalization.from_points(x, weights)
    rounding_error, mean = normalization.estimate_rounding_error(x), 0 * normalization.center
    if not config.normalize:
        rounding_error *= normalization.scale
        mean = normalization.denormalize_points(0)
        normalization = normalization.create_identity()
    z = normalization.normalize_points(x)
    roots, deviation = compute_covariance_roots(covariances, weights)
    if config.degree:
        basis: bases.Basis = bases.Monomials(kernel, z.shape[1], config.degree, z.dtype)
    else:
        indices, sampled = subsample_stratified(trimmed, _SUBSAMPLE_SIZE, key)
        basis = bases.LandmarkFeatures(
            kernel, z[indices], sampled, config.feature_count - 1, config.jaxpr_hash
        )
    step = _estimate_quantization_step(x, normalization, trimmed)
    data = PointFeatures.from_points(basis, z, roots, weights, trimmed, rounding_error, step)
    return data, _Frame(normalization, mean, jnp.asarray(deviation))


@jit(compiler_options=UNOPTIMIZED)
def _build_model(
    method: fit_methods.FitMethod,
    data: PointFeatures,
    frame: _Frame,
    result: fit_methods.FitResult,
    mask: jax.Array,
    key: jax.Array,
) -> ImplicitModel:
    (normalization, mean, deviation), z, is_unmasked = frame, data.z, mask > 0
    inliers, trials = result.inliers & is_unmasked, method.trial_count or 0
    indices, sampled = subsample_stratified(data.weights * inliers, _SUBSAMPLE_SIZE, key)
    anchors = bases.sample_farthest_points(z[indices], sampled > 0, _ANCHOR_COUNT)
    inlier_fraction = inliers.sum(dtype=z.dtype) / is_unmasked.sum(dtype=z.dtype)
    # A failed fit classifies most points as inliers, so the assumed fraction is a limit.
    inlier_fraction = jnp.minimum(inlier_fraction, 1 - method.outlier_fraction)
    is_determined = jnp.where(inliers[:, None], z != anchors[0], False).any()
    if method.is_single_polynomial:
        is_determined &= _is_unique(data, result)
    at_mean = combine_features(result.coefficients, data.basis.evaluate_features(mean[None]).values)
    coefficients = result.coefficients * jnp.where(at_mean.T > 0, -1, 1)
    return ImplicitModel(
        zero_set=ZeroSet(
            data.basis, normalization, coefficients, anchors, method.taubin.codimension
        ),
        inlier_mask=inliers,
        scale=result.scale * normalization.scale / deviation,
        confidence=compute_confidence(inlier_fraction, data.feature_count - 1, trials),
        is_determined=is_determined,
        record=result.record,
        trial_count=trials,
    )


def _mask_repeated_sentinels(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Return weights that count a frequent point, such as a missing-value sentinel, only once."""
    indices, _ = subsample_stratified(weights, _SENTINEL_PROBE_COUNT, jax.random.key(0))

    def drop_repeats(remaining: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        is_equal = (sum_first_axis((x != x[index]).T.astype(np.int32)) == 0) & (remaining > 0)
        is_sentinel = is_equal.sum() > jnp.maximum(_MIN_SENTINEL_FRACTION * weights.sum(), 2)
        return jnp.where(is_equal & is_sentinel & (jnp.arange(len(x)) != index), 0, remaining), None

    return lax.scan(drop_repeats, weights, indices)[0]


def _estimate_quantization_step(
    x: Points, normalization: Normalization, weights: jax.Array
) -> jax.Array:
    """Return the normalized size of a pixel if the coordinates are integers, and otherwise zero."""
    is_used, scale = weights[:, None] > 0, normalization.scale
    is_integer = jnp.stack([jnp.where(is_used, a % 1 == 0, True).all() for a in x.components]).all()
    extent = jnp.where(is_used, abs(normalization.normalize_points(x)), 0).max() * scale
    return jnp.where(is_integer & (extent >= _MIN_PIXEL_EXTENT), 1 / scale, 0)


def _is_unique(data: PointFeatures, result: fit_methods.FitResult) -> jax.Array:
    """Return whether no second equation is zero at the inliers, within rounding error."""
    weights = data.weights * result.inliers
    direction = result.coefficients.T / jnp.linalg.norm(result.coefficients)
    factor = data.compute_factor(get_values, weights / weights.sum(), direction)
    factor /= jnp.linalg.norm(factor, axis=0)
    inverse = solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype))
    return jnp.linalg.norm(inverse) < jnp.maximum(2 / data.rounding_error, _MIN_CONDITION_LIMIT)
