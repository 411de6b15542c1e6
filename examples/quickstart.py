"""Time exact RBF Gram computations and an SVM against scikit-learn, and check their accuracy.

Without a file, the points are color patches of scikit-learn's two sample images, and the SVM
predicts the image that a patch comes from.
"""

import argparse
import math
import os
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.datasets import load_sample_images
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import jaxkern as jk
from jaxkern.support import devices
from jaxkern.timing import time_call

DENSE_ROWS = 10_000
CHECKED_ROWS = 32
BASELINE_CHUNK_ROWS = 512
MAX_BASELINE_PAIRS = 10**9
MAX_BASELINE_SVM_ROWS = 30_000


def extract_sample_patches() -> np.ndarray:
    """Return the 4 x 4 patches on a grid over both sample images, with values in [0, 1]."""
    images = np.stack(load_sample_images().images)
    patches = np.lib.stride_tricks.sliding_window_view(images, (4, 4), (1, 2))[:, ::5, ::4]
    return patches.reshape(-1, 48).astype(np.float32) / 255


def read_points(path: Path) -> np.ndarray:
    """Memory-map a .npy file, and flatten each entry along its first axis into one point."""
    points = np.lib.format.open_memmap(path, "r")
    if points.ndim == 0 or points.size == 0:
        raise ValueError(f"the array has shape {points.shape}, and contains no points")
    return points.reshape(len(points), -1)


def describe_backend(device: jax.Device) -> str:
    """Return the device and its default Gram backend, with the reason for that default."""
    profile = devices.get_device_profile(device)
    instruction = profile.matrix_instruction
    if instruction == "wgmma":
        backend = "fused (wgmma)."
    elif instruction:
        backend = f"xla. Pass backend='fused' for the fused kernel ({instruction})."
    elif profile == devices.TENSOR_CORES:
        backend = (
            "xla. This GPU can run the fused kernel, but that needs jax 0.11.2 and Python 3.12, "
            f"and this is jax {jax.__version__} on Python {platform.python_version()}. "
            "To upgrade: rm -r .venv && make run PYTHON=python3.12"
        )
    else:
        backend = "xla. The fused kernel needs an NVIDIA GPU of compute capability 8.0 or more."
    return f"Device: {device.device_kind}. Backend: {backend}"


def print_comparison(
    run_jaxkern: Callable[[], object],
    baselines: list[Callable[[], object]],
    format_result: Callable[..., str],
) -> None:
    """Print the time and the result of jaxkern, and of the fastest scikit-learn baseline."""
    timing = time_call(run_jaxkern, repeats=3)
    print(f"  jaxkern       {timing.warm:8.3f} s   {format_result(timing.result)}", end="")
    print(f"   (first call {timing.cold:.2f} s, including compilation)")
    if baselines:
        timings = (time_call(baseline, repeats=1) for baseline in baselines)
        fastest = min(timings, key=lambda candidate: candidate.warm)
        print(f"  scikit-learn  {fastest.warm:8.3f} s   {format_result(fastest.result)}", end="")
        print(f"   (jaxkern is {fastest.warm / timing.warm:.1f}x as fast)")


def format_error(x: np.ndarray, gamma: float, v: np.ndarray | None, result: jax.Array) -> str:
    """Return the maximum error of K, or of K @ v, against float64 on a sample of rows."""
    rows = np.linspace(0, len(x) - 1, CHECKED_ROWS).astype(int)
    expected = np.exp(-gamma * cdist(np.float64(x[rows]), np.float64(x), "sqeuclidean"))
    expected = expected if v is None else expected @ v
    return f"error {np.abs(np.asarray(result[rows]) - expected).max():.0e}"


def compute_sklearn_product(
    x: np.ndarray, gamma: float, v: np.ndarray, threaded: bool
) -> np.ndarray:
    """Return K @ v in row chunks, parallel across chunks if `threaded` and else inside BLAS."""
    chunks = np.array_split(x, math.ceil(len(x) / BASELINE_CHUNK_ROWS))
    worker_count, blas_threads = (os.cpu_count(), 1) if threaded else (1, None)
    with threadpool_limits(blas_threads), ThreadPoolExecutor(worker_count) as pool:
        return np.concatenate(list(pool.map(lambda rows: rbf_kernel(rows, x, gamma) @ v, chunks)))


def compare_gram(x: np.ndarray) -> None:
    """Compute a dense Gram matrix, and then a kernel density estimate without storing K."""
    gamma = float(jk.median_gamma(x))
    kernel = jk.kernels.RBF(gamma)
    row_count, feature_count = x.shape
    print(f"{row_count:,} points with {feature_count} features.")
    print(f"RBF kernel, with gamma {gamma:.3g} from the median distance.")

    subset = np.asarray(x[:DENSE_ROWS])
    print(f"\nDense Gram matrix, {len(subset):,} x {len(subset):,}")
    print_comparison(
        lambda: jk.gram(kernel, subset),
        [
            partial(pairwise_kernels, subset, subset, "rbf", gamma=gamma, n_jobs=n_jobs)
            for n_jobs in (None, -1)
        ],
        partial(format_error, subset, gamma, None),
    )

    v, pair_count = np.full(row_count, 1 / row_count, np.float32), row_count**2
    print(f"\nDensity at each point: K @ v over {pair_count:,} pairs, never stored")
    baselines = [partial(compute_sklearn_product, x, gamma, v, flag) for flag in (False, True)]
    print_comparison(
        lambda: jk.GramOperator(kernel, x) @ v,
        baselines if pair_count <= MAX_BASELINE_PAIRS else [],
        partial(format_error, x, gamma, v),
    )
    if pair_count > MAX_BASELINE_PAIRS:
        print(f"  scikit-learn is not timed above {MAX_BASELINE_PAIRS:,} pairs.")


def compare_svm(x: np.ndarray, y: np.ndarray) -> None:
    """Train an SVM on half of the points, and score it on the other half."""
    x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0, test_size=0.5)
    print(f"\nSVM: fit to {len(x_train):,} points, and predict {len(x_test):,} others")
    baselines = [lambda: svm.SVC(C=10, cache_size=2000).fit(x_train, y_train).score(x_test, y_test)]
    print_comparison(
        lambda: jk.SVC(C=10).fit(x_train, y_train).score(x_test, y_test),
        baselines if len(x_train) <= MAX_BASELINE_SVM_ROWS else [],
        lambda accuracy: f"accuracy {accuracy:.4f}",
    )
    if len(x_train) > MAX_BASELINE_SVM_ROWS:
        print(f"  scikit-learn is not timed above {MAX_BASELINE_SVM_ROWS:,} points.")


def run_comparisons(points_path: Path | None, labels_path: Path | None) -> None:
    """Run the comparisons on the files, or on the sample images."""
    x = extract_sample_patches() if points_path is None else read_points(points_path)
    y = np.repeat([0, 1], len(x) // 2) if points_path is None else None
    y = y if labels_path is None else np.lib.format.open_memmap(labels_path, "r")
    print(describe_backend(jax.devices()[0]))
    compare_gram(x)
    if y is None:
        print("\nFor an SVM too, pass a file of labels: make run DATA=points.npy LABELS=labels.npy")
    else:
        compare_svm(x, y)


def main() -> None:
    """Read the file names from the command line, and exit with a message if one is invalid."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("points", nargs="?", type=Path, help="a .npy file with one point per row")
    parser.add_argument("labels", nargs="?", type=Path, help="a .npy file with one label per point")
    paths = parser.parse_args()
    try:
        run_comparisons(paths.points, paths.labels)
    except (OSError, ValueError) as error:
        names = " and ".join(str(path) for path in (paths.points, paths.labels) if path)
        sys.exit(f"Cannot use {names or 'the sample images'} as .npy data: {error}")


if __name__ == "__main__":
    main()
