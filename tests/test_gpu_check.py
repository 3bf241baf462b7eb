import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/gpu_check.py"


def check(path, *arguments):
    process = subprocess.run([sys.executable, SCRIPT, path, *arguments], capture_output=True, text=True)
    return process, json.loads(path.read_text()) if path.exists() else None


@pytest.mark.slow
def test_every_section_reaches_its_end_and_is_saved(tmp_path, monkeypatch):
    """Most of them run in one process here, so that they share their programs."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.syspath_prepend(SCRIPT.parent)
    path, sections = tmp_path / "figures.json", runpy.run_path(str(SCRIPT))["SECTIONS"]
    together = [name for name in sections if name not in ("tests", "sampling")]
    benchmark = [sys.executable, SCRIPT.with_name("benchmark.py"), "--tiny", "--rounds", "1"]
    subprocess.run([*benchmark, "--json", path, *together], check=True)
    process, results = check(path, "--tiny", "tests", "sampling")
    assert process.returncode == 0, process.stdout + process.stderr
    counts = {name: len(section.get("comparisons", ())) for name, section in results.items()}
    assert counts == {
        "headline": 4,
        "tests": 0,
        "graphs": 1,
        "groups": 1,
        "shapes": 1,
        "wide_passes": 1,
        "rival": 2,
        "sampling": 2,
        "long_prompts": 3,
    }


def test_a_section_that_runs_out_of_time_loses_no_figures_and_stops_no_other(tmp_path):
    path = tmp_path / "figures.json"
    path.write_text('{"shapes": {"comparisons": [1]}}')
    process, results = check(path, "--tiny", "--seconds", "0.01", "rival", "sampling")
    assert process.returncode == 1
    assert results["shapes"] == {"comparisons": [1]}
    assert results["rival"]["outcome"] == results["sampling"]["outcome"] == "timed out"


def test_an_unknown_section_is_refused_before_any_runs(tmp_path):
    process, results = check(tmp_path / "figures.json", "tests", "shape")
    assert "no such section: shape" in process.stderr
    assert results is None
