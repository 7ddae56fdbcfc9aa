"""Saving a net with its record, and loading it again."""

import contextlib
import io
import math
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from speedy_cifar.data.sets import Data, Levels
from speedy_cifar.data.splits import UNKNOWN
from speedy_cifar.messages import BadInput, Refusal, blame, say
from speedy_cifar.recipes.numbers import RECIPES
from speedy_cifar.recipes.settings import defaults, stored_settings
from speedy_cifar.runs.prediction import logits_of, plain_copy, run_for
from speedy_cifar.runs.records import as_plain, check_record
from speedy_cifar.scripts import Hyp, Script, script_of, script_that_made

UNCHECKED = (
    "The checkpoint does not list all of its training images, "
    "so it could not be checked that this score leaves them out."
)
_FORMAT = 2  # in 1, the bias of `fast`'s stem was not its projection's


def write_whole(path: Path, content: bytes) -> None:
    """Afterwards there is the old file or the new one, never half of one."""
    part = path.with_name(f".{os.urandom(4).hex()}.part")  # workers may write at once
    try:
        part.write_bytes(content)
        part.replace(path)
    except OSError as error:
        problem = f"cannot write {path} ({error.strerror})"
        raise OSError(f"{problem}; make room, or use another place") from error
    finally:
        part.unlink(missing_ok=True)


def trained_on(net: nn.Module) -> Tensor:
    """The hashes of the images that a net, or any part of it, is known to have trained on."""
    parts = [vars(layer)["trained_on"] for layer in net.modules() if "trained_on" in vars(layer)]
    return torch.cat([torch.empty(0, dtype=torch.int64), *parts]).unique()


def _probe(net: nn.Module, record: dict[str, Any], script: Any = None) -> Tensor:
    """Logits for one fixed image. Weights can fit an edited net, but these would then differ."""
    # It is faint, since on large inputs all the usual activations are alike.
    pixels = 120 + torch.arange(math.prod(record["image_shape"])) ** 2 % 17
    image = pixels.byte().view(1, *record["image_shape"])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for a net that is random in evaluation too
        return torch.cat([*logits_of(plain_copy(net), record, image, "cpu", "fp32", script, tta=1)])


def save_checkpoint(path: str | Path, net: nn.Module, record: dict[str, Any]) -> None:
    weights = {name: tensor.cpu() for name, tensor in net.state_dict().items()}
    file = io.BytesIO()
    saved = {"format": _FORMAT, "weights": weights, "record": as_plain(record)}
    if len(seen := trained_on(net)):
        saved["trained_on"] = seen
    with contextlib.suppress(Exception):  # a model that needs its GPU must still be saved
        saved["probe"] = _probe(net, record)
    torch.save(saved, file)
    file.seek(0)
    if strange := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise BadInput(f"a checkpoint that holds a {strange[0]} would not load; leave that out")
    write_whole(Path(path), file.getvalue())


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    with blame(path):
        with zipfile.ZipFile(path) as archive:  # `torch.load` does not check the CRCs
            if damaged := archive.testzip():
                raise ValueError(f"its part {damaged} fails its checksum")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if type(saved) is not dict or type(saved.get("format")) is not int:
            raise Refusal("it is not one of our checkpoints; give a file that --save wrote")
        if saved["format"] > _FORMAT:
            raise BadInput(f"{path} is in a newer format; update speedy-cifar")
        if not isinstance(saved.get("weights"), dict):
            raise ValueError("it lacks 'weights'")
        needed = "hyp image_shape classes scale precision"
        used_if_there = ["recipe", "own", "levels", "labels"]  # the other fields may be anything
        check_record(saved.get("record"), needed, used_if_there)
        record = saved["record"]
        if [len(values) for values in record["scale"]] != [record["image_shape"][0]] * 2:
            raise ValueError("its 'scale' does not match its channels")
        saved["trained_on"] = torch.as_tensor(saved.get("trained_on", [UNKNOWN])).long().flatten()
    if saved["format"] == 1:
        for name in [name for name in saved["weights"] if name.endswith(".filters")]:
            stem = name.removesuffix("filters")
            if f"{stem}bias" in saved["weights"]:
                saved["weights"][f"{stem}projection.bias"] = saved["weights"].pop(f"{stem}bias")
    return saved


class Start(NamedTuple):
    """A checkpoint to fine-tune. It is read once, since a run may then save over its file."""

    path: Any
    saved: dict[str, Any]

    @staticmethod
    def of(given: Any) -> "Start":
        return given if isinstance(given, Start) else Start(given, read_checkpoint(given))

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.saved["record"]["image_shape"][1:])


def stored_levels(saved: dict[str, Any] | None) -> Levels:
    """For fine-tuning: the checkpoint's own, if it stretched its pixels or is of the old scale."""
    if not saved:
        return None
    record = saved["record"]
    return (record["levels"] or None) if "levels" in record else ()


def _bare(name: str) -> str:
    """A weight's name, less what `torch.compile` and `DataParallel` add to it."""
    return ".".join(word for word in name.split(".") if word not in ("_orig_mod", "module"))


def _another_net(path: Any, record: dict[str, Any], script: Script) -> BadInput:
    own_model = "make_model" in record["own"] if "own" in record else record.get("custom")
    edited = record.get("source_hash") != script.source_hash
    way_out = "use the script that saved it" if edited else "use its settings, or make_model"
    way_out = "in Python, give the make_model that built it" if own_model else way_out
    return BadInput(f"the weights in {path} are those of another net; {way_out}")


def _load_weights(
    net: nn.Module, weights: dict[str, Any], record: dict[str, Any], path: Any, script: Script
) -> None:
    names = {_bare(name): name for name in net.state_dict()}
    try:
        net.load_state_dict({names.get(_bare(k), k): tensor for k, tensor in weights.items()})
    except RuntimeError as error:
        raise _another_net(path, record, script) from error


def load_checkpoint(
    path: str | Path, make_model: Callable[[int, int], nn.Module] | None = None, script: Any = None
) -> tuple[nn.Module, dict[str, Any]]:
    saved = read_checkpoint(path)
    record = saved["record"]
    script = script_of(script) if script else script_that_made(record)
    with blame(path):
        net = run_for(record, script, make_model).net.to(memory_format=torch.contiguous_format)
        _load_weights(net, saved["weights"], record, path, script)
        if "probe" in saved and not make_model:
            if (_probe(net, record, script) - saved["probe"]).norm() > 1e-3 * saved["probe"].norm():
                raise _another_net(path, record, script)
        elif not make_model:
            say(f"{path} cannot show which code saved it; if that was an edited net, use that one.")
    net.trained_on = saved["trained_on"]
    return net.eval(), record


def take_over(net: nn.Module, saved: dict[str, Any], path: Any, data: Data, script: Script) -> None:
    """For fine-tuning, put a checkpoint's weights in `net`."""
    record, weights = saved["record"], {_bare(k): tensor for k, tensor in saved["weights"].items()}
    if record["image_shape"][0] != data.train_images.shape[1]:
        raise BadInput(f"{path} takes images of {record['image_shape'][0]} channels; give it such")
    if list(record["image_shape"][1:]) != list(data.train_images.shape[2:]):
        then = "x".join(map(str, record["image_shape"][1:]))
        say(f"{path} learnt from images of {then}, and these are of another size.")
    if list(record["classes"]) != list(data.classes):
        say(f"{data.name} has other classes than {path}, so the last layer starts afresh.")
        fresh = {_bare(name): tensor for name, tensor in net.state_dict().items()}
        last_layer = list(fresh)[-1].rpartition(".")[0]
        weights |= {k: tensor for k, tensor in fresh.items() if k.rpartition(".")[0] == last_layer}
    _load_weights(net, weights, record, path, script)


def inherited_settings(record: dict[str, Any], recipe: str, script: Script) -> tuple[str, Hyp]:
    """A checkpoint's recipe and settings, for fine-tuning. Which images train is chosen anew."""
    if recipe not in ("speedy", record.get("recipe")):
        raise BadInput(f"the checkpoint was not trained by the recipe {recipe!r}; leave that out")
    recipe = record["recipe"] if record.get("recipe") in RECIPES else recipe
    stored = stored_settings(record["hyp"], script)
    keys = defaults(script).keys() - {"validation", "subset"}
    return recipe, {key: stored[key] for key in keys}
