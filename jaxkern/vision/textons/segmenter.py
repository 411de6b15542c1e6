"""The estimator interface of semantic texton forests (Shotton, Johnson and Cipolla)."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jaxkern import trees
from jaxkern.estimators.validation import ClassWeight, compute_class_weights, draw_seed
from jaxkern.imaging import validation
from jaxkern.imaging.intensity import IntensityNormalization
from jaxkern.support.api_boundary import gather_sharded_arguments
from jaxkern.support.pickling import register_pickling
from jaxkern.support.progress import map_with_progress
from jaxkern.support.typing import ArrayLike, RandomState
from jaxkern.support.validation import validate_positive_integer
from jaxkern.vision.base import Images, VisionEstimator
from jaxkern.vision.textons.context import CONTEXT_RADIUS_CELLS, ContextStage, FirstStageOutput
from jaxkern.vision.textons.forest import StageTask, TextonStage, compute_color_maps
from jaxkern.vision.textons.labels import LabelMaps

PerImage = np.ndarray | list[np.ndarray]

_DEFAULT_REACH_FRACTION = 0.75
# The context stage has the resolution of cells. A factor from the first stage sharpens its borders.
_FIRST_STAGE_EXPONENT, _PROBABILITY_FLOOR = 0.25, 0.05


@register_pickling
class TextonModel(NamedTuple):
    """The fitted stages. The context stage is optional."""

    texton_stage: TextonStage
    context_stage: ContextStage | None

    def predict_proba(self, image: np.ndarray) -> np.ndarray:
        """Return the (height, width, n_classes) probabilities of a normalized image."""
        (colors,), context = compute_color_maps([image]), self.context_stage
        if context is None:
            return self.texton_stage.predict_proba(colors)
        output = FirstStageOutput.from_image(self.texton_stage, image, colors, context.cell_size)
        factors = (output.probabilities + _PROBABILITY_FLOOR) ** _FIRST_STAGE_EXPONENT
        scores = context.predict_proba(output) * factors
        return scores / scores.sum(2, keepdims=True)


class TextonForest(VisionEstimator[TextonModel]):
    """Semantic segmentation with a texton forest and a context forest.

    The first forest classifies each pixel from the colors in its patch, and its leaves are the
    textons. The second forest classifies it from sums of class probabilities, textons, colors and
    gradients over rectangles around it.

    An image has shape (height, width) or (height, width, 3), and the sizes may differ. `predict`,
    `predict_proba` and `textons` return one array for one image, and a list for several images.

    Parameters
    ----------
    void : int, float, str or None, default=0
        The label of unlabeled pixels, or None if every pixel is labeled. With string labels, 0
        denotes the empty string.
    n_trees : int, default=8
        The number of trees in the first forest.
    max_depth : int, default=10
        The maximum depth of the first forest.
    patch_size : int, default=15
        The side length of a patch in pixels: an odd number, at most 255.
    n_context_trees : int, default=32
        The number of trees in the second forest. 0 disables the second stage.
    reach : int, optional
        The maximum offset of a context rectangle, in pixels. The default is 3/4 of the median
        shorter side of the training images.
    n_pixels : int, default=200000
        The approximate number of labeled pixels that are sampled for each forest.
    class_weight : dict, "balanced" or None, default=None
        The weight of each class. None optimizes the accuracy over pixels, and "balanced" the mean
        accuracy over classes.
    random_state : int, numpy.random.RandomState or None, default=None
        The seed for sampling pixels and growing trees.
    verbose : bool, optional
        Whether to show a progress bar. By default, slow calls show one on a terminal.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels, without `void`.
    """

    def __init__(
        self,
        *,
        void: object = 0,
        n_trees: int = 8,
        max_depth: int = 10,
        patch_size: int = 15,
        n_context_trees: int = 32,
        reach: int | None = None,
        n_pixels: int = 200_000,
        class_weight: ClassWeight = None,
        random_state: RandomState = None,
        verbose: bool | None = None,
    ):
        self._store_init_parameters(locals())

    @gather_sharded_arguments
    def fit(self, images: Images, label_maps: Images) -> Self:
        """Train both forests on labeled images.

        Parameters
        ----------
        images : image, or list or array of images
            The training images.
        label_maps : array of shape (height, width), or list or array of them
            The label of each pixel of each image. Pixels that equal `void` are ignored. There must
            be 2 to 1024 classes.

        Returns
        -------
        TextonForest
            This estimator.
        """
        self._validate_counts("n_trees", "max_depth", "n_pixels")
        if validate_positive_integer(self.patch_size, "patch_size", 255) % 2 == 0:
            raise ValueError(f"patch_size must be odd, got {self.patch_size}.")
        if self.n_context_trees != 0:
            self._validate_counts("n_context_trees")
        arrays, labels = self._validate_pairs(images, label_maps)
        if len(labels.classes) < 2:
            raise ValueError(
                f"label_maps contains only the class {labels.classes.tolist()[0]!r} besides "
                f"void={self.void!r}. If that value is also a class, pass void=None."
            )
        with self._restore_state_on_error():
            self.classes_ = labels.classes
            self.intensity_normalization_ = IntensityNormalization.from_images(arrays)
            self.model_ = self._fit_stages(self._normalize_images(arrays), labels)
        return self

    @gather_sharded_arguments
    def predict(self, images: Images) -> PerImage:
        """Predict the label of each pixel.

        Parameters
        ----------
        images : image, or list or array of images
            The images to segment.

        Returns
        -------
        ndarray of shape (height, width), or list of them
            Labels from `classes_`.
        """
        predict_proba = self._fitted_model.predict_proba
        return self._map_images(images, lambda image: self.classes_[predict_proba(image).argmax(2)])

    @gather_sharded_arguments
    def predict_proba(self, images: Images) -> PerImage:
        """Predict the class probabilities of each pixel.

        Parameters
        ----------
        images : image, or list or array of images
            The images to segment.

        Returns
        -------
        ndarray of shape (height, width, n_classes), or list of them
            The probabilities, in the order of `classes_`.
        """
        return self._map_images(images, self._fitted_model.predict_proba)

    @gather_sharded_arguments
    def score(self, images: Images, label_maps: Images) -> float:
        """Compute the pixel accuracy.

        Parameters
        ----------
        images : image, or list or array of images
            The images to segment.
        label_maps : array of shape (height, width), or list or array of them
            The true labels. Pixels that equal `void` are ignored.

        Returns
        -------
        float
            The fraction of the labeled pixels of all images that are predicted correctly.
        """
        arrays, labels = self._validate_pairs(images, label_maps)
        return labels.compute_accuracy(list(self.predict(arrays)))

    @gather_sharded_arguments
    def textons(self, images: Images) -> PerImage:
        """Compute the textons of each pixel: its leaves in the first forest.

        Parameters
        ----------
        images : image, or list or array of images
            The images to encode.

        Returns
        -------
        ndarray of shape (height, width, n_trees), or list of them
            Node indices, which index the result of `histogram`.
        """
        compute_leaves = self._fitted_model.texton_stage.compute_leaves
        return self._map_images(images, lambda image: compute_leaves(*compute_color_maps([image])))

    @gather_sharded_arguments
    def histogram(self, image: ArrayLike, mask: ArrayLike | None = None) -> np.ndarray:
        """Compute the hierarchical texton histogram of an image or of a region.

        Parameters
        ----------
        image : array of shape (height, width) or (height, width, 3)
            The image to encode.
        mask : array of shape (height, width), optional
            Non-zero for the pixels of the region. The default is the entire image.

        Returns
        -------
        ndarray of shape (n_nodes,)
            The fraction of the pixels that visit each node of the first forest, in float32.
        """
        leaves = np.asarray(self.textons(validation.validate_image(image, "image")))
        shape = leaves.shape[:2]
        region = np.ones(shape, bool) if mask is None else validation.validate_mask(mask, "mask", 2)
        if region.shape != shape:
            raise ValueError(f"mask must have the shape {shape}, got {region.shape}.")
        histogram = self.model_.texton_stage.compute_histogram(leaves[np.asarray(region)])
        return histogram.astype(np.float32)

    @gather_sharded_arguments
    def transform(self, images: Images) -> np.ndarray:
        """Compute the `histogram` of each image.

        Parameters
        ----------
        images : image, or list or array of images
            The images to encode.

        Returns
        -------
        ndarray of shape (n_images, n_nodes)
            One histogram per row.
        """
        arrays = validation.validate_image_list(images, "images")
        return np.stack(map_with_progress(self.histogram, arrays, "Images", self.verbose))

    def _validate_pairs(self, images: Images, maps: Images) -> tuple[list[np.ndarray], LabelMaps]:
        maps = [np.asanyarray(maps)] if validation.is_single_image(images) else maps
        arrays = validation.validate_image_list(images, "images")
        return arrays, LabelMaps.from_labels(maps, arrays, self.void)

    def _map_images(self, images: Images, function: Callable[[np.ndarray], np.ndarray]) -> PerImage:
        """Apply `function` to each normalized image. A single image gives a single result."""
        arrays = validation.validate_image_list(images, "images")

        def process_image(image: np.ndarray) -> np.ndarray:
            return function(self.intensity_normalization_.normalize_image(image))

        results = map_with_progress(process_image, arrays, "Images", self.verbose)
        return results[0] if validation.is_single_image(images) else results

    def _compute_cell_size(self, images: list[np.ndarray]) -> int:
        default = _DEFAULT_REACH_FRACTION * np.median([min(image.shape[:2]) for image in images])
        reach = default if self.reach is None else validate_positive_integer(self.reach, "reach")
        return max(1, round(reach / CONTEXT_RADIUS_CELLS))

    def _fit_stages(self, images: list[np.ndarray], labels: LabelMaps) -> TextonModel:
        cell_size, seed = self._compute_cell_size(images), draw_seed(self.random_state)
        rng, colors = np.random.default_rng(seed), compute_color_maps(images)

        def sample_task(tree_count: int) -> StageTask:
            pixels, y = labels.sample_pixels(self.n_pixels, rng)
            fit_forest = functools.partial(
                trees.fit_forest_classifier,
                y=y,
                sample_weight=compute_class_weights(self.class_weight, labels.classes, y)[y],
                n_estimators=tree_count,
                min_samples_split=20,
                bootstrap=False,
                verbose=self.verbose,
                key=seed,
            )
            return StageTask(pixels, seed, fit_forest)

        stage = TextonStage.fit(colors, sample_task(self.n_trees), self.patch_size, self.max_depth)
        if not self.n_context_trees:
            return TextonModel(stage, None)

        def integrate_image(index: int) -> np.ndarray:
            output = FirstStageOutput.from_image(stage, images[index], colors[index], cell_size)
            return output.integral_image

        integrals = map_with_progress(integrate_image, range(len(images)), "Textons", self.verbose)
        context_stage = ContextStage.fit(integrals, sample_task(self.n_context_trees), cell_size)
        return TextonModel(stage, context_stage)
