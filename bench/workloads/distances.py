"""Distance transforms and chamfer distances in jaxkern and in other libraries."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from scipy import ndimage

import jaxkern as jk
from bench.cases import TimedCall
from bench.workloads import pedestrians

_CHECKED_IMAGES = 8


def load_edge_maps(image_count: int) -> np.ndarray:
    """Return the edge maps of the first `image_count` INRIA crops."""
    data = pedestrians.load_pedestrians()
    return np.asarray(jk.vision.edges(np.r_[data.x, data.x_test][:image_count]))


def generate_masks(image_count: int, shape: tuple[int, int], density: float) -> np.ndarray:
    """Return masks whose pixels are True with probability `density`. No mask is empty."""
    masks = np.random.default_rng(0).random((image_count, *shape)) < density
    masks[:, shape[0] // 3, shape[1] // 3] = True
    return masks


def prepare_jaxkern(masks: np.ndarray) -> TimedCall:
    """Return a call that computes the distance transforms in one batch."""
    device_masks = jax.device_put(masks)
    return lambda: jk.vision.distance_transform(device_masks)


def prepare_scipy(masks: np.ndarray) -> TimedCall:
    """Return the distance transforms in SciPy."""
    return _prepare_threaded(ndimage.distance_transform_edt, masks)


def prepare_opencv(masks: np.ndarray) -> TimedCall:
    """Return the distance transforms with OpenCV's exact method."""
    import cv2

    cv2.setNumThreads(1 if len(masks) > 1 else os.cpu_count())
    return _prepare_threaded(
        lambda image: cv2.distanceTransform(image, cv2.DIST_L2, cv2.DIST_MASK_PRECISE), masks
    )


def prepare_edt(masks: np.ndarray) -> TimedCall:
    """Return the distance transforms in the edt package."""
    import edt

    thread_count = 1 if len(masks) > 1 else 0  # 0 selects all cores.
    return _prepare_threaded(lambda image: edt.edt(image, parallel=thread_count), masks)


def prepare_cupy(masks: np.ndarray) -> TimedCall:
    """Return the distance transforms in CuPy, which takes one image per call."""
    import cupy
    from cupyx.scipy.ndimage import distance_transform_edt

    images = cupy.asarray(~masks)

    def transform_images() -> list[cupy.ndarray]:
        distances = [distance_transform_edt(image, float64_distances=False) for image in images]
        cupy.cuda.Device().synchronize()
        return distances

    return transform_images


def prepare_matmul(masks: np.ndarray) -> TimedCall:
    """Return only the matrix product that all-pairs chamfer distances require, in NumPy."""
    a = np.float32(masks.reshape(len(masks), -1))
    b = a + 1
    return lambda: a @ b.T


def compute_transform_error(masks: np.ndarray, distances: Sequence[np.ndarray]) -> float:
    """Return the maximum relative difference from SciPy, over the first `_CHECKED_IMAGES`."""
    expected = np.array([ndimage.distance_transform_edt(~mask) for mask in masks[:_CHECKED_IMAGES]])
    # `get` copies a CuPy array to the host.
    actual = [
        image.get() if hasattr(image, "get") else image for image in distances[:_CHECKED_IMAGES]
    ]
    return float((abs(np.array(actual) - expected) / np.maximum(expected, 1)).max())


def compute_chamfer_error(masks: np.ndarray, distances: jax.Array) -> float:
    """Return the maximum relative error of the symmetric distances of the first images."""
    masks = masks[:_CHECKED_IMAGES]
    directed = np.array(
        [[ndimage.distance_transform_edt(~b)[a].mean() for b in masks] for a in masks]
    )
    expected = (directed + directed.T) / 2
    return float(abs(distances[: len(masks), : len(masks)] - expected).max() / expected.max())


def _prepare_threaded(
    transform: Callable[[np.ndarray], np.ndarray], masks: np.ndarray
) -> TimedCall:
    """Return a call that transforms one chunk of images per core. The inversion is not timed."""
    pool, chunks = ThreadPoolExecutor(), np.array_split(np.uint8(~masks), os.cpu_count())

    def transform_images() -> list[np.ndarray]:
        outputs = pool.map(lambda chunk: list(map(transform, chunk)), chunks)
        return [image for output in outputs for image in output]

    return transform_images
