"""Losses, scales, IRLS and RANSAC, against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import optimize, special, stats

import jaxkern as jk
from jaxkern import solvers
from jaxkern.solvers import SolverStatus, losses, ransac_solver
from jaxkern.solvers.callbacks import ModelCallbacks
from jaxkern.support import order_statistics
from jaxkern.support.callables import Function

LINE = np.array([2.0, -1.0])


def create_line_data(rng, n=100, outliers=30):
    design = np.c_[rng.uniform(-1, 1, n), np.ones(n)]
    y = design @ LINE + 0.05 * rng.standard_normal(n)
    y[:outliers] += rng.uniform(1, 20, outliers)
    return design, y


def fit_weighted_line(data, weights, _):
    design, y = data
    return jnp.linalg.solve(design.T * weights @ design, design.T * weights @ y)


def fit_minimal_line(sample):
    return jnp.linalg.solve(*sample)


def compute_residuals(data, line):
    return data[1] - data[0] @ line


def test_log_cosh_extreme_arguments_matches_definition():
    z = np.float32([0, 1e-12, 1e-3, 0.9, 1.1, -30, 1e30])
    expected = [0, 5e-25, 5e-7, *np.log(np.cosh([0.9, 1.1, 30])), 1e30]
    np.testing.assert_allclose(solvers.log_cosh(z), expected, rtol=1e-6)
    weights = losses.compute_irls_weights(solvers.log_cosh, z)
    np.testing.assert_allclose(weights, [1, *np.tanh(z[1:]) / z[1:]], rtol=1e-6)


@given(
    arrays(np.float32, 9, elements=st.integers(-50, 50)), arrays(int, 9, elements=st.integers(0, 3))
)
def test_weighted_median_integer_weights_act_as_repeats(values, counts):
    counts[0] += 1
    assert order_statistics.compute_weighted_median(values / 8, np.float32(counts)) == np.median(
        np.repeat(values / 8, counts)
    )


def test_scale_estimators_normal_residuals_match_definitions(rng, platform):
    residuals = 3 * rng.standard_normal((500, 3))
    squared = (residuals**2).sum(1)
    assert solvers.mad_scale(residuals) == pytest.approx(1.4826 * np.median(abs(residuals)), 1e-5)
    expected = np.sqrt(np.median(squared) / stats.chi2.median(3))
    assert solvers.chi_square_scale(squared, 3) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("log_cosh", lambda z: np.logaddexp(z, -z)),
        ("huber", lambda z: special.huber(1.345, z)),
        ("absolute", lambda z: np.sqrt(z * z + 1e-3)),
    ],
)
def test_irls_fixed_scale_matches_scipy_minimum(name, loss, rng, platform):
    data = create_line_data(rng)
    with jax.enable_x64():
        result = solvers.irls(
            fit_weighted_line,
            compute_residuals,
            data,
            np.zeros(2),
            loss=name,
            scale=0.1,
            max_iter=500,
        )
    expected = optimize.minimize(lambda line: loss(compute_residuals(data, line) / 0.1).sum(), LINE)
    assert result.record.converged
    np.testing.assert_allclose(result.model, expected.x, atol=1e-4)


def test_irls_default_scale_matches_mad_and_reports_status(rng):
    data = create_line_data(rng, outliers=10)
    result = solvers.irls(fit_weighted_line, compute_residuals, data, np.zeros(2))
    assert result.scale == pytest.approx(
        1.4826 * np.median(abs(compute_residuals(data, result.model))), 1e-4
    )
    assert result.weights[:10].max() < 0.1
    truncated = solvers.irls(
        fit_weighted_line, compute_residuals, data, np.zeros(2), max_iter=1
    ).record
    assert (truncated.converged, truncated.iterations) == (False, 1)
    assert truncated.get_worst_status() is SolverStatus.MAX_ITER_REACHED
    exact = solvers.irls(
        fit_weighted_line, compute_residuals, (data[0], data[0] @ LINE), np.zeros(2)
    )
    assert exact.record.converged
    np.testing.assert_allclose(exact.model, LINE, atol=1e-5)


def test_irls_changed_closure_variable_uses_new_value():
    def compute_mean(_, weights, previous):
        return weights @ values / weights.sum()

    def compute_deviations(_, center):
        return values - center

    for shift in (0, 5):
        values = np.arange(3.0) + shift
        assert solvers.irls(compute_mean, compute_deviations, None, 0.0).model == pytest.approx(
            1 + shift, abs=0.01
        )


def test_residual_norms_of_huge_vectors_do_not_overflow():
    callbacks = ModelCallbacks(Function(jnp.mean), Function(jnp.subtract))
    norms = callbacks.compute_residual_norms(np.float32([[3e20, 4e20], [0, 0], [np.inf, 1]]), 0.0)
    np.testing.assert_allclose(norms, [5e20, 0, np.inf], rtol=1e-6)


def test_trial_count_known_cases_match_formula():
    assert [solvers.trial_count(5), solvers.trial_count(2, 0.99, 0.3)] == [218, 7]
    assert solvers.trial_count(20) == pytest.approx(7.24e6, 1e-2)
    with pytest.raises(ValueError, match="confidence"):
        solvers.trial_count(5, confidence=1)


@pytest.mark.parametrize(("threshold", "n"), [(None, 100), (0.2, 5000)])
def test_ransac_line_with_outliers_finds_inliers(threshold, n, rng, platform):
    data, weights = create_line_data(rng, n, n * 2 // 5), np.r_[np.ones(n - 5), np.zeros(5)]
    result = solvers.ransac(
        fit_minimal_line, compute_residuals, data, 2, threshold=threshold, sample_weight=weights
    )
    np.testing.assert_allclose(result.model, LINE, atol=0.15)
    assert not result.inliers[: n * 2 // 5].any()
    assert not result.inliers[-5:].any()
    assert result.inliers.mean() > 0.5
    inlier_fraction = 0.5 if threshold is None else int(result.inliers.sum()) / weights.sum()
    assert result.confidence == pytest.approx(
        1 - (1 - inlier_fraction**2) ** solvers.trial_count(2), 1e-5
    )


def test_minimal_samples_with_zero_weights_are_distinct_and_uniform():
    weights = jnp.array([1.0, 0, 1, 1, 1, 0])
    samples = np.sort(ransac_solver._draw_minimal_samples(weights, 3, 4000, jax.random.key(0)))
    unique_samples, counts = np.unique(samples, axis=0, return_counts=True)
    assert unique_samples.tolist() == [[0, 2, 3], [0, 2, 4], [0, 3, 4], [2, 3, 4]]
    assert counts.min() > 900


def test_ransac_fewer_points_than_sample_size_raises():
    with pytest.raises(ValueError, match="at least sample_size=2"):
        solvers.ransac(fit_minimal_line, compute_residuals, (np.ones((1, 2)), np.ones(1)), 2)


def test_robust_ridge_outlying_targets_recovers_function(rng, platform):
    x = rng.uniform(-3, 3, (150, 1))
    y = np.sin(x[:, 0]) + 0.05 * rng.standard_normal(150)
    y[:20] += rng.choice([-1e4, 30], 20)
    model = jk.KernelRidge(0.01, kernel="rbf", gamma=0.5, loss="huber").fit(x, y)
    assert abs(model.predict(x) - np.sin(x[:, 0])).max() < 0.1
    # At the minimum, the ridge balances the clipped residuals.
    clipped = np.clip(y - model.predict(x), -1.345 * model.scale_, 1.345 * model.scale_)
    np.testing.assert_allclose(0.01 * model.dual_coef_, clipped, atol=1e-4)


@pytest.mark.parametrize("loss", ["huber", "absolute"])
@pytest.mark.slow
def test_robust_ridge_underfitted_inliers_are_retained(loss, rng):
    x = rng.uniform(-3, 3, (150, 1))
    for y in (np.maximum(x[:, 0] - 1, 0), np.sin(x[:, 0]) + 0.1 * rng.standard_normal(150)):
        assert jk.KernelRidge(kernel="rbf", loss=loss).fit(x, y).score(x, y) > 0.96


@pytest.mark.parametrize(
    ("name", "value"), [("alpha", -1.0), ("tol", -1.0), ("landmarks", np.array([0, 9]))]
)
def test_robust_ridge_invalid_option_raises_before_iterating(name, value, compilations):
    with pytest.raises(ValueError, match=name):
        jk.models.fit_robust_ridge(jk.kernels.RBF(), np.eye(9), np.ones(9), **{name: value})
    assert not any("_update_state" in name for name in compilations)
