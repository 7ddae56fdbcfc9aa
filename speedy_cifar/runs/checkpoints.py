"""Saving a net with its record, and loading it again."""

import io
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from speedy_cifar import migrations
from speedy_cifar.data.sets import Data, Levels
from speedy_cifar.data.splits import UNKNOWN
from speedy_cifar.messages import BadInput, Refusal, blame, brief, say
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.device import kept_random_state
from speedy_cifar.runs.pasted import record_of
from speedy_cifar.runs.prediction import (
    logits_of,
    plain_copy,
    probe_images,
    same_logits,
    stored_settings,
)
from speedy_cifar.runs.records import as_plain, check_record
from speedy_cifar.scripts import Script, known_script, script_for, script_of

UNCHECKED = (
    "The checkpoint does not list all of its training images, "
    "so it could not be checked that this score leaves them out."
)
_FORMAT = 4  # migrations.py reads the earlier ones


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


def _probe(net: nn.Module, record: dict[str, Any], script: Script | None = None) -> Tensor:
    """Logits without TTA and with it. An edited net may fit the weights, but not these."""
    net, images = plain_copy(net), probe_images(record)
    with kept_random_state():
        torch.manual_seed(0)  # for a net that is random in evaluation too
        ways: Any = {"tta": 1}, {}
        return torch.cat(
            [next(logits_of(net, record, images, "cpu", "fp32", script, h)) for h in ways]
        )


def _check(record: Any) -> None:
    needed = "hyp image_shape classes scale precision"
    used_if_there = "recipe own levels labels source_hash".split()  # the rest may be anything
    check_record(record, needed, used_if_there)
    if [len(values) for values in record["scale"]] != [record["image_shape"][0]] * 2:
        raise ValueError("its 'scale' does not match its channels")


def save_checkpoint(path: str | Path, net: Any, record: Any = None) -> None:
    """Give it a net and its record, or else all that `train` or a script's `speedrun` returned."""
    is_pasted = record is None and hasattr(net, "net") and hasattr(net, "h")
    if is_pasted:
        net, record = net.net, record_of(net)
    elif record is None and isinstance(net, tuple):
        net, record = net
    with blame("this record", "save all that `train` or `speedrun` returned"):
        _check(as_plain(record))
    weights = {name: tensor.cpu() for name, tensor in net.state_dict().items()}
    file = io.BytesIO()
    saved = {"format": _FORMAT, "weights": weights, "record": as_plain(record)}
    if len(seen := trained_on(net)):
        saved["trained_on"] = seen
    try:
        saved["probe"] = _probe(net, record)
    except Exception as error:  # a model that needs its GPU must still be saved
        say(f"{path} has no probe ({brief(error)}), so loading it cannot check the net's code.")
    torch.save(saved, file)
    file.seek(0)
    if strange := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise BadInput(f"a checkpoint that holds a {strange[0]} would not load; leave that out")
    if is_pasted:  # a later cell may have defined the net again since
        _restored("this run", saved, None, None)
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
        _check(saved.get("record"))
        saved["trained_on"] = torch.as_tensor(saved.get("trained_on", [UNKNOWN])).long().flatten()
        saved["weights"] = migrations.weights_of(saved)
    return saved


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
    weights = {names.get(_bare(name), name): tensor for name, tensor in weights.items()}
    try:
        net.load_state_dict(migrations.with_folded_projection(weights, names.values()))
    except RuntimeError as error:
        raise _another_net(path, record, script) from error


def _blank_net(record: dict[str, Any], script: Script) -> nn.Module:
    """By the script's `make_net`, since any module may have taken its stock net's place."""
    images, labels = torch.randn(2, *record["image_shape"]), torch.arange(2)
    data = script.Data(images, labels, images, labels, len(record["classes"]))
    with script.set_to(stored_settings(record, script)) as h:
        return script.make_net(data, h)


def _restored(
    path: Any, saved: dict[str, Any], make_model: Any, script: Any
) -> tuple[nn.Module, Script]:
    """A checkpoint's net, and the script that gives the logits that it was saved with."""
    record = saved["record"]
    with blame(path), kept_random_state():
        given = known_script(record) if script is None else script_of(script)
        _, script = script_for(migrations.recipe_of(record), given)
        shape = record["image_shape"][0], len(record["classes"])
        net = make_model(*shape) if make_model else _blank_net(record, script)
        _load_weights(net, saved["weights"], record, path, script)
        if "probe" in saved:  # an old one has only its first row
            if not same_logits(_probe(net, record, script)[: len(saved["probe"])], saved["probe"]):
                raise _another_net(path, record, script)
        elif not make_model:
            say(f"{path} cannot show which code saved it; if that was an edited net, use that one.")
    return net, script


def load_checkpoint(
    path: str | Path, make_model: Callable[[int, int], nn.Module] | None = None, script: Any = None
) -> tuple[nn.Module, dict[str, Any]]:
    saved = read_checkpoint(path)
    net, script = _restored(path, saved, make_model, script)
    script.answer_for(saved["record"].get("source_hash") or "")
    net.trained_on = saved["trained_on"]
    return net.to(memory_format=torch.contiguous_format).eval(), saved["record"]


def require_recipe(recipe: str | None, path: Any, record: dict[str, Any]) -> None:
    if recipe not in (None, its_own := migrations.recipe_of(record), record.get("recipe")):
        problem = f"{path} was trained by the recipe {its_own}, and not by {recipe}"
        raise BadInput(f"{problem}; leave the recipe out")


class Start(NamedTuple):
    """A checkpoint to fine-tune. It is read once, since a run may then save over its file."""

    path: Any
    saved: dict[str, Any]
    recipe: str
    script: Script
    settings: Hyp

    @staticmethod
    def of(path: Any, recipe: str | None, script: Any, make_model: Any = None) -> "Start":
        if isinstance(path, Start):
            return path
        saved = read_checkpoint(path)
        record, its_recipe = saved["record"], migrations.recipe_of(saved["record"])
        require_recipe(recipe, path, record)
        _, script = _restored(path, saved, make_model, script)
        h = stored_settings(record, script)
        if lost := migrations.lost_tricks(record):
            say(f"{path} mixes two recipes, and {script.file} goes on without {', '.join(lost)}.")
        anew = [key for key in ("validation", "subset") if key not in script.hyp]
        return Start(path, saved, its_recipe, script, {k: h[k] for k in h if k not in anew})

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.saved["record"]["image_shape"][1:])

    def take_over(self, net: nn.Module, data: Data) -> None:
        """Put the checkpoint's weights in `net`, which is to train on `data`."""
        path, record = self.path, self.saved["record"]
        weights = {_bare(name): tensor for name, tensor in self.saved["weights"].items()}
        if (channels := record["image_shape"][0]) != data.train_images.shape[1]:
            raise BadInput(f"{path} takes images of {channels} channels; give it such")
        if self.size != data.train_images.shape[2:]:
            then = "x".join(map(str, self.size))
            say(f"{path} learnt from images of {then}, and these are of another size.")
        if list(record["classes"]) != list(data.classes):
            say(f"{data.name} has other classes than {path}, so the last layer starts afresh.")
            fresh = {_bare(name): tensor for name, tensor in net.state_dict().items()}
            last = list(fresh)[-1].rpartition(".")[0]
            weights |= {k: tensor for k, tensor in fresh.items() if k.rpartition(".")[0] == last}
        _load_weights(net, weights, record, path, self.script)
