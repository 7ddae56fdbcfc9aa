import json
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.hyperparameters import flag
from speedy_cifar.lab import COMMANDS, tables
from speedy_cifar.runs.records import (
    CIFAR10_HASH,
    append_result,
    read_results,
    target,
)
from speedy_cifar.runs.summaries import _student_quantile, p_value
from tests.helpers import FLAGS, ROOT, SCRIPT, every_recipe, one_line, train


@pytest.fixture
def command(tiny_file):
    return lambda *more: main(["--data", tiny_file, *FLAGS, *map(str, more)])


def seeds(folder):
    return [record["seed"] for record in read_results(folder / "results.jsonl")]


@pytest.mark.parametrize(
    "words",
    ["--epochs 0", "--epochs nan", "--epochs inf", "--epochs two", "--batch-size -1", "--width 1.5",
     "--tta 3", "--momentum 2", "--mirror maybe", "--activation step", "--recipe slow", "--runs 0",
     "--seed -1", "--device abacus", "--device meta", "--precision fp8", "--epoch 1", "--resume",
     "--predict a.png", "--data nowhere", "--image-size 3", "--validation 1", "--eval-every -1",
     f"--out {__file__}", f"--save {ROOT}"],
)  # fmt: skip
def test_a_bad_option_is_one_line(command, capsys, words):
    assert command(*words.split(" ", 1)) == 2
    one_line(capsys, words.split()[0])


def test_a_misspelt_key_gets_a_suggestion():
    with pytest.raises(sc.BadInput, match="did you mean 'epochs'"):
        sc.train("demo", epoch=3)


def test_a_number_for_a_recipe_is_shown_the_quotes_that_it_lacks():
    with pytest.raises(sc.BadInput, match="'95' or '96', not 95$"):
        sc.train("demo", 95)


def test_help_gives_every_key_with_its_reason(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert (
        all(flag(key) in text for key in sc.settings())
        and f"count ({SCRIPT.hyp['epochs']:g})" in text
    )


def test_a_diverged_run_is_no_result(command, capsys, tmp_path):
    assert command("--lr", 1e9, "--loss-scale", 1e9, "--weight-decay", 1e9, "--out", tmp_path) == 1
    one_line(capsys, "--lr")
    assert seeds(tmp_path) == []


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_running_out_of_memory_names_the_batch_size(command, capsys, monkeypatch, device):
    def greedy(*_):
        if device == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(SCRIPT, "logits_of", greedy)
    assert command() == 1
    one_line(capsys, "--batch-size")


def test_a_step_that_cannot_fit_is_not_started(command, capsys, patch):
    patch("ram", lambda: 1e7)  # enough for the images
    assert command("--batch-size", 128) == 1
    one_line(capsys, "--batch-size")


@every_recipe
def test_a_seed_is_the_same_alone_or_in_a_series(command, capsys, tmp_path, recipe):
    assert command("--recipe", recipe, "--runs", 3, "--seed", 4, "--out", tmp_path) == 0
    assert "3 runs: mean" in (said := capsys.readouterr().out) and "passed" not in said
    assert command("--recipe", recipe, "--seed", 5, "--out", tmp_path) == 0
    losses = [record["test_loss"] for record in read_results(tmp_path / "results.jsonl")]
    assert seeds(tmp_path) == [4, 5, 6, 5] and losses[1] == losses[3] != losses[0]


@pytest.mark.parametrize("n", [2, 5, 200, 100_000])
def test_the_summary_agrees_with_scipy(n):
    scores = np.random.default_rng(0).normal(0.94, 0.0013, n)
    low, high = stats.t.interval(0.95, n - 1, scores.mean(), stats.sem(scores))
    expected = f"{low:.2%} to {high:.2%}; {(scores >= 0.94).sum()} of {n} passed"
    assert expected in sc.summary(scores.tolist(), 0.94)
    assert _student_quantile(n - 1) == pytest.approx(stats.t.ppf(0.975, n - 1))
    for aim in (0.93999, 0.9401):
        expected = stats.ttest_1samp(scores, aim, alternative="greater").pvalue
        assert p_value(scores.tolist(), aim) == pytest.approx(expected, rel=1e-6)


def test_passes_are_counted_against_the_recipes_own_target_and_only_on_cifar10():
    def last_words(recipe, data_hash=CIFAR10_HASH):
        aim = target({"recipe": recipe, "data_hash": data_hash})
        return sc.summary([0.9399, 0.94, 0.9499, 0.95], aim).rpartition("; ")[2]

    assert [last_words("fast"), last_words("95")] == ["3 of 4 passed 94%", "1 of 4 passed 95%"]
    assert "passed" not in last_words("fast", CIFAR10_HASH[:16] + "of a validation set")


def test_runs_that_tie_get_no_interval():
    assert sc.summary([0.5] * 3) == "3 runs: mean 50.00%, all alike, so no interval"
    assert tables.accuracy({"accuracies": [0.5] * 3, "diverged": 0}) == "50.00% (all runs tie)"


def test_all_conflicting_flags_are_named_at_once(capsys):
    assert main("--load a.pt --epochs 3 --save b.pt --predict c.png --out d --lr 1".split()) == 2
    one_line(capsys, "--epochs", "--lr", "--save", "--predict does not go with --out")


def test_a_key_that_has_no_effect_is_refused(command, capsys):
    assert command("--muon-lr", 0.1) == 2
    one_line(capsys, "muon_lr is a setting of fast.py", "--recipe fast")
    assert command("--muon-lr", 0.1, "--recipe", "fast", "--no-muon") == 2
    one_line(capsys, "muon_lr has no effect")
    assert command("--muon-lr", 0.1, "--recipe", "fast") == 0


@pytest.mark.slow
def test_a_copy_is_interrupted_and_resumed(command, tiny_file, tmp_path):
    shutil.copy(ROOT / "main.py", tmp_path)
    words = [sys.executable, "main.py", "--data", tiny_file, *FLAGS, "--runs", "999", "--out", "."]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": tmp_path}
    hear = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(words, **pipes, **hear) as child:
        log = b""
        while b"seed 2" not in log and (line := child.stdout.readline()):
            log += line
        child.send_signal(signal.SIGINT)
        log += child.stdout.read()
    assert child.returncode == 130 and b"\r" not in log and b"Traceback" not in log
    assert b"with seed 0" in log and len(kept := seeds(tmp_path)) >= 2
    with (tmp_path / "results.jsonl").open("a") as file:
        file.write('{"format": 1, "seed": 2, "accur')
    assert command("--runs", len(kept) + 2, "--out", tmp_path, "--resume") == 0
    assert seeds(tmp_path) == list(range(len(kept) + 2))


def test_resuming_counts_only_the_same_settings_and_data(command, tmp_path):
    for change in ([], [], ["--no-mirror"], ["--image-size", 16], ["--precision", "bf16"]):
        assert command("--out", tmp_path, "--resume", *change) == 0
    assert seeds(tmp_path) == [0] * 4


def test_processes_append_to_one_file(tmp_path):
    records = [{"format": 1, "seed": seed, "long": "x" * 50_000} for seed in range(100)]
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(append_result, [tmp_path / "results.jsonl"] * 100, records))
    lines = (tmp_path / "results.jsonl").read_text().splitlines()
    assert sorted(json.loads(line)["seed"] for line in lines) == list(range(100))


def test_a_terminal_gets_a_bar_with_the_time_left(command, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    command()
    assert re.search(r"Epoch 1: .*/4 \[.*<", capsys.readouterr().err)


@every_recipe
def test_a_checkpoint_repeats_the_run_and_labels_files(tiny, tmp_path, capsys, recipe):
    net, record = train(tiny, recipe)
    sc.save_checkpoint(path := tmp_path / "net.pt", net, record)
    assert torch.load(path, weights_only=True)["format"] == 4
    to_all = {"tta_share": 1.0} if "tta_share" in record["hyp"] else {}
    every_view = train(tiny, recipe, **to_all)[1]["logits"]
    assert sc.predict(*sc.load_checkpoint(path), tiny.test_images, "cpu").equal(every_view)
    files = [str(tmp_path / f"{i}.png") for i in range(40)]
    for file, image in zip(files, tiny.test_images, strict=True):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(file)
    assert main(["--load", str(path), "--predict", *files]) == 0
    labels = [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()]
    assert labels == [tiny.classes[i] for i in every_view.argmax(1)]
    np.savez(tmp_path / "pets", x=tiny.test_images.numpy(), y=np.resize(["cat", "dog"], 40))
    assert main(["--load", str(path), "--data", str(tmp_path / "pets.npz")]) == 2
    one_line(capsys, "other classes")


def test_a_saved_run_scores_the_same_again(command, tiny_file, tmp_path, capsys):
    command("--save", tmp_path / "net.pt", "--runs", 2, "--image-size", 20, "--out", tmp_path)
    accuracy = read_results(tmp_path / "results.jsonl")[1]["accuracy"]
    capsys.readouterr()
    assert main(["--load", str(tmp_path / "net-seed1.pt"), "--data", tiny_file]) == 0
    assert f"Accuracy {accuracy:.2%} on 40" in capsys.readouterr().out


def test_a_failed_save_keeps_the_old_file(tiny, tmp_path, capsys):
    (path := tmp_path / "net.pt").write_bytes(b"old")
    net, record = train(tiny)
    with pytest.raises((AttributeError, TypeError), match="pickle|local"):
        sc.save_checkpoint(path, net, record | {"unsavable": (x for x in [])})
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
    assert main(["--load", str(path)]) == 2
    one_line(capsys, path)


def test_predict_takes_an_archive_and_prints_names_as_they_are(tiny, tmp_path, capsys):
    sc.save_checkpoint(net := str(tmp_path / "net.pt"), train(tiny))
    names = ["9.41\u202fAM.png", "a\xa0b.png", "👩\u200d🔬.png"]
    (tmp_path / "new").mkdir()
    for name in (*names, "z\x1b[2J\u202e.png"):
        Image.new("RGB", (9, 9)).save(tmp_path / "new" / name)
    for path in (tmp_path / "new", shutil.make_archive(tmp_path / "new", "zip", tmp_path / "new")):
        assert main(["--load", net, "--predict", str(path)]) == 0
        printed = {line.split("\t")[0] for line in capsys.readouterr().out.splitlines()}
        assert printed == {f"{path}/{name}" for name in (*names, r"z\x1b[2J\u202e.png")}


@pytest.mark.parametrize("flag", ["--predict", "--load", "--data"])
def test_a_sound_file_of_another_kind_is_not_called_damaged(tiny, tmp_path, capsys, flag):
    sc.save_checkpoint(net := str(tmp_path / "net.pt"), train(tiny))
    (other := tmp_path / "notes.md").write_text("A plan.\n")
    assert main([*["--load", net] * (flag == "--predict"), flag, str(other)]) == 2
    assert not re.search("damaged|good copy", one_line(capsys, "notes.md"))


def test_help_opens_with_the_labs_commands(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    opening = capsys.readouterr().out.partition("options:")[0]
    assert all(f"speedy-cifar {name} " in opening for name in COMMANDS) and "examples:" in opening


def test_a_script_is_copied_but_never_over_a_file(tmp_path, capsys):
    words = ["--recipe", "fast", "--copy", str(mine := tmp_path / "mine.py")]
    assert main(words) == 0 and mine.read_bytes() == (ROOT / "fast.py").read_bytes()
    mine.write_text("my edits")
    assert main(words) == 2 and mine.read_text() == "my edits"
    one_line(capsys, "choose another name")
