"""What would be a crash or a silent wrong answer is a message, and what only looks odd is taken."""

import resource

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import milgpu
from milgpu import Bags, InputError
from milgpu.learners import MISMO, SILLogistic
from milgpu.runtime import limits
from milgpu.storage.checkpoints import Store
from tests.helpers import make, planted

DATA = planted(20)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 2**30, "job/step/memory.max": "max"}),
        ("0::/outside/the/container", {"memory.max": 2**30}),
        (
            "2:cpu:/other\n4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 2**30, "memory/memory.limit_in_bytes": 2**63},
        ),
    ],
)
def test_the_memory_guard_sees_control_groups(membership, files, tmp_path, monkeypatch):
    for name, text in (
        {f"sys/fs/cgroup/{name}": files[name] for name in files} | {"proc/self/cgroup": membership}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    assert limits.most_bytes() == 2**29


@pytest.fixture
def ulimit(monkeypatch):
    """A limit of 2 MiB on the address space, as the guard sees it."""
    limit = {resource.RLIMIT_AS: 2**21}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limit.get(kind, resource.RLIM_INFINITY),) * 2)


def test_sparse_bags_and_the_matrix_of_bags_are_refused_before_they_are_made(ulimit):
    rows = scipy.sparse.eye_array(400).tocsr()
    with pytest.raises(InputError, match=r"400 x 400 values.*this job's limit"):
        Bags.from_rows(rows, np.arange(400))
    with pytest.raises(InputError, match="400 x 400 values"):
        Bags.from_list([rows[:200], rows[200:]])
    data = planted(400)
    with pytest.raises(InputError, match=r"kernel matrix .*400 x 400.*landmarks=500"):
        MISMO().fit(data.bags, data.labels)
    assert MISMO(landmarks=20).fit(data.bags, data.labels).score(data.bags, data.labels) > 0.7


@pytest.mark.parametrize("method", ["predict", "predict_instances", "predict_proba"])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_nan_score_predicts_no_class(method, classes):
    model = make("Net").fit(DATA.bags, np.arange(20) % classes)
    model.weights_ = {name: np.full_like(weights, np.nan) for name, weights in model.weights_.items()}
    with pytest.raises(InputError, match="has no finite score"):
        getattr(model, method)(DATA.bags)


@pytest.mark.parametrize("suffix", [".h5", ".pt", ".npy", ".npz", ".h5ad", ".csv"])
@pytest.mark.parametrize("kept", [0, 1, 40, 0.6])
def test_an_empty_or_cut_slide_is_named(suffix, kept, tmp_path):
    path = tmp_path / f"slide{suffix}"
    with path.open("wb") as file:
        {".npy": np.save, ".npz": np.savez}.get(suffix, lambda file, x: torch.save(torch.tensor(x), file))(
            file, np.eye(30)
        )
    content = path.read_bytes()
    path.write_bytes(content[: kept if isinstance(kept, int) else int(kept * len(content))])
    with pytest.raises(InputError, match="slide") as caught:
        milgpu.read(tmp_path)
    assert "\n" not in str(caught.value)


def test_a_checkpoint_with_any_byte_changed_is_refused_or_reads_the_same(tmp_path):
    store = Store(tmp_path, 0)
    arrays = {"bag": np.arange(3.0), "step": np.array(7, np.float32)}
    store.save("fold", {"best_params": {"C": 0.25}}, arrays)
    sound = store.path("fold").read_bytes()
    refused = 0
    for place in range(len(sound)):
        store.path("fold").write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])
        try:
            facts, found = store.load("fold")
        except InputError:
            refused += 1
            continue
        assert facts["best_params"] == {"C": 0.25}
        np.testing.assert_equal(found, arrays)
    assert refused > 0.9 * len(sound)


def test_numpys_booleans_are_booleans(tmp_path):
    ours, plain = (MISMO(normalize=value).fit(DATA.bags, DATA.labels) for value in (np.False_, False))
    milgpu.save(ours, tmp_path / "model.safetensors")
    loaded = milgpu.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.decision_function(DATA.bags), plain.decision_function(DATA.bags))
    with pytest.raises(InputError, match="normalize must be"):
        MISMO(normalize=np.int64(1)).fit(DATA.bags, DATA.labels)


def test_an_escaped_reference_stays_text(command):
    table = pd.DataFrame({"bag": DATA.bags.index, "cost ${usd}": DATA.labels[DATA.bags.index], "a": DATA.bags.x[:, 0]})
    table.to_csv("a.csv", index=False)
    options = ["dataset=file", "dataset.path=a.csv", "dataset.label='cost \\${usd}'", "cv.folds=2"]
    model = milgpu.load(command("train", "learner=sil_logistic", *options) / "model.safetensors")
    assert isinstance(model, SILLogistic)
    assert model.schema_.options["label"] == "cost ${usd}"
