import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.solvers.triton_device import ON_CARD, slow_but_first

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(ON_CARD, reason="the other tests compile for the card")
@pytest.mark.parametrize("architecture", slow_but_first(["90", "80", "89", "75"]))
def test_every_kernel_compiles_without_a_stack(architecture, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.solvers.compile_kernels", architecture]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # One launch for each call of a function in a `triton_kernels.py`, as the pretend device counts them.
    svm_round = ["choose", "block", "solve", "update"]
    expected = ["stored", *svm_round * 3, *["loss"] * 8, *["trial", "step"] * 2, *["dropout", "slope"] * 2]
    assert re.findall(r"(\w+)_kernel REG:\d+ STACK:(\d+)", done.stdout) == [(name, "0") for name in expected]
    assert re.findall(r"(\w+)_kernel .* TF32", done.stdout) == ["update"] * 3 * (int(architecture) >= 80)

    sources = "".join(path.read_text() for path in (ROOT / "milgpu").rglob("triton_*.py"))
    assert set(re.findall(r"def (\w+)_kernel\(", sources)) == set(expected)
