"""Run each implementation in a new process with an empty cache, and an optional deadline."""

import dataclasses
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bench import suites
from bench.cases import JAXKERN, Case, MachineInfo, Measurement
from bench.report import CaseResult

TIMED_OUT = "timed out"
_ROOT = Path(__file__).parents[1]
# The first two restrict OpenBLAS to slower code, which would inflate jaxkern's speedups. The third
# enables JAX's own cache on disk.
_UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR")


class CaseGroup(NamedTuple):
    """The cases that share worker processes, by their index in the suite."""

    suite: str
    quick: bool
    cases: dict[int, Case]


def query_machine() -> MachineInfo:
    """Run `bench.machine` in a subprocess, so that this process does not initialize the GPU."""
    return json.loads(run_module(["bench.machine"]).stdout.splitlines()[-1])


def select_groups(suite: str, quick: bool, pattern: str, machine: MachineInfo) -> list[CaseGroup]:
    """Return the cases whose names match `pattern` and whose device `machine` has."""
    selected = [
        (index, case)
        for index, case in enumerate(suites.build_cases(suite, quick))
        if re.search(pattern, case.name) and machine[case.device]
    ]
    groups = itertools.groupby(selected, lambda pair: pair[1].procedure.group or pair[0])
    return [CaseGroup(suite, quick, dict(pairs)) for _, pairs in groups]


def run_group(group: CaseGroup, deadline: float | None = None) -> list[CaseResult]:
    """Measure every implementation and calibration of the cases in `group`."""
    results = {index: CaseResult(case) for index, case in group.cases.items()}
    batches: dict[tuple[str, int | None], dict[int, CaseResult]] = {}
    for index, case in group.cases.items():
        for name in [*case.implementations, *case.calibrations]:
            is_isolated = name.startswith(JAXKERN) and case.procedure.isolates_jaxkern
            batches.setdefault((name, index if is_isolated else None), {})[index] = results[index]
    for name, isolated_index in sorted(batches, key=lambda key: not key[0].startswith(JAXKERN)):
        batch = batches[name, isolated_index]
        with tempfile.TemporaryDirectory() as cache_directory:
            measurements = _run_worker(group, batch, name, "repeated", cache_directory, deadline)
            for index, measurement in measurements.items():
                results[index].measurements[name] = measurement
            is_rerun = any(group.cases[i].procedure.measures_cached_call for i in measurements)
            if is_rerun and name.startswith(JAXKERN):
                reruns = _run_worker(group, batch, name, "single", cache_directory, deadline)
                for index, rerun in reruns.items():
                    first = measurements[index]
                    results[index].measurements[name] = dataclasses.replace(
                        first, cached=rerun.cold, error=max(rerun.error, first.error)
                    )
    return list(results.values())


def run_module(
    arguments: list[str],
    cpu_only: bool = False,
    deadline: float | None = None,
    cache_directory: str = "",
) -> subprocess.CompletedProcess[str]:
    """Run `python -m <arguments>`, by default without an executable cache.

    `deadline` is a value of `time.monotonic`.
    """
    environment = {key: value for key, value in os.environ.items() if key not in _UNSET_VARIABLES}
    environment["PYTHONPATH"] = f"{_ROOT}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    environment["JAXKERN_CACHE_DIR"] = cache_directory
    if cpu_only:
        environment["JAX_PLATFORMS"] = "cpu"
    timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


def _run_worker(
    group: CaseGroup,
    results: dict[int, CaseResult],
    name: str,
    runs: str,
    cache_directory: str,
    deadline: float | None,
) -> dict[int, Measurement]:
    """Return the measurements of one process, and record in `results` why any are missing."""
    size = "quick" if group.quick else "full"
    arguments = ["bench.worker", group.suite, size, name, runs, *map(str, results)]
    cpu_only = all(result.case.device == "cpu" for result in results.values())
    try:
        process = run_module(arguments, cpu_only, deadline, cache_directory)
    except subprocess.TimeoutExpired:
        outputs = [{"skipped": TIMED_OUT}] * len(results)
    else:
        if process.returncode:
            print(f"{' '.join(arguments)} crashed:\n{process.stderr[-2000:]}", file=sys.stderr)
            for result in results.values():
                result.crashed[name] = process.stderr[-2000:]
            return {}
        outputs = json.loads(process.stdout.splitlines()[-1])
    measurements = {}
    for index, output in zip(results, outputs, strict=True):
        if "skipped" in output:
            results[index].skipped[name] = output["skipped"]
        else:
            measurements[index] = Measurement(**output)
    return measurements
