"""Changes that cost no time, all varied at once, on validation folds: trial.py DATA WORKER END"""

import contextlib
import io
import json
import random
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from speedy_cifar.runs.evaluation import tempered_loss
from speedy_cifar.scripts import script_of

FACTORS = {
    "whiten_eps": (5e-4, 1e-2),
    "stem_bias": (0.0, 0.6),
    "stem_gain": (1.0, 1.9),
    "norm_gain": (1.0, 1.3),
    "mean_share": (0.0, 0.7),
    "contrast": (0.13, 0.2),
    "label_smoothing": (0.2, 0.3),
    "bias_lr": (47.0, 105.0),
    "lr": (2.0, 3.4),
    "weight_decay": (7.5e-4, 1.35e-3),
    "warmup": (0.1, 0.225),
    "final_lr_ratio": (0.05, 0.2),
    "ema_decay": (0.69, 0.86),
    "logit_scale": (0.13, 0.215),
    "momentum": (0.815, 0.885),
}
script = script_of()
script.hyp.update(stem_bias=0.0, stem_gain=1.0, norm_gain=1.0, mean_share=0.0)


class Net(script.SpeedyResNet):
    def forward(self, images):
        maps = self.groups(F.gelu(self.whiten(images))).flatten(2)
        features = maps.max(2).values + self.mean_share * maps.mean(2)
        return self.head(features) * self.logit_scale


def make_net(data, h, plain=script.make_net):
    net = plain(data, h)
    net.whiten.weight.data *= h["stem_gain"]
    bias = torch.full((24,), h["stem_bias"], device=script.DEVICE)
    net.whiten.bias = torch.nn.Parameter(bias, requires_grad=False)
    net.register_buffer("mean_share", bias.new_tensor(h["mean_share"]))
    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data *= h["norm_gain"]
    return net


script.names.update(SpeedyResNet=Net, make_net=make_net, warm_up=lambda *_: None)
torch.backends.cudnn.benchmark = True
whole = script.load_cifar10(sys.argv[1])
worker, end = int(sys.argv[2]), float(sys.argv[3])
chance, seed = random.Random(worker), 10_000 * (worker + 1)
while time.time() < end:  # each draw is followed by its opposite, on the same fold
    sides, fold = [chance.randrange(2) for _ in FACTORS], chance.randrange(10)
    held = torch.arange(50_000, device=script.DEVICE) // 5000 == fold
    images, labels = whole[:2]
    data = script.Data(images[~held], labels[~held], images[held], labels[held], 10)
    for flip in (0, 1):
        seed += 1
        changes = {key: FACTORS[key][side ^ flip] for key, side in zip(FACTORS, sides, strict=True)}
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                run = script.speedrun(data, seed, eval_every=0, **changes)
        except FloatingPointError:
            print("blew up", changes, file=sys.stderr)
            continue
        every = script.predict(run.net, data.test_images, run.h | {"tta_share": 1.0})
        line = dict(fold=fold, seed=seed, accuracy=run.accuracy, seconds=run.seconds, h=changes)
        line |= dict(accuracy_all=script.accuracy(every, data.test_labels))
        print(json.dumps(line | {"loss": tempered_loss(every, data.test_labels)}), flush=True)
