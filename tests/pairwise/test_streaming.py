"""Saving a Gram matrix, and resuming the save."""

import shutil
import subprocess
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import kernels
from jaxkern.pairwise import streaming
from tests import reference

X = np.random.default_rng(0).standard_normal((50, 3), np.float32)
CASE = reference.create_rbf_case(0.5)


@pytest.fixture
def block_counter(monkeypatch):
    """Counts row blocks, of 10 rows each, and raises KeyboardInterrupt after `limit` of them."""
    counter = types.SimpleNamespace(count=0, limit=None)
    compute_block = streaming._compute_row_block

    def count_block(*arguments):
        if counter.count == counter.limit:
            counter.count, counter.limit = 0, None
            raise KeyboardInterrupt
        counter.count += 1
        return compute_block(*arguments)

    monkeypatch.setattr(streaming, "_ROW_BLOCK_BYTES", 10 * 50 * 4)
    monkeypatch.setattr(streaming, "_compute_row_block", count_block)
    return counter


def interrupt_save(K, path, block_counter):
    block_counter.limit = 3
    with pytest.raises(KeyboardInterrupt):
        K.save(path)


def test_save_writes_matrix_and_shows_progress(block_counter, tmp_path, capsys):
    jk.GramOperator(CASE.kernel, X, verbose=True).plus_diagonal(1).save(str(tmp_path / "K.npy"))
    reference.assert_entries(np.load(tmp_path / "K.npy"), CASE.compute_expected(X) + np.eye(50), 1)
    assert [path.name for path in tmp_path.iterdir()] == ["K.npy"]
    assert block_counter.count == 5
    assert "Saving K.npy: 100%" in capsys.readouterr().err


def test_save_after_interruption_keeps_old_file_and_resumes(block_counter, tmp_path):
    path = tmp_path / "K[1].npy"
    path.write_bytes(b"older")
    interrupt_save(jk.GramOperator(CASE.kernel, X), path, block_counter)
    assert path.read_bytes() == b"older"
    (partial,) = tmp_path.glob("*.partial")
    partial.write_bytes(partial.read_bytes()[:-500] + b"\xff" * 123)

    jk.GramOperator(kernels.RBF(0.5), X.copy()).save(path)
    assert block_counter.count == 3
    reference.assert_entries(np.load(path), CASE.compute_expected(X), 1)
    assert list(tmp_path.iterdir()) == [path]


def create_shifted_kernel(shift):
    return kernels.Custom(lambda a, b: jnp.sum(a - b) + shift)


def create_weighted_kernel(last_weight, transform=lambda function: function):
    weights = np.r_[np.zeros(2999), last_weight].reshape(3, 1000).astype(np.float32)
    return kernels.Custom(transform(lambda a, b: (a @ weights) @ (b @ weights)))


class StaticWeightKernel(kernels.Kernel):
    """Its constant is neither a leaf nor part of `GramProblem.jaxpr_hash`."""

    last_weight: float = eqx.field(static=True)

    def pair(self, x, y):
        return create_weighted_kernel(self.last_weight).pair(x, y)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: jk.GramOperator(CASE.kernel, X), lambda: jk.GramOperator(kernels.RBF(0.6), X)),
        (lambda: jk.GramOperator(CASE.kernel, X), lambda: jk.GramOperator(CASE.kernel, X[::-1])),
        (
            lambda: jk.GramOperator(CASE.kernel, X),
            lambda: jk.GramOperator(kernels.Laplacian(0.5), X),
        ),
        (
            lambda: jk.GramOperator(create_shifted_kernel(1), X),
            lambda: jk.GramOperator(create_shifted_kernel(2), X),
        ),
        (
            lambda: jk.GramOperator(create_shifted_kernel(1), X),
            lambda: jk.GramOperator(create_shifted_kernel(1), X).T,
        ),
        (
            lambda: jk.GramOperator(create_shifted_kernel(np.ones(1)), X),
            lambda: jk.GramOperator(create_shifted_kernel(np.zeros(1)), X),
        ),
        *(
            [lambda w=w, create=create: jk.GramOperator(create(w), X) for w in (0.1, 0.2)]
            for create in (
                create_weighted_kernel,
                lambda weight: create_weighted_kernel(weight, jax.jit),
                StaticWeightKernel,
            )
        ),
    ],
)
def test_save_of_different_matrix_restarts(first, second, block_counter, tmp_path):
    path = tmp_path / "K.npy"
    interrupt_save(first(), path, block_counter)
    second().save(path)
    assert block_counter.count == 5
    np.testing.assert_allclose(np.load(path), second().dense(), atol=1e-5)
    assert list(tmp_path.iterdir()) == [path]


def test_fingerprint_with_host_callback_never_repeats():
    def compute_on_host(a, b):
        return jax.pure_callback(np.vdot, a[0], a, b, vmap_method="sequential")

    problem = jk.GramOperator(kernels.Custom(compute_on_host), X).problem
    assert streaming._compute_fingerprint(problem) != streaming._compute_fingerprint(problem)


@pytest.mark.slow
def test_fingerprint_in_another_process_is_equal():
    script = """
import os; os.environ["JAX_PLATFORMS"] = "cpu"
import jax, jaxkern as jk
kernel = jk.kernels.Matern() * jk.kernels.Custom(lambda a, b: jax.nn.relu(a @ b))
print(jk.pairwise.streaming._compute_fingerprint(jk.GramOperator(kernel, [[1.0] * 20]).problem))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert len(first.strip()) == 64
    assert first == second


def test_save_on_full_disk_raises_before_computing(block_counter, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=5000))
    with pytest.raises(OSError, match=r"needs 10\.1 kB, but the disk has 5 kB"):
        jk.GramOperator(CASE.kernel, X).save(tmp_path / "K.npy")
    assert block_counter.count == 0
    assert not list(tmp_path.iterdir())


def test_save_to_invalid_path_raises(tmp_path):
    K = jk.GramOperator(CASE.kernel, X)
    with pytest.raises(IsADirectoryError):
        K.save(tmp_path)
    with pytest.raises(FileNotFoundError, match="missing"):
        K.save(tmp_path / "missing" / "K.npy")
