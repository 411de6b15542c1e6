"""Pure functions that fit models, and the pytrees that they return."""

from jaxkern.models.discriminants.fisher import DiscriminantModel, fit_kernel_discriminant
from jaxkern.models.discriminants.target_class import (
    TargetClassModel,
    fit_target_class_discriminant,
)
from jaxkern.models.fourier import FourierMap, fit_random_fourier_features
from jaxkern.models.implicit_surface.fit import fit_jacobian_kernel_pca
from jaxkern.models.implicit_surface.model import ImplicitModel
from jaxkern.models.implicit_surface.polynomials import Ellipse
from jaxkern.models.kernel_approximation import KernelMap, fit_empirical_kernel_map, fit_nystroem
from jaxkern.models.kernel_expansion import KernelExpansion
from jaxkern.models.kernel_learning import LearnedKernel, learn_kernel
from jaxkern.models.pca import PCAModel, fit_kernel_pca
from jaxkern.models.ridge.fit import RidgeModel, fit_kernel_ridge
from jaxkern.models.ridge.leave_one_out import leave_one_out
from jaxkern.models.ridge.robust import RobustRidgeModel, fit_robust_ridge
from jaxkern.models.statistics.dependence import alignment, hsic
from jaxkern.models.statistics.two_sample import TwoSampleTest, mmd, mmd_test
from jaxkern.models.svm.fit import fit_nu_svc, fit_nu_svr, fit_one_class_svm, fit_svc, fit_svr
from jaxkern.models.svm.model import SVM, SVMFitDiagnostics

__all__ = [
    "SVM",
    "DiscriminantModel",
    "Ellipse",
    "FourierMap",
    "ImplicitModel",
    "KernelExpansion",
    "KernelMap",
    "LearnedKernel",
    "PCAModel",
    "RidgeModel",
    "RobustRidgeModel",
    "SVMFitDiagnostics",
    "TargetClassModel",
    "TwoSampleTest",
    "alignment",
    "fit_empirical_kernel_map",
    "fit_jacobian_kernel_pca",
    "fit_kernel_discriminant",
    "fit_kernel_pca",
    "fit_kernel_ridge",
    "fit_nu_svc",
    "fit_nu_svr",
    "fit_nystroem",
    "fit_one_class_svm",
    "fit_random_fourier_features",
    "fit_robust_ridge",
    "fit_svc",
    "fit_svr",
    "fit_target_class_discriminant",
    "hsic",
    "learn_kernel",
    "leave_one_out",
    "mmd",
    "mmd_test",
]
