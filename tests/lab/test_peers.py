"""lab/bench.py --peers, and lab/peer.py."""

import airbench
import pytest
import torch

from lab import bench
from speedy_cifar.command import exit_status
from speedy_cifar.data.sets import Data
from speedy_cifar.lab import peers, race, timing
from speedy_cifar.runs.records import read_results
from tests.helpers import one_line, python

SMALL = "--peers --device cpu --precision fp32 --recipes fast --set width=8".split()
PEERS = ["airbench94", "airbench95"]


@pytest.fixture
def few(tiny, patch):
    data = Data(*(t[:4] for t in tiny[:4]), tiny.classes, "few")
    patch("load_data", lambda *_, **__: data)
    return data


@pytest.mark.slow
def test_every_system_is_timed_and_its_ratios_are_printed_and_stored(
    few, tmp_path, monkeypatch, capsys
):
    def known_times(runs, rounds, real=timing.time_runs):
        assert all(seconds > 0 for (seconds,) in real(runs, 1).values())
        return {name: [2.0, 1.0, 2.0] if name == "fast" else [3.0, 4.0, 5.0] for name in runs}

    monkeypatch.setattr(timing, "time_runs", known_times)
    (tmp_path / "peers.jsonl").write_text('{"format": 1, "an": "earlier line"}\n')
    bench.bench([*SMALL, "--out", str(tmp_path)])
    said = " ".join(capsys.readouterr().out.split())
    _, line = read_results(tmp_path / "peers.jsonl")
    assert list(line["step_seconds"]) == ["fast", *PEERS] and line["changes"] == {"width": 8}
    assert line["device"].startswith(torch.cpu.get_capabilities()["cpu_name"])
    assert line["device"] in said
    for name in PEERS:
        assert f"{name} {line['steps'][name]} 4.00 2.50x (1.50 to 4.00)" in said


def test_without_airbench_it_says_what_to_install(few, monkeypatch, capsys):
    monkeypatch.setattr(race.importlib.util, "find_spec", lambda name: None)
    assert not race._peers(timing.on_device(few, "cpu"), "fp32")
    assert "pip install airbench" in capsys.readouterr().err


@pytest.mark.parametrize("name, steps", [("94", 475), ("95", 720)])
def test_airbench_has_its_own_net_and_schedule(few, name, steps):
    images = torch.zeros(1, 3, 32, 32).expand(50_000, -1, -1, -1)
    data = timing.on_device(few, "cpu")._replace(train_images=images)
    run = peers.airbench_training(name, data, "fp32")
    assert type(run.net.rest[1]) is getattr(airbench, f"lib_airbench{name}").ConvGroup
    assert (run.steps, run.h["stem_bias_steps"]) == (steps, 3 * 48)


PEER = """import torch
for run in range(200):
    of_airbench, of_hlb = torch.load("cifar10/test.pt"), torch.load("data.pt")["eval"]
    print(len(of_airbench["images"]), of_hlb["images"].device)
"""


@pytest.mark.slow
def test_a_peers_own_script_runs_with_our_data(like_cifar, tmp_path, simulator):
    (script := tmp_path / "theirs.py").write_text(PEER)
    done = python(
        "lab/simulate.py", "clock", "lab/peer.py", script, "--data", like_cifar, "--runs", 2
    )
    assert done.stdout == "60 cuda:0\n" * 2, done.stderr


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--peers --rounds 0", "does not go with"),
        ("--peers --against main.py", "does not go with"),
        ("--out somewhere", "needs --peers"),
        ("--peers --data {data} --image-size 16 --out {folder}", "32x32"),
    ],
)
def test_what_cannot_be_raced_is_refused(words, cause, tiny_file, tmp_path, capsys):
    words = words.format(data=tiny_file, folder=tmp_path).split()
    assert exit_status(lambda: bench.bench(words)) == 2
    one_line(capsys, cause)
