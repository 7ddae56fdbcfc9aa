"""Write checkpoints of the mixes of flags that version 0.2 and earlier allowed, and their logits.

python tests/release/pin_mixes.py CHECKOUT_OF_THE_RELEASE tests/release/COMMIT
"""

import contextlib
import importlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from pin import SMALL, write_set

MIXES = {
    "sgd-both-signs": ("speedy", {"both_signs": True, "activation": "silu", "pnorm": True}),
    "sgd-unit-head": ("speedy", {"unit_head": True, "width": 5, "tta": 6, "whiten": False}),
    "muon-projection": ("fast", {"both_signs": False, "mirror": False}),
    "muon-residual": ("fast", {"residual": True, "unit_head": False, "lr": 1e-3, "tta": 2}),
}


def pin(checkout, out):
    sys.path.insert(0, str(checkout))
    release = importlib.import_module(
        "speedy_cifar" if (checkout / "speedy_cifar").exists() else "main"
    )
    logits = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_set(path := "set.npz")
        images = torch.tensor(np.load(path)["x_test"][:3]).permute(0, 3, 1, 2)
        for name, (recipe, changes) in MIXES.items():
            options = SMALL | {"device": "cpu", "precision": "fp32", "tta_share": 1.0} | changes
            net, record = release.train(path, recipe, **options)
            release.save_checkpoint(out / f"mix-{name}.pt", net, record)
            logits[name] = release.predict(net, record, images).tolist()
    (out / "mixes.logits").write_text(json.dumps(logits) + "\n")


if __name__ == "__main__":
    pin(*(Path(word).resolve() for word in sys.argv[1:]))
