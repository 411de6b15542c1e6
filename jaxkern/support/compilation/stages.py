"""Running a computation as several programs, which compile concurrently on its first call."""

import functools
from collections.abc import Callable
from typing import Protocol

import jax
from jax.tree_util import PyTreeDef

from jaxkern.support.compilation.function import CompiledFunction, get_committed_sharding
from jaxkern.support.tracers import is_top_level
from jaxkern.support.typing import PyTree, Result


class StageRunner(Protocol):
    """Returns the result of `stage(*args)`, or only the types of its arrays."""

    def __call__(self, stage: CompiledFunction[Result], /, *args: PyTree) -> Result: ...


def run_stages(pipeline: Callable[..., Result], *args: PyTree) -> Result:
    """Return `pipeline(run_stage, *args)`, where `run_stage` is a `StageRunner`.

    `pipeline` must only pass arrays between its stages, and read their shapes. For new argument
    types it first runs on `jax.ShapeDtypeStruct` leaves, which prefetches each stage.
    """
    if is_top_level():
        leaves, tree = jax.tree.flatten(args)
        sharding = next(filter(None, map(get_committed_sharding, leaves)), None)
        if sharding is None or sharding.num_devices == 1:
            _prefetch_stages(pipeline, tree, tuple(map(jax.typeof, leaves)), sharding)
    return pipeline(lambda stage, *args: stage(*args), *args)


@functools.lru_cache(maxsize=256)
def _prefetch_stages(
    pipeline: Callable, tree: PyTreeDef, types: tuple, sharding: jax.sharding.Sharding | None
) -> None:
    def describe_array(aval: jax.core.ShapedArray) -> jax.ShapeDtypeStruct:
        shape, dtype, is_weak = aval.shape, aval.dtype, aval.weak_type
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=is_weak)

    def prefetch_stage(stage: CompiledFunction[Result], *args: PyTree) -> Result:
        # In this order, the background thread reuses the trace instead of repeating it.
        result = stage.eval_shape(*args)
        stage.prefetch_program(*args)
        return jax.tree.map(describe_array, result)

    pipeline(prefetch_stage, *tree.unflatten(map(describe_array, types)))
