import numpy as np
import pandas as pd
import pytest

from tests.helpers import planted


@pytest.fixture
def table(tmp_path):
    """A user's file, `bags.csv`, with its rows shuffled."""
    data = planted(24)
    owner = data.bags.index.numpy()
    ids = np.array(["001", "=1+1", "a.b", "-1", *(f"m{n}" for n in range(20))])
    frame = pd.DataFrame(data.bags.x.numpy(), columns=list("pqr"))
    frame = frame.assign(bag=ids[owner], bag_label=np.array(["inactive", "active"])[data.labels[owner]])
    frame = frame.assign(instance_label=data.instance_labels).sample(frac=1, random_state=0).reset_index(drop=True)
    frame.to_csv(tmp_path / "bags.csv", index=False)
    return frame
