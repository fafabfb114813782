import threading

import pytest

from milgpu.solvers.gathering import gathered, solve_with_others


def caller(solver):
    """A function that makes as many calls as its argument says."""

    def function(calls):
        for turn in range(calls):
            solve_with_others(solver, (calls, turn))
        return -calls

    return function


def test_each_batch_has_one_call_of_every_thread_that_still_runs():
    batches = []

    def solver(requests):
        assert threading.current_thread() is here
        batches.append(sorted(requests))

    here = threading.current_thread()
    assert gathered(caller(solver), [3, 0, 1, 2]) == [-3, 0, -1, -2]
    assert batches == [[(1, 0), (2, 0), (3, 0)], [(2, 1), (3, 1)], [(3, 2)]]
    caller(solver)(1)
    assert batches[-1] == [(1, 0)]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_the_solver_ends_every_thread(error):
    def solver(_):
        raise error

    before = threading.active_count()
    with pytest.raises(error):
        gathered(caller(solver), [10**9, 10**9])
    assert threading.active_count() == before


def test_an_error_in_one_thread_leaves_no_other_waiting():
    with pytest.raises(TypeError):
        gathered(caller(lambda requests: None), [2, "many", 3])
