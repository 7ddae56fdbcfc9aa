"""Finding CIFAR-10 or CIFAR-100, and downloading it if there is no copy."""

import contextlib
import os
import re
import tempfile
from importlib import import_module
from pathlib import Path

from speedy_cifar.data.formats.cifar import Loader
from speedy_cifar.data.readers import read_path
from speedy_cifar.data.sets import Data, Request
from speedy_cifar.messages import BadInput, say
from speedy_cifar.scripts import Script, script_of


def _download(classes: int, script: Script, cache: Path) -> Path:
    """It unpacks aside and then renames, so that workers that start together spoil nothing."""
    dataset = getattr(import_module("torchvision.datasets"), f"CIFAR{classes}")
    folder = cache / dataset.base_folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as aside:
            script_of().download(f"{script.MIRROR}/{dataset.filename}", aside, dataset.tgz_md5)
            with contextlib.suppress(OSError):  # another process may have finished first
                Path(aside, folder.name).rename(folder)
    except (ValueError, OSError) as error:
        raise BadInput(f"{error}, or try --data demo") from error
    return folder


def _is_a_copy(path: Path) -> bool:
    """By the names of the official files, and not those of a project such as cifar-10-speedrun."""
    version = r"(batches-)?(py|python|bin|binary|mat|matlab)"
    return bool(
        re.fullmatch(rf"cifar-100?-({version}(-target)?|.*\.tar\.gz)(_archive)?", path.name)
    )


def find_cifar(classes: int, request: Request) -> Data:
    """From the cache, or where torchvision, Keras or a browser left it, or else by a download."""
    script = script_of(request.script)
    cache = script.CACHE.with_name(f"cifar-{classes}")
    keras = Path(os.environ.get("KERAS_HOME") or "~/.keras", "datasets")
    places = [Path(p).expanduser() for p in (".", "data", f"cifar{classes}", "~/data", keras)]
    if classes == 10 and (folder := script.find_cifar10()):
        say(f"Reading CIFAR-10 from {folder}")
        return Loader(folder, request).load()
    found = [*cache.glob("cifar*/")] if classes == 100 else []
    found += [copy for place in places for copy in sorted(place.glob(f"cifar-{classes}-*"))]
    if copy := next(filter(_is_a_copy, found), None):
        say(f"Reading CIFAR-{classes} from {copy}")
        return read_path(copy, request)
    folder = _download(classes, script, cache)
    # The script finds that folder by itself, and mends anything that it had left half unpacked.
    return Loader(None, request).load() if classes == 10 else read_path(folder, request)
