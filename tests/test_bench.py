import json

import pytest
import torch

from lab import bench, cost


def test_the_meter_on_sums_done_by_hand():
    a, b = torch.empty(100, 200, device="meta"), torch.empty(200, 50, device="meta")
    with cost.Meter() as meter:
        (a @ b).T.relu()
    assert (meter.operations, meter.flops) == (2, 2 * 100 * 200 * 50)
    assert meter.bytes == {"mm": 4 * 35_000, "relu": 4 * 10_000}
    assert (meter.peak, meter.live) == (4 * 40_000, 4 * 30_000)
    assert meter.seconds == pytest.approx(4 * 45_000 / cost.A100_BYTES)


def test_the_benchmark_runs_and_leaves_a_trace(tiny_file, tmp_path, capsys):
    small = "--device cpu --rounds 1 --runs 1 --recipes speedy --set width=8 batch_size=32 epochs=1"
    bench.bench(["--data", tiny_file, "--profile", str(tmp_path), *small.split()])
    said = capsys.readouterr().out
    assert all(words in said for words in ("bounds, not measurements", "1.00x", "whole runs"))
    events = json.loads((tmp_path / "speedy-tuned.json").read_text())["traceEvents"]
    assert any(event["name"] == "aten::convolution_backward" for event in events)
