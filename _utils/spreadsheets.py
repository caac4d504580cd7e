"""CSV that is meant to be opened in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .wording import printable

# A spreadsheet runs a cell that starts like a formula, and some split cells at semicolons.
_FORMULA = r'(?:^|(?<=[;\t\n])){}(?=[\s"]*[=+\-@])'


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """With a header that names the keys of all rows."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    return csv_lines([names, *([row.get(name) for name in names] for row in rows)])


def csv_lines(lines: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_guarded, line) for line in lines)
    return text.getvalue()


def unguarded(cell: str) -> str:
    """A cell that was written here, as it was given."""
    return re.sub(_FORMULA.format("'"), "", cell)


def _guarded(cell: Any) -> Any:
    return re.sub(_FORMULA.format(""), "'", printable(cell)) if isinstance(cell, str) else cell
