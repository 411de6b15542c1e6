"""Derivative kernels, against finite differences of float64 formulas and against closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import kernels
from tests import reference
from tests.marks import mark_slow_except


class PlainMatern(kernels.DistanceKernel):
    """Matern 3/2 as a user would write it, whose autodiff gradient is inaccurate at zero."""

    def profile(self, squared_distance):
        r = kernels.safe_sqrt(3 * squared_distance)
        return (1 + r) * jnp.exp(-r)


class Cusp(kernels.DistanceKernel):
    def profile(self, squared_distance):
        return jnp.exp(-kernels.safe_sqrt(squared_distance))


def compute_finite_differences(formula, x, y, step=1e-4):
    def differentiate(function):
        return np.stack([(function(e) - function(-e)) / (2 * step) for e in offsets], -1)

    offsets = step * np.eye(x.shape[1])
    jacobian = differentiate(lambda a: formula(x + a, y))
    return jacobian, differentiate(lambda b: differentiate(lambda a: formula(x + a, y + b)))


def compute_matern_derivatives(x, y):
    differences = np.float64(x)[:, None] - np.float64(y)
    r = np.sqrt(3 * (differences**2).sum(2))[..., None, None]
    outer = differences[..., :, None] * differences[..., None, :] / np.where(r > 0, r, 1)
    return -3 * np.exp(-r[..., 0]) * differences, np.exp(-r) * (3 * np.eye(x.shape[1]) - 9 * outer)


def assert_derivatives_close(kernel, x, y, jacobian, hessian, rng, tolerance=2e-5):
    J, H = jk.JacobianOperator(kernel, x, y), jk.HessianOperator(kernel, x, y)
    u, v = rng.standard_normal(x.shape), rng.standard_normal(y.shape)
    for actual, expected, full_array, weights in [
        (J.dense(), jacobian, jacobian, 1),
        (H.dense(), hessian, hessian, 1),
        (J @ v[:, 0], v[:, 0] @ jacobian, jacobian, abs(v[:, 0]).sum()),
        (J.T @ u, np.einsum("ijd,id->j", jacobian, u), jacobian, abs(u).sum()),
        (H @ v, np.einsum("ijab,jb->ia", hessian, v), hessian, abs(v).sum()),
    ]:
        assert actual.shape == expected.shape
        assert abs(actual - expected).max() <= tolerance * abs(full_array).max() * weights


@pytest.mark.parametrize(
    ("name", "d"),
    mark_slow_except(
        [("weighted", 8), ("polynomial", 3), ("periodic", 2), ("custom", 3), ("chi2", 2)],
        [("weighted", 8)],
    ),
)
def test_derivatives_match_finite_differences(name, d, rng, platform):
    case = reference.create_kernel_cases(d)[name]
    (x, y) = (rng.uniform(0.5, 2, (n, d)) for n in (20, 13))
    assert_derivatives_close(
        case.kernel, x, y, *compute_finite_differences(case.formula, x, y), rng
    )


@pytest.mark.slow
def test_derivatives_composite_kernel_on_several_tiles_match_finite_differences(rng, small_tiles):
    def evaluate_formula(x, y):
        return (
            np.exp(-reference.compute_squared_distances(np.sin(x), np.sin(y))) * (x @ y.T + 1)
            + x @ y.T
        )

    kernel = kernels.RBF(1.0).on(jnp.sin) * (kernels.Linear() + 1.0) + kernels.Linear()
    x, y = rng.standard_normal((2, 130, 2))
    assert_derivatives_close(kernel, x, y, *compute_finite_differences(evaluate_formula, x, y), rng)


@pytest.mark.parametrize("d", mark_slow_except([2, 8], [2]))
def test_derivatives_ill_conditioned_data_satisfy_error_bound(d, rng, platform):
    for name, x in reference.create_ill_conditioned_data(rng, 48, d).items():
        if name not in ("tiny", "constant"):
            x = np.float32(x)
            assert_derivatives_close(kernels.Matern(), x, x, *compute_matern_derivatives(x, x), rng)


@pytest.mark.parametrize(
    ("kernel", "expected", "rtol"),
    [(kernels.Matern(), 3, 1e-6), (kernels.Matern(nu=2.5), 5 / 3, 1e-6), (PlainMatern(), 3, 1e-4)],
)
def test_hessian_at_equal_points_matches_closed_form(kernel, expected, rtol):
    hessian = jk.hessian_gram(kernel, [[0.5, 2.0]])
    np.testing.assert_allclose(hessian[0, 0], expected * np.eye(2), rtol=rtol)


def test_hessian_float64_is_accurate_at_all_distances():
    x, y = np.zeros((1, 2)), np.logspace(-14, 1, 60)[:, None] * [0.6, 0.8]
    with jax.enable_x64():
        hessian = np.asarray(jk.hessian_gram(PlainMatern(), x, y))
    np.testing.assert_allclose(hessian, compute_matern_derivatives(x, y)[1], atol=3e-11, rtol=0)


def test_jacobian_float64_timestamps_are_accurate_in_float32():
    jacobian = jk.jacobian_gram(kernels.RBF(1.0), 1.7e9 + np.arange(2.0))
    np.testing.assert_allclose(jacobian, np.array([[0, 2], [-2, 0]]) / np.e, rtol=1e-6)


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Laplacian(),
        kernels.Intersection(),
        kernels.Chi2(),
        kernels.RBF() + kernels.Matern(nu=0.5),
        Cusp(),
        kernels.Custom(lambda a, b: jnp.exp(-abs(a - b).sum())),
        kernels.Custom(lambda a, b: jnp.exp(-(jnp.linalg.norm(a - b) ** 2))),
    ],
)
def test_jacobian_nondifferentiable_kernel_raises(kernel):
    with pytest.raises(ValueError, match=r"no (first )?derivative"):
        jk.jacobian_gram(kernel, [[0.0, 2.0]])


def test_hessian_custom_kernel_with_root_raises_at_equal_points():
    kernel = kernels.Custom(lambda a, b: PlainMatern().pair(a, b))
    assert not jk.jacobian_gram(kernel, [[1.0]]).any()
    with pytest.raises(ValueError, match="no second derivative"):
        jk.hessian_gram(kernel, [[1.0]])
    assert jk.hessian_gram(kernel, [[1.0]], [[2.0]]).shape == (1, 1, 1, 1)


def test_jacobian_product_is_differentiable_in_bounded_memory(rng):
    def sum_product(gamma, x):
        return (jk.JacobianOperator(kernels.RBF(gamma), x, x + 1) @ x[:, :2]).sum()

    x = rng.standard_normal((30, 3))
    differences = x[:, None] - x - 1
    values = [
        (-2 * g * np.exp(-g * (differences**2).sum(2)) * differences.sum(2) * x[:, :2].sum(1)).sum()
        for g in (0.5 - 1e-5, 0.5 + 1e-5)
    ]
    assert jax.jit(jax.grad(sum_product))(0.5, x) == pytest.approx(
        np.diff(values)[0] / 2e-5, rel=1e-4
    )
    large = (
        jax.jit(sum_product).lower(0.5, jax.ShapeDtypeStruct((20_000, 32), np.float32)).compile()
    )
    assert large.memory_analysis().temp_size_in_bytes < 20_000**2


def test_hessian_as_matrix_solves_by_conjugate_gradient(rng):
    x, b = rng.standard_normal((15, 2)), rng.standard_normal(30)
    matrix = compute_matern_derivatives(x, x)[1].swapaxes(1, 2).reshape(30, 30) + np.eye(30)
    operator = jk.HessianOperator(kernels.Matern(), x).as_matrix(ridge=1)
    np.testing.assert_allclose(matrix @ jk.solvers.conjugate_gradient(operator, b).x, b, atol=1e-3)


def test_hessian_as_matrix_gives_entries_to_pivoted_cholesky_and_solve_qp(rng):
    x, b = rng.standard_normal((6, 2)), rng.standard_normal(12)
    expected = compute_matern_derivatives(x, x)[1].swapaxes(1, 2).reshape(12, 12) + 0.5 * np.eye(12)
    operator = jk.HessianOperator(kernels.Matern(), x).as_matrix(ridge=0.5)
    assert isinstance(operator, jk.LinearOperator)
    factor = np.asarray(jk.solvers.pivoted_cholesky(operator, 12).factor)
    np.testing.assert_allclose(factor @ factor.T, expected, atol=1e-4)
    solution = jk.solvers.solve_qp(operator, -b, -np.inf, np.inf, tol=1e-4)
    # The last row and column are those of the default constraint sum(x) = 0.
    kkt_matrix = np.block([[expected, np.ones((12, 1))], [np.ones(12), 0]])
    np.testing.assert_allclose(solution.x, np.linalg.solve(kkt_matrix, np.r_[b, 0])[:12], atol=1e-3)


def test_derivatives_invalid_shape_or_size_raises():
    with pytest.raises(ValueError, match=r"v must have shape \(3, 2\)"):
        jk.HessianOperator(kernels.RBF(), np.ones((3, 2))) @ np.ones(3)
    with pytest.raises(jk.TooLargeError, match="JacobianOperator"):
        jk.hessian_gram(kernels.RBF(), np.ones((10_000, 100)))
    assert jk.jacobian_gram(kernels.RBF(), np.ones((0, 2)), np.ones((3, 2))).shape == (0, 3, 2)


class Profile(kernels.DistanceKernel):
    function: object = eqx.field(static=True)

    def profile(self, squared_distance):
        return self.function(squared_distance)


PROFILES = [
    (lambda s: jnp.exp(-(s**0.75)), lambda r: -1.5 * r**0.5 * np.exp(-(r**1.5)), False),
    (lambda s: jax.scipy.special.xlogy(s, s) / 2, lambda r: r * (2 * np.log(r) + 1), False),
    (lambda s: 1000 + PlainMatern().profile(s), lambda r: -3 * r * np.exp(-(3**0.5) * r), True),
    (lambda s: kernels.safe_sqrt(s) ** 3, lambda r: 3 * r * r, True),
]


@pytest.mark.parametrize(
    ("function", "gradient", "has_hessian"), mark_slow_except(PROFILES, PROFILES[:1])
)
def test_jacobian_singular_profiles_match_closed_form(function, gradient, has_hessian):
    r = np.logspace(-6, 0.5, 30)
    actual = jk.jacobian_gram(Profile(function), np.r_[0, r], [0.0])[:, 0]
    np.testing.assert_allclose(actual, np.r_[0, gradient(r)], atol=2e-5 * abs(gradient(r)).max())
    assert (
        jax.jit(lambda x: jnp.isfinite(jk.hessian_gram(Profile(function), x)))(r[:1]) == has_hessian
    )
    if not has_hessian:
        with pytest.raises(ValueError, match="no second derivative"):
            jk.hessian_gram(Profile(function), r)
