"""LRC, SRT and WebVTT: each line's times, and the order in which the lines are sung."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from ... import UserError
from .repeats import check_size
from .unsung import Line, Notes
from .words import plain

_TIME = r"-?\d{1,4}(?::\d{1,2}){1,2}(?:[.,:]\d{1,6})?"
_LINE_TIME = re.compile(rf"\[ ?({_TIME})(?:-\d)? ?\]")
_LEADING_TIMES = re.compile(rf"(?:{_LINE_TIME.pattern} ?)+")
_WORD_TIME = re.compile(rf"<{_TIME}>|{_LINE_TIME.pattern}")
_CUE_TIMES = re.compile(rf"({_TIME}) ?--> ?{_TIME}.*")
_MAX_VERSIONS = 3  # the words, a romanisation and a translation


def is_subtitles(texts: list[str]) -> bool:
    return any(map(_CUE_TIMES.fullmatch, texts))


def cue_lines(texts: list[str]) -> Iterator[Line]:
    """A cue's text runs from its times to the next cue's number or name, or to a note."""
    seconds, last, is_vtt = (), None, "WEBVTT" in texts[0]
    rolls = any("><c>" in text for text in texts)  # captions that repeat the line before
    filled = [(number, text) for number, text in enumerate(texts, 1) if text]
    for (number, text), (next_number, following) in pairwise([*filled, (0, "")]):
        starts_block = is_vtt and not texts[number - 2]
        is_name = starts_block and next_number == number + 1 if is_vtt else text.isdigit()
        if times := _CUE_TIMES.fullmatch(text):
            seconds = (_seconds(times[1], has_hours=True),)
        elif starts_block and text.split()[0] in ("NOTE", "STYLE", "REGION"):
            seconds = ()
        elif seconds and not (is_name and _CUE_TIMES.fullmatch(following)):
            bare = _WORD_TIME.sub("", re.sub("</?c>", "", text))
            if not (rolls and text == last):
                yield Line(bare, number, seconds=seconds)
            last = bare


def lrc_lines(texts: list[str]) -> Iterator[Line]:
    """Plain text is LRC without times."""
    # Word times may part a word's syllables, unless the file has no other mark between words.
    joint = "" if any(" " in _WORD_TIME.sub("", t).strip() for t in texts if "<" in t) else " "
    for number, text in enumerate(texts, 1):
        leading = _LEADING_TIMES.match(text)
        times = _LINE_TIME.findall(leading[0]) if leading else []
        text = text[leading.end() :] if leading else text
        if _LINE_TIME.search(text):  # each word has a time, so a second one is the first word's
            times, text = times[:1], _LINE_TIME.sub("" if " " in text else " ", text)
        seconds = tuple(dict.fromkeys(map(_seconds, times)))
        yield Line(_WORD_TIME.sub(joint, text).strip(), number, seconds=seconds)


def _seconds(time: str, has_hours: bool = False) -> float:
    """In LRC, `01:02:03` has hundredths."""
    parts = time.lstrip("-").replace(",", ".").split(":")
    if len(parts) > (3 if has_hours else 2) and "." not in parts[-1]:
        parts[-2:] = [".".join(parts[-2:])]
    seconds = sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))
    return -seconds if time.startswith("-") else seconds


def in_sung_order(lines: list[Line], wraps: bool, notes: Notes) -> list[Line]:
    """Each line at each of its times. One without a time follows the line above it.

    `wraps` says that lines of one time may be parts of one text, as in subtitles.
    """
    shown: dict[float, list[Line]] = defaultdict(list)
    seconds, num_shown, size = (-float("inf"),), 0, 0
    for line in lines:
        seconds = line.seconds or seconds
        num_shown, size = num_shown + len(seconds), size + len(seconds) * len(line.text)
        check_size(num_shown, size)
        for time in seconds if plain(line.text) else ():
            shown[time].append(line)
    moments = [shown[time] for time in sorted(shown)]
    versions = [own for moment in moments if (own := [line for line in moment if line.seconds])]
    unsung = _other_versions(versions, wraps)
    notes["Left out of {}, translations and copies on a line's time"] += [
        own.text for own in unsung.values()
    ]
    kept = (
        [line for line in own if (own[0].number, line.number) not in unsung] for own in versions
    )
    lower = [own[1].text for own in kept if len(own) > 1]
    if wraps and 2 * len(lower) > len(versions):
        doubt = (
            "Most cues of {} have a second line, taken as sung. Delete any that is a translation"
        )
        notes[doubt] += lower
    return [
        line
        for moment in moments
        for first in [next((line for line in moment if line.seconds), moment[0])]
        for line in moment
        if (first.number, line.number) not in unsung
    ]


def _other_versions(versions: list[list[Line]], wraps: bool) -> dict[tuple[int, int], Line]:
    """Of the lines of each time, those that translate or copy the first; by both their numbers.

    The rest are sung together, as in a duet.
    """
    shared = [own for own in versions if 1 < len(own) <= _MAX_VERSIONS]
    pairs = [(first, line) for first, *others in shared for line in others if not line.is_part]
    foreign = {(a, b) for a, b in pairs if _scripts(a).isdisjoint(_scripts(b))}
    is_bilingual = 2 * len(foreign) >= len(versions)
    is_doubled = len(shared) > max(1, len(versions) / 2)

    def is_version(first: Line, line: Line) -> bool:
        if wraps or line.text[0] in "(（":  # the text goes on, or backing vocals join it
            return is_bilingual and (first, line) in foreign
        return is_doubled or (first, line) in foreign or plain(first.text) == plain(line.text)

    found = {(a.number, b.number): b for a, b in pairs if is_version(a, b)}
    if found and not wraps:
        _check_originals_come_first(versions)
    return found


def _check_originals_come_first(versions: list[list[Line]]) -> None:
    """A file that gives translations the next line's time starts and ends with single lines."""
    sizes = list(map(len, versions))
    if len(sizes) > 2 and sizes == [1, *[2] * (len(sizes) - 2), 1]:
        first, upper, lower = versions[0][0], *versions[1]
        if _scripts(first) & _scripts(lower):
            raise UserError(
                f"line {upper.number} and line {lower.number} share a time, and either may be a "
                "translation. Delete the lines that are not sung."
            )


def _scripts(line: Line) -> set[str]:
    names = {unicodedata.name(c, "").partition(" ")[0] for c in line.text if c.isalpha()}
    return {"CJK" if name.endswith("ANA") else name for name in names} or {"LATIN"}
