import gc
import threading
import weakref

import pytest
import torch

from milgpu.runtime.device import retry_with_less_memory
from milgpu.runtime.threads import gathered, solve_with_others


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


def test_an_interrupt_while_the_threads_start_leaves_none_waiting():
    class Interrupted(list):
        def __iter__(self):
            yield from (5, 5)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gathered(caller(lambda requests: None), Interrupted([5, 5, 5]))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (torch.OutOfMemoryError, "full"),
        (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_call_that_ran_out_of_memory_has_freed_its_tensors_before_the_next(kind, message, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    made = []
    alive = []

    def solver(_):
        alive.append(sum(tensor() is not None for tensor in made))
        matrix = torch.zeros(3)
        made.append(weakref.ref(matrix))
        if len(made) < 3:
            raise kind(message)

    gathered(lambda _: retry_with_less_memory(lambda: solve_with_others(solver, None)), [0, 1])
    assert alive == [0, 0, 0]
