import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

import jaxkern as jk
from jaxkern.kernels import NeuralTangent


def apply_network(params, x):
    """Uses weights scaled, transposed, twice, on several vectors, and as an output."""
    hidden = jnp.tanh(x @ (params["gain"] * params["first"].T / 2))
    hidden = jnp.sin(params["shared"] @ jnp.tanh(params["shared"] @ hidden))
    return jnp.outer(hidden, x) @ params["wide"], params["bias"]


def create_network(rng):
    shapes = {"gain": (), "first": (4, 3), "shared": (4, 4), "wide": (3, 2), "bias": (2,)}
    return apply_network, {
        name: jnp.asarray(rng.normal(size=shape)) for name, shape in shapes.items()
    }


def compute_expected_gram(apply_fn, params, x):
    arrays, rest = eqx.partition(params, eqx.is_inexact_array)
    compute_jacobian = jax.jacfwd(lambda arrays, point: apply_fn(eqx.combine(arrays, rest), point))
    parts = jax.tree.leaves(jax.jit(jax.vmap(compute_jacobian, (None, 0)))(arrays, x))
    rows = np.hstack([np.float64(part).reshape(len(x), -1) for part in parts])
    return rows @ rows.T


@pytest.mark.parametrize("is_module", [False, True])
def test_neural_tangent_matches_explicit_jacobians(is_module, rng, platform):
    mlp = eqx.nn.MLP(3, 2, 8, 2, key=jax.random.key(0))
    apply_fn, params = (lambda model, x: model(x), mlp) if is_module else create_network(rng)
    x = rng.standard_normal((20, 3), np.float32)
    with jax.default_matmul_precision("highest"):
        expected = compute_expected_gram(apply_fn, params, x)
    actual = jk.gram(copy.deepcopy(NeuralTangent(apply_fn, params)), x)
    np.testing.assert_allclose(actual, expected, atol=2e-5 * expected.max())


def test_neural_tangent_over_memory_limit_recomputes_jacobians(rng, override_profiles):
    override_profiles(max_prepared_bytes=1000, tile_entries=1000)
    model, x = create_network(rng), rng.standard_normal((50, 3), np.float32)
    kernel, matrix = NeuralTangent(*model), compute_expected_gram(*model, x)
    assert sum(a.size for a in jax.tree.leaves(jk.GramOperator(kernel, x).problem.x)) == x.size
    expected = KernelRidge(kernel="precomputed").fit(matrix, x[:, 0]).predict(matrix)
    np.testing.assert_allclose(
        jk.KernelRidge(kernel=kernel).fit(x, x[:, 0]).predict(x), expected, atol=1e-3
    )


def test_neural_tangent_dense_layer_stores_two_factors():
    kernel = NeuralTangent(lambda weights, x: (weights @ x).sum(), jnp.ones((300, 200)))
    assert sum(a.size for a in jax.tree.leaves(jax.eval_shape(kernel.prepare, np.ones(200)))) == 500
