"""`train`: one run, its clocks and its record."""

import contextlib
import functools
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from speedy_cifar.data.load import as_data
from speedy_cifar.data.selection import Images, fair_to_score
from speedy_cifar.data.sets import SMALLEST, Data, Request, ram
from speedy_cifar.data.splits import UNKNOWN, hashes_of, keys_of
from speedy_cifar.messages import BadInput, counted, escaped, say
from speedy_cifar.recipes.settings import REPLACED_BY, settings
from speedy_cifar.recipes.start import is_whitened, stems_of
from speedy_cifar.recipes.suiting import Plan, plan
from speedy_cifar.runs.assembly import new_run
from speedy_cifar.runs.checkpoints import (
    UNCHECKED,
    Start,
    inherited_settings,
    stored_levels,
    take_over,
    trained_on,
)
from speedy_cifar.runs.device import (
    PRECISIONS,
    Clocks,
    choose_device,
    peak_memory,
    prepare,
    warn_of_idle_gpu,
)
from speedy_cifar.runs.evaluation import Verdicts, failure, finite
from speedy_cifar.runs.pieces import Batch, Watched, names_of
from speedy_cifar.runs.records import COLUMNS, FORMAT, digest
from speedy_cifar.scripts import Hyp, Script, script_of
from speedy_cifar.speed.tuned import Tuned, Tuning

_MOST_STEPS = 10_000_000


def first_classes(classes: Sequence[str]) -> str:
    """Most misreadings of a set show here. A name's control characters do not reach the screen."""
    names = [name if name.isprintable() else repr(name) for name in map(str, classes[:10])]
    return f"{len(classes):,} classes: {', '.join(names)}{', ...' if len(classes) > 10 else ''}"


def describe(changes: Hyp) -> str:
    words = (f"{k}={v:.4g}" if type(v) is float else f"{k}={v}" for k, v in changes.items())
    return " ".join(words) or "defaults"


def _heading(planned: Plan, run_is: str) -> Iterator[str]:
    data, split = planned.images.data, "validation" if planned.h["validation"] else "test"
    sizes = f"{len(data.train_labels):,} training and {len(data.test_labels):,} {split}"
    yield f"{data.name}, {sizes} images | {run_is}"
    yield first_classes(data.classes)
    if labels_from := planned.images.given.labels_from:
        yield f"Labels from {labels_from}"
    for who, changes in planned.setters.items():
        if changes:
            yield f"Set by {who}: {describe(changes)}"


def _remember_images(net: Any, images: Images, seen: Tensor) -> list[str]:
    """The net keeps the hashes of all that it has trained on. Returns notes on its score."""
    brought = trained_on(net)  # by a model of the caller's that was trained before
    if len(brought):
        test_hashes = hashes_of(keys_of(*images.data[2:4]), None)
        if not fair_to_score(images.given, test_hashes, brought).all():
            way_out = "give its checkpoint as start_from, which scores only the others"
            raise BadInput(f"your model has trained on some of the images to be scored; {way_out}")
    net.trained_on = torch.cat([brought, seen, images.hashes]).unique()
    notes = [UNCHECKED] if UNKNOWN in net.trained_on else []
    if count := images.left_out:
        notes.append(f"{count:,} test images are copies of training images, and are not scored.")
    return notes


def table_row(row: dict[str, Any]) -> str:
    cells = {key: "" if value is None else f"{value:{COLUMNS[key]}}" for key, value in row.items()}
    return "  ".join(cell.rjust(len(key)) for key, cell in cells.items())


def _own_random_state() -> contextlib.AbstractContextManager[Any]:
    """A run seeds PyTorch's global generators. This gives the caller's state back afterwards."""
    gpu = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count() if gpu else 0)
    return torch.random.fork_rng(devices, device_type=gpu.type if gpu else "cpu")


def _check_size(script: Script, data: Data, h: Hyp, own: dict[str, Any], dtype: Any) -> None:
    """What cannot fit is refused first: Linux would let it be built, and then kill us."""
    count, channels, *sides = data.train_images.shape
    batch = min(h["batch_size"], count)
    if (steps := round(h["epochs"] * (count // batch))) > _MOST_STEPS:
        problem = f"that makes {steps:,} steps, and {_MOST_STEPS:,} is the most"
        raise BadInput(f"{problem}; lower --epochs, or raise --batch-size")
    if "make_model" in own:
        return
    if batch == 1 and max(sides) * h["start_scale"] < 2 * SMALLEST - 1.5:
        problem = "one image this small leaves BatchNorm a single value"
        raise BadInput(f"{problem}; raise --batch-size to 2 or more")
    weights = 0
    with contextlib.suppress(Exception), torch.device("meta"):  # an edit may need real values
        weights = sum(p.numel() for p in script.SpeedyResNet(h, channels, 2).parameters())
    need = 24 * weights  # with its gradients, momentum, average and a copy for the warm-up
    if need > ram():
        problem = f"a net of {weights:,} weights needs {need / 2**30:.0f} GiB of memory"
        raise BadInput(f"{problem}, and there are {ram() / 2**30:.0f}; lower --width")
    maps = 4 * batch * math.prod(sides) * h["width"] * dtype.itemsize  # a few of the largest
    if data.train_images.is_cpu and maps > ram():
        raise MemoryError("a step cannot fit; lower batch_size")


def _epochs(
    run: Any, rows: Tensor, callback: Any, clocks: Clocks, eval_every: int, verbose: bool
) -> Iterator[dict[str, Any]]:
    """Train on the clock, and yield a row of the table after each epoch."""
    watched, epoch = Watched(run), 0
    while run.step < run.steps and not watched.stopped:
        epoch, seen = epoch + 1, []
        with clocks.on("train"):
            steps = (
                counted(run.epoch(), f"Epoch {epoch}", run.per_epoch) if verbose else run.epoch()
            )
            for ids, logits, losses in steps:
                seen.append((ids, logits.argmax(1), losses))
                if callback:
                    watched.batch = Batch(rows[ids], logits, losses)
                    callback(watched)
                if watched.stopped:
                    break
        ids, answers, losses = map(torch.cat, zip(*seen, strict=True))
        row: dict[str, Any] = dict.fromkeys(COLUMNS)
        row.update(epoch=round(run.step / run.per_epoch, 2), train_seconds=clocks["train"])
        row["train_loss"] = finite(losses.mean().item())
        row["train_accuracy"] = (answers == run.data.train_labels[ids]).float().mean().item()
        if eval_every and epoch % eval_every == 0:  # on no clock
            plain = run.verdicts()
            row["test_loss"], row["accuracy_no_tta"] = plain.loss, plain.accuracy
        yield row


def _facts(run: Any, verdicts: Verdicts) -> dict[str, Any]:
    """The part of a record that the finished run can tell."""
    tuning = getattr(run, "tuning", None) or Tuning(run.net, run.dtype, [])
    return {
        "accuracy": verdicts.accuracy,
        "accuracy_no_tta": run.accuracy(),
        "test_loss": verdicts.loss,
        "steps": run.step,
        "stopped": run.step < run.steps,
        "peak_memory_bytes": peak_memory(run.device),
        "flops": run.count_flops(),
        "compiled": "compiling" in tuning.stages,
        "compile_seconds": tuning.compile_seconds,
        "graphed": tuning.graphed,
        "kernels": tuning.kernels,
        "whitened": any(map(is_whitened, stems_of(run.net))),
        "notes": tuning.notes,
        "data": run.data.name,
        "classes": run.data.classes,
        "train_examples": len(run.data.train_labels),
        "test_examples": len(run.data.test_labels),
        "image_shape": list(run.data.train_images.shape[1:]),
        "scale": [run.mean.flatten().tolist(), run.std.flatten().tolist()],
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__)},
    }


def _own_facts(h: Hyp, names: dict[str, str], rates_by: str | None) -> dict[str, Any]:
    """Which pieces were the caller's. The settings that they replaced are not listed as used."""
    own = {piece: name for piece, name in names.items() if piece != "callback"}
    if rates_by and "rate" not in own:
        own["callback" if rates_by == "callback" else "rate"] = names[rates_by]
    unused = dict.fromkeys(key for piece in own for key in REPLACED_BY.get(piece, ()))
    return {"hyp": h | unused, "own": own, "custom": bool(own)}


def train(
    data: Data | Sequence[Any] | str | Path | None = None,
    recipe: str = "speedy",
    *,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    compile: bool = False,
    make_model: Callable[[int, int], nn.Module] | None = None,
    make_optimizer: Callable[[nn.Module], Any] | None = None,
    callback: Callable[[Any], None] | None = None,
    return_logits: bool = False,
    eval_every: int = 1,
    verbose: bool = True,
    load_seconds: float = 0.0,
    indices: Any = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    augment: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    rate: Callable[[float], float] | None = None,
    start_from: str | Path | None = None,
    script: Any = None,
    **overrides: Any,
) -> tuple[nn.Module, dict[str, Any]]:
    """Train once. Returns the net and the run's record; other keywords override `hyp`.

    `data` is a path, what `load_data` gave, or (images, labels, test images, test labels).
    `indices` are the rows of it to train on, and `start_from` a checkpoint to fine-tune.
    `return_logits` adds `record["logits"]`, (N, classes), and their rows as `record["scored_ids"]`.
    `script` is an edited copy of main.py to train with: its path, or its module.
    `load_seconds`, if the caller timed its own loading, goes on the set-up clock.

    These replace or add to the built-in pieces:
        make_model(channels, classes) -> a module from scaled images to logits
        make_optimizer(net) -> an optimizer, or a list of optimizers and their schedulers
        loss(logits, soft labels) -> (B,)
        augment(scaled images, soft labels) -> the same two, changed
        rate(share of the run that is done) -> share of the peak rate
        callback(run), after every step: see `run.batch`, `run.loss` and `run.stop()`
    """
    own: dict[str, Any] = dict(make_model=make_model, make_optimizer=make_optimizer, loss=loss)
    own |= dict(augment=augment, rate=rate, callback=callback)
    own = {piece: value for piece, value in own.items() if value is not None}
    names = names_of(own)
    script = script_of(script)
    source_hash = script.source_hash
    start = Start.of(start_from) if start_from else None
    if not -(2**63) <= seed < 2**64:
        raise BadInput(f"seed must fit in 64 bits, not {seed}")
    inherited, seen = None, torch.empty(0, dtype=torch.int64)
    if start:
        recipe, inherited = inherited_settings(start.saved["record"], recipe, script)
        own["scale"], names["start_from"] = start.saved["record"]["scale"], str(start.path)
        seen = start.saved["trained_on"]
    settings(recipe, script, **overrides)  # refuse a bad setting before any download
    where, precision = choose_device(device, precision, script)
    if device == "auto" and where.type == "cpu":
        warn_of_idle_gpu()
    clocks, history = Clocks(where, setup=load_seconds), []
    show = functools.partial(print, flush=True) if verbose else lambda *_: None

    with _own_random_state():
        with clocks.on("setup"):
            size, levels = (start.size, stored_levels(start.saved)) if start else (None, None)
            given = as_data(data, Request(size, levels, script=script))
            planned = plan(given, recipe, overrides, script, inherited, indices=indices, seen=seen)
            h, images, name = planned.h, planned.images, prepare(where)
            for line in _heading(planned, f"{recipe} | {name} | {precision} | seed {seed}"):
                show(escaped(line))
            data = images.data.to(where)
            _check_size(script, data, h, own, PRECISIONS[precision])
            torch.manual_seed(seed)
            run = new_run(script, data, h, PRECISIONS[precision], own, compile)
            if start:
                take_over(run.net, start.saved, start.path, data, script)
            notes = _remember_images(run.net, images, seen)
            for note in notes:
                say(note)
            if isinstance(run, Tuned):
                run.warm_up()
        if compile:
            show(f"Compiling took {run.tuning.compile_seconds:.1f} s.")
        if verbose and run.steps < 50:
            say(f"This run has only {run.steps} steps; more --epochs would give it more.")
        with clocks.on("train"):
            run.start(int(seed))
        show("  ".join(COLUMNS))
        for row in _epochs(run, images.trained.to(where), callback, clocks, eval_every, verbose):
            history.append(row)
            show(table_row(row))
        with clocks.on("eval"):
            pieces = run.logits_in_pieces(data.test_images, h["tta"])
            pieces = list(pieces) if return_logits else pieces
            verdicts = Verdicts.of(pieces, data.test_labels)
        facts = _facts(run, verdicts)

    if indices is not None:
        names["indices"] = f"{len(images.trained):,} rows {digest(images.trained.tolist())[:8]}"
    record: dict[str, Any] = dict(format=FORMAT, source_hash=source_hash)
    record |= dict(recipe=recipe, seed=int(seed))
    record |= dict(data_hash=images.fingerprint, split="validation" if h["validation"] else "test")
    record |= dict(left_out=images.left_out, device=name, precision=precision)
    record |= facts | dict(levels=list(given.levels))
    record |= dict(labels=given.labels, labels_from=given.labels_from)
    record |= {f"{clock}_seconds": seconds for clock, seconds in clocks.items()}
    record |= _own_facts(h, names, own.get("rates_by")) | dict(history=history)
    scores = f"{record['accuracy']:.2%} with TTA, {record['accuracy_no_tta']:.2%} without"
    show(f"Accuracy {scores} | {record['flops'] / 1e15:.3g} PFLOP")
    show(" | ".join(f"{clock} {clocks[clock]:.2f} s" for clock in ("train", "eval", "setup")))
    record["failed"], verdict = failure(run, record)
    record["notes"] += [*notes, verdict] if verdict else notes
    if verdict:
        say(verdict)
    if return_logits:
        record |= {"logits": torch.cat(pieces).cpu(), "scored_ids": images.scored.tolist()}
    # Stock tools, such as `parameters_to_vector`, take flat views of the weights.
    return run.net.to(memory_format=torch.contiguous_format).eval(), record
