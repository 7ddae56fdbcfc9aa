"""Finding CIFAR-10 or CIFAR-100, and downloading it if there is no copy."""

import contextlib
import os
import tempfile
from importlib import import_module
from pathlib import Path

from speedy_cifar.data.formats.cifar import by_the_script
from speedy_cifar.data.readers import read_path
from speedy_cifar.data.sets import Data, Request
from speedy_cifar.messages import BadInput, say
from speedy_cifar.scripts import script_of


def _download(classes: int, mirror: str, cache: Path) -> Path:
    """It unpacks aside and then renames, so that workers that start together spoil nothing."""
    datasets = import_module("torchvision.datasets")
    dataset = datasets.CIFAR10 if classes == 10 else datasets.CIFAR100
    url, folder = f"{mirror}/{dataset.filename}", cache / dataset.base_folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as aside:
            datasets.utils.download_and_extract_archive(url, aside, md5=dataset.tgz_md5)
            with contextlib.suppress(OSError):  # another process may have finished first
                Path(aside, folder.name).rename(folder)
    except Exception as error:
        way_out = "give --data a copy, or try --data demo"
        raise BadInput(f"cannot download {url} ({error}); {way_out}") from error
    return folder


def find_cifar(classes: int, request: Request) -> Data:
    """From the cache, or where torchvision, Keras or a browser left it, or else by a download."""
    script = script_of(request.script)
    cache = script.CACHE.with_name(f"cifar-{classes}")
    keras = Path(os.environ.get("KERAS_HOME") or "~/.keras", "datasets")
    places = [Path(p).expanduser() for p in (".", "data", f"cifar{classes}", "~/data", keras)]
    names = "cifar-100-*" if classes == 100 else "cifar-10-*.tar.gz"
    found = [script.find_cifar10() if classes == 10 else min(cache.glob("cifar*/"), default=None)]
    found += [copy for place in places for copy in sorted(place.glob(names))]
    if copy := next(filter(None, found), None):
        say(f"Reading CIFAR-{classes} from {copy}")
        is_the_scripts = classes == 10 and copy.is_dir()
        return by_the_script(copy, request) if is_the_scripts else read_path(copy, request)
    folder = _download(classes, script.MIRROR, cache)
    # The script finds that folder by itself, and mends anything that it had left half unpacked.
    return by_the_script(None, request) if classes == 10 else read_path(folder, request)
