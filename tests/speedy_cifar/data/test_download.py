"""Finding CIFAR, and downloading it from a loopback server."""

import functools
import hashlib
import http.server
import pickle
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torchvision.datasets import CIFAR10, CIFAR100, utils

import speedy_cifar as sc
from speedy_cifar.data.formats.cifar import CLASSES
from speedy_cifar.scripts import script_of
from tests.datasets import arrays, write_cifar
from tests.helpers import SCRIPT

X, Y = arrays()
ONE_DOWNLOAD = 2  # requests: torchvision first looks for a redirection
either_loader = pytest.mark.parametrize("load", [SCRIPT.load_cifar10, sc.load_data])


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_request(self, *_):
        self.server.asked.append(self.path)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It serves small sets, whose sums torchvision is told to expect."""
    for kind, classes in ((CIFAR10, 10), (CIFAR100, 100)):
        folder = write_cifar(tmp_path / f"{classes}" / kind.base_folder, X, Y, classes, "py2")
        if kind is CIFAR10:
            (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": CLASSES}))
            monkeypatch.setitem(kind.meta, "md5", md5_of(folder / "batches.meta"))
            for split in ("train_list", "test_list"):
                sums = [(name, md5_of(folder / name)) for name, _ in getattr(kind, split)]
                monkeypatch.setattr(kind, split, sums)
        name = tmp_path / "served" / kind.filename.removesuffix(".tar.gz")
        monkeypatch.setattr(
            kind, "tgz_md5", md5_of(shutil.make_archive(name, "gztar", folder.parent))
        )
    for name in ("HOME", "KERAS_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(SCRIPT, "CACHE", tmp_path / "cache/cifar-10")
    monkeypatch.chdir(tmp_path)
    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked = []
        monkeypatch.setattr(SCRIPT, "MIRROR", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def md5_of(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


@either_loader
def test_it_downloads_once_and_then_uses_its_cache(server, load):
    for _ in range(2):
        assert (sc.load_data(load()).train_images.permute(0, 2, 3, 1).numpy() == X[:25]).all()
    assert server.asked == [f"/{CIFAR10.filename}"] * ONE_DOWNLOAD


@either_loader
@pytest.mark.parametrize("served", [None, b"<html>Log in"])
def test_a_failed_download_names_the_way_out_and_the_next_try_works(server, load, served):
    archive = Path("served", CIFAR10.filename)
    archive.rename("whole")
    if served:
        archive.write_bytes(served)
    with pytest.raises(ValueError, match="cannot download .*cifar-10.*--data"):
        load()
    Path("whole").replace(archive)
    assert len(load().train_labels) == 25


@either_loader
@pytest.mark.parametrize("place", ["cache/cifar-10", "data", "HOME/.keras/datasets"])
def test_a_copy_in_a_usual_place_is_found(server, load, place):
    write_cifar(Path(place, "cifar-10-batches-bin"), X, Y)  # the first is where c4ff676 left it
    assert len(load().train_labels) == 25 and not server.asked


def test_the_script_unpickles_only_the_official_files(server):
    folder = Path("10", CIFAR10.base_folder)
    (folder / "data_batch_2").write_bytes(b"cos\nmkdir\n(S'sprung'\ntR.")
    with pytest.raises(ValueError, match="data_batch_2 is missing or not the official"):
        SCRIPT.load_cifar10(folder)
    assert not Path("sprung").exists()


def test_cifar100_is_downloaded_or_found_unless_a_path_has_that_name(server):
    for _ in range(2):
        assert len(sc.load_data("cifar100").classes) == 100
    shutil.rmtree("cache")
    shutil.copytree("100", "data")
    assert len(sc.load_data("cifar100").classes) == 100
    assert server.asked == [f"/{CIFAR100.filename}"] * ONE_DOWNLOAD
    write_cifar(Path("cifar100"), X, Y)
    assert len(sc.load_data("cifar100").classes) == 10


def test_three_workers_that_start_at_once_each_get_the_set(server, monkeypatch):
    monkeypatch.setattr(socket, "setdefaulttimeout", lambda _: None)  # real workers are processes
    together, unpack = threading.Barrier(3, timeout=60), utils.extract_archive
    monkeypatch.setattr(utils, "extract_archive", lambda *a: (unpack(*a), together.wait()))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: len(sc.load_data().train_labels), range(3))) == [25] * 3
    assert [path.name for path in SCRIPT.CACHE.iterdir()] == [CIFAR10.base_folder]


@either_loader
def test_a_stalled_and_then_interrupted_download_does_not_hold_up_another(
    server, load, monkeypatch
):
    def stall_once(archive, *args):
        monkeypatch.setattr(utils, "extract_archive", unpack)
        Path(archive).with_name(CIFAR10.base_folder).mkdir()
        Path(archive).with_name(CIFAR10.base_folder).joinpath("data_batch_1").write_bytes(b"half")
        counts.append(len(load().train_labels))
        raise KeyboardInterrupt

    unpack, counts = utils.extract_archive, []
    monkeypatch.setattr(utils, "extract_archive", stall_once)
    with pytest.raises(KeyboardInterrupt):
        load()
    assert counts == [len(load().train_labels)] == [25]


@either_loader
@pytest.mark.parametrize("name", ["data_batch_1", "test_batch", "batches.meta"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"half")])
def test_a_cache_that_was_left_half_unpacked_is_mended(server, load, name, damage):
    SCRIPT.load_cifar10()
    damage(SCRIPT.CACHE / CIFAR10.base_folder / name)
    assert len(load().train_labels) == 25


@either_loader
def test_a_cache_with_half_an_archive_is_mended(server, load):
    SCRIPT.CACHE.mkdir(parents=True)
    (SCRIPT.CACHE / CIFAR10.filename).write_bytes(b"half")
    assert len(load().train_labels) == 25


def test_the_official_files_are_read_from_a_folder_of_any_name(server):
    folder = Path("10", CIFAR10.base_folder).rename("mine")
    assert len(SCRIPT.load_cifar10(folder).train_labels) == 25 and not server.asked


def test_a_download_cannot_be_found_until_it_is_unpacked(server, monkeypatch):
    unpack, found = utils.extract_archive, []

    def watched(*args):
        unpack(*args)
        found.append(script_of().find_cifar10())

    monkeypatch.setattr(utils, "extract_archive", watched)
    assert len(sc.load_data().train_labels) == 25
    assert found == [None]


@either_loader
def test_keras_3s_copy_is_found(server, load):
    shutil.copytree("10", "HOME/.keras/datasets/cifar-10-batches-py-target")
    assert len(load().train_labels) == 25 and not server.asked


def test_a_copy_that_only_the_package_reads_is_found_but_no_project_of_such_a_name(server):
    Path("cifar-10-a-project").mkdir()
    write_cifar(Path("KERAS_HOME/datasets/cifar-10-batches-py-target/inside"), X, Y, form=4)
    assert len(sc.load_data().train_labels) == 25 and not server.asked


@either_loader
def test_a_server_that_goes_silent_ends_the_download(server, load, monkeypatch):
    real, over = socket.setdefaulttimeout, threading.Event()
    monkeypatch.setattr(socket, "setdefaulttimeout", lambda seconds: real(seconds and 0.3))
    monkeypatch.setattr(Handler, "copyfile", lambda *_: over.wait(20))
    with pytest.raises(ValueError, match="cannot download .*timed out"):
        load()
    over.set()
    assert socket.getdefaulttimeout() is None
