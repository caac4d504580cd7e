"""The annotations of a corpus's songs: their lyrics and when each word starts."""

from pathlib import Path
from typing import NamedTuple

import polars as pl

from ... import UserError
from ..._utils.files import digest
from ..manifest.tables import read_columns
from ..manifest.times import with_seconds
from .text import Word, read_lyrics
from .words import plain, split_words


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
    table = _read_timings(path, "word", "start")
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
        if start is None:
            raise UserError(f"{origin} has no start. Write seconds such as 83.5.")
        onsets.words.append(position)
        onsets.seconds.append(start)
        position += len(parts)
    if position < len(lyrics):
        raise UserError(f"{path} times {position} of {len(lyrics)} words. Add the others.")
    return onsets


def word_spans(path: str) -> list[list[float]]:
    """Start and end seconds from a `word,start,end` table; untimed words are passed over."""
    spans = _read_timings(Path(path), "start", "end").select("start", "end").drop_nulls()
    return [list(span) for span in spans.iter_rows()]


def _read_timings(path: Path, *columns: str) -> pl.DataFrame:
    table = read_columns(path, columns, "Word timings have the header word,start,end.")
    return with_seconds(table, *(name for name in columns if name != "word"))
