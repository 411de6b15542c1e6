"""Platforms and GPUs that the test machine lacks, as mocks."""

import dataclasses
import types

import jax
import numpy as np
import pytest
import scipy.sparse
import sklearn.svm

import jaxkern as jk
from examples import quickstart
from jaxkern.estimators import validation
from jaxkern.imaging import batching
from jaxkern.support import devices, memory

pytestmark = pytest.mark.usefixtures("quick_module")


def create_device(platform, **attributes):
    stats = {"bytes_limit": 2**34, "bytes_in_use": 0}
    return types.SimpleNamespace(
        platform=platform, device_kind="Mock", memory_stats=lambda: stats, **attributes
    )


@pytest.mark.parametrize("platform", ["tpu", "METAL"])
def test_fit_on_unknown_accelerator_uses_default_tuning(platform, monkeypatch):
    profile = devices.get_device_profile(create_device(platform))
    assert profile == devices.GPU
    # The computation stays on the real device, so only the lookups see the mock.
    monkeypatch.setattr(devices, "get_device_profile", lambda _: profile)
    x = np.float32(np.arange(16)[:, None] % 2)
    for model in (jk.KernelRidge(kernel="rbf", alpha=1e-3), jk.RandomForestRegressor(1)):
        np.testing.assert_allclose(model.fit(x, x[:, 0]).predict(x), x[:, 0], atol=0.01)
    images = np.arange(8).reshape(2, 2, 2)
    np.testing.assert_array_equal(batching.map_images(lambda a: a.sum(), images, 2), [6, 22])


@pytest.mark.slow
@pytest.mark.parametrize("point_count", [300, 3300])
def test_multiclass_svc_with_gpu_profile_on_cpu_matches_libsvm(point_count, override_profiles, rng):
    # This runs the host logic of a GPU fit: vmapped pairs of classes, and the GPU's working sets.
    override_profiles(**dataclasses.asdict(devices.TENSOR_CORES))
    labels = np.arange(point_count) % 3
    x = rng.standard_normal((point_count, 20)) + labels[:, None]
    actual, expected = (
        svc(tol=1e-4, decision_function_shape="ovo").fit(x, labels).decision_function(x[:100])
        for svc in (jk.SVC, sklearn.svm.SVC)
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.fixture
def no_cpu_backend(monkeypatch):
    """As under JAX_PLATFORMS=cuda, the default backend works but asking for "cpu" raises."""
    local_devices = jax.local_devices

    def get_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return local_devices(backend=backend)

    monkeypatch.setattr(jax, "devices", get_devices)
    monkeypatch.setattr(jax, "local_devices", get_devices)
    # Small inputs then reach the memory checks.
    monkeypatch.setattr(memory, "_MIN_LARGE_ARRAY_BYTES", 0)


def test_host_memory_check_without_cpu_backend_succeeds(no_cpu_backend, tmp_path):
    jk.save([1, 2], tmp_path / "model.npz")
    assert jk.load(tmp_path / "model.npz") == [1, 2]
    x, labels = np.float32(np.arange(16)[:, None] % 2), np.arange(16) % 2
    np.testing.assert_array_equal(validation.densify_matrix(scipy.sparse.csr_array(x)), x)
    ferns = jk.RandomFernsClassifier(4, depth=2, random_state=0).fit(x, labels)
    np.testing.assert_array_equal(ferns.predict(x), labels)


def test_compare_devices_without_cpu_backend_uses_default_device(no_cpu_backend):
    comparison = jk.compare_devices(lambda x: 2 * x, np.float32([1]))
    assert [timing.device for timing in comparison.timings] == jax.local_devices()[:1]
    assert comparison.result == 2


@pytest.mark.parametrize(
    ("capability", "jax_version", "expected"),
    [
        ("9.0", (0, 11, 2), "Backend: fused"),
        ("9.0", (0, 10, 2), "can run the fused kernel, but that needs jax 0.11.2"),
        ("8.6", (0, 11, 2), "xla. Pass backend='fused'"),
        ("7.5", (0, 11, 2), "xla. The fused kernel needs an NVIDIA GPU of compute capability 8.0"),
    ],
)
def test_quickstart_describes_backend_for_gpu_and_jax_version(
    capability, jax_version, expected, monkeypatch
):
    monkeypatch.setattr(jax, "__version_info__", jax_version)
    description = quickstart.describe_backend(create_device("gpu", compute_capability=capability))
    assert description.startswith("Device: Mock.")
    assert expected in description
