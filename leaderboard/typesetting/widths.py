"""How wide a table or a figure may be, in points."""

import re

from ... import UserError

# The narrowest of the usual styles: ACL's column and text, and the text of LaTeX's `article`.
COLUMN_PT, PAGE_PT, WIDE_PT = 218.0, 343.0, 453.0
_NAMED = {"column": COLUMN_PT, "page": PAGE_PT, "wide": WIDE_PT}
_UNITS_PT = {"pt": 72 / 72.27, "in": 72.0, "cm": 72 / 2.54, "mm": 72 / 25.4}
_LEAST_PT, _MOST_PT = 6.5 * _UNITS_PT["cm"], 60 * _UNITS_PT["cm"]


def points(width: str) -> float:
    """Of a width's name, or of a length such as `8.5cm`."""
    if width in _NAMED:
        return _NAMED[width]
    length = re.fullmatch(rf"(\d+\.?\d*) ?({'|'.join(_UNITS_PT)})", width)
    if length and _LEAST_PT <= (found := float(length[1]) * _UNITS_PT[length[2]]) <= _MOST_PT:
        return found
    raise UserError(
        f"'{width}' is no width. Give {', '.join(_NAMED)}, or a length from 6.5cm to 60cm in "
        f"{', '.join(_UNITS_PT)}."
    )
