"""CIFAR's own files."""

import os
import pickle
from collections import ChainMap
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
import torch

from speedy_cifar.data.arrays import as_labels, make_data
from speedy_cifar.data.listing import Files
from speedy_cifar.data.sets import Data, Request, check_room
from speedy_cifar.messages import BadInput, blame
from speedy_cifar.scripts import script_of


class Pickled:
    """Stands in for NumPy's classes in a pickle, and only notes what they were given."""

    def __init__(self, *args: Any) -> None:
        self.args, self.state = args, None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __int__(self) -> int:
        """Of a NumPy scalar, such as a label in a list that was made from an array."""
        kind, raw = self.args
        return int(np.frombuffer(raw, os.fsdecode(kind.args[0]))[0])


def unpickled_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, Pickled):
        return np.array([int(number) for number in value])
    if value.state:
        _, shape, kind, fortran, raw = value.state
        order: Any = "F" if fortran else "C"
    else:  # protocol 5
        raw, kind, shape, order = value.args
    return np.frombuffer(raw, os.fsdecode(kind.args[0])).reshape(shape, order=order)


class SafeUnpickler(pickle.Unpickler):
    """A pickle runs code only through the names that it looks up, and here it gets stand-ins."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = ("ndarray", "dtype", "scalar", "_reconstruct", "_frombuffer")
        if module.split(".")[0] == "numpy" and name in allowed:
            return type("Pickled", (Pickled,), {})  # its own copy, as a pickle can alter a class
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: text.encode("latin1")
        raise ValueError(f"its pickle asks for {module}.{name}, which is not allowed")


def unpickle(file: IO[bytes]) -> dict[str, Any]:
    return {os.fsdecode(k): v for k, v in SafeUnpickler(file, encoding="bytes").load().items()}


CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()
BATCHES = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
CIFARS = [  # classes, files with the test set last, and the file of class names
    (10, [f"{batch}.bin" for batch in BATCHES], "batches.meta.txt"),
    (10, BATCHES, "batches.meta"),
    (10, [f"{batch}.mat" for batch in BATCHES], "batches.meta.mat"),
    (100, ["train.bin", "test.bin"], "fine_label_names.txt"),
    (100, ["train", "test"], "meta"),
    (100, ["train.mat", "test.mat"], "meta.mat"),
]


def cifars_among(files: Files) -> list[tuple[PurePath, Any]]:
    """Each one's folder and layout. Any dataset may have a train.mat, so that needs meta.mat."""
    found = [(file.parent, layout) for layout in CIFARS for file in files if file.name in layout[1]]
    return [
        (f, layout) for f, layout in found if layout[2] != "meta.mat" or f / "meta.mat" in files
    ]


def _is_the_scripts(folder: PurePath, parts: list[str]) -> bool:
    """A script reads CIFAR-10 from a folder: the binary version, or the official pickles."""
    if len(parts) != len(BATCHES) or not Path(folder).is_dir():
        return False
    datasets = import_module("torchvision.datasets")
    name, md5 = datasets.CIFAR10.train_list[0]
    return parts[0].endswith(".bin") or datasets.utils.check_integrity(folder / name, md5)


def from_script(loaded: Any, request: Request, names: Sequence[str] = CLASSES) -> Data:
    """What a script's `load_cifar10` gave, as bytes again, by which images are known."""
    mean, std = (part.cpu() for part in loaded.scale or torch.tensor([0.0, 1.0]))
    arrays = []
    for images, labels in (loaded[:2], loaded[2:4]):
        pixels = images.cpu().mul(std).add_(mean)
        as_bytes = pixels.add(0.5).clamp_(0, 255).byte()
        if pixels.sub_(as_bytes).abs_().max() > 0.01:
            problem = "the images of load_cifar10 are not bytes that its `scale` has scaled"
            raise BadInput(f"{problem}; make that edit in `batches`, or in the net")
        arrays += [as_bytes, labels]
    classes = names if loaded.classes == len(names) else [str(i) for i in range(loaded.classes)]
    data = make_data(*arrays, classes=classes, name="CIFAR-10", request=request)
    own_std, own_mean = torch.std_mean(loaded.train_images, (0, 2, 3))
    is_usual = max(own_mean.abs().max(), (own_std - 1).abs().max()) < 1e-4
    scale = (
        None if is_usual else [part.flatten().expand_as(own_std).tolist() for part in (mean, std)]
    )
    return data.noting(labels_from="its batches' labels", in_order=True, scale=scale)


def _class_names(opener: Any, meta: PurePath, count: int) -> list[str]:
    with blame(meta), opener() as file:
        if meta.suffix == ".txt":
            names = filter(None, map(str.strip, file.read().decode("utf-8-sig").splitlines()))
        else:
            names = _contents(file, meta)["label_names" if count == 10 else "fine_label_names"]
        if len(classes := [*map(os.fsdecode, names)]) != count:
            raise ValueError(f"it has {len(classes)} class names, not {count}")
    return classes


def _contents(file: IO[bytes], path: PurePath) -> dict[str, Any]:
    """Of a file of the Python version or the Matlab one."""
    if path.suffix == ".mat":
        return import_module("scipy.io").loadmat(file, squeeze_me=True)
    return unpickle(file)


class Loader:
    """A script's `load_cifar10`, so that an edit of it counts under every flag."""

    def __init__(self, folder: PurePath | None, request: Request) -> None:
        self.folder, self.request, self.script = folder, request, script_of(request.script)
        self._keys: set[str] = set()  # of `hyp`, that it has read
        self._latest: tuple[dict[str, Any], Data] | None = None

    def load(self) -> Data:
        keys, script = self._keys, self.script

        class Watched(ChainMap):
            def __getitem__(self, key: str) -> Any:
                keys.add(key)
                return super().__getitem__(key)

        try:  # the run chooses its device later
            with script.defining(DEVICE=torch.device("cpu"), hyp=Watched(script.hyp)):
                loaded = script.load_cifar10(self.folder)
            data = from_script(loaded, self.request, self._names())
        except (ValueError, OSError) as error:
            raise BadInput(str(error)) from error
        if not keys:
            return data
        self._latest = dict(script.hyp), data
        return data.noting(loaded_by=self)

    def _names(self) -> list[str]:
        meta = Path(self.folder or "", "batches.meta.txt")
        if self.folder and meta.exists():
            return _class_names(lambda: meta.open("rb"), meta, 10)
        return CLASSES

    def under(self, h: dict[str, Any]) -> Data:
        """The dataset as a run with these settings would have loaded it."""
        assert self._latest
        if any(h[key] != self._latest[0].get(key) for key in self._keys & h.keys()):
            with self.script.set_to(h):
                self.load()
        return self._latest[1]


def read_cifar(files: Files, folder: PurePath, layout: Any, request: Request) -> Data:
    """A binary record is a label (two in CIFAR-100), then 1,024 red, green and blue bytes each."""
    (count, parts, meta), images, labels = layout, [], []
    fine, record = ("", 3073) if count == 10 else ("fine_", 3074)
    # A small archive can hold a huge file, so go by the listed sizes before any is read.
    lengths = {part: getattr(files.get(folder / part), "size", 0) for part in (*parts, meta)}
    longest = max(lengths, key=lengths.__getitem__)
    if lengths[longest] > 2**30:  # the real sets have 0.17 GiB in all
        raise BadInput(f"{folder / longest} is far too long for CIFAR; replace it")
    check_room(folder, sum(lengths.values()) // record, (3, *(request.size or (32, 32))))
    if _is_the_scripts(folder, parts):
        return Loader(folder, request).load()
    for path in (folder / part for part in parts):
        with blame(path):
            if path not in files:
                raise ValueError("it is missing")
            with files[path]() as file:
                if path.suffix != ".bin":
                    batch = _contents(file, path)
                    pixels, numbers = map(unpickled_array, (batch["data"], batch[f"{fine}labels"]))
                elif len(raw := file.read()) % record or not raw:
                    raise ValueError(f"its {len(raw):,} bytes are not whole records")
                else:
                    rows = np.frombuffer(raw, np.uint8).reshape(-1, record)
                    pixels, numbers = rows[:, -3072:], rows[:, -3073]
            if strays := sorted(set(as_labels(numbers).tolist()) - set(range(count))):
                raise ValueError(f"label {strays[-1]} is out of range")
            images.append(pixels.reshape(len(numbers), 3, 32, 32))
            labels.append(numbers)
    full = [10_000] * 6 if count == 10 else [50_000, 10_000]
    whole = [len(part) == length for part, length in zip(labels, full[-len(parts) :], strict=True)]
    if any(whole) and not all(whole):  # a cut can fall between two records
        raise BadInput(f"{folder / parts[whole.index(False)]} has the wrong length; replace it")
    classes = CLASSES if count == 10 else [str(i) for i in range(count)]
    if folder / meta in files:
        classes = _class_names(files[folder / meta], folder / meta, count)
    arrays = [images[-1], labels[-1]]
    if len(parts) > 1:  # --load may have only a test file
        arrays = [np.concatenate(images[:-1]), np.concatenate(labels[:-1]), *arrays]
    data = make_data(*arrays, classes=classes, name=f"CIFAR-{count}", request=request)
    source = f"its batches' {fine.replace('_', ' ')}labels"
    return data.noting(labels_from=source, in_order=count == 10)
