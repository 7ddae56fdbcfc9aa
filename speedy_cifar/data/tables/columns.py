"""Which columns of a table may hold its labels, and which holds its splits."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from speedy_cifar.data.split_names import split_of
from speedy_cifar.data.tables.names import folded, whole
from speedy_cifar.messages import Refusal

# Headings, in lower case and without spaces. Of columns that agree, the first here is taken.
_SUREST = ["label", "labels", "finelabel"]
_PLAIN = [*_SUREST, "class", "classname", "classlabel", "target", "classid", "labelid"]
_TOPICS = ["category", "categoryid", "breed", "species", "diagnosis", "dx"]  # or only other facts
LABELS = [*_PLAIN[:6], "category", *_PLAIN[6:], "categoryid", "y", *_TOPICS[2:]]
_SPLITS = ["split", "set", "dataset", "subset", "partition", "usage"]
_COUNTERS = ["", "unnamed", "index", "no", "row"]  # a spreadsheet's or pandas' own numbering
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null"}
UNUSED = "unused"  # the split of a row whose own is none that we know


def letters(heading: str) -> str:
    """What a heading loosely is: `Label (old)` and `class_2` are `label` and `class`."""
    return "".join(filter(str.isalpha, re.sub(r"[(\[].*", "", folded(heading))))


def _narrow(value: Any) -> str:
    """East Asian keyboards also type wide letters and digits."""
    return unicodedata.normalize("NFKC", str(value))


def is_number(value: Any) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", str(value)))


class Column(NamedTuple):
    heading: str  # its number, in a table that has no headings
    number: int  # from 1
    values: Sequence[Any]  # "" or None where there is none
    classes: Sequence[str] = ()  # if the format has names for its numbers

    @property
    def word(self) -> str:
        return re.sub(r"[\s_.#:-]", "", folded(self.heading))

    @property
    def is_headed(self) -> bool:
        return letters(self.heading) in LABELS or bool(self.classes)

    @property
    def is_plain(self) -> bool:
        return self.word in _PLAIN

    @property
    def distinct(self) -> set[Any]:
        return set(self.values) - {"", None}

    @property
    def is_text(self) -> bool:
        return not all(map(is_number, self.distinct))

    @property
    def is_headed_as_counter(self) -> bool:
        return letters(self.heading) in _COUNTERS and not self.heading.isdecimal()

    @property
    def counts_rows(self) -> bool:
        """As a first column may, under a heading in any language."""
        if self.number > 1 or self.is_headed:
            return False
        pairs = zip(self.values, itertools.count(int(self.values[0] in (1, "1"))))
        return all(str(value) == str(row) for value, row in pairs)

    @property
    def rank(self) -> int:
        """How surely its heading means labels."""
        return self.is_headed + (self.word in LABELS) + (self.word in _SUREST)


def like_classes(values: Sequence[Any]) -> bool:
    """Captions, scores and ids seldom repeat."""
    return 1 < len(set(values)) <= 0.8 * len(values)


def same_classes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether they put the same rows together, under whatever names."""
    return len(set(a)) == len(set(b)) == len(set(zip(a, b, strict=True)))


def _one_hot(columns: list[Column]) -> list[Column]:
    """As one column of their headings, if each row marks just one. A damaged row gets none."""
    if len(columns) < 2:
        return []
    labels = []
    for row in zip(*(column.values for column in columns), strict=True):
        marks = [whole(str(mark)) for mark in row]
        if {*marks} - {"0", "1"}:
            labels.append("")
        elif marks.count("1") == 1:
            labels.append(columns[marks.index("1")].heading)
        else:
            return []
    heading = f"{columns[0].heading} to {columns[-1].heading}, one-hot"
    return [Column(heading, 0, labels)] if labels.count("") <= len(labels) / 10 else []


def _marks_joined(columns: list[Column]) -> list[Column]:
    """With those of 0s and 1s as one, if they are one-hot; the rest are other facts."""

    def is_of_marks(column: Column) -> bool:
        counts = Counter(column.values)
        marks = sum(counts[value] for value in counts if whole(str(value)) in ("0", "1"))
        return marks >= 0.9 * len(column.values)

    marks = [*filter(is_of_marks, columns)]
    if joined := _one_hot(marks):
        return joined + [c for c in columns if c not in marks and like_classes(c.values)]
    return columns


def _by_heading(columns: list[Column]) -> list[Column]:
    exact = [column for column in columns if column.word in LABELS or column.classes]
    if surest := [column for column in exact if column.word in _SUREST]:
        return surest
    if len(columns) > (2 if exact else 1) and (marks := _one_hot(columns)):
        return marks
    ys = [column for column in columns if letters(column.heading) == "y"]
    exact = [column for column in exact if column not in ys]
    loose = [column for column in columns if column.is_headed and column not in ys]
    if any(column.word == "target" for column in exact):  # it says which fact is to be learnt
        return [column for column in exact if column.is_plain]
    if any(column.classes for column in exact):
        return [column for column in exact if column.is_plain or column.classes]
    headed = exact or _one_hot(loose) or loose
    if not ys or any(column.is_plain or column.word == "category" for column in exact):
        return headed
    # A y may be a coordinate, so whatever else looks like classes is its rival.
    has_x = any(letters(column.heading) == "x" for column in columns)
    others = [column for column in columns if not column.is_headed and like_classes(column.values)]
    return ys + headed + [column for column in others if has_x or column.is_text]


def _by_place(columns: list[Column]) -> list[Column]:
    """With no headings the label comes first, and numbers after it are boxes and the like."""
    first, *rest = [column for column in columns if len(column.distinct) > 1] or columns
    maybe_a_name = first.is_text and len(columns) == 2  # route 66
    return [first, *(c for c in rest if like_classes(c.values) and (c.is_text or maybe_a_name))]


def _naming_folders(columns: list[Column], classes: Collection[str]) -> list[Column]:
    known = set(map(whole, classes))
    return [column for column in columns if {*map(whole, column.distinct)} <= known][:1]


def chosen(columns: list[Column], name: str) -> list[Column]:
    """By its heading, in any case, or else by its number."""
    if name.endswith(", one-hot"):
        columns = _marks_joined(columns)
    return (
        [column for column in columns if column.heading == name]
        or [column for column in columns if folded(column.heading) == folded(name)]
        or [column for column in columns if str(column.number) == name]
    )


def candidates(columns: list[Column], classes: Collection[str] = ()) -> list[Column]:
    """A column for each way in which the table may label its rows. `classes` are the folders'."""
    columns = [column for column in columns if column.distinct and not column.is_headed_as_counter]
    columns = [column for column in columns if not column.counts_rows] or columns
    headless = all(column.heading == str(column.number) for column in columns)
    if not columns:
        return []
    found = _by_place(columns) if headless else _by_heading(columns) or _marks_joined(columns)
    found.sort(key=lambda c: LABELS.index(c.word) if c.word in LABELS else len(LABELS))
    if classes:
        texts = [column for column in columns if column.is_text and len(column.distinct) > 1]
        found = _naming_folders(found + texts, classes) or found
    first = found[0]
    if not (first.is_headed or like_classes(first.values)):  # any two lists of ids would agree
        return found
    return [first, *(other for other in found[1:] if not same_classes(first.values, other.values))]


def the_one(found: list[Column]) -> Column:
    if len(found) > 1:
        names = ", ".join(column.heading for column in found)
        way_out = f"choose with --labels, as in --labels {found[-1].heading!r}"
        raise Refusal(f"any of the columns {names} may be the labels; {way_out}")
    return found[0]


def refuse_captions(source: str, values: Sequence[Any]) -> None:
    """For a column that is taken only as there is no other."""
    if len(set(values)) > 1 and not like_classes(values):
        problem = f"{source} has {len(set(values)):,} different values in {len(values):,} rows"
        way_out = "add a column called label, or insist with --labels"
        raise Refusal(f"{problem}, as captions or ids would; {way_out}")


def _refuse_odd_labels(values: Collection[str]) -> None:
    """A few labels among whole numbers that are something else, as #DIV/0! is, may be damage."""
    counts = Counter(values)
    odd = [label for label in counts if not re.fullmatch("-?[0-9]+", whole(label))]
    if odd and sum(map(counts.__getitem__, odd)) <= len(values) / 10:
        problem = f"the label {odd[0]!r} stands among numbers"
        raise Refusal(f"{problem}; correct it, or insist by naming its column with --labels")


def _spelt_alike(labels: set[str], key: Callable[[str], str]) -> tuple[str, str] | None:
    seen: dict[str, str] = {}
    pairs = ((seen.setdefault(key(label), label), label) for label in sorted(labels))
    return next(((first, second) for first, second in pairs if first != second), None)


def tidied(labels: dict[Any, str], wanted: str | None) -> dict[Any, str]:
    """A label's text is kept whole. Only a column of whole numbers loses a float's `.0`."""
    if all(re.fullmatch(r"[-+]?\d+([.,]0+)?", label) for label in set(labels.values())):
        labels = {file: re.sub(r"^\+|[.,]0+$", "", label) for file, label in labels.items()}
    words = {label for label in labels.values() if len(label) > 1}  # a and A are two letters
    if pair := _spelt_alike(words, str.casefold):
        raise Refusal("the labels {!r} and {!r} differ only by case; use one".format(*pair))
    if wanted:
        return labels
    _refuse_odd_labels(labels.values())
    if pair := _spelt_alike(set(labels.values()), lambda label: whole(" ".join(label.split()))):
        problem = "the labels {!r} and {!r} may be one class".format(*pair)
        raise Refusal(
            f"{problem}; spell them alike, or insist by naming their column with --labels"
        )
    return labels


def no_such_column(name: str, columns: list[Column]) -> Refusal:
    names = ", ".join(dict.fromkeys(column.heading for column in columns))
    return Refusal(f"no column of labels is called {name!r}; give --labels one of {names}")


def is_of_splits(column: Column) -> bool:
    return letters(column.heading) in _SPLITS


def _as_splits(column: Column) -> dict[Any, str | None]:
    """What each of its values means; empty if the column is not of splits."""
    flag = re.fullmatch("is(train|test|val)(ing|id|idation)?(img|image|set)?", column.word)
    if flag:
        truths = {value: _TRUTH.get(whole(str(value).lower())) for value in column.distinct}
        yes, no = flag[1], "test" if flag[1] == "train" else "train"
        return {} if None in truths.values() else {v: yes if truths[v] else no for v in truths}
    headed = is_of_splits(column)
    if column.is_headed or (len(column.distinct) > 9 and not headed):
        return {}
    unknown = UNUSED if column.word == "split" else None
    kinds = {value: split_of(_narrow(value)) or unknown for value in column.distinct}
    known = set(kinds.values()) - {unknown}
    by_cells = "train" in known and len(known) > 1 and unknown not in kinds.values()
    return kinds if (headed and known) or by_cells else {}


class Splits(NamedTuple):
    kinds: Sequence[str | None]  # one for each row; empty if no column gives them
    others: list[Column]  # those that are not of splits
    notes: list[str]


def splits_of(columns: list[Column], labels: str | None) -> Splits:
    free = [column for column in columns if not (labels and column in chosen(columns, labels))]
    ways = [(column, kinds) for column in free if (kinds := _as_splits(column))]
    taken = {column.number for column, _ in ways}
    taken |= {column.number for column in free if column.word == "split"}
    others = [column for column in columns if column.number not in taken]
    ways = [(column, kinds) for column, kinds in ways if column.word == "split"] or ways
    readings = {tuple(map(kinds.get, column.values)) for column, kinds in ways}
    notes = []
    if len(readings) > 1:
        names = ", ".join(column.heading for column, _ in ways)
        notes.append(f"the columns {names} give different splits, so none is used; call one split")
    elif taken and (not readings or UNUSED in next(iter(readings))):
        notes.append("the column split has values that are not used; write train, test or val")
    return Splits(readings.pop() if len(readings) == 1 else (), others, notes)
