"""Kernel methods on the accelerator."""

from typing import TYPE_CHECKING

from jaxkern import kernels, models, solvers, trees, vision
from jaxkern.linalg import LinearOperator
from jaxkern.pairwise import (
    GramOperator,
    HessianOperator,
    JacobianOperator,
    gram,
    hessian_gram,
    jacobian_gram,
    median_gamma,
)
from jaxkern.storage import load, save
from jaxkern.support import memory_maps
from jaxkern.support.compilation import source as _source
from jaxkern.support.errors import TooLargeError
from jaxkern.support.lazy_import import create_lazy_getattr
from jaxkern.support.meshes import use_mesh
from jaxkern.timing import Comparison, DeviceTiming, compare_devices

if TYPE_CHECKING:
    from jaxkern import plot
    from jaxkern.estimators.discriminants import KernelDiscriminant, TargetClassDiscriminant
    from jaxkern.estimators.ferns import RandomFernsClassifier
    from jaxkern.estimators.forests import (
        ExtraTreesClassifier,
        ExtraTreesRegressor,
        RandomForestClassifier,
        RandomForestRegressor,
    )
    from jaxkern.estimators.implicit_surface import JacobianKernelPCA
    from jaxkern.estimators.kernel_approximation import (
        EmpiricalKernelMap,
        Nystroem,
        RandomFourierFeatures,
    )
    from jaxkern.estimators.pca import KernelPCA
    from jaxkern.estimators.ridge import KernelRidge
    from jaxkern.estimators.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM
    from jaxkern.estimators.svm_search import SVMSearchCV

__version__ = "0.4.0"

__all__ = [
    "SVC",
    "SVR",
    "Comparison",
    "DeviceTiming",
    "EmpiricalKernelMap",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "GramOperator",
    "HessianOperator",
    "JacobianKernelPCA",
    "JacobianOperator",
    "KernelDiscriminant",
    "KernelPCA",
    "KernelRidge",
    "LinearOperator",
    "NuSVC",
    "NuSVR",
    "Nystroem",
    "OneClassSVM",
    "RandomFernsClassifier",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "RandomFourierFeatures",
    "SVMSearchCV",
    "TargetClassDiscriminant",
    "TooLargeError",
    "compare_devices",
    "gram",
    "hessian_gram",
    "jacobian_gram",
    "kernels",
    "load",
    "median_gamma",
    "models",
    "plot",
    "save",
    "solvers",
    "trees",
    "use_mesh",
    "vision",
]

__getattr__ = create_lazy_getattr(
    __name__,
    {
        "estimators.discriminants": "KernelDiscriminant TargetClassDiscriminant",
        "estimators.ferns": "RandomFernsClassifier",
        "estimators.forests": "ExtraTreesClassifier ExtraTreesRegressor "
        "RandomForestClassifier RandomForestRegressor",
        "estimators.implicit_surface": "JacobianKernelPCA",
        "estimators.kernel_approximation": "EmpiricalKernelMap Nystroem RandomFourierFeatures",
        "estimators.pca": "KernelPCA",
        "estimators.ridge": "KernelRidge",
        "estimators.svm": "SVC NuSVC SVR NuSVR OneClassSVM",
        "estimators.svm_search": "SVMSearchCV",
        "plot": "plot",
    },
)

memory_maps.register_monitor()
_source.snapshot.record_definitions()


def __dir__() -> list[str]:
    return __all__
