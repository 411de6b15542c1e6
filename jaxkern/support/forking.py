"""Detecting a process that was forked after JAX started, where any JAX call can deadlock."""

import os

# JAX has no public way to ask this without starting a backend.
from jax._src.xla_bridge import backends_are_initialized

_was_jax_started = False
_is_forked = False


def check_not_forked() -> None:
    """Raise RuntimeError if this process inherited a JAX runtime without its threads."""
    if _is_forked:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would deadlock here. Start "
            "workers with the 'spawn' method, as in multiprocessing.get_context('spawn').Pool(), "
            "or use joblib."
        )


def _record_jax_state() -> None:
    global _was_jax_started
    _was_jax_started = backends_are_initialized()


def _mark_child() -> None:
    global _is_forked
    _is_forked = _was_jax_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_jax_state, after_in_child=_mark_child)
