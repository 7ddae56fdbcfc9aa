"""main.py itself: alone, beside the package, and in a notebook."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from speedy_cifar.recipes.settings import flag
from tests.helpers import FLAGS, ROOT, SCRIPT, SOURCE, one_line, python, same_weights

SMALL_FLAGS = "--width 8 --batch-size 30 --epochs 2".split()


@pytest.fixture
def command(like_cifar, monkeypatch):
    """`python main.py`, in this process. It returns the exit status."""

    def command(*words, alone=False):
        argv = ["main.py", "--data", like_cifar, *SMALL_FLAGS, *words]
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [*map(str, argv)])
            patch.setattr(SCRIPT, "DEVICE", torch.device("cpu"))
            if alone:
                patch.setattr(SCRIPT, "workbench", None)
            try:
                return SCRIPT.main() or 0
            except SystemExit as done:
                return done.code

    return command


def test_it_is_short_and_has_a_reason_and_a_use_for_each_key():
    assert len(SOURCE.splitlines()) <= 480 and "fmt:" not in SOURCE
    assert re.findall(r'(?m)^    "(\w+)": .*,  # \S', SOURCE) == list(SCRIPT.hyp)
    assert set(re.findall(r'\bh\["(\w+)"\]', SOURCE)) == SCRIPT.hyp.keys()


def test_every_key_is_a_flag(command, capsys):
    assert command("--help", alone=True) == 0
    text = capsys.readouterr().out
    assert all(flag(key) in text for key in SCRIPT.hyp) and "--no-mirror" in text


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--epochs 0", "epochs must be above 0"),
        ("--epochs nan", "epochs"),
        ("--epochs two", "--epochs"),
        ("--momentum 2", "momentum"),
        ("--activation step", "gelu"),
        ("--tta 6", "tta"),
        ("--runs 0", "--runs"),
        ("--widht 8", "--widht"),
        ("--recipe fast", "pip install"),
        ("--data demo", "pip install"),
    ],
)
def test_alone_bad_input_is_one_line(command, capsys, words, cause):
    assert command(*words.split(), alone=True) == 2
    assert one_line(capsys, cause).count("\n") == 1


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 5000)])
def test_a_missing_or_cut_file_is_named(command, like_cifar, capsys, alone, damage):
    damage(like_cifar / "data_batch_3.bin")
    assert command(alone=alone) == 2
    assert one_line(capsys, "data_batch_3.bin").count("\n") == 1


def test_speedrun_refuses_a_mistyped_key(tiny):
    with pytest.raises(ValueError, match="no key 'epoch'"):
        SCRIPT.speedrun(tiny, epoch=1)


@pytest.mark.parametrize("cut", [None, 3073 * 9999])
@pytest.mark.cifar
def test_it_reads_the_real_set_and_sees_a_cut_between_two_images(cifar, tmp_path, cut):
    for file in Path(os.environ["CIFAR10_DIR"]).glob("*.bin"):
        (tmp_path / file.name).write_bytes(file.read_bytes()[: cut if "_4" in file.name else None])
    if cut:
        with pytest.raises(ValueError, match="data_batch_4.bin is missing or cut short"):
            SCRIPT.load_cifar10(tmp_path)
    else:
        assert all(map(torch.equal, (t.cpu() for t in SCRIPT.load_cifar10(tmp_path)[:4]), cifar))


def test_a_seed_trains_the_same_net_alone_in_a_clone_and_with_out(command, tmp_path, monkeypatch):
    nets, real = [], SCRIPT.Run.make_net
    monkeypatch.setattr(SCRIPT.Run, "make_net", lambda run: nets.append(real(run)) or nets[-1])
    assert command("--seed", 3, alone=True) == command("--seed", 3) == 0
    assert command("--seed", 3, "--out", tmp_path, "--device", "cpu") == command("--seed", 4) == 0
    alone, in_a_clone, with_out, other_seed = nets
    same_weights(alone, in_a_clone)
    same_weights(alone, with_out)
    assert not alone.head.weight.equal(other_seed.head.weight)


@pytest.mark.slow
def test_copied_alone_it_learns_and_gives_the_mean(like_cifar, tmp_path):
    (tmp_path / "main.py").write_text(SOURCE)
    (tmp_path / "speedy_cifar.py").write_text("raise ModuleNotFoundError(name=__name__)")
    words = "--data", like_cifar, *SMALL_FLAGS, "--epochs", 9, "--loss-scale", 100, "--runs", 2
    done = python("main.py", *words, cwd=tmp_path)
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert float(re.search(r"2 runs: mean ([\d.]+)%", done.stdout)[1]) > 50


NOTEBOOK = """import sys, torch
from IPython.core.interactiveshell import InteractiveShell
sys.argv, sys.modules["triton"] = ["ipykernel_launcher.py", "-f", "kernel.json"], None
for cell in {cells!r}:
    InteractiveShell.instance().run_cell(cell).raise_error()"""


@pytest.mark.slow
def test_in_a_notebook_a_paste_starts_nothing_and_later_cells_take_effect(like_cifar, tmp_path):
    go = "run = speedrun(data, width=8, batch_size=30, epochs=1)\n"
    cells = [
        "import torch; state = torch.get_rng_state()",
        SOURCE,
        "assert state.equal(torch.get_rng_state()) and not torch.cuda.is_initialized()",
        f"print('pasted'); data = load_cifar10({str(like_cifar)!r})",
        go + "first = run.net",
        """class Group(nn.Sequential):
    def __init__(self, h, inputs, outputs):
        super().__init__(nn.Conv2d(inputs, outputs, 3, 2), nn.ReLU())""",
        go + "assert type(run.net.groups[0]) is Group is not type(first.groups[0])",
        "Run.losses = lambda self, logits, targets: 0 * logits.sum(1) + 7",
        go,
        f"%run -i {ROOT / 'main.py'} --data {like_cifar} {' '.join(FLAGS)} --recipe fast",
        "print('SEEN', type(net).__name__, record['recipe'], len(data.train_labels))",
    ]
    done = python("-c", NOTEBOOK.format(cells=cells), cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.startswith("pasted\n"), done.stdout + done.stderr
    assert done.stdout.count(" 7.0000 ") == 1 and "SEEN SpeedyResNet fast 300" in done.stdout
