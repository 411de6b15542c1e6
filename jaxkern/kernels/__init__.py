"""Kernel functions `k(x, y)` of two single points, and base classes for new ones."""

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.custom import Custom
from jaxkern.kernels.dot_product import Cosine, Linear, Polynomial, Sigmoid
from jaxkern.kernels.histogram import Chi2, Intersection
from jaxkern.kernels.hyperparameters import hyperparameter
from jaxkern.kernels.laplacian import Laplacian
from jaxkern.kernels.neural_tangent import NeuralTangent
from jaxkern.kernels.periodic import Periodic
from jaxkern.kernels.profiles import DistanceKernel, DotProductKernel, ProfileKernel, safe_sqrt
from jaxkern.kernels.radial import RBF, Matern, RationalQuadratic
from jaxkern.support.callables import Function

__all__ = [
    "RBF",
    "Chi2",
    "Cosine",
    "Custom",
    "DistanceKernel",
    "DotProductKernel",
    "Function",
    "Intersection",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "NeuralTangent",
    "Periodic",
    "Polynomial",
    "ProfileKernel",
    "RationalQuadratic",
    "Sigmoid",
    "hyperparameter",
    "safe_sqrt",
]
