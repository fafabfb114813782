import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from milgpu.solvers.svm import cuda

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


@pytest.mark.parametrize("fault", [RuntimeError("Failed to find C compiler"), KeyError("maxnreg"), None])
def test_where_triton_cannot_launch_the_cpu_solves_the_working_sets(fault, monkeypatch):
    def launch(*arguments):
        raise fault

    module = fault and SimpleNamespace(solve_working_sets=launch)  # with None, the import fails
    monkeypatch.setitem(sys.modules, "milgpu.solvers.svm.triton_smo", module)
    with pytest.warns(UserWarning, match=f"Triton cannot run here.*{fault.args[0] if fault else 'ModuleNotFound'}"):
        solve_sets = cuda.triton_or_host(torch.device("cpu"))
    # Two orthogonal unit vectors with opposite labels: beta is y.
    y = torch.tensor([[1.0, -1.0]], dtype=torch.float64)
    beta = torch.zeros_like(y)
    solve_sets(torch.eye(2)[None], y.clone(), beta, 9 * y.clamp(max=0), 9 * y.clamp(min=0), y.new_full([1], 1e-6))
    torch.testing.assert_close(beta, y)
