"""A .csv with an image in each row: a column for each pixel, or as in FER-2013 one for them all."""

import io
import math
import re
import statistics
from collections import Counter, defaultdict
from importlib import import_module
from typing import Any

import numpy as np

from speedy_cifar.data.formats.found import Array, Found, Opener, naming
from speedy_cifar.data.sets import Request
from speedy_cifar.data.tables.columns import (
    UNUSED,
    Column,
    candidates,
    chosen,
    is_number,
    no_such_column,
    refuse_odd_labels,
    splits_of,
    the_one,
)
from speedy_cifar.data.tables.sheet import text_of
from speedy_cifar.messages import Refusal

_FEWEST = 81  # pixels in the smallest image
_LARGEST = 2**31  # bytes


def _parsed(opener: Opener) -> tuple[Any, bool] | None:
    """The table, and whether it has headings. None if its rows are too short to be images."""
    lines = text_of(opener, _LARGEST).splitlines()
    long = (i for i, line in enumerate(lines) if len(re.findall(r"\d+", line)) >= _FEWEST)
    if (start := next(long, None)) is None:
        return None
    delimiter = max("\t;,|", key=lines[start].count)
    if start and len(lines[start].split(delimiter)) < _FEWEST:  # FER-2013's headings are short
        start -= 1
    cells = [cell.strip(' "') for cell in lines[start].split(delimiter)]
    numbers = [cell for cell in cells if is_number(cell)]
    counting = numbers[-_FEWEST:] == [*map(str, range(len(numbers)))][-_FEWEST:]  # pandas' own
    headed = len(numbers) < len(cells) / 2 or counting
    names = cells if headed else [str(place + 1) for place in range(len(cells))]
    rows = [line for line in lines[start + headed :] if line.strip(f"{delimiter} ")]
    csv = import_module("pyarrow.csv")
    read = csv.ReadOptions(column_names=names, block_size=2**24)
    content = io.BytesIO("\n".join([*rows, ""]).encode())
    return csv.read_csv(content, read, csv.ParseOptions(delimiter=delimiter)), headed


def _channels(count: int) -> int | None:
    """Of a square image with so many values."""
    return next((c for c in (1, 3) if c * math.isqrt(count // c) ** 2 == count >= _FEWEST), None)


def _column(table: Any, place: int) -> Column:
    values = ["" if v is None else str(v).strip() for v in table.column(place).to_pylist()]
    return Column(table.column_names[place], place + 1, values)


def _label_place(table: Any, wanted: str | None) -> int:
    """With no headings it is first or last; at the other end is a corner, often always black."""
    ends = [_column(table, 0), _column(table, table.num_columns - 1)]
    if wanted and not chosen(ends, wanted):
        raise no_such_column(wanted, ends)
    if wanted:
        return chosen(ends, wanted)[0].number - 1

    def like_labels(column: Column) -> bool:
        commonest = Counter(column.values).most_common(1)[0][1]
        if column.is_text:
            return True
        no_gaps = max(map(float, column.distinct)) <= 2 * len(column.distinct)
        return no_gaps and commonest < 0.95 * len(column.values) and len(column.distinct) < 128

    return the_one([*filter(like_labels, ends)] or ends).number - 1


def _pixels(table: Any, headed: bool, wanted: str | None) -> tuple[Any, list[Column]]:
    """(N, pixels), and the other columns."""
    places = list(range(table.num_columns))
    if table.num_columns < _FEWEST:
        places = [max(places, key=lambda place: len(str(table.column(place)[0])))]
        cells = table.column(places[0]).to_pylist()
        pixels = np.stack([np.array(cell.split(), np.float32) for cell in cells])
    else:
        if headed:
            names = table.column_names
            forms = [re.sub(r"\d+", "0", name) for name in names]
            usual = statistics.mode(forms)
            places = [place for place in places if forms[place] == usual]
            if usual.count("0") == 1:  # sorted as text, pixel10 would come before pixel2
                places.sort(key=lambda place: int(re.sub(r"\D", "", names[place])))
        if not _channels(len(places)) and len(places) == table.num_columns:
            places.remove(_label_place(table, wanted))
        pixels = np.stack([table.column(p).to_numpy().astype(np.float32) for p in places], 1)
    others = sorted(set(range(table.num_columns)) - set(places))
    return pixels, [_column(table, place) for place in others]


def _in_planes(pixels: Any) -> bool:
    """Whether all the reds come first. The right order gives the smoother images."""
    side = math.isqrt(pixels.shape[1] // 3)
    planes = pixels[:100].reshape(-1, 3, side, side)
    mixed = pixels[:100].reshape(-1, side, side, 3).transpose(0, 3, 1, 2)

    def roughness(images: Any) -> float:
        return sum(float(np.abs(np.diff(images, axis=axis)).mean()) for axis in (2, 3))

    return roughness(planes) < roughness(mixed)


def _images(pixels: Any, planar: bool) -> Any:
    if not (channels := _channels(pixels.shape[1])):
        problem = f"rows of {pixels.shape[1]:,} pixels are no square image"
        raise Refusal(f"{problem}; save the images in their shape, as an .npz")
    side = math.isqrt(pixels.shape[1] // channels)
    return pixels.reshape(-1, *((channels, side, side) if planar else (side, side, channels)))


def _held(array: Any) -> Array:
    return Array(array.shape, array.itemsize, lambda: array)


def _label_arrays(labels: dict[str, list[str]]) -> dict[str, Array]:
    """They are numbers only if those of every split are, or the splits would not agree."""
    numbers = all(is_number(label) for split in labels.values() for label in set(split))
    return {name: _held(np.array(labels[name], float if numbers else str)) for name in labels}


def read(files: dict[str, Opener], request: Request, lone_file: bool) -> Found:
    arrays: dict[str, Array] = {}
    labels: dict[str, list[str]] = {}
    notes, source, planar = [], "", None
    for name, opener in files.items():
        with naming(name):
            if not (parsed := _parsed(opener)):
                continue
            pixels, columns = _pixels(*parsed, request.labels)
            kinds, columns, remarks = splits_of(columns, request.labels)
            notes += [f"{name}: {remark}." for remark in remarks]
            if planar is None and _channels(pixels.shape[1]) == 3:
                planar = _in_planes(pixels)
                order = "colour by colour" if planar else "pixel by pixel"
                notes.append(f"{name} is read {order}, which gives the smoother images.")
            images = _images(pixels, bool(planar))
            columns = [column for column in columns if column.word not in ("id", "imageid")]
            wanted = request.labels
            found = chosen(columns, wanted) if wanted else candidates(columns)
            if not found:
                notes.append(f"{name} has no column of labels, and is not used.")
                continue
            column = the_one(found)
            if not wanted:
                refuse_odd_labels([*filter(None, column.values)])
        source = source or f"the column {column.heading!r} of {name}"
        rows_of = defaultdict(list)
        own = "train" if lone_file else ""  # a lone file is the whole set, by any name
        for row, kind in enumerate(kinds or [None] * len(images)):
            if column.values[row] and kind != UNUSED:
                rows_of[kind or own].append(row)
        if left := len(images) - sum(map(len, rows_of.values())):
            notes.append(f"{name}: {left:,} images have no label or split, and are not used.")
        for kind, rows in rows_of.items():
            arrays[f"{name}/{kind}/x"] = _held(images[rows])
            labels[f"{name}/{kind}/y"] = [column.values[row] for row in rows]
    return Found(arrays=arrays | _label_arrays(labels), notes=notes, source=source)
