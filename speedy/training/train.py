# ---- `train`: one run, its clocks and its record -------------------------------------------------

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from speedy.data.arrays import ram
from speedy.data.errors import BadInput
from speedy.data.load import DEMO, DEMO_HYP, _as_data
from speedy.data.progress import progress
from speedy.data.selection import _noted, identify
from speedy.recipe.any_model import _having
from speedy.recipe.data import Data
from speedy.recipe.network import SpeedyResNet
from speedy.recipe.schedule import Schedule
from speedy.recipe.settings import Hyp
from speedy.speed.basics import _escaped, say
from speedy.speed.run import Run
from speedy.training.checkpoints import _inherited, _Start, _stored_levels, _take_over
from speedy.training.checks import _REPLACED_BY, settings
from speedy.training.device import (
    PRECISIONS,
    Clocks,
    _warn_of_idle_gpu,
    choose_device,
    peak_memory,
    prepare,
)
from speedy.training.hooks import _HookedRun
from speedy.training.pieces import _check_pieces, _name_of
from speedy.training.prediction import finite, score
from speedy.training.records import COLUMNS, FORMAT, source_hash


def settings_for(data: Data, recipe: str, overrides: Hyp) -> Hyp:
    return settings(recipe, **(DEMO_HYP if data.name == DEMO else {}) | overrides)


def _first_classes(classes: Sequence[str]) -> str:
    """Most misreadings of a set show here. A name's control characters do not reach the screen."""
    names = [name if name.isprintable() else repr(name) for name in map(str, classes[:10])]
    return f"{len(classes):,} classes: {', '.join(names)}{', ...' if len(classes) > 10 else ''}"


def table_row(row: dict[str, Any]) -> str:
    cells = {key: "" if value is None else f"{value:{COLUMNS[key]}}" for key, value in row.items()}
    return "  ".join(cell.rjust(len(key)) for key, cell in cells.items())


def _own_random_state() -> contextlib.AbstractContextManager[Any]:
    """A run seeds PyTorch's global generators. This gives the caller's state back afterwards."""
    gpu = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count() if gpu else 0)
    return torch.random.fork_rng(devices, device_type=gpu.type if gpu else "cpu")


_MOST_STEPS = 10_000_000


def _check_step_fits(run: Run) -> None:
    pixels = run.schedule.batch * math.prod(run.schedule.size)
    least = 4 * pixels * run.h["width"] * run.dtype.itemsize  # a few of the largest map
    if run.device.type == "cpu" and isinstance(run.net, SpeedyResNet) and least > ram():
        raise MemoryError("a step cannot fit; lower batch_size")  # Linux would kill us silently


def _check_schedule(net: nn.Module, data: Data, h: Hyp) -> None:
    schedule = Schedule(h, data.train_images.shape)
    if schedule.steps > _MOST_STEPS:
        problem = f"that makes {schedule.steps:,} steps, and {_MOST_STEPS:,} is the most"
        raise BadInput(f"{problem}; lower --epochs, or raise --batch-size")
    if schedule.batch == 1 and isinstance(net, SpeedyResNet):
        image = torch.zeros(1, data.train_images.shape[1], *schedule.phase(0).size)
        try:
            copy.deepcopy(net).cpu().train()(image)
        except ValueError as error:
            problem = "one image this small leaves BatchNorm a single value"
            raise BadInput(f"{problem}; raise --batch-size to 2 or more") from error


def _stock_net(h: Hyp, channels: int, classes: int) -> nn.Module:
    """A net that cannot fit is refused first: Linux would let it be built, and then kill us."""
    weights = 0
    with contextlib.suppress(Exception), torch.device("meta"):  # an edit may need real values
        shapes_only = SpeedyResNet(h | {"dirac": False}, channels, classes)  # that start is a loop
        weights = sum(p.numel() for p in shapes_only.parameters())
    need = 24 * weights  # with its gradients, momentum, average and a copy for the warm-up
    if need > ram():
        problem = f"a net of {weights:,} weights needs {need / 2**30:.0f} GiB of memory"
        raise BadInput(f"{problem}, and there are {ram() / 2**30:.0f}; lower --width")
    return SpeedyResNet(h, channels, classes)


def _failure(run: Run, record: dict[str, Any]) -> str | None:
    """Numbers can stay finite and still mean nothing."""
    labels, loss = run.data.test_labels, record["test_loss"]
    rate = "your optimizer's rate" if run.make_optimizer else "--lr and --bias-lr"
    if not run.make_optimizer and not isinstance(run.net, SpeedyResNet):
        rate += " (they suit the stock net; make_optimizer gives yours its own)"
    brief_run = run.step < 20  # it only tries the code out, and BatchNorm's statistics still lag
    even_guess = math.log(len(run.data.classes))
    if loss > even_guess * (100 if brief_run else 10):
        return f"This run blew up: its {record['split']} loss is {loss:.3g}. Lower {rate}."
    guess = int(labels.bincount().max()) / len(labels)  # what the commonest class alone scores
    luck = 2 * math.sqrt(guess * (1 - guess) / len(labels))
    if record["accuracy"] <= guess + luck < 1 and not brief_run:
        problem = f"it scores {record['accuracy']:.1%}, and a constant guess {guess:.1%}"
        if record["accuracy"] + luck > guess + 0.1:  # it may as well have gained ten points
            too_few = f"The {record['split']} set, of {len(labels):,}, is too small to tell"
            return f"{too_few} whether this run learnt: {problem}."
        return f"This run learnt nothing: {problem}. Lower {rate}, or train for longer."
    return None


def _end_early(run: Run, first_step: int) -> None:
    """The epoch's means and the run's FLOPs counted on steps that will not be taken."""
    planned = min(run.schedule.per_epoch, run.schedule.steps - first_step)
    run.totals *= planned / (run.step - first_step)
    run.flops = sum(run._step_flops[run.schedule.phase(step)] for step in range(run.step))
    run.net.eval()


def _epochs(run: Run, clocks: Clocks, eval_every: int, verbose: bool) -> Iterator[dict[str, Any]]:
    """Train on the clock, and yield a row of the table after each epoch."""
    started, stopped = time.perf_counter(), False
    for epoch in range(1, run.schedule.epochs + 1):
        first_step = run.step
        with clocks.on("train"):
            for _ in run.epoch():
                if isinstance(run, _HookedRun):
                    run.after_step()
                    if stopped := run.stopped:
                        _end_early(run, first_step)
                        break
                if verbose:
                    progress("Training", run.step, run.schedule.steps, started)
        loss, right = run.totals.tolist()
        row: dict[str, Any] = dict.fromkeys(COLUMNS)
        row.update(epoch=round(run.step / run.schedule.per_epoch, 2), train_seconds=clocks["train"])
        row.update(train_loss=finite(loss), train_accuracy=right)
        if eval_every and epoch % eval_every == 0:  # on no clock
            plain_logits = run.test(tta=1)[1]
            row["test_loss"], row["accuracy_no_tta"] = score(plain_logits, run.data.test_labels)
        progress("", 1, 1, started)
        yield row
        if stopped:
            return


def _facts(run: Run, logits: Tensor, plain_logits: Tensor) -> dict[str, Any]:
    """The part of a record that the finished run can tell."""
    test_loss, accuracy = score(logits, run.data.test_labels)
    return {
        "accuracy": accuracy,
        "accuracy_no_tta": score(plain_logits, run.data.test_labels)[1],
        "test_loss": test_loss,
        "steps": run.step,
        "stopped": run.step < run.schedule.steps,
        "flops": run.flops,
        "peak_memory_bytes": peak_memory(run.device),
        "compiled": run.compiled,
        "compile_seconds": run.compile_seconds,
        "graphed": bool(run.graphs),
        "kernels": run.kernels,
        "whitened": any(stem.whitened for stem in _having(run.net, "fit_whitening")),
        "notes": run.notes,
        "data": run.data.name,
        "classes": run.data.classes,
        "train_examples": len(run.data.train_labels),
        "test_examples": len(run.data.test_labels),
        "image_shape": list(run.data.train_images.shape[1:]),
        "scale": [values.tolist() for values in run.scale],
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__)},
    }


def _own_facts(
    h: Hyp, own: dict[str, Any], names: dict[int, str], trained: Tensor
) -> dict[str, Any]:
    """Which pieces were the caller's. The settings that they replaced are not listed as used."""
    named = {piece: names.get(id(value), str(value)) for piece, value in own.items()}
    if "indices" in own:
        digest = hashlib.sha256(trained.numpy().tobytes()).hexdigest()[:8]
        named["indices"] = f"{len(trained):,} rows {digest}"
    unused = dict.fromkeys(key for piece in own for key in _REPLACED_BY.get(piece, ()))
    return {"hyp": h | unused, "own": named, "custom": bool(own)}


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
    callback: Callable[[Run], None] | None = None,
    return_logits: bool = False,
    eval_every: int = 1,
    verbose: bool = True,
    load_seconds: float = 0.0,
    indices: Any = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    augment: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    rate: Callable[[float], float] | None = None,
    start_from: str | Path | None = None,
    **overrides: Any,
) -> tuple[nn.Module, dict[str, Any]]:
    """Train once. Returns the net and the run's record; other keywords override `hyp`.

    `data` is a path, what `load_data` gave, or (images, labels, test images, test labels).
    `indices` are the rows of it to train on, and `start_from` a checkpoint to fine-tune.
    `return_logits` adds `record["logits"]`, (N, classes), and their rows as `record["scored_ids"]`.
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
    own |= dict(augment=augment, rate=rate)
    _check_pieces(**own, callback=callback)
    names = {id(piece): _name_of(piece) for piece in (*own.values(), callback)}  # before they run
    start = _Start.of(start_from) if start_from else None
    start_from, saved = start or (None, None)
    own |= dict(indices=indices, start_from=start_from)
    own = {piece: value for piece, value in own.items() if value is not None}
    if not -(2**63) <= seed < 2**64:
        raise BadInput(f"seed must fit in 64 bits, not {seed}")
    if saved:
        recipe, inherited = _inherited(saved["record"], recipe)
        overrides = inherited | overrides
    settings(recipe, **overrides)  # refuse a bad setting before any download
    where, precision = choose_device(device, precision)
    if device == "auto" and where.type == "cpu":
        _warn_of_idle_gpu()
    clocks, history, source = Clocks(where, setup=load_seconds), [], source_hash()
    show = functools.partial(print, flush=True) if verbose else lambda *_: None

    with _own_random_state():
        with clocks.on("setup"):
            data = given = _noted(
                _as_data(data, _stored_levels(saved), start.size if start else None)
            )
            h = settings_for(data, recipe, overrides)
            data, fingerprint, trained, scored, *_ = identify(data, h, indices)
            name, split = prepare(where), "validation" if h["validation"] else "test"
            sizes = f"{len(data.train_labels):,} training and {len(data.test_labels):,} {split}"
            run_is = f"{recipe} | {name} | {precision} | seed {seed}"
            show(f"{_escaped(data.name)}, {sizes} images | {run_is}")
            show(_first_classes(data.classes))
            if given.labels_from:
                show(f"Labels from {_escaped(given.labels_from)}")
            torch.manual_seed(seed)
            build = make_model or functools.partial(_stock_net, h)
            net = build(data.train_images.shape[1], len(data.classes))
            scale = _take_over(net, saved, start_from, data) if saved else None
            _check_schedule(net, data, h)
            usual = net, data.to(where), h, PRECISIONS[precision], make_optimizer
            if callback or own.keys() - {"make_model", "indices"}:
                run: Run = _HookedRun(*usual, own=own, callback=callback, rows=trained, scale=scale)
            else:
                run = Run(*usual)
            _check_step_fits(run)
            run.warm_up(compile)
        if compile:
            show(f"Compiling took {run.compile_seconds:.1f} s.")
        if verbose and run.schedule.steps < 50:
            say(f"This run has only {run.schedule.steps} steps; a smaller --batch-size gives more.")
        with clocks.on("train"):
            run.start(seed)
        show("  ".join(COLUMNS))
        for row in _epochs(run, clocks, eval_every, verbose):
            history.append(row)
            show(table_row(row))
        with clocks.on("eval"):
            logits, plain_logits = run.test()

    record = dict(format=FORMAT, recipe=recipe, seed=int(seed), source_hash=source)
    record |= dict(data_hash=fingerprint, split=split, device=name, precision=precision)
    record |= _facts(run, logits, plain_logits) | dict(levels=list(given.levels))
    record |= dict(
        labels=given.how.labels, labels_from=given.labels_from, read_as=given.how.release
    )
    record |= {f"{clock}_seconds": seconds for clock, seconds in clocks.items()}
    record |= _own_facts(h, own, names, trained) | dict(history=history)
    scores = f"{record['accuracy']:.2%} with TTA, {record['accuracy_no_tta']:.2%} without"
    show(f"Accuracy {scores} | {run.flops / 1e15:.3g} PFLOP")
    show(" | ".join(f"{clock} {clocks[clock]:.2f} s" for clock in ("train", "eval", "setup")))
    if failure := _failure(run, record):
        run._note(failure)  # the record has the same list of notes
    if return_logits:
        record |= {"logits": logits.cpu(), "scored_ids": scored.tolist()}
    return net, record
