"""JamendoLyrics: whole songs with their lyrics and word timings."""

import unicodedata
from pathlib import Path

import polars as pl

from ... import UserError
from ..._utils.files import read_text
from ..manifest.corpus import Listing
from ..manifest.tables import read_columns
from .common import files_under, make_listing
from .output import write_once

LAYOUT = "JamendoLyrics.csv, mp3/, lyrics/ and annotations/words/"
_INDEX = "JamendoLyrics.csv"
_ANNOTATION_SUFFIXES = frozenset({".txt", ".csv"})
_RESTORE = "Restore JamendoLyrics' own file."
_COLUMNS = {"language": "language", "artist": "speaker", "title": "title", "genre": "genre"}


def fits(folder: Path) -> bool:
    return (folder / _INDEX).is_file()


def read(folder: Path, files: Path) -> Listing:
    songs = read_columns(folder / _INDEX, ("filepath", "language", "artist"), _RESTORE).to_dicts()
    paths = [
        *files_under(folder / "mp3"),
        *files_under(folder / "lyrics", _ANNOTATION_SUFFIXES),
        *files_under(folder / "annotations" / "words", _ANNOTATION_SUFFIXES),
    ]
    on_disk = {_nfc(Path(path).name): path for path in paths}
    rows = []
    for song in songs:
        name = _nfc(song["filepath"])
        if name not in on_disk:
            continue
        stem = Path(name).stem
        words, timings = on_disk.get(f"{stem}.words.txt"), on_disk.get(f"{stem}.csv")
        rows.append(
            {"id": stem, "path": on_disk[name], "origin": song["origin"]}
            | {ours: song.get(theirs) for theirs, ours in _COLUMNS.items()}
            | {"licence": song.get("licensetype"), "lyrics": on_disk.get(f"{stem}.txt")}
            | {"words": words and timings and _word_table(Path(words), Path(timings), files)}
        )
    excluded = {"songs whose audio is not on disk": len(songs) - len(rows)}
    return make_listing("jamendolyrics", rows, folder, excluded=excluded)


def _nfc(name: str) -> str:
    """macOS stores an accented letter in a file name as two characters."""
    return unicodedata.normalize("NFC", name)


def _word_table(words_path: Path, timings_path: Path, files: Path) -> str:
    """Join the words with their timings, which the corpus keeps in two files, row for row."""
    words = [word for line in read_text(words_path).split("\n") if (word := line.strip())]
    timings = read_columns(timings_path, ("word_start", "word_end"), _RESTORE)
    if len(words) != len(timings):
        raise UserError(
            f"{words_path} has {len(words)} words but {timings_path} has {len(timings)} timings. "
            "Restore both from the same release."
        )
    table = timings.select(word=pl.Series(words), start="word_start", end="word_end")
    return str(write_once(files / "words", table.write_csv().encode(), ".csv"))
