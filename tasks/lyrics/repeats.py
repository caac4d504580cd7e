"""Writes out what lyrics only mark as repeated: `(x2)`, and a chorus that is just named."""

import re
from collections.abc import Iterator

from ... import UserError
from .unsung import REFRAINS, Line
from .words import plain

_MAX_LINES, _MAX_CHARACTERS = 50_000, 2_000_000
_COUNT = r"(?:[2-9]|[1-9]\d)"
_MARK = re.compile(
    rf"[(\[（](?:repeat )?(?:[x×*] ?{_COUNT}|{_COUNT} ?(?:[x×]|times)|bis)[)\]）]"
    r"|(?<![^\s\])])(?<!\d )(?:x ?[2-9]|[2-9] ?[x×])$|(?<!\d)(?<!\d )× ?[2-9]$|^\(repeat\)$",
    re.IGNORECASE,
)


def is_mark(text: str) -> bool:
    return bool(_MARK.fullmatch(text))


def without_count(heading: str) -> tuple[str, int]:
    """`(Chorus x2)` is `(Chorus)` twice."""
    mark = re.search(rf" ?\(?(?:[x×] ?{_COUNT}\b|\b{_COUNT} ?[x×])\)?(?=\W*$)", heading, re.I)
    if not mark:
        return heading, 1
    closing = ")" * (mark[0].count(")") - mark[0].count("("))
    return heading[: mark.start()] + closing + heading[mark.end() :], _count(mark[0])


def check_size(num_lines: int, num_characters: int) -> None:
    if num_lines > _MAX_LINES or num_characters > _MAX_CHARACTERS:
        raise UserError(
            f"has over {_MAX_LINES:,} lines or {_MAX_CHARACTERS:,} characters, with its repeats. "
            "Give the lyrics of one recording."
        )


def _count(mark: str) -> int:
    return int("".join(filter(str.isdigit, mark)) or 2)


def written_out(lines: list[Line], is_timed: bool) -> list[str]:
    """The sung lines. Times say all about sections, so timed lines get only their own marks."""
    sung, size = [], 0
    for text, count in _counted(lines, is_timed):
        check_size(len(sung) + count, size := size + len(text) * count)
        sung += [text] * count
    return sung


def _counted(lines: list[Line], is_timed: bool) -> Iterator[tuple[str, int]]:
    refrains: dict[str, list[Line]] = {}
    stanzas = [(Line("", 0), lines)] if is_timed else list(_stanzas(lines))
    for (head, body), (next_head, following) in zip(
        stanzas, [*stanzas[1:], (Line("", 0), [])], strict=True
    ):
        heading, count = without_count(head.heading)
        named = re.fullmatch(rf"(?:repeat )?((?:{REFRAINS})(?: \d)?)", plain(heading.split(":")[0]))
        if named and body:
            refrains[named[1]] = body
        elif named:
            known = refrains.get(named[1], [])
            goes_on = next_head.heading != head.heading
            is_written = goes_on and _texts(following[:1]) == _texts(known[:1])
            body = [] if is_written else known
        if count > 1 and _texts(body) == _texts(body[: len(body) // count]) * count:
            count = 1  # it is written out already
        for _ in range(count):
            yield from _stanza(body, is_timed)


def _texts(lines: list[Line]) -> list[str]:
    return [plain(line.text) for line in lines]


def _stanzas(lines: list[Line]) -> Iterator[tuple[Line, list[Line]]]:
    """Each heading, or blank line, with the lines directly below it."""
    head, body = Line("", 0), []
    for line in lines:
        if is_mark(line.text) and not body:
            head = head._replace(heading=f"{without_count(head.heading)[0]} x{_count(line.text)}")
        elif line.text:
            body.append(line)
        else:
            if body or head.heading:
                yield head, body
            head, body = line, []
    yield head, body


def _stanza(body: list[Line], is_timed: bool) -> Iterator[tuple[str, int]]:
    last = ""
    for position, line in enumerate(body):
        if not is_mark(line.text):
            start = 0
            for mark in _MARK.finditer(line.text):
                yield line.text[start : mark.start()], _count(mark[0])
                start = mark.end()
            yield line.text[start:], 1
            last = _MARK.sub("", line.text)
        elif position > 1 and not is_timed:
            raise UserError(
                f"line {line.number}: '{line.text}' may repeat one line or its whole stanza. "
                "Put it at the end of the line, or above the stanza."
            )
        else:
            yield last, _count(line.text) - 1
