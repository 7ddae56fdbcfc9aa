"""reference/speedy.py and reference/fast.py, against main.py."""

import copy
import functools
import hashlib
import http.server
import itertools
import math
import os
import pickle
import re
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import main
from lab.fp16 import TensorCores
from reference import fast, speedy
from tests import pieces
from tests.datasets import arrays, write_cifar
from tests.helpers import ROOT, edited, one_line, python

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


def twin_of(net, h):
    """main.py's net, with the weights of a reference's."""
    twin = main.SpeedyResNet(h).double()
    ours = [t for name, t in twin.state_dict().items() if name != "stem.filters"]
    for tensor, theirs in zip(ours, state(net), strict=True):
        tensor.copy_(theirs)
    twin.stem.filters.copy_(whitening(net)[:12])
    return twin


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


def test_every_step_and_the_tta_are_those_of_main(tiny, recipe, file, monkeypatch):
    """In fp64: in fp32 a last bit can change which value wins a maximum, and the gap then grows."""
    file.hyp |= WHOLE_RUN[recipe]
    h = main.settings(recipe, **file.hyp)
    data = tiny._replace(train_images=tiny.train_images[:35], train_labels=tiny.train_labels[:35])
    scale = main.Scale.of(data.train_images)
    images = scale(data.train_images).double()
    net = file.Net(images).double()
    loop = main.Loop(twin_of(net, h), data, h, torch.float64)
    steps = (watch_fast if file is fast else watch_speedy)(monkeypatch, net, data.train_labels)
    file.train(net, images, data.train_labels)

    def replayed(drawn, batch, cutmix):
        for step in steps[loop.step : loop.step + len(drawn) // batch]:
            assert (len(step["x"]), step["mixed"]) == (batch, cutmix > 0)
            if "error" in step and loop.step % loop.schedule.per_epoch == 0:
                torch.testing.assert_close(loop.loader.error, step["error"])
            yield step.get("ids", drawn[:batch]), step["x"], step["targets"].double()

    loop.start(0)
    loop.loader.error, loop.loader.batches = loop.loader.error.double(), replayed
    assert len(steps) == loop.schedule.steps > 40
    expected = [step["before"] for step in steps[1:]] + [state(net)]
    taken = itertools.chain.from_iterable(loop.epoch() for _ in range(loop.schedule.epochs))
    for _, weights in zip(taken, expected, strict=True):
        torch.testing.assert_close(state(loop.net), weights, atol=1e-8, rtol=1e-8)
    with_tta, plain = loop.test()
    torch.testing.assert_close(file.predict(net, scale(data.test_images).double()), with_tta)
    assert not with_tta.allclose(plain)


@pytest.mark.parametrize("size", [(32, 32), (28, 28), (24, 24), (9, 9), (17, 22)])
@pytest.mark.parametrize("tuned", [False, True])
def test_mains_net_has_its_values_and_gradients(recipe, file, size, tuned, pool_launches):
    file.hyp["width"] = 8
    x, pull = torch.randn(16, 3, *size).double(), torch.randn(16, 10)
    plain = file.Net(torch.randn(8, 3, 32, 32)).double()
    net = twin_of(plain, main.settings(recipe, width=8)).to(memory_format=torch.channels_last)
    swaps = main._swaps(net, {"trim", "fold", "mask_pool"} if tuned else set())
    assert len(swaps) == tuned * (7 if recipe == "speedy" else 6)
    with main._swapped(swaps):
        ours = net(x.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(ours, theirs := plain(x))
    for logits in (ours, theirs):
        (logits * pull).sum().backward()
    assert len(pool_launches) == tuned * 6
    learnt = ([p.grad.squeeze() for p in n.parameters() if p.requires_grad] for n in (net, plain))
    for grad, expected in zip(*learnt, strict=True):
        assert (grad - expected).norm() < 1e-8 * grad.norm()


def test_it_has_the_recipes_numbers_each_with_a_reason_and_a_use(recipe, file, monkeypatch):
    monkeypatch.undo()
    assert file.hyp.items() <= main.settings(recipe).items()
    text = Path(file.__file__).read_text()
    assert re.findall(r'(?m)^    "(\w+)": .*,  # \S', text) == list(file.hyp)
    assert set(re.findall(r'hyp\["(\w+)"\]', text)) == file.hyp.keys()
    assert len(text.splitlines()) <= {"speedy": 300, "fast": 400}[recipe]


def test_a_new_net_has_mains_whitening_and_start(demo, recipe, file):
    file.hyp |= {"width": 32} | ({"whiten_images": 400} if file is fast else {})
    h, images = main.settings(recipe, **file.hyp), demo.train_images[:1200]
    scale, ours = main.Scale.of(images), main.SpeedyResNet(h)
    ours.stem.fit_whitening(images, scale, h)
    net = file.Net(scale(images))
    # An eigenvector's sign is arbitrary; this product does not depend on it.
    a, b = (whitening(each)[:12].flatten(1) for each in (net, ours))
    torch.testing.assert_close(a.T @ a, b.T @ b, atol=0.01, rtol=0.01)
    for theirs, expected in zip(state(net), state(ours), strict=True):
        assert (theirs == 1).equal(expected == 1) and (theirs == 0).equal(expected == 0)
        assert 0.8 <= (1e-9 + theirs.float().norm()) / (1e-9 + expected.float().norm()) <= 1.25


def test_every_crop_occurs_and_nothing_else(file):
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
    flat = torch.arange(200.0).view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    pieces.check_cutmix(*speedy.cutmix(flat, F.one_hot(torch.arange(200) % 10).float()))


def test_speedy_shows_each_image_once_an_epoch_with_its_label_cropped_and_mirrored():
    speedy.hyp["epochs"] = 12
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
    fast.hyp |= {"epochs": 4, "brightness": 0, "contrast": 0}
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
    plain = torch.randn(400, 3, 12, 12)
    pieces.check_jitter(fast.jitter(plain), plain)


def test_fast_draws_hard_examples_as_main_does():
    error = torch.tensor([0, 0, 0.05, 0.1, 0.3, 1])
    ours = torch.stack([main.hard_examples(error, 3, None) for _ in range(4000)])
    theirs = torch.cat([fast.choose(error, 1, 6, epoch=2) for _ in range(4000)])
    assert all(len(set(draw)) == 3 for draw in theirs.tolist())
    assert (theirs.flatten().bincount() - ours.flatten().bincount()).abs().max() < 140
    first, last = (theirs[:, place].bincount() for place in (0, -1))
    assert (first - last).abs().max() < 140  # the hardest do not come first
    early = torch.cat([fast.choose(error, 1, 5, epoch=1) for _ in range(600)])
    assert early.flatten().bincount().tolist() == pytest.approx([500] * 6, abs=40)


def test_fp16_convolves_in_fp16_and_gives_the_gradients_of_fp32(tiny, file):
    file.hyp |= {"width": 8, "batch_size": 128, "epochs": 1}
    images, grads = main.Scale.of(tiny.train_images)(tiny.train_images), []
    start = file.Net(images)
    for file.HALF in (True, False):
        torch.manual_seed(0)
        with TensorCores() as cores:
            file.train(net := copy.deepcopy(start), images, tiny.train_labels)
        assert ("convolution_backward" in cores.largest) == file.HALF
        assert all(tensor.isfinite().all() for tensor in state(net))
        grads.append([p.grad for p in net.parameters() if p.requires_grad])
    assert main._close(*grads, 0.15)


def command(file, monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["reference", *map(str, words)])
    file.main()


@pytest.mark.parametrize("form", ["bin", "py2", 4, "keys in bytes"])
def test_it_reads_either_version_in_a_folder_or_below_it(file, tmp_path, form):
    x, y = arrays(18)
    folder = write_cifar(tmp_path / "cifar", x, y, form=4 if form == "keys in bytes" else form)
    for path in folder.iterdir() if form == "keys in bytes" else ():
        batch = pickle.loads(path.read_bytes())
        path.write_bytes(pickle.dumps({key.encode(): value for key, value in batch.items()}))
    for given in (folder, tmp_path):
        for theirs, ours in zip(file.load_cifar10(given), main.load_data(folder), strict=False):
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


def test_with_no_folder_it_fetches_the_set_once(file, tmp_path, monkeypatch, capsys):
    assert file.ARCHIVE == main._ZENODO.format("cifar-10-python.tar.gz")
    assert file.MD5 == main.ARCHIVES["cifar-10-python.tar.gz"]
    write_cifar(tmp_path / "source/cifar-10-batches-py", *arrays(18), form="py2")
    archive = Path(shutil.make_archive(tmp_path / "served/set", "gztar", tmp_path / "source"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/{archive.name}?download=1"
        monkeypatch.setattr(file, "ARCHIVE", address)
        with pytest.raises(RuntimeError, match="corrupted"):
            file.load_cifar10(None)
        monkeypatch.setattr(file, "MD5", hashlib.md5(archive.read_bytes()).hexdigest())
        fetched = file.load_cifar10(None)
        server.shutdown()
    assert len(fetched[0]) == 15
    torch.testing.assert_close(file.load_cifar10(None), fetched)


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
