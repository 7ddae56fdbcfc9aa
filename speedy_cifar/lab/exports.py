"""Tables as CSV and LaTeX. Whatever a user named stays text in both."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from speedy_cifar.messages import escaped

_IN_LATEX = {letter: f"\\{letter}" for letter in "#$%&_{}"}
_IN_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_IN_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "-": "-{}"}
_IN_LATEX |= {"[": "{[}", "*": "{*}"}  # at the start of a row, the last one's end would take these
_NUMBER = r"([-+]?(?:[\d.]+(?:e[-+]\d+)?|inf))%?"
_FIGURE = re.compile(rf"{_NUMBER}(?: \((?:{_NUMBER} to {_NUMBER}|all runs tie)\))?")
_OF_NAMES = "", "setting", "settings", "trick"  # headings
_MINUS = re.compile(r"(?:(?<![\w.}])|(?<=\de))-\{\}(?=\.?\d)")  # but not the hyphen of resnet-18


def _for_a_spreadsheet(cell: Any) -> Any:
    """It would run a cell that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    cell = escaped(cell) if isinstance(cell, str) else cell  # `cat` would send it to a terminal
    return f"'{cell}" if is_formula else cell


def one_number_a_cell(rows: list[list[str]]) -> list[list[Any]]:
    """For programs: an interval gets two columns, and a per cent sign goes into the heading."""
    columns: list[list[Any]] = []
    for heading, *cells in zip(*rows, strict=True):
        found = [_FIGURE.fullmatch(cell) for cell in cells]
        if heading in _OF_NAMES or not any(found):
            columns.append([heading, *cells])
            continue
        name = heading.removesuffix(" (95% interval)") + " (%)" * any("%" in cell for cell in cells)
        parts = {1: name} | (
            {2: f"{name}, low", 3: f"{name}, high"} if "interval" in heading else {}
        )
        for group, title in parts.items():
            columns.append([title, *(float(f[group]) if f and f[group] else "" for f in found)])
        if any(notes := ["" if f else cell for f, cell in zip(found, cells, strict=True)]):
            columns.append([f"{name}, note", *notes])
    return [*map(list, zip(*columns, strict=True))]


def as_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_for_a_spreadsheet, row) for row in rows)
    # Without the byte-order mark, Excel takes UTF-8 for the local code page.
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def as_latex(rows: list[list[str]]) -> bytes:
    """A `tabular` that needs no package. The first row has the headings."""
    table = str.maketrans(_IN_LATEX)

    def in_latex(cell: str) -> str:
        return _MINUS.sub("$-$", escaped(cell).translate(table))

    heading, *body = (" & ".join(map(in_latex, row)) + r" \\" for row in rows)
    begin = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    lines = [begin, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}", ""]
    return "\n".join(lines).encode()
