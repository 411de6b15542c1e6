"""Distinguishing concrete arrays from tracers, so that host-side work compiles nothing."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import tree_leaves

from jaxkern.support.typing import Flag, PyTree

with jax.core.eval_context():
    _TOP_LEVEL_TRACE = get_opaque_trace_state()


def contains_tracer(tree: PyTree) -> bool:
    """Return whether a JAX transform is tracing any leaf of `tree`."""
    # Host-driven loops call this on every iteration, and `any` of a generator takes twice as long.
    for leaf in tree_leaves(tree):  # noqa: SIM110
        if isinstance(leaf, Tracer):
            return True
    return False


def is_top_level() -> bool:
    """Return whether no JAX transform is active, so that not even a closure can hold a tracer."""
    return get_opaque_trace_state() == _TOP_LEVEL_TRACE


def is_eager(tree: PyTree) -> bool:
    """Return whether operations on `tree` execute immediately.

    Under `jax.jit` they do not, even if every leaf is concrete.
    """
    # Inside a transform, only a test operation shows whether concrete operands would be traced.
    probe = None if is_top_level() else jnp.add(0, 0)
    return not contains_tracer((tree, probe))


def is_concretely_true(condition: Flag) -> bool:
    """Return the value of a scalar `condition`, or False if it is traced."""
    return not contains_tracer(condition) and bool(condition)


def get_array_namespace(*trees: PyTree) -> ModuleType:
    """Return `jax.numpy` if any leaf is traced, and otherwise NumPy, which compiles nothing."""
    return jnp if contains_tracer(trees) else np


def convert_concrete_to_numpy(tree: PyTree) -> PyTree:
    """Return `tree` with its concrete leaves as NumPy arrays. Tracers are unchanged."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, [a if isinstance(a, Tracer) else np.asarray(a) for a in leaves]
    )
