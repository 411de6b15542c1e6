"""Locate a photograph that is rotated, scaled and tilted inside another photograph.

Both ship with scikit-image: an astronaut by NASA, and coffee by Rachel Michetti.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from skimage import data, transform

import jaxkern as jk

# The (x, y) of the model image's corners, in the model image and in the frame.
CORNERS = np.array([[0, 0], [511, 0], [511, 511], [0, 511]])
FRAME_CORNERS = np.array([[440, 20], [570, 130], [400, 380], [330, 290]])
DISPLAY_COUNT = 40


def create_frame() -> np.ndarray:
    """Return the coffee photograph with the astronaut warped onto `FRAME_CORNERS`."""
    inverse = transform.estimate_transform("projective", FRAME_CORNERS, CORNERS)
    scene = data.coffee() / 255
    warped = transform.warp(data.astronaut(), inverse, output_shape=scene.shape, cval=np.nan)
    return np.where(np.isnan(warped), scene, warped)


def draw_figure(**options: int) -> Figure:
    """Draw the inlier matches and the estimated outline. `options` go to `KeypointRecognizer`."""
    model, frame = data.astronaut(), create_frame()
    location = jk.vision.KeypointRecognizer(random_state=0, **options).fit(model).locate(frame)
    outline = transform.ProjectiveTransform(location.homography)(CORNERS)
    error = abs(outline - FRAME_CORNERS).max()
    print(f"{location.inliers.sum()} inliers, maximum corner error {error:.2f} pixels")

    figure = Figure(figsize=(10, 4.7), layout="constrained")
    axes, frame_left = figure.subplots(), model.shape[1] + 10
    frame_right, frame_offset = frame_left + frame.shape[1], np.array([frame_left, 0])
    axes.imshow(model)
    axes.imshow(frame, extent=(frame_left, frame_right, frame.shape[0], 0))
    segments = location.matches[location.inliers][:DISPLAY_COUNT]
    segments[:, 1] += frame_offset
    axes.plot(*segments.T, "c.-", linewidth=0.5)
    axes.fill(*(outline + frame_offset).T, fill=False, color="yellow", linewidth=2)
    axes.set(xlim=(0, frame_right), ylim=(model.shape[0], 0))
    axes.axis("off")
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("keypoints.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
