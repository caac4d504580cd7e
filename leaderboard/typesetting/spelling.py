"""Latin letters in place of those that a document's font lacks."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from itertools import groupby
from typing import Any

from ..._utils.files import digest

_WORD = re.compile(r"[^\s,;:()=]*[^\s,;:()=.]")


class Spelling:
    """For all texts of one document, so that words which differ are also spelt differently."""

    def __init__(self, texts: Iterable[str], can_print: Callable[[str], bool]) -> None:
        words = dict.fromkeys(word for text in texts for word in _WORD.findall(text))
        spelt = {word: _spelt(word, can_print) for word in words}
        uses = Counter(spelt.values())
        self.changes = {
            word: new + f"#{digest(word)[:4]}" * (uses[new] > 1)
            for word, new in spelt.items()
            if new != word
        }

    def __call__(self, text: str) -> str:
        return _WORD.sub(lambda word: self.changes.get(word[0], word[0]), text)


def _spelt(word: str, can_print: Callable[[str], bool]) -> str:
    def foreign(run: str) -> str:
        latin = _romaniser().romanize_string(run) if any(map(str.isalpha, run)) else run
        return "".join(c if can_print(c) else f"U+{ord(c):04X}" for c in latin or run)

    runs = groupby(unicodedata.normalize("NFC", word), can_print)
    return "".join("".join(run) if is_known else foreign("".join(run)) for is_known, run in runs)


@cache
def _romaniser() -> Any:
    import uroman  # its tables take seconds to load

    return uroman.Uroman()
