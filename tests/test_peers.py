"""lab/bench.py --peers."""

import airbench
import pytest
import torch

import speedy_cifar as sc
from lab import bench, gpu
from lab.shared import cost, peers, race, timing
from speedy_cifar.command import exit_status
from speedy_cifar.data.sets import Data
from speedy_cifar.runs.records import read_results
from speedy_cifar.scripts import script_for
from tests.helpers import one_line

SMALL = "--peers --device cpu --precision fp32 --recipes fast --set width=8".split()
PEERS = ["Fulcrum, the record", "airbench94_muon", "airbench94", "airbench95"]


@pytest.fixture
def few(tiny, patch):
    data = Data(*(t[:4] for t in tiny[:4]), tiny.classes, "few")
    patch("load_data", lambda *_, **__: data)
    return data


@pytest.mark.slow
def test_every_system_is_timed_and_its_ratios_are_printed_and_stored(
    few, tmp_path, monkeypatch, capsys
):
    def known_times(runs, rounds, settle, real=timing.time_steps):
        assert all(seconds > 0 for (seconds,) in real(runs, 1, settle).values())
        return {name: [2.0, 1.0, 2.0] if name == "fast" else [3.0, 4.0, 5.0] for name in runs}

    monkeypatch.setattr(timing, "time_steps", known_times)
    (tmp_path / "peers.jsonl").write_text('{"format": 1, "an": "earlier line"}\n')
    bench.bench([*SMALL, "--out", str(tmp_path)])
    said = " ".join(capsys.readouterr().out.split())
    _, line = read_results(tmp_path / "peers.jsonl")
    assert list(line["step_seconds"]) == ["fast", *PEERS] and line["changes"] == {"width": 8}
    assert line["device"].startswith(torch.cpu.get_capabilities()["cpu_name"])
    assert line["device"] in said
    for name in PEERS:
        assert f"{name} {line['steps'][name]} 4.00 2.50x (1.50 to 4.00)" in said


def test_without_airbench_the_others_are_still_timed(few, monkeypatch, capsys):
    monkeypatch.setattr(race.importlib.util, "find_spec", lambda name: None)
    assert list(race._peers(timing.on_device(few, "cpu"), "fp32")) == PEERS[:2]
    assert "pip install airbench" in capsys.readouterr().err


@pytest.mark.parametrize("name, steps", [("94", 475), ("95", 720)])
def test_airbench_has_its_own_net_and_schedule(few, name, steps):
    images = torch.zeros(1, 3, 32, 32).expand(50_000, -1, -1, -1)
    data = timing.on_device(few, "cpu")._replace(train_images=images)
    run = peers.airbench_stepper(
        name, data._replace(train_labels=torch.zeros(50_000).long()), "fp32"
    )
    assert type(run.net.rest[1]) is getattr(airbench, f"lib_airbench{name}").ConvGroup
    assert [len(phase) for phase in run.phases.values()] == [3 * 48, steps - 3 * 48]
    for step, learns in ((143, True), (144, False)):
        batch = run.batches[step]
        run.asked.append(
            batch._replace(ids=batch.ids[:2], images=batch.images[:2], targets=batch.targets[:2])
        )
        next(run._steps)
        assert (run.net.whiten.bias.grad is not None) == learns


@pytest.mark.parametrize(
    "name, steps, pflop", [("Fulcrum, the record", 284, 0.22), ("airbench94_muon", 200, 0.29)]
)
@pytest.mark.stock
def test_the_others_do_their_published_work(name, steps, pflop):
    counted = cost.count(script_for("fast")[1], sc.settings("fast", **peers.IN_OUR_SETTINGS[name]))
    assert counted["steps"] == steps
    assert counted["flops"] / 1e15 == pytest.approx(pflop, abs=0.015)


def test_the_gpu_command_races_every_recipe(few, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu._Job, "data", lambda job: few)
    monkeypatch.setattr(timing, "time_steps", lambda runs, *_, **__: dict.fromkeys(runs, [1.0]))
    args = gpu._parse(["--device", "cpu", "--set", "width=8", "--out", str(tmp_path)])
    (part,) = (part for part in gpu._parts(args.recipes, 1) if part.name == "peers")
    part.work(gpu._Job(part.name, args, tmp_path, 0))
    (line,) = read_results(tmp_path / "figures.jsonl")
    assert line["part"] == "peers" and list(line["steps"]) == ["fast", "speedy", "95", *PEERS]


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
