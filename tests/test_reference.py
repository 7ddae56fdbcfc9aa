"""reference/speedy.py and reference/fast.py, against main.py."""

import copy
import itertools
import math
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import speedy_cifar as sc
from lab.fp16 import TensorCores
from reference import fast, speedy
from speedy_cifar.recipes.examples import hard_examples
from tests import pieces
from tests.datasets import arrays, write_cifar
from tests.helpers import ROOT, SCRIPT, all_close, edited, one_line, python, started
from tests.test_download import server  # noqa: F401

FILES = {"speedy": speedy, "fast": fast}
# Each is long enough for every stage of its schedule, and ends inside an epoch and between blends.
WHOLE_RUN = {"speedy": {"epochs": 12.6}, "fast": {"epochs": 11.75}}


@pytest.fixture(autouse=True)
def small_and_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # their commands set it
    for file in FILES.values():
        monkeypatch.setattr(file, "DEVICE", "cpu")
        monkeypatch.setattr(file, "HALF", False)
        monkeypatch.setattr(file, "hyp", file.hyp | {"width": 4, "batch_size": 8})


@pytest.fixture
def file(recipe):
    return FILES[recipe]


def state(net):
    """All that training changes, in the order of the layers, and apart from the whitening."""
    tensors = [t for t in net.state_dict().values() if t.shape[2:] != (2, 2)]
    return [t.squeeze().clone() for t in tensors]


def whitening(net):
    return next(t for t in net.state_dict().values() if t.shape[2:] == (2, 2))


def take_weights(twin, net):
    """Put the weights of a reference's net into main.py's."""
    ours = [t for name, t in twin.state_dict().items() if name != "stem.filters"]
    for tensor, theirs in zip(ours, state(net), strict=True):
        tensor.copy_(theirs)
    twin.stem.filters.copy_(whitening(net)[:12])
    return twin


def normalised(images):
    std, mean = torch.std_mean(images.float(), (0, 2, 3), keepdim=True, correction=0)
    return (images - mean) / std


@pytest.fixture
def in_fp64():
    """In fp32 a last bit can change which value wins a maximum, and the gap then grows."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def spy(monkeypatch, owner, name, then):
    real = getattr(owner, name)

    def watched(*args, **options):
        then(result := real(*args, **options), *args)
        return result

    monkeypatch.setattr(owner, name, watched)


def watch_speedy(monkeypatch, net, labels):
    """The steps that it takes: the state before each, and its batch."""
    steps, real = [], speedy.batches

    def batches(*args):
        for x, targets in real(*args):
            mixed = bool((targets.amax(1) < 1).any())
            steps.append({"before": state(net), "x": x, "targets": targets, "mixed": mixed})
            yield x, targets.double()

    monkeypatch.setattr(speedy, "batches", batches)
    return steps


def watch_fast(monkeypatch, net, labels):
    steps, planned = [], []

    def chose(plan, error, *_):
        planned[:] = [{"ids": ids, "error": error.clone()} for ids in plan]

    def jittered(x, _):
        step = planned.pop(0)
        targets = F.one_hot(labels[step["ids"]], 10)
        steps.append(step | {"before": state(net), "x": x, "targets": targets, "mixed": False})

    spy(monkeypatch, fast, "choose", chose)
    spy(monkeypatch, fast, "jitter", jittered)
    return steps


def test_every_step_and_the_tta_are_those_of_main(tiny, recipe, file, monkeypatch, in_fp64):
    file.hyp |= WHOLE_RUN[recipe]
    data = tiny._replace(train_images=tiny.train_images[:35], train_labels=tiny.train_labels[:35])
    no_jitter = {"brightness": 0, "contrast": 0}  # the batches come with the reference's
    run = started(data, recipe, torch.float64, **file.hyp | no_jitter)
    run.mean, run.std = run.mean.double(), run.std.double()
    net = file.Net(images := run.normalise(data.train_images))
    take_weights(run.net, net)
    steps = (watch_fast if file is fast else watch_speedy)(monkeypatch, net, data.train_labels)
    file.train(net, images, data.train_labels)

    def shuffle(ours=run.shuffle):
        ids, theirs = ours(), steps[run.step :][: run.per_epoch]
        if file is speedy:
            return ids
        torch.testing.assert_close(run.errors(), theirs[0]["error"])
        assert ids.shape[1:] == theirs[0]["ids"].shape
        return torch.stack([step["ids"] for step in theirs])

    def augment(run, ids, ours=SCRIPT.Run.augment):
        step, (x, targets) = steps[run.step], ours(run, ids)
        assert (x.shape, bool((targets.amax(1) < 1).any())) == (step["x"].shape, step["mixed"])
        return step["x"], step["targets"].double()

    if file is fast:
        run.beliefs = run.beliefs.double()
    run.shuffle = shuffle
    monkeypatch.setattr(SCRIPT.Run, "augment", augment)
    assert len(steps) == run.steps > 40
    expected = [step["before"] for step in steps[1:]] + [state(net)]
    epochs = (run.epoch() for _ in range(math.ceil(run.steps / run.per_epoch)))
    for _, weights in zip(itertools.chain.from_iterable(epochs), expected, strict=True):
        torch.testing.assert_close(state(run.net), weights, atol=1e-8, rtol=1e-8)
    with_tta = run.predict(data.test_images, run.h["tta"])
    torch.testing.assert_close(file.predict(net, run.normalise(data.test_images)), with_tta)
    assert not with_tta.allclose(run.predict(data.test_images))


@pytest.mark.parametrize("size", [(32, 32), (28, 28), (24, 24), (9, 9), (17, 22)])
def test_mains_net_has_its_values_and_gradients(recipe, file, size):
    file.hyp["width"] = 8
    x, pull = torch.randn(16, 3, *size).double(), torch.randn(16, 10)
    plain = file.Net(torch.randn(8, 3, 32, 32)).double()
    net = take_weights(sc.SpeedyResNet(sc.settings(recipe, width=8)).double(), plain)
    torch.testing.assert_close(ours := net(x), theirs := plain(x))
    for logits in (ours, theirs):
        (logits * pull).sum().backward()
    learnt = ([p.grad.squeeze() for p in n.parameters() if p.requires_grad] for n in (net, plain))
    for grad, expected in zip(*learnt, strict=True):
        assert (grad - expected).norm() < 1e-8 * grad.norm()


def test_it_has_the_recipes_numbers_each_with_a_reason_and_a_use(recipe, file, monkeypatch):
    monkeypatch.undo()
    assert file.hyp.items() <= sc.settings(recipe).items()
    text = Path(file.__file__).read_text()
    assert re.findall(r'(?m)^    "(\w+)": .*,  # \S', text) == list(file.hyp)
    assert set(re.findall(r'hyp\["(\w+)"\]', text)) == file.hyp.keys()
    assert len(text.splitlines()) <= {"speedy": 300, "fast": 400}[recipe]


def test_a_new_net_has_mains_whitening_and_start(demo, recipe, file):
    file.hyp |= {"width": 32} | ({"whiten_images": 400} if file is fast else {})
    data = demo._replace(train_images=demo[0][:1200], train_labels=demo[1][:1200])
    ours, net = started(data, recipe, **file.hyp).net, file.Net(normalised(data.train_images))
    # An eigenvector's sign is arbitrary; this product does not depend on it.
    a, b = (whitening(each)[:12].flatten(1) for each in (net, ours))
    torch.testing.assert_close(a.T @ a, b.T @ b, atol=0.01, rtol=0.01)
    for theirs, expected in zip(state(net), state(ours), strict=True):
        assert (theirs == 1).equal(expected == 1) and (theirs == 0).equal(expected == 0)
        assert 0.8 <= (1e-9 + theirs.float().norm()) / (1e-9 + expected.float().norm()) <= 1.25


def test_every_crop_occurs_and_nothing_else(file):
    file.hyp["translate"] = 2
    image = torch.randn(3, 32, 32)
    known = {key: crop for key, crop in pieces.crops(image, 2).items() if not key[2]}
    seen = file.crop(image.expand(300, -1, -1, -1))
    assert {next(k for k, crop in known.items() if crop.equal(x)) for x in seen} == known.keys()


def test_speedy_mirrors_half():
    images = torch.randn(600, 3, 2, 2)
    seen = speedy.mirror(images)
    flipped, kept = ((seen == x).flatten(1).all(1) for x in (images.flip(3), images))
    assert (flipped ^ kept).all() and 0.42 < flipped.float().mean() < 0.58


def test_speedys_cutmix_pastes_a_whole_square_and_shares_the_label_by_area():
    speedy.hyp["cutmix"] = 3
    flat = torch.arange(200.0).view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    pieces.check_cutmix(*speedy.cutmix(flat, F.one_hot(torch.arange(200) % 10).float()))


def test_speedy_shows_each_image_once_an_epoch_with_its_label_cropped_and_mirrored():
    speedy.hyp |= {"epochs": 12, "cutmix_epochs": 1, "translate": 2}
    images = torch.randn(60, 3, 32, 32)
    known = {
        crop.numpy().tobytes(): (i, *key)
        for i, image in enumerate(images)
        for key, crop in pieces.crops(image, 2).items()
    }
    x, targets = next(speedy.batches(images, torch.arange(60) % 10, 60, epoch=0))
    ids, *choices = zip(*(known[image.numpy().tobytes()] for image in x), strict=True)
    assert sorted(ids) == list(range(60)) != list(ids)
    assert targets.argmax(1).tolist() == [i % 10 for i in ids]
    assert [len(set(choice)) for choice in choices] == [5, 5, 2]


def test_fast_shows_the_other_side_of_an_image_next_time(monkeypatch):
    fast.hyp |= {"epochs": 4, "brightness": 0, "contrast": 0, "translate": 2}
    fast.hyp |= {"full_epochs": 2, "sample_share": 0.5}
    images, labels = torch.randn(16, 3, 32, 32), torch.arange(16) % 10
    net = fast.Net(images)
    steps, sides = watch_fast(monkeypatch, net, labels), [[] for _ in images]
    fast.train(net, images, labels)
    for step in steps:
        for i, x in zip(step["ids"], step["x"], strict=True):
            sides[i] += [key for key, crop in pieces.crops(images[i], 2).items() if crop.equal(x)]
    assert sum(map(len, sides)) == 48 and len({key for keys in sides for key in keys}) > 20
    assert all(a[2] != b[2] for keys in sides for a, b in itertools.pairwise(keys))
    assert {keys[0][2] for keys in sides} == {True, False}


def test_fasts_jitter_is_brightness_and_then_contrast():
    fast.hyp |= {"brightness": 0.14, "contrast": 0.13}
    plain = torch.randn(400, 3, 12, 12)
    pieces.check_jitter(fast.jitter(plain), plain)


def test_fast_draws_hard_examples_as_the_package_does():
    fast.hyp |= {"full_epochs": 2, "sample_share": 0.5}
    error = torch.tensor([0, 0, 0.05, 0.1, 0.3, 1])
    ours = torch.stack([hard_examples(error, 3) for _ in range(4000)])
    theirs = torch.cat([fast.choose(error, 1, 6, epoch=2) for _ in range(4000)])
    assert all(len(set(draw)) == 3 for draw in theirs.tolist())
    assert (theirs.flatten().bincount() - ours.flatten().bincount()).abs().max() < 140
    first, last = (theirs[:, place].bincount() for place in (0, -1))
    assert (first - last).abs().max() < 140  # the hardest do not come first
    early = torch.cat([fast.choose(error, 1, 5, epoch=1) for _ in range(600)])
    assert early.flatten().bincount().tolist() == pytest.approx([500] * 6, abs=40)


def test_fp16_convolves_in_fp16_and_gives_the_gradients_of_fp32(tiny, file):
    file.hyp |= {"width": 8, "batch_size": 128, "epochs": 1}
    images, grads = normalised(tiny.train_images), []
    start = file.Net(images)
    for file.HALF in (True, False):
        torch.manual_seed(0)
        with TensorCores() as cores:
            file.train(net := copy.deepcopy(start), images, tiny.train_labels)
        assert ("convolution_backward" in cores.largest) == file.HALF
        assert all(tensor.isfinite().all() for tensor in state(net))
        grads.append([p.grad for p in net.parameters() if p.requires_grad])
    assert all_close(*grads, 0.15)


def command(file, monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["reference", *map(str, words)])
    file.main()


def test_it_reads_the_binary_version_in_a_folder_or_below_it(file, tmp_path):
    x, y = arrays(18)
    folder = write_cifar(tmp_path / "cifar", x, y)
    for given in (folder, tmp_path):
        for theirs, ours in zip(file.load_cifar10(given), sc.load_data(folder), strict=False):
            assert theirs.equal(ours.to(theirs.dtype))


@pytest.mark.parametrize("fault", ["no folder", "no file", "cut", "--runs"])
def test_bad_input_is_one_line(file, tmp_path, monkeypatch, capsys, fault):
    folder = write_cifar(tmp_path / "cifar", *arrays(18))
    if fault == "no file":
        (folder / "data_batch_3.bin").unlink()
    if fault == "cut":
        os.truncate(folder / "data_batch_3.bin", 5000)
    given = tmp_path / "nowhere" if fault == "no folder" else folder
    with pytest.raises(SystemExit, match="2"):
        command(file, monkeypatch, "--data", given, "--runs", int(fault != "--runs"))
    cause = {"no folder": "nowhere", "no file": "data_batch_3", "cut": "3073", "--runs": "--runs"}
    assert one_line(capsys, cause[fault]).count("\n") == 1


def test_with_no_folder_it_fetches_the_set_once(file, server, monkeypatch):  # noqa: F811
    monkeypatch.setattr(file, "ARCHIVE", f"{SCRIPT.MIRROR}/{file.ARCHIVE.rpartition('/')[2]}")
    fetched, requests = file.load_cifar10(None), len(server.asked)
    torch.testing.assert_close(file.load_cifar10(None), fetched)
    assert len(fetched[0]) == 25 and len(server.asked) == requests


def test_it_unpickles_no_file_that_is_only_named_like_a_batch(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for batch in write_cifar(Path("data/other"), *arrays(18), form=4).iterdir():
        batch.write_bytes(b"cos\nmkdir\n(S'sprung'\ntR.")
    with pytest.raises(RuntimeError, match="corrupted"):
        file.load_cifar10(None)
    assert not Path("sprung").exists()


def test_evaluating_leaves_the_net_ready_to_train(file):
    file.predict(net := file.Net(images := torch.randn(8, 3, 32, 32)), images)
    assert net.training


@pytest.mark.slow
def test_copied_alone_it_learns_and_gives_the_mean(demo, recipe, tmp_path):
    x, y = demo.train_images[:360].permute(0, 2, 3, 1).numpy(), demo.train_labels[:360].numpy()
    write_cifar(tmp_path / "set", x, y)
    text = (ROOT / f"reference/{recipe}.py").read_text()
    small = "\nhyp |= {'width': 8, 'batch_size': 30, 'epochs': 9, 'loss_scale': 100}\nDEVICE = "
    (tmp_path / "alone.py").write_text(edited(text, ("\nDEVICE = ", small)))
    done = python("alone.py", "--data", "set", "--runs", 2, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    *scores, mean = map(float, re.findall(r"([\d.]+)%", done.stdout))
    assert len(scores) == 2 and math.isclose(np.mean(scores), mean, abs_tol=0.01) and mean > 50
    assert done.stdout.count("epoch") == 18
