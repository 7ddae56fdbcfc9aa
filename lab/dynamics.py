"""Train once and record, layer by layer, how the network learns. See docs/lab.md."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from speedy_cifar import identify, load_data, settings, train
from speedy_cifar.command import Parser
from speedy_cifar.hyperparameters import describe, refuse_idle
from speedy_cifar.lab import common
from speedy_cifar.lab.common import whitening_filters
from speedy_cifar.messages import say, show
from speedy_cifar.runs.callback import Run
from speedy_cifar.runs.records import append_result, digest, identity

MOST_CLASSES = 2000  # of a confusion matrix, which grows as their square


def effective_rank(features: Tensor) -> float:
    """exp(entropy) of the singular values of (samples, channels), centred (Roy and Vetterli)."""
    centred = (features - features.mean(0)).double()
    values = torch.linalg.eigvalsh(centred.T @ centred).clamp(min=0).sqrt()
    return float(torch.special.entr(values / values.sum()).sum().exp()) if values.any() else 0.0


def separation(features: Tensor, labels: Tensor) -> float:
    """Accuracy of the nearest class mean: the means from half the images, the score on the rest."""
    features = (features - features.mean(0)) / (features.std(0) + 1e-6)
    known, unknown, classes = features[::2], features[1::2], labels[::2].unique()
    means = torch.stack([known[labels[::2] == label].mean(0) for label in classes])
    return float((classes[torch.cdist(unknown, means).argmin(1)] == labels[1::2]).float().mean())


class Dynamics:
    """A callback for `train`. It only reads, and probes a copy of the net on training images.

    `samples` gets an entry at each of about `count` steps: {"step", "epoch", measure: {layer: x}}.
    """

    def __init__(self, count: int = 30, probe: int = 500) -> None:
        self.count, self.probe = count, probe
        self.samples: list[dict[str, Any]] = []
        self.before: dict[str, Tensor] = {}

    def due(self, run: Run, step: int) -> bool:
        """Just before a blend: after one, the net is the EMA and the update is the blend's pull."""
        every = run.h["ema_every"]
        return (step + 1) % (every * max(1, round(run.steps / self.count / every))) == 0

    @torch.no_grad()
    def __call__(self, run: Run) -> None:
        weights = {
            name: p for name, p in run.net.named_parameters() if p.ndim > 1 and p.requires_grad
        }
        if self.before:
            when = {"step": run.step, "epoch": run.step / run.per_epoch}
            self.samples.append(when | self.of_weights(run, weights) | self.of_features(run))
        due = self.due(run, run.step + 1) and run.step < run.steps
        self.before = {name: p.clone() for name, p in weights.items()} if due else {}

    def of_weights(self, run: Run, weights: dict[str, Any]) -> dict[str, Any]:
        def distance(others: dict[str, Tensor]) -> dict[str, float]:
            shared = (name for name in weights if name in others)
            return {n: float((weights[n] - others[n]).norm() / weights[n].norm()) for n in shared}

        # The loop clears and unscales only the gradients of what the optimizers hold.
        groups = [group for optimizer in run.optimizers for group in optimizer.param_groups]
        held = {p for group in groups for p in group["params"]}
        grads = {name: p.grad for name, p in weights.items() if p in held and p.grad is not None}
        return {
            "weight_norm": {name: float(p.norm()) for name, p in weights.items()},
            "gradient_norm": {name: float(grad.norm()) for name, grad in grads.items()},
            "update_ratio": distance(self.before),
            "ema_distance": distance(run.ema.average),
        }

    def of_features(self, run: Run) -> dict[str, Any]:
        net: Any = copy.deepcopy(run.net).eval()
        found: dict[str, Tensor] = {}
        norms = {n: m for n, m in net.named_modules() if isinstance(m, nn.BatchNorm2d)}
        convs = {n: m for n, m in net.named_modules() if isinstance(m, nn.Conv2d)}
        layers: dict[str, nn.Module] = dict(norms or convs)
        groups = dict(net.named_children())
        if hasattr(net, "whiten") and hasattr(net, "groups"):
            groups = {"whiten": net.whiten} | {f"groups.{i}": g for i, g in enumerate(net.groups)}
        for name, module in (layers | groups).items():

            def keep(_module: nn.Module, _inputs: Any, output: Any, name: str = name) -> None:
                if isinstance(output, Tensor) and output.ndim == 4 and output.isfinite().all():
                    found[name] = output.to("cpu", torch.float32, copy=True)

            module.register_forward_hook(keep)
        stride = max(1, len(run.data.train_labels) // self.probe)
        images, labels = (tensor[::stride][: self.probe] for tensor in run.data[:2])
        run.script.logits_of(net, images, run.h)
        # A layer's features are what its activation lets through: (images x positions, channels).
        active = {n: found[n].relu().movedim(1, -1).flatten(0, 2) for n in layers if n in found}
        pooled = {n: found[n].amax((2, 3)) for n in groups if n in found}
        return {
            "effective_rank": {n: effective_rank(x) / x.shape[1] for n, x in active.items()},
            "dead_channels": {n: float((x.amax(0) == 0).float().mean()) for n, x in active.items()},
            "separation": {n: separation(x, labels.cpu()) for n, x in pooled.items()},
        }


def confusion(labels: Tensor, record: dict[str, Any], classes: int) -> list[list[int]] | None:
    if classes > MOST_CLASSES:
        say(f"The confusion matrix is left out, as there are over {MOST_CLASSES:,} classes.")
        return None
    pairs = labels * classes + record["logits"].argmax(1)
    return pairs.bincount(minlength=classes**2).view(classes, classes).tolist()


def record_run(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    common.add_run_options(parser)
    parser.add_argument("--out", type=Path, default=Path("runs/study"), metavar="DIR")
    args = parser.parse_args(argv)
    changes, dynamics = common.parse_settings(args.set), Dynamics()
    refuse_idle(changes, [settings(**changes)])
    args.out.mkdir(parents=True, exist_ok=True)
    data = load_data(args.data, args.image_size, labels=args.labels)
    how = {key: getattr(args, key) for key in ("seed", "device", "precision", "compile")}
    net, record = train(
        data, callback=dynamics, return_logits=len(data.classes) <= MOST_CLASSES, **how, **changes
    )
    append_result(args.out / "results.jsonl", record)
    images = identify(data, record["hyp"])
    labels = images.data.test_labels
    content = {
        "setting": f"{data.name}, {describe(changes)}, seed {args.seed}",
        "samples": dynamics.samples,
        "classes": data.classes,
        "confusion": confusion(labels, record, len(data.classes)),
        "filters": whitening_filters(net.state_dict()),
    }
    run = identity(record["source_hash"], images.id, record["hyp"], record["precision"], args.seed)
    name = digest([run, record["device"], args.compile])[:8]
    common.write_json(path := args.out / f"dynamics-{name}.json", "dynamics", content)
    show(f"Saved as {path}")


if __name__ == "__main__":
    common.run_command(record_run)
