import numpy as np
import torch

import speedy_cifar as sc
from tests import pieces
from tests.helpers import SCRIPT, started, train


def test_whitening_whitens_the_whole_set(demo):
    images = (demo.train_images[:1500] - 128.0) / 60
    patches = pieces.patches(images)
    moments = patches.T @ patches / len(patches)
    values = np.linalg.eigvalsh(moments)
    filters = SCRIPT.whitening_filters(images.split(400), 0.01).flatten(1).numpy()  # one is short
    expected = np.diag(values / (values + 0.01))
    np.testing.assert_allclose(filters @ moments @ filters.T, expected, atol=2e-4)


def test_dirac_filters_pass_their_input_on():
    conv = sc.SpeedyResNet(sc.settings(dirac=True, width=8, widen_second=2)).groups[1].conv1
    x = torch.randn(2, 8, 6, 6)
    torch.testing.assert_close(conv(x)[:, :8], x)
    assert conv.weight[8:].count_nonzero() == conv.weight[8:].numel()


def test_p_norm_acts_on_the_weights_that_each_step_uses(tiny):
    run, norms = started(tiny, pnorm=True), []

    def look(net, _):
        for weight, p in ((net.stem.projection.weight, 2.2), (net.head.weight, 5)):
            norms.append(weight.detach().abs().pow(p).sum(1))

    run.net.register_forward_pre_hook(look)
    list(run.epoch())
    assert len(norms) == 8 and (torch.cat(norms) - 1).abs().max() < 1e-5


def test_the_loss_and_each_images_error(tiny):
    run = started(tiny, "fast", label_smoothing=0.09, cutmix=0, sample_share=0.5)
    logits, soft = 3 * torch.randn(50, 10), torch.rand(50, 10).softmax(1)
    expected = pieces.smoothed_loss(logits, soft, 0.09)
    torch.testing.assert_close(run.losses(logits, soft).sum(), expected)
    ids, logits, _ = next(run.epoch())
    belief = logits.softmax(1)[range(len(ids)), tiny.train_labels[ids]]
    torch.testing.assert_close(run.errors()[ids], 1 - (belief / 0.919).clamp(max=1))
    assert (run.errors() == 1).sum() == 128 - len(ids)


def test_every_kind_of_tta(tiny):
    def logits(**changes):
        run = started(tiny, **{"batch_size": 7, "mirror": True} | changes)  # 7 does not divide 40
        return run.predict(tiny.test_images, run.h["tta"])

    run = started(tiny, batch_size=7)
    net, x = run.net.eval().requires_grad_(False), run.normalise(tiny.test_images)
    plain, six = net(x), pieces.six_views(net, x)
    torch.testing.assert_close(logits(tta=2), (plain + net(x.flip(3))) / 2)
    torch.testing.assert_close(logits(tta=6), six)
    torch.testing.assert_close([logits(tta=1), logits(tta=2, mirror=False)], [plain, plain])
    ranked = plain.sort(1).values
    unsure = (ranked[:, -1] - ranked[:, -2]).argsort()[:10]
    plain[unsure] = six[unsure]
    torch.testing.assert_close(logits(tta=6, tta_share=0.25), plain)


def test_the_test_set_never_shapes_the_net(tiny, recipe):
    other = tiny._replace(test_images=255 - tiny.test_images, test_labels=9 - tiny.test_labels)
    a, b = (train(data, recipe, eval_every=1)[0].state_dict() for data in (tiny, other))
    torch.testing.assert_close(a, b, atol=0, rtol=0)
    a, b = (train(data, recipe, validation=0.25)[1] for data in (tiny, other))
    assert a["logits"].equal(b["logits"]) and a["split"] == "validation"
