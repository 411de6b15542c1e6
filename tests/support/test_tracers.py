import jax
import pytest

from jaxkern.support.tracers import is_eager


@pytest.mark.parametrize(
    ("transform", "expected"),
    [(lambda f: f, [True, True]), (jax.grad, [True, False]), (jax.jit, [False, False])],
)
def test_is_eager_for_constant_and_argument_depends_on_transform(transform, expected):
    actual = []

    def record_flags(x):
        actual.extend([is_eager(1.0), is_eager(x)])
        return x

    transform(record_flags)(1.0)
    assert actual == expected
