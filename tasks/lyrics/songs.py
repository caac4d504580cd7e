"""The annotations of a corpus's songs: their lyrics and when each word starts."""

import math
from pathlib import Path
from typing import NamedTuple

import polars as pl

from ... import UserError
from ..files import digest
from ..tables import read_table
from .text import Word, plain, read_lyrics, split_words


class Onsets(NamedTuple):
    words: list[int]
    """Indices into the lyrics. A timed word of Chinese or Japanese covers several."""
    seconds: list[float]
    """From the start of the audio file."""


def annotation_keys(songs: pl.DataFrame, columns: tuple[str, ...]) -> pl.Series:
    """Check each song's files in `columns`, and fingerprint what they say."""
    keys = []
    for song in songs.iter_rows(named=True):
        lyrics = read_lyrics(Path(song["lyrics"]))
        onsets = read_onsets(Path(song["words"]), lyrics) if "words" in columns else None
        keys.append(digest([lyrics, onsets]))
    return pl.Series(keys)


def read_onsets(path: Path, lyrics: list[Word]) -> Onsets:
    table = read_table(path, lambda cells: {"word", "start"} <= {c.lower() for c in cells})
    table = table.rename(str.lower)
    if not {"word", "start"} <= set(table.columns):
        raise UserError(f"{path} is no table of word timings. Name its columns word and start.")
    onsets, position = Onsets([], []), 0
    for word, start, origin in table.select("word", "start", "origin").iter_rows():
        if not (parts := split_words(word or "")):
            continue
        expected = [own.text for own in lyrics[position : position + len(parts)]]
        if list(map(plain, parts)) != list(map(plain, expected)):
            there = f"'{' '.join(expected)}'" if expected else "ended"
            raise UserError(
                f"{origin} has '{word}' where the lyrics have {there}. "
                "Give both the same words in the same order."
            )
        onsets.words.append(position)
        onsets.seconds.append(_seconds(start or "", origin))
        position += len(parts)
    if position < len(lyrics):
        raise UserError(f"{path} times {position} of {len(lyrics)} words. Add the others.")
    return onsets


def _seconds(cell: str, origin: str) -> float:
    try:
        seconds = float(cell.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UserError(f"{origin} starts at '{cell}'. Write seconds such as 83.5.")
    return seconds
