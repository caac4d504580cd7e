"""Parses lyrics, as text, LRC or subtitles, into the words that are sung, in their order."""

import html
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ... import UserError
from ..._utils.files import read_text
from ..._utils.wording import some
from . import repeats, timed, unsung
from .unsung import MAX_LABEL_CHARACTERS, Line, Notes
from .words import plain, split_words

_MAX_FILE_BYTES = 2_000_000
_NUM_EXAMPLES = 20
_OTHER_FORMATS = {
    "a web page or XML": r"\A\s*<(?:\?xml|tt\b|!doctype|html)",
    "JSON": r'\A\s*(?:\[\s*)?\{\s*"(?!t":)',
    "an ASS or SBV subtitle file": r"^\[Script Info\]|^\d:\d\d:\d\d\.\d{3},\d:\d\d",
    "a karaoke file of timed syllables": r"^#BPM:|^\[\d+,\d+\]",
    "a table of word timings": r'\A"?word"?[,;\t]"?start',
}
_ASIDE = re.compile(r'^\{"t":.*|\[[^\[\]]*\]|\{[^{}]*\}|【[^【】]*】|<rt>[^<>]*</rt>')
_TAG = re.compile(r"</?[a-z]{1,6}(?:\.[\w.]+)?(?: \w+=[^<>]*)?>|<(?:v|lang)[ .][^<>]*>")
_LINE_START = re.compile(r"(\[[^\[\]]+\]|(?:Intro|Verse|Chorus|Refrain|Outro)(?: \d)?:) ?(\w.*)")
_ID_TAG = re.compile(r"\[(ti|ar):([^\[\]]*)\]", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w{1,32};")
_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_INVISIBLE = re.compile(r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]|\x1b\[[\d;]*m")


class Word(NamedTuple):
    text: str
    """As typed, with its punctuation."""
    line: int
    """Counts the sung lines from 1."""


def read_lyrics(path: Path, report: Callable[[str], None] | None = None) -> list[Word]:
    """`report` gets a sentence for each kind of text that is left out, repeated or in doubt."""
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"{path} is too large to be lyrics. Give a text file, after the audio.")
    text = read_text(path)
    if "\0" in text or text.startswith(("{\\rtf", "%PDF")):
        raise UserError(f"{path} is not plain UTF-8 text. Save the lyrics as that.")
    for name, pattern in _OTHER_FORMATS.items():
        if re.search(pattern, text, re.MULTILINE | re.IGNORECASE):
            raise UserError(f"{path} is {name}. Give the lyrics as text, LRC, SRT or WebVTT.")
    notes: Notes = defaultdict(list)
    try:
        words = parse_lyrics(text, notes)
    except UserError as error:
        raise UserError(f"{path} {error}") from error
    if not words:
        raise UserError(f"{path} holds no words to sing. Write one sung line on each line.")
    for kind, texts in notes.items():
        if report and (texts := list(dict.fromkeys(texts))):
            examples = some([f"'{own[:60]}'" for own in texts], _NUM_EXAMPLES)
            report(f"{kind.format(path.name)}: {examples}.")
    return words


def parse_lyrics(text: str, notes: Notes | None = None) -> list[Word]:
    """What is left out, repeated or in doubt is added to `notes`."""
    notes = defaultdict(list) if notes is None else notes
    text = _ENTITY.sub(
        lambda entity: html.unescape(entity[0]), re.sub(r"<br ?/?>\r?\n", "\n", text)
    )
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", _BREAK.sub("\n", text)))
    texts = [" ".join(line.split()) for line in text.splitlines()]
    repeats.check_size(len(texts), len(text))
    tags = {key.lower(): value[:MAX_LABEL_CHARACTERS] for key, value in _ID_TAG.findall(text)}
    is_subtitles = timed.is_subtitles(texts)
    typed = timed.cue_lines(texts) if is_subtitles else timed.lrc_lines(texts)
    lines = [_bare(part, is_subtitles, notes) for line in typed for part in _parts(line)]
    lines = unsung.without_credits(lines, tags, notes)
    lines = unsung.without_verse_numbers(lines, notes)
    lines = unsung.without_singers(lines, tags.get("ar", ""), notes)
    if is_timed := any(line.seconds for line in lines):
        lines = timed.in_sung_order(lines, is_subtitles, notes)
    sung = filter(None, map(split_words, repeats.written_out(lines, is_timed, notes)))
    return [Word(word, number) for number, line in enumerate(sung, 1) for word in line]


def _parts(line: Line) -> list[Line]:
    """A heading may share its line with the first words below it."""
    start = _LINE_START.match(line.text)
    if not start or len(start[1]) > MAX_LABEL_CHARACTERS or repeats.is_mark(start[2].lower()):
        return [line]
    if unsung.is_heading(f"({repeats.without_count(start[1])[0].strip('[]:')})"):
        return [line._replace(text=start[1]), line._replace(text=start[2])]
    return [line]


def _bare(line: Line, is_subtitle: bool, notes: Notes) -> Line:
    """Without markup. A heading, in brackets or not, moves from `text` to `heading`."""
    asides = [own for own in _ASIDE.findall(line.text) if not repeats.is_mark(own)]
    shown = " ".join(_TAG.sub(" ", line.text).split())
    text = _ASIDE.sub(lambda own: own[0] if repeats.is_mark(own[0]) else "", line.text)
    text = " ".join(_TAG.sub(" ", text).split())
    is_short = len(shown) <= MAX_LABEL_CHARACTERS
    if is_short and unsung.is_heading(repeats.without_count(text)[0], is_subtitle):
        notes["Left out of {}, headings"].append(text)
        return line._replace(text="", heading=text)
    notes["Left out of {}, text in brackets"] += asides
    if is_short and asides and (repeats.is_mark(text.lower()) or not plain(text)):
        return line._replace(text="", heading=shown)
    return line._replace(text=text)
