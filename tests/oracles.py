"""Independent checks of single pieces, sharing no code with the scripts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F


def crops(image, reach):
    """Every crop of a reflection-padded (C, H, W) image, by (down, right, mirrored)."""
    padded, (height, width) = F.pad(image, (reach,) * 4, mode="reflect"), image.shape[1:]
    found = {}
    for y in range(2 * reach + 1):
        for x in range(2 * reach + 1):
            found[y, x, False] = padded[:, y : y + height, x : x + width]
            found[y, x, True] = found[y, x, False].flip(2)
    return found


def check_cutmix(images, targets):
    """Of 200 images, where image i was all of the value i, and of the class i % 10."""
    corners = set()
    for i, (image, target) in enumerate(zip(images, targets, strict=True)):
        ys, xs = (image[0] != i).nonzero().T
        assert (len(ys), ys.max() - ys.min(), xs.max() - xs.min()) == (9, 2, 2)
        (donor,) = image[:, ys, xs].unique().long()
        assert target[donor % 10] == pytest.approx(9 / 1024)
        assert target[i % 10] == pytest.approx(1 - 9 / 1024)
        corners |= {int(ys.min()), int(xs.min())}
    assert corners == set(range(30))


def check_jitter(seen, plain):
    """Of 400 images: each is shifted by up to 0.14, and then stretched by up to 0.13."""
    seen, plain = seen.flatten(1), plain.flatten(1)
    gain = seen.std(1) / plain.std(1)
    shift = seen / gain[:, None] - plain
    assert shift.std(1).max() < 1e-5
    for values, reach in ((gain - 1, 0.13), (shift[:, 0], 0.14)):
        assert (-values.min(), values.max()) == pytest.approx((reach, reach), abs=0.004)


def patches(images):
    return F.unfold(images.double(), 2).transpose(1, 2).flatten(0, 1).numpy()


def smoothed_loss(logits, targets, smoothing):
    soft = targets * (1 - smoothing) + smoothing / targets.shape[1]
    return -(soft * logits.log_softmax(1)).sum()


def newton_schulz(matrix):
    """Three steps act on the singular values alone, as this polynomial."""
    u, s, vt = np.linalg.svd(matrix.double().numpy(), full_matrices=False)
    s = s / np.linalg.norm(s)
    for _ in range(3):
        s = 3.4576 * s - 4.7391 * s**3 + 2.0843 * s**5
    return torch.from_numpy(u * s @ vt).float()


def six_views(net, x):
    def both(x):
        return (net(x) + net(x.flip(3))) / 2

    padded = F.pad(x, (1, 1, 1, 1), mode="reflect")
    return both(x) / 2 + both(padded[:, :, :-2, :-2]) / 4 + both(padded[:, :, 2:, 2:]) / 4
