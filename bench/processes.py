"""Measure the memory and time of one Gram product that is sharded over local processes."""

import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import psutil

import jaxkern as jk
from bench import runner
from bench.worker import get_peak_resident_bytes
from jaxkern.timing import time_call

_ROW_COUNT, _COLUMN_COUNT, _FEATURE_COUNT = 1_000_003, 1001, 128


def main() -> None:
    """Print the increase in resident memory of each process, for 1, 2 and 4 processes."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "x.npy")
        rng = np.random.default_rng(0)
        np.save(path, rng.standard_normal((_ROW_COUNT, _FEATURE_COUNT), np.float32))
        for process_count in (1, 2, 4):
            # Binding to port 0 makes the operating system choose a free port.
            with socket.create_server(("127.0.0.1", 0)) as server:
                address = f"127.0.0.1:{server.getsockname()[1]}"
            commands = [
                ["bench.processes", str(path), address, str(process_count), str(process_id)]
                for process_id in range(process_count)
            ]
            with ThreadPoolExecutor(process_count) as pool:
                processes = list(pool.map(partial(runner.run_module, cpu_only=True), commands))
            outputs = [
                process.stderr[-500:] if process.returncode else process.stdout.splitlines()[-1]
                for process in processes
            ]
            print(f"{process_count} processes:", "; ".join(outputs))


def _run_process(path: str, address: str, process_count: str, process_id: str) -> None:
    jax.distributed.initialize(
        address, int(process_count), int(process_id), coordinator_bind_address=address
    )
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    x = np.load(path, mmap_mode="r")
    initial_bytes = psutil.Process().memory_info().rss
    K = jk.GramOperator(jk.kernels.RBF(), x, x[:_COLUMN_COUNT], mesh=mesh)
    seconds = time_call(lambda: K @ np.ones(_COLUMN_COUNT), repeats=1).warm
    print(f"{(get_peak_resident_bytes() - initial_bytes) / 1e6:.0f} MB, {seconds:.2f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        _run_process(*sys.argv[1:])
    else:
        main()
