"""Device profiles and the backends that they select, with mock devices."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.pairwise.backends.base import EvaluationOptions
from jaxkern.pairwise.backends.dispatch import select_backend
from jaxkern.pairwise.backends.fused.backend import FusedBackend
from jaxkern.pairwise.backends.xla.backend import XLABackend
from jaxkern.solvers.qp import solver_selection
from jaxkern.support import devices
from jaxkern.support.threads import map_in_threads


def create_gpu(capability):
    return SimpleNamespace(platform="gpu", compute_capability=capability, memory_stats=dict)


@pytest.mark.parametrize(
    ("capability", "version", "expected"),
    [
        ("7.5", (0, 12, 2), None),
        ("8.0", (0, 11, 2), "mma"),
        ("9.0", (0, 11, 2), "wgmma"),
        ("9.0", (0, 10, 2), None),
        ("12.0", (0, 12, 2), "mma"),
        ("gfx942", (0, 12, 2), None),
    ],
)
def test_matrix_instruction_depends_on_compute_capability_and_jax_version(
    capability, version, expected, monkeypatch
):
    monkeypatch.setattr(jax, "__version_info__", version)
    assert devices.get_device_profile(create_gpu(capability)).matrix_instruction == expected


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the fused kernel needs jax 0.11.2")
@pytest.mark.parametrize("capability", ["8.0", "9.0"])
@pytest.mark.parametrize("operation", ["values", "log_sum", "top_k", "gradient"])
def test_auto_backend_selects_only_kernels_validated_on_hardware(capability, operation):
    problem = jk.GramOperator(jk.kernels.RBF(), np.eye(3)).problem
    fallback = XLABackend(devices.get_device_profile(create_gpu(capability)), verbose=None)
    automatic, requested = (FusedBackend(fallback, is_requested) for is_requested in (False, True))
    is_automatic = (capability, operation) == ("9.0", "values")
    assert (automatic.check_gpu_kernel(problem, operation) is None) == is_automatic
    assert requested.check_gpu_kernel(problem, operation) is None


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the fused kernel needs jax 0.11.2")
@pytest.mark.parametrize(("name", "expected"), [("xla", XLABackend), ("auto", FusedBackend)])
def test_select_backend_on_hopper_follows_backend_option(name, expected, override_profiles):
    problem = jk.GramOperator(jk.kernels.RBF(), np.eye(3)).problem
    override_profiles(matrix_instruction="wgmma", is_host_driven=False)
    options = EvaluationOptions(backend=name, verbose=None)
    assert isinstance(select_backend(problem, options, "product"), expected)


@pytest.mark.parametrize("capability", ["8.0", "12.0"])
def test_smo_max_iter_is_independent_of_compute_capability(
    capability, monkeypatch, override_profiles
):
    override_profiles(is_host_driven=False)
    step_limits, choose_method = [], solver_selection.select_qp_solver

    def select_for_mock_gpu(*arguments):
        step_limits.append(choose_method(*arguments[:-1], create_gpu(capability)).max_iter)
        raise InterruptedError

    monkeypatch.setattr(solver_selection, "select_qp_solver", select_for_mock_gpu)
    with pytest.raises(InterruptedError):
        jk.SVC().fit([[0], [1]], [0, 1])
    assert step_limits == [10**7]


def test_tuning_table_without_entry_for_profile_returns_default():
    table = devices.TuningTable(cpu=1, default=2)
    assert [table[p] for p in (devices.CPU, devices.GPU, devices.TENSOR_CORES)] == [1, 2, 2]


def test_override_device_profiles_nests_reaches_threads_and_restores(device):
    def get_fields(_):
        profile = devices.get_device_profile(device)
        return profile.tile_entries, profile.work_per_chunk

    with devices.override_device_profiles(tile_entries=7, work_per_chunk=8):
        with devices.override_device_profiles(work_per_chunk=9):
            assert map_in_threads(get_fields, range(2), 2) == [(7, 9)] * 2
        assert get_fields(None) == (7, 8)
        assert devices.apply_overrides(devices.TENSOR_CORES).tile_entries == 7
    assert devices.get_device_profile(device) == devices.CPU
