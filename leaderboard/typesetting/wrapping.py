"""Names in a given room: broken into lines, and if need be shortened so that they still differ."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, takewhile

Measure = Callable[[str], float]
"""A text's width, which is the sum of its parts'."""

_PART = re.compile(r".+?(?:[-_/,=+@]|\.(?!\d)|$)")
_CONTEXT_CHARACTERS = 8
_ROUNDING = 1e-9


def wrapped(text: str, width: float, measure: Measure) -> list[str]:
    """A word is broken only if no line holds it, and then after punctuation if it has any."""
    return list(_lines(text, width, measure))


def _lines(text: str, width: float, measure: Measure) -> Iterator[str]:
    line, used = "", 0.0
    for word in text.split():
        for number, piece in enumerate(pieces(word, width, measure)):
            added = " " * (number == 0 and bool(line)) + piece
            if line and used + measure(added) > width + _ROUNDING:
                yield line
                line, used, added = "", 0.0, piece
            line, used = line + added, used + measure(added)
    yield line


def pieces(word: str, width: float, measure: Measure) -> Iterator[str]:
    """The parts between which a word may be broken."""
    for part in [word] if measure(word) <= width else _PART.findall(word):
        yield from [part] if measure(part) <= width else part


def shortened(
    names: Iterable[str], width: float, max_lines: int, measure: Measure
) -> dict[str, str]:
    """A text of at most `max_lines` for each name. Different names get different texts."""

    def fits(text: str) -> bool:
        return not list(islice(_lines(text, width, measure), max_lines, max_lines + 1))

    def cut(text: str, ending: str = "") -> str:
        def ends(kept: int) -> str:
            return f"{text[:kept]}…{text[len(text) - kept :]}{ending}"

        if fits(text + ending):
            return text + ending
        too_many = bisect_left(range(len(text) // 2), True, key=lambda kept: not fits(ends(kept)))
        return ends(max(too_many - 1, 0))

    texts, alike = {}, defaultdict(list)
    for name in dict.fromkeys(names):
        alike[cut(name)].append(name)
    for text, own in alike.items():
        texts |= (
            {n: cut(part) for n, part in _differing(own).items()} if own[1:] else {own[0]: text}
        )
    uses = Counter(texts.values())
    return {
        name: cut(name, f" #{number}") if uses[text] > 1 else text
        for number, (name, text) in enumerate(texts.items(), 1)
    }


def shared_length(sequences: Iterable[Sequence[str]]) -> int:
    """Of the start that all have."""
    return len(list(takewhile(lambda own: len(set(own)) == 1, zip(*sequences, strict=False))))


def _differing(names: list[str]) -> dict[str, str]:
    """Each name's first characters, and the part in which the names differ."""
    start = shared_length(names) - _CONTEXT_CHARACTERS
    end = shared_length([name[::-1] for name in names]) - _CONTEXT_CHARACTERS
    parts = {name: name[:-end] + "…" if end > 0 else name for name in names}
    if start <= _CONTEXT_CHARACTERS:
        return parts
    return {name: f"{name[:_CONTEXT_CHARACTERS]}…{part[start:]}" for name, part in parts.items()}
