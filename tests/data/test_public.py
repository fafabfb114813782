"""The real files, against their published counts: (bags, positive bags, instances, features)."""

import numpy as np
import pytest

import milgpu
from milgpu import InputError
from milgpu.core.labels import binary_classes
from milgpu.data.public.catalogue import CONFIGURATIONS

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
MUSK1 = ["clean1.data", "musk1.arff", "musk1_sparse.data", "musk1_prtools.mat", "musk1norm_matlab.mat"]
UCI_MI_BAGS = {
    "adult": [15680, 9888, 7840, 7062, 7840, 5492, 6180, 2602, 2746],
    "diabetes": [332, 198, 248],
    "spam": [1858, 1114, 1392, 796, 928, 618, 696, 292, 308],
    "tictactoe": [416, 250, 312],
    "transfusion": [356, 226, 178],
}


def counts(data):
    return len(data), (data.labels == binary_classes(data.labels)[1]).sum(), len(data.bags.x), data.bags.n_features


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("musk1", {}, (92, 47, 476, 166)),
        ("musk2", {}, (102, 39, 6598, 166)),
        ("elephant", {}, (200, 100, 1391, 230)),
        ("fox", {}, (200, 100, 1320, 230)),
        ("tiger", {}, (200, 100, 1220, 230)),
        ("mutagenesis", {}, (188, 125, 1618, 10)),
        ("mutagenesis", {"representation": "bonds"}, (188, 125, 4081, 16)),
        ("mutagenesis", {"representation": "chains"}, (188, 125, 5424, 24)),
        ("sival_bags", {}, (120, 60, 3771, 30)),
    ],
)
def test_sets_without_instance_labels(public, name, options, expected):
    data = milgpu.fetch(name, **options)
    assert (counts(data), data.instance_labels) == (expected, None)


def test_hockey_birds_and_trains(public):
    hockey = milgpu.fetch("hockey")
    assert (counts(hockey), hockey.instance_labels.sum()) == ((100, 50, 1982, 200), 67)
    for species, bags, segments in (("BRCR", 197, 602), (12, 103, 1280)):
        birds = milgpu.fetch("birds", species=species)
        assert counts(birds) == (548, bags, 10232, 38)
        assert (np.nansum(birds.instance_labels), np.isnan(birds.instance_labels).sum()) == (segments, 5234)
    assert counts(milgpu.read(public / "eastwest/eastWest.arff")) == (20, 10, 213, 24)


@pytest.mark.slow
def test_the_27_sets(public):
    for table, features in zip(UCI_MI_BAGS, (14, 8, 57, 9, 4), strict=True):
        for (x, y), bags in zip(CONFIGURATIONS[table], UCI_MI_BAGS[table], strict=True):
            data = milgpu.fetch("uci_mi", table=table, positives=x, size=y)
            assert (counts(data), data.instance_labels.sum()) == ((bags, bags // 2, bags * y, features), bags // 2 * x)


def test_the_sival_files(public):
    rows = [5674, 5677, 5672, 5670, 5659, 5705, 7585, 5713]
    found = [milgpu.read(public / f"sival-bags/SIVAL{number}.mat") for number in range(1, 9)]
    assert [(len(data), len(data.bags.x)) for data in found] == list(zip([180] * 6 + [241, 179], rows, strict=True))


def test_the_copies_of_musk1_agree(public):
    def standard(data):
        """Bags in one order, with standardised features, since one copy has only those."""
        x = data.bags.x.double()
        z = data.bags.with_features((x - x.mean(0)) / x.std(0))
        keys = [(len(bag), float(bag.sum())) for bag in z]
        order = np.array(sorted(range(len(z)), key=keys.__getitem__))
        return np.vstack([np.sort(bag.numpy(), 0) for bag in z[order]]), data.labels[order] == max(data.labels)

    copies = [milgpu.read(public / "musk" / name) for name in MUSK1]
    copies.append(milgpu.read(public / "musk/clean1.data", names=public / "musk/musk1.names"))
    for data in copies:
        assert (counts(data), data.instance_labels) == ((92, 47, 476, 166), None)
        np.testing.assert_allclose(standard(data)[0], standard(copies[0])[0], atol=1e-3)
        np.testing.assert_array_equal(standard(data)[1], standard(copies[0])[1])


@pytest.mark.parametrize("name", ["elephant", "fox", "tiger"])
def test_the_animals_c45_files_agree_with_their_mat_files(public, name):
    text, binary = milgpu.read(public / f"corel-animals/{name}.data"), milgpu.fetch(name)
    text = text[np.argsort(text.bag_ids.astype(int))]
    x = text.bags.x[:, np.argsort(list(map(int, text.feature_names)))]
    np.testing.assert_allclose(
        [b.sum(0) for b in text.bags.with_features(x)], [b.sum(0) for b in binary.bags], atol=1e-4
    )
    np.testing.assert_array_equal(text.labels > 0, binary.labels > 0)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("musk/Musk1_classdef.mat", "export plain arrays from MATLAB"),
        ("musk/musk1.names", "C4.5 schema"),
        ("sival-amil/*", "C4.5 schema"),
        ("birds/*", "use dataset=birds"),
        ("uci/*", "use dataset=uci"),
    ],
)
def test_files_that_are_not_bags_say_what_to_do(public, pattern, message):
    paths = list(public.glob(pattern))
    assert paths
    for path in paths:
        with pytest.raises(InputError, match=message):
            milgpu.read(path)


def test_uci_bags_are_as_many_as_the_authors_and_the_parts_are_disjoint(public):
    assert [len(milgpu.fetch("uci", table=table)) for table in ("diabetes", "spam", "transfusion")] == [332, 1858, 356]
    for table, sizes in (("tictactoe", (334, 82, 27)), ("adult", (15682, 7692, 108))):
        train, test = (milgpu.fetch("uci", table=table, part=part) for part in ("train", "test"))
        assert (len(train), len(test), test.bags.n_features) == sizes
        assert train.feature_names == test.feature_names
        assert not set(train.bags.source_rows) & set(test.bags.source_rows)
