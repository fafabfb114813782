"""Slides that are read straight into buffers, against the arrays that were written."""

import os
import pickle
from collections import Counter

import h5py
import numpy as np
import pytest
import torch
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import milgpu
from benchmarks.slides import append_rows
from milgpu import InputError
from milgpu.core.blocks import Moments
from milgpu.core.lazy import count_readers
from milgpu.data.slides.streaming import Extents, SlideFile
from milgpu.runtime.errors import DataWarning
from tests.helpers import make, planted

X = np.random.default_rng(0).integers(-99, 99, (300, 6)).astype(np.float32)  # exact in every type
ROWS = np.array([0, 1, 2, 63, 64, 65, 200, 299])


def hdf5(values=X, file_options=None, **options):
    def write(folder):
        with h5py.File(folder / "a.h5", "w", **file_options or {}) as file:
            file.create_dataset("features", data=values, **options)

    return write


def appended(folder):
    for start in range(0, len(X), 70):
        append_rows(folder / "a.h5", {"features": X[start : start + 70], "coords": X[start : start + 70, :2]})


def written_backwards(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        features = file.create_dataset("features", X.shape, X.dtype, chunks=(50, 6))
        for start in range(250, -1, -50):
            features[start : start + 50] = X[start : start + 50]
            file.flush()


def linked(folder):
    (folder / "elsewhere").mkdir()
    hdf5()(folder / "elsewhere")
    with h5py.File(folder / "a.h5", "w") as file:
        file["features"] = h5py.ExternalLink("elsewhere/a.h5", "features")


PLAIN = {
    "contiguous": hdf5(),
    "half": hdf5(X.astype(np.float16)),
    "double": hdf5(X.astype(np.float64)),
    "one-row chunks, appended": appended,
    "a short last chunk": hdf5(chunks=(64, 6)),
    "chunks out of order": written_backwards,
    "a batch of one": hdf5(X[None], chunks=(1, 7, 6)),
    "the latest format": hdf5(file_options={"libver": "latest"}, chunks=(1, 6), maxshape=(None, 6)),
    "npy": lambda folder: np.save(folder / "a.npy", X),
}
ENCODED = {
    "a user block": hdf5(file_options={"userblock_size": 512}),
    "a user block and chunks": hdf5(file_options={"userblock_size": 512}, chunks=(1, 6)),
    "gzip": hdf5(compression="gzip"),
    "checksummed": hdf5(chunks=(1, 6), fletcher32=True),
    "tiles": hdf5(chunks=(16, 2)),
    "big-endian": hdf5(X.astype(">f4")),
    "integers": hdf5(X.astype(np.int8)),
    "linked": linked,
    "column-major npy": lambda folder: np.save(folder / "a.npy", np.asfortranarray(X)),
    "pt": lambda folder: torch.save(torch.tensor(X), folder / "a.pt"),
    "bfloat16 pt": lambda folder: torch.save(torch.tensor(X).bfloat16()[None], folder / "a.pt"),
    "transposed pt": lambda folder: torch.save(torch.tensor(X.T.copy()).T, folder / "a.pt"),
    "array in pt": lambda folder: torch.save(X, folder / "a.pt"),
}


def slide_in(folder, **options):
    return milgpu.read(folder, **options).bags.cache.bags[0]


def streamed(slide, rows=None):
    out = torch.empty((slide.shape[0] if rows is None else len(rows), slide.shape[1]), dtype=slide.dtype)
    slide.read_into(out, rows)
    return out.float().numpy()


@pytest.mark.parametrize("has_preadv", [True, False])
def test_thousands_of_runs_near_and_far_and_out_of_order(has_preadv, tmp_path, monkeypatch):
    if not has_preadv:
        monkeypatch.delattr("os.preadv", raising=False)
    values = np.arange(40_000, dtype=np.float32).reshape(-1, 2)
    values.tofile(tmp_path / "raw")
    whole = Extents.single(tmp_path / "raw", 0, row_bytes=8)
    rows = np.r_[0:5000:2, 19_999, 7, 6]
    out = torch.empty(len(rows), 2)
    assert whole.of_rows(rows).read_into(out)
    np.testing.assert_array_equal(out, values[rows])
    assert not whole.of_rows(rows + 1).read_into(out)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("layout", PLAIN | ENCODED)
def test_every_layout_streams_the_rows_that_were_written(layout, copy, tmp_path):
    (PLAIN | ENCODED)[layout](tmp_path)
    slide = slide_in(tmp_path, copy_to=tmp_path / "copies" if copy else None)
    assert (slide.extents() is not None) == (layout in PLAIN)
    for reader in (slide, pickle.loads(pickle.dumps(slide))):
        np.testing.assert_array_equal(streamed(reader, ROWS), X[ROWS])
        np.testing.assert_array_equal(streamed(reader), X)
        pieces = [piece.clone() for piece in reader.pieces(torch.empty((70, 6), dtype=reader.dtype))]
        np.testing.assert_array_equal(torch.cat(pieces).float(), X)
    assert (tmp_path / "copies").exists() == copy


def test_a_chunk_that_was_never_written_is_zeros(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        features = file.create_dataset("features", X.shape, X.dtype, chunks=(100, 6))
        features[:100] = X[:100]
        features[200:] = X[200:]
    np.testing.assert_array_equal(streamed(slide_in(tmp_path)), X * (np.arange(300) // 100 != 1)[:, None])


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("rows", [None, ROWS])
def test_a_value_that_is_not_finite_is_named_whichever_rows_are_asked_for(rows, copy, tmp_path):
    np.save(tmp_path / "a.npy", np.where(np.arange(300)[:, None] == 100, np.nan, X))
    with pytest.raises(InputError, match="bag a has NaN in instance 100"):
        streamed(slide_in(tmp_path, copy_to=tmp_path / "copies" if copy else None), rows)


def rewrite(path, x):
    later = path.stat().st_mtime_ns + 10**9
    np.save(path, x)
    os.utime(path, ns=(later, later))


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: rewrite(path, -X), "has changed"),
        (lambda path: rewrite(path, X[:, :3]), "has changed"),
        (lambda path: os.truncate(path, 1000), "cut short|has changed"),
        (lambda path: path.unlink(), "is gone"),
    ],
)
def test_a_file_that_changes_is_named(change, message, was_read, tmp_path):
    np.save(tmp_path / "a.npy", X)
    slide = slide_in(tmp_path)
    if was_read:
        streamed(slide)
    change(tmp_path / "a.npy")
    with pytest.raises(InputError, match=f"a.npy (is )?({message})"):
        streamed(slide)


def test_a_copy_serves_later_runs_until_it_is_damaged_or_its_source_changes(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", X)
    decoded = []
    read = SlideFile.read
    monkeypatch.setattr(SlideFile, "read", lambda self: decoded.append(self.path) or read(self))

    def new_run():
        return streamed(slide_in(tmp_path, copy_to=tmp_path / "copies"))

    new_run()
    np.testing.assert_array_equal(new_run(), X)
    assert len(decoded) == 1

    (copy,) = (tmp_path / "copies").iterdir()
    sound = copy.read_bytes()
    for damaged in (sound[:3000] + b"?" + sound[3001:], sound[:3000], b""):
        copy.write_bytes(damaged)
        with pytest.warns(DataWarning, match="is damaged, and is made again"):
            np.testing.assert_array_equal(new_run(), X)

    changed = X.copy()
    changed[150] += 1
    rewrite(tmp_path / "a.npy", changed)
    np.testing.assert_array_equal(new_run(), changed)


@pytest.fixture
def cohort(tmp_path):
    data = planted(20)
    for number, x in enumerate(data.bags):
        np.save(tmp_path / f"{number:02}.npy", x.numpy())
    return milgpu.Dataset(milgpu.read(tmp_path, cache_mb=0).bags, data.labels), data


@pytest.fixture
def reads(monkeypatch):
    counts = Counter()
    for name in ("read_into", "pieces"):

        def counted(slide, *arguments, read=getattr(SlideFile, name)):  # noqa: B008
            counts.update([slide.path])
            return read(slide, *arguments)

        monkeypatch.setattr(SlideFile, name, counted)
    return counts


@pytest.mark.parametrize(("scale", "peer"), [("standard", StandardScaler), ("minmax", MinMaxScaler)])
def test_a_folds_scaler_is_that_of_its_own_slides(cohort, scale, peer):
    lazy, data = cohort
    for train in (np.arange(12), np.arange(8, 20)):
        model = make("ABMIL", epochs=1, scale=scale).fit(lazy.bags[train], data.labels[train])
        expected = peer().fit(data.bags[train].x).transform(data.bags.x)
        np.testing.assert_allclose(model.scaler_(data.bags).x, expected, atol=1e-12)


def test_five_folds_read_a_file_once_for_its_moments(cohort, reads):
    milgpu.cross_validate(make("ABMIL", epochs=2, device="cpu", threshold=None), cohort[0], 5)
    assert list(reads.values()) == [1 + 4 * 2 + 1] * 20  # its moments, the epochs of four folds, and its scores


@pytest.mark.parametrize("sample", [None, 2])
def test_folds_share_one_copy_on_a_device_where_it_fits(cohort, reads, sample, accelerator, monkeypatch):
    lazy, data = cohort

    def scores(data, device):
        learner = make("ABMIL", epochs=2, device=device, sample=sample, max_instances=12, dropout=0.3)
        return milgpu.cross_validate(learner.set_params(threshold=None), data, 2).pooled("instance")[1]

    lazy = milgpu.Dataset(lazy.bags, data.labels, instance_labels=data.instance_labels)
    expected = scores(data, "cpu")
    for megabytes, n_reads in (("0", 1 + 2 + 1), ("1", 1)):  # the moments are known by the second time
        reads.clear()
        monkeypatch.setenv("MILGPU_MEMORY_MB", megabytes)
        np.testing.assert_allclose(scores(lazy, accelerator), expected, atol=1e-6)
        assert list(reads.values()) == [n_reads] * 20


@pytest.mark.parametrize("megabytes", ["0", "1"], ids=["streamed", "resident"])
@pytest.mark.parametrize("tail", [1, 5], ids=["plain", "heavy"])
def test_on_a_device_the_host_only_reads_and_the_scaler_is_the_same(
    tail, megabytes, reads, accelerator, tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    for number in range(12):
        np.save(tmp_path / f"{number:02}.npy", rng.normal(size=(90 + number, 3)) ** tail)
    labels = np.arange(12) % 2
    expected = make("ABMIL", epochs=1, device="cpu").fit(milgpu.read(tmp_path, cache_mb=0).bags, labels).scaler_
    assert expected.is_plain == (tail == 1)
    bags = milgpu.read(tmp_path, cache_mb=0).bags
    monkeypatch.setenv("MILGPU_MEMORY_MB", megabytes)
    reads.clear()
    devices = set()
    of = Moments.of
    check = SlideFile.check_values
    monkeypatch.setattr(Moments, "of", lambda x, *rest: devices.add(x.device) or of(x, *rest))
    monkeypatch.setattr(SlideFile, "check_values", lambda slide, x: devices.add(x.device) or check(slide, x))
    found = make("ABMIL", epochs=1, device=accelerator).fit(bags, labels).scaler_
    assert devices == {accelerator}
    assert megabytes == "0" or list(reads.values()) == [1] * 12
    np.testing.assert_allclose(
        [found.shift, found.scale, found.width], [expected.shift, expected.scale, expected.width]
    )


@pytest.mark.parametrize("megabytes", ["0", "1"], ids=["streamed", "resident"])
def test_a_device_names_a_value_that_is_not_finite_in_training_and_in_scoring(
    megabytes, cohort, accelerator, tmp_path, monkeypatch
):
    lazy, data = cohort
    monkeypatch.setenv("MILGPU_MEMORY_MB", megabytes)
    model = make("ABMIL", epochs=1, device=accelerator).fit(lazy.bags, data.labels)
    np.save(tmp_path / "07.npy", [[0.0, 0, 0], [0, np.inf, 0], [0, 0, 0]])
    for use in (lambda bags: model._uncut_scores(bags, ["bag"]), lambda bags: model.fit(bags, data.labels)):
        with pytest.raises(InputError, match="bag 07 has an infinite value in instance 1, feature 1"):
            use(milgpu.read(tmp_path, cache_mb=0).bags)


@pytest.mark.parametrize("cache_mb", [0, 1])
def test_a_slide_that_changes_is_noticed_though_a_device_holds_it(cache_mb, cohort, accelerator, tmp_path):
    _, data = cohort
    bags = milgpu.read(tmp_path, cache_mb=cache_mb).bags
    model = make("ABMIL", epochs=1, device=accelerator).fit(bags, data.labels)
    rewrite(tmp_path / "02.npy", data.bags[2].numpy() + 1)
    noticed = pytest.warns if cache_mb else pytest.raises
    with noticed(DataWarning if cache_mb else InputError, match=r"02.npy has changed"):
        model.predict(bags)


@pytest.mark.parametrize(("cores", "readers"), [(1, 2), (4, 2), (8, 4), (16, 8), (128, 8)])
def test_readers_grow_with_the_cores(cores, readers, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    assert count_readers.__wrapped__() == readers


@pytest.mark.parametrize("megabytes", ["0", "1"], ids=["streamed", "resident"])
def test_slides_of_several_types_go_to_a_device_in_the_widest(megabytes, accelerator, tmp_path, monkeypatch):
    data = planted(12)
    arrays = [x.numpy().astype(np.float16 if number else np.float32) for number, x in enumerate(data.bags)]
    for number, x in enumerate(arrays):
        np.save(tmp_path / f"{number:02}.npy", x)
    expected = make("ABMIL", epochs=2, device="cpu").fit([x.astype(np.float32) for x in arrays], data.labels)
    monkeypatch.setenv("MILGPU_MEMORY_MB", megabytes)
    bags = milgpu.read(tmp_path, cache_mb=0).bags
    found = make("ABMIL", epochs=2, device=accelerator).fit(bags, data.labels)
    np.testing.assert_allclose(found.history_, expected.history_, atol=1e-9)
    assert [own.x.dtype for own in bags.cache.on_devices.values()] == [torch.float32] * int(megabytes)
