import numpy as np
import pytest
import torch
import torch.nn.functional as F

import main
from tests import pieces
from tests.helpers import started, train


@pytest.mark.parametrize("centre", [True, False])
def test_whitening_whitens_the_whole_set(demo, centre):
    images = demo.train_images[:1500]  # several chunks, the last one short
    scale = main.Scale(torch.full((3,), 90.0), torch.full((3,), 60.0))
    patches = pieces.patches(scale(images))
    moments = np.cov(patches.T) if centre else patches.T @ patches / len(patches)
    values = np.linalg.eigvalsh(moments)
    filters = main.whitening_filters(images, scale, 0.01, centre).flatten(1).numpy()
    expected = np.diag(values / (values + 0.01))
    np.testing.assert_allclose(filters @ moments @ filters.T, expected, atol=2e-4)


def test_dirac_filters_pass_their_input_on():
    conv = main.Conv(main.settings(dirac=True), 8, 16, pooled=False)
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


def test_the_loss_and_each_images_error():
    logits, labels = 3 * torch.randn(50, 10), torch.randint(10, (50,))
    logits[0, labels[0]] = 30
    hot = F.one_hot(labels, 10).float()
    soft = hot.lerp(hot.roll(1, 0), 0.01)
    loss, right, _ = main.loss_of(torch.nn.Identity(), logits, soft, 0.2)
    torch.testing.assert_close(loss, pieces.smoothed_loss(logits, soft, 0.2))
    assert right == (logits.argmax(1) == labels).sum()
    belief = logits.softmax(1)[range(50), labels]
    error = main.loss_of(torch.nn.Identity(), logits, hot, 0.09)[2]
    torch.testing.assert_close(error, 1 - (belief / 0.919).clamp(max=1))
    assert error[0] == 0


def test_every_kind_of_tta(tiny):
    run = started(tiny, batch_size=7)  # 40 test images are not a multiple of it
    net, x = run.net.eval().requires_grad_(False), run.scale(tiny.test_images)
    plain, six = net(x), pieces.six_views(net, x)
    torch.testing.assert_close(run.test(tta=2), ((plain + net(x.flip(3))) / 2, plain))
    torch.testing.assert_close(run.test(tta=6)[0], six)
    torch.testing.assert_close(run.test(tta=2, mirror=False)[0], plain)
    ranked = plain.sort(1).values
    unsure = (ranked[:, -1] - ranked[:, -2]).argsort()[:10]
    plain[unsure] = six[unsure]
    torch.testing.assert_close(run.test(tta=6, tta_share=0.25)[0], plain)


def test_the_test_set_never_shapes_the_net(tiny, recipe):
    other = tiny._replace(test_images=255 - tiny.test_images, test_labels=9 - tiny.test_labels)
    a, b = (train(data, recipe, eval_every=1)[0].state_dict() for data in (tiny, other))
    torch.testing.assert_close(a, b, atol=0, rtol=0)
    a, b = (train(data, recipe, validation=0.25)[1] for data in (tiny, other))
    assert a["logits"].equal(b["logits"]) and a["split"] == "validation"
