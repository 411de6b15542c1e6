"""The benchmark runner, its reports and the list of suites."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from bench import datasets, overview, report, runner, suites
from bench.__main__ import main
from bench.cases import INTELEX, JAXKERN, ROOFLINE, SKLEARN, Measurement
from bench.workloads.gram import GramWorkload

MACHINE = {"cpu": "a CPU", "gpu": None, "versions": {}}


def create_measurement(warm, error=0, cold=9, **fields):
    return Measurement(cold=cold, warm=warm, peak_bytes=0, error=error, **fields)


@pytest.mark.slow
def test_main_on_quick_suite_writes_table_json_and_plot(tmp_path, monkeypatch, quick_compiler):
    monkeypatch.setenv("JAXKERN_DATA", str(tmp_path))
    assert main(["gram", "--quick", "--match", "laplacian|letter", "--output", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "gram.json").read_text())
    letter, laplacian = results["cases"]
    assert "JAXKERN_DATA" in letter["skipped"][JAXKERN]
    assert letter["targets"][0]["value"] is None
    measurements = laplacian["measurements"].values()
    assert [measurement["is_within_tolerance"] for measurement in measurements] == [True] * 3
    assert "jax" in results["machine"]["versions"]
    assert "| scikit-learn |" in (tmp_path / "gram.md").read_text()
    assert (tmp_path / "gram.png").read_bytes().startswith(b"\x89PNG")


def test_report_with_incorrect_result_and_missed_target_flags_both():
    error = GramWorkload.generate_normal(40, 30, 3).compute_error(np.zeros((40, 30)))
    result = report.CaseResult(suites.build_cases("gram", quick=True)[0])
    result.measurements = {
        JAXKERN: create_measurement(1.0, error),
        "scikit-learn": create_measurement(9.0),
        "scikit-learn, threads": create_measurement(2.0),
    }
    assert not result.is_successful()
    expected = "EXCEEDS TOLERANCE | speed / scikit-learn 2 (>= 2.5 MISSED)"
    assert expected in report.format_results([result])


def test_overview_of_scaling_results_reports_gpu_crossover_size(tmp_path):
    cases = suites.build_cases("scaling", quick=False)
    results = [report.CaseResult(case) for case in cases if "dense" in case.name]
    seconds = {"cpu": [1, 3, 4, 20], "gpu": [0.5, 5, 2, 2]}
    for result in results:
        result.measurements = {
            JAXKERN: create_measurement(seconds[result.case.device].pop(0)),
            ROOFLINE: create_measurement(1, error=None),
        }
    machine = {"cpu": "a CPU", "gpu": "a GPU", "versions": {}}
    text = overview.write_overview(tmp_path, machine, {"scaling": results}).read_text()
    assert "| dense RBF, d=3 | 4,096 | 5% at 16,384 | 50% at 16,384 |" in text
    assert (tmp_path / "sizes.png").exists()


def test_tree_summary_without_jaxkern_measurement_reports_not_measured():
    case = next(case for case in suites.build_cases("trees", True) if "synthetic" in case.name)
    result = report.CaseResult(case, {"scikit-learn": create_measurement(1)})
    summary = suites.summarize_results("trees", [result])
    assert [line.endswith("not measured") for line in summary] == [True] * 4


def test_smoke_test_pattern_of_every_suite_matches_a_case():
    for suite, pattern in suites.SMOKE_TEST_PATTERNS.items():
        assert any(re.search(pattern, case.name) for case in suites.build_cases(suite, True)), suite


@pytest.mark.slow
def test_first_call_case_compiles_in_spite_of_filled_user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path))
    (group,) = runner.select_groups("first_call", True, "rows, gram", MACHINE)
    (result,) = runner.run_group(group)
    measurement = result.measurements[JAXKERN]
    assert result.is_successful()
    assert measurement.program_count > 0
    assert measurement.similar_program_count is not None
    assert measurement.cached is not None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("pattern", "expected_processes"),
    [
        ("digits, (SVC|SVR)$", [(0, "repeated", 1), (0, "single", 1), (1, "repeated", 1)]),
        ("in turn, (dna|spam)", [(0, "repeated", 2), (0, "single", 2), (1, "repeated", 2)]),
    ],
)
def test_run_group_reuses_a_cache_only_for_cached_call(monkeypatch, pattern, expected_processes):
    directories, processes = [], []

    def run_worker(command, env, **_):
        directories.append(env["JAXKERN_CACHE_DIR"])
        assert Path(directories[-1]).is_dir()
        runs, *indices = command[6:]
        processes.append((list(dict.fromkeys(directories)).index(directories[-1]), runs, indices))
        output = vars(create_measurement(1, cold=2 if runs == "single" else 9))
        return subprocess.CompletedProcess(command, 0, json.dumps([output] * len(indices)))

    monkeypatch.setattr(subprocess, "run", run_worker)
    (group,) = runner.select_groups("first_call", True, pattern, MACHINE)
    for result in runner.run_group(group):
        times = [(m.cold, m.cached) for m in map(result.measurements.get, (JAXKERN, SKLEARN))]
        assert times == [(9, 2), (9, None)]
    actual = [(directory, runs, len(indices)) for directory, runs, indices in processes]
    assert actual[:3] == expected_processes


def test_first_call_summary_compares_with_fastest_baseline_of_each_set():
    (group,) = runner.select_groups("first_call", False, "in turn, (dna|spam)", MACHINE)
    results = [report.CaseResult(case) for case in group.cases.values()]
    for result, sklearn_seconds, intelex_seconds in zip(results, [2, 30], [5, 8], strict=True):
        result.measurements = {
            JAXKERN: create_measurement(1, cold=8, cached=2),
            SKLEARN: create_measurement(sklearn_seconds, cold=sklearn_seconds),
            INTELEX: create_measurement(intelex_seconds, cold=intelex_seconds),
        }
    total, speedups = suites.summarize_results("first_call", results)
    assert total.endswith("16 (<= 10 MISSED)")
    assert speedups.endswith("2 cases: first 0.5, cached first 2, warm 4 (>= 2 met)")


def test_load_split_standardizes_test_part_with_training_statistics(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXKERN_DATA", str(tmp_path))
    arrays = {"x_train": [[1, 7], [5, 7]], "y_train": [10, 30], "x_test": [[7, 8]], "y_test": [0]}
    np.savez(tmp_path / "concrete.npz", **arrays)
    actual = [array.tolist() for array in datasets.load_split("concrete")]
    assert actual == [[[-1, 0], [1, 0]], [-1, 1], [[2, 1]], [-2]]
