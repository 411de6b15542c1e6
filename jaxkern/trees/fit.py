"""The fit functions of random forests: validation, setup, and distribution of the trees."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkern.support import meshes, threads
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.column_names import get_column_names
from jaxkern.support.devices import get_device, get_operand_profile
from jaxkern.support.padding import ceil_divide, round_up_to_multiple
from jaxkern.support.progress import create_progress_bar
from jaxkern.support.typing import ArrayLike
from jaxkern.support.validation import check_choice
from jaxkern.trees.builder import criteria, postprocessing, tuning
from jaxkern.trees.builder.bootstrap import WeightSampler
from jaxkern.trees.builder.buffers import FeatureSampler, SplitContext
from jaxkern.trees.builder.grower import StoppingCriteria, TreeGrower
from jaxkern.trees.builder.postprocessing import PartialForest
from jaxkern.trees.builder.pruning import prune_trees
from jaxkern.trees.builder.settings import ForestSettings
from jaxkern.trees.features.base import QuantizedDataset
from jaxkern.trees.features.patch_tests import PatchTests
from jaxkern.trees.features.pixel_tests import PixelTests
from jaxkern.trees.features.tabular import quantize_table
from jaxkern.trees.features.windows import Windows
from jaxkern.trees.forest import Forest
from jaxkern.trees.validation import validate_table, validate_training_data

_GrowFunction = Callable[[np.ndarray, SplitContext], PartialForest]


@convert_explicit_axes
def fit_forest_classifier(
    x: ArrayLike | Windows,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    n_estimators: int = 100,
    criterion: criteria.ClassificationCriterion = "gini",
    splitter: Literal["best", "random"] = "best",
    max_features: float | str | None = "sqrt",
    max_depth: int | None = None,
    min_samples_split: float = 2,
    min_samples_leaf: float = 1,
    min_weight_fraction_leaf: float = 0.0,
    max_leaf_nodes: int | None = None,
    min_impurity_decrease: float = 0.0,
    ccp_alpha: float = 0.0,
    bootstrap: bool = True,
    max_samples: float | None = None,
    balances_each_tree: bool = False,
    patch_tests: str | Sequence[str] | PixelTests | None = None,
    n_tests: int = 4096,
    n_jobs: int | None = None,
    verbose: bool | None = None,
    key: int | jax.Array = 0,
) -> Forest:
    """Fit a random forest classifier.

    Fitting is a loop on the host and cannot be traced, but prediction can. The same `key` gives the
    same forest on every device and with any `n_jobs`.

    Parameters
    ----------
    x : array of shape (n_samples, n_features)
        NaN is a missing value. With `patch_tests`, the shape is (n_samples, height, width) or
        (n_samples, height, width, channels), and NaN is not allowed.
    y : array of shape (n_samples,)
        Class labels.
    sample_weight : array of shape (n_samples,), optional
        Non-negative weights. The default is 1 for each sample.
    n_estimators : int, default=100
        The number of trees.
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        The impurity measure. "entropy" and "log_loss" are the same.
    splitter : {"best", "random"}, default="best"
        "best" searches a histogram of each candidate feature. "random" draws one threshold for
        each, as extremely randomized trees do.
    max_features : {"sqrt", "log2"}, int, float or None, default="sqrt"
        The number of candidate features at each node. A float is a fraction, and None is all.
    max_depth : int, optional
        The maximum depth of a tree. The default is no limit.
    min_samples_split : int or float, default=2
        The minimum number of samples in a node that is split. A float is a fraction of n_samples.
    min_samples_leaf : int or float, default=1
        The minimum number of samples in a leaf. A float is a fraction of n_samples.
    min_weight_fraction_leaf : float, default=0.0
        The minimum fraction of the total weight in a leaf, at most 0.5.
    max_leaf_nodes : int, optional
        The maximum number of leaves in a tree, which are selected best first.
    min_impurity_decrease : float, default=0.0
        The minimum decrease in a tree's weighted impurity for which a node is split.
    ccp_alpha : float, default=0.0
        The cost of a split in minimal cost-complexity pruning.
    bootstrap : bool, default=True
        Whether each tree draws its samples with replacement, in proportion to their weights.
    max_samples : int or float, optional
        The number of draws if `bootstrap` is set. A float is a fraction of n_samples, which is
        the default.
    balances_each_tree : bool, default=False
        Whether each tree gives equal total weights to the classes that it draws.
    patch_tests : str or sequence of str, optional
        The types of pixel test for image patches: "value", "sum", "difference",
        "absolute_difference", "comparison", "two_differences", "orientations", or "all".
    n_tests : int, default=4096
        The number of random pixel tests that are drawn as the features, if `patch_tests` is set.
    n_jobs : int, optional
        The number of threads on a CPU. The default is one for each core, and -2 is one fewer.
    verbose : bool, optional
        Whether to show a progress bar. By default, one is shown only on a terminal.
    key : int or JAX key, default=0
        The random seed.

    Returns
    -------
    Forest
        The fitted model, a pytree.
    """
    forest = ForestTrainingProblem.from_labels(**locals()).fit_forest()
    return dataclasses.replace(forest, column_names=get_column_names(x))


@convert_explicit_axes
def fit_forest_regressor(
    x: ArrayLike | Windows,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    n_estimators: int = 100,
    criterion: criteria.RegressionCriterion = "squared_error",
    splitter: Literal["best", "random"] = "best",
    max_features: float | str | None = 1.0,
    max_depth: int | None = None,
    min_samples_split: float = 2,
    min_samples_leaf: float = 1,
    min_weight_fraction_leaf: float = 0.0,
    max_leaf_nodes: int | None = None,
    min_impurity_decrease: float = 0.0,
    ccp_alpha: float = 0.0,
    bootstrap: bool = True,
    max_samples: float | None = None,
    balances_each_tree: bool = False,
    patch_tests: str | Sequence[str] | PixelTests | None = None,
    n_tests: int = 4096,
    n_jobs: int | None = None,
    verbose: bool | None = None,
    key: int | jax.Array = 0,
) -> Forest:
    """Fit a random forest regressor.

    Fitting is a loop on the host and cannot be traced, but prediction can. The same `key` gives the
    same forest on every device and with any `n_jobs`.

    Parameters
    ----------
    x : array of shape (n_samples, n_features)
        NaN is a missing value. With `patch_tests`, the shape is (n_samples, height, width) or
        (n_samples, height, width, channels), and NaN is not allowed.
    y : array of shape (n_samples,) or (n_samples, n_outputs)
        Regression targets.
    sample_weight : array of shape (n_samples,), optional
        Non-negative weights. The default is 1 for each sample.
    n_estimators : int, default=100
        The number of trees.
    criterion : {"squared_error", "friedman_mse"}, default="squared_error"
        The impurity measure. Both select the same splits.
    splitter : {"best", "random"}, default="best"
        "best" searches a histogram of each candidate feature. "random" draws one threshold for
        each, as extremely randomized trees do.
    max_features : {"sqrt", "log2"}, int, float or None, default=1.0
        The number of candidate features at each node. A float is a fraction, and None is all.
    max_depth : int, optional
        The maximum depth of a tree. The default is no limit.
    min_samples_split : int or float, default=2
        The minimum number of samples in a node that is split. A float is a fraction of n_samples.
    min_samples_leaf : int or float, default=1
        The minimum number of samples in a leaf. A float is a fraction of n_samples.
    min_weight_fraction_leaf : float, default=0.0
        The minimum fraction of the total weight in a leaf, at most 0.5.
    max_leaf_nodes : int, optional
        The maximum number of leaves in a tree, which are selected best first.
    min_impurity_decrease : float, default=0.0
        The minimum decrease in a tree's weighted impurity for which a node is split.
    ccp_alpha : float, default=0.0
        The cost of a split in minimal cost-complexity pruning.
    bootstrap : bool, default=True
        Whether each tree draws its samples with replacement, in proportion to their weights.
    max_samples : int or float, optional
        The number of draws if `bootstrap` is set. A float is a fraction of n_samples, which is
        the default.
    balances_each_tree : bool, default=False
        Has no effect, since regression has no classes.
    patch_tests : str or sequence of str, optional
        The types of pixel test for image patches: "value", "sum", "difference",
        "absolute_difference", "comparison", "two_differences", "orientations", or "all".
    n_tests : int, default=4096
        The number of random pixel tests that are drawn as the features, if `patch_tests` is set.
    n_jobs : int, optional
        The number of threads on a CPU. The default is one for each core, and -2 is one fewer.
    verbose : bool, optional
        Whether to show a progress bar. By default, one is shown only on a terminal.
    key : int or JAX key, default=0
        The random seed.

    Returns
    -------
    Forest
        The fitted model, a pytree.
    """
    forest = ForestTrainingProblem.from_targets(**locals()).fit_forest()
    return dataclasses.replace(forest, column_names=get_column_names(x))


class ForestTrainingProblem(NamedTuple):
    """Validated training data and settings."""

    x: np.ndarray | Windows
    y: np.ndarray
    """Indices into `classes`, or regression targets of shape (n_samples, n_outputs)."""
    classes: np.ndarray | None
    is_vector: bool
    settings: ForestSettings
    sampler: WeightSampler

    @classmethod
    def from_labels(
        cls, x: ArrayLike | Windows, y: ArrayLike, sample_weight: ArrayLike | None, **options: Any
    ) -> Self:
        """Validate a classification problem. `options` are the fields of `ForestSettings`."""
        samples, y, weights = validate_training_data(x, y, sample_weight)
        settings = ForestSettings(**options)
        check_choice("criterion", settings.criterion, criteria.ClassificationCriterion)
        if y.ndim != 1:
            raise ValueError(f"y must be a vector of labels, got shape {y.shape}.")
        classes, labels = np.unique(y, return_inverse=True)
        sampler = WeightSampler.from_settings(settings, weights, labels)
        return cls(samples, labels, classes, is_vector=True, settings=settings, sampler=sampler)

    @classmethod
    def from_targets(
        cls, x: ArrayLike | Windows, y: ArrayLike, sample_weight: ArrayLike | None, **options: Any
    ) -> Self:
        """Validate a regression problem. `options` are the fields of `ForestSettings`."""
        samples, y, weights = validate_training_data(x, y, sample_weight)
        settings = ForestSettings(**options)
        check_choice("criterion", settings.criterion, criteria.RegressionCriterion)
        if y.ndim > 2:
            raise ValueError(f"y must have 1 or 2 axes, got shape {y.shape}.")
        targets, is_vector = y.astype(float).reshape(len(y), -1), y.ndim == 1
        sampler = WeightSampler.from_settings(settings, weights, labels=None)
        return cls(samples, targets, None, is_vector, settings, sampler)

    def fit_forest(self, previous: Forest | None = None) -> Forest:
        """Grow the forest. In a warm start, its first trees are those of `previous`."""
        output_count = self.y.shape[1] if self.classes is None else len(self.classes)
        start, stop = previous.trees if previous else 0, self.settings.n_estimators
        if previous and (start > stop or previous.width != output_count):
            raise ValueError(
                f"A warm start requires n_estimators >= {start} and {previous.width} classes or "
                f"targets, got n_estimators={stop} and {output_count}."
            )
        if previous and start == stop:
            return previous
        parts = [postprocessing.extract_partial_forest(previous)] if previous else []
        with jax.enable_x64(True):
            dataset = self._quantize_samples(previous)
            parts += self._grow_trees(dataset, np.arange(start, stop))
        reader = jax.device_get(dataset.reader)
        forest = postprocessing.concatenate_forests(parts, reader, output_count)
        return dataclasses.replace(forest, classes=self.classes, is_vector=self.is_vector)

    def predict_out_of_bag(self, forest: Forest) -> np.ndarray:
        """Return each sample's mean over the trees that did not draw it, or NaN if all did."""
        draws = map(self.sampler.draw_weights, range(forest.trees))
        is_unused = np.stack([weights == 0 for weights, _ in draws], 1)
        return np.where(is_unused.any(1, keepdims=True), forest.means(self.x, is_unused), np.nan)

    def _quantize_samples(self, previous: Forest | None) -> QuantizedDataset:
        x, settings, tests = self.x, self.settings, self.settings.patch_tests
        if isinstance(tests, PixelTests):
            return tests.quantize_samples(x)
        assert isinstance(x, np.ndarray), "Windows require PixelTests"
        if tests is None:
            is_random = settings.splitter == "random"
            return quantize_table(validate_table(x), is_random, settings.thread_count)
        if previous and isinstance(previous.reader, PatchTests):
            return previous.reader.quantize_samples(x)
        rng = np.random.default_rng(self.sampler.seed)
        return PatchTests.draw_random(x, tests, settings.n_tests, rng).quantize_samples(x)

    def _build_context(
        self, dataset: QuantizedDataset, criterion: criteria.Criterion, max_depth: float
    ) -> SplitContext:
        features, feature_count = dataset.features, dataset.feature_count
        candidate_count = self.settings.count_candidates(feature_count)
        shapes = tuning.select_shapes(
            row_count=len(features.matrix),
            candidate_count=candidate_count,
            has_missing=features.has_missing,
            channel_count=criterion.channel_count,
            is_random=self.settings.splitter == "random",
            budget=tuning.choose_budget(get_device(features)),
        )
        sampler = FeatureSampler.from_seed(self.sampler.seed, feature_count, candidate_count)
        criterion = jax.device_put(criterion)
        row_hashes = features.compute_row_hashes()
        round_count = tuning.select_round_count(max_depth, shapes.is_random)
        return SplitContext(features, criterion, row_hashes, sampler, round_count, shapes)

    def _grow_trees(self, dataset: QuantizedDataset, trees: np.ndarray) -> list[PartialForest]:
        settings, sampler = self.settings, self.sampler
        min_leaf_size, min_split_size = settings.compute_min_sizes(len(self.x))
        criterion, unit = criteria.build_criterion(
            settings.criterion, self.y, min_leaf_size, settings.min_weight_fraction_leaf, sampler
        )
        # Convert from impurity per unit weight to the units of the criterion's gains.
        min_gain, split_cost = (
            limit and limit * sampler.total_weight / unit**2
            for limit in (settings.min_impurity_decrease, settings.ccp_alpha)
        )
        max_depth = min(settings.max_depth or np.inf, settings.max_leaf_nodes or np.inf)
        context = self._build_context(dataset, criterion, max_depth)
        stopping, local = StoppingCriteria(max_depth, min_split_size, min_gain), threading.local()

        def grow_group(group: np.ndarray, context: SplitContext) -> PartialForest:
            if not hasattr(local, "grower") or local.grower.context is not context:
                local.grower = TreeGrower(context, stopping, dataset.level_count)
            weights, keys = map(np.array, zip(*map(sampler.draw_weights, group), strict=True))
            table = local.grower.grow_trees(weights, keys.astype(np.int32))
            bar.update(len(group))
            pruned = prune_trees(table, split_cost, settings.max_leaf_nodes)
            return postprocessing.build_partial_forest(*pruned, dataset, weights, self.y)

        with create_progress_bar(len(trees), "Trees", settings.verbose) as bar:
            if mesh := meshes.resolve_mesh():
                return _grow_on_mesh(grow_group, trees, context, mesh)
            is_parallel = tuning.should_use_threads(len(context.row_hashes), context.test_count)
            count = threads.get_worker_count(get_operand_profile(context)) if is_parallel else 1
            return _grow_in_threads(grow_group, trees, context, min(settings.thread_count, count))


def _grow_in_threads(
    grow: _GrowFunction, trees: np.ndarray, context: SplitContext, thread_count: int
) -> list[PartialForest]:
    """Grow `trees` in groups, in order. A tree does not depend on its group, thread or device."""
    count = ceil_divide(len(trees), context.shapes.trees_per_group)
    count = min(len(trees), round_up_to_multiple(count, thread_count))
    groups = np.array_split(trees, count) if count else []
    return threads.map_in_threads(lambda group: grow(group, context), groups, thread_count)


def _grow_on_mesh(
    grow: _GrowFunction, trees: np.ndarray, context: SplitContext, mesh: Mesh
) -> list[PartialForest]:
    """Divide `trees` among the devices of `mesh`. Every process receives all trees, in order."""
    devices = sorted(mesh.devices.flat, key=lambda device: device.process_index)
    assignments = dict(zip(devices, np.array_split(trees, len(devices)), strict=True))

    def grow_on_device(device: jax.Device) -> list[PartialForest]:
        with jax.default_device(device):
            return _grow_in_threads(grow, assignments[device], jax.device_put(context, device), 1)

    local_devices = [device for device in devices if device in mesh.local_devices]
    parts = threads.map_in_threads(grow_on_device, local_devices, len(local_devices))
    return meshes.gather_from_processes(list(itertools.chain(*parts)), mesh)
