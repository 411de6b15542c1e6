"""Inputs that float32 cannot resolve, against dense float64 references."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from sklearn import kernel_approximation
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel

import jaxkern as jk
from jaxkern import models, solvers
from tests.invariance.cases_models import compute_dense_alignment

pytestmark = pytest.mark.usefixtures("quick_module")
LATENT = np.random.default_rng(0).standard_normal((64, 3))
YEARS = np.float32(LATENT + np.array([0, 0, 2000]))
Y = LATENT[:, 0] + LATENT[:, 1] + np.cos(5 * LATENT[:, 2])
LINEAR, QUADRATIC = jk.kernels.Linear(), jk.kernels.Polynomial(2)
LINEAR_MATRIX = np.float64(YEARS) @ np.float64(YEARS).T
RIDGE_SOLUTION = np.linalg.solve(LINEAR_MATRIX + np.eye(64), Y)


def test_alignment_with_offset_column_matches_float64_and_is_nan_under_jit():
    def compute_alignment(x):
        return models.alignment(QUADRATIC, x, LINEAR, Y)

    x = YEARS + np.float32(1e4)
    matrix = polynomial_kernel(np.float64(x), degree=2)
    actual = compute_alignment(x)
    assert actual.dtype == np.float32
    assert actual == pytest.approx(compute_dense_alignment(matrix, np.outer(Y, Y)), rel=1e-5)
    assert np.isnan(jax.jit(compute_alignment)(x))
    with pytest.raises(ValueError, match="differ only by its rounding"):
        compute_alignment(LATENT + 1e12)


def test_leave_one_out_with_small_alpha_matches_float64_and_is_nan_under_jit():
    x, alphas = LATENT[:, :1], [1e-7, 1]
    inverses = [np.linalg.inv(rbf_kernel(x, gamma=1) + alpha * np.eye(64)) for alpha in alphas]
    expected = [inverse @ Y / inverse.diagonal() for inverse in inverses]

    def compute_residuals(x):
        return models.leave_one_out(jk.kernels.RBF(1.0), x, Y, alphas)

    np.testing.assert_allclose(compute_residuals(x), expected, rtol=1e-4)
    traced = np.asarray(jax.jit(compute_residuals)(x))
    assert np.isnan(traced[0]).all()
    np.testing.assert_allclose(traced[1], expected[1], atol=1e-4)


@pytest.mark.parametrize("x", [YEARS, np.float32(LATENT * [1, 1, 1e4])], ids=["offset", "wide"])
def test_nystroem_with_badly_scaled_column_preserves_narrow_columns(x):
    actual = jk.Nystroem("linear", n_components=20, random_state=0).fit_transform(x)
    assert actual.dtype == np.float32
    targets = LATENT[:, :2]
    np.testing.assert_allclose(
        actual @ np.linalg.lstsq(actual, targets, 1e-6)[0], targets, atol=1e-2
    )
    assert not jax.jit(lambda x: models.fit_nystroem(LINEAR, x, np.arange(20)))(x).is_resolved


def test_quadratic_nystroem_with_offset_column_matches_sklearn():
    actual, expected = (
        module.Nystroem("poly", degree=2, n_components=20, random_state=0).fit_transform(x)
        for module, x in [(jk, YEARS), (kernel_approximation, np.float64(YEARS))]
    )
    np.testing.assert_allclose(np.std(np.float64(actual), 0), expected.std(0), rtol=0.05)


@pytest.mark.parametrize(
    ("options", "x64"),
    [
        ({}, False),
        pytest.param({}, True, marks=pytest.mark.slow),
        pytest.param({"route": "cg"}, False, marks=pytest.mark.slow),
        pytest.param({"route": "cg"}, True, marks=pytest.mark.slow),
        pytest.param({"landmarks": 20}, False, marks=pytest.mark.slow),
        ({"landmarks": 20}, True),
    ],
    ids=str,
)
def test_kernel_ridge_with_offset_column_matches_float64(options, x64):
    with jax.enable_x64(x64):
        model = models.fit_kernel_ridge(LINEAR, YEARS, Y, **options)
        actual = model.predict(YEARS)
    assert model.record.converged
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, LINEAR_MATRIX @ RIDGE_SOLUTION, atol=1e-3)


def test_solvers_with_offset_column_match_float64():
    operator, values = jk.GramOperator(LINEAR, YEARS), np.linalg.eigvalsh(LINEAR_MATRIX)[::-1]
    np.testing.assert_allclose(solvers.top_eigenpairs(operator, 3).values, values[:3], rtol=1e-5)
    solution = solvers.conjugate_gradient(operator.plus_diagonal(1), Y)
    assert solution.x.dtype == np.float32
    np.testing.assert_allclose(solution.x, RIDGE_SOLUTION, atol=1e-5)
    assert np.asarray(solvers.pivoted_cholesky(operator, 5).factor).any(0).sum() == 3
    estimate = solvers.log_determinant(operator, 1.0, steps=8)
    assert estimate.value == pytest.approx(np.log1p(values).sum(), rel=1e-4)
    a, b = np.diag([1.0, 2, 3]), np.cov((LATENT + 3e3 * LATENT[:, :1]).T)
    expected = scipy.linalg.eigh(a, b)[0][::-1]
    np.testing.assert_allclose(solvers.generalized_eigh(a, b)[0][:2], expected[:2], rtol=1e-4)


def test_conjugate_gradient_with_fixed_dtype_operator_reports_failure():
    class Operator(eqx.Module):
        matrix: jax.Array
        shape, dtype = (64, 64), np.dtype(np.float32)

        def __matmul__(self, v):
            return jnp.matmul(self.matrix, v, precision="highest")

    operator = Operator(jnp.asarray(LINEAR_MATRIX + np.eye(64)))
    assert not solvers.conjugate_gradient(operator, Y).record.converged


def test_leave_one_out_beyond_float32_range_matches_float64():
    actual = models.leave_one_out(jk.kernels.RBF(1e-80), LATENT[:, :1] * 1e40, Y, [0.5, 1])
    inverse = np.linalg.inv(rbf_kernel(LATENT[:, :1], gamma=1) + np.eye(64))
    np.testing.assert_allclose(actual[1], inverse @ Y / inverse.diagonal(), atol=1e-5)


def test_fourier_features_of_distant_clusters_are_translation_invariant():
    x = np.vstack([LATENT, LATENT + 1e8])
    features = np.float64(models.fit_random_fourier_features(jk.kernels.RBF(0.5), x).transform(x))
    near_features, far_features = features[:64], features[64:]
    np.testing.assert_allclose(
        far_features @ far_features.T, near_features @ near_features.T, atol=1e-4
    )


@pytest.mark.parametrize(("kernel", "scale"), [("linear", 1e12), ("precomputed", 1e4)])
def test_kernel_discriminant_with_wide_column_matches_lda(kernel, scale):
    x = LATENT * [1, 1, scale]
    fit_input = x @ x.T if kernel == "precomputed" else x
    actual = jk.KernelDiscriminant(kernel=kernel).fit(fit_input, Y > 0).predict_proba(fit_input)
    expected = LinearDiscriminantAnalysis(solver="eigen").fit(LATENT, Y > 0).predict_proba(LATENT)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_target_class_discriminant_with_wide_column_is_scale_invariant():
    def compute_decisions(x):
        model = jk.TargetClassDiscriminant(3, kernel="precomputed", alpha=1e-6)
        return model.fit(x @ x.T, Y > 0).decision_function(x @ x.T)

    np.testing.assert_allclose(
        compute_decisions(LATENT * [1, 1, 1e3]), compute_decisions(LATENT), atol=1e-3
    )


def test_float64_model_under_transforms_predicts_in_float64():
    model = models.fit_kernel_ridge(LINEAR, YEARS, Y)

    def predict_one(point):
        return model.predict(point[None])[0]

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(predict_one)))(YEARS[:2])
    np.testing.assert_allclose(values, (LINEAR_MATRIX @ RIDGE_SOLUTION)[:2], atol=1e-5)
    np.testing.assert_allclose(gradients[0], RIDGE_SOLUTION @ YEARS, atol=1e-5)
