"""The checks that all entry points share. The invariance suite applies them to each name."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sklearn.svm

import jaxkern as jk
from jaxkern.support.validation import as_key, check_condition, check_values
from tests.invariance.harness import create_data
from tests.reference import compute_squared_distances

pytestmark = pytest.mark.usefixtures("quick_module")

DATA = create_data()
X, LABELS = DATA.x, DATA.labels
IS_MASKED = np.arange(len(X)) == 3
RBF = jk.kernels.RBF(0.5)
ASYMMETRIC = jk.kernels.Custom(lambda x, y: jnp.exp(-((x - y - 0.01) ** 2).sum()))


def compute_dot_products(x, y):
    return np.asarray(x) @ np.asarray(y).T


@pytest.mark.parametrize("columns", [list("abc"), [0, 1, 2]])
@pytest.mark.parametrize("kernel", ["rbf", compute_dot_products])
def test_estimator_with_reordered_columns_raises(kernel, columns):
    frame = pd.DataFrame(X, columns=columns)
    model = jk.SVC(kernel=kernel).fit(frame, LABELS)
    assert model.score(frame, LABELS) > 0.6
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[columns[::-1]])


def test_pure_model_after_save_and_pickle_keeps_column_names(tmp_path):
    frame = pd.DataFrame(X, columns=list("abc"))
    model = jk.models.fit_svc(RBF, frame, LABELS)
    jk.save(model, tmp_path / "model.npz")
    for copy in (jk.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict(X), model.predict(frame))
        with pytest.raises(ValueError, match=r"\[a, b, c\], but has \[a, b, d\]"):
            copy.predict(frame.rename(columns={"c": "d"}))


def test_gram_with_reordered_data_frames_in_pytree_raises():
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="different orders"):
        jk.gram(RBF.on(lambda x: x["table"]), {"table": frame}, {"table": frame[list("bac")]})


@pytest.mark.parametrize(
    "arguments",
    [
        {"X": list(np.ma.masked_greater(X, 1))},
        {"y": np.ma.array(LABELS, mask=IS_MASKED)},
        {"y": np.ma.array(LABELS.astype(str), mask=IS_MASKED)},
        {"sample_weight": np.ma.array(DATA.weights, mask=IS_MASKED)},
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_estimator_with_masked_values_raises(arguments):
    model = jk.SVC().fit(X, LABELS)
    for method in (model.score, model.fit):
        with pytest.raises(ValueError, match=r"NaN|masked"):
            method(**{"X": X, "y": LABELS} | arguments)


@pytest.mark.parametrize(
    "solve",
    [
        lambda: jk.SVC(kernel=ASYMMETRIC).fit(X, LABELS),
        lambda: jk.models.fit_one_class_svm(ASYMMETRIC, X),
        lambda: jk.models.fit_kernel_ridge(ASYMMETRIC, X, DATA.targets),
        lambda: jk.solvers.solve_qp(jk.GramOperator(ASYMMETRIC, X), -1.0, 0.0, 1.0),
        lambda: jk.solvers.conjugate_gradient(jk.GramOperator(ASYMMETRIC, X), DATA.targets),
        lambda: jk.solvers.top_eigenpairs(jk.GramOperator(RBF, X, DATA.x_test), 2),
    ],
)
def test_solver_with_asymmetric_matrix_raises(solve):
    with pytest.raises(ValueError, match="must be symmetric"):
        solve()


@pytest.mark.parametrize("container", [np.array, list, pd.DataFrame])
def test_svc_with_callable_kernel_copies_training_data(container):
    x = X.copy()
    training_data = container(x)
    model = jk.SVC(kernel=compute_dot_products).fit(training_data, LABELS)
    expected = sklearn.svm.SVC(kernel="linear").fit(X, LABELS).decision_function(X)
    x[:], training_data[:] = 7, 7 * np.ones_like(X)
    np.testing.assert_allclose(model.decision_function(X), expected, atol=0.02)


def test_kernel_on_feature_map_copies_its_arrays():
    scales = np.ones(3, np.float32)
    kernel = RBF.on(jax.tree_util.Partial(jnp.multiply, scales))
    scales[:] = 7
    np.testing.assert_allclose(
        kernel(X[0], X[1]), np.exp(-0.5 * compute_squared_distances(X, X)[0, 1]), 1e-5
    )


def test_svc_with_wrong_callable_kernel_shape_raises():
    with pytest.raises(ValueError, match=r"shape \(60, 60\).*got \(3, 3\)"):
        jk.SVC(kernel=lambda x, y: x.T @ y).fit(X, LABELS)
    model = jk.SVC(kernel=lambda x, y: y @ y.T).fit(X, LABELS)
    with pytest.raises(ValueError, match=r"shape \(5, 60\).*got \(60, 60\)"):
        model.predict(X[:5])


def test_public_functions_under_strict_promotion_use_standard_promotion():
    def compute_sum(gamma):
        return jk.GramOperator(jk.kernels.RBF(gamma), X[:7]).sum()

    distances = compute_squared_distances(X[:7], X[:7])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        gradient = jax.grad(jax.jit(compute_sum))(0.5)
        value = RBF.rescaled([1, 1, 1]).on(jnp.ravel)(X[0], X[1])
        predictions = jk.SVC().fit(X, LABELS).predict(X)
        with pytest.raises(ValueError, match="rank_promotion"):
            jnp.ones((2, 2)) + jnp.ones(2)
    np.testing.assert_allclose(gradient, -(distances * np.exp(-0.5 * distances)).sum(), 1e-4)
    np.testing.assert_allclose(value, np.exp(-0.5 * distances[0, 1]), 1e-5)
    np.testing.assert_array_equal(predictions, sklearn.svm.SVC().fit(X, LABELS).predict(X))


def test_check_condition_raises_if_concrete_and_returns_flag_if_traced():
    def check_positive(x):
        return check_condition(x > 0, lambda: f"x must be positive, got {x}.")

    assert check_positive(np.array([1, 2])).all()
    with pytest.raises(ValueError, match=r"got \[ 1 -2\]"):
        check_positive(np.array([1, -2]))
    assert jax.jit(check_positive)(np.array([1, -2])).tolist() == [True, False]


def test_check_values_under_jit_checks_only_concrete_arrays():
    def check_finite(x):
        check_values(x, np.isfinite, "x must be finite.")

    array = jnp.array([np.nan])
    jax.eval_shape(check_finite, array)
    with pytest.raises(ValueError, match="x must be finite"):
        jax.eval_shape(lambda: check_finite(array))


@pytest.mark.parametrize("x64", [False, True])
def test_as_key_of_integer_equals_jax_key_and_compiles_nothing(compilations, x64):
    seeds = [0, np.int64(7), 2**31 - 1, -1]
    with jax.enable_x64(x64):
        keys = [as_key(seed) for seed in seeds[:-1]]
        assert not compilations
        for seed, key in zip(seeds, [*keys, as_key(seeds[-1])], strict=True):
            assert key == jax.random.key(seed)
