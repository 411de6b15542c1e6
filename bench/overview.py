"""The report across suites: the targets of every case, and a comparison of CPU and GPU times."""

import collections
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench import report, suites
from bench.cases import JAXKERN, ROOFLINE, MachineInfo
from bench.report import CaseResult

Curves = dict[str, dict[int, CaseResult]]
"""The results of one workload, by device and size."""

_SERIES_HEADER = ["Workload", "GPU faster from n", "CPU roofline fraction", "GPU roofline fraction"]
_MAX_PLOT_COLUMNS = 4


def write_overview(
    output_directory: Path,
    machine: MachineInfo,
    results_by_suite: Mapping[str, Sequence[CaseResult]],
) -> Path:
    """Write report.md, and sizes.png if any case belongs to a series. Return the report's path."""
    sections = [f"# Benchmarks\n\n{report.format_machine(machine)}\n"]
    all_results = [result for results in results_by_suite.values() for result in results]
    if series := _group_series(all_results):
        _plot_series(output_directory / "sizes.png", series)
        rows = [
            [
                name,
                format_crossover_size(curves),
                _format_roofline_fraction(curves["cpu"]),
                _format_roofline_fraction(curves["gpu"]),
            ]
            for name, curves in series.items()
        ]
        sections.append("## CPU against GPU\n\n![Warm time against n](sizes.png)\n")
        sections.append(report.format_table(_SERIES_HEADER, rows))
    for suite, results in results_by_suite.items():
        rows = [
            [result.case.name, *_format_outcome(result), result.format_targets()]
            for result in results
        ]
        sections.append(f"## [{suite}]({suite}.md)\n")
        sections.append(report.format_table(["Case", *report.TIME_HEADER, "Targets"], rows))
        sections += suites.summarize_results(suite, results)
    path = output_directory / "report.md"
    path.write_text("\n".join(sections))
    return path


def format_crossover_size(curves: Curves) -> str:
    """Return the smallest measured size from which the GPU is faster at every size."""
    cpu, gpu = curves["cpu"], curves["gpu"]
    sizes = sorted(cpu.keys() & gpu.keys())
    if not sizes:
        return "not measured"
    slower_sizes = [n for n in sizes if _get_warm_seconds(gpu[n]) >= _get_warm_seconds(cpu[n])]
    faster_sizes = [n for n in sizes if n > max(slower_sizes, default=0)]
    return f"{faster_sizes[0]:,}" if faster_sizes else f"not by {sizes[-1]:,}"


def _group_series(results: Sequence[CaseResult]) -> dict[str, Curves]:
    series: dict[str, Curves] = collections.defaultdict(lambda: {"cpu": {}, "gpu": {}})
    for result in results:
        if result.case.series and JAXKERN in result.measurements:
            name, size = result.case.series
            series[name][result.case.device][size] = result
    return series


def _get_warm_seconds(result: CaseResult) -> float:
    return result.measurements[JAXKERN].warm


def _format_outcome(result: CaseResult) -> list[str]:
    if not result.is_successful():
        return ["FAILED", "", ""]
    if JAXKERN not in result.measurements:
        return [result.skipped.get(JAXKERN, ""), "", ""]
    return report.format_times(result.measurements[JAXKERN])


def _format_roofline_fraction(curve: dict[int, CaseResult]) -> str:
    """Return the roofline time divided by jaxkern's time, at the largest size."""
    size = max(curve, default=0)
    result = curve.get(size)
    if result is None or ROOFLINE not in result.measurements:
        return ""
    return f"{result.measurements[ROOFLINE].warm / _get_warm_seconds(result):.0%} at {size:,}"


def _plot_series(path: Path, series: dict[str, Curves]) -> None:
    from matplotlib.figure import Figure

    column_count = min(len(series), _MAX_PLOT_COLUMNS)
    row_count = math.ceil(len(series) / column_count)
    figure = Figure(figsize=(3.2 * column_count, 2.8 * row_count), layout="constrained")
    for index, (name, curves) in enumerate(series.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.set(title=name, xlabel="n", ylabel="warm seconds")
        for device, curve in curves.items():
            if curve:
                seconds = list(map(_get_warm_seconds, curve.values()))
                axes.loglog(list(curve), seconds, "o-", label=device.upper())
        axes.legend()
    figure.savefig(path, dpi=100)
