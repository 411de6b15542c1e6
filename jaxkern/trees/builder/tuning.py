"""Heuristics for the sizes of tree groups, node batches and histograms."""

from typing import NamedTuple

import jax
import numpy as np

from jaxkern.support import memory
from jaxkern.support.devices import TuningTable, get_device_profile
from jaxkern.support.padding import round_up_to_bucket
from jaxkern.trees.builder.buffers import BLOCK_SIZE, BuilderShapes

_MAX_TREES_PER_GROUP = 64
# Up to this many rows, Python overhead dominates, so one thread grows groups of twice the size.
_SMALL_ROW_COUNT = 256
_SMALL_TEST_COUNT = 16
# Up to this many values per level of a tree, a fit takes less time than its compilation.
_MAX_PADDED_VALUES = 2**17
_MIN_BATCH_SIZE = 8
_MIN_BINS, _MAX_BINS = 8, 256
# For the smallest batch. The bin count depends only on this, so all devices grow the same trees.
_MAX_HISTOGRAM_ENTRIES = 2**25
# A GPU with less free memory than this receives a proportionally smaller budget.
_FULL_BUDGET_BYTES = 2**35
_MAX_SAMPLES_PER_BIN = 4
# The first levels have so few nodes that they can divide this many bins, whatever their sizes.
_BINS_PER_LEVEL = 1024
_MAX_SHALLOW_DEPTH, _SHALLOW_ROUND_COUNT = 6, 3


class _Budget(NamedTuple):
    """Upper limits on the sizes of the splitter's arrays."""

    batch_size: int
    bin_entries: int
    """The entries in one bin of a batch's histogram."""
    value_count: int
    """The feature values that a group of trees reads in one level."""
    slot_count: int


_BUDGETS = TuningTable(
    cpu=_Budget(batch_size=500, bin_entries=2**15, value_count=2**24, slot_count=2**20),
    default=_Budget(batch_size=2**15, bin_entries=2**21, value_count=2**29, slot_count=2**25),
)


def choose_budget(device: jax.Device) -> _Budget:
    """Return the budget. Free memory is rounded to a power of 2, since each new size compiles."""
    profile = get_device_profile(device)
    budget = _BUDGETS[profile]
    if profile.uses_host_memory:
        return budget
    shift = ((_FULL_BUDGET_BYTES - 1) // max(memory.get_available_bytes(device), 1)).bit_length()
    return _Budget(*(size >> shift for size in budget))._replace(batch_size=budget.batch_size)


def select_shapes(
    row_count: int,
    candidate_count: int,
    has_missing: bool,
    channel_count: int,
    is_random: bool,
    budget: _Budget,
) -> BuilderShapes:
    """Return the shapes for `row_count` padded rows. They ignore `n_estimators` and `max_depth`."""
    # The bin count affects the trees, so it ignores the padding of the candidates.
    bin_entries = _MIN_BATCH_SIZE * candidate_count * (1 + has_missing) * channel_count
    max_bins = _MAX_HISTOGRAM_ENTRIES // bin_entries
    candidate_count = _round_up_candidate_count(candidate_count, row_count)
    test_count = candidate_count * (1 + has_missing)
    is_small, node_entries = row_count <= _SMALL_ROW_COUNT, test_count * channel_count
    tree_count = min(budget.value_count // test_count, budget.slot_count) // row_count
    tree_count = int(np.clip(tree_count, 1, _MAX_TREES_PER_GROUP * (2 if is_small else 1)))
    block_count = row_count if is_small else tree_count * row_count // BLOCK_SIZE
    batch_size = min(budget.bin_entries // node_entries, block_count)
    batch_size = int(np.clip(batch_size, _MIN_BATCH_SIZE, budget.batch_size))
    return BuilderShapes(
        trees_per_group=tree_count,
        slot_count=tree_count * row_count,
        # A stride that is a large power of 2 would map all bins to the same cache sets.
        batch_size=batch_size // 16 * 16 + 8,
        candidate_count=candidate_count,
        max_bins=2 if is_random else int(np.clip(max_bins, _MIN_BINS, _MAX_BINS)),
        is_random=is_random,
    )


def _round_up_candidate_count(count: int, row_count: int) -> int:
    """Return a bucket of at most 1.25 * `count`, or `count` if padding would cost too much."""
    padded = round_up_to_bucket(count, min_step=2, max_power_of_two=1)
    return padded if 4 * padded <= 5 * count and row_count * padded <= _MAX_PADDED_VALUES else count


def should_use_threads(row_count: int, test_count: int) -> bool:
    """Return whether the work in one level outweighs the contention for the interpreter lock."""
    is_small = row_count * test_count <= _SMALL_ROW_COUNT * _SMALL_TEST_COUNT
    return row_count > _SMALL_ROW_COUNT or not is_small


def select_bin_counts(
    sizes: np.ndarray, depths: np.ndarray, channel_count: int, has_missing: bool
) -> np.ndarray:
    """Return each node's bin count, such that scanning the bins costs about as much as filling."""
    minimum = np.minimum(_MIN_BINS, 2 * sizes - 2 + 2 * has_missing)
    by_depth = np.where(sizes > 2, _BINS_PER_LEVEL >> np.minimum(depths, 31), 0)
    by_size = sizes // min(max(channel_count // 2, 1), _MAX_SAMPLES_PER_BIN)
    return np.maximum(np.maximum(minimum, by_depth), by_size)


def select_round_count(max_depth: float, is_random: bool) -> np.int32:
    """Return `SplitContext.round_count`. Shallow trees cannot correct a coarse split later."""
    is_refined = max_depth <= _MAX_SHALLOW_DEPTH and not is_random
    return np.int32(_SHALLOW_ROUND_COUNT if is_refined else 1)
