"""Checks of sharded computations against float64 references and single-device results.

tests/test_meshes.py runs this in subprocesses, because JAX fixes the device count at startup.
"""

import sys
import traceback

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn import decomposition, svm

import jaxkern as jk
from jaxkern.estimators.validation import draw_seed
from jaxkern.linalg import ScaledOperator
from jaxkern.support import devices, meshes, sharding

rng = np.random.default_rng(0)
X, Y = rng.standard_normal((203, 8), np.float32), rng.standard_normal((41, 8), np.float32)
KERNEL = jk.kernels.RBF(0.1)


def assert_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, atol=tolerance * abs(expected).max())


def compute_rbf(x, y):
    return np.exp(-0.1 * cdist(x, y, "sqeuclidean"))


def check_operator(mesh):
    K, expected = jk.GramOperator(KERNEL, X, Y, mesh=mesh), compute_rbf(X, Y)
    shards = [shard.data for array in jax.live_arrays() for shard in array.addressable_shards]
    allocated_bytes = sum(
        {shard.unsafe_buffer_pointer(): shard.nbytes for shard in shards}.values()
    )
    assert allocated_bytes < 1.1 * (X.nbytes + Y.nbytes) / jax.process_count()
    for array in jax.tree.leaves((K.problem.x, K.problem.y)):
        assert all(len(shard.data) == len(array) // mesh.size for shard in array.addressable_shards)
    assert_close(K @ Y, expected @ Y)
    assert_close(X[:, 0] @ K, X[:, 0] @ expected)
    assert_close(np.asarray(K), expected)
    assert_close(K.log_sum(1), logsumexp(np.log(expected), 1))
    np.testing.assert_array_equal(K.topk(25)[1][:, :3], np.argsort(-expected)[:, :3])
    assert_close(K.topk(25)[0], -np.sort(-expected)[:, :25])
    assert_close(K.block([202, 0, -2], slice(3, 40)), expected[[202, 0, -2], 3:40])
    assert_close(K.diagonal(), expected.diagonal())

    def compute_total(gamma):
        return jk.GramOperator(jk.kernels.RBF(gamma), X, Y, mesh=mesh).sum()

    assert_close(
        jax.jit(jax.grad(compute_total))(0.1), (expected * np.log(expected)).sum() / 0.1, 1e-4
    )
    with pytest.raises(ValueError, match="NaN"):
        jk.GramOperator(KERNEL, np.r_[X, X[:1] * np.nan], mesh=mesh)


def check_precision_and_preparation(mesh):
    times = np.r_[np.arange(6.0), 1.7e9 + np.arange(7)][:, None]
    kernel = jk.kernels.RBF(0.1) + jk.kernels.Periodic(period=7.0)
    with jk.use_mesh(mesh):
        K = jk.GramOperator(kernel, times).centered().plus_diagonal(0.5)
    single_device = np.asarray(jk.GramOperator(kernel, times).centered().plus_diagonal(0.5))
    assert_close(K @ np.eye(13), single_device)
    assert_close(np.asarray(K), single_device)


def check_chunked_product(mesh):
    x = np.tile(X, (41, 1))[:8301]
    with devices.override_device_profiles(work_per_chunk=1e5):
        assert_close(jk.GramOperator(KERNEL, x, Y, mesh=mesh) @ Y, compute_rbf(x, Y) @ Y)


def check_block_accessor(mesh):
    scales, indices = np.linspace(1, 2, len(Y), dtype=np.float32), np.int32([40, 0, 7])
    K = jk.GramOperator(KERNEL, Y, mesh=mesh).plus_diagonal(0.5)
    accessor = ScaledOperator(K, scales).create_block_accessor(symmetric=True)
    expected = scales[:, None] * (compute_rbf(Y, Y) + 0.5 * np.eye(len(Y))) * scales
    assert (accessor.supports_caching, accessor.max_batch_size) == (False, 1)

    @jax.jit
    def read_entries(accessor, indices):
        combination = accessor.combine_columns(indices, np.float32([1, -2, 3]))
        return accessor.get_rows(indices), accessor.get_diagonal(indices), combination

    rows, diagonal, combination = read_entries(accessor, indices)
    assert_close(rows, expected[indices])
    assert_close(diagonal, expected.diagonal()[indices])
    assert_close(combination, expected[:, indices] @ [1, -2, 3])


def shard_rows(mesh, *arrays):
    layout = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    return [jax.make_array_from_callback(a.shape, layout, a.__getitem__) for a in arrays]


def check_sharded_input(mesh):
    x = np.tile(X, (21, 1))[:4200] + rng.normal(0, 0.1, (4200, 8)).astype("f")
    model = jk.models.fit_kernel_ridge(KERNEL, *shard_rows(mesh, x, x[:, 0]))
    assert model.record.iterations > 1
    assert model.expansion.points.sharding.shard_shape(x.shape) == (4200 // mesh.size, 8)
    weights = np.asarray(model.expansion.weights)
    residuals = compute_rbf(x[:300], x) @ weights + weights[:300] - x[:300, 0]
    assert abs(residuals).max() < 5e-3


def check_explicit_axes(mesh):
    def compute_residuals(kernel, x):
        return jk.GramOperator(kernel, x) @ x - x

    (x,), expected = shard_rows(mesh, X[:200]), compute_rbf(X[:200], X[:200])
    assert_close(sharding.fetch_to_host(compute_residuals(KERNEL, x)), expected @ X[:200] - X[:200])
    solution = jk.solvers.conjugate_gradient(jk.gram(KERNEL, x) + np.eye(200, dtype="f"), x)[0]
    assert_close(
        sharding.fetch_to_host(solution), np.linalg.solve(expected + np.eye(200), X[:200]), 1e-3
    )
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda *arguments: compute_residuals(*arguments).sum()))(
            KERNEL, x
        ).gamma
        assert not jax.jit(jk.gram)(KERNEL, x).is_fully_replicated
        assert_close(jk.gram(KERNEL, Y), compute_rbf(Y, Y))
    assert_close(gradient, ((expected * np.log(expected)) @ X[:200]).sum() / 0.1, 1e-3)


def check_estimators(mesh):
    x = rng.standard_normal((1101, 8), np.float32)
    labels, options = x[:, 0] * x[:, 1] > 0, {"kernel": "rbf", "gamma": 0.1}
    with jk.use_mesh(mesh):
        scores = jk.KernelPCA(3, **options).fit(X).transform(Y)
        decisions = jk.SVC(**options).fit(x, labels).decision_function(Y)
        seeds = meshes.gather_from_processes([draw_seed(None)], mesh)
    with jax.set_mesh(mesh):
        forest = jk.ExtraTreesClassifier(7, random_state=0).fit(
            *shard_rows(mesh, x[:200], labels[:200])
        )
    assert_close(abs(scores), abs(decomposition.KernelPCA(3, **options).fit(X).transform(Y)), 1e-2)
    assert_close(decisions, svm.SVC(**options).fit(x, labels).decision_function(Y), 2e-3)
    assert len(set(seeds)) == 1
    single_device = jk.ExtraTreesClassifier(7, random_state=0).fit(x[:200], labels[:200])
    np.testing.assert_array_equal(forest.apply(Y), single_device.apply(Y))


def main(device_count, process_count, process_index, address, *names):
    jax.config.update("jax_num_cpu_devices", int(device_count))
    if int(process_count) > 1:
        jax.distributed.initialize(
            address, int(process_count), int(process_index), coordinator_bind_address=address
        )
    failed_names = []
    for name in names:
        try:
            globals()[f"check_{name}"](jax.make_mesh((2, jax.device_count() // 2), ("a", "b")))
        except Exception:
            # With several processes, the others would be left in an unmatched collective operation.
            if int(process_count) > 1:
                raise
            traceback.print_exc()
            failed_names.append(name)
    return f"Failed checks: {failed_names}" if failed_names else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
