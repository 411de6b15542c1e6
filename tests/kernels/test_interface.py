"""Combining kernels, writing new ones, and checking hyperparameters."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import kernels
from jaxkern.kernels import RBF, Linear, Matern, Sigmoid
from tests import reference


class Coverage(kernels.Kernel):
    """An asymmetric kernel: the overlap of the first image with the blurred second image."""

    sharpness: float = kernels.hyperparameter(1.0)

    def check_shape(self, x):
        if len(x.shape) != 2:
            raise ValueError("Coverage takes images")

    def prepare(self, image):
        return {"mass": image / image.sum(), "blurred": (image + jnp.roll(image, 1, 0)) / 510}

    def pair(self, x, y):
        return jnp.exp(-self.sharpness * jnp.sum(x["mass"] * (1 - y["blurred"])))


def compute_coverage(x, y):
    x, y = x.astype(float), y.astype(float)
    mass, blurred = x / x.sum((1, 2), keepdims=True), (y + np.roll(y, 1, 1)) / 510
    return np.exp(-2 * np.einsum("ihw,jhw->ij", mass, 1 - blurred))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("is_same_data", [True, False])
def test_asymmetric_kernel_on_images_matches_reference(is_same_data, rng):
    x = rng.integers(0, 256, (45, 6, 5), np.uint8)
    y = x if is_same_data else rng.integers(0, 256, (38, 6, 5), np.uint8)
    K, matrix = jk.GramOperator(Coverage(2.0), x, y), compute_coverage(x, y)
    u, v = rng.random(len(x)), rng.random(len(y))
    for actual, expected in [
        (K.dense(), matrix),
        (K.T.dense(), matrix.T),
        (K.T.T @ v, matrix @ v),
        (K.T @ u, matrix.T @ u),
        (K.T.block([3, 1], slice(5, 9)), matrix.T[[3, 1], 5:9]),
        (K.diagonal(), np.diag(matrix)),
        (K.log_sum(0), np.log(matrix.sum(0))),
        (K.centered().sum(0) + 1, 1),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=2e-5)
    with pytest.raises(ValueError, match="takes images"):
        jk.gram(Coverage() + RBF(), x[:, 0])


@pytest.mark.usefixtures("small_tiles")
def test_prepare_with_many_tiles_runs_once_per_point(rng):
    prepared_points = []

    def record_point(point):
        jax.debug.callback(prepared_points.append, point)
        return point

    K = jk.GramOperator((RBF() + Linear()).on(record_point), rng.random((200, 2), np.float32))
    jax.block_until_ready((K @ np.ones(200), K.dense(), K.T.sum(1)))
    assert len(prepared_points) == 200


def test_gram_on_pytree_points_matches_reference(rng):
    x = {"position": rng.random((8, 2)), "category": rng.integers(3, size=8)}
    same_category = kernels.Custom(lambda a, b: a["category"] == b["category"])
    K = jk.gram(RBF(1.0).on(lambda point: point["position"]) * same_category, x)
    expected = reference.create_rbf_case(1.0).compute_expected(x["position"]) * (
        x["category"][:, None] == x["category"]
    )
    np.testing.assert_allclose(K, expected, atol=1e-6)


def test_kernel_algebra_matches_reference(rng):
    x = rng.standard_normal((20, 9))
    a, b = reference.create_rbf_case(0.1), reference.create_matern_case(1.5, 2.0)
    kernel = np.float64(0.5) * (sum([a.kernel, b.kernel * 3]) + 1) ** 2 * a.kernel**0.5
    A, B = a.compute_expected(x), b.compute_expected(x)
    np.testing.assert_allclose(jk.gram(kernel, x), 0.5 * (A + 3 * B + 1) ** 2 * A**0.5, rtol=2e-5)


@pytest.mark.parametrize(
    ("kernel", "symmetric", "is_definite"),
    [
        ((2 * RBF() + Linear()) ** 2, True, True),
        (RBF().on(jnp.tanh), True, True),
        (RBF() * Sigmoid(), True, False),
        (Matern() ** 0.5, True, False),
        (kernels.Polynomial(coef0=-1), True, False),
        (RBF() + Coverage(), False, False),
        (kernels.Custom(jnp.vdot), False, False),
        (kernels.Custom(jnp.vdot, positive_definite=True), True, True),
    ],
)
def test_kernel_flags_propagate_through_combinations(kernel, symmetric, is_definite):
    assert (kernel.symmetric, kernel.positive_definite) == (symmetric, is_definite)


def test_sum_of_profile_kernels_shares_one_matmul(rng):
    kernel = RBF() + 2 * Matern() * reference.Cauchy() + kernels.Polynomial()
    x, y = rng.random((2, 50, 40), np.float32)
    assert jax.jit(jk.gram).lower(kernel, x, y).as_text().count("dot_general") == 1


def test_deep_kernel_gradient_matches_direct_computation(rng):
    network = eqx.nn.MLP(3, 2, 8, 1, jax.nn.tanh, key=jax.random.key(0))
    x = jnp.asarray(rng.standard_normal((12, 3)))

    def compute_sum_directly(network):
        z = jax.vmap(network)(x)
        return jnp.exp(-((z[:, None] - z) ** 2).sum(2)).sum()

    gradient = jax.jit(jax.grad(lambda k: jk.GramOperator(k, x).sum()))(RBF(1.0).on(network))
    np.testing.assert_allclose(
        gradient.feature_map.layers[0].weight,
        eqx.filter_grad(compute_sum_directly)(network).layers[0].weight,
        atol=1e-4,
    )


def test_hyperparameters_are_stored_in_float64_and_cast_to_data_dtype():
    kernel = RBF(0.1)
    assert [leaf.dtype for leaf in jax.tree.leaves(kernel + Matern())] == [np.float64] * 2
    with jax.enable_x64():
        assert float(jk.gram(kernel, [0.0], [1.0])[0, 0]) == pytest.approx(np.exp(-0.1), abs=1e-15)
        assert jk.gram(kernel, np.ones((2, 9), np.float32)).dtype == np.float32


@pytest.mark.parametrize(
    ("create_kernel", "message"),
    [
        (lambda: RBF(-1), "gamma must be positive"),
        (lambda: RBF(0), "gamma must be positive"),
        (lambda: RBF("scale"), "gamma must be a number"),
        (lambda: RBF(np.ones((2, 2))), "one number for each feature"),
        (lambda: Matern(np.nan), "length_scale must be finite"),
        (lambda: Matern(None), "length_scale must be a number"),
        (lambda: Matern(nu=1.0), "nu must be one of"),
        (lambda: kernels.Polynomial(degree=2.5), "degree must be"),
        (lambda: kernels.Periodic(period=0), "period must be positive"),
        (lambda: -1 * RBF(), "factor must be non-negative"),
        (lambda: RBF() ** -1, "exponent must be"),
        (lambda: RBF().rescaled([1, np.inf]), "scales must be finite"),
        (lambda: jk.gram(RBF([1, 2]), np.ones((3, 5))), "2 values, but the points have 5"),
        (lambda: jk.gram(RBF().rescaled([1, 2]), np.ones((3, 5))), "2 values, but the points"),
        (lambda: jk.gram(jax.tree.map(np.negative, RBF(1).on(abs)), [1]), "must be positive"),
    ],
)
def test_kernel_with_invalid_hyperparameter_raises(create_kernel, message):
    with pytest.raises(ValueError, match=message):
        create_kernel()


@pytest.mark.parametrize("d", [2, 20])
def test_scalar_only_profile_matches_reference(d, rng):
    class Mixture(kernels.DistanceKernel):
        def profile(self, squared_distance):
            value = jnp.exp(-jnp.array([0.1, 0.2]) * squared_distance).sum()
            return jax.lax.cond(squared_distance < 1e6, lambda: value, lambda: 0.0)

    x = rng.standard_normal((6, d))
    matrix = reference.create_rbf_case(0.1).compute_expected(x) + reference.create_rbf_case(
        0.2
    ).compute_expected(x)
    np.testing.assert_allclose(jk.GramOperator(Mixture(), x).sum(1), matrix.sum(1), rtol=1e-5)


def test_custom_kernel_after_closure_change_uses_new_values(caplog):
    settings = {"number": 1.0, "array": np.ones(2, np.float32)}

    def compute_features(point):
        return jax.nn.relu(point * settings["array"])

    def compute_pair(a, b):
        return settings["number"] * (a @ b)

    def compute_entry():
        return jk.gram(kernels.Custom(compute_pair).on(compute_features), [[1.0, 1.0]])[0, 0]

    assert compute_entry() == 2
    settings["number"] = 3.0
    assert compute_entry() == 6
    settings["array"] *= 2
    assert compute_entry() == 24
    with jax.log_compiles():
        assert compute_entry() == 24
    assert "Compiling" not in caplog.text


def test_user_kernel_with_floats_and_wrapped_networks_is_supported():
    scaled = kernels.Custom(jax.tree_util.Partial(lambda scale, a, b: scale * a * b, 0.5))
    assert jax.tree.leaves(jax.grad(lambda k: jk.gram(k, [3.0]).sum())(scaled)) == [9]

    class Deep(kernels.Kernel):
        network: object

        def pair(self, x, y):
            return self.network(x) @ self.network(y)

    network, x = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0)), jnp.ones(2)
    with pytest.raises(TypeError, match=r"kernel\.network\.activation.*kernels\.Function"):
        jk.gram(Deep(network), [x])
    K = jk.gram(Deep(kernels.Function(network)), [x])
    assert K[0, 0] == pytest.approx(float(network(x) @ network(x)))


def test_kernel_repr_shows_hyperparameter_values():
    assert repr(RBF(0.5)) == "RBF(gamma=0.5)"


def test_kernel_call_with_different_shapes_raises():
    with pytest.raises(ValueError, match="must have the same shape"):
        RBF()(np.ones(3), np.ones(1))
