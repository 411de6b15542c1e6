"""Plots of fitted models in two dimensions. This module requires the `plot` extra."""

from typing import Any, Protocol

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from jaxkern.models import SVM
from jaxkern.support.typing import ArrayLike

__all__ = ["decision_boundary", "implicit_curve"]

_MARGIN_FRACTION = 0.25
_COLORMAP = "tab10"
_RING_STYLE: dict[str, Any] = {"s": 70, "facecolors": "none", "edgecolors": "k", "linewidths": 0.6}


class _Classifier(Protocol):
    def predict(self, x: ArrayLike, /) -> ArrayLike: ...


class _ImplicitCurve(Protocol):
    def distance(self, x: ArrayLike, /, *, signed: bool) -> ArrayLike: ...


def decision_boundary(
    model: _Classifier,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    axes: Axes | None = None,
    resolution: int = 256,
) -> Axes:
    """Draw the decision regions of a model over points in the plane.

    If the model has one decision value per point, its boundary is a solid line and, if `y` is
    passed, its margins are dashed. Support vectors are circled, unless a pipeline hides them.

    Parameters
    ----------
    model : estimator or model
        A fitted classifier or novelty detector: an estimator, or a model from `jaxkern.models`.
    x : array-like of shape (n_samples, 2)
        The points to draw, which also determine the plotted range.
    y : array-like of shape (n_samples,), optional
        The labels that color the points. The default is the model's predictions.
    axes : matplotlib.axes.Axes, optional
        The axes to draw on. The default is pyplot's current axes.
    resolution : int, default=256
        The number of grid points along each axis.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.

    Raises
    ------
    ValueError
        If `x` does not have two columns.
    """
    axes = axes or pyplot.gca()
    points, coordinates, grid = _create_grid(x, resolution)
    grid_shape = resolution, resolution

    labels = np.asarray(model.predict(x) if y is None else y)
    classes, indices = np.unique(np.append(labels, model.predict(grid)), return_inverse=True)
    point_indices, grid_indices = np.split(indices, [len(points)])
    colors: dict[str, Any] = {"cmap": _COLORMAP, "vmin": -0.5, "vmax": max(len(classes), 10) - 0.5}
    axes.pcolormesh(*coordinates, grid_indices.reshape(grid_shape), alpha=0.2, **colors)
    axes.scatter(points[:, 0], points[:, 1], c=point_indices, s=14, label="points", **colors)

    decision_function = getattr(model, "decision_function", None)
    if decision_function and (values := np.asarray(decision_function(grid))).ndim == 1:
        field = *coordinates, values.reshape(grid_shape)
        axes.contour(*field, [0], colors="black", linewidths=1.5)
        if y is not None:
            axes.contour(*field, [-1, 1], colors="black", linewidths=0.8, linestyles="--")
    if (support := _get_support_vectors(model)).size:
        axes.scatter(support[:, 0], support[:, 1], label="support vectors", **_RING_STYLE)
    return axes


def implicit_curve(
    model: _ImplicitCurve, x: ArrayLike, *, axes: Axes | None = None, resolution: int = 256
) -> Axes:
    """Draw a fitted implicit curve over its training points, with the outliers in gray.

    Parameters
    ----------
    model : JacobianKernelPCA or model
        A fitted estimator, or the result of `jaxkern.models.fit_jacobian_kernel_pca`.
    x : array-like of shape (n_samples, 2)
        The training points, in their original order.
    axes : matplotlib.axes.Axes, optional
        The axes to draw on. The default is pyplot's current axes.
    resolution : int, default=256
        The number of grid points along each axis.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.

    Raises
    ------
    ValueError
        If `x` does not have two columns.
    """
    axes = axes or pyplot.gca()
    points, coordinates, grid = _create_grid(x, resolution)
    is_inlier = np.asarray(getattr(model, "inlier_mask_", getattr(model, "inlier_mask", None)))
    axes.scatter(points[is_inlier, 0], points[is_inlier, 1], s=8, label="inliers")
    axes.scatter(
        points[~is_inlier, 0], points[~is_inlier, 1], s=8, color="lightgray", label="outliers"
    )
    distances = np.reshape(model.distance(grid, signed=True), (resolution, resolution))
    axes.contour(*coordinates, distances, [0], colors="red", linewidths=1.5)
    return axes


def _create_grid(x: Any, resolution: int) -> tuple[np.ndarray, tuple[np.ndarray, ...], ArrayLike]:
    """Return `x` as an array, the coordinates of a grid around it, and the grid as model input."""
    points = np.asarray(x)
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"x must have shape (n, 2) to be drawn, got shape {points.shape}.")
    margin = _MARGIN_FRACTION * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    ticks = np.linspace(points.min(0) - margin, points.max(0) + margin, resolution)
    coordinates = np.meshgrid(*ticks.T)
    grid = np.stack(coordinates, -1).reshape(-1, 2)
    return points, coordinates, type(x)(grid, columns=x.columns) if hasattr(x, "columns") else grid


def _get_support_vectors(model: object) -> np.ndarray:
    if isinstance(model, SVM):
        return np.asarray(model.points)[np.asarray(model.support)]
    return np.asarray(getattr(model, "support_vectors_", np.empty((0, 2))))
