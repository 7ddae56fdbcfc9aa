"""Against a loopback server that misbehaves as its script says."""

import contextlib
import hashlib
import http.server
import os
import re
import shutil
import socket
import ssl
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

import main
from tests.datasets import arrays, write_cifar
from tests.helpers import one_line, python

BINARY, PYTHON = main.ARCHIVES


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        script, body = self.server.script, self.server.body
        if self.path.startswith("/zenodo"):
            script = self.server.zenodo
        act = script.pop(0) if len(script) > 1 else script[0]
        start = 0 if "no ranges" in str(act) else int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.asked.append((self.path, start))
        if isinstance(act, int):
            return self.send_error(act)
        if act.startswith("busy"):
            self.send_response(429)
            self.send_header("Retry-After", act.removeprefix("busy "))
            return self.end_headers()
        if act in ("earlier", "later", "short"):  # other bytes than were asked for
            start += {"earlier": -1000, "later": 1000, "short": 0}[act]
            part = body[start : start + 30_000 if act == "short" else None]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(body)}")
            self.send_header("Content-Length", len(part))
            self.end_headers()
            return self.wfile.write(part)
        if act == "silent":
            return time.sleep(1)
        time.sleep(10 * main.TIMEOUT * (act == "long stall"))  # as a minute is to the real one
        body = {"page": b"<html>Log in", "corrupt": body[start:][::-1], "redirect": b""}.get(
            act, body[start:]
        )
        self.send_response(302 if act == "redirect" else 206 if start else 200)
        self.send_header("Location", "/moved")
        self.send_header("Content-Type", "text/html" if act == "page" else "application/gzip")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if act in ("cut", "stall", "reset"):
            body = body[:20_000]
        body = body[:5000] if act == "no ranges, cut" else body
        with contextlib.suppress(OSError):  # the client may have left
            step = 2000 if act == "slow" else len(body) + 1
            for at in range(0, len(body), step):
                self.wfile.write(body[at : at + step])
                time.sleep(0.04 * (act == "slow"))
        if act == "reset":
            time.sleep(0.1)  # a reset drops what has not been read
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
        time.sleep(act == "stall")


@pytest.fixture
def server(tmp_path, monkeypatch):
    folder = write_cifar(tmp_path / "source/cifar-10-batches-bin", *arrays())
    archive = Path(shutil.make_archive(tmp_path / "archive", "gztar", folder.parent))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.script, server.asked = archive.read_bytes(), ["whole"], []
        checksums = dict.fromkeys(main.ARCHIVES, hashlib.md5(server.body).hexdigest())
        monkeypatch.setattr(main, "ARCHIVES", checksums)
        monkeypatch.setattr(main, "TIMEOUT", 0.4)
        monkeypatch.setenv("SPEEDY_CIFAR_MIRROR", f"http://127.0.0.1:{server.server_port}/files")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HOME", "XDG_CACHE_HOME", "KERAS_HOME"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "script, starts",
    [
        (["whole"], [0]),
        (["redirect", "whole"], [0, 0]),
        (["cut"], [0, 20_000, 40_000, 60_000, 80_000]),
        (["stall", "redirect", "whole"], [0, 20_000, 20_000]),
        (["cut", "page", 503, "whole"], [0, 20_000, 20_000, 20_000]),
        (["reset", "whole"], [0, 20_000]),
        (["cut", "no ranges"], [0, 0]),
        (["cut", "no ranges, cut", "whole"], [0, 0, 20_000]),
        (["cut", "long stall"], [0, 20_000, 20_000, 20_000]),
        (["cut", "corrupt", "whole"], [0, 20_000, 0]),
        ([404, "whole"], [0, 0]),
        (["cut", "earlier"], [0, 20_000]),
        (["cut", "later", "whole"], [0, 20_000, 20_000]),
        (["cut", "short"], [0, 20_000, 50_000, 80_000]),
    ],
)
def test_it_gets_there_and_then_uses_its_cache(server, script, starts):
    server.script = script
    for _ in range(2):
        assert main.load_data().train_labels.tolist() == arrays()[1][:25].tolist()
    assert [start for _, start in server.asked] == starts
    assert server.asked[0][0] == f"/files/{BINARY}"


@pytest.mark.parametrize("act", ["silent", "page", "corrupt", 404, 500])
def test_it_gives_up_and_names_the_ways_out(server, capsys, tmp_path, act):
    server.script = [act]
    assert main.main([]) == 2
    one_line(capsys, "--data PATH", "--data demo")
    assert not (tmp_path / "XDG_CACHE_HOME/speedy-cifar/cifar-10").exists()


@pytest.mark.parametrize("dated", [False, True])
def test_a_busy_server_gets_the_wait_that_it_asks_for(server, monkeypatch, dated):
    asked = formatdate(time.time() + 6, usegmt=True) if dated else 5
    server.script, waits = [f"busy {asked}", "whole"], []
    clock = SimpleNamespace(**vars(time) | {"sleep": waits.append})
    monkeypatch.setattr(main, "time", clock)
    assert len(main.load_data().train_labels) == 25
    assert len(waits) == 1 and 2 < waits[0] <= 6 and len(server.asked) == 2


def test_a_wait_of_an_hour_is_not_sat_out(server, capsys):
    server.script = ["busy 3600"]
    assert main.main([]) == 2 and len(server.asked) == 1
    one_line(capsys, "3,600 s")


@pytest.fixture
def sources(server, monkeypatch):
    """Zenodo and Toronto are both the loopback server, each with a script of its own."""
    monkeypatch.delenv("SPEEDY_CIFAR_MIRROR")
    monkeypatch.setattr(main, "_ZENODO", f"http://127.0.0.1:{server.server_port}/zenodo/{{}}")
    monkeypatch.setattr(main, "MIRROR", f"http://127.0.0.1:{server.server_port}/toronto/")
    return server


@pytest.mark.parametrize(
    "zenodo, toronto, asked",
    [
        (["whole"], [500], "z0"),
        (["cut"], [500], "z0 z+ z+ z+ z+"),
        ([503], ["whole"], "z0 t0"),
        (["silent"], ["whole"], "z0 t0"),
        (["corrupt"], ["whole"], "z0 t0"),
        (["cut", "page"], ["whole"], "z0 z+ t+"),
        (["cut", "silent", "whole"], [404], "z0 z+ t+ t0 z+"),
        (["cut", 404], ["corrupt", "whole"], "z0 z+ t+ t0"),
    ],
)
def test_it_moves_on_from_a_source_and_keeps_what_came(
    sources, monkeypatch, zenodo, toronto, asked
):
    monkeypatch.setattr(main, "_CRAWL", 0)
    sources.zenodo, sources.script = zenodo, toronto
    assert len(main.load_data().train_labels) == 25
    assert [path[1] + "0+"[start > 0] for path, start in sources.asked] == asked.split()


def test_a_crawl_is_left_for_the_next_source_and_shows_its_pace(sources, monkeypatch, capsys):
    monkeypatch.setattr(main, "TIMEOUT", 0.25)
    sources.zenodo, sources.script = ["slow"], ["slow"]
    assert len(main.load_data().train_labels) == 25
    (first, _), (last, start), *_ = sources.asked
    assert "zenodo" in first and last == f"/toronto/{PYTHON}" and start > 0
    assert re.search(r"\d+ kB/s, \d+ s left", capsys.readouterr().err)


def test_with_no_network_each_source_is_tried_once(sources, monkeypatch, capsys):
    def no_such_host(*args, **_):
        tries.append(args)
        raise socket.gaierror("Name or service not known")

    tries = []
    monkeypatch.setattr(socket, "getaddrinfo", no_such_host)
    assert main.main([]) == 2 and len(tries) == 2
    one_line(capsys, "not known", "--data demo")


def test_cifar100_is_downloaded_or_found_unless_a_path_has_that_name(server, tmp_path, monkeypatch):
    folder = write_cifar(tmp_path / "hundred/cifar-100-python", *arrays(classes=100), 100, "py2")
    server.body = Path(shutil.make_archive(tmp_path / "100", "gztar", folder.parent)).read_bytes()
    name = "cifar-100-python.tar.gz"
    monkeypatch.setitem(main._ARCHIVES_100, name, hashlib.md5(server.body).hexdigest())
    for _ in range(2):
        assert len(main.load_data("cifar100").classes) == 100
    assert server.asked == [(f"/files/{name}", 0)]
    shutil.rmtree(tmp_path / "XDG_CACHE_HOME")
    shutil.copytree(folder.parent, "data")
    assert "data" in main.load_data("cifar100").name and len(server.asked) == 1
    write_cifar(tmp_path / "cifar100", *arrays())
    assert len(main.load_data("cifar100").classes) == 10


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificates_are_verified(server, capsys, monkeypatch):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout key -out cert"
    subprocess.run(make.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert", "key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    monkeypatch.setenv("SPEEDY_CIFAR_MIRROR", f"https://127.0.0.1:{server.server_port}")
    assert main.main([]) == 2
    one_line(capsys, "CERTIFICATE_VERIFY_FAILED")


@pytest.mark.parametrize(
    "place", ["data", "KERAS_HOME/datasets", "KERAS_HOME/datasets/cifar-10-batches-py-target"]
)
def test_the_usual_caches_come_first(server, tmp_path, capsys, place):
    (tmp_path / PYTHON).write_bytes(server.body[:999])  # an abandoned download
    write_cifar(tmp_path / place / "cifar-10-batches-py", *arrays(), form="py2")
    assert place in main.load_data().name and not server.asked
    assert PYTHON in capsys.readouterr().err


@pytest.mark.slow
def test_several_processes_download_once(server):
    server.script = ["stall", "stall", "stall", "whole"]
    code = f"import main; main.ARCHIVES = {main.ARCHIVES}; print(len(main.load_data()[0]))"
    with ThreadPoolExecutor() as pool:
        done = list(pool.map(lambda _: python("-c", code, env=os.environ), range(3)))
    assert [child.stdout for child in done] == ["25\n"] * 3, done
    assert [start for _, start in server.asked] == [0, 20_000, 40_000, 60_000]
