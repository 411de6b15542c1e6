"""Estimating and refining homographies from the model's unit coordinates to a frame's pixels."""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.solvers import ransac
from jaxkern.support.compilation import jit
from jaxkern.support.typing import Array

_MAX_TRIALS = 8192
# RANSAC uses only this many of the most confident matches.
_RANSAC_MATCH_COUNT = 192
_OUTLIER_FRACTION = 0.92
# A bound on s1 / s2 + s2 / s1, for the singular values s1 and s2 of an affine map.
_MAX_ANISOTROPY = 6
_MAX_SCALE_RATIO = 1.8
# The tolerance of a match is this many pixels plus the sigma of its blob.
_PIXEL_TOLERANCE = 2.5
# The inlier threshold of each refinement step, in tolerances. The first thresholds are large
# because the initial affine map is accurate only near its own inliers.
_THRESHOLD_SCHEDULE = (3.0,) * 4 + (2.0,) * 3 + (1.0,) * 3
_DAMPING = 1e-5


class Correspondences(NamedTuple):
    """Model points in unit coordinates and their matching blobs in pixels, with their sigmas."""

    model: Array
    frame: Array
    model_sigmas: Array
    frame_sigmas: Array


def project_points(homography: Array, x: Array, y: Array) -> tuple[jax.Array, jax.Array]:
    """Return the transformed coordinates, which are NaN for points beyond the horizon."""
    u, v, w = (row[0] * x + row[1] * y + row[2] for row in homography)
    w = jnp.where(w > 0, w, np.nan)
    return u / w, v / w


def compute_local_scales(homography: Array, points: Array) -> jax.Array:
    """Return the square root of the Jacobian determinant at each point. NaN means a reflection."""
    depths = (homography[2, :2] * points).sum(-1) + homography[2, 2]
    return jnp.sqrt((homography[0] * jnp.cross(homography[1], homography[2])).sum() / depths**3)


def compute_reprojection_errors(pairs: Correspondences, homography: Array) -> jax.Array:
    """Return each match's error divided by its tolerance, or infinity if the blob scales differ."""
    x, y = project_points(homography, *pairs.model.T)
    errors = jnp.sqrt((x - pairs.frame[:, 0]) ** 2 + (y - pairs.frame[:, 1]) ** 2)
    ratios = compute_local_scales(homography, pairs.model) * pairs.model_sigmas / pairs.frame_sigmas
    is_consistent = (ratios < _MAX_SCALE_RATIO) & (ratios > 1 / _MAX_SCALE_RATIO)
    return jnp.where(is_consistent, errors / (_PIXEL_TOLERANCE + pairs.frame_sigmas), np.inf)


@jit
def estimate_homography(pairs: Correspondences) -> jax.Array:
    """Return the homography with the most inliers. `pairs` is sorted by confidence and NaN-padded.

    With few inliers, an outlier-free sample is far more likely with 3 matches than with 4. So
    RANSAC estimates an affine map, and reweighted Gauss-Newton steps extend it to a homography.
    """
    best_pairs = jax.tree.map(lambda array: array[:_RANSAC_MATCH_COUNT], pairs)
    affine = ransac(
        _fit_affine,
        compute_reprojection_errors,
        best_pairs,
        sample_size=3,
        threshold=1.5,
        outlier_share=_OUTLIER_FRACTION,
        max_trials=_MAX_TRIALS,
        sample_weight=jnp.isfinite(best_pairs.frame_sigmas),
    ).model

    def refine_homography(homography: jax.Array, threshold: jax.Array) -> tuple[jax.Array, None]:
        errors = compute_reprojection_errors(pairs, homography)
        biweights = jnp.maximum(1 - (errors / threshold) ** 2, 0) ** 2
        weights = jnp.where(biweights > 0, biweights / pairs.model_sigmas**2, 0)[:, None]
        targets = jnp.stack(project_points(jnp.linalg.inv(homography), *pairs.frame.T), 1)
        hessians = weights[..., None] * np.eye(2, dtype=np.float32)
        negative_gradients = jnp.nan_to_num(weights * (targets - pairs.model))
        return apply_gauss_newton_step(homography, pairs.model, hessians, negative_gradients), None

    return lax.scan(refine_homography, affine, jnp.float32(_THRESHOLD_SCHEDULE))[0]


def apply_gauss_newton_step(
    homography: jax.Array, points: Array, hessians: jax.Array, negative_gradients: jax.Array
) -> jax.Array:
    """Return `homography` after one step on the sum over points of d' H d / 2 - g' d.

    d is the displacement of a point in the model, which is applied before `homography`. H and g are
    the point's entries of `hessians` (n, 2, 2) and `negative_gradients` (n, 2).
    """
    jacobians = _compute_jacobians(points, jnp)
    normal = jnp.einsum("nai,nab,nbj->ij", jacobians, hessians, jacobians, precision="highest")
    normal += (_DAMPING * jnp.trace(normal) + 1e-20) * np.eye(8, dtype=np.float32)
    right_hand_side = jnp.einsum("nai,na->i", jacobians, negative_gradients, precision="highest")
    step = jnp.linalg.solve(normal, right_hand_side)
    update = jnp.eye(3, dtype=np.float32) + jnp.append(step, 0).reshape(3, 3)
    return jnp.matmul(homography, update, precision="highest")


def estimate_corner_error(
    points: np.ndarray, hessians: Array, negative_gradients: Array, corners: np.ndarray
) -> float:
    """Return the maximum standard error of `corners` after a Gauss-Newton step, in model units.

    The scatter of `negative_gradients` estimates their noise (the sandwich estimator).
    """
    jacobians = _compute_jacobians(points.astype(np.float64), np)
    normal = np.einsum("nai,nab,nbj->ij", jacobians, hessians, jacobians)
    normal += (1e-14 * np.trace(normal) + 1e-20) * np.eye(8)
    steps = np.linalg.solve(normal, np.einsum("nai,na->in", jacobians, negative_gradients))
    shifts = _compute_jacobians(corners, np) @ steps
    return float(np.sqrt((shifts**2).sum((1, 2)) + (shifts.sum(2) ** 2).sum(1)).max())


def _compute_jacobians(points: Array, xp: ModuleType) -> Array:
    """Return the (n, 2, 8) derivatives of the points in a homography's entries, at the identity."""
    x, y = points.T
    zero, one = xp.zeros_like(x), xp.ones_like(x)
    dx = [x, y, one, zero, zero, zero, -x * x, -x * y]
    dy = [zero, zero, zero, x, y, one, -x * y, -y * y]
    return xp.stack([xp.stack(dx, 1), xp.stack(dy, 1)], 1)


def _fit_affine(sample: Correspondences) -> jax.Array:
    """Return the affine map of 3 matches, or NaN if it is a reflection or too anisotropic."""
    (a, c), (b, d) = sample.model[1:] - sample.model[0]
    first, second = sample.frame[1:] - sample.frame[0]
    x, y = (first * d - second * c) / (a * d - b * c), (second * a - first * b) / (a * d - b * c)
    shift = sample.frame[0] - x * sample.model[0, 0] - y * sample.model[0, 1]
    is_plausible = (x**2 + y**2).sum() < _MAX_ANISOTROPY * (x[0] * y[1] - x[1] * y[0])
    matrix = jnp.vstack([jnp.stack([x, y, shift], 1), np.float32([0, 0, 1])])
    return jnp.where(is_plausible, matrix, np.nan)
