"""One RBF fit (C = 1, gamma "scale") on generated bags of 30 features, in a process of its own, beside `SVC`."""

from collections.abc import Iterator
from functools import partial
from multiprocessing import TimeoutError as TooSlow

from sklearn.svm import SVC

from benchmarks.tools import PLAIN, Row, Settings, in_new_process, planted, standardised, timed
from milgpu.learners import SIL, MISVMBag

SIZES = (10_000, 20_000, 100_000)
PATIENCE = 300  # seconds for SVC


def _ours(kind: type[SIL], instances: int, device: str) -> float:
    small, data = planted(1000), planted(instances)
    assert small.labels is not None
    assert data.labels is not None
    kind(device=device, **PLAIN).fit(small.bags, small.labels)  # loads compiled code
    return timed(partial(kind(device=device, **PLAIN).fit, data.bags, data.labels))[0]


def _svc(instances: int) -> float:
    return timed(partial(SVC(cache_size=2000).fit, *standardised(planted(instances))))[0]


def run(settings: Settings) -> Iterator[Row]:
    for size in SIZES:
        for name, kind in (("MI-SVM", MISVMBag), ("SIL", SIL)):
            seconds, peak = in_new_process(_ours, kind, size, settings.device)
            yield Row(title := f"{name} fit, {size:,} instances", f"milgpu, {settings.device}", seconds, seconds, peak)
        if size == SIZES[0] or not settings.quick:
            try:
                taken, peak = in_new_process(_svc, size, timeout=PATIENCE)
            except TooSlow:
                taken, peak = PATIENCE, "stopped unfinished"
            yield Row(title, "SVC (one core)", taken, seconds, peak)
