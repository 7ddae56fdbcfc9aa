"""A script that is pasted into a notebook, and the habits of its users."""

from types import ModuleType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import speedy_cifar as sc
from speedy_cifar.presets import SCRIPTS
from tests.datasets import write_folders
from tests.helpers import ROOT, same_weights, source_of, train

QUICK = {"width": 8, "batch_size": 50, "epochs": 2, "precision": "fp32"}


@pytest.fixture
def notebook(recipe, like_cifar):
    """To set an attribute is to define it again in a later cell."""
    cells = ModuleType("__main__")
    exec(source_of(recipe), vars(cells))
    cells.DEVICE = torch.device("cpu")
    cells.data = cells.load_cifar10(like_cifar)
    cells.run = lambda **changes: cells.speedrun(cells.data, **QUICK | changes)
    return cells


def test_one_optimizer_needs_no_list(notebook):
    made = lambda net, h: torch.optim.Adam(net.parameters())  # noqa: E731
    notebook.make_optimizers = made
    alone = notebook.run().net
    train(sc.load_data(notebook.data), script=vars(notebook))
    notebook.make_optimizers = lambda net, h: [made(net, h)]
    same_weights(alone, notebook.run().net)


@pytest.mark.parametrize("holders", [1, 2])
def test_a_parameter_outside_the_net_gets_each_steps_true_gradient(notebook, holders):
    heat, true, given = nn.Parameter(torch.tensor(1.0)), [], []

    def losses(logits, targets):
        found = F.cross_entropy(logits / heat, targets, reduction="none")
        true.extend(torch.autograd.grad(found.mean(), heat, retain_graph=True))
        return found

    own = [torch.optim.SGD([heat], lr=0.01) for _ in range(holders)]
    own[0].register_step_pre_hook(lambda *_: given.append(heat.grad.clone()))
    plain = notebook.make_optimizers
    notebook.make_optimizers = lambda net, h: plain(net, h) + own
    notebook.make_criterion = lambda h: losses
    notebook.run()
    torch.testing.assert_close(torch.stack(given), torch.stack(true))


@pytest.mark.parametrize("context", [lambda: torch.autocast("cpu"), torch.no_grad])
def test_a_callers_autocast_or_no_grad_changes_nothing(notebook, tiny, recipe, context):
    outside = notebook.run().net, train(tiny, recipe)[0]
    with context():
        inside = notebook.run().net, train(tiny, recipe)[0]
    for pair in zip(outside, inside, strict=True):
        same_weights(*pair)


def test_scoring_leaves_a_frozen_batchnorm_frozen(notebook):
    net = notebook.make_net(notebook.data, h := notebook.hyp | QUICK)
    net.groups[0].norm1.eval()
    notebook.predict(net, notebook.data.test_images, h)
    assert [layer for layer in net.modules() if not layer.training] == [net.groups[0].norm1]


def test_a_weight_that_is_frozen_after_its_optimizer_is_made_stays_as_it_is(notebook):
    plain, kept = notebook.make_optimizers, []

    def make_optimizers(net, h):
        optimizers = plain(net, h)
        kept.append(net.groups[0].conv1.weight.requires_grad_(False).clone())
        return optimizers

    notebook.make_optimizers = make_optimizers
    torch.testing.assert_close(notebook.run().net.groups[0].conv1.weight, kept[0])


def test_a_smaller_batch_lowers_the_rates_unless_they_are_given_or_it_is_in_hyp(notebook, recipe):
    usual = dict(notebook.hyp)
    quarter = {"batch_size": usual["batch_size"] // 4}
    for h in (notebook.run(**quarter).h, sc.settings(recipe, **quarter)):
        assert (h["lr"], h["bias_lr"]) == (usual["lr"] / 2, usual["bias_lr"] / 2)
    h = notebook.run(**quarter, lr=0.3).h
    assert (h["lr"], h["bias_lr"]) == (0.3, usual["bias_lr"] / 2)
    assert notebook.run(batch_size=4096).h["lr"] == usual["lr"]
    notebook.hyp["batch_size"] = 50
    assert notebook.run().h["lr"] == usual["lr"]


def test_a_run_is_saved_with_its_scale_and_its_images(notebook, like_cifar, tmp_path):
    run = notebook.run(tta_share=1.0)
    sc.save_checkpoint(tmp_path / "net.pt", run)
    data = sc.load_data(like_cifar)
    for script in (None, ROOT / SCRIPTS[notebook.RECIPE]):  # as here, and as in another process
        net, record = sc.load_checkpoint(tmp_path / "net.pt", script=script)
        same_weights(net, run.net)
        logits = sc.predict(net, record, data.test_images)
        torch.testing.assert_close(logits, run.logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(sc.BadInput, match="trains on every image"):
        sc.train((*data[:2], *data[:2]), start_from=tmp_path / "net.pt")


def test_what_would_not_load_is_not_written(notebook, tmp_path):
    run, path = notebook.run(), tmp_path / "net.pt"
    unscaled = run._replace(data=run.data._replace(scale=None))
    for given in ((run.net,), (run.net, run.h), (run.net, run), (unscaled,)):
        with pytest.raises(sc.BadInput):
            sc.save_checkpoint(path, *given)
    notebook.make_net = lambda data, h: nn.Linear(2, 2)
    with pytest.raises(sc.BadInput, match="another net"):
        sc.save_checkpoint(path, run)
    assert not path.exists()


def test_the_packages_data_is_told_what_to_call(notebook, tiny):
    with pytest.raises(TypeError, match=r"speedy_cifar.train\(data, script=globals\(\)\)"):
        notebook.speedrun(tiny)


def test_train_takes_an_image_size_and_predict_takes_files_and_pictures(tiny, tmp_path):
    pixels = tiny.train_images.permute(0, 2, 3, 1).numpy()
    folder = write_folders(tmp_path / "set", pixels, np.arange(128) % 2)
    assert train(tiny, image_size=12)[1]["image_shape"] == [3, 12, 12]
    net, record = train(folder, image_size=16)
    path = folder / "0/0.png"
    wanted = sc.predict(net, record, sc.read_picture(path, (3, 16, 16)))
    for image in (path, str(path), Image.open(path)):
        assert torch.equal(sc.predict(net, record, image), wanted)
    torch.testing.assert_close(sc.predict(net, record, [path, Image.open(path)])[1], wanted)
    with pytest.raises(sc.BadInput, match="absent.png"):
        sc.predict(net, record, "absent.png")
