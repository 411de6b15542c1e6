"""Device profiles: the capabilities, tile sizes and rounding behavior of each type of device.

Other modules test a capability of the profile, or index a `TuningTable` with it, and never compare
platform names.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, Generic, Literal, TypeVar

import jax
from jax import lax

from jaxkern.support.typing import PyTree

MatrixInstruction = Literal["wgmma", "mma"]
Value = TypeVar("Value")

_TILES_PER_POINT_BATCH = 8
_MIN_FUSED_JAX_VERSION = (0, 11, 2)

# Not a context variable, so that worker threads see it too.
_overrides: dict[str, Any] = {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """The settings for one type of device. It is hashable, so it can be static under `jax.jit`."""

    name: str
    """The key in a `TuningTable`."""

    uses_host_memory: bool = False
    """Whether NumPy can read and alias the device's arrays without a transfer."""
    is_host_driven: bool = False
    """Whether a call is so cheap that eager loops run on the host, around small executables."""
    batches_with_vmap: bool = False
    """Whether independent problems run in one `vmap`. Otherwise each core runs a thread."""
    sums_in_library: bool = False
    """Whether long sums and matrix products follow `summation.get_max_sum_length`."""
    is_bandwidth_bound: bool = False
    """Whether a few arithmetic operations per entry cost less than another pass over a tile."""
    matrix_instruction: MatrixInstruction | None = None
    """The tensor-core instruction of the fused backend, or None if that backend cannot run."""

    tile_entries: int
    """The number of point pairs in a tile."""
    work_per_chunk: float
    """The number of multiply-adds between two points at which the host can interrupt a loop."""
    max_direct_features: int
    """Up to this feature count, direct differences are as fast as a matrix product."""
    recompute_batch_size: int
    """The number of inaccurate blocks of a tile that are recomputed together."""
    min_compute_bound_cost: int
    """From this many multiply-adds per entry, reading an entry is faster than computing it."""
    max_prepared_bytes: int
    """The memory limit for the prepared points of a kernel that defines its own `pair`."""

    summation_block_size: int
    """The maximum number of float32 terms that a matrix product adds sequentially."""
    contraction_size_multiple: int = 1
    """Matrix products are fastest when the contraction size is a multiple of this."""
    float32_algorithm: lax.Precision | lax.DotAlgorithmPreset = lax.Precision.HIGHEST
    """The `precision` argument for a float32 matrix product."""
    norm_floor: float = 0.0
    """Squared norms below this fraction of the largest have the rounding error of that fraction."""

    def get_point_batch_size(self, point_size: int) -> int:
        """Return how many points of `point_size` elements each to process together."""
        return max(1, _TILES_PER_POINT_BATCH * self.tile_entries // max(point_size, 1))

    def estimate_distance_error(self, feature_count: int) -> float:
        """Return the error of `|x|^2 + |y|^2 - 2 x.y` on dithered points.

        The unit is the roundoff of `|x|^2 + |y|^2`. The bound is empirical: a worst-case bound
        would rule out the matrix product on most data.
        """
        return 8 + 0.8 * math.sqrt(min(feature_count, self.summation_block_size))

    def estimate_dot_error(self, feature_count: int) -> float:
        """Return the error of `x.y`, in units of the roundoff of `|x| |y|`.

        It grows linearly, because equal terms all round in the same direction.
        """
        return 8 + min(feature_count, self.summation_block_size) / 4


CPU = DeviceProfile(
    name="cpu",
    uses_host_memory=True,
    is_host_driven=True,
    sums_in_library=True,
    tile_entries=2**21,
    work_per_chunk=5e11,
    max_direct_features=6,
    recompute_batch_size=32,
    min_compute_bound_cost=256,
    max_prepared_bytes=2**30,
    summation_block_size=512,
)
GPU = DeviceProfile(
    name="gpu",
    batches_with_vmap=True,
    is_bandwidth_bound=True,
    tile_entries=8192 * 8192,
    work_per_chunk=5e13,
    max_direct_features=16,
    recompute_batch_size=4096,
    min_compute_bound_cost=2048,
    max_prepared_bytes=2**33,
    summation_block_size=512,
)
# From Ampere on, six bfloat16 products are both faster and more accurate than one in float32.
TENSOR_CORES = dataclasses.replace(
    GPU,
    summation_block_size=896,
    contraction_size_multiple=16,
    float32_algorithm=lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
)
_MMA = dataclasses.replace(TENSOR_CORES, matrix_instruction="mma")
_WGMMA = dataclasses.replace(TENSOR_CORES, matrix_instruction="wgmma")


class TuningTable(Generic[Value]):
    """An algorithm's tuning value for each profile name, with a default for all other profiles.

    For example, `TuningTable(cpu=4096, default=16384)[profile]`.
    """

    def __init__(self, default: Value, **values: Value):
        self.values = {"default": default, **values}

    def __getitem__(self, profile: DeviceProfile) -> Value:
        return self.values.get(profile.name, self.values["default"])


def get_device(tree: PyTree) -> jax.Device:
    """Return the device of the first committed array in `tree`, or else the default device."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return min(leaf.sharding.addressable_devices, key=attrgetter("id"))
    default = jax.config.jax_default_device
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def get_device_profile(device: jax.Device) -> DeviceProfile:
    """Return the profile of `device`. An unknown accelerator gets the generic `GPU` profile."""
    if device.platform == "cpu":
        profile = CPU
    elif (capability := _get_major_compute_capability(device)) < 8:
        profile = GPU
    elif jax.__version_info__ < _MIN_FUSED_JAX_VERSION:
        profile = TENSOR_CORES
    else:
        profile = _WGMMA if capability == 9 else _MMA
    return apply_overrides(profile)


def get_operand_profile(tree: PyTree = None) -> DeviceProfile:
    """Return the profile of the device on which operations on `tree` will run."""
    return get_device_profile(get_device(tree))


def apply_overrides(profile: DeviceProfile) -> DeviceProfile:
    """Return `profile` with the fields that `override_device_profiles` currently replaces."""
    return dataclasses.replace(profile, **_overrides) if _overrides else profile


@contextlib.contextmanager
def override_device_profiles(**fields: object) -> Iterator[None]:
    """Replace `fields` in every profile, in all threads, within the block. For tests and tuning."""
    global _overrides
    previous, _overrides = _overrides, _overrides | fields
    try:
        yield
    finally:
        _overrides = previous


def _get_major_compute_capability(device: jax.Device) -> int:
    """Return the major compute capability of an NVIDIA GPU, and 0 for any other device."""
    major, dot, _ = str(getattr(device, "compute_capability", "")).partition(".")
    return int(major) if dot and major.isdigit() else 0
