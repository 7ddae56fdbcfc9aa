import pytest
import torch

import main
from tests.helpers import finish, started

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("compile", [False, True])
def test_every_fast_path_runs_and_learns(demo, recipe, compile):
    for seed in range(2):
        record = main.train(demo, recipe, seed=seed, device="cuda", compile=compile)[1]
        assert record["accuracy"] > 0.8 and record["compiled"] == compile and not record["notes"]


@pytest.mark.parametrize("compile", [False, True])
def test_no_step_waits(tiny, recipe, compile):
    run = started(tiny.to(torch.device("cuda:0")), recipe, torch.float16, compile, full_epochs=1)
    assert bool(run.graphs) == compile
    torch.cuda.set_sync_debug_mode("error")
    try:
        finish(run)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.totals.isfinite().all()


@pytest.mark.cifar
@pytest.mark.parametrize("compile", [False, True])
def test_a_full_run(cifar, recipe, compile):
    record = main.train(cifar, recipe, device="cuda", compile=compile)[1]
    assert record["accuracy"] > 0.936 and record["peak_memory_bytes"] <= 2 * 2**30
