"""Against a server on loopback, with made-up files in each source's layout."""

import gzip
import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
from torchvision.datasets import MNIST

from cmbrl import InputError
from cmbrl.datasets import mnist, photographs
from cmbrl.storage.files import sha256_of
from tests.support import write_images


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("CMBRL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_mnist_comes_from_the_first_whole_mirror_and_only_once(site, tmp_path, monkeypatch):
    files = {mnist.IMAGES: bytes(16) + bytes([7]) * 2 * 784, mnist.LABELS: bytes(8) + bytes([4, 9])}
    monkeypatch.setattr(
        mnist, "MD5", {name: hashlib.md5(raw).hexdigest() for name, raw in files.items()}
    )
    for mirror, end in (("cut", -9), ("whole", None)):
        (tmp_path / mirror).mkdir()
        for name, raw in files.items():
            (tmp_path / mirror / f"{name}.gz").write_bytes(gzip.compress(raw)[:end])
    packed = (tmp_path / "whole").iterdir()
    sums = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in packed]
    monkeypatch.setattr(MNIST, "resources", sums)

    monkeypatch.setattr(MNIST, "mirrors", [f"{site}/gone/", f"{site}/cut/"])
    with pytest.raises(InputError, match=r"404.*truncated.*data\.folder=DIR"):
        mnist.all_digits(None)
    assert not list(tmp_path.glob("cache/**/*.gz"))
    for mirrors in ([f"{site}/cut/", f"{site}/whole/"], [f"{site}/gone/"]):
        monkeypatch.setattr(MNIST, "mirrors", mirrors)
        images, digits = mnist.all_digits(None)
        assert (images.shape, digits.tolist()) == ((2, 28, 28), [4, 9])
    assert np.array_equal(mnist.all_digits(tmp_path / "whole")[0], images)
    with pytest.raises(InputError, match="checksum"):
        mnist.all_digits(tmp_path / "cut")


def test_pacs_is_checked_and_unpacked(site, tmp_path, monkeypatch):
    rows = [
        {"image": {"bytes": domain.encode(), "path": "a.png"}, "domain": domain, "label": label}
        for domain in photographs.PACS_DOMAINS
        for label in (0, 6)
    ]
    pd.DataFrame(rows).to_parquet(tmp_path / "pacs.parquet")
    monkeypatch.setattr(photographs, "PACS_URL", f"{site}/pacs.parquet")
    with pytest.raises(InputError, match="another checksum"):
        photographs.pacs(None)
    monkeypatch.setattr(photographs, "PACS_SHA256", sha256_of(tmp_path / "pacs.parquet"))
    data = photographs.pacs(None)
    assert (data.y.tolist(), data.test_domain) == (["dog", "person"] * 4, "sketch")


def test_both_layouts_of_vlcs_give_the_same_rows(tmp_path):
    write_images(tmp_path / "a", 2, photographs.VLCS_DOMAINS.values(), photographs.VLCS_CLASSES)
    for name in photographs.VLCS_DOMAINS:
        write_images(tmp_path / "b" / name, 1, ["train", "crossval", "test", "full"], "01234")
    first, second = (photographs.vlcs(tmp_path / name) for name in "ab")
    assert len(first.y) == 40
    assert sorted(zip(first.domain, first.y, strict=True)) == sorted(
        zip(second.domain, second.y, strict=True)
    )
