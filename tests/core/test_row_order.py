"""Labels in the bags' own order are taken, though their index could be read in another way."""

import numpy as np
import pandas as pd
import pytest

from milgpu import Bags, Dataset, InputError

RNG = np.random.default_rng(0)
IDS = RNG.permutation(60)
LABELS = np.arange(60) % 2
ROWS = RNG.normal(size=(180, 2)) + 4 * (np.arange(180) % 6 == 3)[:, None]


@pytest.mark.parametrize("ids", [IDS, np.char.add("b", IDS.astype(str))])
def test_a_series_without_ids_is_taken_only_where_the_features_confirm_its_order(ids):
    table = pd.DataFrame({"id": ids.repeat(3), "label": LABELS.repeat(3)})
    as_they_appear = table.groupby("id", as_index=False, sort=False).max().label
    bags = Bags.from_rows(ROWS, table.id)
    assert Dataset(bags, as_they_appear).labels.tolist() == LABELS.tolist()
    with pytest.raises(InputError, match="not sorted as by groupby"):
        Dataset(bags, table.groupby("id", as_index=False).max().label)
    with pytest.raises(InputError, match="not sorted as by groupby"):
        Dataset(Bags.from_rows(np.zeros((180, 2)), table.id), as_they_appear)


@pytest.mark.parametrize("index", [pd.RangeIndex(60), pd.Index(IDS[::-1]), pd.RangeIndex(100, 160, name="row")])
def test_columns_of_a_frame_of_bags_go_with_its_ids(index):
    frame = pd.DataFrame({"id": IDS, "label": LABELS, "patient": np.arange(60) // 3}, index)
    data = Dataset(list(np.zeros((60, 3, 2))), frame.label, bag_ids=frame.id, groups=frame.patient)
    assert data.labels.tolist() == LABELS.tolist()
    assert data.groups.tolist() == frame.patient.tolist()
