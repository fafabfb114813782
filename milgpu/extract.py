"""`python -m milgpu.extract`: make bags of conformers from molecules, or of tiles from images."""

import shlex
from typing import Any

from milgpu.cli import command
from milgpu.cli.command import log
from milgpu.runtime import monitor

NEXT = {
    "molecules": ("conformers", "learner=auto dataset=file dataset.path={}"),
    "images": ("tiles", "learner=abmil dataset=slides dataset.path={} dataset.labels=LABELS.csv"),
}


@command.entry_point("extract")
def main(settings: dict[str, Any]) -> None:
    """Run one job."""
    from milgpu.report.terminal import Progress

    source = command.choices()["source"]
    options = settings["source"]
    if "device" in options:
        options["device"] = str(command.announce_device(options["device"]))
    with monitor.watch(Progress()):
        report = command.build(options, path=str(settings["path"]), out=str(settings["out"]))
    instances, arguments = NEXT.get(source, ("instances", "dataset.path={}"))
    earlier = f" ({report.reused:,} from an earlier run)" if report.reused else ""
    log.info(f"wrote {report.out}: {report.done:,} {source}{earlier}, with {report.instances:,} {instances}")
    log.info("next: python -m milgpu.train %s", arguments.format(shlex.quote(str(report.out))))


if __name__ == "__main__":
    command.run(main)
