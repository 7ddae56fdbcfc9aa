"""`train`: one run of a script's `speedrun`, and its record."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from speedy_cifar.data.load import as_data
from speedy_cifar.data.selection import Images, fair_to_score
from speedy_cifar.data.sets import Data, first_classes
from speedy_cifar.data.splits import UNKNOWN, hashes_of, keys_of
from speedy_cifar.files_read import noted_in
from speedy_cifar.hyperparameters import REPLACED_BY, describe, full_settings, package_settings
from speedy_cifar.messages import BadInput, escaped, say, show
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.checkpoints import UNCHECKED, Start, stored_levels, trained_on
from speedy_cifar.runs.components import names_of
from speedy_cifar.runs.device import (
    PRECISIONS,
    choose_device,
    kept_random_state,
    now,
    peak_memory,
    prepare,
)
from speedy_cifar.runs.evaluation import ImageScores, failure, tempered_loss
from speedy_cifar.runs.flops import count_flops
from speedy_cifar.runs.limits import check_size
from speedy_cifar.runs.loop import Loop
from speedy_cifar.runs.models import is_fitted, own_model, whitening_layers
from speedy_cifar.runs.plan import MIRROR_ADVICE, Plan, plan
from speedy_cifar.runs.records import FORMAT, digest, provenance, weights_hash
from speedy_cifar.runs.scaling import for_script
from speedy_cifar.scripts import script_for


def _heading(planned: Plan, split: str, run_is: str) -> Iterator[str]:
    data = planned.images.data
    sizes = f"{len(data.train_labels):,} training and {len(data.test_labels):,} {split}"
    yield f"{data.name}, {sizes} images | {run_is}"
    yield first_classes(data.classes)
    if labels_from := planned.images.given.labels_from:
        yield f"Labels from {labels_from}"
    for who, changes in planned.setters.items():
        if changes:
            yield f"Set by {who}: {describe(changes)}"
    if "mirror" in planned.setters["the data"]:
        yield MIRROR_ADVICE


def _remember_images(net: Any, images: Images, hashes: Tensor) -> None:
    """The net keeps the hashes of all that it has trained on: these, and any that it brings."""
    brought = trained_on(net)  # by a model of the caller's that was trained before
    if len(brought):
        test_hashes = hashes_of(keys_of(*images.data[2:4]), images.data.sources[1])
        if not fair_to_score(images.given, test_hashes, brought).all():
            way_out = "give its checkpoint as start_from, which scores only the others"
            raise BadInput(f"your model has trained on some of the images to be scored; {way_out}")
        hashes = torch.cat([brought, hashes]).unique()
    net.trained_on = hashes


def _notes_on_the_score(net: nn.Module, images: Images) -> list[str]:
    notes = [UNCHECKED] if UNKNOWN in trained_on(net) else []
    if count := images.left_out:
        copies = "copies or near copies of training images"
        notes.append(f"{count:,} test images are {copies}, and are not scored.")
    return notes


def _facts(loop: Loop, result: Any, data: Any) -> dict[str, Any]:
    """The part of a record that the finished run can tell."""
    net, run, device = result.net, loop.run, data.test_images.device
    assert run
    scores = ImageScores.of([result.logits], data.test_labels)
    optimizer_steps = 0 if "make_optimizer" in loop.own else run.step
    return loop.speed.facts(device) | {
        "compile_seconds": loop.warm_up_seconds if loop.speed.compile else 0.0,
        "accuracy": float(result.accuracy),
        "test_loss": scores.loss,
        "tempered_loss": tempered_loss(result.logits, data.test_labels),
        "steps": run.step,
        "stopped": run.stopped and run.step < run.steps,
        "peak_memory_bytes": peak_memory(device),
        "flops": count_flops(loop.script, net, run.h, loop.components.passes, optimizer_steps),
        "whitened": any(map(is_fitted, whitening_layers(net))),
        "weights_hash": weights_hash(net),
        "train_seconds": result.history[-1]["train_seconds"],
        "eval_seconds": result.eval_seconds,
        "history": result.history,
    }


def _own_facts(h: Hyp, names: dict[str, str], rates_by: str | None) -> dict[str, Any]:
    """Which pieces were the caller's. The settings that they replaced are not listed as used."""
    own = {piece: name for piece, name in names.items() if piece != "callback"}
    if rates_by and "rate" not in own:
        own["callback" if rates_by == "callback" else "rate"] = names[rates_by]
    unused = {key: None for piece in own for key in REPLACED_BY.get(piece, ()) if key in h}
    return {"hyp": h | unused, "own": own, "custom": bool(own)}


def train(
    data: Data | Sequence[Any] | str | Path | None = None,
    recipe: str | None = None,
    *,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    compile: bool = False,
    make_model: Callable[[int, int], nn.Module] | None = None,
    make_optimizer: Callable[[nn.Module], Any] | None = None,
    callback: Callable[[Any], None] | None = None,
    return_logits: bool = False,
    eval_every: int | None = None,
    verbose: bool = True,
    load_seconds: float = 0.0,
    indices: Any = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    augment: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    rate: Callable[[float], float] | None = None,
    start_from: str | Path | None = None,
    script: Any = None,
    hyp: Hyp | None = None,
    image_size: int | tuple[int, int] = 0,
    **overrides: Any,
) -> tuple[nn.Module, dict[str, Any]]:
    """Train once. Returns the net and the run's record; other keywords override `hyp`.

    `data` is a path, what `load_data` gave, or (images, labels, test images, test labels).
    `image_size` resizes its images, as --image-size does.
    `indices` are the rows of it to train on, and `start_from` a checkpoint to fine-tune.
    `return_logits` adds `record["logits"]`, (N, classes), and their rows as `record["scored_ids"]`.
    `script` is an edited main.py or fast.py to train with: its path, or a notebook's `globals()`.
    `hyp` has more overrides, for a key of the script's that is named like one of these arguments.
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
    names, overrides = names_of(own), (hyp or {}) | overrides
    if not -(2**63) <= (seed := int(seed)) < 2**64:
        raise BadInput(f"seed must fit in 64 bits, not {seed}")
    start = Start.of(start_from, recipe, script, make_model) if start_from else None
    recipe, script = (start.recipe, start.script) if start else script_for(recipe, script)
    inherited = start.settings if start else {}
    seen = start.saved["trained_on"] if start else torch.empty(0, dtype=torch.int64)
    script.require_trainable()
    if "image_size" in script.hyp and image_size:  # an edited copy's own key comes first
        overrides, image_size = overrides | {"image_size": image_size}, 0
    h = full_settings(recipe, script, overrides, inherited)  # refuse a bad one before any download
    where, precision = choose_device(device, precision, script)
    name, started = prepare(where), now(where)
    arguments: Hyp = {"precision": precision}
    if eval_every is not None:
        arguments["eval_every"] = eval_every

    with kept_random_state(), torch.autocast(where.type, enabled=False):
        size, levels = (start.size, stored_levels(start.saved)) if start else (0, None)
        with script.set_to(h):  # its loader may read them
            given = as_data(data, image_size, size, levels, script)
        planned = plan(given, recipe, script, overrides, inherited, indices=indices, seen=seen)
        h, images, switches = planned.h, planned.images, package_settings(planned.h, script)
        dtype = PRECISIONS[precision]
        check_size(script, images.data, h, bool(make_model), where.type == "cpu" and dtype)
        scale = start.saved["record"]["scale"] if start else images.given.scale
        on_device, scale = for_script(script, images.data, where, scale)
        loop = Loop(script, own, switches, compile)
        if make_model:
            loop.model, planned.setters["your model"] = own_model(make_model, on_device, seed, h)
            h |= planned.setters["your model"]
        split = "validation" if switches["validation"] else "test"
        if verbose:
            show(*map(escaped, _heading(planned, split, f"{recipe} ({script.file}) | {name}")))
        hashes = torch.cat([seen, images.hashes]).unique()  # here, it is off the training clock

        def before_training(net: nn.Module) -> None:
            if start:
                start.take_over(net, images.data)
            _remember_images(net, images, hashes)

        loop.rows, loop.verbose = images.trained.to(where), verbose
        loop.before_training = before_training
        with script.set_to(h | arguments) as hyp:
            if verbose and (steps := script.schedule(on_device, hyp)[1]) < 50:
                say(f"This run has only {steps} steps; more --epochs would give it more.")
            setup_seconds = load_seconds + now(where) - started
            # A script may read a file only in its first run. A callback's files are not its own.
            with noted_in(dict(script.files) if own else script.files, script.folder) as files:
                result, accuracy_no_tta = loop.speedrun(on_device, seed)
            facts = _facts(loop, result, on_device) | {"accuracy_no_tta": accuracy_no_tta}
        setup_seconds += loop.warm_up_seconds

    for note in (notes := _notes_on_the_score(result.net, images)):
        say(note)
    if start:
        names["start_from"] = str(start.path)
    if indices is not None:
        names["indices"] = f"{len(images.trained):,} rows {digest(images.trained.tolist())[:8]}"
    record: dict[str, Any] = dict(format=FORMAT, recipe=recipe)
    record |= dict(seed=seed, split=split, device=name, precision=precision, scale=scale)
    record |= provenance(script) | {"files": dict(files)}
    record |= images.facts | facts | dict(setup_seconds=setup_seconds)
    assert loop.run
    h = {key: loop.run.h.get(key, value) for key, value in h.items()}  # as the loop got them
    record |= _own_facts(h, names, loop.components.rates_by)
    work = f" | {record['flops'] / 1e15:.3g} PFLOP" if record["flops"] else ""
    compiling = f" ({record['compile_seconds']:.1f} s compiling)" if compile else ""
    clocks = f"eval {result.eval_seconds:.2f} s | setup {setup_seconds:.2f} s{compiling}"
    if verbose:
        show(f"Accuracy {record['accuracy_no_tta']:.2%} without TTA{work} | {clocks}")
    record["failed"], verdict = failure(images.data.test_labels, record)
    record["notes"] += [*notes, verdict] if verdict else notes
    if verdict:
        say(verdict)
    if return_logits:
        record |= {"logits": result.logits.cpu(), "scored_ids": images.scored.tolist()}
    # Stock tools, such as `parameters_to_vector`, take flat views of the weights.
    return result.net.to(memory_format=torch.contiguous_format).eval(), record
