"""The plain form of each tuned piece, written from the recipes and sharing no code with main.py."""

import numpy as np
import torch
import torch.nn.functional as F


def network(weights, x, fast):
    """SpeedyResNet in training mode: nothing trimmed or folded, PyTorch's own pool."""
    white = F.conv2d(x, weights["stem.filters"])
    if fast:
        x = F.gelu(torch.cat([white, -white], 1) + weights["stem.bias"][:, None, None])
    else:
        x = F.gelu(torch.einsum("oi,bihw->bohw", weights["stem.projection.weight"], white))

    def block(x, group, i):
        x = F.conv2d(x, weights[f"groups.{group}.conv{i}.weight"], padding=1)
        x = F.max_pool2d(x, 2) if i == 1 else x
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
        x = (x - mean) / (variance + 1e-12).sqrt()
        x = x + weights[f"groups.{group}.norm{i}.bias"][:, None, None]
        return F.silu(x) if fast else F.gelu(x)

    for group in range(3):
        x = block(x, group, 1)
        x = block(x, group, 2) + (0 if fast else x)
    return x.amax((2, 3)) @ weights["head.weight"].T / (x.shape[1] if fast else 9)


def crops(image, reach):
    """Every crop of a reflection-padded (C, H, W) image, by (down, right, mirrored)."""
    padded, (height, width) = F.pad(image, (reach,) * 4, mode="reflect"), image.shape[1:]
    found = {}
    for y in range(2 * reach + 1):
        for x in range(2 * reach + 1):
            found[y, x, False] = padded[:, y : y + height, x : x + width]
            found[y, x, True] = found[y, x, False].flip(2)
    return found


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
