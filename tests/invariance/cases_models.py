"""PCA, ridge, discriminants, feature maps, statistics and the linear-algebra solvers."""

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk
from jaxkern import models, solvers
from tests.invariance.harness import Case

GAMMA, ALPHA = 0.5, 0.1
LINEAR = jk.kernels.Linear()
NO_TARGETS = {"extreme_target": "It takes no targets."}
NO_WEIGHTS = {"weight_factor": "It takes no weights."}
NO_TEST_POINTS = {"reordered_columns": "It takes one data set."}
POINTS_ONLY = NO_TARGETS | NO_WEIGHTS


def create_kernel(data):
    """Return the RBF kernel in the data's units."""
    units = np.ones(3) * data.unit * np.float64(data.column_units)
    return jk.kernels.RBF(GAMMA / units**2)


def center_columns(matrix):
    return matrix - matrix.mean(0)


def transform_test_points(model, data):
    return model.transform(data.x_test)


def predict_test_points(model, data):
    return model.predict(data.x_test)


def compute_decisions(model, data):
    return model.decision_function(data.x_test)


def transform_linearly(model, data):
    """Return each component separately, so that a wide one cannot hide a narrow one's error."""
    return list(abs(np.float64(model.transform(data.x_test))).T / data.unit)


def compute_principal_components(data):
    x = np.float64(data.x)
    return list(abs((data.x_test - x.mean(0)) @ np.linalg.svd(center_columns(x))[2].T).T)


def invert_ridge_system(data):
    matrix = rbf_kernel(np.float64(data.x), gamma=GAMMA)
    return np.linalg.inv(matrix + np.diag(ALPHA / data.weights))


def predict_by_dense_ridge(data):
    matrix = rbf_kernel(np.float64(data.x_test), np.float64(data.x), gamma=GAMMA)
    return matrix @ invert_ridge_system(data) @ data.targets


def compute_dense_residuals(data):
    inverse = invert_ridge_system(data)
    return inverse @ data.targets / inverse.diagonal()


def compute_dense_hsic(a, b):
    return (center_columns(center_columns(a).T) * center_columns(center_columns(b).T)).mean()


def compute_dense_alignment(a, b):
    return compute_dense_hsic(a, b) / (compute_dense_hsic(a, a) * compute_dense_hsic(b, b)) ** 0.5


def compute_linear_matrices(data):
    x, y = np.float64(data.x), np.float64(data.targets)
    return x @ x.T, np.outer(y, y)


def compute_linear_alignment(data):
    return compute_dense_alignment(*compute_linear_matrices(data))


def compute_linear_hsic(data):
    return compute_dense_hsic(*compute_linear_matrices(data))


def compute_linear_mmd(data):
    x, y = np.float64(data.x), np.float64(data.x_test)
    return ((x.mean(0) - y.mean(0)) ** 2 - (x.var(0, ddof=1) + y.var(0, ddof=1)) / len(x)).sum()


def create_ridge_case(fit):
    return Case(fit, predict_test_points, references={"extreme_target": predict_by_dense_ridge})


def create_map_case(fit, exempt=POINTS_ONLY):
    """Return the case of a feature map, whose documented result is its inner products."""

    def compute_inner_products(model, data):
        features = np.float64(model.transform(data.x_test))
        return features @ features.T

    return Case(fit, compute_inner_products, exempt)


def create_solver_case(solve, exempt=POINTS_ONLY, **options):
    """Return the case of solve(matrix, unit, data), for a matrix that has the points' unit^2."""

    def fit(data):
        unit = data.unit**2
        matrix = jk.GramOperator(unit * create_kernel(data), data.x)
        return solve(matrix.plus_diagonal(ALPHA * unit), unit, data)

    return Case(fit, exempt=exempt | NO_TEST_POINTS, **options)


def solve_dense_system(data):
    return invert_ridge_system(data._replace(weights=np.ones(len(data.x)))) @ data.targets


def compute_low_rank_product(matrix, unit, _data):
    factor = np.float64(solvers.pivoted_cholesky(matrix, 12).factor)
    return factor @ factor.T / unit


CASES = {
    "KernelPCA": Case(
        lambda d: jk.KernelPCA(3, kernel=create_kernel(d)).fit(d.x),
        transform_test_points,
        POINTS_ONLY,
    ),
    "KernelPCA:linear": Case(
        lambda d: jk.KernelPCA(3).fit(d.x),
        transform_linearly,
        POINTS_ONLY,
        {"wide_column": compute_principal_components},
    ),
    "KernelRidge": create_ridge_case(
        lambda d: jk.KernelRidge(ALPHA * d.weight_unit, kernel=create_kernel(d)).fit(
            d.x, d.targets, d.weights
        )
    ),
    "KernelDiscriminant": Case(
        lambda d: jk.KernelDiscriminant(kernel=create_kernel(d)).fit(d.x, d.labels),
        compute_decisions,
        POINTS_ONLY,
    ),
    "KernelDiscriminant:linear": Case(
        lambda d: jk.KernelDiscriminant(kernel="linear").fit(d.x, d.labels),
        compute_decisions,
        POINTS_ONLY,
    ),
    "TargetClassDiscriminant": Case(
        lambda d: jk.TargetClassDiscriminant(3, kernel=create_kernel(d)).fit(d.x, d.labels == 1),
        compute_decisions,
        POINTS_ONLY,
    ),
    "EmpiricalKernelMap": create_map_case(
        lambda d: jk.EmpiricalKernelMap(create_kernel(d)).fit(d.x)
    ),
    "Nystroem": create_map_case(
        lambda d: jk.Nystroem(create_kernel(d), n_components=20, random_state=0).fit(d.x)
    ),
    "RandomFourierFeatures": create_map_case(
        lambda d: jk.RandomFourierFeatures(create_kernel(d), random_state=0).fit(d.x)
    ),
    "models.fit_kernel_pca": Case(
        lambda d: models.fit_kernel_pca(create_kernel(d), d.x, 3, sample_weight=d.weights),
        transform_test_points,
        NO_TARGETS,
    ),
    "models.fit_kernel_pca:linear": Case(
        lambda d: models.fit_kernel_pca(LINEAR, d.x, 3),
        transform_linearly,
        POINTS_ONLY,
        {"wide_column": compute_principal_components},
    ),
    "models.fit_kernel_ridge": create_ridge_case(
        lambda d: models.fit_kernel_ridge(
            create_kernel(d), d.x, d.targets, ALPHA * d.weight_unit, sample_weight=d.weights
        )
    ),
    "models.fit_kernel_discriminant": Case(
        lambda d: models.fit_kernel_discriminant(LINEAR, d.x, d.labels, sample_weight=d.weights),
        compute_decisions,
        NO_TARGETS,
    ),
    "models.fit_target_class_discriminant": Case(
        lambda d: models.fit_target_class_discriminant(
            LINEAR, d.x, d.labels == 1, components=3, sample_weight=d.weights
        ),
        compute_decisions,
        NO_TARGETS,
    ),
    "models.fit_empirical_kernel_map": create_map_case(
        lambda d: models.fit_empirical_kernel_map(create_kernel(d), d.x, sample_weight=d.weights),
        NO_TARGETS,
    ),
    "models.fit_nystroem": create_map_case(
        lambda d: models.fit_nystroem(create_kernel(d), d.x, np.arange(59, -1, -1))
    ),
    "models.fit_random_fourier_features": create_map_case(
        lambda d: models.fit_random_fourier_features(create_kernel(d), d.x),
        POINTS_ONLY | {"masked_values": "It reads only the first point."},
    ),
    "models.mmd": Case(
        lambda d: models.mmd(LINEAR, d.x, d.x_test) / d.unit**2,
        exempt=POINTS_ONLY,
        references={"wide_column": compute_linear_mmd},
    ),
    "models.mmd_test": Case(
        lambda d: models.mmd_test(create_kernel(d), d.x, d.x_test, permutations=9)[1:],
        exempt=POINTS_ONLY,
    ),
    "models.hsic": Case(
        lambda d: models.hsic(LINEAR, d.x, LINEAR, d.targets) / d.unit**2,
        exempt=NO_WEIGHTS | NO_TEST_POINTS | {"extreme_target": "The result overflows float32."},
        references={"wide_column": compute_linear_hsic},
    ),
    "models.alignment": Case(
        lambda d: models.alignment(LINEAR, d.x, LINEAR, d.targets),
        exempt=NO_WEIGHTS | NO_TEST_POINTS,
        references=dict.fromkeys(["wide_column", "extreme_target"], compute_linear_alignment),
    ),
    "models.leave_one_out": Case(
        lambda d: models.leave_one_out(
            create_kernel(d), d.x, d.targets, ALPHA * d.weight_unit, sample_weight=d.weights
        ),
        exempt=NO_TEST_POINTS,
        references={"extreme_target": compute_dense_residuals},
    ),
    "models.learn_kernel": Case(
        lambda d: (
            models.learn_kernel(create_kernel(d), d.x, d.targets, "leave_one_out", steps=2).losses
        ),
        exempt=NO_WEIGHTS | NO_TEST_POINTS | {"extreme_target": "The loss overflows float32."},
    ),
    "solvers.top_eigenpairs": create_solver_case(
        lambda matrix, unit, _: solvers.top_eigenpairs(matrix, 3).values / unit
    ),
    "solvers.generalized_eigh": create_solver_case(
        lambda matrix, unit, _: solvers.generalized_eigh(matrix, matrix.plus_diagonal(unit))[0]
    ),
    "solvers.conjugate_gradient": create_solver_case(
        lambda matrix, unit, d: solvers.conjugate_gradient(matrix, d.targets).x * unit,
        NO_WEIGHTS,
        references={"extreme_target": solve_dense_system},
        tolerance=1e-3,
    ),
    "solvers.pivoted_cholesky": create_solver_case(compute_low_rank_product),
    "solvers.trace": create_solver_case(
        lambda matrix, unit, _: solvers.trace(matrix, lambda a: (a / unit) ** 2, steps=16).value
    ),
    "solvers.log_determinant": create_solver_case(
        lambda matrix, unit, _: (
            solvers.log_determinant(matrix, 3 * unit, steps=16).value - 60 * np.log(unit)
        ),
        tolerance=1e-3,
    ),
    "solvers.effective_dimension": create_solver_case(
        lambda matrix, unit, _: solvers.effective_dimension(matrix, unit, steps=16).value
    ),
}
EXCLUDED = {}
