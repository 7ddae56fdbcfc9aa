"""A table with an image in each row: a column for each pixel, or one for all (FER-2013)."""

import csv
import io
import operator
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from speedy_cifar.data.arrays import square_shape
from speedy_cifar.data.formats.found import Array, Found, Opener, naming
from speedy_cifar.data.sets import SMALLEST, Request
from speedy_cifar.data.tables.columns import (
    MISSING,
    UNUSED,
    Column,
    candidates,
    chosen,
    is_number,
    no_such_column,
    splits_of,
    the_one,
    tidied,
)
from speedy_cifar.data.tables.sheet import clean, text_of
from speedy_cifar.messages import Refusal

_FEWEST = SMALLEST**2  # pixels in an image
_MOST = 1_000_000  # cells in a row
_LARGEST = 2**31  # bytes
_IS_LONG = re.compile(rf"(\D*+\d++){{{_FEWEST}}}")  # it has that many numbers
_DECIMAL = re.compile(r"[.,](?!\d{3}\b)|(?<![\d.,])(0|\d{4,})?[.,]")  # no thousands separator
_UNMARKED = re.compile(r"(^|\s)\d+(\s|$)")
_SUMMARY = re.compile(r"(?i)\b((sub)?totals?|sum|average|mean)\b")


def _lines(text: str) -> list[str]:
    """A quoted cell may go on for lines. Its row takes the first, and leaves the others empty."""
    lines, start = [line.rstrip("\r\n") for line in io.StringIO(text, newline="")], None
    for i, line in enumerate(lines):
        is_odd = line.count('"') % 2
        if start is None:
            start = i if is_odd else None
        elif _IS_LONG.match(line) and _IS_LONG.match(lines[start]):  # two rows: a stray quote
            start = i if is_odd else None
        else:
            lines[start], lines[i] = f"{lines[start]}\n{line}", ""
            start = None if is_odd else start
    return lines


def _without_separators(rows: list[str], delimiter: str) -> list[str]:
    """1,024 is a whole number if no cell is plainly a decimal, and others have no mark."""
    marked = (row for row in rows if "," in row or "." in row)
    if (first := next(marked, None)) and not any(map(_DECIMAL.search, chain([first], marked))):
        if delimiter == "," and "," in first or any(map(_UNMARKED.search, rows)):
            return [re.sub("[,.]", "", row) for row in rows]
    return [row.replace(",", ".") for row in rows]


def _summaries(images: Any, labels: Sequence[str]) -> set[int]:
    """A spreadsheet's rows of totals or means: known by their sums, or by a label of their own."""
    counts = Counter(labels)
    named = {i for i, label in enumerate(labels) if counts[label] == 1 and _SUMMARY.search(label)}
    sums = images.sum(0, dtype=float)
    ends = [row for row in (0, len(images) - 1) if len(images) > 2 and images[row].any()]
    return named | {row for row in ends if np.allclose(2 * images[row], sums, rtol=1e-4)}


class _Table:
    """Its rows stay lines of text until each is wanted, so that memory follows the cells."""

    def __init__(self, lines: list[str], start: int) -> None:
        first = lines[start]
        many = (mark for mark in "\t;|," if first.count(mark) >= _FEWEST - 1)
        few = (mark for mark in "\t;|," if mark in lines[-1])  # a comma may also be a decimal one
        self.delimiter = next(many, None) or next(few, " ")
        if max(line.count(self.delimiter) for line in lines[start:]) > _MOST:
            raise Refusal(f"a row has over {_MOST:,} cells; save the images as an .npz")
        if start and first.count(self.delimiter) < _FEWEST - 1:  # FER-2013's headings are short
            start -= 1
        cells = [*map(clean, self.cells(lines[start].removeprefix("#")))]  # NumPy writes a #
        numbers = {cell for cell in cells if is_number(cell)}
        counting = len(numbers) >= max(_FEWEST, len(cells) - 3)  # as pandas' own headings do
        counting &= numbers in ({*map(str, range(i, i + len(numbers)))} for i in (0, 1))
        self.headed = sum(map(is_number, cells)) < len(cells) / 2 or counting
        numbered = list(enumerate(lines, 1))[start + self.headed :]
        self.rows = {n: line for n, line in numbered if line.strip(f"{self.delimiter} ")}
        if not self.rows:
            raise Refusal("it has headings, but no rows; add some")
        self.first_row = self.cells(next(iter(self.rows.values())))
        self.headings = cells if self.headed else [str(i + 1) for i in range(len(cells))]
        if len(self.first_row) == len(cells) + 1:  # R gives its row names no heading
            self.headings.insert(0, "")

    def cells(self, line: str) -> list[str]:
        line = " ".join(line.split()) if self.delimiter == " " else line
        if '"' not in line:  # this is several times faster
            return line.split(self.delimiter)
        return next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))

    def read(self, places: list[int], pixels: Sequence[int] = ()) -> tuple[list[Column], Any]:
        """The columns at these places, and the numbers (N, values) in those of the `pixels`."""
        texts, rows, values = [], [], []
        for number, line in self.rows.items():
            if len(cells := self.cells(line)) != len(self.headings):
                problem = f"line {number} has {len(cells):,} cells, not {len(self.headings):,}"
                raise Refusal(f"{problem}; mend or remove it")
            texts.append([_label(cells[place]) for place in places])
            if pixels:
                rows.append(" ".join(operator.itemgetter(*pixels, 0)(cells)[:-1]))
        for number, row in zip(self.rows, _without_separators(rows, self.delimiter), strict=False):
            try:
                values.append(np.array(row.split(), np.float32))
                whole = len(values[-1]) == (len(pixels) if pixels[1:] else len(values[0]))
            except ValueError:
                whole = False
            if not whole:
                way_out = "mend it, or save the table without thousands separators"
                raise Refusal(f"a pixel on line {number} is missing or no number; {way_out}")
        by_place = zip(places, zip(*texts, strict=True), strict=True)
        return [Column(self.headings[p], p + 1, cells) for p, cells in by_place], np.array(values)


def _label(cell: str) -> str:
    """np.savetxt writes 3 as 3.000000000000000000e+00."""
    cell = clean(cell)
    if re.fullmatch(r"-?\d[.,]\d+e[-+]\d+", cell):
        return f"{float(cell.replace(',', '.')):.15g}"
    return "" if cell.lower() in MISSING else cell


def _label_place(ends: list[Column], wanted: str | None) -> int:
    """With no heading it is first or last; at the other end is a corner, often always black."""
    if wanted and not chosen(ends, wanted):
        raise no_such_column(wanted, ends)
    if wanted:
        return chosen(ends, wanted)[0].number - 1

    def like_labels(column: Column) -> bool:
        commonest = Counter(column.values).most_common(1)[0][1]
        if column.is_text:
            return True
        numbers = [float(value.replace(",", ".")) for value in column.distinct]
        no_gaps = all(n % 1 == 0 and n <= 2 * len(numbers) for n in numbers)
        return no_gaps and commonest < 0.95 * len(column.values) and len(numbers) < 128

    return the_one([*filter(like_labels, ends)] or ends).number - 1


def _numbers_rows(column: Column) -> bool:
    """Row numbers never repeat, also once the rows have been shuffled or filtered."""
    is_unique = len(column.distinct) == len(column.values) > 10
    return is_unique and not column.is_headed and all(map(str.isdecimal, column.distinct))


def _pixel_places(table: _Table, wanted: str | None) -> list[int]:
    places = list(range(len(table.headings)))
    if len(places) < _FEWEST:
        return [max(places, key=lambda place: len(table.first_row[place]))]
    forms = [re.sub(r"\d+", "0", heading) for heading in table.headings]
    usual = statistics.mode(forms)
    places = [place for place in places if forms[place] == usual]
    if len(forms) - len(places) >= _FEWEST:
        raise Refusal("its pixels' headings are of several forms; call them p1, p2 and so on")
    # Sorted as text, p10 comes before p2, and 1x10 before 1x2.
    numbers = {p: [*map(int, re.findall(r"\d+", table.headings[p]))] for p in places}
    if places != sorted(places, key=lambda place: numbers[place][::-1]):
        places.sort(key=numbers.__getitem__)
    if not square_shape(len(places)):
        first, second, last = table.read([*places[:2], places[-1]])[0]
        if first.counts_rows or (_numbers_rows(first) and square_shape(len(places) - 2)):
            first, places = second, places[1:]
        if not square_shape(len(places)) and square_shape(len(places) - 1):
            places.remove(_label_place([first, last], wanted))
    return places


def _held(array: Any) -> Array:
    return Array(array.shape, array.itemsize, lambda: array)


def _label_arrays(labels: dict[str, list[str]], wanted: str | None) -> dict[str, Array]:
    """They are numbers only if those of every split are, or the splits would not agree."""
    rows = {(name, row): label for name in labels for row, label in enumerate(labels[name])}
    rows = tidied(rows, wanted)
    kind = float if all(map(is_number, set(rows.values()))) else str
    arrays = {name: [rows[name, row] for row in range(len(labels[name]))] for name in labels}
    return {name: _held(np.array(values, kind)) for name, values in arrays.items()}


def read(files: dict[str, Opener], request: Request, lone_file: bool) -> Found:
    arrays: dict[str, Array] = {}
    labels: dict[str, list[str]] = {}
    notes, source, wanted = [], "", request.labels
    for name, opener in files.items():
        with naming(name):
            lines = _lines(text_of(opener, _LARGEST).rstrip())
            long = (i for i, line in enumerate(lines) if _IS_LONG.match(line))
            if (start := next(long, None)) is None:
                continue
            table = _Table(lines, start)
            places = _pixel_places(table, wanted)
            columns, images = table.read(sorted({*range(len(table.headings))} - {*places}), places)
            if not square_shape(images.shape[1]):
                problem = f"rows of {images.shape[1]:,} pixels are no square image"
                raise Refusal(f"{problem}; save the images in their shape, as an .npz")
            kinds, columns, remarks = splits_of(columns, wanted)
            notes += [f"{name}: {remark}." for remark in remarks]
            columns = [column for column in columns if column.word not in ("id", "imageid")]
            columns = [column for column in columns if wanted or not _numbers_rows(column)]
            if not (found := chosen(columns, wanted) if wanted else candidates(columns)):
                if wanted and lone_file:
                    raise no_such_column(wanted, columns)
                notes.append(f"{name} has no column of labels, and is not used.")
                continue
            column = the_one(found)
        source = source or f"the column {column.heading!r} of {name}"
        rows_of = defaultdict(list)
        own = "train" if lone_file else ""  # a lone file is the whole set, by any name
        if summaries := _summaries(images, column.values):
            line = list(table.rows)[min(summaries)]
            notes.append(f"{name}: rows of totals or means, as on line {line}, are not used.")
        for row, kind in enumerate(kinds or [None] * len(images)):
            if column.values[row] and kind != UNUSED and row not in summaries:
                rows_of[kind or own].append(row)
        if left := len(images) - len(summaries) - sum(map(len, rows_of.values())):
            notes.append(f"{name}: {left:,} images have no label or split, and are not used.")
        for kind, rows in rows_of.items():
            arrays[f"{name}/{kind}/x"] = _held(images[rows])
            labels[f"{name}/{kind}/y"] = [column.values[row] for row in rows]
    return Found(arrays=arrays | _label_arrays(labels, wanted), notes=notes, source=source)
