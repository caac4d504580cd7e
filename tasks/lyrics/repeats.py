"""Writes out what lyrics only mark as repeated: `(x2)`, and a section that is just named."""

import re
from collections import deque
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

from ... import UserError
from .unsung import REFRAINS, SUNG_SECTION, VERSES, Line, Notes
from .words import plain, split_words

_MAX_LINES, _MAX_CHARACTERS = 50_000, 2_000_000
_LEAST_SHARED_WORDS = 0.6
_COUNT = r"(?:[2-9]|[1-9]\d)"
_TIMES = rf"(?:[x×*] ?{_COUNT}|{_COUNT} ?[x×]|(?:{_COUNT}|two|three|four) ?times|twice|bis)"
# A capital may be sung, as in `BMW X5`, and so may `(twice)` or `(two times)`.
_MARK = re.compile(
    rf"(?i:[(\[（](?:repeat(?: {_TIMES})?|(?![tf]){_TIMES})[)\]）])"
    r"|(?<![^\s\])])(?<!\d )(?:x ?[2-9]|[2-9] ?[x×])$|(?<!\d)(?<!\d )× ?[2-9]$"
)
_HEADING_COUNT = re.compile(rf",? ?(\()?(?<!\w){_TIMES}(?!\w)(?(1)\))", re.IGNORECASE)


class _Stanza(NamedTuple):
    head: Line
    """Its heading, or a blank line or mark."""
    times: int
    body: list[Line]


def is_mark(text: str) -> bool:
    return bool(_MARK.fullmatch(text))


def without_count(heading: str) -> tuple[str, int]:
    """`(Chorus x2)` is `(Chorus)` twice."""
    mark = _HEADING_COUNT.search(heading)
    if not mark or (":" in heading[: mark.start()] and not mark[1] and mark[0] != mark[0].lower()):
        return heading, 1  # `[Chorus: TWICE]` names its singers
    return heading.replace(mark[0], "", 1), _count(mark[0])


def check_size(num_lines: int, num_characters: int) -> None:
    if num_lines > _MAX_LINES or num_characters > _MAX_CHARACTERS:
        raise UserError(
            f"has over {_MAX_LINES:,} lines or {_MAX_CHARACTERS:,} characters, with its repeats. "
            "Give the lyrics of one recording."
        )


def _count(mark: str) -> int:
    mark = mark.lower().replace("three", "3").replace("four", "4")
    return int("".join(filter(str.isdigit, mark)) or 2)


def written_out(lines: list[Line], is_timed: bool, notes: Notes) -> list[str]:
    """The sung lines. Times say all about sections, so timed lines get only their own marks."""
    sung, size = [], 0
    for body in [lines] if is_timed else _sections(deque(_stanzas(lines)), notes):
        for text, count in _counted(body, is_timed, notes):
            check_size(len(sung) + count, size := size + len(text) * count)
            sung += [text] * count
    return sung


def _note(notes: Notes, line: Line, is_found: bool) -> None:
    kind = "Repeated in {}" if is_found else "Found nothing to repeat in {}"
    notes[kind].append(f"line {line.number}: {line.heading or line.text[:80]}")


def _stanzas(lines: list[Line]) -> Iterator[_Stanza]:
    """Each heading, or blank line, with the lines directly below it."""
    head, times, body = Line("", 0), 1, []
    for line in [*lines, Line("", 0)]:
        if is_mark(line.text) and not body:
            head, times = head if head.heading else line, _count(line.text)
        elif line.text:
            body.append(line)
        else:
            if head.text and not body:
                raise _ambiguous(head)
            if body or head.heading:
                yield _Stanza(head, times, body)
            head, times, body = line, without_count(line.heading)[1], []


def _sections(stanzas: deque[_Stanza], notes: Notes) -> Iterator[list[Line]]:
    """Each stanza as often as it is sung. A heading without lines stands for its earlier ones."""
    known: dict[str, list[Line]] = {}
    is_spaced = True  # so far, a blank line has parted every stanza from its heading
    while stanzas:
        head, times, body = stanzas.popleft()
        name, is_repeat, is_section = _name(head)
        refrain = re.search(rf"(?:pre|post)?(?:{REFRAINS})", name)
        family = refrain[0] if refrain else name
        earlier = known.get(name) or known.get(family, [])
        is_spaced &= not body
        if is_repeat and body:
            stanzas.appendleft(_Stanza(Line("", 0), 1, body))
            body = []
        if is_section and not body and stanzas and not _name(stanzas[0].head)[2]:
            # The next stanza has no heading of its own, so it may be this one's.
            is_new = name not in known or is_spaced or re.fullmatch(VERSES, name)
            is_own = is_new and not is_repeat and name != "intro"  # often has no words
            if is_own or _are_alike(stanzas[0].body, earlier):
                below = stanzas.popleft()
                head, times, body = below if below.times > 1 else (head, times, below.body)
        is_named_only = is_section and not body
        if times > 1 and _texts(body) == _texts(once := body[: len(body) // times]) * times:
            body = once  # it is written out already
        if body:
            known[name] = body
            known.setdefault(family, body)
        elif is_section:
            body = earlier
        if is_named_only or times > 1:
            _note(notes, head, bool(body))
        yield from [body] * times


def _name(head: Line) -> tuple[str, bool, bool]:
    """A heading's name, whether it says "repeat", and whether it stands for sung lines."""
    title = plain(re.split(r"[:：]| [-–(]", without_count(head.heading)[0])[0])
    name = re.sub("^repeat (?:the )?", "", title)
    is_section = re.fullmatch(rf"{SUNG_SECTION}|tag|vamp|coda|part \w", name, re.IGNORECASE)
    return name.replace(" ", ""), name != title, name != title or bool(is_section)


def _are_alike(*stanzas: list[Line]) -> bool:
    a, b = (split_words(plain(" ".join(line.text[:80] for line in own[:8]))) for own in stanzas)
    return bool(a) and SequenceMatcher(None, a, b).quick_ratio() >= _LEAST_SHARED_WORDS


def _texts(lines: list[Line]) -> list[str]:
    return [plain(line.text) for line in lines]


def _counted(body: list[Line], is_timed: bool, notes: Notes) -> Iterator[tuple[str, int]]:
    last = ""
    for position, line in enumerate(body):
        if not is_mark(line.text):
            start = 0
            for mark in _MARK.finditer(line.text):
                yield (part := line.text[start : mark.start()]), _count(mark[0])
                _note(notes, line, bool(plain(part)))
                start = mark.end()
            yield line.text[start:], 1
            last = _MARK.sub("", line.text)
        elif position > 1 and not is_timed:
            raise _ambiguous(line)
        else:
            yield last, _count(line.text) - 1
            _note(notes, line, bool(last))


def _ambiguous(mark: Line) -> UserError:
    return UserError(
        f"line {mark.number}: '{mark.text}' may repeat one line or its whole stanza. "
        "Put it at the end of the line, or directly above the stanza."
    )
