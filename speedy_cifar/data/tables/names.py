"""Finding the picture that a cell names, in a time that does not grow with its namesakes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from speedy_cifar.data.formats.found import Opener
from speedy_cifar.data.split_names import split_of
from speedy_cifar.messages import Refusal

_Files = list[PurePath]


def whole(text: str) -> str:
    """A spreadsheet writes 007 as 7, and 7 as 7.0, 7,00 or 7.00E+00."""
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+\d\d", text):
        text = f"{float(text):f}"
    match = re.fullmatch(r"\+?(-?)0*(\d+)([.,]0+)?", text)
    return match[1] + match[2] if match else text


def folded(name: str) -> str:
    """File systems differ in case, and in how they spell accents."""
    return unicodedata.normalize("NFC", name).casefold()


def _folder_above(file: PurePath, height: int) -> str | None:
    return folded(file.parts[-2 - height]) if height + 2 <= len(file.parts) else None


def _first_parts(file: PurePath, count: int) -> tuple[str, ...]:
    return file.parts[:count]


class Pictures:
    """Finds the picture that a cell names, with its folder and suffix or without.

    `classed` has the split of each picture that a class folder labels.
    """

    def __init__(
        self, files: dict[PurePath, Opener], root: PurePath, classed: Mapping[PurePath, str] = {}
    ) -> None:
        self.files, self.root, self.classed = files, root, classed
        self.suffixes = {file.suffix.lower() for file in files} | {".png", ".jpg", ".jpeg"}
        self.by_name: dict[str, _Files] = defaultdict(list)
        self.split: dict[PurePath, str] = {}
        for file in files:
            self.by_name[whole(folded(file.stem))].append(file)
            folder = "/".join(file.parts[len(root.parts) : -1])
            self.split[file] = classed.get(file) or split_of(folder) or "train"
        self.splits = set(self.split.values())
        # If names repeat from split to split, a bare name cannot be looked for in them all.
        self.repeated = any(
            len({self.split[file] for file in same}) > 1 for same in self.by_name.values()
        )
        self._groups: dict[Any, tuple[_Files, dict[Any, _Files]]] = {}

    def _those(self, files: _Files, value: Any, trait: Callable[..., Any], *more: Any) -> _Files:
        """Those whose `trait(file, *more)` is `value`. A list is gone through once for a trait."""
        if len(files) < 2:
            return files if files and trait(files[0], *more) == value else []
        key = id(files), trait, more
        if key not in self._groups:
            groups = defaultdict(list)
            for file in files:
                groups[trait(file, *more)].append(file)
            self._groups[key] = files, groups  # while the list is kept, no other has its id
        return self._groups[key][1].get(value, [])

    def named(self, cell: str) -> list[PurePath]:
        *folders, name = folded(cell).replace("\\", "/").split("/")
        stem, dot, suffix = name.rpartition(".")
        found = self.by_name.get(whole(stem if dot + suffix in self.suffixes else name), [])
        for height, folder in enumerate(reversed(folders)):
            found = self._those(found, folder, _folder_above, height) or found
        return found

    def find(self, cell: str, split: str | None, table: PurePath) -> PurePath | None:
        found, name = self.named(cell), re.split(r"[/\\]", cell)[-1]
        if len(found) > 1 or name == cell:
            found = self._in_split(found, split)
        beside = table.parent.parts
        found = self._those(found, beside, _first_parts, len(beside)) or found
        found = self._those(found, name, getattr, "name") or found
        found = self._those(found, name, getattr, "stem") or found
        if len(found) > 1:
            way_out = "write its whole path in the table, or narrow --data to one of their folders"
            raise Refusal(f"{cell!r} may be {found[0]} or {found[1]}; {way_out}")
        return found[0] if found else None

    def _in_split(self, found: _Files, split: str | None) -> _Files:
        if not self.repeated and found and found[0] in self.classed:
            return found  # if its folder is of another split, the caller must hear of that
        if split in self.splits:
            return self._those(found, split, self.split.get)
        if self.classed and (loose := self._those(found, None, self.classed.get)):
            return loose  # beside class folders, a table is for the pictures that they leave
        if self.repeated and "train" in self.splits:
            return self._those(found, "train", self.split.get)
        return found
