"""From the words of lyrics to a recogniser's letters."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import langcodes
from num2words import num2words

from ...tasks.lyrics.words import plain

ANY_LETTER = "*"
"""Stands for a word that cannot be spelled, which is then timed by its neighbours."""
_NUMBER = re.compile(r"(\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:(st|nd|rd|th)\b)?", re.IGNORECASE)
_AND = {"en": "and", "de": "und", "fr": "et", "es": "y", "it": "e", "pt": "e", "nl": "en"}
_YEARS = range(1100, 2000)
_KANJI, _KANA = re.compile("[々\u3400-\u9fff]"), re.compile("[\u3041-\u30fa]")


def spell(words: Sequence[str], alphabet: set[str], language: str | None) -> list[str]:
    """Each word in letters of `alphabet`. Numbers are English if no language is given."""
    tag = (
        langcodes.Language.get(language) if language and langcodes.tag_is_valid(language) else None
    )
    short = (tag and tag.language) or "en"
    long = tag.to_alpha3() if tag and tag.language else None
    num_kana, num_kanji = (len(script.findall("".join(words))) for script in (_KANA, _KANJI))
    is_japanese = short == "ja" if long else 2 * num_kana > num_kanji

    @cache
    def spelled(word: str) -> str:
        word = word.replace("&", f" {_AND.get(short, '')} ")
        text = plain(_NUMBER.sub(lambda number: _in_words(number, short), word))
        if is_japanese:  # uroman would read kanji as Chinese
            text = _KANJI.sub(lambda kanji: kanji[0] if kanji[0] in alphabet else "", text)
        letters = _fold_accents(text, alphabet)
        if any(letter.isalpha() and letter not in alphabet for letter in letters):
            romanised = _romaniser().romanize_string(text, lcode=long).lower()
            letters = max(letters, romanised, key=lambda own: sum(c in alphabet for c in own))
        return "".join(letter for letter in letters if letter in alphabet) or ANY_LETTER

    return [spelled(word) for word in words]


def _fold_accents(text: str, alphabet: set[str]) -> str:
    """Letters that the alphabet lacks lose their accents, and `ß` becomes `ss`."""
    return "".join(
        c if c in alphabet else unicodedata.normalize("NFKD", c.casefold()) for c in text
    )


def _in_words(number: re.Match[str], language: str) -> str:
    # In a language that num2words lacks, and beyond its largest number, the digits stay.
    with suppress(NotImplementedError, OverflowError, KeyError, ValueError):
        value = int(number[1].replace(",", ""))
        is_year = language == "en" and value in _YEARS and "," not in number[1]
        form = "ordinal" if number[2] else "year" if is_year else "cardinal"
        return f" {num2words(value, lang=language, to=form)} "
    return number[0]


@cache
def _romaniser() -> Any:
    import uroman  # its tables take seconds to load

    return uroman.Uroman()
