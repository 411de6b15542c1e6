"""Which JAX transforms each public pure function supports, as `docs/transforms.md` shows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from jaxkern import models, solvers, trees, vision

_RNG = np.random.default_rng(0)
X, DIRECTION = _RNG.standard_normal((2, 16, 2))
Y = np.sin(2 * X[:, 0]) + X[:, 1]
LABELS = np.arange(16) % 2
IMAGES = _RNG.random((2, 8, 8))
LINEAR = jk.kernels.Linear()


@dataclasses.dataclass(frozen=True)
class TransformCase:
    """`call(t)` returns an array from inputs that depend on the scalar t, near t = 0."""

    call: Callable[[Any], Any]
    grad: str = "yes"
    """"yes", "no", or "discrete" for a function of masks or with a boolean result."""
    is_traceable: bool = True
    """Whether it works under `jit` and `vmap`."""
    tolerance: float = 1e-5
    """The gradient's relative distance from a central difference."""


def create_kernel(t):
    return jk.kernels.RBF(0.5 + t)


def create_points(t):
    return X + t * DIRECTION


def create_operator(t):
    return jk.GramOperator(create_kernel(t), create_points(t))


def create_matrix(t):
    """Return a definite matrix that is cheaper to compile than a Gram operator."""
    return create_points(t) @ create_points(t).T + np.diag(1 + Y**2)


def create_edge_maps(t):
    return np.float64(0.8) + t < IMAGES


def create_kernel_case(function, *arguments, get_result=lambda result: result, **options):
    return TransformCase(
        lambda t: get_result(function(create_kernel(t), create_points(t), *arguments, **options))
    )


def create_svm_case(fit, *arguments):
    def compute_intercept(t):
        return fit("precomputed", create_matrix(t), *arguments, tol=1e-9).intercept

    return TransformCase(compute_intercept, tolerance=1e-3)


def create_fit_case(fit, *arguments, get_result=lambda model: model.expansion.weights, **options):
    return TransformCase(
        lambda t: get_result(fit("precomputed", create_matrix(t), *arguments, **options))
    )


def compute_residuals(data, level):
    return data - level


def fit_level(data, weights, _previous):
    return (weights * data).sum() / weights.sum()


TRANSFORM_CASES = {
    "gram": create_kernel_case(jk.gram),
    "GramOperator": TransformCase(lambda t: create_operator(t) @ Y),
    "jacobian_gram": create_kernel_case(jk.jacobian_gram),
    "JacobianOperator": create_kernel_case(jk.JacobianOperator, get_result=lambda j: j @ Y),
    "hessian_gram": create_kernel_case(jk.hessian_gram),
    "HessianOperator": create_kernel_case(jk.HessianOperator, get_result=lambda h: h @ X),
    "median_gamma": TransformCase(lambda t: jk.median_gamma(create_points(t))),
    "kernels.safe_sqrt": TransformCase(lambda t: jk.kernels.safe_sqrt(Y**2 + t + 1)),
    "models.alignment": create_kernel_case(models.alignment, LINEAR, Y),
    "models.hsic": create_kernel_case(models.hsic, LINEAR, Y),
    "models.mmd": create_kernel_case(models.mmd, DIRECTION),
    "models.mmd_test": create_kernel_case(
        models.mmd_test, DIRECTION, permutations=2, get_result=lambda test: test.null
    ),
    "models.leave_one_out": TransformCase(
        lambda t: models.leave_one_out("precomputed", create_matrix(t), Y, jnp.array([0.5, 2]) + t)
    ),
    "models.learn_kernel": TransformCase(
        lambda t: models.learn_kernel(create_kernel(t), X, Y, "leave_one_out", steps=1).losses, "no"
    ),
    "models.fit_kernel_pca": create_fit_case(models.fit_kernel_pca, 2),
    "models.fit_kernel_ridge": create_fit_case(models.fit_kernel_ridge, Y),
    "models.fit_kernel_discriminant": create_fit_case(models.fit_kernel_discriminant, LABELS),
    "models.fit_target_class_discriminant": create_fit_case(
        models.fit_target_class_discriminant, LABELS, components=2
    ),
    "models.fit_empirical_kernel_map": create_fit_case(models.fit_empirical_kernel_map),
    "models.fit_nystroem": create_fit_case(models.fit_nystroem, np.array([0, 3, 3, 7, -1])),
    "models.fit_random_fourier_features": create_kernel_case(
        models.fit_random_fourier_features, 4, get_result=lambda model: model.transform(X)
    ),
    "models.fit_svc": create_svm_case(models.fit_svc, LABELS),
    "models.fit_nu_svc": create_svm_case(models.fit_nu_svc, LABELS),
    "models.fit_svr": create_svm_case(models.fit_svr, Y),
    "models.fit_nu_svr": create_svm_case(models.fit_nu_svr, Y),
    "models.fit_one_class_svm": create_svm_case(models.fit_one_class_svm),
    "models.fit_robust_ridge": TransformCase(
        lambda t: models.fit_robust_ridge("precomputed", create_matrix(t), Y).expansion.weights,
        "no",
    ),
    "models.fit_jacobian_kernel_pca": TransformCase(
        lambda t: models.fit_jacobian_kernel_pca(
            jk.kernels.Polynomial(2, 1.0), create_points(t), method="taubin"
        ).distance(X),
        "no",
    ),
    "solvers.conjugate_gradient": TransformCase(
        lambda t: solvers.conjugate_gradient(create_matrix(t), Y + t, tol=1e-12).x
    ),
    "solvers.top_eigenpairs": TransformCase(
        lambda t: solvers.top_eigenpairs(create_matrix(t), 2).vectors ** 2
    ),
    "solvers.generalized_eigh": TransformCase(
        lambda t: solvers.generalized_eigh(create_matrix(t), np.diag(1 + Y**2))[0], "no"
    ),
    "solvers.pivoted_cholesky": TransformCase(
        lambda t: solvers.pivoted_cholesky(create_matrix(t), 2).factor
    ),
    "solvers.trace": TransformCase(lambda t: solvers.trace(create_matrix(t)).value),
    "solvers.log_determinant": TransformCase(
        lambda t: solvers.log_determinant(create_matrix(t), 0.1 + t, steps=16).value
    ),
    "solvers.effective_dimension": TransformCase(
        lambda t: solvers.effective_dimension(create_matrix(t), 1 + t, steps=16).value
    ),
    "solvers.solve_qp": TransformCase(
        lambda t: solvers.solve_qp(create_matrix(t), Y, -0.2, 0.2, tol=1e-9).x, tolerance=1e-3
    ),
    "solvers.huber": TransformCase(lambda t: solvers.huber(Y + t)),
    "solvers.log_cosh": TransformCase(lambda t: solvers.log_cosh(Y + t)),
    "solvers.smoothed_absolute": TransformCase(lambda t: solvers.smoothed_absolute(Y + t)),
    "solvers.mad_scale": TransformCase(lambda t: solvers.mad_scale(Y * (1 + t))),
    "solvers.chi_square_scale": TransformCase(lambda t: solvers.chi_square_scale(Y**2 * (1 + t))),
    "solvers.irls": TransformCase(
        lambda t: solvers.irls(fit_level, compute_residuals, Y + t, np.float64(0)).model, "no"
    ),
    "solvers.ransac": TransformCase(
        lambda t: solvers.ransac(jnp.mean, compute_residuals, Y + t, 1).model, "no"
    ),
    "trees.fit_ferns": TransformCase(
        lambda t: trees.fit_ferns(create_points(t), LABELS), "no", False
    ),
    "trees.fit_forest_classifier": TransformCase(
        lambda t: trees.fit_forest_classifier(create_points(t), LABELS), "no", False
    ),
    "trees.fit_forest_regressor": TransformCase(
        lambda t: trees.fit_forest_regressor(create_points(t), Y), "no", False
    ),
    "vision.edges": TransformCase(lambda t: vision.edges(IMAGES + t), "discrete"),
    "vision.distance_transform": TransformCase(
        lambda t: vision.distance_transform(create_edge_maps(t)), "discrete"
    ),
    "vision.chamfer_distance": TransformCase(
        lambda t: vision.chamfer_distance(create_edge_maps(t)), "discrete"
    ),
    "vision.chamfer_scores": TransformCase(
        lambda t: vision.chamfer_scores(np.eye(3, dtype=bool), create_edge_maps(t)[0]), "discrete"
    ),
    "vision.chamfer_match": TransformCase(
        lambda t: (
            vision.chamfer_match(
                np.eye(3, dtype=bool), create_edge_maps(t)[0], max_matches=1
            ).scores
        ),
        "discrete",
    ),
}
EXCLUDED = {
    "LinearOperator": "It is an abstract base class, and GramOperator has its own case.",
    "compare_devices": "It measures time.",
    "load": "It reads a file.",
    "save": "It writes a file.",
    "use_mesh": "It is a context manager.",
    "kernels.hyperparameter": "It declares a field.",
    "solvers.trial_count": "It takes Python numbers, and gives a shape.",
}
