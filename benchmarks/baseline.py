"""This checkout beside another, such as the last release: MILR's search, and the training of networks.

`--baseline FOLDER` names the other; `git worktree add FOLDER COMMIT` makes one. The two take turns at each workload of
`workloads.py`, each in a new process of this interpreter.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.tools import Row, Settings

HERE = Path(__file__).resolve().parent
CASES = [
    *product(["milr_search"], ["elephant", "musk2"], ["noisy_or", "softmax", "mean"]),
    *product(["cross_validation"], ["musk1", "elephant", "digits"], ["abmil", "net"]),
    *product(["nested_search"], ["musk1", "elephant"], ["abmil", "net"]),
    *product(["large_bags"], ["generated"], ["abmil", "net"]),
]


def measure(checkout: Path, workload: str, arguments: list[Any]) -> dict[str, Any]:
    """What `workloads.py` reports with the milgpu of a checkout."""
    command = [sys.executable, "-P", str(HERE / "workloads.py"), workload, json.dumps(arguments)]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)})
    result: dict[str, Any] = json.loads(printed)
    if not Path(result["package"]).is_relative_to(checkout):
        sys.exit(f"error: {checkout} is not a checkout of milgpu")
    return result


def run(settings: Settings) -> Iterator[Row]:
    if settings.baseline is None:
        yield Row("baseline", "", None, None, "not run: it needs --baseline")
        return
    for workload, dataset, variant in CASES:
        title = f"{workload.replace('_', ' ')}, {variant}, {dataset}"
        if settings.task not in title:
            continue
        arguments = [dataset, variant, settings.seed, settings.device]
        ours = measure(HERE.parent, workload, arguments)
        yield Row(title, "milgpu", ours["seconds"], ours["seconds"], f"bag AUC {ours['auc']:.3f}")
        theirs = measure(settings.baseline.resolve(), workload, arguments)
        yield Row(title, "baseline", theirs["seconds"], ours["seconds"], f"bag AUC {theirs['auc']:.3f}")
