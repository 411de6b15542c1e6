"""Pipelines whose stages are prefetched."""

import threading

import jax
import numpy as np
import pytest

from jaxkern.support.compilation.function import PREFETCH_THREAD_NAME
from jaxkern.support.compilation.stages import run_stages
from jaxkern.support.order_statistics import compute_weighted_median, compute_weighted_quantile


@pytest.mark.parametrize(("row_count", "is_committed"), [(37, False), (39, True)])
def test_run_stages_prefetches_and_compiles_each_stage_once(row_count, is_committed, compilations):
    def run_pipeline(run_stage, values):
        median = run_stage(compute_weighted_median, values, values)
        quantile = run_stage(compute_weighted_quantile, values, values, median)
        if isinstance(quantile, jax.ShapeDtypeStruct):
            for thread in threading.enumerate():
                if thread.name == PREFETCH_THREAD_NAME:
                    thread.join()
            prefetched.extend(compilations)
        return quantile

    prefetched, values = [], np.arange(row_count, dtype=np.float32)
    values = jax.device_put(values, jax.devices()[0]) if is_committed else values
    for _ in range(2):
        # The medians are 26 and 27, and 1 + ... + 7 is the first sum to reach them.
        assert np.asarray(run_stages(run_pipeline, values)) == 7
    assert len(prefetched) == 2
    assert compilations == prefetched
