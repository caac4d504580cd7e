"""Finds unused columns of times that would give other audio than the rows now mean."""

import re
from itertools import pairwise

import polars as pl

from . import spans
from .headings import is_description, noun, word_set
from .spelling import words

_TIME = r"\d[\d.,:]*(?: ?s| ?secs?)?"
_RANGE = rf"^\W*{_TIME}\s*(-+>?|–|to|,\s)\s*{_TIME}\W*$"
_SPANS = word_set("segment seg span time range interval timestamp")
_TIME_WORDS = _SPANS | spans.UNITS | word_set("t at clip audio utt utterance")
# Each role's sure words, and those that count only among words of time: not in `dc_offset`.
_WORDS = {
    "start": (r"t?(start|beg(in)?|onset)(time|ms|secs?)?|[tx]min", word_set("offset from since")),
    "end": (r"t?(end|stop|finish)(time|ms|secs?)?|[tx]max", word_set("to until till")),
    "duration": ("", word_set("duration dur")),
}
_LENGTHS = word_set("duration dur len length seconds secs samples frames")


def unused_span(
    clips: pl.DataFrame, columns: list[pl.Series], roles: set[str]
) -> dict[str, pl.Series]:
    """The columns that look like the open `roles` among `start` and `end`, or like a duration."""
    times = [column for column in columns if column.str.contains(f"^{_TIME}$").all()]
    found = {
        side: column
        for side in ("start", "end")
        for column in reversed(times)
        if side in roles and _is_named(side, column.name)
    }
    if "end" in roles and "end" not in found:
        has_start = "start" in found or "start" not in roles
        lengths = (c for c in times if has_start and _LENGTHS.intersection(words(c.name)))
        durations = [*(c for c in times if _is_named("duration", c.name)), *lengths]
        for column in [c for c in durations if c is not found.get("start")][:1]:
            found["duration"] = column
    if found and _cuts_files(clips, found):
        return found
    return _unnamed(clips, columns, times) if roles.issuperset(["start", "end"]) else {}


def _is_named(role: str, heading: str) -> bool:
    (sure, weak), own = _WORDS[role], set(words(heading))
    is_sure = any(re.fullmatch(sure, word) for word in own)
    return is_sure or (bool(own & weak) and own <= weak | _TIME_WORDS)


def _unnamed(
    clips: pl.DataFrame, columns: list[pl.Series], times: list[pl.Series]
) -> dict[str, pl.Series]:
    """A cell such as `1.5-4`, or two rising times under any names, such as `t0` and `t1`."""
    for column in (column for column in columns if not is_description(column.name)):
        is_range = column.str.contains(_RANGE).all()
        if is_range and (noun(column.name) in _SPANS or varies_in_a_file(clips, column)):
            return {"start": column}
    for start, end in pairwise(times):
        pair = {"start": start, "end": end}
        are_a_pair = start.name[:1] == end.name[:1] and not is_description(end.name)
        if (_number(start) < _number(end)).all() and (
            varies_in_a_file(clips, start) or (are_a_pair and spans.cuts_files(clips, pair))
        ):
            return pair
    return {}


def _cuts_files(clips: pl.DataFrame, found: dict[str, pl.Series]) -> bool:
    """Files are asked where they can tell: not about a start alone, nor about samples."""
    times = {side: clips[side] for side in ("start", "end") if clips[side].count()} | found
    return (
        list(times) == ["start"]
        or ("start" in times and not all(map(spans.has_known_unit, found.values())))
        or any(varies_in_a_file(clips, column) for column in found.values())
        or spans.cuts_files(clips, times)
    )


def varies_in_a_file(clips: pl.DataFrame, column: pl.Series) -> bool:
    rows = clips.select("path", "start", "end")
    return rows.with_columns(cell=column).n_unique() > rows.n_unique()


def _number(column: pl.Series) -> pl.Series:
    return (
        column.str.replace(",", ".").str.replace_all("[^0-9.]", "").cast(pl.Float64, strict=False)
    )
