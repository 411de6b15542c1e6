"""The fitted forest, and tree traversal."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.support.column_names import ColumnNames, check_column_names
from jaxkern.support.compilation import jit
from jaxkern.support.indexing import IN_BOUNDS, decode_labels, gather_in_bounds
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Array, ArrayLike
from jaxkern.support.xla_workarounds import BARRIER_OPTIONS
from jaxkern.trees.features.base import FeatureReader, is_right_branch
from jaxkern.trees.features.windows import Samples, Windows
from jaxkern.trees.inference import TileFunction, drop_fields, map_samples

# The number of levels that a sample descends between two checks for a leaf.
_STEPS_PER_CHECK = 4


@register_pickling
class Leaves(NamedTuple):
    """The leaf values, as a CSR matrix of shape (nodes, classes or targets).

    Node `i` has `values[j]` in column `outputs[j]`, for `starts[i] <= j < starts[i + 1]`. A leaf
    lists only the classes that it contains, so its size does not grow with the number of classes.
    """

    starts: np.ndarray
    outputs: np.ndarray
    values: np.ndarray


@register_pickling
class Forest(eqx.Module):
    """A fitted forest, as a pytree. The nodes of all trees are concatenated in flat arrays.

    `fit_forest_classifier` and `fit_forest_regressor` return it. Prediction works under `jax.jit`
    and `jax.vmap`. The node arrays are padded, and only their first `roots[-1]` entries are nodes.

    Attributes
    ----------
    reader : FeatureReader
        Computes the features of a sample: table columns, or pixel tests.
    roots : array of shape (n_trees + 1,)
        The first node of each tree, followed by the number of nodes.
    child : array of shape (n_nodes,)
        The left child of each node. The right child is the next node. A leaf is its own child.
    test : array of shape (n_nodes,)
        Twice the index of each node's feature, plus 1 if missing values go right.
    threshold : array of shape (n_nodes,)
        A sample goes right if its feature value is greater than this.
    leaves : Leaves
        The class fractions or the mean targets of the leaves, as a sparse matrix.
    gains : array of shape (n_features,)
        Each feature's fraction of a tree's impurity decrease, summed over the trees.
    width : int
        The number of classes or of regression targets.
    classes : array of shape (n_classes,) or None
        The sorted class labels, or None in regression.
    is_vector : bool
        Whether the training `y` had shape (n_samples,), so that predictions do too.
    column_names : tuple of str or None
        The column names of the training data, if it was a data frame.
    """

    reader: FeatureReader
    roots: np.ndarray
    child: np.ndarray
    test: np.ndarray
    threshold: np.ndarray
    leaves: Leaves
    gains: np.ndarray
    width: int = eqx.field(static=True)
    classes: np.ndarray | None = None
    is_vector: bool = eqx.field(static=True, default=False)
    column_names: ColumnNames = eqx.field(static=True, default=None)

    @property
    def trees(self) -> int:
        """The number of trees."""
        return len(self.roots) - 1

    @property
    def importances(self) -> np.ndarray:
        """Each feature's fraction of the impurity decrease, averaged over the trees."""
        return self.gains / (self.gains.sum() + (self.gains.sum() == 0))

    def parents(self) -> np.ndarray:
        """Return the parent of each node.

        Returns
        -------
        ndarray of shape (n_nodes,)
            Node indices. A root is its own parent.
        """
        node_count = int(self.roots[-1])
        child = np.asarray(self.child)[:node_count]
        parents = np.arange(len(child))
        internal = np.flatnonzero(child != parents)
        parents[child[internal]] = parents[child[internal] + 1] = internal
        return parents

    def apply(self, x: ArrayLike | Windows) -> jax.Array:
        """Return the leaf that each sample reaches in each tree.

        Parameters
        ----------
        x : array of shape (n_samples, ...)
            Samples with the shape of the training samples. NaN is a missing value.

        Returns
        -------
        jax.Array of shape (n_samples, n_trees)
            Node indices, relative to the root of each tree.
        """
        return self._map_samples(_compute_leaf_indices, x)

    def predict_proba(self, x: ArrayLike | Windows) -> jax.Array:
        """Return the class fractions of the leaves, averaged over the trees.

        Parameters
        ----------
        x : array of shape (n_samples, ...)
            Samples with the shape of the training samples. NaN is a missing value.

        Returns
        -------
        jax.Array of shape (n_samples, n_classes)
            Probabilities, in the order of `classes`.

        Raises
        ------
        ValueError
            If this is a regression forest.
        """
        if self.classes is None:
            raise ValueError("predict_proba requires a classification forest, but classes is None.")
        return self.means(x)

    def predict(self, x: ArrayLike | Windows) -> Array:
        """Return the most probable class, or the mean of the leaves' targets.

        Parameters
        ----------
        x : array of shape (n_samples, ...)
            Samples with the shape of the training samples. NaN is a missing value.

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_outputs)
            Labels or targets, with as many axes as the training `y`.
        """
        means = self.means(x)
        if self.classes is not None:
            return decode_labels(self.classes, means.argmax(1))
        return means[:, 0] if self.is_vector else means

    def means(self, x: ArrayLike | Windows, is_counted: Array | None = None) -> jax.Array:
        """Return the leaf values, averaged over all trees or over a subset for each sample.

        Parameters
        ----------
        x : array of shape (n_samples, ...)
            Samples with the shape of the training samples. NaN is a missing value.
        is_counted : bool array of shape (n_samples, n_trees), optional
            The trees to average for each sample. The default is all trees.

        Returns
        -------
        jax.Array of shape (n_samples, width)
            Class probabilities or targets. A sample with no counted tree has zeros.
        """
        return self._map_samples(_compute_leaf_means, x, is_counted)

    def walk(self, matrix: Samples) -> jax.Array:
        """Traverse all trees. Unlike `apply`, this neither validates nor tiles its input.

        Parameters
        ----------
        matrix : jax.Array of shape (n_samples, n_entries)
            The result of `reader.flatten_samples`, which for a table is the table itself.

        Returns
        -------
        jax.Array of shape (n_trees, n_samples)
            The leaves, as indices into the node arrays.
        """
        count, tree_count = len(matrix), np.int32(self.trees)
        rows = lax.iota(np.int32, count)

        def descend_level(_: jax.Array, node: jax.Array) -> jax.Array:
            return self._select_child(matrix, rows, node)

        # Each sample moves to its next tree independently, so none waits for the deepest leaf.
        def advance_samples(state: _Traversal) -> _Traversal:
            node = lax.fori_loop(0, _STEPS_PER_CHECK, descend_level, state.node)
            entries = state.leaves.at[state.tree * count + rows]
            leaves = entries.set(node, unique_indices=True, **IN_BOUNDS)
            is_done = (gather_in_bounds(self.child, node) == node) & (state.tree < tree_count)
            tree = state.tree + is_done
            root = gather_in_bounds(self.roots, jnp.minimum(tree, tree_count - 1))
            return _Traversal(tree, jnp.where(is_done, root, node), leaves)

        zeros = jnp.zeros(count, np.int32)
        state = _Traversal(zeros, zeros, jnp.zeros((tree_count + 1) * count, np.int32))
        state = lax.while_loop(lambda s: (s.tree < tree_count).any(), advance_samples, state)
        return state.leaves.reshape(-1, count)[:-1]

    def leaves_of_one(self, sample: jax.Array) -> jax.Array:
        """Traverse all trees in parallel for one sample, without validation.

        Parameters
        ----------
        sample : jax.Array
            One sample, with the shape of a training sample.

        Returns
        -------
        jax.Array of shape (n_trees,)
            The leaves, as indices into the node arrays.
        """
        matrix = self.reader.flatten_samples(sample[None])
        return lax.while_loop(
            lambda node: (gather_in_bounds(self.child, node) != node).any(),
            lambda node: self._select_child(matrix, np.zeros((), np.int32), node),
            jnp.asarray(self.roots[:-1]),
        )

    def _select_child(self, matrix: Samples, rows: Array, node: jax.Array) -> jax.Array:
        test = lax.optimization_barrier(gather_in_bounds(self.test, node))
        values = self.reader.read_features(matrix, rows, test >> 1).astype(self.threshold.dtype)
        left, threshold = gather_in_bounds((self.child, self.threshold), node)
        return left + is_right_branch(values, test, threshold)

    def _map_samples(
        self, function: TileFunction, x: ArrayLike | Windows, *extras: Array | None
    ) -> jax.Array:
        check_column_names(self.column_names, x)
        forest = drop_fields(self, "classes", "gains", "column_names")
        return map_samples(function, forest, self.threshold.dtype, x, *extras)


class _Traversal(NamedTuple):
    """The current tree and node of each sample, and the leaves that it has reached."""

    tree: jax.Array
    node: jax.Array
    leaves: jax.Array
    """Flattened (n_trees + 1, n_samples). The extra row receives the writes of finished samples."""


@jit(compiler_options=BARRIER_OPTIONS)
def _compute_leaf_indices(forest: Forest, matrix: Samples) -> jax.Array:
    return forest.walk(matrix).T - forest.roots[:-1]


@jit(compiler_options=BARRIER_OPTIONS)
def _compute_leaf_means(forest: Forest, matrix: Samples, is_counted: jax.Array | None) -> jax.Array:
    leaves, count = forest.leaves, len(matrix)
    row_starts = lax.iota(np.int32, count) * forest.width

    def add_tree(sums: jax.Array, tree: tuple) -> tuple[jax.Array, None]:
        node, mask = tree
        start = gather_in_bounds(leaves.starts, node)
        length = (gather_in_bounds(leaves.starts, node + 1) - start) * (1 if mask is None else mask)

        def add_entry(offset: jax.Array, sums: jax.Array) -> jax.Array:
            entry = start + jnp.where(offset < length, offset, 0)
            values = jnp.where(offset < length, gather_in_bounds(leaves.values, entry), 0)
            indices = row_starts + gather_in_bounds(leaves.outputs, entry)
            return sums.at[indices].add(values, unique_indices=True, **IN_BOUNDS)

        return lax.fori_loop(np.int32(0), length.max(), add_entry, sums), None

    trees = forest.walk(matrix), None if is_counted is None else is_counted.T
    sums, _ = lax.scan(add_tree, jnp.zeros(count * forest.width, leaves.values.dtype), trees)
    if is_counted is None:
        return sums.reshape(count, -1) / forest.trees
    return sums.reshape(count, -1) / jnp.maximum(is_counted.sum(1, keepdims=True), 1)
