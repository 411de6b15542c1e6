"""The chamfer distance between edge maps, and its kernel (Nishida and Kurita)."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxkern.imaging.distances.transform import distance_transform, validate_cap
from jaxkern.imaging.validation import check_binary_values, validate_edge_map
from jaxkern.kernels import Kernel, hyperparameter
from jaxkern.kernels.base import Point
from jaxkern.kernels.hyperparameters import Real
from jaxkern.pairwise import BackendName, Precision, gram
from jaxkern.support.api_boundary import convert_explicit_axes
from jaxkern.support.compilation import jit
from jaxkern.support.pickling import register_pickling
from jaxkern.support.typing import Array, ArrayLike


@convert_explicit_axes
def chamfer_distance(
    a: ArrayLike,
    b: ArrayLike | None = None,
    symmetric: bool = True,
    *,
    cap: float | None = None,
    precision: Precision = "full",
    backend: BackendName = "auto",
    mesh: Mesh | None = None,
    verbose: bool | None = None,
) -> jax.Array:
    """Compute the chamfer distances between all pairs of two stacks of edge maps.

    The directed distance D(a, b) is the mean, over the edge pixels of a, of the distance to the
    nearest edge pixel of b. The symmetric distance is (D(a, b) + D(b, a)) / 2.

    Parameters
    ----------
    a : array of shape (n, height, width) or (n, n_orientations, height, width)
        Edge maps, with zero for no edge and one other value. An edge pixel matches only edge pixels
        of the same orientation channel.
    b : array of shape (m, height, width) or (m, n_orientations, height, width), optional
        Edge maps of the same shape. The default is `a`.
    symmetric : bool, default=True
        Whether to return the symmetric distance, or the directed distance from `a` to `b`.
    cap : float, optional
        The maximum distance of one edge pixel. The image diagonal is the default and the upper
        limit. An empty map is at that distance from a non-empty map, and at 0 from an empty one.
    precision : {"full", "fast"}, default="full"
        The accuracy of matrix products. See `jaxkern.GramOperator`.
    backend : {"auto", "xla", "fused"}, default="auto"
        The implementation. See `jaxkern.GramOperator`.
    mesh : jax.sharding.Mesh, optional
        The devices to shard the computation over. See `jaxkern.GramOperator`.
    verbose : bool, optional
        Whether to show a progress bar. By default, slow calls show one on a terminal.

    Returns
    -------
    jax.Array of shape (n, m)
        The distances in pixels.

    Raises
    ------
    ValueError
        If an input is not binary, or the edge maps of `a` and `b` differ in shape.
    """
    x, y = validate_edge_map(a, "a"), None if b is None or b is a else validate_edge_map(b, "b")
    if x.ndim not in (3, 4) or (y is not None and y.shape[1:] != x.shape[1:]):
        raise ValueError(
            "a and b must be stacks of edge maps of one shape, (n, H, W) or "
            f"(n, orientations, H, W), got {x.shape} and {None if y is None else y.shape}."
        )
    # For a single stack, one directed matrix contains both directions.
    kernel = _ChamferDistance(symmetric=symmetric and y is not None, cap=cap)
    distances = gram(kernel, x, y, precision=precision, backend=backend, mesh=mesh, verbose=verbose)
    return _symmetrize_matrix(distances) if symmetric and y is None else distances


def compute_distance_maps(edge_maps: jax.Array, cap: float | None) -> tuple[jax.Array, float]:
    """Return distance transforms that are finite even for empty maps, and their upper bound."""
    diagonal = math.hypot(*edge_maps.shape[-2:])
    if validate_cap(cap) < diagonal:
        return distance_transform(edge_maps, cap=cap), validate_cap(cap)
    return jnp.minimum(distance_transform(edge_maps), diagonal), diagonal


@register_pickling
class ChamferPoint(NamedTuple):
    """A flattened edge map with its distance transform: the result of `Chamfer.prepare`."""

    edges: jax.Array
    distances: jax.Array
    inverse_edge_count: jax.Array
    """Zero for an empty map."""
    max_distance: jax.Array


class _ChamferDistance(Kernel):
    """The distance as a kernel, so that its dot products become matrix products over a tile."""

    symmetric: bool = eqx.field(static=True, default=True, kw_only=True)
    cap: float | None = eqx.field(static=True, default=None, kw_only=True)
    indefinite = True
    differentiable = False

    def __check_init__(self) -> None:
        validate_cap(self.cap)

    def check_shape(self, x: Point) -> None:
        if len(getattr(x, "shape", ())) not in (2, 3):
            raise ValueError(
                "Chamfer takes edge maps of shape (H, W) or (orientations, H, W), got points of "
                f"shape {jax.tree.map(jnp.shape, x)}."
            )

    def check_values(self, points: Array, name: str) -> None:
        check_binary_values(points, name)

    def prepare(self, x: Point) -> Point:
        edges = x != 0
        (distances, cap), count = compute_distance_maps(edges, self.cap), edges.sum(dtype=x.dtype)
        inverse = jnp.where(count > 0, 1 / count, 0)
        return ChamferPoint(edges.ravel(), distances.ravel(), inverse, jnp.full_like(inverse, cap))

    def pair(self, x: Point, y: Point) -> jax.Array:
        distance = _compute_directed_distance(x, y)
        return (distance + _compute_directed_distance(y, x)) / 2 if self.symmetric else distance


class Chamfer(_ChamferDistance):
    """k(x, y) = exp(-D(x, y) / (2 sigma^2)), where D is the `chamfer_distance` of two edge maps.

    A point is an edge map of shape (height, width) or (n_orientations, height, width). The kernel
    is indefinite, so models that require a positive definite kernel use its positive definite part.

    Parameters
    ----------
    sigma : float, default=1.0
        The bandwidth. A good value makes 2 sigma^2 close to the median distance.
    symmetric : bool, default=True
        Whether D is the symmetric distance or the directed distance.
    cap : float, optional
        The maximum distance of one edge pixel. The image diagonal is the default and the upper
        limit.
    """

    sigma: Real = hyperparameter(1.0)

    def pair(self, x: Point, y: Point) -> jax.Array:
        return jnp.exp(-0.5 / self.sigma**2 * super().pair(x, y))


def _compute_directed_distance(x: ChamferPoint, y: ChamferPoint) -> jax.Array:
    mean = x.inverse_edge_count * jnp.dot(x.edges.astype(y.distances.dtype), y.distances)
    return jnp.where((x.inverse_edge_count == 0) & (y.inverse_edge_count > 0), x.max_distance, mean)


@jit
def _symmetrize_matrix(distances: jax.Array) -> jax.Array:
    return (distances + distances.T) / 2
