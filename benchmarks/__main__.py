"""Runs benchmarks, and prints one table."""

import argparse
import importlib
import math
import sys
from pathlib import Path

from benchmarks.tools import Row, Settings, machine, table
from milgpu.runtime.device import resolve_device

SUITES = (
    "search",
    "dense",
    "path",
    "growth",
    "alternating",
    "sparse_svms",
    "tenfold",
    "large",
    "tables",
    "landmarks",
    "logistic",
    "folds",
    "deep",
    "training",
    "slides",
    "reading",
    "classical",
    "rare",
    "labels",
    "cuts",
    "statistics",
    "auto",
    "panel",
    "decisions",
    "extraction",
    "encoders",
    "baseline",
)


def measure(suites: list[str], settings: Settings) -> list[Row]:
    rows = []
    for suite in suites:
        for row in importlib.import_module(f"benchmarks.{suite}").run(settings):
            if row.seconds is not None:
                print(f"{row.workload}: {row.contender} {row.seconds:.2f} s  {row.note}", file=sys.stderr)
            rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}, or all (default: search)")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0, help="the first seed of the candidates and the folds")
    parser.add_argument("--quick", action="store_true", help="leave out the slowest peers")
    parser.add_argument("--limit", type=float, default=math.inf, help="stop a peer's search after this many seconds")
    parser.add_argument("--task", default="", help="run only the tasks whose names contain this")
    parser.add_argument("--peer", default="", help="run only the peers or learners whose names contain this")
    parser.add_argument("--baseline", type=Path, help="the checkout that the suite baseline compares with")
    arguments = parser.parse_args()
    suites = list(SUITES) if arguments.suites == ["all"] else arguments.suites or ["search"]
    if unknown := set(suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    device = resolve_device(arguments.device)
    options = {name: value for name, value in vars(arguments).items() if name not in ("suites", "device")}
    settings = Settings(str(device), **options)
    rows = measure(suites, settings)
    print(f"{machine(device)}, seed {arguments.seed}\n{table(rows)}")


if __name__ == "__main__":
    main()
