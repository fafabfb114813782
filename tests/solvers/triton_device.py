"""Where the tests run Triton's kernels: on a card if there is one, and else on the CPU, in Triton's interpreter."""

import pytest
import torch

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_CARD else torch.device("cpu")


def marks(test):
    """For a test that runs a kernel. It must not pass by the way around a failed launch."""
    test = pytest.mark.usefixtures("no_failed_launch")(test)
    return pytest.mark.cuda(test) if ON_CARD else pytest.mark.cpu(test)


def slow_but_first(cases):
    """A test's parameters. Without a card, all but the first are left out of the quick suite."""
    return cases if ON_CARD else [cases[0], *(pytest.param(case, marks=pytest.mark.slow) for case in cases[1:])]
