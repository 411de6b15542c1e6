"""Measure one implementation. A new process isolates its first call and its peak memory."""

import dataclasses
import json
import math
import resource
import sys

import jax
import psutil

from bench import suites
from bench.cases import JAXKERN, Case, Measurement
from bench.datasets import MissingDataError
from jaxkern.timing import time_call


class CompilationLog:
    """The intervals in which JAX traces, lowers and compiles."""

    def __init__(self) -> None:
        self.events: list[tuple[float, float, str]] = []
        jax.monitoring.register_event_time_span_listener(
            lambda name, start, end, **_: self.events.append((start, end, name))
        )

    def count_programs(self) -> int:
        """Return the number of compiled programs."""
        return sum(name.endswith("backend_compile_duration") for _, _, name in self.events)

    def compute_seconds(self) -> float:
        """Return the length of the union of the intervals, which may overlap."""
        length = latest_end = 0.0
        for start, end, _ in sorted(self.events):
            length += max(0, end - max(start, latest_end))
            latest_end = max(latest_end, end)
        return length


def measure_implementation(case: Case, name: str, single_run: bool) -> Measurement:
    """Time the implementation or calibration `name`, and compute the error of its result."""
    inputs, prepare_call = case.create_inputs(), {**case.implementations, **case.calibrations}[name]
    timed_call, is_jaxkern = prepare_call(inputs), name.startswith(JAXKERN)
    initial_bytes, log = psutil.Process().memory_info().rss, CompilationLog()
    single_run_seconds = math.inf if is_jaxkern else case.procedure.single_run_seconds
    timing = time_call(timed_call, case.procedure.repeats, 0 if single_run else single_run_seconds)
    # Read these before `compute_error`, which may compile and allocate.
    compile_seconds, program_count = log.compute_seconds(), log.count_programs()
    if case.device == "gpu":
        peak_bytes = _get_peak_gpu_bytes()
    else:
        peak_bytes = max(get_peak_resident_bytes() - initial_bytes, 0)
    similar_program_count = None
    if case.create_similar_inputs and is_jaxkern and not single_run:
        jax.block_until_ready(prepare_call(case.create_similar_inputs())())
        similar_program_count = log.count_programs() - program_count
    is_checked = name in case.implementations
    return Measurement(
        cold=timing.cold,
        warm=timing.warm,
        peak_bytes=peak_bytes,
        error=float(case.compute_error(inputs, timing.result)) if is_checked else None,
        compile_seconds=compile_seconds,
        program_count=program_count,
        similar_program_count=similar_program_count,
    )


def get_peak_resident_bytes() -> int:
    """Return the maximum resident set size of this process."""
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max_rss if sys.platform == "darwin" else 1024 * max_rss


def _get_peak_gpu_bytes() -> int:
    if "torch" in sys.modules:
        return sys.modules["torch"].cuda.max_memory_allocated()
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def _measure_or_skip(case: Case, name: str, single_run: bool) -> dict[str, object]:
    try:
        return dataclasses.asdict(measure_implementation(case, name, single_run))
    except ModuleNotFoundError as error:
        return {"skipped": f"{error.name} is not installed"}
    except MissingDataError:
        return {"skipped": "the data set is not in JAXKERN_DATA"}


def main(suite: str, size: str, name: str, runs: str, *indices: str) -> None:
    """Print each case's measurement, or the reason for skipping it, as JSON on the last line.

    `size` is "quick" or "full", `runs` is "single" or "repeated", and `indices` select the cases.
    """
    cases = suites.build_cases(suite, size == "quick")
    outputs = [_measure_or_skip(cases[int(index)], name, runs == "single") for index in indices]
    # The peak memory of a process cannot be attributed to its later cases.
    outputs[1:] = [output | {"peak_bytes": None} for output in outputs[1:]]
    print(f"\n{json.dumps(outputs)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
