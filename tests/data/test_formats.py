"""One random data set, written in each format by the tests' own code."""

import io
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import milgpu
from milgpu import InputError

pytestmark = pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.DataWarning")


def random_bags(seed):
    rng = np.random.default_rng(seed)
    bags = [rng.normal(size=(size, 4)).round(3) * (rng.random((size, 4)) < 0.8) for size in rng.integers(2, 6, 12)]
    bags[0][0, -1] = 1.5
    return bags, rng.permutation(np.arange(12) % 2)


def flat(bags, labels):
    owner = np.repeat(np.arange(len(bags)), [len(bag) for bag in bags])
    return np.vstack(bags), owner + 1, labels[owner]


def cells(*columns):
    array = np.empty((len(columns[0]), len(columns)), object)
    for row, column in np.ndindex(array.shape):
        array[row, column] = columns[column][row]
    return array


def joined(row, mark=","):
    return mark.join(map(str, row))


def arff(path, bags, labels):
    quote, end = ("'", ",{2}") if labels[0] else ('"', " % a comment")
    head = "% comment\n@RELATION r\n@attribute 'the id' string\n@attribute bag relational\n"
    head += "".join(f"  @attribute 'f={k}' numeric\n" for k in range(4)) + "@end bag\n@attribute class {0,1}\n\n@data\n"
    inner = ["\\n".join(map(joined, bag)) for bag in bags]
    path.write_text(head + "".join(f"'b,\\'{n}',{quote}{inner[n]}{quote},{y}{end}\n" for n, y in enumerate(labels)))


def c45(path, bags, labels):
    names = "| comment\n0, 1.\nbag: b1,\n b2.\ninst: 1.5, 2.\n" + "".join(
        f"f{k}: continuous scale=0.1.\n" for k in range(4)
    )
    path.with_suffix(".names").write_text(names)
    path.write_text("".join(f"b{n}, i, {joined(row)}, {y}.\n" for row, n, y in zip(*flat(bags, labels), strict=True)))


def mill(path, bags, labels):
    rows = zip(*flat(bags, labels), strict=True)
    lines = (joined(["i", n, y, *(f"{k + 1}:{v}" for k, v in enumerate(row) if v)]) for row, n, y in rows)
    path.write_bytes("\r\n".join(lines).encode())


def uci_mi(path, bags, labels):
    rows = zip(*flat(bags, labels), strict=True)
    path.write_text("% about\n% it\n" + "".join(f"{n} {y} none {y} {joined(row, ' ')}\n" for row, n, y in rows))


def andrews(path, bags, labels):
    x, owner, y = flat(bags, labels)
    sparse = scipy.sparse.csc_array
    scipy.io.savemat(path, {"features": sparse(x), "labels": sparse([2.0 * y - 1]), "bag_ids": owner.astype(np.uint8)})


def hdf5(path, bags, labels):
    with h5py.File(path, "w", userblock_size=512) as file:
        references = [file.create_dataset(f"#refs#/{n}", data=bag.T).ref for n, bag in enumerate(bags)]
        file.create_dataset("bags", data=[references], dtype=h5py.ref_dtype).attrs["MATLAB_class"] = np.bytes_("cell")
        sparse, group = scipy.sparse.csc_array([labels * 1.0]), file.create_group("labels")
        group["data"], group["ir"], group["jc"], group.attrs["MATLAB_sparse"] = (
            sparse.data,
            sparse.indices,
            sparse.indptr,
            1,
        )
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def with_label_column(path, bags, labels):
    wider = [np.column_stack([bag, np.full(len(bag), y)]) for bag, y in zip(bags, labels, strict=True)]
    scipy.io.savemat(path, {"anything": cells(wider, labels)})


WRITERS = {
    "a.arff": arff,
    "c45.data": c45,
    "mill.data": mill,
    "uci.txt": uci_mi,
    "andrews.mat": andrews,
    "hdf5.mat": hdf5,
    "label_column.mat": with_label_column,
    "two_cells.mat": lambda path, bags, y: scipy.io.savemat(path, {"bags": cells(bags).T, "labels": y}),
    "struct.mat": lambda path, bags, y: scipy.io.savemat(path, {"s": {"bags": cells(bags), "labels": y}}),
    "rows.npz": lambda path, bags, y: np.savez(path, **dict(zip(("X", "bag_ids", "y"), flat(bags, y), strict=True))),
    "by_bag.npz": lambda path, bags, y: np.savez(path, x=np.vstack(bags), bag=flat(bags, y)[1], labels=y),
    "sizes.npz": lambda path, bags, y: np.savez(path, x=np.vstack(bags), sizes=list(map(len, bags)), labels=y),
    "arrays.npz": lambda path, bags, y: np.savez(path, *bags, labels=y),
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_is_written_is_read(tmp_path, name):
    for seed in range(4):
        bags, labels = random_bags(seed)
        WRITERS[name](tmp_path / name, bags, labels)
        data = milgpu.read(tmp_path / name, dtype="float64")
        assert [bag.tolist() for bag in data.bags] == [bag.tolist() for bag in bags]
        assert (data.labels > 0).tolist() == (labels > 0).tolist()
        assert data.instance_labels is None


def test_new_bags_of_one_class_may_have_a_label_column(tmp_path):
    bags, labels = random_bags(0)
    wider = [np.column_stack([bag, (np.arange(len(bag)) == 0) * y]) for bag, y in zip(bags, labels, strict=True)]
    np.savez(tmp_path / "train.npz", *wider, labels=labels)
    positive = [wider[index] for index in np.flatnonzero(labels)]
    np.savez(tmp_path / "new.npz", *positive, labels=np.ones(len(positive)))
    train = milgpu.read(tmp_path / "train.npz")
    assert train.instance_labels.sum() == labels.sum()
    new = milgpu.read(tmp_path / "new.npz", like=train.bags.schema)
    assert new.bags.x.tolist() == train.bags[labels == 1].x.tolist()
    assert new.labels.tolist() == [1] * len(positive)
    assert new.instance_labels is None


@pytest.mark.parametrize("name", ["a.arff", "c45.data", "mill.data", "uci.txt", "rows.npz"])
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path, name):
    rng, path, messages = np.random.default_rng(0), tmp_path / name, []
    WRITERS[name](path, *random_bags(0))
    sound = path.read_bytes()
    for _ in range(60):
        place, junk = rng.integers(len(sound)), bytes(rng.choice(list(b"\n,'\"{}:%@? 9x\\"), rng.integers(3)).tolist())
        path.write_bytes(sound[:place] + junk + sound[place + rng.choice([0, 1, 9, len(sound)]) :])
        try:
            milgpu.read(path)
        except InputError as error:
            messages.append(str(error))
    assert len(messages) > 10
    assert all(name in message and "\n" not in message for message in messages)


@pytest.mark.parametrize("name", ["andrews.mat", "rows.npz"])
def test_a_truncated_binary_file_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name, *random_bags(0))
    for length in (5, 130, 400):
        path.write_bytes(path.read_bytes().ljust(400)[:length])
        with pytest.raises(InputError, match=name):
            milgpu.read(path)


def test_row_labels_that_differ_in_a_bag_are_instance_labels(tmp_path):
    (tmp_path / "a.data").write_text("i,a,0,1:1\ni,b,0,2:1\ni,a,1,1:2\n")
    data = milgpu.read(tmp_path / "a.data")
    assert (data.labels.tolist(), data.instance_labels.tolist()) == ([1, 0], [0, 1, 0])


def test_bag_labels_follow_counted_ids_and_are_otherwise_not_guessed(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.eye(4), bag_ids=[2, 1, 2, 1], labels=[0, 1])
    assert milgpu.read(path).labels.tolist() == [1, 0]
    np.savez(path, x=np.eye(4), bag_ids=list("baba"), labels=[0, 1])
    with pytest.raises(InputError, match="give one for each row"):
        milgpu.read(path)


def test_pickles_are_never_opened(tmp_path):
    np.savez(tmp_path / "a.npz", bags=cells(random_bags(0)[0]))
    (tmp_path / "a.pkl").write_bytes(b"x")
    for name in ("a.npz", "a.pkl"):
        with pytest.raises(InputError, match="run code"):
            milgpu.read(tmp_path / name)


def test_an_unknown_mat_layout_says_how_to_export(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"p": np.eye(3) / 2, "q": np.eye(2)})
    with pytest.raises(InputError, match=r"variables \('p', 'q'\); export plain arrays from MATLAB"):
        milgpu.read(tmp_path / "a.mat")


def test_huge_declarations_are_refused_before_allocation(tmp_path):
    (tmp_path / "a.data").write_text("i,a,0,99999999999:1\n")
    with pytest.raises(InputError, match="from 1 to 1,000,000"):
        milgpu.read(tmp_path / "a.data")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**4)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    scipy.io.savemat(tmp_path / "a.mat", {"features": scipy.sparse.csc_array((2 * 10**9, 10**4))})
    for name in ("a.npz", "a.mat"):
        with pytest.raises(InputError, match="more than half of this machine's memory"):
            milgpu.read(tmp_path / name)


ARFF = (
    "@relation r\n@attribute id string\n@attribute rows relational\n@attribute a real\n@attribute b real\n@end rows\n"
)
ARFF += "@attribute class {0,1}\n@data\n'x 1',\"1,2\\n3,4\",1\ny,'5,6',0\n"


@pytest.mark.parametrize("separator", [",", "\t", " ", " , ", "   "])
def test_arff_with_any_separator(tmp_path, separator):
    head, _, rows = ARFF.partition("@data")
    (tmp_path / "a.arff").write_text(f"{head}@data{rows.replace(',', separator)}")
    data = milgpu.read(tmp_path / "a.arff")
    assert (data.bag_ids.tolist(), data.labels.tolist()) == (["x 1", "y"], [1, 0])
    assert data.bags.x.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_two_arff_rows_with_one_id_are_one_bag_only_if_asked(tmp_path):
    (tmp_path / "a.arff").write_text(ARFF + "y,'7,8',0\n")
    with pytest.raises(InputError, match=r"rows 10 and 11 both have the id 'y'.*bag=id"):
        milgpu.read(tmp_path / "a.arff")
    assert milgpu.read(tmp_path / "a.arff", bag="id").bags.sizes.tolist() == [2, 2]


def test_the_variable_that_is_named_wins_over_those_of_another_set(tmp_path):
    (train, y_train), (test, y_test) = random_bags(0), random_bags(1)
    x, owner, _ = flat(test, y_test)
    theirs = {"bags": cells(train), "labels": y_train}
    layouts = [
        (theirs | {"test_bags": cells(test), "test_labels": y_test}, {"features": "test_bags"}),
        (theirs | {"X_test": x, "bag_test": owner, "y_test": y_test}, {"features": "X_test"}),
        (theirs | {"p": x, "q": owner, "r": y_test, "sizes": [2] * 12}, {"features": "p", "bag": "q", "label": "r"}),
        ({"train": theirs, "test": {"bags": cells(test), "labels": y_test}}, {"features": "test"}),
    ]
    for variables, options in layouts:
        scipy.io.savemat(tmp_path / "a.mat", variables)
        data = milgpu.read(tmp_path / "a.mat", dtype="float64", **options)
        assert (data.bags.x.tolist(), data.labels.tolist()) == (x.tolist(), y_test.tolist())
    with pytest.raises(InputError, match="the structs 'train', 'test'; name one with features="):
        milgpu.read(tmp_path / "a.mat")


def test_coordinates_and_ids_follow_their_rows(tmp_path):
    np.savez(
        tmp_path / "a.npz", x=np.eye(3), bag_ids=[1, 2, 1], coords=np.arange(6).reshape(3, 2), instance_ids=[7, 8, 9]
    )
    data = milgpu.read(tmp_path / "a.npz")
    assert (data.coords.tolist(), data.instance_ids.tolist()) == ([[0, 1], [4, 5], [2, 3]], [7, 9, 8])
