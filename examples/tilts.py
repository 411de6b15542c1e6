"""Plot the keypoint recognition rate of each method against the tilt. This takes minutes."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from skimage.data import astronaut

import jaxkern as jk

TILTS = 0, 15, 30, 40, 50, 60, 65, 70, 75


def draw_figure() -> Figure:
    """Draw one curve for each method."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for method in ("two-stage", "trees", "ferns"):
        recognizer = jk.vision.KeypointRecognizer(method, random_state=0).fit(astronaut())
        rates = [recognizer.recognition_rate(tilt) for tilt in TILTS]
        axes.plot(TILTS, rates, "o-", label=method)
        print(method, *(f"{rate:.2f}" for rate in rates))
    axes.set(xlabel="Tilt in degrees", ylabel="Recognition rate", ylim=(0, 1))
    axes.legend()
    return figure


def main() -> None:
    """Save the figure to the path on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=Path("tilts.png"))
    output_path = parser.parse_args().output
    draw_figure().savefig(output_path, dpi=90)
    print(f"Written to {output_path}")


if __name__ == "__main__":
    main()
