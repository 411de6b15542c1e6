"""Running a function in another thread with the settings of the current one."""

import contextlib
from collections.abc import Callable

import jax

from jaxkern.support.typing import Arguments, Result


def bind_settings(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Return `function` under the current JAX configuration, whose contexts are thread-local."""
    settings = jax.config.values

    def call_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with contextlib.ExitStack() as stack:
            for name, value in jax.config.values.items():
                context = vars(jax).get(name.removeprefix("jax_"))
                if context is not None and value != settings[name]:
                    stack.enter_context(context(settings[name]))
            return function(*args, **kwargs)

    return call_function
