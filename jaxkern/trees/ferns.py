"""Random ferns (Ozuysal, Calonder, Lepetit and Fua, 2010).

A fern reads the results of its binary tests as the bits of a cell index, and counts the classes in
each cell. The ferns are combined as in naive Bayes. Counts are additive, so fitting is incremental.
"""

import dataclasses
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support import memory
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.column_names import ColumnNames, check_column_names, get_column_names
from jaxkern.support.compilation import jit
from jaxkern.support.indexing import IN_BOUNDS, decode_labels, gather_in_bounds
from jaxkern.support.padding import ceil_divide, pad_with_zeros, round_up_to_bucket
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Array, ArrayLike, Scalar
from jaxkern.support.validation import validate_positive_integer, validate_positive_scalar
from jaxkern.support.xla_workarounds import BARRIER_OPTIONS
from jaxkern.trees.features.base import FeatureReader, compute_midpoints
from jaxkern.trees.features.patch_tests import PatchTests
from jaxkern.trees.features.tabular import TableReader
from jaxkern.trees.inference import drop_fields, map_concrete_samples, map_samples
from jaxkern.trees.validation import convert_key_to_seed, validate_table, validate_training_data

_MAX_DEPTH = 24
_FIXED_POINT_TOTAL = 2.0**60
_ENTRIES_PER_BATCH = 2**22
_MAX_REPEAT_COUNT = 1000
# Fields that compiled prediction does not take.
_HOST_FIELDS = "counts", "classes", "column_names"


@register_pickling
class Ferns(eqx.Module):
    """Fitted random ferns, as a pytree.

    `fit_ferns` returns it. Prediction works under `jax.jit` and `jax.vmap`.

    Attributes
    ----------
    reader : FeatureReader
        Computes the features of a sample: table columns, or pixel tests.
    features, thresholds : arrays of shape (depth, n_ferns)
        Bit `i` of fern `j`'s cell index is whether `features[i, j]` exceeds `thresholds[i, j]`.
    counts : array of shape (n_ferns, 2**depth, n_classes)
        The total sample weight of each class in each cell.
    log_likelihoods : array of shape (n_ferns, 2**depth, n_classes)
        log P(cell | class), smoothed by `prior`.
    log_priors : array of shape (n_classes,)
        log P(class).
    prior : float
        The pseudocount of each cell, in the units of `counts`.
    classes : array of shape (n_classes,)
        The sorted class labels.
    column_names : tuple of str or None
        The column names of the training data, if it was a data frame.
    """

    reader: FeatureReader
    features: np.ndarray
    thresholds: np.ndarray
    counts: np.ndarray
    log_likelihoods: np.ndarray
    log_priors: np.ndarray
    prior: Scalar
    classes: np.ndarray
    column_names: ColumnNames = eqx.field(static=True, default=None)

    def apply(self, x: ArrayLike) -> jax.Array:
        """Return the cell that each sample reaches in each fern.

        Parameters
        ----------
        x : array of shape (n_samples, ...)
            Samples with the shape of the training samples. NaN is below every threshold.

        Returns
        -------
        jax.Array of shape (n_samples, n_ferns)
            Cell indices, from 0 to `2**depth - 1`.
        """
        check_column_names(self.column_names, x)
        ferns = drop_fields(self, *_HOST_FIELDS, "log_likelihoods", "log_priors")
        return map_samples(_compute_cell_indices, ferns, self.thresholds.dtype, x)

    def predict_log_proba(self, x: ArrayLike) -> jax.Array:
        """Return log P(class | x) = log P(class) + sum over ferns of log P(cell | class) + const.

        Parameters
        ----------
        x : array of shape (n_samples, ...)
            Samples with the shape of the training samples. NaN is below every threshold.

        Returns
        -------
        jax.Array of shape (n_samples, n_classes)
            Log probabilities, in the order of `classes`.
        """
        check_column_names(self.column_names, x)
        ferns = drop_fields(self, *_HOST_FIELDS)
        return map_samples(_compute_log_probabilities, ferns, self.thresholds.dtype, x)

    def predict_proba(self, x: ArrayLike) -> jax.Array:
        """Return the class probabilities. As in any naive Bayes model, they are overconfident.

        Parameters
        ----------
        x : array of shape (n_samples, ...)
            Samples with the shape of the training samples. NaN is below every threshold.

        Returns
        -------
        jax.Array of shape (n_samples, n_classes)
            Probabilities, in the order of `classes`.
        """
        return jnp.exp(self.predict_log_proba(x))

    def predict(self, x: ArrayLike) -> Array:
        """Return the most probable class.

        Parameters
        ----------
        x : array of shape (n_samples, ...)
            Samples with the shape of the training samples. NaN is below every threshold.

        Returns
        -------
        array of shape (n_samples,)
            Labels from `classes`.
        """
        return decode_labels(self.classes, self.predict_log_proba(x).argmax(1))

    @convert_explicit_axes
    def updated(
        self, x: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> "Ferns":
        """Return a copy that has also counted these samples. This cannot be traced.

        Parameters
        ----------
        x : array of shape (n_samples, ...)
            Samples with the shape of the training samples.
        y : array of shape (n_samples,)
            Labels, which must all be in `classes`.
        sample_weight : array of shape (n_samples,), optional
            Non-negative weights. The default is 1 for each sample.

        Returns
        -------
        Ferns
            The model with the same tests, and with new counts and probabilities.
        """
        check_column_names(self.column_names, x)
        samples, y, weights = validate_training_data(x, y, sample_weight)
        if y.ndim != 1 or not np.isin(y, self.classes).all():
            raise ValueError(f"y must be a vector of labels in classes={self.classes.tolist()}.")
        labels = np.searchsorted(self.classes, y).astype(np.int32)
        counts = self.counts + self._count_samples(samples, labels, weights)
        totals, dtype = counts[0].sum(0), self.thresholds.dtype
        # Scale all classes to one size, or a rare class would be the likeliest in each empty cell.
        smoothed = counts / np.where(totals > 0, totals, 1) * totals[totals > 0].mean() + self.prior
        with np.errstate(divide="ignore"):
            return dataclasses.replace(
                self,
                counts=counts,
                log_likelihoods=np.log(smoothed / smoothed[0].sum(0), dtype=dtype),
                log_priors=np.log(totals / totals.sum(), dtype=dtype),
            )

    def _count_samples(self, x: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the increments of `counts`, summed in fixed point so that order has no effect."""
        fern_count, cell_count, _ = self.counts.shape
        # A unit that is a power of 2 keeps integer weights exact.
        unit = 2.0 ** np.ceil(np.log2(weights.sum())) / _FIXED_POINT_TOTAL
        weights = np.round(weights / unit).astype(np.int64)
        size = max(1, _ENTRIES_PER_BATCH // fern_count)
        with jax.enable_x64(True):
            sums: Array = np.zeros(self.counts.size, np.int64)
            for rows in (slice(start, start + size) for start in range(0, len(x), size)):
                batch = np.asarray(self.apply(x[rows])), labels[rows], weights[rows]
                padded = (pad_with_zeros(array, round_up_to_bucket(len(array))) for array in batch)
                sums = _accumulate_counts(sums, *padded, cell_count=cell_count)
            return unit * np.asarray(sums).reshape(self.counts.shape)


@convert_explicit_axes
def fit_ferns(
    x: ArrayLike,
    y: ArrayLike,
    n_ferns: int = 100,
    depth: int = 10,
    *,
    prior: Scalar = 0.1,
    patch_tests: str | Sequence[str] | None = None,
    classes: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    key: int | jax.Array = 0,
) -> Ferns:
    """Fit random ferns: draw their tests, and count the samples in each cell.

    Each threshold is at a random quantile of its feature in `x`. Fitting cannot be traced.

    Parameters
    ----------
    x : array of shape (n_samples, n_features)
        NaN is below every threshold. With `patch_tests`, the shape is (n_samples, height, width)
        or (n_samples, height, width, channels), and NaN is not allowed.
    y : array of shape (n_samples,)
        Class labels.
    n_ferns : int, default=100
        The number of ferns.
    depth : int, default=10
        The number of binary tests in each fern, at most 24.
    prior : float, default=0.1
        The pseudocount of each cell, in samples of typical weight.
    patch_tests : str or sequence of str, optional
        The types of pixel test for image patches, as in `fit_forest_classifier`.
    classes : array of shape (n_classes,), optional
        All labels, if `Ferns.updated` will receive some that are not in `y`.
    sample_weight : array of shape (n_samples,), optional
        Non-negative weights. The default is 1 for each sample.
    key : int or JAX key, default=0
        The seed of the tests.

    Returns
    -------
    Ferns
        The fitted model, a pytree.

    Raises
    ------
    TooLargeError
        If the `n_ferns * 2**depth * n_classes` counts do not fit in memory.
    """
    column_names = get_column_names(x)
    samples, y, weights = validate_training_data(x, y, sample_weight)
    depth = validate_positive_integer(depth, "depth", _MAX_DEPTH)
    shape = depth, validate_positive_integer(n_ferns, "n_ferns")
    prior = validate_positive_scalar(prior, "prior", float) * _compute_weight_unit(weights)
    classes = np.unique(y if classes is None else classes)
    size = n_ferns * 2**depth * len(classes)
    memory.check_available_memory(40 * size, None, f"Counting {size:,} cells", "Decrease depth.")
    rng = np.random.default_rng(convert_key_to_seed(key))
    quantiles = rng.random(shape)
    if patch_tests is None:
        samples = validate_table(samples)
        reader: FeatureReader = TableReader(samples.shape[1:])
        features = rng.integers(samples.shape[1], size=shape, dtype=np.int32)
    else:
        reader = PatchTests.draw_random(samples, patch_tests, quantiles.size, rng)
        features = rng.permutation(np.arange(quantiles.size, dtype=np.int32)).reshape(shape)
    selection = _FeatureSelection(reader, features)
    thresholds = _compute_thresholds(selection, samples, weights, quantiles)
    if isinstance(reader, PatchTests):
        thresholds[reader.is_binary[features]] = 0.5
    counts, unset = np.zeros((n_ferns, 2**depth, len(classes))), np.zeros(0)
    empty = Ferns(reader, features, thresholds, counts, unset, unset, prior, classes, column_names)
    return empty.updated(samples, y, weights)


def _compute_weight_unit(weights: np.ndarray) -> float:
    """Return the weight of one sample, which scales with a common factor in `weights`.

    Small integer multiples of the smallest weight are counts of it, and so equal repeated rows.
    """
    positive = weights[weights > 0]
    ratios = positive / positive.min()
    are_counts = ratios.max() <= _MAX_REPEAT_COUNT and np.allclose(ratios, ratios.round(), 1e-6, 0)
    return positive.min() if are_counts else positive.mean()


class _FeatureSelection(eqx.Module):
    reader: FeatureReader
    features: np.ndarray


def _compute_thresholds(
    selection: _FeatureSelection, x: np.ndarray, weights: np.ndarray, quantiles: np.ndarray
) -> np.ndarray:
    """Return thresholds at weighted `quantiles`, each midway between two distinct values."""
    rows = np.flatnonzero(weights)
    rows = rows[:: ceil_divide(len(rows) * quantiles.size, _ENTRIES_PER_BATCH)]
    dtype = x.dtype if isinstance(selection.reader, TableReader) else np.dtype(np.float32)
    values = map_concrete_samples(_read_selected_features, selection, dtype, x[rows]).T
    order = np.argsort(values)
    values = np.take_along_axis(values.astype(dtype), order, 1)
    sorted_weights = weights[rows][order]
    cumulative = np.where(np.isnan(values), 0, sorted_weights).cumsum(1)
    indices = (cumulative < quantiles.reshape(-1, 1) * cumulative[:, -1:]).sum(1, keepdims=True)
    selected = np.take_along_axis(values, indices, 1)
    above = np.where(values > selected, values, np.inf).min(1)
    below = np.where(values < selected, values, -np.inf).max(1)
    # A feature's largest value has no gap above it, so the gap below it is used.
    low, high = np.where(above < np.inf, [selected[:, 0], above], [below, selected[:, 0]])
    return compute_midpoints(np.where(low > -np.inf, low, high), high).reshape(quantiles.shape)


@jit(compiler_options=BARRIER_OPTIONS)
def _read_selected_features(selection: _FeatureSelection, matrix: jax.Array) -> jax.Array:
    rows = lax.iota(np.int32, len(matrix))
    return selection.reader.read_features(matrix, rows, selection.features.reshape(-1, 1)).T


@jit(compiler_options=BARRIER_OPTIONS)
def _compute_cell_indices(ferns: Ferns, matrix: jax.Array) -> jax.Array:
    rows, cells = lax.iota(np.int32, len(matrix)), jnp.int32(0)
    for bit, features in enumerate(ferns.features):
        values = ferns.reader.read_features(matrix, rows, features[:, None])
        cells |= (values > ferns.thresholds[bit, :, None]).astype(np.int32) << bit
    return cells.T


@jit(compiler_options=BARRIER_OPTIONS)
def _compute_log_probabilities(ferns: Ferns, matrix: jax.Array) -> jax.Array:
    def add_fern(total: jax.Array, fern_and_cells: tuple) -> tuple[jax.Array, None]:
        return total + gather_in_bounds(ferns.log_likelihoods, fern_and_cells), None

    cells = _compute_cell_indices(ferns, matrix).T
    log_priors = jnp.broadcast_to(ferns.log_priors, (len(matrix), len(ferns.log_priors)))
    log_joint, _ = lax.scan(add_fern, log_priors, (lax.iota(np.int32, len(cells)), cells))
    return jax.nn.log_softmax(log_joint)


@jit(donate_argnames="sums", static_argnames="cell_count")
def _accumulate_counts(
    sums: Array, cells: jax.Array, labels: jax.Array, weights: jax.Array, cell_count: int
) -> jax.Array:
    fern_count = cells.shape[1]
    class_count = len(sums) // (fern_count * cell_count)
    indices = (np.arange(fern_count)[:, None] * cell_count + cells.T) * class_count + labels
    return jnp.asarray(sums).at[indices].add(weights, **IN_BOUNDS)
