"""Parses lyrics into sung lines and words, without section headings or markup."""

import html
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from ... import UserError
from ..._utils.files import read_text

_MAX_FILE_BYTES = 2_000_000
_MAX_HEADING_CHARACTERS = 200
_SECTION = (
    r"(?:repeat )?(?:(?:pre|post)[- ]?)?(?:intro|outro|verse|chorus|bridge|hook|refrain|interlude"
    r"|instrumental|(?:guitar )?solo|couplet|pont|strophe|estribillo|estrofa|verso|coro|puente"
    r"|ritornello|куплет|припев)"
)
_TIMES = r"(?:[x×] ?([2-9])|([2-9]) ?[x×])"
# A bare "solo" or "bridge" may well be sung, so most headings need a bracket, colon or number.
_HEADING = re.compile(
    rf"(?:[(*]+{_SECTION}(?: ?\d+)?(?::[^)]*| {_TIMES})?[)*]+:?|{_SECTION}(?: ?\d+ ?:?| ?:)"
    rf"|chorus|refrain)(?: ?\(?{_TIMES}\)?)?|#+ .*",
    re.IGNORECASE,
)
_REPEAT = re.compile(rf"(?:[(\[]{_TIMES}[)\]]|(?<!\S)(?<!\d ){_TIMES})$", re.IGNORECASE)
_MARKUP = re.compile(
    r"\[[^\[\]]*\]|\{[^{}]*\}|【[^【】]*】|<[\d:.]+>|</?[a-z]{1,6}(?: \w+=[^<>]*)?>"
)
_ENTITY = re.compile(r"&#?\w{1,32};")
_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_INVISIBLE = re.compile(r"[\u00ad\u200b\u2060\ufeff]|\x1b\[[\d;]*m")
# Chinese and Japanese have no spaces, so each character is timed; small kana join the one before.
_UNSPACED = "\u3041-\u30fa\u3400-\u9fff"
_WORD = re.compile(
    rf"[^\w\s]*[{_UNSPACED}][ぁぃぅぇぉゃゅょァィゥェォャュョー]*[^\w\s]*|[^\s{_UNSPACED}]+"
)
_APOSTROPHES = str.maketrans("’‘ʼ`´", "'''''")


class Word(NamedTuple):
    text: str
    """As typed, with its punctuation."""
    line: int
    """Counts the sung lines from 1."""


def read_lyrics(path: Path) -> list[Word]:
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"{path} is too large to be lyrics. Give a text file, after the audio.")
    text = read_text(path)
    if "\0" in text or text.startswith(("{\\rtf", "%PDF")):
        raise UserError(f"{path} is not plain UTF-8 text. Save the lyrics as that.")
    if re.search(r"^[\d:,.]+ --> [\d:,.]+", text, re.MULTILINE):
        raise UserError(f"{path} is a subtitle file. Save its sung lines alone as text.")
    if not (words := parse_lyrics(text)):
        raise UserError(f"{path} holds no words to sing. Write one sung line on each line.")
    return words


def parse_lyrics(text: str) -> list[Word]:
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _BREAK.sub("\n", text))
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    lines = []
    for typed in text.splitlines():
        line = " ".join(typed.split())
        bare = " ".join(_MARKUP.sub(" ", line).split())
        if len(bare) <= _MAX_HEADING_CHARACTERS and _HEADING.fullmatch(bare):
            continue
        repeat = _REPEAT.search(line)
        if words := split_words(_MARKUP.sub(" ", _REPEAT.sub("", line))):
            lines += [words] * (int("".join(repeat.groups(""))) if repeat else 1)
    return [Word(word, number) for number, line in enumerate(lines, 1) for word in line]


def split_words(line: str) -> list[str]:
    """Punctuation that stands alone is no word, but an ampersand is sung."""
    return [word for word in _WORD.findall(line) if word == "&" or plain(word)]


def plain(text: str) -> str:
    """Lower case, with letters, their marks, digits and inner apostrophes only."""
    text = unicodedata.normalize("NFKC", text.translate(_APOSTROPHES)).lower()
    kept = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    parts = (part.strip("'") for part in "".join(kept).split())
    return " ".join(part for part in parts if any(map(str.isalnum, part)))
