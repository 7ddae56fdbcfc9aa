"""A trained net outside the package: `export`, ONNX and PyTorch's own tools."""

import re

import numpy as np
import pytest
import torch

import speedy_cifar as sc
from tests.datasets import arrays
from tests.helpers import ROOT, train


@pytest.mark.parametrize("dtype, low, step", [("uint16", 1000, 8), ("float32", -3, 0.02)])
def test_export_takes_deep_pixels_as_the_set_has_them(dtype, low, step):
    x, y = arrays(40, (12, 12, 3), 2)
    deep = (low + step * x.astype(float)).astype(dtype)
    net, record = train((deep, y))
    as_bytes, raw = (torch.tensor(array).permute(0, 3, 1, 2) for array in (x, deep))
    expected = sc.predict(net, record, as_bytes, tta=1)
    for levels, images in ((None, raw), ((), as_bytes / 255)):
        logits = sc.export(net, record, levels)(images)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_the_manuals_onnx_is_one_file_for_any_batch(tiny, tmp_path, monkeypatch):
    from onnx.reference import ReferenceEvaluator

    net, record = train(tiny, width=4)
    monkeypatch.chdir(tmp_path)
    code = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())[-1]
    exec(code, {"torch": torch, "export": sc.export, "net": net, "record": record})
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]
    model = ReferenceEvaluator("net.onnx")
    for images in (tiny.test_images[:1], tiny.test_images[:3]):
        (logits,) = model.run(None, {"images": (images / 255).contiguous().numpy()})
        np.testing.assert_allclose(logits, sc.predict(net, record, images, tta=1), atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_stock_tools_take_the_trained_net(tiny, recipe, tmp_path):
    import onnx
    from onnx.reference import ReferenceEvaluator
    from torch.nn.utils import parameters_to_vector, prune

    net, record = train(tiny, recipe, width=4)
    expected = sc.predict(net, record, tiny.test_images[:2], tta=1)
    images = tiny.test_images[:2].contiguous() / 255
    torch.onnx.export(sc.export(net, record), (images,), path := f"{tmp_path}/a.onnx", dynamo=False)
    onnx.checker.check_model(path, full_check=True)
    model = ReferenceEvaluator(path)
    (logits,) = model.run(None, {model.input_names[0]: images.numpy()})
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert len(parameters_to_vector(net.parameters())) == sum(p.numel() for p in net.parameters())
    pruned = prune.l1_unstructured(net.groups[1].conv1, "weight", 0.5).weight
    assert (pruned == 0).sum() >= pruned.numel() // 2


def test_an_exported_net_takes_bytes_as_bytes(tiny):
    net, record = train(tiny)
    expected = sc.predict(net, record, tiny.test_images, "cpu", tta=1)
    for images in (tiny.test_images, tiny.test_images / 255):
        torch.testing.assert_close(sc.export(net, record)(images), expected, atol=1e-4, rtol=1e-3)
