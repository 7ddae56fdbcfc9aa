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


def _for_a_spreadsheet(cell: Any) -> Any:
    """It would run a cell that starts like a formula. Our own signed figures are harmless."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    cell = escaped(cell) if isinstance(cell, str) else cell  # `cat` would send it to a terminal
    is_figure = re.fullmatch(r"[-+][\d.]+%?( \([-+][\d.]+ to [-+][\d.]+\))?", str(cell))
    return f"'{cell}" if is_formula and not is_figure else cell


def as_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_for_a_spreadsheet, row) for row in rows)
    # Without the byte-order mark, Excel takes UTF-8 for the local code page.
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def as_latex(rows: list[list[str]]) -> bytes:
    """A `tabular` that needs no package. The first row has the headings."""
    table = str.maketrans(_IN_LATEX)
    heading, *body = (" & ".join(escaped(c).translate(table) for c in row) + r" \\" for row in rows)
    begin = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    lines = [begin, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}", ""]
    return "\n".join(lines).encode()
