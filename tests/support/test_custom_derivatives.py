"""A custom pullback under every transform, compared with the reference function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern.support.custom_derivatives import attach_pullback, attach_tangent

ARGUMENTS = {"scale": np.float32(0.7), "count": np.int32(3)}, np.float32([0.1, 0.5, 2])
TRANSFORMS = {
    "grad": lambda f: jax.grad(lambda p, x: f(p, x).sum(), 1),
    "jacfwd": lambda f: jax.jacfwd(f, 1),
    "jacrev": lambda f: jax.jacrev(f, 1),
    "hessian": lambda f: jax.hessian(f, 1),
    "reverse of reverse": lambda f: jax.jacrev(jax.jacrev(f, 1), 1),
    "reverse of forward": lambda f: jax.jacrev(jax.jacfwd(f, 1), 1),
    "grad of vmap": lambda f: jax.grad(
        lambda p, x: jax.vmap(f, (None, 1))(p, jnp.outer(x, x)).sum(), 1
    ),
    "grad of checkpoint": lambda f: jax.grad(lambda p, x: jax.checkpoint(f)(p, x).sum(), 1),
}


def compute_wave(parameters, x):
    return jnp.sin(parameters["scale"] * x) * parameters["count"]


def pull_back_wave(cotangent, *arguments):
    return jax.vjp(compute_wave, *arguments)[1](cotangent)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_attach_pullback_under_any_transform_matches_reference(name):
    function = attach_pullback(compute_wave, compute_wave, pull_back_wave)
    expected = TRANSFORMS[name](compute_wave)(*ARGUMENTS)
    np.testing.assert_allclose(TRANSFORMS[name](function)(*ARGUMENTS), expected, 1e-5)
    np.testing.assert_allclose(jax.jit(TRANSFORMS[name](function))(*ARGUMENTS), expected, 1e-5)


@pytest.mark.parametrize("name", ["grad", "jacrev", "grad of vmap", "grad of checkpoint"])
def test_attach_pullback_in_reverse_mode_calls_pullback(name):
    function = attach_pullback(compute_wave, compute_wave, lambda c, *a: pull_back_wave(2 * c, *a))
    expected = 2 * TRANSFORMS[name](compute_wave)(*ARGUMENTS)
    np.testing.assert_allclose(jax.jit(TRANSFORMS[name](function))(*ARGUMENTS), expected, 1e-5)


def test_attach_tangent_keeps_value_and_adds_derivative_of_source():
    function = jax.value_and_grad(lambda x: attach_tangent(2 * x, 1e8 + x**2))
    assert function(3.0) == (6, 8)
