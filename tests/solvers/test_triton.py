import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def run(check, **environment):
    """Run a function of `triton_checks.py` in a new process, and return what it prints."""
    command = [sys.executable, "-m", "tests.solvers.triton_checks", check]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_interpreted_kernel_agrees_with_the_cpu_solver():
    assert run("interpret", TRITON_INTERPRET="1") == "done\n"


def test_the_kernel_compiles_without_a_stack(tmp_path):
    usage = run("compile_for_cards", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert re.findall(r"(sm_\d+) REG:\d+ STACK:(\d+)", usage) == [("sm_80", "0"), ("sm_90", "0")]
