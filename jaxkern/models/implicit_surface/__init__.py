"""Implicit curves and surfaces f(x) = 0, fitted by Jacobian kernel PCA (Fujiki and Akaho).

`fit` validates the arguments and compiles the fit. `normalization`, `covariances`, `bases` and
`point_features` convert the points to features. `fit_methods` selects among the algorithms in
`algebraic`, `levenberg_marquardt`, `m_estimator`, `search` and `local_optimization`. `model`
evaluates the result.
"""
