"""The way in: a path, a known set's name, or `Dataset`s."""

import os
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from speedy_cifar.data.arrays import make_data
from speedy_cifar.data.demo import demo_data
from speedy_cifar.data.formats.dataset import is_dataset, read_datasets
from speedy_cifar.data.listing import archive_above, without_pattern
from speedy_cifar.data.readers import from_found, read_path
from speedy_cifar.data.sets import MAX_SIDE, SMALLEST, Data, Levels, Request
from speedy_cifar.messages import BadInput, blame, brief, say
from speedy_cifar.scripts import script_of


def _find_cifar(classes: int, request: Request) -> Data:
    """From the cache, or where torchvision, Keras or a browser left it, or else by a download."""
    script, datasets = script_of(request.script), import_module("torchvision.datasets")
    cache = script.CACHE.with_name(f"cifar-{classes}")
    keras = Path(os.environ.get("KERAS_HOME") or "~/.keras", "datasets")
    places = [Path(p).expanduser() for p in (".", "data", f"cifar{classes}", "~/data", keras)]
    names = "cifar-100-*" if classes == 100 else "cifar-10-*.tar.gz"
    found = [script.find_cifar10() if classes == 10 else min(cache.glob("*/"), default=None)]
    found += [copy for place in places for copy in sorted(place.glob(names))]
    if copy := next(filter(None, found), None):
        say(f"Reading CIFAR-{classes} from {copy}")
        return read_path(copy, request)
    archive = datasets.CIFAR10 if classes == 10 else datasets.CIFAR100
    url = f"{script.MIRROR}/{archive.filename}"
    try:
        with FileLock(f"{cache}.lock"):  # of several processes, one downloads and the rest wait
            if not (cache / archive.base_folder).exists():
                # The search above takes no lock, so the folder must appear whole or not at all.
                with TemporaryDirectory(dir=cache.parent) as aside:
                    fetch = datasets.utils.download_and_extract_archive
                    fetch(url, cache, extract_root=aside, md5=archive.tgz_md5)
                    Path(aside, archive.base_folder).rename(cache / archive.base_folder)
    except Exception as error:
        problem = f"cannot download CIFAR-{classes} ({brief(error)})"
        raise BadInput(f"{problem}; give a copy with --data PATH, or try --data demo") from error
    return read_path(cache / archive.base_folder, request)


def is_stored(path: Any) -> bool:
    if not isinstance(path, str | os.PathLike) or path == "demo":
        return False
    path, _ = without_pattern(Path(path).expanduser())
    return path.exists() or bool(archive_above(path))


def load_data(
    path: Any = None,
    image_size: int | tuple[int, ...] = 0,
    levels: Levels = None,
    labels: str | None = None,
    script: Any = None,
) -> Data:
    """Read a set in any known form. No path means CIFAR-10, and "demo" a generated set.

    In place of a path it takes a `Dataset`, or a pair of them for training and testing.
    `levels=record["levels"]` reads 16-bit and float images as that run did.
    `labels` names the column or array that holds the labels, or is "folders".
    If the images are files, the result's `train_paths` and `test_paths` name them.
    """
    sides = (image_size, image_size) if isinstance(image_size, int) else image_size
    size = sides if image_size else None
    if size and not SMALLEST <= min(size) <= max(size) <= MAX_SIDE:
        raise BadInput(f"--image-size must be from {SMALLEST} to {MAX_SIDE}, not {image_size}")
    request = Request(size, levels, None if labels is None else str(labels), script=script)
    if is_stored(path):
        return read_path(Path(path).expanduser(), request).noting(labels=request.labels)
    name = str(path or "cifar10") if isinstance(path, str | os.PathLike | None) else None
    if name not in (None, "demo", "cifar10", "cifar100"):
        raise BadInput(f"--data {path} does not exist; give a folder or a file, cifar100 or demo")
    if request.labels:
        raise BadInput("--labels chooses among the labels of a folder or a file; leave it out")
    if name == "demo":
        return demo_data(Request(size))
    if name:
        return _find_cifar(int(name.removeprefix("cifar")), request)
    datasets = list(path) if isinstance(path, tuple | list) else [path]
    if len(datasets) > 2 or not all(map(is_dataset, datasets)):
        raise BadInput("data must be a path, arrays, or one or two Datasets of (image, label)")
    with blame("your Dataset", "make sure that every item can be read"):
        data = from_found(read_datasets(datasets, size), "your Dataset", request)
    return data.noting(labels_from="its items")


def as_data(data: Any, request: Request) -> Data:
    """Whatever `train` takes for its data."""
    if isinstance(data, Data):
        return data if data.train_paths else data.noting(rows=None)  # ids are rows of this
    if hasattr(data, "train_images"):  # what the script's `load_cifar10` gave
        made = make_data(*data[:4], classes=data.classes, request=request)
        return made.noting(in_order=True)
    if isinstance(data, tuple | list) and not all(map(is_dataset, data)):
        return make_data(*data, request=request)
    return load_data(data, request.size or 0, request.levels, script=request.script)
