"""Invariance cases for the kernels, Gram matrices and their derivatives."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy.spatial.distance import pdist

import jaxkern as jk
from jaxkern import kernels
from tests import reference
from tests.invariance.harness import Case

NO_TARGETS = {"extreme_target": "It takes no targets.", "weight_factor": "It takes no weights."}
FORMULAS = reference.create_kernel_cases(3)
VECTOR = np.linspace(-1, 2, 60)


def get_lengths(data):
    """Return the unit of each column."""
    return data.unit * np.ones(3) * data.column_units


def create_rbf(data):
    return kernels.RBF(get_lengths(data) ** -2 / 3)


class Cauchy(kernels.DistanceKernel):
    length: float = kernels.hyperparameter(1.0, weight_power=-2)

    def profile(self, squared_distance):
        return 1 / (1 + squared_distance / self.length**2)


class Quadratic(kernels.DotProductKernel):
    gamma: float = kernels.hyperparameter(1.0, weight_power=1)

    def profile(self, dot):
        return (self.gamma * dot) ** 2


class Quartic(kernels.ProfileKernel):
    length: float = kernels.hyperparameter(1.0, weight_power=-1)

    @staticmethod
    def term(x, y, difference):
        return abs(difference)

    def profile(self, total):
        return 1 / (1 + (total / self.length) ** 4)


class Gaussian(kernels.Kernel):
    length: float = kernels.hyperparameter(1.0, per_feature=True)

    def prepare(self, x):
        return x / self.length

    def pair(self, x, y):
        return jnp.exp(-((x - y) ** 2).sum())


def compute_gaussian(lengths, x, y):
    return jnp.exp(-(((x - y) / lengths) ** 2).sum())


def apply_linear_layer(lengths, x):
    return x / lengths


def create_kernel_case(create_kernel, formula=None, transform=lambda x: x, altered=("offset",)):
    """Return the case of a kernel, whose `formula` gives the result of the `altered` changes."""

    def compute_reference(data):
        return formula(*(np.float64(transform(x)) for x in (data.x, data.x_test)))

    return Case(
        lambda data: jk.gram(
            create_kernel(get_lengths(data)), transform(data.x), transform(data.x_test)
        ),
        exempt=NO_TARGETS,
        references=dict.fromkeys(altered if formula else (), compute_reference),
    )


def create_derivative_case(function, order):
    def convert_units(result, data):
        lengths = get_lengths(data)
        return np.asarray(result) * (lengths if order == 1 else np.outer(lengths, lengths))

    return Case(
        lambda data: function(create_rbf(data), data.x, data.x_test), convert_units, NO_TARGETS
    )


def multiply_gram(operator, _data):
    return operator @ VECTOR, operator.log_sum(1), operator.topk(2)[0]


def multiply_hessian(operator, data):
    lengths = get_lengths(data)
    return np.float64(operator @ (VECTOR[:, None] * lengths / data.unit)) * lengths * data.unit


def compute_median_gamma(data):
    return 1 / np.median(pdist(np.float64(data.x), "sqeuclidean"))


def create_neural_tangent(lengths):
    """Return the linear kernel, as that of a network with one layer."""
    return kernels.NeuralTangent(jnp.dot, np.ones(3)).rescaled(1 / lengths)


CASES = {
    "gram": create_kernel_case(lambda s: (kernels.RBF() + kernels.Matern()).rescaled(1 / s)),
    "GramOperator": Case(
        lambda data: jk.GramOperator(create_rbf(data), data.x, data.x_test),
        multiply_gram,
        NO_TARGETS,
    ),
    "jacobian_gram": create_derivative_case(jk.jacobian_gram, 1),
    "hessian_gram": create_derivative_case(jk.hessian_gram, 2),
    "JacobianOperator": Case(
        lambda data: jk.JacobianOperator(create_rbf(data), data.x, data.x_test),
        lambda operator, data: np.asarray(operator @ VECTOR) * get_lengths(data),
        NO_TARGETS,
    ),
    "HessianOperator": Case(
        lambda data: jk.HessianOperator(create_rbf(data), data.x, data.x_test),
        multiply_hessian,
        NO_TARGETS,
    ),
    "median_gamma": Case(
        lambda data: np.float64(jk.median_gamma(data.x)) * data.unit**2,
        exempt=NO_TARGETS,
        references={"wide_column": compute_median_gamma},
    ),
    "kernels.RBF": create_kernel_case(lambda s: kernels.RBF(s**-2)),
    "kernels.Laplacian": create_kernel_case(lambda s: kernels.Laplacian(1 / s)),
    "kernels.Matern": create_kernel_case(kernels.Matern),
    "kernels.RationalQuadratic": create_kernel_case(kernels.RationalQuadratic),
    "kernels.Periodic": create_kernel_case(lambda s: kernels.Periodic(period=2.5 * s)),
    "kernels.DistanceKernel": create_kernel_case(Cauchy),
    "kernels.ProfileKernel": create_kernel_case(Quartic),
    "kernels.Kernel": create_kernel_case(Gaussian),
    "kernels.Custom": create_kernel_case(lambda s: kernels.Custom(Partial(compute_gaussian, s))),
    "kernels.Function": create_kernel_case(
        lambda s: kernels.RBF().on(kernels.Function(Partial(apply_linear_layer, s)))
    ),
    "kernels.Linear": create_kernel_case(
        lambda s: kernels.Linear().rescaled(1 / s), FORMULAS["linear"].formula
    ),
    "kernels.NeuralTangent": create_kernel_case(create_neural_tangent, FORMULAS["linear"].formula),
    "kernels.Cosine": create_kernel_case(
        lambda _: kernels.Cosine(), FORMULAS["cosine"].formula, altered=("offset", "wide_column")
    ),
    "kernels.Polynomial": create_kernel_case(
        lambda s: kernels.Polynomial(2, s**-2), lambda x, y: (x @ y.T + 1) ** 2
    ),
    "kernels.DotProductKernel": create_kernel_case(
        lambda s: Quadratic(s**-2), lambda x, y: (x @ y.T) ** 2
    ),
    "kernels.Sigmoid": create_kernel_case(
        lambda s: kernels.Sigmoid(s**-2 / 3), FORMULAS["sigmoid"].formula
    ),
    "kernels.Chi2": create_kernel_case(
        lambda s: kernels.Chi2(1 / (3 * s)), FORMULAS["chi2"].formula, abs
    ),
    "kernels.Intersection": create_kernel_case(
        lambda s: kernels.Intersection().rescaled(1 / s), FORMULAS["intersection"].formula, abs
    ),
}

EXCLUDED = {
    "LinearOperator": "It is an abstract base class, and GramOperator has its own case.",
    "kernels.hyperparameter": "It declares a field, and takes no data.",
    "kernels.safe_sqrt": "It is a scalar function for profiles, and takes no data set.",
}
