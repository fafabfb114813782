import numpy as np
import pytest

from milgpu.nn import TopKAggregator
from milgpu.storage.fingerprint import fingerprint


@pytest.mark.parametrize("number", [np.int64, np.int32])
def test_a_numpy_number_in_a_module_counts_as_pythons_would(number):
    assert fingerprint(TopKAggregator(number(1))) != fingerprint(TopKAggregator(number(3)))
    assert fingerprint(TopKAggregator(number(3))) == fingerprint(TopKAggregator(3))
