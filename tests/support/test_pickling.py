import copy
import operator
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import kernels, models, solvers
from jaxkern.support.pickling import register_pickling

pytestmark = pytest.mark.usefixtures("quick_module")

X = 1.7e9 + np.random.default_rng(0).standard_normal((8, 2))


def assert_same_arrays(actual, expected):
    assert type(actual) is type(expected)
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        assert type(actual_leaf) is type(expected_leaf)
        np.testing.assert_array_equal(
            np.asarray(actual_leaf), np.asarray(expected_leaf), strict=True
        )


def widen_array(leaf):
    is_float = eqx.is_inexact_array(leaf)
    return jax.device_put(np.asarray(leaf, np.float64) + 1e-12) if is_float else leaf


# The lower-case files hold pure models, except for these estimators.
PURE_MODELS = [
    path
    for path in sorted(Path(__file__).parents[1].glob("model_files/[a-z]*.npz"))
    if path.stem not in ("chamfer_svc", "sparse_svc", "robust_losses")
]


@pytest.mark.parametrize("path", PURE_MODELS, ids=lambda path: path.stem)
def test_unpickle_without_x64_preserves_float64_model(path):
    with jax.enable_x64():
        model = jax.tree.map(widen_array, jk.load(path)["model"])
    assert_same_arrays(pickle.loads(pickle.dumps(model)), model)


@pytest.mark.parametrize(
    "create_pytree",
    [
        lambda: kernels.RBF(jnp.asarray(0.1)),
        lambda: kernels.Function(jax.tree_util.Partial(operator.add, jnp.asarray(X))),
        lambda: jk.GramOperator(kernels.RBF(), X).plus_diagonal(0.1),
        lambda: jk.HessianOperator(kernels.RBF(), X),
        lambda: solvers.pivoted_cholesky(np.eye(8) / 3, 2),
        lambda: models.LearnedKernel(*[jnp.asarray(X)] * len(models.LearnedKernel._fields)),
    ],
)
def test_copy_without_x64_preserves_float64_pytree(create_pytree):
    with jax.enable_x64():
        original = create_pytree()
    assert np.float64 in [leaf.dtype for leaf in jax.tree.leaves(original) if eqx.is_array(leaf)]
    for protocol in (0, pickle.HIGHEST_PROTOCOL):
        assert_same_arrays(pickle.loads(pickle.dumps(original, protocol)), original)
    assert_same_arrays(copy.deepcopy(original), original)
    assert_same_arrays(copy.copy(original), original)


@register_pickling
class Model(eqx.Module):
    first: jax.Array
    second: jax.Array
    added_later: str = eqx.field(static=True, default="default")


def test_unpickle_shared_int64_array_stays_shared():
    with jax.enable_x64():
        labels = jnp.asarray([2**40])
    loaded = pickle.loads(pickle.dumps(Model(labels, labels)))
    assert loaded.first is loaded.second
    assert np.asarray(loaded.first) == 2**40


def test_unpickle_missing_field_gets_default():
    older = Model(1, 2)
    del vars(older)["added_later"]
    loaded = pickle.loads(pickle.dumps(older))
    assert jax.tree.structure(loaded) == jax.tree.structure(Model(1, 2))
