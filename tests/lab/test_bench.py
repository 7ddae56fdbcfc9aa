import json
from types import SimpleNamespace

import pytest
import torch

import speedy_cifar as sc
from lab import bench
from speedy_cifar.command import exit_status
from speedy_cifar.lab import timing
from speedy_cifar.scripts import script_for
from tests.helpers import one_line, written

SMALL = "--device cpu --rounds 1 --set width=8 batch_size=32 epochs=1".split()


def test_no_round_pays_for_a_first_run_and_the_order_alternates():
    def run(name):
        def seconds(is_short):
            order.append(name)
            return 1 if name in order[:-1] else 10

        return SimpleNamespace(device=torch.device("cpu"), seconds=seconds)

    order = []
    assert timing.time_runs({name: run(name) for name in "ab"}, 2) == {"a": [1, 1], "b": [1, 1]}
    assert "".join(order) == "abbaab"


@pytest.mark.stock
def test_a_short_run_has_the_whole_ones_mix_of_shapes(tiny, recipe, monkeypatch, patch):
    def shrink(*given):
        pixels.append((small := real(*given)).numel())
        return small

    script, pixels = script_for(recipe)[1], []
    real = script.shrink
    monkeypatch.setitem(script.names, "shrink", shrink)
    patch("now", lambda _: sum(pixels))  # a step takes a second for each of its pixels
    h = sc.settings(recipe, width=2, batch_size=8) | {"precision": "fp32"}
    run = timing.Training(script, timing.on_device(tiny, "cpu"), h)
    short, steps = run.seconds(is_short=True), len(pixels)
    assert short == pytest.approx(run.seconds(is_short=False), rel=0.03) and steps == round(
        h["epochs"]
    )


def test_the_benchmark_runs_and_leaves_a_trace(tiny_file, tmp_path, capsys, monkeypatch, trained):
    def known_times(runs, rounds, real=timing.time_runs):
        assert all(seconds > 0 for (seconds,) in real(runs, rounds).values())
        return dict(zip(runs, ([8.0], [2.0]), strict=True))

    monkeypatch.setattr(timing, "time_runs", known_times)
    words = ["--data", tiny_file, "--profile", str(tmp_path), "--runs", "1", "--recipes", "speedy"]
    bench.bench([*words, *SMALL])
    said = " ".join(capsys.readouterr().out.split())
    assert "plain 2000.0 8.00 1.00x" in said and "tuned 500.0 2.00 4.00x" in said
    (run,) = trained
    seconds = run["train_seconds"] + run["eval_seconds"]
    assert said.endswith(f"speedy {seconds:.3f} {run['accuracy']:.2%}")
    events = json.loads((tmp_path / "speedy-tuned.json").read_text())["traceEvents"]
    assert any(event["name"] == "aten::convolution_backward" for event in events)


@pytest.mark.parametrize("way, name", [(["--against"], "other.py"), ([], "tuned")])
def test_an_edited_copy_is_timed_and_profiled(tiny_file, tmp_path, capsys, recipe, way, name):
    more = "plain = shrink\nshrink = lambda *given: plain(*given).erf()"
    other = written(tmp_path / "other.py", more=more, recipe=recipe)
    bench.bench(["--data", tiny_file, "--profile", str(tmp_path), *SMALL, *way, str(other)])
    assert f"{recipe} {name}" in " ".join(capsys.readouterr().out.split())
    edited = [file.name for file in tmp_path.glob("*.json") if 'aten::erf"' in file.read_text()]
    assert edited == [f"{recipe}-{name}.json"]


def test_a_script_that_is_not_there_is_named(capsys):
    assert exit_status(lambda: bench.bench(["--against", "nowhere.py"])) == 2
    one_line(capsys, "nowhere.py")
