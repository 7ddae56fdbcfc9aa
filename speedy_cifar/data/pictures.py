"""Data from image files."""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from speedy_cifar.data.arrays import (
    as_images,
    as_labels,
    as_number,
    assembled,
    levels_between,
    number_classes,
    rescaled,
)
from speedy_cifar.data.listing import DATA_FILE, Files
from speedy_cifar.data.sets import Data, Request, check_room
from speedy_cifar.data.split_names import choose_splits
from speedy_cifar.data.splits import pixel_hashes, short_hash
from speedy_cifar.messages import BadInput, brief, counted, say

UNRESIZED: Any = object()  # in the `info` of a picture that we have shrunk: its hash before that


@contextlib.contextmanager
def _opened(opener: Callable[[], Any]) -> Iterator[Image.Image]:
    """An opener gives a file, or a picture if it is a Dataset's."""
    source = opener()
    if isinstance(source, Image.Image):
        yield source
    else:
        with source, Image.open(source) as picture:
            yield picture


def is_deep(picture: Image.Image) -> bool:
    return picture.mode[0] in "IF"  # 16-bit and float grey, which Pillow would clip


_MISREAD = "Pillow misreads deep bands that are stored apart; interleave them, or use an .npz"


def _is_misread(picture: Any) -> bool:
    """Pillow takes the 16-bit planes of an uncompressed TIFF for 8-bit ones, which gives noise."""
    tags = getattr(picture, "tag_v2", {})  # 258: a sample's bits; 277: how many; 284: their order
    in_planes = tags.get(284) == 2 and tags.get(277, 1) > 1
    return in_planes and max(tags.get(258, [1])) > 8 and not picture.use_load_libtiff


def _losses(picture: Any) -> list[str]:
    """What Pillow leaves out of this file, with a place for its name."""
    decoder, *_, arguments = (getattr(picture, "tile", None) or [("", "")])[0]
    deep_ppm = decoder.startswith("ppm") and isinstance(arguments, tuple) and arguments[-1] > 255
    losses = []
    if not is_deep(picture) and (deep_ppm or re.search(";16[BLN]", str(arguments))):
        losses.append(
            "Pillow drops the low byte of 16-bit colour, as in {}; an .npz would keep it."
        )
    if picture.format != "MPO" and getattr(picture, "is_animated", False):  # a phone adds previews
        losses.append("Only the first page of each file is used, as of {}; an .npz would keep all.")
    return losses


def pixels_of(picture: Image.Image, channels: int, levels: Sequence[float]) -> Tensor:
    """(1, C, H, W) uint8, at its own size."""
    picture = ImageOps.exif_transpose(picture)
    if is_deep(picture):
        usual = () if picture.mode == "F" else (0, 65535)
        values, _ = as_images(np.asarray(picture)[None], None, levels or usual)
        picture = Image.fromarray(values[0, 0].numpy())
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    pixels = np.atleast_3d(np.array(picture.convert("L" if channels == 1 else "RGB")))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None]


def read_picture(file: Any, shape: Sequence[int], levels: Sequence[float] = ()) -> Tensor:
    """A file or PIL image as a viewer shows it -> (C, H, W) uint8. `levels` are a record's."""
    is_open = isinstance(file, Image.Image)
    with contextlib.nullcontext(file) if is_open else Image.open(file) as picture:
        if _is_misread(picture):
            raise BadInput(f"cannot use {getattr(file, 'name', 'this file')}: {_MISREAD}")
        return rescaled(pixels_of(picture, shape[0], levels), tuple(shape[1:]))[0]


def _each_picture(
    files: Files, label: str, problems: dict[Any, str], look: Callable[[Any, Image.Image], None]
) -> None:
    """`look` at each in turn; a tar reads best in order. Those that fail are put in `problems`."""
    for file in counted(files, label):
        try:
            if file not in problems:
                with _opened(files[file]) as picture:
                    look(file, picture)
        except UnidentifiedImageError:
            problems[file] = "it is not an image that Pillow can read"
        except Exception as error:
            problems[file] = brief(error)


def _refuse_unreadable(problems: dict[Any, str]) -> None:
    if problems:
        named = ", ".join(f"{file} ({problem})" for file, problem in problems.items())
        raise BadInput(f"cannot use {named}; replace or remove each")


def only_pictures(files: Files) -> Files:
    """By their suffixes, and where those say nothing, by their first bytes."""
    suffixes = {*Image.registered_extensions(), ".heic", ".jxl", ".svg"} - {".h5", ".pdf"}
    unknown = {
        file: opener for file, opener in files.items() if file.suffix.lower() not in suffixes
    }
    others: dict[Any, str] = {file: "" for file in unknown if DATA_FILE.search(file.name)}
    _each_picture(unknown, "Listing", others, lambda *_: None)
    return {file: opener for file, opener in files.items() if file not in others}


def without_masks(pictures: Files, ending: str) -> Files:
    """Those whose names have this ending, less any x_mask.png that lies beside its x.jpg."""
    stems = {file.with_suffix("") for file in pictures}

    def is_a_mask(file: PurePath) -> bool:
        named = re.fullmatch(r"(?i)(.+)[-_. ](mask|seg|segmentation)(_\d+)?", file.stem)
        return bool(named and file.with_name(named[1]) in stems)

    chosen = (file for file in pictures if file.name.lower().endswith(ending))
    return {file: pictures[file] for file in chosen if ending or not is_a_mask(file)}


def refuse_twins(path: Path, files: Collection[PurePath]) -> None:
    """x.jpg with x.png beside it, all through a set, is photos with their masks."""
    stems = Counter(file.with_suffix("") for file in files)
    twins = [file for file in files if stems[file.with_suffix("")] > 1]
    if len(twins) > len(files) / 2:
        a, b, *_ = (file for file in twins if file.with_suffix("") == twins[0].with_suffix(""))
        problem = f"{path} has pairs such as {a.name} and {b.name}, like photos and their masks"
        way_out = f"choose with --data '{path}/*{a.suffix}' or '{path}/*{b.suffix}'"
        raise BadInput(f"{problem}; {way_out}")


def _headers(files: Files, problems: dict[Any, str]) -> tuple[dict[Any, Any], set[Any], Files]:
    """Each image's (H, W), those that are in colour, and those that are 16-bit or float."""
    sizes, coloured, deep, misread = {}, set(), {}, []
    losses: dict[str, PurePath] = {}

    def look(file: PurePath, picture: Image.Image) -> None:
        if _is_misread(picture):
            misread.append(file)
        sizes[file] = picture.height, picture.width
        if Image.getmodebase(picture.mode) != "L":
            coloured.add(file)
        if is_deep(picture):
            deep[file] = files[file]
        for loss in _losses(picture):
            losses.setdefault(loss, file)

    _each_picture(files, "Listing", problems, look)
    if misread:
        raise BadInput(f"cannot use {len(misread):,} files, as {misread[0]}: {_MISREAD}")
    for loss, file in losses.items():
        say(loss.format(file))
    return sizes, coloured, deep


def _levels_of_pictures(deep: Files, problems: dict[Any, str]) -> Sequence[float]:
    ends, samples, modes = [], [], set()

    def look(_: PurePath, picture: Image.Image) -> None:
        values = np.asarray(picture)
        if not np.isfinite(values).all():
            raise ValueError("some pixels are not finite")
        ends.extend([float(values.min()), float(values.max())])
        samples.append(values.flatten()[:: values.size * len(deep) // 2**20 + 1].astype(float))
        modes.add(picture.mode)

    _each_picture(deep, "Measuring", problems, look)
    if not ends:
        return ()
    levels = levels_between(min(ends), max(ends), "F" in modes, np.concatenate(samples))
    return () if levels in ([0, 1], [0, 65535]) else levels


Labelled = dict[str, dict[PurePath, Any]]  # for each split that has labels, each file's label


def from_pictures(
    files: Files, found: Labelled, name: str, request: Request, classes: Sequence[str] = ()
) -> Data:
    """All that can be refused without decoding is refused first."""
    size, levels = request.size, request.levels
    splits = [found[split] for split in choose_splits(name, found, request.only_scored)]
    slots = {file: i for i, file in enumerate(file for split in splits for file in split)}
    if left := [file for file in files if file not in slots]:
        say(f"Skipped {len(left):,} files that are not images of a class in use, as {left[0]}.")
    files = {file: opener for file, opener in files.items() if file in slots}
    numbers, classes = number_classes(_label_arrays(splits), classes, request.only_scored)
    if size:  # the channels are not known yet, but there is at least one
        check_room(name, len(slots), (1, *size))
    problems: dict[Any, str] = {}
    sizes, coloured, deep = _headers(files, problems)
    if not sizes:
        _refuse_unreadable(problems)
    counts = Counter(sizes.values())
    common = size or max(counts, key=lambda s: (counts[s], s))
    if len(counts) > 1 and not size:
        say(f"{name} mixes sizes; all become {common[0]}x{common[1]}, or use --image-size.")
    shape = (3 if coloured else 1, *common)
    check_room(name, len(slots), shape, len(slots) * 1000)  # the listing takes that much
    if levels is None:  # the test images have no say
        levels = _levels_of_pictures({f: o for f, o in deep.items() if f in splits[0]}, problems)
    images = torch.empty(len(slots), *common, shape[0], dtype=torch.uint8).permute(0, 3, 1, 2)

    sources = torch.empty(len(slots), 2, dtype=torch.int64)

    def decode(file: PurePath, picture: Image.Image) -> None:
        pixels = pixels_of(picture, shape[0], levels)
        unresized = picture.info.get(UNRESIZED) or pixel_hashes(pixels)[0]
        stored = short_hash(picture.tobytes() + bytes(picture.getpalette() or ()))
        sources[slots[file]] = torch.tensor([unresized, stored])
        images[slots[file]] = rescaled(pixels, common)[0]

    _each_picture(files, "Decoding", problems, decode)
    _refuse_unreadable(problems)
    parts = images.split([*map(len, splits)])
    data = assembled(parts, numbers, sources, classes, name, request.only_scored)
    data = data.noting(levels=levels or ())
    if not (paths := [str(file) for file in slots if isinstance(file, PurePath)]):
        return data  # they are a Dataset's, or a Parquet file's
    # An id must name one file, so the test images are numbered on from the training images.
    ids = torch.arange(len(slots)).split([len(data.train_labels), len(data.test_labels)])
    train_paths, test_paths = ([paths[i] for i in part.tolist()] for part in data.rows or ids)
    return data.noting(rows=ids, train_paths=train_paths, test_paths=test_paths)


def _label_arrays(splits: list[dict[PurePath, Any]]) -> list[Any]:
    """Names stay objects: an array of text would give each of them the room of the longest."""
    labels = [[*map(composed, split.values())] for split in splits]
    if not all(isinstance(label, str) for part in labels for label in part):
        return [as_labels(np.array(part)) for part in labels]
    known = set(labels[0])
    spellings = {as_number(label): label for label in known}
    if len(spellings) == len(known):  # the training split's spelling is the class's
        labels = [[spellings.get(as_number(label), label) for label in part] for part in labels]
    return [np.array(part, object) for part in labels]


def composed(label: Any) -> Any:
    """macOS spells accents differently from other systems, and the splits must agree."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label
