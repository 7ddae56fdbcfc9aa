import json
import shutil
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

import speedy_cifar as sc
from lab import bench
from lab.shared import cost, timing
from lab.shared.stepper import Sizes, Stepper, phases_of
from speedy_cifar.command import exit_status
from speedy_cifar.scripts import script_for
from speedy_cifar.speed.calls import Call
from tests.helpers import ROOT, SMALL, Watch, alone, one_line, steps_of, written


def test_the_meter_on_sums_done_by_hand():
    a, b = torch.empty(100, 200, device="meta"), torch.empty(200, 50, device="meta")
    with cost.Meter() as meter:
        (a @ b).T.relu()
    assert (meter.totals["operations"], meter.totals["flops"]) == (2, 2 * 100 * 200 * 50)
    assert meter.totals["bytes"] == 4 * 35_000 + 4 * 10_000
    assert (meter.peak, meter.live) == (4 * 40_000, 4 * 30_000)


def pretend_run(phases, take):
    """Its loading takes no time."""
    cpu = torch.device("cpu")
    return SimpleNamespace(
        device=cpu, phases=dict(enumerate(phases)), take=take, load=abs, images=1
    )


def test_a_run_is_not_charged_for_the_one_timed_before_it(patch):
    steps = []  # each step's size; it takes a second, or two if it follows another size

    def run(size):
        return pretend_run([[0]], lambda _: steps.append(size))

    patch("now", lambda device: len(steps) + len(list(groupby(steps))))
    totals = timing.time_steps({"first": run(2), "its equal": run(2), "small": run(1)}, rounds=4)
    assert totals["first"] == totals["its equal"] == [1] * 4


@pytest.mark.parametrize("settle", [True, False])
def test_no_round_pays_for_a_first_step(patch, settle):
    steps = []  # each step's system and phase; it takes a second, or ten if it is the first such

    def run(name):
        return pretend_run([[0], [1, 2]], lambda step: steps.append((name, step)))

    patch("now", lambda device: len(steps) + 9 * len(set(steps)))
    totals = timing.time_steps({name: run(name) for name in "ab"}, rounds=2, settle=settle)
    assert totals == {"a": [3, 3], "b": [3, 3]}


def test_the_phases_are_the_shapes_that_a_real_run_takes(tiny, recipe):
    def note(net, inputs):
        if net.training:
            calls.append(Call.of(net.modules(), net.parameters(), inputs[0]))

    script, data, h = alone(tiny, recipe, epochs=4.5)
    net, calls = script.make_net(data, h), []
    net.register_forward_pre_hook(note)
    list(steps_of(script, data, h, net))
    phases = phases_of(script, h, Sizes(128, 40, (3, 32, 32), 10))
    assert phases == {call: [n for n, c in enumerate(calls) if c == call] for call in calls}
    assert len(phases) >= 3


def test_the_benchmark_runs_and_leaves_a_trace(tiny_file, tmp_path, capsys, monkeypatch, trained):
    def known_times(runs, rounds, real=timing.time_steps):
        assert all(seconds > 0 for (seconds,) in real(runs, rounds).values())
        return dict(zip(runs, ([8.0], [2.0]), strict=True))

    monkeypatch.setattr(timing, "time_steps", known_times)
    small = "--device cpu --rounds 1 --runs 1 --recipes speedy --set width=8 batch_size=32 epochs=1"
    bench.bench(["--data", tiny_file, "--profile", str(tmp_path), *small.split()])
    said = " ".join(capsys.readouterr().out.split())
    assert "plain 2000.0 8.00 1.00x" in said and "tuned 500.0 2.00 4.00x" in said
    (run,) = trained
    seconds = run["train_seconds"] + run["eval_seconds"]
    assert said.endswith(f"speedy {seconds:.3f} {run['accuracy']:.2%}")
    events = json.loads((tmp_path / "speedy-tuned.json").read_text())["traceEvents"]
    assert any(event["name"] == "aten::convolution_backward" for event in events)


def test_meta_casts_as_autocast_does(tiny, recipe):
    def products(run):
        with Watch() as watch:
            run.take(0)
        heavy = [(name, ts) for name, ts in watch.inputs() if "convolution" in name or "mm" in name]
        return [(name, [(t.shape, t.dtype) for t in ts]) for name, ts in heavy]

    script, h = script_for(recipe)[1], sc.settings(recipe, **SMALL, graphs=False, fused=False)
    with cost.meta_run(script, h, cost.Meter(), Sizes(128, 40, (3, 32, 32), 10)) as run:
        counted = products(run)
    real = Stepper(script, timing.on_device(tiny, "cpu"), h, "fp16")
    assert len(counted) > 15 and counted == products(real)


def test_against_another_version(tiny_file, tmp_path, capsys, recipe):
    more = """class Group(Group):
    def forward(self, x):
        return super().forward(x).clone()"""
    other = written(tmp_path / "other.py", more=more, recipe=recipe)
    small = "--device cpu --rounds 1 --set width=8 batch_size=32 epochs=1".split()
    bench.bench(["--data", tiny_file, "--against", str(other), *small, "fused=off"])
    lines = capsys.readouterr().out.splitlines()
    theirs, ours = (int(line.split()[4]) for line in lines[2:4])
    assert theirs == ours + 3 and lines[-2].split()[:2] == [recipe, "other.py"]
    assert exit_status(lambda: bench.bench(["--against", "nowhere.py"])) == 2
    one_line(capsys, "nowhere.py")


@pytest.mark.slow
def test_the_hosts_time_is_that_of_each_checkouts_own_code(tmp_path, capsys):
    shutil.copytree(ROOT / "speedy_cifar", tmp_path / "speedy_cifar")
    shutil.copy(ROOT / "main.py", tmp_path)
    words = ["--host", "--recipes", "fast", "--rounds", "1", "--against", str(tmp_path)]
    written(tmp_path / "fast.py", more="raise SystemExit('the other one ran')", recipe="fast")
    assert exit_status(lambda: bench.bench(words)) == 2
    one_line(capsys, "the other one ran")
    bench.bench(words[:-2])
    recipe, _, milliseconds, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert recipe == "fast" and float(milliseconds) > 0
