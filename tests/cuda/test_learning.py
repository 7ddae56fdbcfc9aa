"""What takes too much arithmetic for the simulator."""

import pytest

import speedy_cifar as sc
from speedy_cifar.presets import RECIPES
from tests.helpers import every_recipe

pytestmark = [pytest.mark.cuda, pytest.mark.real_gpu]


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param({key: False}, marks=pytest.mark.slow) for key in ("graphs", "fused"))],
    ids=str,
)
def test_every_fast_path_passes_its_check_and_learns(demo, recipe, options):
    for seed in range(2):
        record = sc.train(demo, recipe, seed=seed, device="cuda", **options)[1]
        assert record["accuracy"] > 0.8 and not record["notes"]
        assert bool(record["kernels"]) == record["hyp"]["fused"]
        assert record["graphed"] == record["hyp"]["graphs"]


@pytest.mark.slow
def test_a_compiled_step_is_graphed_and_learns(demo):
    one_shape = {"start_scale": 1.0, "sample_share": 1.0, "stem_bias_steps": 0}
    record = sc.train(demo, "fast", device="cuda", compile=True, **one_shape)[1]
    assert record["compiled"] and record["graphed"] and not record["notes"]
    assert record["accuracy"] > 0.8


@pytest.mark.cifar
@every_recipe
def test_a_full_run(cifar, recipe):
    record = sc.train(cifar, recipe, device="cuda")[1]
    assert record["accuracy"] > RECIPES[recipe].target - 0.005
    assert record["graphed"] and not record["notes"]
