"""Saving a net, and loading it again."""

import errno
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.data.sets import Data
from speedy_cifar.runs import checkpoints
from speedy_cifar.runs.records import read_results
from tests.helpers import (
    FLAGS,
    ROOT,
    SCRIPT,
    command_on,
    damaged,
    files,
    full_disk,
    one_line,
    same_weights,
    small,
    stock,
    train,
    written,
)

LEARNS = "--recipe fast --batch-size 16 --epochs 8"


@pytest.fixture
def in_folder(tiny_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_file, "set.npz")
    return lambda words: main(["--data", "set.npz", *FLAGS, *words.split()])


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
def test_save_replaces_nothing_but_a_checkpoint(in_folder, tmp_path, capsys, patch, target):
    os.symlink("set.npz", "soft.pt")
    os.link("set.npz", "hard.pt")
    os.symlink("out/results.jsonl", "dangling.pt")
    torch.save(nn.Linear(1, 1).state_dict(), "weights.pt")
    Path("net-seed1.pt").write_text("notes")
    before = files(tmp_path)
    patch("load_data", lambda *_: pytest.fail("it went on to train"))
    assert in_folder(f"--out out --save {target}") == 2
    one_line(capsys, "--save")
    assert files(tmp_path) == before


def test_save_replaces_a_checkpoint_or_an_empty_file_under_the_longest_name(in_folder):
    Path(name := "x" * 255).touch()
    assert in_folder(f"--save {name}") == in_folder(f"--save {name} --seed 1 {LEARNS}") == 0
    assert sc.load_checkpoint(name)[1]["seed"] == 1


def test_a_failed_save_keeps_the_result_and_the_old_checkpoint(in_folder, capsys, monkeypatch):
    assert in_folder("--save net.pt") == 0
    full_disk(monkeypatch)
    assert in_folder(f"--save net.pt --out . --seed 1 {LEARNS}") == 1
    one_line(capsys, "net.pt", "No space left")
    assert [record["seed"] for record in read_results(Path("results.jsonl"))] == [1]
    assert sc.load_checkpoint("net.pt")[1]["seed"] == 0 and not list(Path().glob(".*part"))


def test_a_result_that_cannot_be_written_is_printed_and_the_net_saved(in_folder, capsys, patch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch("append_result", refuse)
    assert in_folder("--save net.pt --out .") == 1
    Path("results.jsonl").write_text(capsys.readouterr().out.splitlines()[-1])
    assert read_results(Path("results.jsonl")) == [sc.load_checkpoint("net.pt")[1]]


@pytest.mark.slow
def test_a_closed_output_does_not_stop_a_run_that_is_kept(tiny_file, tmp_path):
    words = [sys.executable, ROOT / "main.py", "--data", tiny_file, *FLAGS, "--runs", "2"]
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*words, "--out", tmp_path], stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0 and len(read_results(tmp_path / "results.jsonl")) == 2


def test_resuming_says_which_checkpoints_it_does_not_write(in_folder, capsys):
    assert in_folder("--out .") == in_folder("--out . --resume --runs 2 --save net.pt") == 0
    assert "resumed seeds 0;" in capsys.readouterr().err and Path("net-seed1.pt").exists()
    assert in_folder("--out . --resume --runs 2 --save net.pt") == 0
    assert "resumed seeds 0;" in capsys.readouterr().err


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
def test_a_failed_run_replaces_no_checkpoint(in_folder, lr, status):
    assert in_folder(f"--save net.pt {LEARNS}") == 0
    before = Path("net.pt").read_bytes()
    failing = f"--no-dirac --epochs 6 --lr {lr} --bias-lr {lr}"
    assert in_folder(f"--save net.pt --out . {failing}") == status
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


def test_an_edited_scripts_checkpoint_is_refused_by_the_stock_one(tiny, tmp_path, hacked, capsys):
    sc.save_checkpoint(path := tmp_path / "net.pt", *train(tiny, script=hacked))
    sc.load_checkpoint(path, script=hacked)
    assert not capsys.readouterr().err
    with pytest.raises(sc.BadInput, match="use the script that saved it"):
        sc.load_checkpoint(path, script=SCRIPT)
    sc.save_checkpoint(path, *train(tiny, script=written(hacked, more="hyp['lr'] /= 2")))
    sc.load_checkpoint(path, script=SCRIPT)  # that edit left the net as it was


def test_a_net_trained_with_validation_is_scored_on_both(tiny_file, tmp_path, capsys, recipe):
    path = tmp_path / "net.pt"
    assert command_on(tiny_file, "--recipe", recipe, "--validation", 0.5, "--save", path) == 0
    capsys.readouterr()
    assert main(["--load", str(path), "--data", tiny_file]) == 0
    validation, test = re.findall("Accuracy .*", capsys.readouterr().out)
    record = sc.load_checkpoint(path)[1]
    assert f"{record['accuracy']:.2%} on {record['test_examples']} validation" in validation
    assert "on 40 test images" in test


def test_no_damaged_checkpoint_gives_a_traceback(tiny, tmp_path, monkeypatch, patch):
    net, record = train(tiny, width=2, tta=1)
    whole = {"format": 1, "weights": net.state_dict(), "record": record}
    few = Data(*(tensor[:4] for tensor in tiny[:4]), tiny.classes, "few")
    patch("load_data", lambda *_: few)
    torch.save(whole, path := tmp_path / "net.pt")
    statuses = set()
    for saved in (*damaged(whole), *(whole | {"record": r} for r in damaged(record)), [1]):
        monkeypatch.setattr(torch, "load", lambda *_, saved=saved, **__: saved)
        statuses.add(main(["--load", str(path)]))
    assert statuses == {0, 2}


def test_a_seed_is_done_only_once_its_net_is_saved(tiny_file, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    words = ["--data", tiny_file, *FLAGS, "--out", str(tmp_path), "--resume"]
    words += ["--save", str(tmp_path / "net.pt")]
    with monkeypatch.context() as inside:
        inside.setattr(checkpoints, "write_whole", interrupt)
        assert main(words) == 130
    assert not read_results(tmp_path / "results.jsonl")
    assert main(words) == 0 and (tmp_path / "net.pt").exists()


def test_a_checkpoint_without_a_probe_says_so_when_it_is_saved(tiny, tmp_path, capsys):
    net, record = train(tiny, make_model=small(), lr=0.01)
    net.register_forward_pre_hook(lambda *_: 1 / 0)
    sc.save_checkpoint(tmp_path / "net.pt", net, record)
    assert "has no probe (division by zero)" in capsys.readouterr().err
    same_weights(sc.load_checkpoint(tmp_path / "net.pt", small())[0], net)
