"""The drivers of iterative solvers, and their convergence records."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern.solvers import ConvergenceInfo, SolverStatus
from jaxkern.support import iterative_solver, solver_batch
from jaxkern.support.padding import round_up_to_bucket


class CollatzState(NamedTuple):
    number: jax.Array
    steps: jax.Array
    done: jax.Array
    progress: jax.Array


class CollatzSolver(iterative_solver.Solver):
    def init(self, problem):
        return CollatzState(problem, jnp.int32(0), problem == 1, jnp.float32(0))

    def step(self, problem, state, workspace):
        number = jnp.where(state.number % 2, 3 * state.number + 1, state.number // 2)
        return CollatzState(number, state.steps + 1, number == 1, state.progress), workspace

    def finish(self, problem, state):
        return state.steps


STARTS, EXPECTED_STEPS = np.int32([27, 1, 6, 97, 7]), [111, 0, 8, 118, 16]


def count_steps(starts, worker_count, device, verbose=None):
    options = {"worker_count": worker_count, "device": device, "verbose": verbose}
    return solver_batch.run_solver_batch(
        CollatzSolver(), starts, description="Sequences", **options
    )


@pytest.mark.parametrize("worker_count", [1, 2, 5])
def test_run_solver_batch_eager_and_traced_preserves_order(worker_count, platform, device, capsys):
    assert count_steps(STARTS, worker_count, device).tolist() == EXPECTED_STEPS
    compiled = jax.jit(lambda starts: count_steps(starts, worker_count, device))
    assert compiled(STARTS).tolist() == EXPECTED_STEPS
    assert capsys.readouterr().err == ""
    count_steps(STARTS, worker_count, device, verbose=True)
    assert "Sequences: 100%" in capsys.readouterr().err


def test_run_solver_batch_vmapped_workers_preserves_order(device, override_profiles):
    override_profiles(batches_with_vmap=True)
    assert count_steps(STARTS, 2, device).tolist() == EXPECTED_STEPS


def test_run_solver_batch_keyboard_interrupt_stops_all_threads(device, monkeypatch):
    calls, run_chunk = [], solver_batch._compile_worker(())

    def interrupt_fourth_chunk(*arguments):
        calls.append(arguments[-1])
        if len(calls) == 4:
            raise KeyboardInterrupt
        return run_chunk(*arguments)

    monkeypatch.setattr(solver_batch, "_compile_worker", lambda _: interrupt_fourth_chunk)
    # A sequence that starts at zero never terminates.
    with pytest.raises(KeyboardInterrupt):
        count_steps(np.int32([0, 0]), 2, device)


def test_run_solver_over_several_chunks_compiles_two_programs(device, compilations, capsys):
    steps = iterative_solver.run_solver(CollatzSolver(), STARTS[0], device, "Sequence", True)
    assert int(steps) == EXPECTED_STEPS[0]
    assert compilations == ["jit(_initialize_state)", "jit(_run_chunk)"]
    assert "Sequence: 100%" in capsys.readouterr().err


def test_run_solver_stepwise_eager_and_traced_results_agree():
    def count_single(start):
        return iterative_solver.run_solver_stepwise(CollatzSolver(), start, "Sequence", None)

    assert count_single(STARTS[2]) == jax.jit(count_single)(STARTS[2]) == EXPECTED_STEPS[2]


def create_record(converged, residual):
    return ConvergenceInfo.from_flags(converged, np.int32([3, 9, 1]), residual)


@pytest.mark.parametrize("create", [create_record, jax.jit(create_record)], ids=["eager", "jit"])
def test_convergence_info_from_flags_assigns_statuses(create):
    record = create(np.array([True, False, False]), np.float32([0, 0.5, np.nan]))
    expected = [SolverStatus.CONVERGED, SolverStatus.MAX_ITER_REACHED, SolverStatus.NON_FINITE]
    assert record.status.dtype == np.int32
    assert record.status.tolist() == expected
    assert record.get_worst_status() is SolverStatus.NON_FINITE
    assert record.has_status(*expected[1:]).tolist() == [False, True, True]
    converged, iterations, residual = record
    assert (converged.tolist(), iterations[1], residual[1]) == ([True, False, False], 9, 0.5)


def test_convergence_info_violated_condition_reports_invalid_input():
    record = create_record(np.ones(3, bool), np.zeros(3, np.float32))
    assert record.require_condition(True) is record
    for require in (record.require_condition, jax.jit(lambda c: record.require_condition(c))):
        actual = require(np.array([True, False, True]))
        assert actual.converged.tolist() == [True, False, True]
        assert actual.get_worst_status() is SolverStatus.INVALID_INPUT


def test_solver_status_codes_are_stable_and_failures_have_remedies():
    names = "CONVERGED MAX_ITER_REACHED ROUNDING_LIMITED INDEFINITE NON_FINITE INVALID_INPUT"
    assert [(s.value, s.name) for s in SolverStatus] == list(enumerate(names.split()))
    for status in SolverStatus:
        assert status.description
        assert bool(status.remedy) == (status is not SolverStatus.CONVERGED)


def test_round_up_to_bucket_many_sizes_gives_few_buckets_with_bounded_padding():
    sizes = np.arange(1, 20000)
    buckets = np.array([round_up_to_bucket(int(size)) for size in sizes])
    assert (buckets >= sizes).all()
    assert (buckets <= 1.25 * sizes)[512:].all()
    assert len(set(buckets)) < 30
