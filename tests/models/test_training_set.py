"""The copies that a fit makes of its training points."""

import tracemalloc

import numpy as np

import jaxkern as jk
from jaxkern.models.training_set import TrainingSet


def test_training_set_of_numpy_points_makes_exactly_one_copy():
    x = np.ones((4096, 512), np.float32)
    tracemalloc.start()
    try:
        training_set = TrainingSet.from_inputs(jk.kernels.RBF(), x, None)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * x.nbytes
    x[...] = 2
    assert (training_set.points == 1).all()
    assert (np.asarray(training_set.matrix.problem.x["x"].values) == 1).all()
