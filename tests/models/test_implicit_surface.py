"""Jacobian kernel PCA, against float64 NumPy and SciPy, and on known shapes."""

import pickle

import jax
import numpy as np
import pytest
from scipy import linalg, optimize
from scipy.spatial import KDTree
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import PolynomialFeatures

import jaxkern as jk
from bench.workloads import conics
from jaxkern.models import fit_jacobian_kernel_pca
from jaxkern.models.implicit_surface import fit_methods, point_features
from tests.marks import mark_slow_except

pytestmark = pytest.mark.filterwarnings("error")
ANGLES = np.linspace(0, 2 * np.pi, 200, endpoint=False)
KERNEL_WEIGHTS = np.sqrt([1, 2, 2, 1, 2, 1])


def fit_estimator(x, covariances=None, **options):
    return jk.JacobianKernelPCA(random_state=0, **options).fit(x, covariances=covariances)


def create_ellipse(t):
    z = (3 * np.cos(t) + 1j * np.sin(t)) * np.exp(2j) + (10 - 4j)
    return np.c_[z.real, z.imag]


def compute_features(z):
    (u, v), one = z.T, np.ones(len(z))
    gradients = [[0 * u, one, 0 * u, 2 * u, v, 0 * u], [0 * u, 0 * u, one, 0 * u, u, 2 * v]]
    values = PolynomialFeatures().fit_transform(z)
    return values * KERNEL_WEIGHTS, np.transpose(gradients, (2, 0, 1)) * KERNEL_WEIGHTS


def compute_expected_distances(x, method):
    """Return the distances to the fit of `method`, computed from its definition in float64."""
    scale = (x - x.mean(0)).std()
    features, jacobians = compute_features((x - x.mean(0)) / scale)

    def fit_weighted(weights):
        return np.linalg.svd(features * np.sqrt(weights)[:, None])[2][-1]

    def compute_log_cosh_weights(r):
        z = r / (1.4826 * np.median(abs(r)))
        return np.tanh(z) / z

    def compute_squared_gradients(a):
        return ((jacobians @ a) ** 2).sum(1)

    def compute_signed_distances(a):
        return features @ a / np.sqrt(compute_squared_gradients(a))

    a = linalg.eigh(np.einsum("nar,nas->rs", jacobians, jacobians), features.T @ features)[1][:, -1]
    a = fit_weighted(np.ones(len(x))) if method in ("kpca", "m") else a
    a = (
        fit_weighted(np.linalg.det(jacobians @ jacobians.mT) ** -0.5)
        if method == "euclideanization"
        else a
    )
    a = (
        optimize.least_squares(compute_signed_distances, a, ftol=1e-14).x
        if method == "exact"
        else a
    )
    weights = {
        "jacobian": lambda a: 1 / compute_squared_gradients(a),
        "m": lambda a: compute_log_cosh_weights(features @ a),
        "mj": lambda a: (
            compute_log_cosh_weights(compute_signed_distances(a)) / compute_squared_gradients(a)
        ),
        "lav": lambda a: (
            1 / (compute_squared_gradients(a) * np.sqrt(compute_signed_distances(a) ** 2 + 1e-6))
        ),
    }
    for _ in range(300 * (method in weights)):
        a = fit_weighted(weights[method](a))
    return abs(compute_signed_distances(a)) * scale


@pytest.mark.parametrize(
    "method",
    mark_slow_except(
        ["kpca", "euclideanization", "taubin", "jacobian", "exact", "m", "mj", "lav"], ["kpca", "m"]
    ),
)
def test_refit_on_parabola_matches_float64_reference(method, platform):
    x = conics.generate_parabolas(1, 0.02).points[0]
    model = fit_estimator(x, method=method, max_iter=300)
    np.testing.assert_allclose(model.distance(x), compute_expected_distances(x, method), atol=2e-4)


@pytest.mark.parametrize(
    ("method", "bound"), [("rs*", 0.6), pytest.param("rs", 1.5 * 1.38, marks=pytest.mark.slow)]
)
def test_vmapped_float32_fit_with_half_outliers_has_small_median_error(method, bound, platform):
    trials = conics.generate_half_ellipses(40, 0.5)
    fit = jax.jit(jax.vmap(lambda x: fit_jacobian_kernel_pca(None, x, method=method)))
    models = jax.device_get(fit(np.float32(trials.points)))
    single_models = [jax.tree.map(lambda array, i=i: array[i], models) for i in range(40)]
    assert (
        np.median(trials.compute_errors([model.compute_polynomial()[0] for model in single_models]))
        < bound
    )
    centers = jax.vmap(lambda model: model.compute_ellipse().centre)(models)
    np.testing.assert_allclose(
        centers, [model.compute_ellipse().centre for model in single_models], rtol=1e-3
    )


@pytest.mark.parametrize(
    ("dtype", "factor", "offset"),
    [
        (np.float32, 1, 0),
        pytest.param(np.float32, 1e-20, 0, marks=pytest.mark.slow),
        pytest.param(np.float64, 1e30, 0, marks=pytest.mark.slow),
        pytest.param(np.float64, 1, 1.7e9, marks=pytest.mark.slow),
    ],
)
def test_fit_without_noise_and_with_gross_outliers_recovers_ellipse(dtype, factor, offset):
    x = create_ellipse(ANGLES)
    x[:40] = np.random.default_rng(0).normal(size=(40, 2)) * np.logspace(2, 25, 40)[:, None]
    model = fit_estimator(dtype(x * factor + offset))
    center, axes, angle, _ = model.ellipse_
    np.testing.assert_allclose(
        [*(center - offset) / factor, *axes / factor, angle], [10, -4, 3, 1, 2], atol=1e-4
    )
    assert model.inlier_mask_.tolist() == [False] * 40 + [True] * 160
    assert 0 < model.scale_ < 1e-4 * factor


@pytest.mark.parametrize(
    ("centers", "deviation"),
    [
        ([[13, -4]], 0.05),
        pytest.param([[10, -4]], 0.001, marks=pytest.mark.slow),
        pytest.param([[7, -6]], 0.3, marks=pytest.mark.slow),
        pytest.param([[1e4, 1e4]], 1, marks=pytest.mark.slow),
        pytest.param([[10, -4], [13, -2], [7, -7]], 0.05, marks=pytest.mark.slow),
        (np.c_[np.linspace(5, 15, 10), np.tile([0, -8], 5)], 0.01),
    ],
)
def test_fit_with_clustered_outliers_recovers_ellipse(centers, deviation):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = create_ellipse(rng.uniform(0, 2 * np.pi, 200)) + rng.normal(0, 0.05, (200, 2))
        x[:90] = rng.normal(np.resize(centers, (90, 2)), deviation)
        model = fit_estimator(x)
        assert model.distance(create_ellipse(ANGLES)).max() < 0.07
        assert model.scale_ == pytest.approx(0.05, 0.3)
        assert not model.inlier_mask_[:90].any()


def test_fit_with_dense_arc_of_inliers_matches_exact_fit(rng):
    x = create_ellipse(np.r_[rng.uniform(0, 0.2, 100), ANGLES[::2]]) + rng.normal(0, 0.05, (200, 2))
    np.testing.assert_allclose(
        fit_estimator(x).distance(x), compute_expected_distances(x, "exact"), atol=5e-3
    )


def test_unpickled_estimator_attributes_and_projection_match_reference(rng, platform):
    x = create_ellipse(ANGLES) + 0.02 * rng.standard_normal((200, 2))
    model = pickle.loads(pickle.dumps(fit_estimator(x)))
    assert model.scale_ == pytest.approx(0.02, 0.15)
    np.testing.assert_array_equal(clone(model).fit(x).coef_, model.coef_)
    np.testing.assert_array_equal(model.powers_, PolynomialFeatures().fit(x).powers_)
    values, gradients = (part / KERNEL_WEIGHTS @ model.coef_ for part in compute_features(x))
    expected = values / np.linalg.norm(gradients, axis=1)
    np.testing.assert_allclose(model.distance(x, signed=True), expected, atol=1e-6)
    assert model.distance([[10, -4]], signed=True) < -1

    center, (a, b), angle, _ = model.ellipse_
    t = np.linspace(0, 2 * np.pi, 50_000)
    z = (a * np.cos(t) + 1j * b * np.sin(t)) * np.exp(1j * angle) + center @ [1, 1j]
    queries = center + rng.normal(size=(200, 2)) * np.logspace(-3, 2, 200)[:, None]
    nearest = model.project(queries)
    assert model.distance(nearest).max() < 1e-8
    brute_force = KDTree(np.c_[z.real, z.imag]).query(queries)[0]
    np.testing.assert_allclose(np.linalg.norm(nearest - queries, axis=1), brute_force, atol=1e-5)


def test_fit_with_covariances_minimizes_weighted_distances(rng):
    rotations = np.linalg.qr(rng.normal(size=(200, 2, 2)))[0]
    roots = rotations * 10 ** rng.uniform(-3, -1.5, (200, 1, 2))
    x = create_ellipse(ANGLES) + (roots @ rng.normal(size=(200, 2, 1)))[..., 0]
    model = fit_estimator(x, roots @ roots.mT, method="exact")
    (features, jacobians) = compute_features(x)
    best = optimize.least_squares(
        lambda a: features @ a / np.linalg.norm(roots.mT @ jacobians @ a, axis=1),
        model.coef_ / KERNEL_WEIGHTS,
    )
    np.testing.assert_allclose(model.distance(x, roots @ roots.mT), abs(best.fun), atol=2e-3)
    assert model.scale_ == pytest.approx(1, 0.2)


@pytest.mark.slow
def test_fit_with_chunks_and_subsampled_search_matches_exact_fit(monkeypatch):
    x = conics.generate_half_ellipses(1, 0, 1500).points[0]
    for module, name in [
        (point_features, "_MAX_CACHED_ENTRIES"),
        (point_features, "_CHUNK_ENTRIES"),
    ]:
        monkeypatch.setattr(module, name, 6000)
    monkeypatch.setattr(fit_methods, "_MAX_SEARCH_POINTS", 300)
    np.testing.assert_allclose(
        fit_estimator(x).distance(x), compute_expected_distances(x, "exact"), atol=0.05
    )


@pytest.mark.slow
def test_fit_of_circle_with_codimension_two_selects_five_equations(rng, platform):
    circle = (
        np.c_[np.cos(ANGLES), np.sin(ANGLES), 0 * ANGLES] @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    )
    x = circle + 0.02 * rng.standard_normal(circle.shape)
    x[::4] = rng.uniform(-1.5, 1.5, (50, 3))
    model = fit_estimator(x, codimension=2)
    assert model.coef_.shape == (5, 10)
    assert model.distance(circle).mean() < 0.008
    assert model.distance([[0, 0, 0]]) > 0.5
    np.testing.assert_allclose(model.project(1.5 * circle), circle, atol=0.04)


@pytest.mark.slow
def test_fit_of_star_with_rbf_kernel_has_no_spurious_branch(rng, platform):
    star = (1 + 0.3 * np.cos(5 * ANGLES))[:, None] * np.c_[np.cos(ANGLES), np.sin(ANGLES)]
    model = fit_estimator(
        star + 0.03 * rng.standard_normal(star.shape), kernel="rbf", gamma=2, alpha=3e-3
    )
    assert model.distance(star).mean() < 0.025
    projections = model.project(rng.uniform(-1.5, 1.5, (64, 2)))
    assert KDTree(star).query(projections)[0].max() < 0.12
    assert (model.n_trials_, model.confidence_, hasattr(model, "coef_")) == (0, 0, False)


@pytest.mark.slow
def test_fit_limited_by_max_trials_uses_m_estimator_and_reports_low_confidence(rng):
    sphere = rng.normal(size=(1000, 5))
    sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
    x = sphere + 0.02 * rng.standard_normal(sphere.shape)
    x[:400] = rng.uniform(-1.5, 1.5, (400, 5))
    model = fit_estimator(np.float32(x), max_trials=100)
    assert model.distance(sphere).mean() < 0.006
    assert (model.n_trials_, model.confidence_) == (100, pytest.approx(100 / 2**20, 1e-3))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (create_ellipse(ANGLES[:4]), {}, "at least 5 points"),
        (np.ones((200, 2)), {}, "Many such curves"),
        (np.c_[ANGLES, 3 * ANGLES + 1], {}, "Many such curves"),
        (create_ellipse(ANGLES), {"method": "best"}, "method must be"),
        (create_ellipse(ANGLES), {"kernel": "rbf", "method": "exact"}, "spurious branches"),
        (create_ellipse(ANGLES), {"kernel": "laplacian"}, "no derivative"),
        (create_ellipse(ANGLES), {"codimension": 3}, "codimension"),
        (create_ellipse(ANGLES), {"covariances": np.diag([1, -1])}, "positive definite"),
        (np.ones((5, 100)), {}, "at most 1,000"),
    ],
)
def test_fit_with_invalid_input_raises_value_error(x, options, message):
    with pytest.raises(ValueError, match=message):
        fit_estimator(x, **options)


@pytest.mark.slow
def test_pure_fit_of_degenerate_points_is_finite_and_undetermined():
    for x in (np.ones((64, 2)), np.c_[ANGLES, 3 * ANGLES + 1][:64]):
        model = fit_jacobian_kernel_pca(None, x)
        assert not model.is_determined
        assert all(
            np.isfinite(leaf).all() for leaf in jax.tree.leaves((model, model.compute_ellipse()))
        )
        assert model.distance(x).max() < 1e-3


def test_ellipse_attribute_exists_for_five_points_but_not_for_hyperbola():
    np.testing.assert_allclose(
        fit_estimator(create_ellipse(ANGLES[::40])).ellipse_.axes, [3, 1], 1e-8
    )
    assert not hasattr(fit_estimator(np.c_[ANGLES + 1, 1 / (ANGLES + 1)]), "ellipse_")


def test_fit_reaching_max_iter_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert (
            fit_estimator(
                conics.generate_parabolas(1, 0.3).points[0], method="jacobian", max_iter=1
            ).n_iter_
            == 1
        )


def test_fit_of_pixel_coordinates_does_not_collapse_to_rows():
    u = np.arange(-100, 100.0)
    for v in (np.sqrt(1000**2 - u * u), 6 * (u / 100) ** 2):
        model = fit_estimator(np.c_[u, v.round()])
        assert model.distance(np.c_[u, v]).mean() < 0.15
        assert model.inlier_mask_.all()


def test_fit_with_repeated_sentinel_counts_it_once(rng):
    x = create_ellipse(ANGLES) + 0.02 * rng.standard_normal((200, 2))
    x[rng.random(200) < 0.6] = 0
    np.testing.assert_allclose(fit_estimator(x).ellipse_.axes, [3, 1], atol=0.02)


@pytest.mark.slow
def test_fit_in_new_size_bucket_reuses_stages_on_subsample(rng, compilations):
    x = create_ellipse(rng.uniform(0, 6, 6000)) + 0.02 * rng.standard_normal((6000, 2))
    fit_estimator(x[:5000])
    compilations.clear()
    fit_estimator(x[:4900])
    assert compilations == []
    assert fit_estimator(x).scale_ == pytest.approx(0.02, rel=0.05)
    stages = "_build_model", "_optimize_all_points", "_prepare_points", "_subsample_points"
    assert sorted(compilations) == [f"jit({name})" for name in stages]
