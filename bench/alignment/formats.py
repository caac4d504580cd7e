"""Timed words as JSON, CSV, LRC, TextGrid and a manifest of lines."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypedDict

from ... import UserError

_FORMULA_STARTS = "=+-@"


class TimedWord(TypedDict):
    word: str
    start: float
    end: float
    line: int
    line_start: float
    line_end: float
    anchored: bool
    """It was recognised within a run of words, rather than just fitted between others."""


class Line(NamedTuple):
    start: float
    end: float
    text: str
    words: list[TimedWord]


def lines_of(words: Sequence[TimedWord]) -> list[Line]:
    lines = (list(own) for _, own in groupby(words, lambda word: word["line"]))
    return [
        Line(own[0]["start"], own[-1]["end"], " ".join(word["word"] for word in own), own)
        for own in lines
    ]


def writer_for(path: Path) -> Callable[[Sequence[TimedWord], float], str]:
    """What turns words and the recording's seconds into the text of such a file."""
    if path.suffix.lower() not in _WRITERS:
        raise UserError(f"{path} names no format. End it in .json, .csv, .lrc or .TextGrid.")
    return _WRITERS[path.suffix.lower()]


def manifest(lines: Sequence[Line], audio: str, language: str) -> str:
    """A leading space keeps a line from being a formula, and reading a manifest drops it."""
    rows = (
        [
            *(audio, language, line.start, line.end),
            " " * (line.text[0] in _FORMULA_STARTS) + line.text,
            round(fmean(word["anchored"] for word in line.words), 2),
        ]
        for line in lines
    )
    return _table(["path", "language", "start", "end", "text", "anchored"], rows)


def _json(words: Sequence[TimedWord], _seconds: float) -> str:
    return json.dumps(words, indent=1, ensure_ascii=False) + "\n"


def _csv(words: Sequence[TimedWord], _seconds: float) -> str:
    # The apostrophe keeps a spreadsheet from reading a word as a formula.
    quoted = ({**w, "word": "'" * (w["word"][0] in _FORMULA_STARTS) + w["word"]} for w in words)
    return _table(TimedWord.__annotations__, (word.values() for word in quoted))


def _table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def _lrc(words: Sequence[TimedWord], _seconds: float) -> str:
    """Enhanced LRC: a time for the line, for each word, and for the line's end."""
    return "".join(
        f"[{_timestamp(line.start)}]"
        + "".join(f"<{_timestamp(word['start'])}>{word['word']} " for word in line.words)
        + f"<{_timestamp(line.end)}>\n"
        for line in lines_of(words)
    )


def _timestamp(seconds: float) -> str:
    minutes, hundredths = divmod(round(100 * seconds), 6000)
    return f"{minutes:02d}:{hundredths / 100:05.2f}"


def _textgrid(words: Sequence[TimedWord], seconds: float) -> str:
    tiers = {
        "lines": [(line.start, line.end, line.text) for line in lines_of(words)],
        "words": [(word["start"], word["end"], word["word"]) for word in words],
    }
    extent = ["xmin = 0", f"xmax = {seconds}"]
    rows = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", *extent]
    rows += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for number, (name, labelled) in enumerate(tiers.items(), 1):
        intervals = _fill_gaps(labelled, seconds)
        head = ['class = "IntervalTier"', f'name = "{name}"', *extent]
        head.append(f"intervals: size = {len(intervals)}")
        rows += [f"    item [{number}]:", *(" " * 8 + row for row in head)]
        for position, (start, end, text) in enumerate(intervals, 1):
            quoted = text.replace('"', '""')
            body = [f"xmin = {start}", f"xmax = {end}", f'text = "{quoted}"']
            rows += [f"        intervals [{position}]:", *(" " * 12 + row for row in body)]
    return "\n".join(rows) + "\n"


def _fill_gaps(
    labelled: list[tuple[float, float, str]], seconds: float
) -> list[tuple[float, float, str]]:
    """Praat has no interval without length, so such a word joins the next label, or the last."""
    timed, waiting = [], []
    for start, end, text in labelled:
        waiting.append(text)
        if end > start:
            timed.append((start, end, " ".join(waiting)))
            waiting = []
    if waiting:
        start, end, text = timed.pop() if timed else (0.0, seconds, "")
        timed.append((start, end, " ".join([text, *waiting]).strip()))
    intervals, reached = [], 0.0
    for start, end, text in timed:
        intervals += [(reached, start, ""), (start, end, text)]
        reached = end
    return [(a, b, text) for a, b, text in [*intervals, (reached, seconds, "")] if b > a]


_WRITERS = {".json": _json, ".csv": _csv, ".lrc": _lrc, ".textgrid": _textgrid}
