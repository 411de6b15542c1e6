"""MMD, HSIC, leave-one-out residuals and kernel learning, against dense formulas."""

import equinox as eqx
import jax
import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

import jaxkern as jk
from jaxkern import models
from jaxkern.models.ridge.leave_one_out import select_alpha
from tests.marks import mark_slow_except

RBF = jk.kernels.RBF


def center_matrix(matrix):
    return matrix - matrix.mean(0) - matrix.mean(1)[:, None] + matrix.mean()


def compute_dense_mmd(x, y):
    within = ((rbf_kernel(z, gamma=0.5).sum() - len(z)) / (len(z) * (len(z) - 1)) for z in (x, y))
    return sum(within) - 2 * rbf_kernel(x, y, gamma=0.5).mean()


def test_mmd_and_mmd_test_on_normal_samples_match_dense_formula(platform, rng):
    x, y = rng.normal(size=(90, 2)), rng.normal(size=(60, 2))
    assert models.mmd(RBF(0.5), x, y) == pytest.approx(compute_dense_mmd(x, y), abs=1e-6)
    same, shifted = (models.mmd_test(RBF(0.5), x, y + shift, permutations=511) for shift in (0, 1))
    assert shifted.statistic == pytest.approx(compute_dense_mmd(x, y + 1), abs=1e-6)
    assert (shifted.p_value, len(shifted.null)) == (1 / 512, 511)
    assert same.p_value > 0.05
    pooled = np.vstack([x, y])
    null = [compute_dense_mmd(*np.split(rng.permutation(pooled), [90])) for _ in range(300)]
    assert abs(same.null.mean()) < 0.2 * np.std(null)
    assert same.null.std() == pytest.approx(np.std(null), rel=0.3)


def test_mmd_test_with_tied_statistics_has_p_value_one():
    x = np.arange(70) % 2
    assert models.mmd_test(RBF(0.5), x, x[:30]).p_value == 1


def test_hsic_and_alignment_on_dependent_samples_match_dense_formula(platform, rng):
    x = rng.normal(size=(150, 3))
    y = x[:, :2] ** 2 + rng.normal(size=(150, 2))
    a, b = center_matrix(rbf_kernel(x, gamma=0.3)), center_matrix(laplacian_kernel(y, gamma=0.2))
    arguments = RBF(0.3), x, jk.kernels.Laplacian(0.2), y
    assert models.hsic(*arguments) == pytest.approx((a * b).mean(), rel=1e-4)
    expected = (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b)
    assert models.alignment(*arguments) == pytest.approx(expected, rel=1e-4)
    assert abs(models.alignment(RBF(0.3), x, jk.kernels.Laplacian(0.2), 0 * y)) < 1e-5
    with pytest.raises(ValueError, match="must be paired"):
        models.hsic(RBF(), x, RBF(), y[:9])


def test_leave_one_out_and_select_alpha_with_weights_match_refits(rng):
    x, y, weights = rng.normal(size=(25, 2)), rng.normal(size=(25, 2)), rng.uniform(0.5, 2, 25)

    def compute_refit_residual(alpha, i):
        is_training = np.arange(25) != i
        model = KernelRidge(alpha=alpha, kernel="rbf", gamma=0.5).fit(
            x[is_training], y[is_training], weights[is_training]
        )
        return y[i] - model.predict(x[i : i + 1])[0]

    expected = [[compute_refit_residual(alpha, i) for i in range(25)] for alpha in (0.1, 2)]
    for alphas, residuals in [([0.1, 2], expected), (2, expected[1])]:
        actual = models.leave_one_out(RBF(0.5), x, y, alphas, sample_weight=weights)
        np.testing.assert_allclose(actual, residuals, atol=2e-4)
    expected_errors = np.square(expected).mean(2) @ weights / weights.sum()
    selection = select_alpha(RBF(0.5), x, y, [0.1, 2], sample_weight=weights)
    np.testing.assert_allclose(selection.errors, expected_errors, rtol=1e-3)
    assert selection.alpha == [0.1, 2][expected_errors.argmin()]


@pytest.mark.parametrize(
    "objective", mark_slow_except(["alignment", "leave_one_out"], ["alignment"])
)
def test_learn_kernel_with_one_relevant_feature_increases_its_gamma(objective, rng):
    x = rng.normal(size=(120, 3))
    y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=120)
    kernel, alpha, losses = models.learn_kernel(RBF([0.5] * 3), x, y, objective, steps=80)
    assert losses[-1] < 0.8 * losses[0]
    assert (kernel.gamma > 0).all()
    assert kernel.gamma[0] > 5 * kernel.gamma[1:].max()
    assert 0 < alpha < 1 or objective == "alignment"


@pytest.mark.slow
def test_learn_kernel_with_deep_kernel_increases_alignment(rng):
    x = rng.normal(size=(120, 2))
    kernel = RBF(1.0).on(eqx.nn.MLP(2, 2, 16, 1, key=jax.random.key(0)))
    y = np.sign(x.prod(1))
    learned = models.learn_kernel(kernel, x, y).kernel
    a, b = center_matrix(np.asarray(jk.gram(learned, x), float)), center_matrix(np.outer(y, y))
    assert (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b) > 0.7
    with pytest.raises(ValueError, match="gamma needs a value"):
        models.learn_kernel(RBF(), x, y)
