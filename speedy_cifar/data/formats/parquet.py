"""Hugging Face's Parquet: a column of encoded images, a column of labels, and the class names."""

import functools
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from speedy_cifar.data.formats.found import Found, Opener, Row, naming
from speedy_cifar.data.sets import MAX_IMAGES, Request
from speedy_cifar.data.tables.columns import (
    UNUSED,
    Column,
    candidates,
    chosen,
    no_such_column,
    refuse_captions,
    splits_of,
    the_one,
)
from speedy_cifar.messages import Refusal

_NUMBERED = r"(?i)([-_/.]?\d+(-of-\d+)?(-[0-9a-f]{16})?)?\.parquet$"
_PART = r"(?i)[-_/.]?(?<![a-z])(part|shard|chunk)[-_.]?\d[^/]*$|\.(snappy|gz|zstd)(?=\.)"  # Spark's


class _Images:
    """One file's images, a batch at a time. They are asked for in order, so few are in memory."""

    def __init__(self, opener: Opener, column: str) -> None:
        self.opener, self.column = opener, column
        self.cells: Iterator[Any] = iter(())
        self.next_row: float = float("inf")

    def _read(self) -> Iterator[Any]:
        with self.opener() as stream:
            file = import_module("pyarrow.parquet").ParquetFile(
                stream, buffer_size=2**20, pre_buffer=False
            )
            for batch in file.iter_batches(256, columns=[self.column], use_threads=False):
                yield from batch.column(0).to_pylist()

    def open(self, row: int, last: bool) -> io.BytesIO:
        if row < self.next_row:
            self.cells, self.next_row = self._read(), 0
        cell = None
        while self.next_row <= row:
            self.next_row += 1
            cell = next(self.cells, None)
        if last:  # a set may have more shards than a process may have open files
            self.cells, self.next_row = iter(()), float("inf")
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if content is None:
            raise ValueError("the file does not hold its bytes")
        return io.BytesIO(content)


def _image_column(schema: Any) -> str:
    encoded = re.compile(r"^(large_)?binary|^struct<.*\bbytes: ")
    images = [field.name for field in schema if encoded.search(str(field.type))]
    images = [name for name in images if name.lower() in ("image", "img")] or images
    if len(images) != 1:
        raise Refusal(f"its images may be in any or none of {schema.names}; call one column image")
    return images[0]


def _simple_columns(file: Any) -> list[Column]:
    """Those of numbers, truths or text, with any class names that Hugging Face left."""
    schema = file.schema_arrow
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    columns = []
    for number, field in enumerate(schema, 1):
        if not re.search("binary|^struct|list<|^map", str(field.type)):
            values = file.read([field.name]).column(0).to_pylist()
            names = features.get(field.name, {}).get("names", ())
            columns.append(Column(field.name, number, values, names))
    return columns


def _label_column(columns: list[Column], request: Request) -> Column | None:
    if request.labels:
        found = chosen(columns, request.labels)
    else:  # a test split that keeps its labels secret has the column, with nothing in it
        secret = [column for column in columns if column.is_plain and not column.distinct]
        no_ids = [c for c in columns if c.is_headed or not re.search("(?i)(^|_)id$", c.heading)]
        found = secret[:1] or candidates(no_ids)
    return the_one(found) if found else None


def _refuse_missing_shards(names: list[str]) -> None:
    there: dict[tuple[str, str], set[int]] = {}
    for name in names:
        if match := re.search(r"(.*?)(\d+)-of-(\d+)", name):
            there.setdefault((match[1], match[3]), set()).add(int(match[2]))
    for (start, total), numbers in there.items():
        first = int(int(total) in numbers)  # some count from 1
        missing = (n for n in range(first, first + int(total)) if n not in numbers)
        if shown := [f"{start}{n:0{len(total)}}-of-{total}" for n in itertools.islice(missing, 5)]:
            problem = f"it lacks {int(total) - len(numbers):,} shards, as {', '.join(shown)}"
            raise Refusal(f"{problem}; fetch them, or take the '-of-' out of the others' names")


def _rows(name: str, images: _Images, column: Column, splits: Sequence[str]) -> list[Row]:
    # Beside class names, or all alone, -1 is how Hugging Face says that there is no label.
    missing = (None, -1) if column.classes or column.distinct == {-1} else (None,)
    kept = [row for row, label in enumerate(column.values) if label not in missing]
    kept = [row for row in kept if splits[row] != UNUSED]
    rows = []
    for row in kept:
        image = functools.partial(images.open, row, row == kept[-1])
        rows.append(Row(f"{name}, row {row}", image, column.values[row], splits[row]))
    return rows


def read(files: dict[str, Opener], request: Request, lone_file: bool) -> Found:
    parquet = import_module("pyarrow.parquet")
    rows: list[Row] = []
    used: dict[str, Column] = {}
    columns: list[Column] = []
    notes, count = [], 0
    for name, opener in files.items():
        with naming(name), opener() as stream:
            file = parquet.ParquetFile(stream)
            images = _Images(opener, _image_column(file.schema_arrow))
            count += (length := file.metadata.num_rows)
            if count > MAX_IMAGES:
                raise Refusal(f"the set has too many images; use at most {MAX_IMAGES:,}")
            kinds, columns, remarks = splits_of(_simple_columns(file), request.labels)
            notes += [f"{name}: {remark}." for remark in remarks]
            column = _label_column(columns, request) if length else None
        split = re.sub(_NUMBERED, "", re.sub(_PART, "", name))
        splits = [kind or split for kind in kinds or [None] * length]
        own = _rows(name, images, column, splits) if column else []
        if left := length - len(own):
            notes.append(f"{name}: {left:,} images have no label or split, and are not used.")
        if column and own:
            used[name] = column
        rows += own
    if request.labels and not rows:
        raise no_such_column(request.labels, columns)
    if not rows:
        raise Refusal("no image has a label; name their column with --labels")
    if not lone_file:  # whoever names one file wants no others
        _refuse_missing_shards(list(used))
    classes = {tuple(column.classes) for column in used.values() if column.classes}
    if len(classes) > 1:
        raise Refusal("its files have different classes, so it is several sets; give --data one")
    first = next(iter(used.values()))
    source = f"the column {first.heading!r}"
    if not (request.labels or first.is_headed):
        refuse_captions(source, [row.label for row in rows])
    return Found(rows=rows, classes=classes.pop() if classes else (), notes=notes, source=source)
