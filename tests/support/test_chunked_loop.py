import jax
import jax.numpy as jnp
import pytest

from jaxkern.support import chunked_loop


class PowerSum(chunked_loop.ChunkedLoop):
    """Sums base^0 to base^9."""

    base: jax.Array
    step_count = 10
    steps_per_chunk = 3

    def init_state(self):
        return jnp.zeros(())

    def make_step(self):
        return lambda total, index: total + self.base ** index.astype(float)

    def compute_result(self, state):
        return {"total": state}


def test_run_loop_traced_and_chunked_give_same_result(capsys):
    loop = PowerSum(jnp.float32(2))
    assert chunked_loop.run_traced(loop) == {"total": 1023}
    assert jax.jit(lambda: chunked_loop.run_loop(loop, "PowerSum", True))() == {"total": 1023}
    assert chunked_loop.run_loop(loop, "PowerSum", None) == {"total": 1023}
    assert capsys.readouterr().err == ""
    assert chunked_loop.run_loop(loop, "PowerSum", True) == {"total": 1023}
    assert "PowerSum: 100%" in capsys.readouterr().err


def test_run_loop_with_many_chunks_is_differentiable():
    assert (
        jax.grad(lambda base: chunked_loop.run_loop(PowerSum(base), "", None)["total"])(1.0) == 45
    )


def test_run_loop_on_keyboard_interrupt_stops_between_chunks(monkeypatch):
    chunks, run_chunk = [], chunked_loop._run_chunk

    def interrupt_second_chunk(loop, state, start, stop):
        chunks.append((start, stop))
        if len(chunks) == 2:
            raise KeyboardInterrupt
        return run_chunk(loop, state, start, stop)

    monkeypatch.setattr(chunked_loop, "_run_chunk", interrupt_second_chunk)
    with pytest.raises(KeyboardInterrupt):
        chunked_loop.run_loop(PowerSum(jnp.float32(2)), "", None)
    assert chunks == [(0, 3), (3, 6)]
