"""A benchmark script exits with status 1 if and only if it misses a target."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

HARNESS_PATH = Path(__file__).parent.parent / "benchmarks/harness.py"


@pytest.mark.parametrize(
    ("function_name", "arguments", "target", "is_met"),
    [
        ("report_target_status", [2], {"min_value": 1, "max_value": 2}, True),
        ("report_target_status", [0], {"min_value": 1}, False),
        ("report_target_status", [3], {"max_value": 2}, False),
        ("report_target_status", [np.nan], {"max_value": 2}, False),
        ("report_time_ratio", [3, "baseline", 1], {}, True),
        ("report_time_ratio", [1, "baseline", 3], {"min_speedup": 3}, True),
        ("report_time_ratio", [1, "baseline", 3], {"min_speedup": 4}, False),
        ("report_time_ratio", [3, "baseline", 1], {"max_time_ratio": 3}, True),
        ("report_time_ratio", [3, "baseline", 1], {"max_time_ratio": 2}, False),
    ],
)
def test_main_runs_all_benchmarks_and_exits_with_status_1_on_missed_target(
    function_name, arguments, target, is_met, monkeypatch, capsys
):
    harness = SimpleNamespace(**runpy.run_path(str(HARNESS_PATH)))
    monkeypatch.setattr(sys, "argv", ["benchmark.py"])

    def check_target(data_directory):
        getattr(harness, function_name)("first", *arguments, **target)

    def check_met_target(data_directory):
        harness.report_target_status("second", 1, min_value=0)

    exit_status = 0
    try:
        harness.main([check_target, check_met_target])
    except SystemExit as error:
        exit_status = error.code
    output = capsys.readouterr().out
    assert exit_status == (0 if is_met else 1)
    assert ("MISSED" not in output) == is_met
    assert "second: 1 (at least 0: met)" in output
