"""Hugging Face's Parquet: a column of encoded images, a column of labels, and the class names."""

import functools
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from speedy_formats.found import Found, Opener, Row, library, naming

LABELS = ("label", "labels", "fine_label", "class", "target", "category")  # the first that is there


class _Images:
    """One file's images, a batch at a time. They are asked for in order, so few are in memory."""

    def __init__(self, opener: Opener, column: str) -> None:
        self.opener, self.column = opener, column
        self.cells: Iterator[Any] = iter(())
        self.next_row: float = float("inf")

    def _read(self) -> Iterator[Any]:
        with self.opener() as stream:
            file = library("pyarrow.parquet").ParquetFile(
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


def _columns(schema: Any) -> tuple[str, str | None, list[str]]:
    """The images' column, the labels' if there is one, and the class names if they are given."""
    encoded = re.compile(r"^(large_)?binary|^struct<.*\bbytes: ")
    images = [field.name for field in schema if encoded.search(str(field.type))]
    images = [name for name in images if name.lower() in ("image", "img")] or images
    if len(images) != 1:
        raise ValueError(
            f"it needs one column of images, or one called image, among {schema.names}"
        )
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    named = {key: value["names"] for key, value in features.items() if "names" in value}
    labels = [name for usual in LABELS for name in schema.names if name.lower() == usual][:1]
    others = [name for name in schema.names if name != images[0]]
    labels = labels or list(named) or (others if len(others) == 1 and "id" not in others[0] else [])
    if len(labels) > 1:
        raise ValueError(f"any of {labels} may be the labels; call one of them label")
    return images[0], *((labels[0], named.get(labels[0], [])) if labels else (None, []))


def read(files: dict[str, Opener], most: int) -> Found:
    parquet = library("pyarrow.parquet")
    rows: list[Row] = []
    notes, names, count = [], set(), 0
    for name, opener in files.items():
        with naming(name), opener() as stream:
            file = parquet.ParquetFile(stream)
            image_column, label_column, classes = _columns(file.schema_arrow)
            count += file.metadata.num_rows
            if count > most:
                raise ValueError(f"the set has too many images; use at most {most:,}")
            labels = file.read([label_column]).column(0).to_pylist() if label_column else []
        # Beside class names, or all alone, -1 is how Hugging Face says that there is no label.
        missing = (None, -1) if classes or all(label == -1 for label in labels) else (None,)
        kept = [row for row, label in enumerate(labels) if label not in missing]
        if left := file.metadata.num_rows - len(kept):
            notes.append(f"{name}: {left:,} images have no label, and are not used.")
        if kept and classes:
            names.add(tuple(classes))
        images = _Images(opener, image_column)
        split = re.sub(r"(?i)([-_/.]?\d+(-of-\d+)?(-[0-9a-f]{16})?)?\.parquet$", "", name)
        for row in kept:
            image = functools.partial(images.open, row, row == kept[-1])
            rows.append(Row(f"{name}, row {row}", image, labels[row], split))
    if not rows:
        raise ValueError("no image has a label; it needs a column called label")
    if len(names) > 1:
        raise ValueError("its files have different classes, so it is several sets; give --data one")
    return Found(rows=rows, classes=names.pop() if names else (), notes=notes)
