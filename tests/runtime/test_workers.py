import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl

from milgpu.runtime.threads import Workers, single_threaded_blas, team

PATIENCE = 20  # seconds after which a barrier that is never reached fails its test


@pytest.mark.parametrize("count", [1, 2, 5])
def test_nested_maps_give_their_results_in_order(count):
    with Workers(count) as workers:
        table = workers.map(lambda i: workers.map(lambda j: sum(workers.map(abs, [i, -j])), range(7)), range(9))
    assert table == [[i + j for j in range(7)] for i in range(9)]


def test_idle_threads_share_the_last_task():
    together = threading.Barrier(3, timeout=PATIENCE)
    with Workers(3) as workers:
        turns = workers.map(lambda size: workers.map(lambda _: together.wait(), range(size)), [3, 0, 0])
    assert sorted(turns[0]) == [0, 1, 2]


def test_no_more_than_at_once_run():
    slots = threading.Semaphore(2)
    together = threading.Barrier(2, timeout=PATIENCE)

    def task(_):
        had_slot = slots.acquire(blocking=False)
        together.wait()
        slots.release()
        return had_slot

    with Workers(6) as workers:
        assert all(workers.map(task, range(40), at_once=2))


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_in_any_thread_reaches_the_caller_and_stops_the_rest(in_caller):
    caller = threading.current_thread()
    together = threading.Barrier(2, timeout=PATIENCE)
    threads = threading.active_count()
    started = []

    def task(item):
        started.append(item)
        together.wait()
        if (threading.current_thread() is caller) == in_caller:
            raise KeyError("the cause")
        workers.stopped.wait(PATIENCE)

    with pytest.raises(KeyError, match="the cause"), Workers(2) as workers:
        workers.map(task, range(50))
    assert sorted(started) == [0, 1]
    assert threading.active_count() == threads


def test_a_team_inside_a_team_is_the_same_one(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)

    def inner(_):
        with team() as workers:
            return workers

    with team() as outer:
        assert set(outer.map(inner, range(9))) == {outer}
    assert inner(0) is not outer


def blas_threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}


def test_blas_gets_its_threads_back_whichever_holder_leaves_first():
    with single_threaded_blas():  # loads the libraries
        first = single_threaded_blas()
        second = single_threaded_blas()
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
        second.__exit__(None, None, None)
        assert blas_threads() == before


def test_so_it_does_when_they_are_in_different_threads():
    limit = single_threaded_blas()
    with limit:  # loads the libraries
        pass
    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        with limit:
            other.submit(limit.__enter__).result()
        assert blas_threads() == {1}
        other.submit(limit.__exit__, None, None, None).result()
        assert blas_threads() == {2}


@pytest.mark.parametrize("count", [1, 2])
def test_work_aside_leaves_out_the_callers_thread_and_gives_it_the_error(count):
    with Workers(count) as workers:
        assert threading.get_ident() not in workers.map_aside(lambda _: threading.get_ident(), range(5))
    with pytest.raises(ZeroDivisionError), Workers(count) as workers:
        workers.map_aside(lambda number: 1 / number, [1, 0, 2])
