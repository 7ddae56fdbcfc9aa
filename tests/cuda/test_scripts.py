"""Whole runs of the scripts on CUDA, on a few tiny steps, against the same runs done plainly."""

import pytest
import torch

import speedy_cifar as sc
from speedy_cifar.command import main
from tests.datasets import write_cifar
from tests.helpers import SCRIPT, module_of, same_weights, train, written

pytestmark = [pytest.mark.cuda("values"), pytest.mark.usefixtures("exact")]

PLAIN = {"graphs": False, "fused": False}
GRAPHS = {"fused": False}  # the simulator is slow at kernels
NARROW = {"width": 8, "widen_second": 1.0, "widen_third": 1.0, "batch_size": 8, "tta": 1}
NARROW |= {"start_scale": 1.0, "lr": 0.1, "bias_lr": 0.1, "epochs": 1.0}
ONE_SHAPE = {"speedy": {}, "fast": {"stem_bias_steps": 0}}


@pytest.fixture
def run(tiny):
    x, y, x_test, y_test = tiny[:4]
    few = x[:16, :, :18, :19], y[:16], x_test[:4, :, :18, :19], y_test[:4]
    return lambda recipe, **changes: train(few, recipe, device="cuda", **NARROW | changes)


def assert_alike(ours, plain):
    for a, b in ((ours[0].state_dict(), plain[0].state_dict()), (ours[1], plain[1])):
        keys = ["logits", "flops"] if "logits" in a else a
        torch.testing.assert_close([a[k] for k in keys], [b[k] for k in keys], atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_run_with_kernels_and_graphs_is_the_plain_one(run, recipe):
    ours = run(recipe, **ONE_SHAPE[recipe])
    assert ours[1]["graphed"] and ours[1]["kernels"]["groups"]["used"] and not ours[1]["notes"]
    assert_alike(ours, run(recipe, **ONE_SHAPE[recipe] | PLAIN))


def test_with_graphs_a_run_of_several_shapes_is_the_plain_one(run, recipe):
    phases = {"epochs": 2.0, "start_scale": 0.9, "ema_from": 0.5, "ema_every": 1}
    phases |= {"pnorm": True} if recipe == "speedy" else {"full_epochs": 1, "stem_bias_steps": 1}
    ours = run(recipe, **phases | GRAPHS)
    assert ours[1]["graphed"] and not ours[1]["notes"]
    assert_alike(ours, run(recipe, **phases | PLAIN))


OWN = {
    "loss": {"loss": lambda logits, targets: (logits.softmax(1) - targets).square().sum(1)},
    "optimizer": {"make_optimizer": lambda net: torch.optim.Adam(net.parameters(), 1e-5)},
    "closure": {"make_optimizer": lambda net: torch.optim.LBFGS(net.head.parameters(), 0.1, 2)},
    "augment": {"augment": lambda x, y: (x + torch.randn_like(x), y)},
}


@pytest.mark.parametrize("own", OWN)
def test_ones_own_components_keep_the_graphs(run, own):
    ours = run("speedy", **OWN[own] | GRAPHS)
    assert ours[1]["graphed"]
    assert_alike(ours, run("speedy", **OWN[own] | PLAIN))


def test_a_callback_sees_each_replays_own_batch(run):
    graphed, plain = [], []
    assert run("speedy", callback=lambda run: graphed.append(run.batch), **GRAPHS)[1]["graphed"]
    run("speedy", callback=lambda run: plain.append(run.batch), **PLAIN)
    torch.testing.assert_close(graphed, plain, atol=1e-4, rtol=1e-3)


OF_MUON = {
    "fewer steps": ("range(3)", "range(2)"),
    "a scale by the shape": ("    return x\n", "    return x * x.shape[2] / 100\n"),
    "chance": ("    return x\n", "    return x * random.uniform(0.5, 1)\n"),
    "no Nesterov": ('velocities, group["momentum"])', "velocities, 1.0)"),
}


@pytest.mark.stock
@pytest.mark.parametrize("edit", OF_MUON)
def test_an_edit_of_muon_counts_and_keeps_the_nets_graphs(run, tmp_path, edit):
    script = written(tmp_path / "mine.py", OF_MUON[edit], recipe="fast")
    ways = GRAPHS | {"script": script}, PLAIN | {"script": script}, PLAIN
    (net, record), (plain, _), (unedited, _) = (run("fast", **ONE_SHAPE["fast"] | w) for w in ways)
    ours, theirs, stock = (n.groups[1].conv1.weight for n in (net, plain, unedited))
    assert record["graphed"] and (ours - theirs).norm() < (stock - theirs).norm() / 10


def test_out_changes_no_weight(demo, recipe, tmp_path, monkeypatch):
    """Without the kernels, which only make it slower here. The CPU's test has its convolutions."""
    images = demo.train_images[:24].permute(0, 2, 3, 1).numpy()
    folder = write_cifar(tmp_path / "cifar", images, demo.train_labels[:24].numpy())
    script, changes = module_of(recipe), NARROW | ONE_SHAPE[recipe]
    real = script.accelerate
    monkeypatch.setattr(script, "accelerate", lambda net, **more: real(net, fused=False, **more))
    monkeypatch.setattr(script, "warm_up", lambda *_: None)  # its search could choose other sums
    alone = script.speedrun(script.load_cifar10(folder), **changes).net
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in changes.items()]
    flags += ["--data", str(folder), "--mirror", "--save", str(tmp_path / "net.pt")]
    assert main([*flags, "--out", str(tmp_path)], script) == 0
    same_weights(sc.load_checkpoint(tmp_path / "net.pt")[0], alone.cpu())


def test_a_net_from_the_gpu_scores_the_same_on_a_cpu(run, recipe, tiny, tmp_path):
    net, record = run(recipe, **ONE_SHAPE[recipe] | GRAPHS)
    sc.save_checkpoint(tmp_path / "net.pt", net, record)
    images = tiny.test_images[:4, :, :18, :19]
    logits = sc.predict(*sc.load_checkpoint(tmp_path / "net.pt"), images, "cpu", "fp32")
    torch.testing.assert_close(logits, record["logits"], atol=1e-4, rtol=1e-3)


def test_the_resize():
    images, h = torch.randn(64, 3, 32, 32), SCRIPT.hyp | {"start_scale": 0.75}
    small = SCRIPT.shrink(images.cuda(), 0, h).cpu()
    torch.testing.assert_close(small, SCRIPT.shrink(images, 0, h), atol=1e-4, rtol=0)
