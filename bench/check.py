"""Run the `gpu` tests and a few small cases of every suite, within eight minutes and with no data.

Everything runs concurrently, so this checks correctness only. For timings use `python -m bench`.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import overview, report, runner, suites
from jaxkern.support.threads import count_cores

_TIMEOUT_SECONDS = 7.5 * 60
_TEST_DIRECTORY = Path(__file__).parents[1] / "tests"


def main(output_directory: Path) -> int:
    """Return 1 if anything failed or timed out."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    # Many processes share the GPU, and autotuning each executable would take most of the time.
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_FLAGS=flags)
    os.environ.pop("JAXKERN_DATA", None)
    machine, worker_count = runner.query_machine(), max(count_cores() // 3, 2)
    with ThreadPoolExecutor(1) as test_executor, ThreadPoolExecutor(worker_count) as pool:
        tests = test_executor.submit(_run_gpu_tests, deadline)
        pending = {
            suite: [
                pool.submit(runner.run_group, group, deadline)
                for group in runner.select_groups(suite, True, pattern, machine)
            ]
            for suite, pattern in suites.SMOKE_TEST_PATTERNS.items()
        }
    results = {
        suite: [row for future in futures for row in future.result()]
        for suite, futures in pending.items()
        if futures
    }
    for suite, rows in results.items():
        report.write_results(output_directory, suite, machine, rows, [])
        print(*map(report.format_progress, rows), sep="\n")
    print(f"Written to {overview.write_overview(output_directory, machine, results)}")
    rows = [row for part in results.values() for row in part]
    has_timed_out = any(runner.TIMED_OUT in row.skipped.values() for row in rows)
    return int(has_timed_out or not tests.result() or not all(row.is_successful() for row in rows))


def _run_gpu_tests(deadline: float) -> bool:
    worker_count = max(2 * count_cores() // 3, 1)
    options = f"-q -m gpu -n {worker_count} --dist worksteal -p no:benchmark".split()
    try:
        arguments = ["pytest", str(_TEST_DIRECTORY), *options]
        process = runner.run_module(arguments, deadline=deadline)
    except subprocess.TimeoutExpired as error:
        print(f"The tests timed out:\n{(error.stdout or b'').decode()[-2000:]}")
        return False
    print(process.stdout[-6000:], process.stderr[-2000:])
    return process.returncode == 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else "results")))
