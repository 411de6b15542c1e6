"""Invariance cases for the support vector machines and their solver."""

import numpy as np

import jaxkern as jk
from tests.invariance.cases_kernels import create_rbf, get_lengths
from tests.invariance.harness import Case, create_data

# Two solves agree to a small multiple of tol, relative to the largest decision.
TOL, TOLERANCE = 1e-4, 2e-3
NO_REAL_TARGETS = {"extreme_target": "It takes no real targets."}


def get_options(name, data, linear):
    """Return the hyperparameters, the targets and the unit of the decisions."""
    kernel_unit = data.unit**2 if linear else 1
    options = {"tol": TOL, "kernel": jk.kernels.Linear() if linear else create_rbf(data)}
    if name in ("SVC", "SVR", "NuSVR"):
        options["C"] = 1 / (data.weight_unit * kernel_unit)
    if name == "OneClassSVM":
        return options, {}, data.weight_unit * kernel_unit
    return options, {"y": data.targets if name.endswith("SVR") else data.labels}, 1


def create_case(name, fit, linear=False):
    def evaluate_model(model, data):
        predict = getattr(model, "decision_function", model.predict)
        return np.float64(predict(data.x_test)) / get_options(name, data, linear)[2]

    def fit_to_data(data):
        options, targets, _ = get_options(name, data, linear)
        return fit(options, data.x, **targets, sample_weight=data.weights)

    def fit_moderate_outlier(data):
        """Clip the outlier, whose coefficient is on its bound at any distance from the tube."""
        moderate = data._replace(targets=data.targets.clip(max=100))
        return evaluate_model(fit_to_data(moderate), moderate)

    exempt = {} if name.endswith("SVR") else NO_REAL_TARGETS
    if linear:
        exempt = exempt | {"wide_column": "It changes the norm that is penalized."}
    return Case(
        fit_to_data, evaluate_model, exempt, {"extreme_target": fit_moderate_outlier}, TOLERANCE
    )


def create_estimator_case(name, linear=False):
    def fit(options, x, **arguments):
        extra = {"decision_function_shape": "ovo"} if name.endswith("SVC") else {}
        return getattr(jk, name)(**options, **extra).fit(x, **arguments)

    return create_case(name, fit, linear)


def create_function_case(name, function, linear=False):
    return create_case(name, lambda options, x, **rest: function(x=x, **options, **rest), linear)


def fit_default_svc(data):
    model = jk.SVC(C=1 / data.weight_unit, tol=TOL, decision_function_shape="ovo")
    return model.fit(data.x, data.labels, data.weights)


def fit_search(data):
    grid = {"C": np.array([0.1, 1]) / data.weight_unit}
    search = jk.SVMSearchCV(jk.SVC(kernel=create_rbf(data), tol=TOL), grid, cv=2)
    return search.fit(data.x, data.labels, sample_weight=data.weights)


def solve_quadratic_program(data):
    """Solve a QP whose variables scale with the weights and whose matrix scales with the data."""
    lengths = get_lengths(data)
    matrix = jk.GramOperator(lengths[0] ** 2 * create_rbf(data), data.x)
    linear = -data.targets * (data.weight_unit * lengths[0] ** 2)
    solution = jk.solvers.solve_qp(matrix, linear, -data.weights, data.weights, tol=TOL)
    assert solution.converged
    return np.float64(solution.product) / (data.weight_unit * lengths[0] ** 2)


def solve_with_moderate_outlier(data):
    return solve_quadratic_program(data._replace(targets=np.r_[100, create_data().targets[1:]]))


CASES = {
    **{name: create_estimator_case(name) for name in ("NuSVC", "SVR", "NuSVR", "OneClassSVM")},
    "SVC": Case(
        fit_default_svc,
        lambda model, data: model.decision_function(data.x_test),
        NO_REAL_TARGETS | {"wide_column": "gamma='scale' is one number for all columns."},
        tolerance=TOLERANCE,
    ),
    "SVC:linear": create_estimator_case("SVC", linear=True),
    "SVMSearchCV": Case(
        fit_search,
        lambda search, data: (search.cv_results_["mean_test_score"], search.predict(data.x_test)),
        NO_REAL_TARGETS,
    ),
    "models.fit_svc": create_function_case("SVC", jk.models.fit_svc),
    "models.fit_nu_svc": create_function_case("NuSVC", jk.models.fit_nu_svc),
    "models.fit_svr": create_function_case("SVR", jk.models.fit_svr),
    "models.fit_nu_svr": create_function_case("NuSVR", jk.models.fit_nu_svr),
    "models.fit_one_class_svm": create_function_case("OneClassSVM", jk.models.fit_one_class_svm),
    "models.SVM": create_function_case("NuSVC", jk.models.fit_nu_svc, linear=True),
    "solvers.solve_qp": Case(
        solve_quadratic_program,
        references={"extreme_target": solve_with_moderate_outlier},
        tolerance=TOLERANCE,
    ),
}

EXCLUDED = {}
