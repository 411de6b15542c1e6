"""Running a loop of known length, either as one traced computation or in chunks from the host."""

import abc
import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxkern.support.compilation import jit
from jaxkern.support.jaxprs import find_equations
from jaxkern.support.memory import use_huge_pages
from jaxkern.support.progress import create_progress_bar
from jaxkern.support.tracers import is_eager, is_top_level
from jaxkern.support.typing import PyTree

State: TypeAlias = PyTree
Step: TypeAlias = Callable[[State, jax.Array], State]


class ChunkedLoop(eqx.Module):
    """A loop with a fixed step count, which is differentiable in reverse mode.

    A loop that runs until convergence is an `iterative_solver.Solver`.
    """

    @property
    @abc.abstractmethod
    def step_count(self) -> int:
        """The number of steps."""

    @property
    @abc.abstractmethod
    def steps_per_chunk(self) -> int:
        """The number of steps that take one or two seconds."""

    @abc.abstractmethod
    def init_state(self) -> State:
        """Return the state before the first step."""

    @abc.abstractmethod
    def make_step(self) -> Step:
        """Compute the loop invariants, and return the function `(state, index) -> state`."""

    @abc.abstractmethod
    def compute_result(self, state: State, /) -> PyTree:
        """Return the result from the final state."""


def run_loop(loop: ChunkedLoop, description: str, verbose: bool | None) -> PyTree:
    """Run `loop`. A long eager loop runs in chunks, so that Ctrl-C and a progress bar work."""
    is_short = loop.step_count <= loop.steps_per_chunk and not verbose
    if not is_eager(loop) or (is_short and not _has_huge_page_state(loop)):
        # A single step is too small for huge pages, and too fast to justify testing for them.
        return (use_huge_pages(run_traced) if loop.step_count > 1 else run_traced)(loop)
    state = create_initial_state(loop)
    with create_progress_bar(loop.step_count, description, verbose) as bar:
        for start in range(0, loop.step_count, loop.steps_per_chunk):
            stop = min(start + loop.steps_per_chunk, loop.step_count)
            state = jax.block_until_ready(_run_chunk(loop, state, start, stop))
            bar.update(stop - start)
    # A state with the shape of the result donates its buffers.
    can_donate = _compute_result.eval_shape(loop, state) == _initialize_state.eval_shape(loop)
    return (_compute_result_in_place if can_donate else _compute_result)(loop, state)


@jit
def run_traced(loop: ChunkedLoop) -> PyTree:
    """Run `loop` as one executable. A backward pass recomputes each step instead of storing it."""
    step = jax.checkpoint(loop.make_step(), prevent_cse=False)
    indices = jnp.arange(loop.step_count, dtype=jnp.int32)
    state, _ = lax.scan(lambda state, index: (step(state, index), None), loop.init_state(), indices)
    return loop.compute_result(state)


# The unused arrays determine the device of the state.
@jit(keep_unused=True)
def _initialize_state(loop: ChunkedLoop) -> State:
    return loop.init_state()


create_initial_state = use_huge_pages(_initialize_state)
"""Returns the state before the first step, on the device of `loop`."""


def _has_huge_page_state(loop: ChunkedLoop) -> bool:
    """Return whether the state needs a host callback, which the disk cache cannot store."""
    # Under a transform, a user's function may close over a tracer.
    return loop.step_count > 1 and is_top_level() and _inspect_state(loop).has_callback


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StateInfo:
    has_callback: bool


# The result contains no arrays: jit only caches it for each loop structure and shape.
@use_huge_pages
@jit
def _inspect_state(loop: ChunkedLoop) -> _StateInfo:
    equations = find_equations(jax.make_jaxpr(_initialize_state)(loop))
    return _StateInfo(any(equation.primitive.name == "buffer_callback" for equation in equations))


@jit(donate_argnames="state")
def _run_chunk(loop: ChunkedLoop, state: State, start: int, stop: int) -> State:
    step = loop.make_step()
    return lax.fori_loop(start, stop, lambda index, state: step(state, jnp.int32(index)), state)


@jit
def _compute_result(loop: ChunkedLoop, state: State) -> PyTree:
    return loop.compute_result(state)


@jit(donate_argnames="state")
def _compute_result_in_place(loop: ChunkedLoop, state: State) -> PyTree:
    return loop.compute_result(state)
