import subprocess
import sys
from pathlib import Path

from benchmarks import gpu_check, tools

SLOW_TESTS = """
import time

def test_first():
    assert 6 * 7 == 41

def test_second():
    time.sleep(600)
"""


def test_a_timeout_keeps_the_failures_found_before_it(tmp_path, capsys):
    (tmp_path / "test_slow.py").write_text(SLOW_TESTS)
    row, passed = gpu_check.run_python("tests", ["-m", "pytest", "-v", str(tmp_path)], seconds=10)
    assert not passed
    assert row.note.startswith("FAILED, out of time: 1 failed")
    assert "assert (6 * 7) == 41" in capsys.readouterr().err


def test_without_pooch_or_data_a_benchmark_gets_generated_bags(monkeypatch):
    monkeypatch.delenv("MILGPU_DATA", raising=False)
    monkeypatch.setitem(sys.modules, "pooch", None)
    name, data = tools.load("musk1")
    assert (name, data.bags.n_features) == ("generated (musk1's shape)", 166)


def test_the_checks_own_tests_and_suites_import_without_hydra_pooch_or_openpyxl():
    script = f"""
import importlib, os, sys, pytest
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # an installed Hydra brings a plugin
sys.modules.update(dict.fromkeys(["hydra", "omegaconf", "pooch", "openpyxl"]))
for suite in {list(gpu_check.SUITE_SECONDS)}:
    importlib.import_module("benchmarks." + suite)
sys.exit(pytest.main(["-q", "-k", "slides_are_streamed", *{gpu_check.TESTS}]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
