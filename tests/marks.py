"""Selection of the parametrized cases that run by default."""

import pytest


def mark_slow_except(values, defaults):
    """Return pytest parameters for `values`, of which those not in `defaults` need `--all`.

    A tuple holds the arguments of one case.
    """
    values = list(values)
    assert all(default in values for default in defaults), f"unknown case in {defaults}"
    return [
        pytest.param(
            *(value if isinstance(value, tuple) else (value,)),
            marks=() if value in defaults else pytest.mark.slow,
        )
        for value in values
    ]
