import json
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

import main
from lab import bench, cost
from tests.helpers import SOURCE, Watch, edited, one_line


def test_the_meter_on_sums_done_by_hand():
    a, b = torch.empty(100, 200, device="meta"), torch.empty(200, 50, device="meta")
    with cost.Meter() as meter:
        (a @ b).T.relu()
    assert (meter.operations, meter.flops) == (2, 2 * 100 * 200 * 50)
    assert meter.bytes == {"mm": 4 * 35_000, "relu": 4 * 10_000}
    assert (meter.peak, meter.live) == (4 * 40_000, 4 * 30_000)
    assert meter.seconds == pytest.approx(4 * 45_000 / cost.A100_BYTES)


def test_a_run_is_not_charged_for_the_one_timed_before_it(monkeypatch):
    steps = []  # each step's size; it takes a second, or two if it follows another size

    def run(size):
        def epoch():
            steps.append(size)
            yield

        schedule = SimpleNamespace(steps=1, phase=lambda step: size)
        device = torch.device("cpu")
        return SimpleNamespace(schedule=schedule, phases={size: 1}, device=device, epoch=epoch)

    monkeypatch.setattr(main, "now", lambda device: len(steps) + len(list(groupby(steps))))
    totals = bench.time_steps({"first": run(2), "its equal": run(2), "small": run(1)}, rounds=4)
    assert totals["first"] == totals["its equal"] == [1] * 4


def test_the_benchmark_runs_and_leaves_a_trace(tiny_file, tmp_path, capsys, monkeypatch, trained):
    def known_times(runs, rounds, real=bench.time_steps):
        assert all(seconds > 0 for (seconds,) in real(runs, rounds).values())
        return dict(zip(runs, ([8.0], [4.0], [2.0]), strict=True))

    monkeypatch.setattr(bench, "time_steps", known_times)
    small = "--device cpu --rounds 1 --runs 1 --recipes speedy --set width=8 batch_size=32 epochs=1"
    bench.bench(["--data", tiny_file, "--profile", str(tmp_path), *small.split()])
    said = " ".join(capsys.readouterr().out.split())
    assert "plain-channels-last 1000.0 4.00 2.00x" in said and "tuned 500.0 2.00 4.00x" in said
    (run,) = trained
    seconds = run["train_seconds"] + run["eval_seconds"]
    assert said.endswith(f"speedy {seconds:.3f} {run['accuracy']:.2%}")
    assert "bounds, not measurements" in said
    events = json.loads((tmp_path / "speedy-tuned.json").read_text())["traceEvents"]
    assert any(event["name"] == "aten::convolution_backward" for event in events)


def test_meta_casts_as_autocast_does(tiny, recipe):
    h, seen = main.settings(recipe, width=8, batch_size=32), []
    real = main.Run(main.SpeedyResNet(h), tiny, h, torch.bfloat16)
    for run in (cost.meta_run(h, torch.bfloat16), real):
        _, images, targets = next(run.noise())
        with Watch() as watch:
            run.learn(images, targets)
        heavy = [(name, ts) for name, ts in watch.inputs() if "convolution" in name or "mm" in name]
        seen.append([(name, [(t.shape, t.dtype) for t in ts]) for name, ts in heavy])
    assert len(seen[0]) > 15 and seen[0] == seen[1]


def test_against_another_version(tiny_file, tmp_path, capsys):
    more = ("        return x + y if self.residual else y", "        return (x + y).clone()")
    (other := tmp_path / "other.py").write_text(edited(SOURCE, more))
    small = "--device cpu --rounds 1 --recipes speedy --set width=8 batch_size=32 epochs=1".split()
    bench.bench(["--data", tiny_file, "--against", str(other), *small, "fused=off"])
    lines = capsys.readouterr().out.splitlines()
    theirs, ours = (int(line.split()[-2]) for line in lines[2:4])
    assert theirs == ours + 3 and "ms a step, other.py" in lines[-2]
    assert main.exit_status(lambda: bench.bench(["--against", "nowhere.py"])) == 2
    one_line(capsys, "--against nowhere.py")


def test_against_a_version_that_lacks_a_recipe(tmp_path, capsys):
    (older := tmp_path / "older.py").write_text(SOURCE + 'del RECIPES["95"]\n')
    words = ["--against", str(older), "--rounds", "0", "--set", "width=8", "epochs=1"]
    bench.bench(words)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert {row.split()[0] for row in rows} == {"speedy", "fast"}
    assert main.exit_status(lambda: bench.bench([*words, "--recipes", "95"])) == 2
    one_line(capsys, "older.py")
