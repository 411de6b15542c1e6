"""The pure SVM functions, against LIBSVM and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import svm
from sklearn.datasets import make_blobs, make_moons

import jaxkern as jk
from jaxkern.models.svm import one_vs_one
from tests.marks import mark_slow_except

RBF = jk.kernels.RBF


def generate_noisy_data(rng, n=60):
    x = rng.normal(size=(n, 2))
    return x, x[:, 0] * x[:, 1] + 0.3 * rng.normal(size=n)


def generate_blobs(sizes=(50, 70, 30, 60)):
    x, y = make_blobs(list(sizes), 3, cluster_std=4, random_state=1)
    return x.astype(np.float32), 3 * y - 2


@pytest.mark.parametrize("method", ["decomposition", "projected_gradient"])
def test_fit_svc_batched_pairs_match_libsvm(method, platform, small_blocks):
    x, y = generate_blobs()
    model = jk.models.fit_svc(RBF(0.05), x, y, 2.0, method=method, tol=1e-4)
    reference = svm.SVC(C=2, gamma=0.05, tol=1e-6, decision_function_shape="ovo").fit(x, y)
    assert model.record.converged.all()
    np.testing.assert_allclose(
        model.decision_function(x + 1), reference.decision_function(x + 1), atol=2e-3
    )
    np.testing.assert_array_equal(model.predict(x), reference.predict(x))
    assert model.decision_function(x[:0]).shape == (0, 6)


def test_fit_svc_unequal_class_sizes_use_separate_batches(monkeypatch):
    monkeypatch.setattr(one_vs_one, "_MIN_PADDING_SAVED", 100)
    x, y = generate_blobs((10, 300, 12, 9))
    shapes = [
        batch.row_indices.shape
        for batch in one_vs_one.OneVsOneIndex.from_labels((y + 2) // 3, 4).batches
    ]
    assert shapes == [(3, 331), (3, 64)]
    model = jk.models.fit_svc(RBF(0.05), x, y, tol=1e-4)
    reference = svm.SVC(gamma=0.05, tol=1e-6, decision_function_shape="ovo").fit(x, y)
    np.testing.assert_allclose(
        model.decision_function(x), reference.decision_function(x), atol=2e-3
    )


def test_fit_svc_traced_arguments_match_libsvm(platform):
    x, y = generate_blobs()

    @jax.jit
    def fit_and_predict(kernel, x, y, C, weights):
        model = jk.models.fit_svc(kernel, x, y, C, sample_weight=weights, classes=[-2, 1, 4, 7])
        return model, model.predict(x)

    weights = np.linspace(0, 2, len(x), dtype=np.float32)
    model, labels = fit_and_predict(RBF(0.05), x, y, 2.0, weights)
    reference = svm.SVC(C=2, gamma=0.05).fit(x, y, weights)
    np.testing.assert_array_equal(labels, reference.predict(x))
    np.testing.assert_allclose(model.intercept, reference.intercept_, atol=5e-3)
    invalid_model, _ = fit_and_predict(RBF(0.05), x, y + 1, 2.0, weights)
    assert np.isnan(invalid_model.intercept).all()
    assert not invalid_model.record.converged.any()


@pytest.mark.slow
def test_fit_svc_vmap_over_labels_and_costs_matches_libsvm(rng):
    x, _ = generate_noisy_data(rng)
    labels, costs = rng.integers(0, 2, (3, len(x))), np.array([0.1, 1, 10])
    actual = jax.vmap(lambda y, C: jk.models.fit_svc(RBF(1.0), x, y, C).decision_function(x))(
        labels, costs
    )
    for y, C, decisions in zip(labels, costs, actual, strict=True):
        np.testing.assert_allclose(
            decisions, svm.SVC(C=C, gamma=1).fit(x, y).decision_function(x), atol=5e-3
        )


def test_fit_svr_pytree_points_with_custom_kernel_match_libsvm(rng):
    x, y = generate_noisy_data(rng)
    kernel = jk.kernels.Custom(lambda p, q: jnp.exp(-abs(p["a"] - q["a"]) - (p["b"] - q["b"]) ** 2))
    points = {"a": x[:, 0], "b": x[:, 1]}
    gram = np.exp(-abs(x[:, :1] - x[:, 0]) - (x[:, 1:] - x[:, 1]) ** 2)
    expected = svm.SVR(kernel="precomputed").fit(gram, y).predict(gram)
    np.testing.assert_allclose(
        jk.models.fit_svr(kernel, points, y).predict(points), expected, atol=5e-3
    )
    np.testing.assert_allclose(
        jk.models.fit_svr("precomputed", gram, y).predict(gram), expected, atol=5e-3
    )


@pytest.mark.slow
def test_fit_svc_many_features_match_libsvm(platform, rng):
    x, y = rng.normal(size=(150, 2100)).astype(np.float32), rng.integers(0, 3, 150)
    expected = svm.SVC(gamma="auto", decision_function_shape="ovo").fit(x, y).decision_function(x)
    np.testing.assert_allclose(
        jk.models.fit_svc(RBF(), x, y).decision_function(x), expected, atol=5e-3
    )


def test_fit_svc_offset_points_are_copied_at_full_precision(rng):
    x, y = generate_noisy_data(rng)
    expected = svm.SVC(gamma=1).fit(x, y > 0).decision_function(x)
    shifted = x + 1.7e9
    model = jk.models.fit_svc(RBF(1.0), shifted, y > 0)
    shifted[:] = 0
    np.testing.assert_allclose(model.decision_function(x + 1.7e9), expected, atol=5e-3)


SMALL_TOL = {"tol": 1e-10}
FITS = {
    "svc": lambda k, x, y, s: jk.models.fit_svc(k, x, y > 0, 4 * s, **SMALL_TOL),
    "svc, three classes": lambda k, x, y, s: jk.models.fit_svc(
        k, x, np.digitize(y, [-0.3, 0.3]), s, **SMALL_TOL
    ),
    "svc, none free": lambda k, x, y, s: jk.models.fit_svc(
        k, x, y > np.median(y), s / 100, **SMALL_TOL
    ),
    "svc, hard": lambda k, x, y, s: jk.models.fit_svc(s * k, x, x[:, 0] > 0, np.inf, **SMALL_TOL),
    "nu_svc": lambda k, x, y, s: jk.models.fit_nu_svc(k, x, y > 0, s, **SMALL_TOL),
    "svr": lambda k, x, y, s: jk.models.fit_svr(k, x, s * y, 3 * s, s / 4, **SMALL_TOL),
    "nu_svr": lambda k, x, y, s: jk.models.fit_nu_svr(k, x, y, 3 * s, s, **SMALL_TOL),
    "one_class": lambda k, x, y, s: jk.models.fit_one_class_svm(k, x, s, **SMALL_TOL),
}


@pytest.mark.parametrize("name", mark_slow_except(FITS, ["svc", "svr"]))
def test_implicit_gradients_match_finite_differences(name, rng):
    x, y = generate_noisy_data(rng)
    x_test = rng.normal(size=(7, 2))

    def compute_loss(theta):
        kernel = RBF(theta[0]).rescaled(theta[1:3])
        return jnp.sin(FITS[name](kernel, x, y, theta[3]).decision_function(x_test)).sum()

    with jax.enable_x64():
        theta, step = np.array([0.7, 1.2, 0.8, 0.47]), 1e-6
        value_and_grad = jax.jit(jax.value_and_grad(compute_loss))
        values = [
            [value_and_grad(theta + sign * offset)[0] for sign in (1, -1)]
            for offset in step * np.eye(4)
        ]
        expected = -np.diff(values)[:, 0] / (2 * step)
        np.testing.assert_allclose(value_and_grad(theta)[1], expected, rtol=2e-3, atol=3e-4)
    assert abs(expected).max() > 1e-2


@pytest.mark.slow
def test_implicit_gradients_at_default_tol_match_finite_differences(rng):
    (x, y), x_test = make_moons(1000, noise=0.3, random_state=0), rng.normal(size=(7, 2))
    values = [
        svm.SVC(C=10, gamma=2 + h, tol=1e-10).fit(x, y).decision_function(x_test).sum()
        for h in (-1e-3, 1e-3)
    ]
    with jax.enable_x64():
        actual = jax.grad(
            lambda g: jk.models.fit_svc(RBF(g), x, y, 10.0).decision_function(x_test).sum()
        )(2.0)
    assert float(actual) == pytest.approx(np.diff(values)[0] / 2e-3, rel=0.03)


def test_fit_svc_preserves_64_bit_labels(rng):
    x = generate_noisy_data(rng)[0]
    for labels in ([0.1, 0.3], [2**40, 2**40 + 1]):
        y = np.where(x[:, 0] > 0, *labels)
        assert (jk.models.fit_svc(RBF(1.0), x, y, 100).predict(x) == y).all()


@pytest.mark.slow
def test_implicit_gradients_float32_duplicate_points_match_finite_differences(platform, rng):
    x, y = generate_noisy_data(rng)
    x, y = np.tile(x, (2, 1)), np.tile(y > 0, 2)

    def compute_expected(gamma, C):
        return svm.SVC(C=C, gamma=gamma, tol=1e-9).fit(x, y).decision_function(x[:9]).sum()

    def compute_actual(gamma, C):
        return jk.models.fit_svc(RBF(gamma), x, y, C, tol=1e-4).decision_function(x[:9]).sum()

    h = 1e-3
    expected = [
        compute_expected(1 + h, 2) - compute_expected(1 - h, 2),
        compute_expected(1, 2 + h) - compute_expected(1, 2 - h),
    ]
    np.testing.assert_allclose(
        jax.grad(compute_actual, (0, 1))(1.0, 2.0), np.divide(expected, 2 * h), rtol=3e-2, atol=3e-3
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [0, 1, 1]}, r"x has 4 points, but y has shape \(3,\)"),
        ({"y": [1, 1, 1, 1]}, "at least two classes"),
        ({"y": [0, 1, np.nan, 1]}, "y contains NaN or infinity, first in row 2"),
        ({"x": [[0], [1], [np.nan], [3]]}, "x contains NaN or infinity, first in row 2"),
        ({"C": 0}, "C must be a positive number"),
        ({"C": np.nan}, "C must be a positive number"),
        ({"sample_weight": [1, 1, -1, 1]}, "no negative entries"),
        ({"sample_weight": [1, 0, 1, 0]}, "at least two classes"),
        ({"classes": [0, 2]}, "not among the classes"),
        ({"start": np.zeros((3, 1))}, "start must be the coefficients"),
        ({"kernel": "precomputed"}, "must be square"),
    ],
)
def test_fit_svc_invalid_input_raises(change, message):
    arguments = {"kernel": RBF(), "x": [[0], [1], [2], [3]], "y": [0, 1, 0, 1]}
    with pytest.raises(ValueError, match=message):
        jk.models.fit_svc(**arguments | change)
