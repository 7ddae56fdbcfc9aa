"""No file of the user's is destroyed, and no finished run is lost."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import speedy_cifar as sc
from lab import report
from speedy_cifar.command import exit_status, main
from speedy_cifar.runs.records import append_result, read_results
from tests.helpers import FLAGS, ROOT, one_line, same_weights, stock, train

LEARNS = "--recipe fast --batch-size 16 --epochs 8"


@pytest.fixture
def command(tiny_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_file, "set.npz")
    return lambda words: main(["--data", "set.npz", *FLAGS, *words.split()])


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "target",
    [
        "set.npz",
        "soft.pt",
        "hard.pt",
        "weights.pt",
        "out/../out/results.jsonl",
        "dangling.pt",
        "out/study.db",
        "out",
        "net.pt --runs 3",
        "x" * 300,
        "x" * 252 + " --runs 2",
        os.devnull,
    ],
    ids=lambda target: target[-24:],
)
def test_save_replaces_nothing_but_a_checkpoint(command, tmp_path, capsys, patch, target):
    os.symlink("set.npz", "soft.pt")
    os.link("set.npz", "hard.pt")
    os.symlink("out/results.jsonl", "dangling.pt")
    torch.save(nn.Linear(1, 1).state_dict(), "weights.pt")
    Path("net-seed1.pt").write_text("notes")
    before = files(tmp_path)
    patch("load_data", lambda *_: pytest.fail("it went on to train"))
    assert command(f"--out out --save {target}") == 2
    one_line(capsys, "--save")
    assert files(tmp_path) == before


def test_save_replaces_a_checkpoint_or_an_empty_file_under_the_longest_name(command):
    Path(name := "x" * 255).touch()
    assert command(f"--save {name}") == command(f"--save {name} --seed 1 {LEARNS}") == 0
    assert sc.load_checkpoint(name)[1]["seed"] == 1


def full_disk(monkeypatch):
    real = Path.write_bytes

    def write_bytes(path, content):
        real(path, content[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_bytes)


def test_a_failed_save_keeps_the_result_and_the_old_checkpoint(command, capsys, monkeypatch):
    assert command("--save net.pt") == 0
    full_disk(monkeypatch)
    assert command(f"--save net.pt --out . --seed 1 {LEARNS}") == 1
    one_line(capsys, "net.pt", "No space left")
    assert [record["seed"] for record in read_results(Path("results.jsonl"))] == [1]
    assert sc.load_checkpoint("net.pt")[1]["seed"] == 0 and not list(Path().glob(".*part"))


def test_a_result_that_cannot_be_written_is_printed_and_the_net_saved(command, capsys, patch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch("append_result", refuse)
    assert command("--save net.pt --out .") == 1
    Path("results.jsonl").write_text(capsys.readouterr().out.splitlines()[-1])
    assert read_results(Path("results.jsonl")) == [sc.load_checkpoint("net.pt")[1]]


def test_a_failed_write_keeps_the_old_report(tmp_path, monkeypatch, capsys):
    report.report([str(tmp_path)])
    before = files(tmp_path)
    full_disk(monkeypatch)
    assert exit_status(lambda: report.report([str(tmp_path)])) == 1
    one_line(capsys, "report.html")
    assert files(tmp_path) == before


@pytest.mark.slow
def test_a_closed_output_does_not_stop_a_run_that_is_kept(tiny_file, tmp_path):
    words = [sys.executable, ROOT / "main.py", "--data", tiny_file, *FLAGS, "--runs", "2"]
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*words, "--out", tmp_path], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0 and len(read_results(tmp_path / "results.jsonl")) == 2


def test_resuming_says_which_checkpoints_it_does_not_write(command, capsys):
    assert command("--out .") == command("--out . --resume --runs 2 --save net.pt") == 0
    assert "resumed seeds 0;" in capsys.readouterr().err and Path("net-seed1.pt").exists()
    assert command("--out . --resume --runs 2 --save net.pt") == 0
    assert "resumed seeds 0;" in capsys.readouterr().err


def test_a_record_with_numpy_values_is_stored(tiny, tmp_path):
    net, record = train(tiny)
    mine = {"score": np.float32(0.5), "by class": {np.int64(1): np.arange(2)}, "at": Path("a")}
    sc.save_checkpoint(tmp_path / "net.pt", net, record | {"mine": mine})
    expected = {"score": 0.5, "by class": {1: [0, 1]}, "at": "a"}
    assert sc.load_checkpoint(tmp_path / "net.pt")[1]["mine"] == expected
    append_result(tmp_path / "results.jsonl", record | {"accuracy": np.float32(0.5)})
    assert read_results(tmp_path / "results.jsonl")[0]["accuracy"] == 0.5
    with pytest.raises(sc.BadInput, match="would not load"):
        sc.save_checkpoint(tmp_path / "net.pt", net, record | {"mine": nn.ReLU()})
    sc.load_checkpoint(tmp_path / "net.pt")


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_a_wrapped_nets_checkpoint_loads_with_the_wrapper_or_without(tiny, tmp_path, wrap):
    net, record = train(tiny)
    sc.save_checkpoint(path := tmp_path / "net.pt", wrap(net), record)
    for make_model in (None, lambda *sizes: wrap(stock()(*sizes))):
        loaded, _ = sc.load_checkpoint(path, make_model)
        torch.testing.assert_close(*(list(n.state_dict().values()) for n in (loaded, net)))


def test_a_custom_models_checkpoint_asks_for_make_model(tiny, tmp_path, capsys):
    def linear(channels, classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(3072, classes))

    sc.save_checkpoint(path := tmp_path / "net.pt", *train(tiny, make_model=linear))
    assert main(["--load", str(path)]) == 2
    assert "mend" not in one_line(capsys, "make_model")
    sc.load_checkpoint(path, linear)
    alike = stock(change=lambda net: setattr(net.groups[0], "activation", nn.ReLU()))
    sc.save_checkpoint(path, *train(tiny, make_model=alike))
    with pytest.raises(sc.BadInput, match="give the make_model"):
        sc.load_checkpoint(path)


@pytest.mark.parametrize("lr, status", [(1e-9, 0), (15000, 1)])
def test_a_failed_run_replaces_no_checkpoint(command, lr, status):
    assert command(f"--save net.pt {LEARNS}") == 0
    before = Path("net.pt").read_bytes()
    failing = f"--no-dirac --epochs 6 --lr {lr} --bias-lr {lr}"
    assert command(f"--save net.pt --out . {failing}") == status
    assert Path("net.pt").read_bytes() == before
    assert Path("unproven-1.pt").exists() == Path("results.jsonl").exists() == (status == 0)


def test_a_checkpoint_with_a_flipped_bit_is_refused_or_is_unharmed(tiny, tmp_path):
    net, record = train(tiny)
    sc.save_checkpoint(path := tmp_path / "net.pt", net, record)
    whole, refused = path.read_bytes(), 0
    for place in np.random.default_rng(0).integers(len(whole), size=40):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            same_weights(sc.load_checkpoint(path)[0], net)  # the bit was in the archive's padding
        except sc.BadInput:
            refused += 1
    assert refused > 35
