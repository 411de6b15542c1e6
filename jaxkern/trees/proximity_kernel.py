"""The proximity kernel of a random forest (Breiman, 2001)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.kernels.base import Point
from jaxkern.support.typing import Array
from jaxkern.trees.features.tabular import TableReader
from jaxkern.trees.forest import Forest
from jaxkern.trees.inference import drop_fields


class LeafAgreement(Kernel):
    """k(x, y) = the fraction of a forest's trees in which x and y reach the same leaf.

    The kernel is positive definite, and is not differentiable.

    Parameters
    ----------
    forest : Forest
        A fitted forest. A point has the shape of one of its training samples.

    Attributes
    ----------
    origin : array of shape (n_features,) or ()
        Subtracted from points and thresholds, so that features with a large offset, such as
        timestamps, are resolved in float32.
    """

    forest: Forest
    origin: Array
    symmetric = True
    positive_definite = True
    differentiable = False

    def __init__(self, forest: Forest):
        self.origin = _compute_origin(forest)
        if self.origin.any():
            threshold = forest.threshold - self.origin[forest.test >> 1]
            forest = dataclasses.replace(forest, threshold=threshold)
        self.forest = drop_fields(forest, "leaves", "gains", "classes", "column_names")

    def check_shape(self, x: Point) -> None:
        if getattr(x, "shape", None) != self.forest.reader.shape:
            raise ValueError(
                f"The forest takes points of shape {self.forest.reader.shape}, "
                f"got {jax.tree.map(jnp.shape, x)}."
            )

    def prepare(self, x: Point) -> Point:
        return self.prepare_pieces(x)

    def prepare_pieces(self, x: Point, *remainders: Point) -> Point:
        return self.forest.leaves_of_one(sum(remainders, x - self.origin))

    def pair(self, x: Point, y: Point) -> jax.Array:
        # XLA fuses the unrolled sum over trees into one loop over the tile.
        return functools.reduce(jnp.add, (x == y).astype(np.int32)) / len(x)


def _compute_origin(forest: Forest) -> np.ndarray:
    """Return each feature's lowest threshold if its thresholds cluster far from 0, and else 0."""
    if not isinstance(forest.reader, TableReader):
        return np.zeros(())
    threshold = np.asarray(forest.threshold)[: forest.roots[-1]]
    internal = np.flatnonzero(np.isfinite(threshold))
    low, high = np.full((2, *forest.reader.shape), [[np.inf], [-np.inf]])
    np.minimum.at(low, forest.test[internal] >> 1, threshold[internal])
    np.maximum.at(high, forest.test[internal] >> 1, threshold[internal])
    # The difference of floats within a factor of 2 of each other is exact (Sterbenz's lemma).
    is_clustered = (low <= high) & (high - low < abs(low) / 4)
    return np.where(is_clustered, low, 0).astype(np.float32).astype(np.float64)
