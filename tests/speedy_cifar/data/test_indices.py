"""Ids are rows of the set as it was given, and `indices` chooses among them."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import speedy_cifar as sc
from speedy_cifar.data.arrays import make_data
from tests.helpers import SMALL, STILL, Watch, as_in, train


def seen_by(data, recipe="speedy", **options):
    batches = []
    _, record = train(data, recipe, callback=lambda run: batches.append(run.batch), **options)
    return torch.cat([batch.ids for batch in batches]), record


@pytest.mark.parametrize("form", ["Data", "four arrays", "two arrays", "unsplit file"])
@pytest.mark.parametrize("changes", [{}, {"validation": 0.25, "subset": 0.75}])
@pytest.mark.stock
def test_every_id_names_the_callers_own_row(tiny, tmp_path, form, changes):
    images, labels = tiny[:2]
    np.savez(path := tmp_path / "set.npz", x=images.numpy(), y=labels.numpy())
    given = {"Data": tiny, "four arrays": tiny[:4], "two arrays": tiny[:2], "unsplit file": path}
    shown = []

    def keep(batch, targets):
        shown.append(batch)
        return batch, targets

    def check(run):
        torch.testing.assert_close(shown[-1], as_in(run, images[run.batch.ids]))
        trained.update(run.batch.ids.tolist())

    trained = set()
    net, record = train(
        given[form], augment=keep, callback=check, tta_share=1.0, **STILL, **changes
    )
    own_test_set = form in ("Data", "four arrays") and not changes
    scored = (tiny.test_images if own_test_set else images)[record["scored_ids"]]
    torch.testing.assert_close(sc.predict(net, record, scored, "cpu"), record["logits"])
    assert trained and (own_test_set or trained.isdisjoint(record["scored_ids"]))


def test_a_callback_sees_the_steps_logits_and_losses(tiny, recipe):
    steps = []
    watch = {"callback": lambda run: steps.append((run.batch, run.loss)), "cutmix": 0}
    record = train(tiny, recipe, **watch)[1]
    smoothing = record["hyp"]["label_smoothing"]
    for (ids, logits, losses), loss in steps:
        labels = tiny.train_labels[ids]
        expected = F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")
        torch.testing.assert_close(losses, expected)
        torch.testing.assert_close(loss, expected.mean())
        assert not logits.requires_grad and not loss.requires_grad
    last_epoch = torch.stack([loss for _, loss in steps[-4:]]).mean()
    assert record["history"][-1]["train_loss"] == pytest.approx(float(last_epoch))
    assert record["logits"].equal(train(tiny, recipe, cutmix=0)[1]["logits"])


def test_watching_adds_only_the_lookup_of_the_ids_to_a_step(tiny, recipe):
    def operations(**options):
        with Watch() as watch:
            train(tiny, recipe, **options)
        return Counter(func for func, *_ in watch.calls if not func.is_view)

    added = operations(callback=lambda run: run.batch) - operations()
    assert added == {torch.ops.aten.index.Tensor: 8}


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, set, "mask"])
def test_indices_train_on_those_rows_and_keep_every_class(tiny, form):
    mask = tiny.train_labels < 5
    rows = mask.nonzero()[:, 0].tolist()
    ids, record = seen_by(tiny, indices=mask if form == "mask" else form(rows[::-1]), batch_size=99)
    assert set(ids.tolist()) == set(rows) and record["train_examples"] == len(rows)
    assert record["logits"].shape == (40, 10) and record["custom"] and "indices" in record["own"]


def test_indices_of_an_unsplit_set_are_its_rows_too_and_may_repeat(tiny):
    ids, record = seen_by(tiny[:2], indices=[*range(60), *range(20)], batch_size=99, epochs=1)
    held = set(record["scored_ids"])
    assert sorted(ids.tolist()) == sorted(i for i in [*range(60), *range(20)] if i not in held)


def test_leaving_rows_out_does_not_move_the_validation_split(tiny):
    held = train(tiny, validation=0.25)[1]["scored_ids"]
    ids, record = seen_by(tiny, validation=0.25, indices=range(64), batch_size=99)
    assert record["scored_ids"] == held
    assert set(ids.tolist()) == set(range(64)) - set(held)


@pytest.mark.parametrize("rows", [[0, 128], [-1, 3], [0.5, 1], [[0, 1]], [True] * 5, [], [3], 7])
def test_bad_indices_are_one_line(tiny, rows):
    with pytest.raises(sc.BadInput, match="indices"):
        train(tiny, indices=rows)


@pytest.mark.parametrize("unsplit", [True, False])
def test_copies_of_an_image_stay_on_one_side(tiny, unsplit):
    images = tiny.train_images.repeat(3, 1, 1, 1)
    labels = torch.cat([tiny.train_labels, tiny.train_labels, tiny.train_labels.roll(1)])
    data = make_data(images, labels, *() if unsplit else tiny[2:4])
    data, _ = sc.select(data, sc.settings(**SMALL, validation=0.0 if unsplit else 0.1))
    kept, held = ({image.numpy().tobytes() for image in part} for part in data[:4:2])
    assert not kept & held and len(data.test_labels) == 3 * len(held)
    assert 10 <= len(held) <= 16
