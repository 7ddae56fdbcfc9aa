"""One's own loss, augmentation, schedule and optimizer; stopping, fine-tuning and exporting."""

import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import speedy_cifar as sc
from speedy_cifar.command import main
from speedy_cifar.data.arrays import make_data
from speedy_cifar.runs.evaluation import ImageScores
from speedy_cifar.runs.records import append_result, read_results
from tests.datasets import arrays
from tests.helpers import FLAGS, all_close, one_line, small, stock, train


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=1e-3)


def rates_of(data, then=lambda run: None, **options):
    """The first group's rate in each step, and the record."""
    rates = []

    def callback(run):
        rates.append(run.optimizers[0].param_groups[0]["lr"])
        then(run)

    return rates, train(data, callback=callback, **options)[1]


def test_ones_own_loss_is_the_one_that_trains(tiny):
    def smoothed(logits, targets):
        return F.cross_entropy(logits, targets, label_smoothing=0.5, reduction="none")

    record = train(tiny, loss=smoothed)[1]
    assert record["logits"].equal(train(tiny, label_smoothing=0.5)[1]["logits"])
    assert list(record["own"]) == ["loss"] and record["own"]["loss"] == "smoothed"
    assert record["custom"] and record["hyp"]["label_smoothing"] is None


def test_ones_own_augmentation_reaches_the_net(demo):
    def next_class(images, targets):
        return images, targets.roll(1, 1)

    steady = {"subset": 0.2, "epochs": 3, "lr": 0.4, "bias_lr": 20}
    answers = train(demo, augment=next_class, **steady)[1]["logits"].argmax(1)
    shifted = answers == (demo.test_labels + 1) % 10
    assert shifted.sum() > 2 * (answers == demo.test_labels).sum()
    assert shifted.float().mean() > 0.5


@pytest.mark.parametrize(
    "piece",
    [
        {"loss": F.cross_entropy},
        {"augment": lambda images, targets: images},
        {"augment": lambda images, targets: None},
        {"augment": lambda images, targets: (images[1:], targets[1:])},
    ],
)
def test_a_piece_that_returns_the_wrong_thing_is_named(tiny, piece):
    with pytest.raises(sc.BadInput, match=f"{next(iter(piece))} must return"):
        train(tiny, **piece)


def test_ones_own_rate(tiny):
    rates, record = rates_of(tiny, rate=lambda done: 1 - done, make_optimizer=sgd)
    assert rates == pytest.approx([1e-3 * (1 - step / 8) for step in range(8)])
    assert record["hyp"]["lr"] is record["hyp"]["warmup"] is None
    assert sc.settings(**record["hyp"])["lr"] == sc.settings(batch_size=32)["lr"]


def test_a_scheduler_is_honoured_if_it_is_returned_or_stepped(tiny):
    def with_scheduler(net):
        optimizer = sgd(net)
        made[:] = optimizer, ExponentialLR(optimizer, 0.5)
        return made

    made, halving = [], pytest.approx([1e-3 / 2**step for step in range(8)])
    rates, record = rates_of(tiny, make_optimizer=with_scheduler)
    assert rates == halving and record["hyp"]["warmup"] is None and "rate" in record["own"]
    alone = {"make_optimizer": lambda net: with_scheduler(net)[0]}
    assert rates_of(tiny, lambda run: made[1].step(), **alone)[0] == halving
    for refused in (alone, {"make_optimizer": with_scheduler, "rate": lambda done: 1}):
        with pytest.raises(sc.BadInput, match="scheduler"):
            train(tiny, **refused)


def test_a_rate_that_a_callback_sets_stays(tiny):
    def at_step_3(run):
        if run.step == 3:
            run.optimizers[0].param_groups[0]["lr"] = 1e-5

    usual, record = rates_of(tiny)
    assert not record["custom"] and record["own"] == {}
    rates, record = rates_of(tiny, at_step_3)
    assert rates == usual[:3] + [1e-5] * 5 and record["custom"] and record["hyp"]["lr"] is None


class SAM(torch.optim.SGD):
    """It climbs along the gradient, and steps by the gradient that it finds there."""

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None
        weights = [w for w in self.param_groups[0]["params"] if w.grad is not None]
        here = [w.grad.clone() for w in weights]
        torch._foreach_add_(weights, here, alpha=1e-3)
        closure()
        torch._foreach_sub_(weights, here, alpha=1e-3)
        self.moved = not weights[0].grad.equal(here[0])
        super().step()


def test_sam_gets_its_closure_and_batchnorm_sees_each_batch_once(tiny):
    def check(run):
        assert run.optimizers[0].moved
        assert run.net.groups[0].norm1.num_batches_tracked == run.step

    train(tiny, make_optimizer=lambda net: SAM(net.parameters(), lr=1e-3), callback=check)


def test_lbfgs_learns(tiny):
    def lbfgs(net):
        return torch.optim.LBFGS(net.parameters(), max_iter=5, line_search_fn="strong_wolfe")

    own = {"make_optimizer": lbfgs, "rate": lambda done: 1, "indices": range(64)}
    history = train(tiny, batch_size=64, epochs=4, **own)[1]["history"]
    assert history[-1]["train_loss"] < history[0]["train_loss"] - 0.1


def test_an_optimizer_that_needs_no_closure_costs_no_second_pass(tiny):
    assert train(tiny, make_optimizer=sgd)[1]["flops"] == train(tiny)[1]["flops"]


def test_a_callback_ends_the_run_and_still_gets_the_net_and_its_record(tiny):
    def stop_at_6(run):
        losses.append(float(run.loss))
        if run.step == 6:
            run.stop()

    losses, steady = [], {"epochs": 3, "start_scale": 1.0, "tta_share": 1.0}
    net, record = train(tiny, callback=stop_at_6, **steady)
    assert record["stopped"] and record["steps"] == 6 and not net.training
    assert [row["epoch"] for row in record["history"]] == [1, 1.5]
    assert record["history"][-1]["train_loss"] == pytest.approx(sum(losses[4:]) / 2)
    whole = train(tiny, callback=lambda run: True, **steady)[1]  # what it returns means nothing
    assert not whole["stopped"] and whole["flops"] == 2 * record["flops"]
    assert sc.predict(net, record, tiny.test_images, "cpu").equal(record["logits"])


@pytest.fixture
def saved(tiny, tmp_path):
    net, record = train(tiny, "fast")
    sc.save_checkpoint(path := tmp_path / "net.pt", net, record)
    return path, net, record


@pytest.mark.parametrize("classes", [10, 3])
def test_fine_tuning_starts_from_the_weights_settings_and_scaling(tiny, saved, capsys, classes):
    path, net, record = saved
    darker = tiny.train_images // 2, tiny.train_labels % classes
    data = make_data(*darker, classes=tiny.classes[:classes])
    quiet = {"device": "cpu", "precision": "fp32", "verbose": False, "muon_rescale": False}
    still, new = sc.train(data, start_from=path, rate=lambda done: 0, **quiet)
    torch.testing.assert_close(list(still.groups.parameters()), list(net.groups.parameters()))
    assert still.whiten.weight.equal(net.whiten.weight) and new["scale"] == record["scale"]
    assert still.head.weight.allclose(net.head.weight[:classes]) == (classes == 10)
    assert ("starts afresh" in capsys.readouterr().err) == (classes == 3)
    assert new["recipe"] == "fast" and new["own"]["start_from"] == str(path)


def test_fine_tuning_from_the_command_line(tiny_file, saved, tmp_path, capsys):
    usual = ["--data", tiny_file, *FLAGS, "--start-from", str(saved[0])]
    assert main([*usual, "--save", str(tmp_path / "tuned.pt")]) == 0
    tuned, _ = sc.load_checkpoint(tmp_path / "tuned.pt")
    assert tuned.whiten.weight.equal(saved[1].whiten.weight)
    assert main([*usual, "--width", "4"]) == 2
    one_line(capsys, "another net")


def test_predict_gives_an_image_one_answer_whatever_is_beside_it(tiny, saved):
    _, net, record = saved
    together = sc.predict(net, record, tiny.test_images, "cpu")
    alone = [sc.predict(net, record, image, "cpu") for image in tiny.test_images[:8]]
    torch.testing.assert_close(torch.stack(alone), together[:8])
    one_view = sc.predict(net, record, tiny.test_images, "cpu", tta=1)
    assert ImageScores.of([one_view], tiny.test_labels).accuracy == record["accuracy_no_tta"]
    assert not one_view.allclose(together)
    half = copy.deepcopy(net).half()
    assert all_close([sc.predict(half, record, tiny.test_images, "cpu")], [together], 0.02)
    assert half.head.weight.dtype == torch.float16
    with pytest.raises(sc.BadInput, match="tta"):
        sc.predict(net, record, tiny.test_images, tta=3)


def test_export_goes_through_torch_export(tiny, recipe, tmp_path):
    net, record = train(tiny, recipe)
    images, any_batch = tiny.test_images / 255, [{0: torch.export.Dim.DYNAMIC}]
    plain = sc.export(nn.DataParallel(net), record)
    program = torch.export.export(plain, (images[:3].contiguous(),), dynamic_shapes=any_batch)
    torch.export.save(program, tmp_path / "net.pt2")
    logits = torch.export.load(tmp_path / "net.pt2").module()(images)
    expected = sc.predict(net, record, tiny.test_images, "cpu", tta=1)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_a_record_with_own_pieces_is_stored_and_read_back(tiny, tmp_path):
    record = train(tiny, make_model=stock(), make_optimizer=sgd, indices=range(64))[1]
    append_result(tmp_path / "results.jsonl", record)
    del record["logits"], record["scored_ids"]
    assert read_results(tmp_path / "results.jsonl") == [json.loads(json.dumps(record))]
    assert list(record["own"]) == ["make_model", "make_optimizer", "indices"]


def test_the_demos_settings_do_not_override_the_checkpoints_net(saved):
    record = sc.train("demo", start_from=saved[0], subset=0.03, verbose=False)[1]
    assert record["hyp"]["width"] == saved[2]["hyp"]["width"]


class TwoModes(torch.optim.SGD):
    """As Schedule-Free does, it keeps other weights for scoring: here, twice its own."""

    training = None

    def step(self):
        assert self.training
        super().step()

    def train(self):
        self.scale(0.5 if self.training is False else 1, training=True)

    def eval(self):
        self.scale(2 if self.training else 1, training=False)

    def scale(self, factor, training):
        self.training = training
        self.param_groups[0]["params"][0].data *= factor


def test_an_optimizer_with_modes_trains_in_one_and_is_scored_in_the_other(tiny):
    def run(kind):
        make = lambda net: kind(net.head.parameters(), lr=0.1)  # noqa: E731
        tested = []
        callback = lambda run: tested.append(run.test()[0])  # noqa: E731
        return *train(tiny, make_optimizer=make, callback=callback, eval_every=1), tested

    (net, record, tested), (plain, usual, plain_tested) = run(TwoModes), run(torch.optim.SGD)
    torch.testing.assert_close(net.head.weight, 2 * plain.head.weight)
    torch.testing.assert_close(record["logits"], 2 * usual["logits"])
    torch.testing.assert_close(torch.stack(tested), 2 * torch.stack(plain_tested))


def test_fine_tuning_keeps_the_size_and_every_run_starts_alike(tmp_path):
    # Only a net that has learnt is saved over another, so the classes are easy: dark and light.
    noise, y = arrays(256, classes=2)
    x = (noise // 8 + 200 * y[:, None, None, None]).astype(np.uint8)
    data = str(tmp_path / "easy.npz")
    np.savez(data, x_train=x[64:], y_train=y[64:], x_test=x[:64], y_test=y[:64])

    def run(*words):
        assert main(["--data", data, *FLAGS, *map(str, words)]) == 0
        assert not list(tmp_path.glob("unproven-*"))

    run("--image-size", 20, "--save", start := tmp_path / "b-seed0.pt")
    expected, record = train(data, start_from=start, seed=1)
    assert record["image_shape"] == [3, 20, 20]
    run("--start-from", start, "--save", tmp_path / "b.pt", "--runs", 2)
    net, _ = sc.load_checkpoint(tmp_path / "b-seed1.pt")
    torch.testing.assert_close(net.state_dict(), expected.state_dict(), atol=0, rtol=0)
    run("--start-from", start, "--save", start, "--image-size", 24)
    assert sc.load_checkpoint(start)[1]["image_shape"] == [3, 24, 24]


def on_a_plateau(net):
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
    return [optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)]


@pytest.mark.parametrize(
    "options, words",
    [
        ({"indices": [0, 1] * 64}, "pass booleans"),
        ({"indices": torch.ones(128, dtype=torch.uint8)}, "pass booleans"),
        ({"rate": 0.5}, "lambda done: 0.5"),
        ({"callback": []}, "callback must be a function"),
        ({"make_optimizer": on_a_plateau}, "in a callback"),
        ({"seed": 10**20}, "64 bits"),
    ],
)
def test_a_mistaken_piece_is_refused_with_the_way_out(tiny, options, words):
    with pytest.raises(sc.BadInput, match=words):
        train(tiny, **options)


def test_a_model_that_returns_a_tuple_gets_one_line(tiny):
    class TwoHeads(nn.Linear):
        def forward(self, images):
            logits = super().forward(images.mean((2, 3)))
            return (logits, logits) if self.training else logits

    with pytest.raises(sc.BadInput, match="returns a tuple"):
        train(tiny, make_model=TwoHeads)


def test_ones_own_optimizer_gets_true_gradients_in_the_layout_that_was_asked_for(tiny):
    def make_optimizer(net):
        assert all(weight.is_contiguous() for weight in net.parameters())
        return torch.optim.SGD(net.parameters(), lr=0.1)

    def check(run):
        targets = F.one_hot(tiny.train_labels[run.batch.ids], 10)
        errors.append((run.batch.logits.softmax(1) - targets).mean(0))
        torch.testing.assert_close(run.net[-1].bias.grad, errors[-1])

    errors, plain = [], {"label_smoothing": 0, "cutmix": 0, "channels_last": False}
    train(tiny, make_model=small(), make_optimizer=make_optimizer, callback=check, **plain)
    assert len(errors) == 8
