"""Run benchmark suites against the installed baselines, and write their tables and a report."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import overview, report, runner, suites


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 1 if an implementation crashed or a jaxkern result exceeded its error tolerance.

    A missed target is reported, and does not change the exit status.
    """
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=suites.NAMES, help="default: all suites")
    parser.add_argument("--match", default="", help="regular expression that selects case names")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check the setup")
    parser.add_argument("--output", type=Path, default=Path("results"), help="output directory")
    options = parser.parse_args(arguments)

    machine = runner.query_machine()
    results_by_suite = {}
    for suite in [options.suite] if options.suite else suites.NAMES:
        results = []
        for group in runner.select_groups(suite, options.quick, options.match, machine):
            results += (group_results := runner.run_group(group))
            print(*map(report.format_progress, group_results), sep="\n", flush=True)
            summary = suites.summarize_results(suite, results)
            report.write_results(options.output, suite, machine, results, summary)
        if not results:
            print(f"{suite}: no case matches --match={options.match!r} on an available device")
            continue
        results_by_suite[suite] = results
        report.plot_results(options.output / f"{suite}.png", results)
        print(f"\n{report.format_results(results)}", *summary, sep="\n")
        print(f"Written to {options.output / suite}.md, .json and .png")
    if results_by_suite:
        print(f"The report is {overview.write_overview(options.output, machine, results_by_suite)}")
    all_results = [result for results in results_by_suite.values() for result in results]
    return int(not all(result.is_successful() for result in all_results))


if __name__ == "__main__":
    sys.exit(main())
