import numpy as np
import pytest
import torch

import speedy_cifar as sc
from speedy_cifar.scripts import script_of
from tests import oracles
from tests.helpers import SCRIPT, alone, module_of, train, written


def test_whitening_whitens_the_whole_set(demo, recipe):
    images = (demo.train_images[:1500] - 128.0) / 60  # its last part is short
    patches = oracles.patches(images)
    moments = patches.T @ patches / len(patches)
    values = np.linalg.eigvalsh(moments)
    filters = module_of(recipe).whitening(images, {"whiten_images": 0, "whiten_eps": 0.01})
    filters, expected = filters.flatten(1).numpy(), np.diag(values / (values + 0.01))
    np.testing.assert_allclose(filters @ moments @ filters.T, expected, atol=2e-4)


@pytest.mark.stock
def test_the_stem_starts_as_each_whitened_pattern_and_its_negative(tiny, recipe):
    script, data, h = alone(tiny, recipe)
    net, seen = script.make_net(data, h), []
    net.groups.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    net(data.test_images)
    patterns = torch.conv2d(data.test_images, script.whitening(data.train_images, h))
    bias = net.whiten.bias[:, None, None] if recipe == "fast" else 0
    expected = torch.nn.functional.gelu(torch.cat([patterns, -patterns], 1) + bias)
    torch.testing.assert_close(seen[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.stock
def test_a_third_convolution_adds_the_shortcut_before_its_activation():
    group = module_of("96").Group(8, 8, sc.settings("96")).eval()  # BatchNorm now changes nothing
    for conv, gain in ((group.conv1, 1), (group.conv2, 2), (group.conv3, -3)):
        torch.nn.init.dirac_(conv.weight).data.mul_(gain)
    x, silu = torch.randn(2, 8, 6, 6), torch.nn.functional.silu
    first = silu(torch.max_pool2d(x, 2))
    torch.testing.assert_close(group(x), silu(first - 3 * silu(2 * first)))


def test_dirac_filters_pass_their_input_on(recipe):
    h = sc.settings(recipe, dirac=True, width=8, widen_second=2)
    conv, x = module_of(recipe).SpeedyResNet(h).groups[1].conv1, torch.randn(2, 8, 6, 6)
    torch.testing.assert_close(conv(x)[:, :8], x)
    assert conv.weight[8:].count_nonzero() == conv.weight[8:].numel()


@pytest.mark.stock
@pytest.mark.parametrize("form", ["groups=outputs", "groups=2", "dilation=1"])
@pytest.mark.parametrize("side", [1, 3, 5])
def test_the_dirac_start_suits_an_edited_layer(tmp_path, recipe, form, side):
    old = "conv2 = nn.Conv2d(outputs, outputs, kernel_size=3, padding=1, bias=False)"
    new = f"conv2 = nn.Conv2d(outputs, outputs, {side}, padding={side // 2}, bias=False, {form})"
    script = script_of(written(tmp_path / "mine.py", (old, new), recipe=recipe))
    conv = script.SpeedyResNet(script.hyp | {"width": 32}).groups[0].conv2
    torch.testing.assert_close(conv(x := torch.randn(2, 32, 6, 6)), x)


def test_p_norm_acts_on_the_weights_that_each_step_uses(tiny):
    script, data, h = alone(tiny, pnorm=True, both_signs=False, epochs=1)
    net, norms = script.make_net(data, h), []

    def look(net, _):
        for weight, p in ((net.project.weight, 2.2), (net.head.weight, 5)):
            norms.append(weight.detach().abs().pow(p).flatten(1).sum(1))

    net.register_forward_pre_hook(look)
    list(script.train_steps(net, data, h))
    assert len(norms) == 8 and (torch.cat(norms) - 1).abs().max() < 1e-5


@pytest.mark.stock
def test_the_loss(recipe):
    logits, soft = 3 * torch.randn(50, 10), torch.rand(50, 10).softmax(1)
    losses = module_of(recipe).make_criterion({"label_smoothing": 0.09})(logits, soft)
    torch.testing.assert_close(losses.sum(), oracles.smoothed_loss(logits, soft, 0.09))


@pytest.mark.stock
def test_every_kind_of_tta(tiny, recipe):
    script, data, h = alone(tiny, recipe, batch_size=7)  # 7 does not divide 40
    net, x = script.make_net(data, h).eval().requires_grad_(False), data.test_images

    def logits(**changes):
        return script.predict(net, x, h | {"tta_share": 1} | changes)

    plain, six = net(x), oracles.six_views(net, x)
    torch.testing.assert_close(logits(tta=2), (plain + net(x.flip(3))) / 2)
    torch.testing.assert_close(logits(tta=6), six)
    torch.testing.assert_close([logits(tta=1), logits(tta=2, mirror=False)], [plain, plain])
    if recipe == "fast":
        ranked = plain.sort(1).values
        unsure = (ranked[:, -1] - ranked[:, -2]).argsort()[:10]
        plain[unsure] = six[unsure]
        torch.testing.assert_close(logits(tta=6, tta_share=0.25), plain)


def test_evaluating_leaves_the_net_ready_to_train(tiny, recipe):
    script, data, h = alone(tiny, recipe)
    script.predict(net := script.make_net(data, h), data.test_images, h)
    assert all(layer.training for layer in net.modules())


def test_on_an_apple_gpu_the_layout_is_contiguous(tiny, monkeypatch):
    _, data, h = alone(tiny)
    assert not SCRIPT.make_net(data, h).groups[0].conv1.weight.is_contiguous()
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    assert all(weight.is_contiguous() for weight in SCRIPT.make_net(data, h).parameters())


def test_the_test_set_never_shapes_the_net(tiny, recipe):
    other = tiny._replace(test_images=255 - tiny.test_images, test_labels=9 - tiny.test_labels)
    a, b = (train(data, recipe, eval_every=1)[0].state_dict() for data in (tiny, other))
    torch.testing.assert_close(a, b, atol=0, rtol=0)
    a, b = (train(data, recipe, validation=0.25)[1] for data in (tiny, other))
    assert a["logits"].equal(b["logits"]) and a["split"] == "validation"
