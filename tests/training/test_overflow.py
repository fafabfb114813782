"""Training that overflows ends in an error, and never in a model."""

import numpy as np
import pytest

from milgpu import InputError
from tests.helpers import arrays, make, planted

DATA = planted()
PLAIN = {"scale": None, "precision": "float32", "threshold": None, "epochs": 1, "batch_size": 30, "validation": 0}
pytestmark = pytest.mark.parametrize(
    "max_instances", [None, pytest.param(40, marks=pytest.mark.cpu)], ids=["stack", "loop"]
)


@pytest.mark.parametrize("name", ["Net", "ABMIL"])
@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.DataWarning")
def test_a_huge_training_value(name, max_instances):
    huge = np.full((2, 3), 3e38)
    bags = [huge, huge, -huge, -huge, *arrays(DATA)[4:]]  # in both classes, so that no network can be right about them
    with pytest.raises(InputError, match="scale the features"):
        make(name, **PLAIN, max_instances=max_instances).fit(bags, DATA.labels)


def test_gradients_that_overflow_under_a_finite_loss(max_instances):
    with pytest.raises(InputError, match="gradients overflowed"):
        make("Net", **PLAIN, max_instances=max_instances).fit([1e25 * bag for bag in arrays(DATA)], DATA.labels)


def test_a_validation_loss_that_is_not_finite(max_instances):
    learner = make("Net", **PLAIN | {"validation": 0.2}, lr=1e30, max_instances=max_instances)
    with pytest.raises(InputError, match=r"the validation loss was (nan|inf) in epoch 1"):
        learner.fit(DATA.bags, DATA.labels)
