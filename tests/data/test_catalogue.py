import hashlib
import http.server
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.io
from sklearn.datasets import load_digits

import milgpu
from milgpu import InputError
from milgpu.data import make_bags
from milgpu.data.public import catalogue, download

CONTENT = b"hello\n"
CHECKSUMS = {
    "sha256": "sha256:" + hashlib.sha256(CONTENT).hexdigest(),
    "git": "git:ce013625030ba8dba906f756967f9e9ca394464a",  # git hash-object of it
}


@pytest.fixture
def requests_seen(tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            is_busy = self.path == "/busy" and len(seen) < 3
            self.send_response(404 if self.path == "/absent" else 503 if is_busy else 200)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write({"/corrupt": CONTENT.upper(), "/short": CONTENT[:2]}.get(self.path, CONTENT))

        def log_message(self, *_):
            pass

    seen, server = [], http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    mirror = f"http://127.0.0.1:{server.server_port}"
    for name, value in {"MILGPU_DATA": tmp_path, "MILGPU_OFFLINE": 0, "MILGPU_MIRROR": mirror, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    yield seen
    server.shutdown()
    server.server_close()


def offer(monkeypatch, address, kind="sha256"):
    monkeypatch.setattr(download, "sources", lambda: {"set/file": (address, CHECKSUMS[kind])})


@pytest.mark.parametrize("kind", CHECKSUMS)
def test_a_file_is_downloaded_once(requests_seen, monkeypatch, kind):
    offer(monkeypatch, "good", kind)
    assert [download.local_file("set/file").read_bytes() for _ in range(2)] == [CONTENT] * 2
    assert requests_seen == ["/good"]


@pytest.mark.parametrize(("address", "cause"), [("absent", "HTTP 404"), ("corrupt", "checksum"), ("short", "download")])
def test_a_bad_download_leaves_nothing(requests_seen, monkeypatch, tmp_path, address, cause):
    offer(monkeypatch, address)
    with pytest.raises(InputError, match=f"{cause}.*/{address} yourself, and save it as .*set.file"):
        download.local_file("set/file")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(requests_seen) == (1 if address == "absent" else 3)


def test_a_download_is_tried_again(requests_seen, monkeypatch):
    offer(monkeypatch, "busy")
    assert (download.local_file("set/file").read_bytes(), requests_seen) == (CONTENT, ["/busy"] * 3)


def test_offline_asks_nobody_and_a_wrong_file_is_not_replaced(requests_seen, monkeypatch, tmp_path):
    offer(monkeypatch, "good")
    monkeypatch.setenv("MILGPU_OFFLINE", "1")
    with pytest.raises(InputError, match="MILGPU_OFFLINE"):
        download.local_file("set/file")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/file").write_text("mine")
    with pytest.raises(InputError, match="not the expected file"):
        download.local_file("set/file")
    assert (requests_seen, (tmp_path / "set/file").read_text()) == ([], "mine")


def test_addresses_are_url_encoded():
    assert download.sources()["musk/musk2_cells.mat"][0].endswith("/Data/Benchmark/musk2%2B.mat")


def test_sival_in_its_documented_layout(tmp_path, monkeypatch):
    images = ["fluor1_Apple_001", "sunny_WD40Can_002", "fluor1_Banana_003", "fluor1_Apple_001", "sunny_WD40Can_002"]
    variables = {
        "X": np.arange(150.0).reshape(5, 30),
        "y": [[0], [24], [3], [2], [0]],
        "class_names": np.array(catalogue.SIVAL_CLASSES),
        "instance_ids": np.array([[image.ljust(20), str(n).ljust(20)] for n, image in enumerate(images)]),
    }
    scipy.io.savemat(tmp_path / "sival.mat", variables)
    monkeypatch.setattr(catalogue, "local_file", lambda name: tmp_path / "sival.mat")
    data = milgpu.fetch("sival", positive="Apple", negative=24)
    assert (data.bag_ids.tolist(), data.labels.tolist()) == (images[:2], [1, 0])
    assert (data.bags.x[:, 0].tolist(), data.instance_labels.tolist()) == ([0, 90, 30, 120], [0, 1, 0, 0])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("musk3", {}, "the catalogue has digits, gaussian, musk1"),
        ("fox", {"size": 2}, "no option 'size'"),
        ("birds", {"species": 14}, "from 1 to 13"),
        ("uci_mi", {"size": 10}, "1/2, 1/3, 2/3; got 1/10"),
        ("sival_bags", {"positive": 5}, "name two classes"),
    ],
)
def test_bad_names(name, options, message):
    with pytest.raises(InputError, match=message):
        milgpu.fetch(name, **options)


def test_digit_bags():
    data, table = milgpu.fetch("digits"), load_digits()
    rows = data.bags.source_rows
    assert len(set(rows)) == len(rows) == 1780
    np.testing.assert_array_equal(data.bags.x, table.data[rows])
    np.testing.assert_array_equal(data.instance_labels, table.target[rows] == 9)
    np.testing.assert_array_equal(data.instance_labels.reshape(-1, 10).sum(1), 2 * data.labels)
    assert data.labels.sum() == 89
    assert data.instance_labels.reshape(-1, 10).any(0).all()  # position gives nothing away


def test_bags_from_any_labelled_table():
    frame, y = pd.DataFrame({"n": range(40), "c": list("uv") * 20}), np.repeat(["sick", "well"], [7, 33])
    data = make_bags(frame, y, 2, 3, positive="sick")
    assert (len(data), data.feature_names) == (6, ["n", "c=u", "c=v"])
    np.testing.assert_array_equal(data.instance_labels, data.bags.x[:, 0] < 7)
    with pytest.raises(InputError, match="up to 6; 8 cannot"):
        make_bags(frame, y, 2, 3, positive="sick", n_bags=8)
    with pytest.raises(InputError, match=r"2\.0 cannot be made"):
        make_bags(frame, y, 2, 3, positive="sick", n_bags=2.0)
    names = np.array(["number", "is_u", "is_v"])
    assert make_bags(frame, y, 2, 3, positive="sick", feature_names=names).feature_names == names.tolist()
