"""A .csv, .tsv, .txt or .jsonl as columns.

Such files have no fixed form, so the delimiter and the headings are found by the pictures named.
"""

import csv
import io
import itertools
import json
import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import PurePath
from typing import Any, NamedTuple

from speedy_cifar.data.formats.found import Opener
from speedy_cifar.data.tables.columns import LABELS, Column, is_number, letters, like_classes
from speedy_cifar.data.tables.names import Pictures, folded
from speedy_cifar.messages import Refusal

LARGEST = 2**29  # bytes: a hundred for each image of the largest set
_Line = tuple[int, list[str]]  # its number and its cells
_OF_FILES = "(file|image|img)?(name|path|id|file)?"  # headings


class Sheet(NamedTuple):
    numbers: list[int]  # of its rows' lines
    files: Column
    others: list[Column]


def text_of(opener: Opener, largest: int = LARGEST) -> str:
    with opener() as file:
        raw = file.read(largest + 1)
    if len(raw) > largest:
        raise Refusal(f"it is too large for a table; keep it under {largest:,} bytes")
    encodings = ["utf_8", "utf_16", "cp1252"]  # those in which spreadsheets save
    readings = import_module("charset_normalizer").from_bytes(
        raw, cp_isolation=encodings, threshold=1
    )
    # Any bytes are Windows-1252, and by its letters alone that reading of UTF-8 can rank first.
    return str(min(readings, key=lambda reading: reading.encoding == "cp1252", default=""))


def clean(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell.strip().strip("\0\u200b\ufeff").strip())
    quoted = re.fullmatch(r"'(.*)'|'([\d.]+)", cell)  # a spreadsheet marks 007 as text so
    return quoted[1] or quoted[2] or "" if quoted else cell


def _sample(rows: list[str]) -> list[str]:
    return [row[:1000].replace('"', "") for row in rows[:: len(rows) // 2000 + 1]]


def _matches(rows: list[list[str]], pictures: Pictures) -> dict[int, int]:
    """For each column, how many different pictures it names in a sample of the rows."""
    named: dict[int, set[str]] = defaultdict(set)
    for cells in rows[:: len(rows) // 2000 + 1]:
        for column, cell in enumerate(cells):
            if pictures.named(cell):
                named[column].add(cell)
    return {column: len(cells) for column, cells in named.items()}


def _delimiter(sample: list[str], pictures: Pictures) -> str | None:
    """That which leaves the most names of pictures in a column."""

    def merit(delimiter: str) -> int:
        rows = [[*map(clean, row.split(delimiter))] for row in sample if delimiter in row]
        return max(_matches(rows, pictures).values(), default=0)

    best = max("\t;,| ", key=merit)
    return best if merit(best) > 1 else None  # one may be chance


def _is_list(sample: list[str], pictures: Pictures) -> bool:
    """A path on each line, whatever spaces and commas it has."""
    paths = [folded(clean(row)).replace("\\", "/").lstrip("./") for row in sample]
    found = [(path, pictures.named(path)[:1]) for path in paths if path]
    whole = sum(path in folded(file.as_posix()) for path, files in found for file in files)
    return whole > len(found) / 2


def _lines(rows: list[str], delimiter: str, pictures: Pictures) -> Iterator[_Line]:
    """A quoted cell may go on for lines, but if those are rows of their own the quote is stray."""
    reader, start = csv.reader(rows, delimiter=delimiter, skipinitialspace=True), 0

    def is_a_row(row: str) -> bool:
        cells = row.replace('"', "").split(delimiter)
        as_long = len(cells) > rows[start].partition('"')[0].count(delimiter)
        return len(cells) > 1 and as_long and any(pictures.named(clean(cell)) for cell in cells)

    try:
        for cells in reader:
            quoted = (line for cell in cells if cell.splitlines()[1:] for line in cell.splitlines())
            if reader.line_num > start + 1 and any(map(is_a_row, quoted)):
                raise csv.Error
            if any(cells := [*map(clean, cells)]):
                yield start + 1, cells
            start = reader.line_num
    except csv.Error:  # also when such a cell outgrows the reader's limit
        raise Refusal(f"line {start + 1} opens a quote that does not close; remove it") from None


def _phrases(lines: list[_Line], pictures: Pictures) -> list[_Line]:
    """Where spaces part the cells they also part a label's words. This joins those again."""
    first = next((i for i, (_, row) in enumerate(lines) if any(map(pictures.named, row))), 0)
    lines = [(number, [cell for cell in cells if cell]) for number, cells in lines]
    lengths = {len(cells) for _, cells in lines[first:]}
    if first and lengths == {len(lines[first - 1][1])}:  # a heading for each word
        return lines
    numbers_are_columns = len(lengths) == 1 and not first
    last_words = {cells[-1].lower() for _, cells in lines[first:]}
    ends_in_split = len(last_words) > 1 and last_words <= {"train", "test", "val", "valid"}

    def joined(cells: list[str]) -> list[str]:
        name = next((c for c in cells if not is_number(c) and pictures.named(c)), cells[0])
        result: list[str] = []
        in_phrase = False
        for place, cell in enumerate(cells):
            apart = place == cells.index(name) or (numbers_are_columns and is_number(cell))
            apart = apart or (ends_in_split and place == len(cells) - 1)
            result.append(f"{result.pop()} {cell}" if in_phrase and not apart else cell)
            in_phrase = not apart
        return result

    return lines[:first] + [(number, joined(cells)) for number, cells in lines[first:]]


def _json_lines(rows: list[str]) -> list[_Line]:
    """Its keys as a line of headings, and then its objects. Lists and the like are no labels."""
    objects = {}
    for number, row in enumerate(rows, 1):
        try:
            if row.strip():
                objects[number] = dict(json.loads(row))
        except (ValueError, TypeError):
            raise Refusal(f"line {number} is not a JSON object; mend or remove it") from None
    keys = list(dict.fromkeys(itertools.chain(*objects.values())))
    lines = [(0, keys)]
    for number, item in objects.items():
        values = map(item.get, keys)
        lines.append(
            (number, [clean(str(v)) if isinstance(v, str | int | float) else "" for v in values])
        )
    return lines


def _cell(cells: list[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _of_files(rivals: list[Column], width: int, pictures: Pictures) -> Column:
    """Of the columns whose cells name pictures. A bare number may do that by chance."""
    signs: list[Callable[[Column], Any]] = [
        lambda column: not (column.is_headed or column.is_headed_as_counter),
        lambda column: column.is_text,
        lambda column: PurePath(column.values[0]).suffix,
        lambda column: column.is_text or not like_classes(column.values),
        lambda column: column.word == "file",
        lambda column: width == 2 or not column.counts_rows,
        lambda column: re.fullmatch(_OF_FILES, column.word),
    ]
    for sign in signs:
        rivals = [*filter(sign, rivals)] or rivals
    if not rivals[0].is_text:  # of two columns of numbers, ids come before labels
        return rivals[0]
    rivals.sort(key=lambda column: -len(column.values[0]))  # a path says more than a name
    first = rivals[0]
    for other in rivals[1:]:
        pairs = zip(first.values[:20], other.values, strict=False)
        if any({*pictures.named(a)}.isdisjoint(pictures.named(b)) for a, b in pairs if a != b):
            problem = f"either of the columns {first.heading}, {other.heading} may name the images"
            raise Refusal(f"{problem}; head one of them file")
    return first


def _headings(
    lines: list[list[str]], first: int, of_files: list[int], pictures: Pictures
) -> tuple[list[str], int]:
    """Any headings, and where the rows start. `first` is the first row whose picture is there.

    Titles may stand above the headings, and rows whose pictures are absent below them.
    """
    if above := [i for i in range(first) if {*map(letters, lines[i])} & {*LABELS}]:
        headings = lines[above[-1]]
        return headings if len(headings) > 1 else [], above[-1] + 1
    below = {pair for cells in lines[first:] for pair in enumerate(cells)} if first > 1 else set()

    def is_a_row(i: int) -> bool:
        if any(PurePath(cell).suffix.lower() in pictures.suffixes - {""} for cell in lines[i]):
            return True
        others = [pair for pair in enumerate(lines[i]) if pair[0] not in of_files]
        alike = all(pair in below or is_number(pair[1]) or pair[1] == "-" for pair in others)
        return alike and i > 0 and sum(map(bool, lines[i - 1])) > 1  # headings may be numbers too

    start = first
    while start and is_a_row(start - 1):
        start -= 1
    return lines[start - 1] if start and len(lines[start - 1]) > 1 else [], start


def _as_sheet(lines: list[_Line], pictures: Pictures) -> Sheet | None:
    matches = _matches([cells for _, cells in lines], pictures)
    likely = [place for place in sorted(matches) if matches[place] > max(matches.values()) / 2]
    if not likely:
        return None
    width = statistics.mode(len(cells) for _, cells in lines)

    def is_a_row(cells: list[str]) -> bool:
        return len(cells) >= min(width, 2) and all(pictures.named(_cell(cells, p)) for p in likely)

    first = next((i for i, (_, cells) in enumerate(lines) if is_a_row(cells)), 0)
    headings, start = _headings([cells for _, cells in lines], first, likely, pictures)
    rows = [line for line in lines[start:] if line[1] != headings]
    names = headings or [str(place + 1) for place in range(max(width, likely[-1] + 1))]
    names = names + [""] * (likely[-1] + 1 - len(names))
    columns = [
        Column(name, place + 1, [_cell(cells, place) for _, cells in rows])
        for place, name in enumerate(names)
    ]
    files = _of_files([columns[place] for place in likely], len(columns), pictures)
    others = [column for column in columns if column is not files]
    return Sheet([number for number, _ in rows], files, others)


def read_sheet(path: PurePath, opener: Opener, pictures: Pictures, lists: bool) -> Sheet | None:
    """None if it is not about the pictures. With `lists`, one column is enough."""
    rows = io.StringIO(text_of(opener), newline="").readlines()
    if path.suffix.lower() == ".jsonl":
        return _as_sheet(_json_lines(rows), pictures)
    sample = _sample(rows)
    delimiter = None if _is_list(sample, pictures) else _delimiter(sample, pictures)
    if delimiter:
        lines = list(_lines(rows, delimiter, pictures))
        return _as_sheet(_phrases(lines, pictures) if delimiter == " " else lines, pictures)
    names = [clean(row).strip('"') for row in rows if row.strip()]
    if lists and len(set(names)) == len(names):  # labels in the images' order would repeat
        return _as_sheet([(number, [name]) for number, name in enumerate(names, 1)], pictures)
    return None
