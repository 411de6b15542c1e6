"""Accepted input formats, and the errors for invalid input."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxkern as jk
from jaxkern import kernels
from tests import reference

DATA = np.array([[0, 120], [3, 100], [127, 1]])
CASE = reference.create_rbf_case(1e-3)
RBF = CASE.kernel


def create_memory_map(tmp_path):
    np.save(tmp_path / "x.npy", DATA.astype(np.float64))
    return np.load(tmp_path / "x.npy", mmap_mode="r")


INPUT_FORMATS = {
    "list": lambda _: DATA.tolist(),
    "tuples": lambda _: tuple(map(tuple, DATA.tolist())),
    "list of rows": lambda _: list(DATA),
    "jax": lambda _: jnp.asarray(DATA),
    "bfloat16": lambda _: jnp.asarray(DATA, jnp.bfloat16),
    "fortran order": lambda _: np.asfortranarray(DATA, np.float32),
    "memory map": create_memory_map,
    "frame": lambda _: pd.DataFrame(DATA).astype({0: "Int64", 1: "float32"}),
    "sparse": lambda _: sparse.csr_matrix(DATA),
    **{
        dtype: lambda _, dtype=dtype: DATA.astype(dtype)
        for dtype in ("uint8", "int8", "uint64", "float16", ">f4", ">f8", "longdouble")
    },
}


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_gram_input_format_matches_reference(input_format, tmp_path):
    x = INPUT_FORMATS[input_format](tmp_path)
    K = jk.gram(RBF, x, DATA[:2].astype(np.float32))
    assert isinstance(K, jax.Array)
    assert K.dtype == np.float32
    reference.assert_entries(K, CASE.compute_expected(DATA, DATA[:2]), 1)
    np.testing.assert_array_equal(jk.gram(kernels.Linear(), x), DATA @ DATA.T)


def test_operator_torch_input_matches_reference():
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.tensor(DATA, dtype=dtype, requires_grad=True)
        product = jk.GramOperator(RBF, x) @ torch.ones(3)
        np.testing.assert_allclose(product, CASE.compute_expected(DATA).sum(1), rtol=1e-6)


def test_gram_boolean_and_scalar_points_are_accepted():
    np.testing.assert_array_equal(jk.gram(kernels.Linear(), [[True, True]]), [[2]])
    np.testing.assert_array_equal(jk.gram(kernels.Linear(), pd.Series([2, 3]), [5]), [[10], [15]])


def test_operator_mutated_input_does_not_change_entries():
    x = np.ones((1000, 16), np.float32)
    K = jk.GramOperator(kernels.Linear(), x)
    x[:] = 0
    np.testing.assert_array_equal(K.diagonal(), 16)


def test_gram_with_x64_follows_jax_dtype_rules():
    x_float32 = DATA.astype(np.float32)
    with jax.enable_x64():
        assert jk.gram(RBF, DATA).dtype == np.float64
        assert jk.gram(RBF, x_float32, DATA).dtype == np.float32
        assert jk.gram(RBF, x_float32, DATA / 1).dtype == np.float64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("kernel", "x", "y", "message"),
    [
        (RBF, np.ones((3, 2)), np.ones((3, 4)), r"same features.*\(2,\) and \(4,\)"),
        (RBF, np.ones((3, 2, 2)), None, r"RBF takes points that are vectors.*\(2, 2\)"),
        (RBF.on(jnp.tanh), np.ones((3, 2, 2)), None, "RBF takes points that are vectors"),
        (RBF, {"a": np.ones(3)}, None, "RBF takes points that are arrays"),
        (RBF, 1.0, None, "x must stack points"),
        (RBF, None, None, "x must stack points"),
        (RBF, np.ones((3, 0)), None, "have no features"),
        (RBF, [[1, 2], [3]], None, "x must be a rectangular array"),
        (RBF, [["a"]], None, "x must contain real numbers"),
        (RBF, [[1j]], None, "x must contain real numbers"),
        (RBF, [[1.0], [np.nan]], None, "x contains NaN or infinity, first in row 1"),
        (RBF, [[1.0]], jnp.array([[np.inf]]), "y contains NaN or infinity, first in row 0"),
        (RBF, np.ma.masked_equal([[1], [2]], 2), None, "x contains NaN"),
        (RBF, [[1e300]], None, "too large for float32"),
        (RBF, pd.DataFrame(DATA), pd.DataFrame(DATA)[[1, 0]], "columns in different orders"),
        (RBF, (np.ones(3), np.ones(4)), None, "must have one length"),
        (
            kernels.Chi2(),
            [[1.0]],
            [[-1.0]],
            "Chi2 takes non-negative features, but y has the negative value -1",
        ),
        (kernels.Custom(jnp.subtract), np.ones((3, 2)), None, "must return one real number"),
    ],
)
def test_operator_invalid_input_raises_value_error(kernel, x, y, message):
    with pytest.raises(ValueError, match=message):
        jk.GramOperator(kernel, x, y).dense()


def test_gram_concrete_nan_under_jit_raises():
    x = jnp.array([[np.nan]])
    with pytest.raises(ValueError, match="x contains NaN"):
        jax.jit(lambda gamma: jk.gram(kernels.RBF(gamma), x))(1.0)


@pytest.mark.gpu
def test_gram_nan_on_gpu_raises():
    with pytest.raises(ValueError, match="y contains NaN or infinity, first in row 1"):
        jk.gram(RBF, jnp.ones((2, 1)), jnp.array([[0], [np.nan]]))


def test_gram_invalid_option_raises():
    with pytest.raises(TypeError, match="Custom"):
        jk.gram(jnp.vdot, DATA)
    with pytest.raises(ValueError, match="precision must be one of"):
        jk.gram(RBF, DATA, precision="high")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        jk.gram(RBF, DATA, backend="fused")


def test_gram_exceeding_memory_raises_too_large_error(backend):
    with pytest.raises(jk.TooLargeError, match=r"needs 16\.0 TB.*GramOperator"):
        jk.gram(RBF, np.zeros((2_000_000, 1), np.float32), backend=backend)


def test_take_submatrix_of_host_arrays_keeps_device_and_compiles_nothing(compilations):
    device, x = jax.devices("cpu")[-1], np.arange(77, dtype=np.float32).reshape(11, 7)
    operator = jk.GramOperator(RBF, jax.device_put(x, device))
    problem = operator.take_submatrix(np.array([3, 3, 10]), None).problem
    assert not compilations
    assert problem.x["x"].values.devices() == {device}
    np.testing.assert_array_equal(problem.x["x"].values, x[[3, 3, 10]])
