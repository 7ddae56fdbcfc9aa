"""Tables of labels as release bdd57f2 read them, guesses and all. labelling.py is today's reader.

The runs that it stored are resumed and scored by this, and programs may call it: do not mend it.
"""

import csv
import functools
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath

from speedy_formats._pictures import Pictures, whole
from speedy_formats._sheet import LARGEST as LARGEST
from speedy_formats._sheet import text_of
from speedy_formats.found import Found, Opener, Row, SplitOf, naming

Line = tuple[int, list[str]]  # its number and its cells

# Headings, in lower case and with letters alone. The first that a table has is taken.
LABELS = """label labels class classname classlabel category target classid labelid categoryid y
    breed species diagnosis dx""".split()
SPLITS = ["split", "set", "dataset", "subset", "partition", "usage"]
COUNTERS = ["", "unnamed", "index", "no", "row"]  # a spreadsheet's or pandas' own numbering
MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null"}
NO_LABELS = re.compile("(?i)submission|readme|licen[cs]e|boxes")  # though they may name pictures


def _lines(text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip().strip("'\0\u200b\ufeff") for cell in cells]
        if any(cells):
            yield reader.line_num, cells


def _matches(lines: list[Line], pictures: Pictures) -> dict[int, int]:
    """For each column, how many different pictures it names in a sample of the lines."""
    named: dict[int, set[str]] = defaultdict(set)
    for _, cells in lines[:: len(lines) // 2000 + 1]:
        for column, cell in enumerate(cells if len(cells) > 1 else ()):
            if pictures.named(cell):
                named[column].add(cell)
    return {column: len(cells) for column, cells in named.items()}


def _parse(text: str, pictures: Pictures) -> list[Line]:
    """By the delimiter that leaves the most names of pictures in a column; empty if none does."""
    plain = text.splitlines()
    sample = "\n".join(line[:1000].replace('"', "") for line in plain[:: len(plain) // 2000 + 1])

    def merit(delimiter: str) -> int:
        return max(_matches(list(_lines(sample, delimiter)), pictures).values(), default=0)

    best = max("\t;,| ", key=merit)
    return list(_lines(text, best)) if merit(best) > 1 else []  # one may be chance


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _letters(heading: str) -> str:
    return re.sub("[^a-z]", "", re.sub(r"[(\[].*", "", heading.lower()))


class Table:
    def __init__(self, lines: list[Line], pictures: Pictures) -> None:
        matches = _matches(lines, pictures)
        likely = [
            column for column in sorted(matches) if matches[column] > max(matches.values()) / 2
        ]

        def names_a_picture(cells: list[str]) -> bool:
            return len(cells) > 1 and all(pictures.named(_cell(cells, column)) for column in likely)

        first = next((i for i, (_, cells) in enumerate(lines) if names_a_picture(cells)), 0)
        # Titles may stand above the headings, and rows whose pictures are absent below them.
        above = [i for i in range(first) if {*map(_letters, lines[i][1])} & {*LABELS}]
        start = above[-1] + 1 if above else first
        self.headings = lines[start - 1][1] if start and len(lines[start - 1][1]) > 1 else []
        self.lines = [line for line in lines[start:] if line[1] != self.headings]
        named = [c for c in likely if _letters(_cell(self.headings, c)) not in COUNTERS + LABELS]
        self.names = max(
            named or likely, key=lambda c: (matches[c], "." in _cell(lines[first][1], c))
        )
        self.split, self.headed_labels = self._column(SPLITS), self._column(LABELS)

    def _column(self, usual: list[str]) -> int | None:
        letters = [_letters(heading) for heading in self.headings]
        return next((letters.index(word) for word in usual if word in letters), None)

    def labels(self) -> list[str]:
        """One for each line; all empty if the table has none."""
        column = self.headed_labels
        used = {c for _, cells in self.lines for c, cell in enumerate(cells) if cell}
        others = sorted(used - {self.names, self.split})
        if self.headings:
            others = [c for c in others if _letters(_cell(self.headings, c)) not in COUNTERS]
        if column is None and others and (len(others) == 1 or not self.headings):
            column = others[0]
        if column is not None or not others:
            return [_cell(cells, column) for _, cells in self.lines]
        marks = [[whole(_cell(cells, c)) for c in others] for _, cells in self.lines]
        if all(sorted(row) == ["0"] * (len(row) - 1) + ["1"] for row in marks):  # one-hot
            return [self.headings[others[row.index("1")]] for row in marks]
        choices = ", ".join(self.headings[column] for column in others)
        raise ValueError(f"any of {choices} may be the labels; call one of them label")


def _tidied(rows: list[Row]) -> list[Row]:
    """One spelling for each class. Where two may be a slip, that is refused and not guessed."""
    spellings: dict[str, str] = {}
    tidy = functools.cache(lambda label: whole(" ".join(label.split())))
    for label in sorted({tidy(row.label) for row in rows}):
        other = spellings.setdefault(label.casefold(), label)
        if other != label and len(label) > 1:  # a and A are two classes of letters
            raise ValueError(f"the labels {other!r} and {label!r} differ only by case; use one")
    return [row._replace(label=tidy(row.label)) for row in rows]


def _add_rows(
    rows: dict[PurePath, Row], path: PurePath, table: Table, pictures: Pictures
) -> list[int]:
    """Returns the numbers of the lines that have no picture or no label."""
    labels, left = table.labels(), []
    own_split = pictures.split_of("/".join(path.parts[len(pictures.root.parts) :]))
    for (number, cells), label in zip(table.lines, labels, strict=True) if any(labels) else ():
        split = pictures.split_of(_cell(cells, table.split)) or own_split
        file = pictures.find(_cell(cells, table.names), split, path)
        if file is None or label.lower() in MISSING:
            left.append(number)
            continue
        row = Row(file, pictures.files[file], label, split or pictures.split[file])
        earlier = rows.setdefault(file, row)
        if whole(str(earlier.label)) != whole(label):
            raise ValueError(f"line {number} labels {file.name} {label!r}, after {earlier.label!r}")
        if earlier.split == "train":  # what any line holds out does not train
            rows[file] = row
    return left


def read_tables(
    files: dict[PurePath, Opener], loose: dict[PurePath, Opener], root: PurePath, split_of: SplitOf
) -> Found:
    """Rows for those of the pictures `loose` that the tables among `files` label."""
    pictures, tables = Pictures(loose, root, split_of), {}
    for path, opener in files.items():
        with naming(path):
            if not NO_LABELS.search(path.name) and (lines := _parse(text_of(opener), pictures)):
                tables[path] = Table(lines, pictures)
    # Beside a table with a column headed as labels, one without has only other facts.
    headed = {path: table for path, table in tables.items() if table.headed_labels is not None}
    rows: dict[PurePath, Row] = {}
    notes = []
    for path, table in (headed or tables).items():
        with naming(path):
            left = _add_rows(rows, path, table, pictures)
        if left:
            notes.append(f"{path}: {len(left):,} lines lack an image or label, as line {left[0]}.")
    return Found(rows=_tidied(list(rows.values())), notes=notes)
