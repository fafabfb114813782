import logging
import sys

import numpy as np
import pandas as pd
import pytest

from tests.helpers import planted


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder, and gives its run folder."""
    pytest.importorskip("hydra")
    from milgpu import command, compare, predict, study, train

    def run(name, *arguments, folder="run"):
        monkeypatch.setattr(sys, "argv", [name, *arguments, f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}"])
        command.run({"train": train, "predict": predict, "compare": compare, "study": study}[name].main)
        return tmp_path / folder

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")  # so that it is put back
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    return run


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
