"""Compute an exact product with the Gram matrix of all 60,000 Fashion-MNIST training images.

The matrix would take 14 GB, and is never stored. Reads fashion_mnist.npz from the directory
JAXKERN_DATA. docs/benchmarks.md lists the source.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

import jaxkern as jk

GAMMA = 0.01
VECTOR_COUNT = 16
CHECKED_ROWS = 32
ERROR_BOUND = 2e-5


def get_data_path() -> Path:
    """Return the path of the data set, or exit if it does not exist."""
    path = Path(os.environ.get("JAXKERN_DATA", "data"), "fashion_mnist.npz")
    if not path.exists():
        sys.exit(f"{path} does not exist. Set JAXKERN_DATA to the directory that contains it.")
    return path


def main() -> None:
    """Multiply the Gram matrix by random vectors, and check a sample of rows in float64."""
    with np.load(get_data_path()) as data:
        images = data["x_train"]
    x = images.reshape(len(images), -1).astype(np.float32) / 255
    v = np.random.default_rng(1).standard_normal((len(x), VECTOR_COUNT), np.float32)

    start = time.perf_counter()
    product = (jk.GramOperator(jk.kernels.RBF(GAMMA), x) @ v).block_until_ready()
    seconds = time.perf_counter() - start
    print(f"K @ V for {len(x):,} images took {seconds:.1f} s, including compilation.")

    rows = np.linspace(0, len(x) - 1, CHECKED_ROWS).astype(int)
    expected = np.exp(-GAMMA * cdist(x[rows], x, "sqeuclidean")) @ v
    error = (np.abs(np.asarray(product)[rows] - expected) / np.abs(v).sum(0)).max()
    print(f"Maximum error on {CHECKED_ROWS} rows, relative to the 1-norm of v: {error:.0e}")
    if not error <= ERROR_BOUND:
        sys.exit(f"The error {error:.1e} exceeds the documented bound {ERROR_BOUND:.0e}.")


if __name__ == "__main__":
    main()
