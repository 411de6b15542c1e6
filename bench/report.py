"""The results of one suite as a Markdown table, JSON and a plot."""

import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.cases import (
    JAXKERN,
    Case,
    MachineInfo,
    Measurement,
    Target,
    format_target,
    get_fastest_seconds,
)

TIME_HEADER = ["First s", "Cached first s", "Warm s"]
_HEADER = ["Case", "Implementation", *TIME_HEADER, "Programs", "Peak MB", "Error", "Targets"]


@dataclasses.dataclass
class CaseResult:
    """The outcome of every implementation on one case, by implementation name."""

    case: Case
    measurements: dict[str, Measurement] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    """The reason for skipping."""
    crashed: dict[str, str] = dataclasses.field(default_factory=dict)
    """The end of the process's stderr."""

    def is_within_tolerance(self, name: str) -> bool:
        """Return whether the error of the implementation `name` is at most `case.tolerance`."""
        error = self.measurements[name].error
        return error is None or error <= self.case.tolerance

    def is_successful(self) -> bool:
        """Return whether no process crashed and every jaxkern variant is within tolerance."""
        names = [name for name in self.measurements if name.startswith(JAXKERN)]
        return not self.crashed and all(map(self.is_within_tolerance, names))

    def compute_target_value(self, target: Target) -> float | None:
        """Return the value of `target`, or None if a required implementation did not run."""
        try:
            return target.compute_value(self.measurements)
        except KeyError:
            return None

    def format_targets(self) -> str:
        """Return every target with its value and status, on one line."""
        return "; ".join(
            format_target(
                target.label, self.compute_target_value(target), target.bound, target.direction
            )
            for target in self.case.targets
        )


def summarize_growth(results: Sequence[CaseResult], prefix: str) -> Iterator[str]:
    """Yield whether jaxkern's time is linear in the row count.

    `prefix` selects two cases by name. The second must have 4 times the rows of the first.
    """
    seconds = [
        result.measurements[JAXKERN].warm
        for result in results
        if result.case.name.startswith(prefix) and JAXKERN in result.measurements
    ]
    if len(seconds) == 2:
        yield format_target("time for 4 times the rows", seconds[1] / seconds[0], 4.4, "<=")


def get_comparable_measurements(
    results: Sequence[CaseResult], *prefixes: str
) -> list[dict[str, Measurement]]:
    """Return the measurements of the cases in which jaxkern and a baseline with a prefix ran."""
    rows = [result.measurements for result in results if JAXKERN in result.measurements]
    return [row for row in rows if any(name.startswith(prefixes) for name in row)]


def summarize_speedups(
    label: str, results: Sequence[CaseResult], min_speedup: float, *prefixes: str
) -> Iterator[str]:
    """Yield the geometric mean speedups over the fastest baseline that has one of `prefixes`.

    `min_speedup` applies to warm calls. First calls are compared with the baselines' first calls.
    """
    rows = get_comparable_measurements(results, *prefixes)

    def compute_mean(field: str, baseline_field: str) -> float | None:
        pairs = [
            (get_fastest_seconds(row, prefixes, baseline_field), getattr(row[JAXKERN], field))
            for row in rows
        ]
        is_measured = pairs and all(seconds for _, seconds in pairs)
        return statistics.geometric_mean(a / b for a, b in pairs) if is_measured else None

    means = {"first": compute_mean("cold", "cold"), "cached first": compute_mean("cached", "cold")}
    parts = [f"{name} {mean:.3g}" for name, mean in means.items() if mean]
    parts.append(format_target("warm", compute_mean("warm", "warm"), min_speedup))
    title = f"{label}, geometric mean of speed / {' or '.join(prefixes)} in {len(rows)} cases"
    yield f"{title}: {', '.join(parts)}"


def format_times(measurement: Measurement) -> list[str]:
    """Return the cells for `TIME_HEADER`."""
    times = measurement.cold, measurement.cached, measurement.warm
    return ["" if seconds is None else f"{seconds:.3g}" for seconds in times]


def format_progress(result: CaseResult) -> str:
    """Return a one-line summary of a finished case."""
    if JAXKERN not in result.measurements:
        return f"{result.case.name}: not run"
    cold, _, warm = format_times(result.measurements[JAXKERN])
    return f"{result.case.name}: first {cold} s, warm {warm} s; {result.format_targets()}"


def format_results(results: Sequence[CaseResult]) -> str:
    """Return a Markdown table with one row per case and implementation."""
    rows = []
    for result in results:
        cells = [_format_measurement(result, name) for name in result.measurements]
        reasons = {**result.skipped, **dict.fromkeys(result.crashed, "crashed")}
        cells += [[f"{name} ({reason})", *[""] * 6] for name, reason in reasons.items()]
        rows.append([result.case.name, *cells[0], result.format_targets()])
        rows += [["", *row_cells, ""] for row_cells in cells[1:]]
    return format_table(_HEADER, rows)


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table."""
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def format_machine(machine: MachineInfo) -> str:
    """Return the hardware and the package versions on one line."""
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['cpu']}; {machine['gpu'] or 'no GPU'}. {versions}."


def write_results(
    output_directory: Path,
    suite: str,
    machine: MachineInfo,
    results: Sequence[CaseResult],
    summary: list[str],
) -> None:
    """Write `<suite>.md` and `<suite>.json`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    table = f"# {suite}\n\n{format_machine(machine)}\n\n{format_results(results)}"
    (output_directory / f"{suite}.md").write_text("\n".join([table, *summary]))
    cases = list(map(_serialize_result, results))
    (output_directory / f"{suite}.json").write_text(
        json.dumps({"machine": machine, "cases": cases, "summary": summary}, indent=1)
    )


def plot_results(path: Path, results: Sequence[CaseResult]) -> None:
    """Plot the warm time of every implementation on every case, and jaxkern's first call."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.5 + 0.28 * len(results)), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for result in results for name in result.measurements):
        indices = [index for index, result in enumerate(results) if name in result.measurements]
        seconds = [results[index].measurements[name].warm for index in indices]
        style = {"marker": "D", "color": "black"} if name == JAXKERN else {"alpha": 0.8}
        axes.scatter(seconds, indices, label=name, **style)
        if name == JAXKERN:
            seconds = [results[index].measurements[name].cold for index in indices]
            axes.scatter(seconds, indices, label=f"{name}, first call", marker="x", color="black")
    axes.set_yticks(range(len(results)), [result.case.name for result in results])
    axes.set(xscale="log", xlabel="seconds", ylim=(len(results), -1))
    axes.grid(alpha=0.3)
    if axes.collections:
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=110)


def _format_measurement(result: CaseResult, name: str) -> list[str]:
    measurement = result.measurements[name]
    error = "" if measurement.error is None else f"{measurement.error:.2g}"
    error += "" if result.is_within_tolerance(name) else " EXCEEDS TOLERANCE"
    megabytes = "" if measurement.peak_bytes is None else f"{measurement.peak_bytes / 1e6:.0f}"
    programs = str(measurement.program_count) if name.startswith(JAXKERN) else ""
    return [name, *format_times(measurement), programs, megabytes, error]


def _serialize_result(result: CaseResult) -> dict[str, object]:
    return {
        "name": result.case.name,
        "measurements": {
            name: dataclasses.asdict(measurement)
            | {"is_within_tolerance": result.is_within_tolerance(name)}
            for name, measurement in result.measurements.items()
        },
        "skipped": result.skipped,
        "crashed": result.crashed,
        "targets": [
            {
                "label": target.label,
                "value": result.compute_target_value(target),
                "bound": f"{target.direction} {target.bound:g}",
            }
            for target in result.case.targets
        ],
    }
