"""Tells what lyrics show but nobody sings: headings, credits and the names of singers."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from .words import plain

Notes = defaultdict[str, list[str]]
"""What the user is told: texts, by the words that introduce them. `{}` is the file's name."""

MAX_LABEL_CHARACTERS = 200
REFRAINS = "chorus|refrain|hook|estribillo|coro|ritornello|refrão|refrein|припев|副歌|サビ|후렴"
VERSES = "verse|couplet|strophe|estrofa|verso|куплет|主歌"
_SUNG = rf"(?:(?:pre|post)[- ]?)?(?:{REFRAINS}|{VERSES}|intro|outro|bridge|pont|puente)"
_NUMBERED = (
    rf"{_SUNG}(?: ?\d+| (?:one|two|three|four|five|six|i{{1,3}}|iv|vi{{0,3}}))"
    r"|(?:first|second|third|last|final|\d(?:st|nd|rd|th)) (?:verse|chorus)"
)
SUNG_SECTION = rf"(?:{_NUMBERED}|{_SUNG})"
_SECTION = (
    rf"(?:(?:repeat (?:the )?)?{SUNG_SECTION}|interlude|instrumental(?: \w+)?"
    r"|(?:guitar |piano |drum |sax )?solo|проигрыш|[前间間尾]奏|간주)"
)
_CUE = "music|música|musique|musik|applause|fade[ -]?out|end|spoken|音乐|音樂|音楽"
# A bare "solo" or "bridge" may well be sung, so most headings need a bracket, colon or number.
_HEADING = re.compile(
    rf"[(（*<=~—–-]+ ?(?:{_SECTION}(?: ?\d+)?(?::[^)]*)?|{_CUE}) ?[)）*>=~—–-]+:?"
    rf"|{_SECTION}(?: ?\d+ ?[:：]?| ?[:：])|{_NUMBERED}|repeat (?:the )?{SUNG_SECTION}|#+ .*"
    r"|(?:(?:pre|post)[- ]?)?chorus|refrain|instrumental(?: break)?|[前间間尾]奏|.*纯音乐.*欣赏",
    re.IGNORECASE,
)
# How subtitles describe a sound. `(feel the music)` is a backing vocal.
_SOUND = re.compile(
    r"\((?:(?!(?:the|this|that|my|y?our) )[\w-]+ ){0,2}"
    r"(?:music|applause|cheer(?:s|ing)|laugh(?:s|ing|ter)|vocali[sz]ing)"
    r"(?: (?:play|continu|fad)\w+)?\)",
    re.IGNORECASE,
)
_VERSE_NUMBER = re.compile(r"(\d\d?)[.)](?! ?\d) ?")
_ROLE = (
    "lyrics?|words|music|written|composed|produced|arranged|performed|sung|mixed|mastered"
    "|recorded|translated|transcribed|edited|created|synced|subtitles|lrc"
)
_ROLES = rf"(?:{_ROLE})(?: ?(?:and|&|/|,) ?(?:{_ROLE}))*"
_CREDIT = re.compile(
    rf"(?:{_ROLES} by ?[:：]|(?:lyrics?|lrc|subtitles|synced)(?: \S+ \w+)? by\b|https?://|www\."
    r"|(?:lyricist|composer|arranger|producer|(?:song)?writer)(?:s|\(s\))? ?[:：]|©"
    r"|(?:[作编編填谱譜 ]*[词詞曲]|작사|작곡|편곡)[作编編词詞曲人者/&a-z ]*[:：]).*",
    re.IGNORECASE,
)
_NAME = r"(?!(?i:in|on|my|y?our) )(?:[^a-z ]\S*|and|feat\.?|v[ao]n|d[aei]r?|la|y|et|und)"
# These could be sung, so they count only before the first sung line and after the last.
_OUTER_CREDIT = re.compile(
    rf"(?i:{_ROLES} by )(?![a-z]){_NAME}(?: {_NAME})*"
    rf"|(?:(?i:{_ROLES}|title|artist|album|vocals?|paroles|musique|letra|música|text|musik|op|sp)"
    r"|[^:：]{0,6}(?:[词詞曲鼓]|[制製]作|[混录錄]音|母带|吉他|贝斯|和[声聲]|[监監][制製]|出品|发行"
    r"|[演原]唱|歌[手名]|专辑|弦乐|键盘|钢琴|工程|统筹|企划)[^:：]{0,16}) ?[:：].*"
)
_PART = re.compile(r"[MFD]|v\d|(?i:male|female|both|all|duet|together)|[男女合][声聲唱]?")
_LABEL = re.compile(r"([^:：()（）]{1,30}?) ?(?::(?!\d)|：)|[(（]([男女合]|Male|Female|Both)[)）]")


class Line(NamedTuple):
    text: str
    """Without markup, and empty where a stanza ends."""
    number: int
    """In the file."""
    heading: str = ""
    """What stands in place of a text, if this line starts a section."""
    seconds: tuple[float, ...] = ()
    """When it is shown, if the file says so."""
    is_part: bool = False
    """Whether it was marked as one singer's."""


def is_heading(text: str, is_subtitle: bool = False) -> bool:
    text = text.strip("♪♫♬ ")
    return bool(_HEADING.fullmatch(text) or (is_subtitle and _SOUND.fullmatch(text)))


def without_verse_numbers(lines: list[Line], notes: Notes) -> list[Line]:
    """Numbers that rise from `1.` are headings, unless they count lines, as a sung list does."""
    found = {n: own for n, line in enumerate(lines) if (own := _VERSE_NUMBER.match(line.text))}
    numbers = [int(own[1]) for own in found.values()]
    if numbers[:1] != [1] or any(a >= b for a, b in pairwise(numbers)):
        return lines
    if any(n + 1 in found for n in found):
        return lines
    kept = []
    for n, line in enumerate(lines):
        if own := found.get(n):
            notes["Left out of {}, headings"].append(own[0].strip())
            kept.append(line._replace(text="", heading=f"Verse {own[1]}"))
            line = line._replace(text=line.text[own.end() :])
        kept.append(line)
    return kept


def without_credits(lines: list[Line], tags: dict[str, str], notes: Notes) -> list[Line]:
    """`tags` are an LRC file's, such as `ti` and `ar`."""
    texts = {n: line.text for n, line in enumerate(lines) if plain(line.text)}
    found = {n for n, text in texts.items() if _matches(_CREDIT, text)}
    if _is_title(list(texts.values())[:2], tags):
        found.add(min(texts))
    for order in (texts, reversed(texts)):
        for n in order:
            if n not in found and not _matches(_OUTER_CREDIT, texts[n]):
                break
            found.add(n)
    notes["Left out of {}, credits"] += [texts[n] for n in sorted(found)]
    return [line for n, line in enumerate(lines) if n not in found]


def _matches(pattern: re.Pattern[str], text: str) -> bool:
    return len(text) <= MAX_LABEL_CHARACTERS and bool(pattern.fullmatch(text.strip("()（）")))


def _is_title(first_two: Sequence[str], tags: dict[str, str]) -> bool:
    """`Title - Artist`, which either the tags or the credits after it confirm."""
    if len(first_two) < 2 or not re.search(" [-–—] |\\w-\\w", first_two[0]):
        return False
    names = [plain(tags.get(key, "")) for key in ("ti", "ar")]
    if all(name and name in plain(first_two[0]) for name in names):
        return True
    return " - " in first_two[0] and _matches(_CREDIT, first_two[1])


def without_singers(lines: list[Line], artists: str, notes: Notes) -> list[Line]:
    """`Name:` may be sung, unless it is an artist's or takes turns with a part such as `Both:`."""
    labels = [_LABEL.match(line.text) for line in lines]
    names = [(label[1] or label[2]) if label else "" for label in labels]
    counts = Counter(name for name, line in zip(names, lines, strict=True) if line.text)
    parts = set(filter(_PART.fullmatch, counts))
    # Where `M:` and `F:` mark the singers, no names do.
    has_names = len(parts) == 1 and len(counts.keys() - {""}) > 2
    artists = f" {plain(artists)} "
    singers = parts | {
        name
        for name, count in counts.items()
        if plain(name) and not any(word[0].islower() for word in name.split())
        if f" {plain(name)} " in artists or (has_names and (count > 1 or not counts[""]))
    }
    kept = []
    for line, label, name in zip(lines, labels, names, strict=True):
        if label and name in singers:
            notes["Left out of {}, singers' names"].append(label[0])
            line = line._replace(text=line.text[label.end() :].strip(), is_part=True)
        kept.append(line)
    return kept
