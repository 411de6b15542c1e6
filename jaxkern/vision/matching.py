"""Chamfer matching: sliding edge templates over the distance transform of a scene (Gavrila)."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.imaging.boxes import suppress_non_maxima
from jaxkern.imaging.validation import validate_edge_map
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.padding import ceil_divide, round_up_to_bucket
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import contains_tracer, is_eager
from jaxkern.support.typing import Array, ArrayLike
from jaxkern.support.validation import validate_positive_integer
from jaxkern.vision.chamfer import compute_distance_maps

_EDGE_BLOCK_SIZE = 16

_Best = tuple[jax.Array, jax.Array]
"""The best score at each pixel, and the index of the candidate that has it."""


@register_pickling
class Matches(NamedTuple):
    """The result of `chamfer_match`, sorted with the best match first.

    For a batch of scenes, every attribute has the leading axes of the batch.

    Attributes
    ----------
    boxes : array of shape (n_matches, 4)
        (top, left, bottom, right), so that `scene[top:bottom, left:right]` is the match.
    scores : array of shape (n_matches,)
        The mean distance from the template's edges to the scene's, in pixels. Lower is better.
    templates : array of shape (n_matches,)
        The index of the matching template.
    scales : array of shape (n_matches,)
        The scale of the matching template.
    """

    boxes: Array
    scores: Array
    templates: Array
    scales: Array


@convert_explicit_axes
def chamfer_scores(template: ArrayLike, scene: ArrayLike, *, cap: float | None = None) -> jax.Array:
    """Compute the directed chamfer distance of a template at every position inside a scene.

    Parameters
    ----------
    template : array of shape (h, w) or (n_orientations, h, w)
        An edge map with at least one edge pixel.
    scene : array of shape (..., height, width) or (..., n_orientations, height, width)
        An edge map with the same orientation channels. Leading axes hold a batch of scenes.
    cap : float, optional
        The maximum distance of one edge pixel. The default is the diagonal of the scene.

    Returns
    -------
    jax.Array of shape (..., height - h + 1, width - w + 1)
        The distance in pixels, for each (top, left) position of the template.
    """
    stack, scenes, batch_shape = _validate_inputs([template], scene)
    rows, columns = np.maximum(np.subtract(scenes.shape[2:], stack.shapes[0]) + 1, 0)
    scores = _compute_score_maps(stack, scenes, cap)[:, :rows, :columns]
    return scores.reshape(*batch_shape, rows, columns)


@convert_explicit_axes
def chamfer_match(
    templates: Array | Sequence[Array],
    scene: ArrayLike,
    scales: Sequence[float] = (1.0,),
    *,
    cap: float | None = None,
    max_matches: int = 10,
    threshold: float = np.inf,
    overlap: float = 0.3,
) -> Matches:
    """Find the positions and scales at which templates best match a scene.

    The score of a match is the directed chamfer distance from the template to the scene. A match
    lies entirely inside the scene.

    Parameters
    ----------
    templates : array of shape (h, w), or list or array of edge maps
        Each edge map has shape (h, w) or (n_orientations, h, w). The sizes may differ.
    scene : array of shape (..., height, width) or (..., n_orientations, height, width)
        An edge map with the same orientation channels. Leading axes hold a batch of scenes.
    scales : sequence of float, default=(1.0,)
        The factors by which to resize the templates. Edges are rounded to the nearest pixel.
    cap : float, optional
        The maximum distance of one edge pixel. A small value makes matching robust to occlusion.
        The default is the diagonal of the scene.
    max_matches : int, default=10
        The maximum number of matches per scene.
    threshold : float, default=inf
        The maximum score of a match.
    overlap : float, default=0.3
        A box is discarded if its intersection over union with a better box exceeds this value, or
        if a better box has the same center.

    Returns
    -------
    Matches
        For a single scene outside `jax.jit`, only the valid matches. Otherwise `max_matches`
        entries per scene, of which the padding entries have an infinite score.

    Raises
    ------
    ValueError
        If a template has no edges, or the orientation channels differ.
    """
    factors = np.atleast_1d(np.asarray(scales, float))
    if factors.ndim > 1 or not factors.size or not ((factors > 0) & (factors < np.inf)).all():
        raise ValueError(f"scales must be a sequence of finite, positive numbers, got {scales}.")
    if not 0 <= overlap <= 1:
        raise ValueError(f"overlap must be between 0 and 1, got {overlap}.")
    is_single = len(templates) > 0 and np.ndim(templates[0]) == 1
    is_stack = np.ndim(scene) == getattr(templates, "ndim", 0) == 3
    if is_stack and np.shape(scene)[0] == len(templates) > 1:
        raise ValueError(
            f"templates has the ambiguous shape {np.shape(templates)}. Pass [template] for one "
            "template with orientation channels, or list(templates) for several without."
        )
    edge_maps = [templates] if is_single else list(templates)
    stack, scenes, batch_shape = _validate_inputs(edge_maps, scene)
    count = validate_positive_integer(max_matches, "max_matches")
    matches = _find_matches(stack, scenes, np.float32(factors), overlap, threshold, cap, count)
    if batch_shape or not is_eager(matches):
        return jax.tree.map(lambda array: array.reshape(*batch_shape, *array.shape[1:]), matches)
    matches = jax.device_get(matches)
    return Matches(*(array[0, np.isfinite(matches.scores[0])] for array in matches))


class _Templates(NamedTuple):
    """Templates as padded lists of edge pixels. The leading axis indexes the templates."""

    edges: Array
    """Shape (n_templates, 3, max_edges): the channel, row and column of each edge pixel."""
    edge_counts: Array
    shapes: Array


def _validate_inputs(
    templates: Iterable[ArrayLike], scene: ArrayLike
) -> tuple[_Templates, Array, tuple[int, ...]]:
    """Return the templates, the (n, n_channels, H, W) scenes, and the scenes' batch shape."""
    masks = [validate_edge_map(template, "templates") for template in templates]
    scenes, channel_shapes = validate_edge_map(scene, "scene"), {mask.shape[:-2] for mask in masks}
    rank = len(min(channel_shapes, default=())) + 2
    if rank > 3 or channel_shapes != {scenes.shape[-rank:-2]}:
        raise ValueError(
            "templates must be non-empty, and have the same orientation channels as scene, got "
            f"shapes {[mask.shape for mask in masks]} and {scenes.shape}."
        )
    masks = [mask.reshape(-1, *mask.shape[-2:]) for mask in masks]
    stacked_scenes = scenes.reshape(-1, len(masks[0]), *scenes.shape[-2:])
    return _build_templates(masks), stacked_scenes, scenes.shape[:-rank]


def _build_templates(masks: list[Array]) -> _Templates:
    shapes = np.array([mask.shape[1:] for mask in masks], np.int32)
    if contains_tracer(masks):
        # The edge count of a traced mask is unknown, so allow for an edge at every pixel.
        size = round_up_to_bucket(max(mask.size for mask in masks))
        traced_edges = jnp.stack([jnp.stack(jnp.nonzero(mask, size=size)) for mask in masks])
        return _Templates(traced_edges, jnp.stack([mask.sum() for mask in masks]), shapes)
    edges = [np.argwhere(np.asarray(mask)).T for mask in masks]
    counts = np.array([indices.shape[1] for indices in edges], np.int32)
    if not counts.all():
        raise ValueError(f"templates[{counts.argmin()}] has no edges.")
    size = round_up_to_bucket(int(counts.max()))
    edges = [np.pad(indices, ((0, 0), (0, size - indices.shape[1]))) for indices in edges]
    return _Templates(np.array(edges, np.int32), counts, shapes)


def _compute_padded_distances(scene: jax.Array, cap: float | None) -> jax.Array:
    """Return distance maps of twice the height and width, so that every shift is in bounds.

    An extra channel of zeros receives the padding entries of the edge lists.
    """
    distances, _ = compute_distance_maps(scene, cap)
    return jnp.pad(distances, [(0, 1), *((0, size) for size in scene.shape[1:])])


def _slide_template(
    distances: jax.Array, template: _Templates, scale: jax.Array | float
) -> tuple[jax.Array, jax.Array]:
    """Return the score at every (top, left), infinite if out of bounds, and the scaled size."""
    shape = distances.shape[1] // 2, distances.shape[2] // 2
    count = jnp.asarray(template.edge_counts)
    size = jnp.maximum(jnp.round(template.shapes * scale), 1).astype(np.int32)
    positions = (2 * template.edges[1:] + 1) * size[:, None] // (2 * template.shapes[:, None])
    is_edge = jnp.arange(positions.shape[1]) < count
    offsets = jnp.vstack([jnp.where(is_edge, template.edges[0], len(distances) - 1), positions])

    def add_edge_block(index: jax.Array, total: jax.Array) -> jax.Array:
        block = lax.dynamic_slice_in_dim(offsets, index * _EDGE_BLOCK_SIZE, _EDGE_BLOCK_SIZE, 1)
        windows = [
            lax.dynamic_slice(distances, offset, (1, *shape), allow_negative_indices=False)[0]
            for offset in block.T
        ]
        return total + sum(windows[1:], windows[0])

    steps = jnp.where((size <= np.array(shape)).all(), ceil_divide(count, _EDGE_BLOCK_SIZE), 0)
    total = lax.fori_loop(0, steps, add_edge_block, jnp.zeros(shape, distances.dtype))
    rows, columns = jnp.indices(shape, sparse=True)
    is_valid = (rows + size[0] <= shape[0]) & (columns + size[1] <= shape[1]) & (count > 0)
    return jnp.where(is_valid, total / count, np.inf), size


@jit(static_argnames="cap")
def _compute_score_maps(stack: _Templates, scenes: jax.Array, cap: float | None) -> jax.Array:
    template = jax.tree.map(lambda array: array[0], stack)
    return lax.map(
        lambda scene: _slide_template(_compute_padded_distances(scene, cap), template, 1)[0], scenes
    )


@jit(static_argnames=("cap", "max_matches"))
def _find_matches(
    stack: _Templates,
    scenes: jax.Array,
    scales: jax.Array,
    overlap: float,
    threshold: float,
    cap: float | None,
    max_matches: int,
) -> Matches:
    # A candidate is one template at one scale.
    shape, candidates = scenes.shape[2:], jnp.arange(len(stack.edges) * len(scales), dtype=np.int32)

    def match_scene(scene: jax.Array) -> Matches:
        distances = _compute_padded_distances(scene, cap)

        def update_best(best: _Best, index: jax.Array) -> tuple[_Best, jax.Array]:
            template = jax.tree.map(lambda array: array[index // len(scales)], stack)
            scores, size = _slide_template(distances, template, scales[index % len(scales)])
            # Index the scores by box center. The entries that wrap around are infinite.
            scores, (best_scores, best_indices) = jnp.roll(scores, size // 2, (0, 1)), best
            is_better = scores < best_scores
            best_scores = jnp.where(is_better, scores, best_scores)
            return (best_scores, jnp.where(is_better, index, best_indices)), size

        initial = jnp.full(shape, np.inf, distances.dtype), jnp.zeros(shape, np.int32)
        (scores, best_indices), sizes = lax.scan(update_best, initial, candidates)
        box_sizes = sizes.T[:, best_indices.ravel()]
        corners = jnp.indices(shape, np.int32).reshape(2, -1) - box_sizes // 2
        boxes = jnp.vstack([corners, corners + box_sizes])
        negated_scores = jnp.where(scores <= threshold, -scores, -np.inf).ravel()
        selected, negated_scores = suppress_non_maxima(boxes, negated_scores, max_matches, overlap)
        template_indices, scale_indices = jnp.divmod(best_indices.ravel()[selected], len(scales))
        boxes, scores = boxes[:, selected].T, abs(negated_scores)
        return Matches(boxes, scores, template_indices, scales[scale_indices])

    return lax.map(match_scene, scenes)
